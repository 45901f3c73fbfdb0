"""A bare git repository outside the project, which neither the user's config nor the project's can affect."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

_CONFIG = """\
[core]
repositoryFormatVersion = 0
sharedRepository = 0600
compression = 1
quotePath = false
protectNTFS = {windows}
longPaths = true
fileMode = {posix}
ignoreCase = {ignores_case}
"""
# These outrank the project's .gitattributes, so content is stored as it is.
_ATTRIBUTES = "* -text -eol -filter -ident -working-tree-encoding !diff\n"
_PASSED_VARIABLES = ("PATH", "SYSTEMROOT", "TMPDIR", "TEMP", "LD_LIBRARY_PATH", "DEVELOPER_DIR")


class Git:
    """Every failure is an `OSError`."""

    def __init__(self, folder: Path, root: Path) -> None:
        self.folder, self.root = folder, root
        self.is_stopped = False
        self._running: subprocess.Popen[bytes] | None = None

    def create(self) -> None:
        """By hand, since `git init` would copy templates and hooks, and a kill could leave it half done."""
        if not shutil.which("git"):
            raise OSError("git is not installed, or not on PATH. Install it")
        if (self.folder / "HEAD").exists():
            return
        for name in ("objects", "refs", "info"):
            (self.folder / name).mkdir(parents=True, exist_ok=True)
        windows, swapped = sys.platform == "win32", Path(str(self.root).swapcase())
        ignores_case = swapped != self.root and swapped.exists() and swapped.samefile(self.root)
        config = _CONFIG.format(windows=windows, posix=not windows, ignores_case=windows or ignores_case)
        replace_file(self.folder / "config", config)
        replace_file(self.folder / "info/attributes", _ATTRIBUTES)
        replace_file(self.folder / "HEAD", "ref: refs/heads/none\n")

    def environment(self) -> dict[str, str]:
        """With no HOME, git finds no config of the user's."""
        passed = {name: os.environ[name] for name in _PASSED_VARIABLES if name in os.environ}
        ours = {"GIT_CONFIG_NOSYSTEM": "1", "GIT_CONFIG_GLOBAL": os.devnull, "GIT_ATTR_NOSYSTEM": "1"}
        return {**passed, **ours, "GIT_DIR": str(self.folder), "GIT_FLUSH": "0"}

    def run(
        self, *arguments: str, feed: bytes = b"", index: Path | None = None, root: Path | None = None
    ) -> bytes:
        env = self.environment() | {
            "GIT_WORK_TREE": str(root or self.root),
            "GIT_INDEX_FILE": str(index or self.folder / "no-index"),
        }
        pipe = subprocess.PIPE
        # In a session of its own, so that Ctrl-C stops the turn and not its checkpoint.
        with subprocess.Popen(
            [shutil.which("git") or "git", *arguments],
            cwd=root or self.root,
            env=env,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            start_new_session=True,
        ) as self._running:
            if self.is_stopped:
                self._running.kill()
            output, errors = self._running.communicate(feed)
        if self._running.returncode not in ((0, 1) if arguments[0] == "check-ignore" else (0,)):
            raise OSError(f"git failed: {' '.join(errors.decode(errors='replace').split())[-300:]}")
        return output

    def stop(self) -> None:
        """From any thread: fail what is running, and all that follows."""
        self.is_stopped = True
        if self._running:
            with suppress(OSError):
                self._running.kill()

    def store_files(self, paths: list[str]) -> list[str]:
        """Their object ids."""
        # In C's quotes, a name may hold a line feed.
        quoted = ("".join(f"\\{byte:03o}" for byte in os.fsencode(path)) for path in paths)
        feed = "".join(f'"{name}"\n' for name in quoted).encode()
        arguments = ("hash-object", "-w", "--no-filters", "--stdin-paths")
        return self.run(*arguments, feed=feed).decode().split() if paths else []

    def store(self, data: bytes) -> str:
        return self.run("hash-object", "-w", "--stdin", feed=data).decode().strip()

    def contents(self, ids: Iterable[str]) -> dict[str, bytes]:
        wanted, found, position = sorted(set(ids)), {}, 0
        output = self.run("cat-file", "--batch", feed="".join(f"{id}\n" for id in wanted).encode())
        for id in wanted:
            start = output.index(b"\n", position) + 1
            size = output[position:start].split()[-1]
            if not size.isdigit():
                raise OSError(f"a file's content is missing from {self.folder}")
            found[id] = output[start : start + int(size)]
            position = start + int(size) + 1
        return found

    def keep_only(self, blobs: set[str], trees: set[str]) -> None:
        rows = [
            *(f"100644 blob {id}\t{id}\n" for id in blobs),
            *(f"040000 tree {id}\t{id}\n" for id in trees),
        ]
        replace_file(self.folder / "refs/kept", self.run("mktree", feed="".join(rows).encode()).decode())
        self.run("repack", "-a", "-d", "-q", "-n", "--window=0", "--no-write-bitmap-index")
        self.run("prune")


def joined(fields: Iterable[str]) -> bytes:
    """Input for git's `-z`."""
    return os.fsencode("".join(f"{field}\0" for field in fields))


def split(output: bytes) -> list[str]:
    return os.fsdecode(output).split("\0")[:-1]


def replace_file(path: Path, text: str) -> None:
    """All at once. The store's lock keeps two processes off the same draft."""
    draft = path.with_name(".draft")
    draft.write_bytes(text.encode())
    draft.replace(path)
