"""Which paths the project's own git would ignore. Its repository is only ever read."""

import os
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from midstream._cli.checkpoints.entries import with_parents
from midstream._cli.checkpoints.git import Git, joined, replace_file, split
from midstream.gadgets._text import read_bytes

# Tools make these again by themselves. They are ignored even with no .gitignore, and never named.
CACHES = ("__pycache__", ".pytest_cache", ".mypy_cache", ".ruff_cache", ".eslintcache", ".DS_Store")
_OUR_RULES = "".join(f"{name}\n" for name in CACHES)


class IgnoreRules:
    def __init__(self, git: Git) -> None:
        self._git = git
        self._top = next((f for f in (git.root, *git.root.parents) if os.path.lexists(f / ".git")), git.root)
        excluded = ""
        with suppress(OSError):
            excluded = read_bytes(self._repository() / "info/exclude").decode(errors="replace")
        replace_file(git.folder / "info/exclude", _OUR_RULES + excluded)
        # As under a home folder whose repository ignores everything.
        if self._top != git.root and self._matching([""]):
            self._top = git.root
            replace_file(git.folder / "info/exclude", _OUR_RULES)

    def ignored(self, paths: list[str]) -> set[str]:
        matching = self._matching(paths) if paths else set()
        return matching and matching - self._tracked

    @property
    def _prefix(self) -> str:
        return "".join(f"{part}/" for part in self._git.root.relative_to(self._top).parts)

    def _matching(self, paths: list[str]) -> set[str]:
        prefix = f"./{self._prefix}"  # so that a name which starts with a colon is no pattern
        feed = joined((prefix + path).removesuffix("/") for path in paths)
        output = self._git.run("check-ignore", "--no-index", "-z", "--stdin", feed=feed, root=self._top)
        return {path[len(prefix) :] for path in split(output)}

    @cached_property
    def _tracked(self) -> set[str]:
        """What the project has added in spite of its rules."""
        try:
            index, prefix = self._repository() / "index", self._prefix
            paths = split(
                self._git.run("ls-files", "-zci", "--exclude-standard", index=index, root=self._top)
            )
        except OSError:
            return set()
        return with_parents(path.removeprefix(prefix) for path in paths if path.startswith(prefix))

    def _repository(self) -> Path:
        """In a linked work tree or a submodule, `.git` is a file that names it."""
        path = self._top / ".git"
        if path.is_file():
            return self._top / os.fsdecode(read_bytes(path).removeprefix(b"gitdir:").strip())
        return path
