"""The one rule for what a model may read: what is free, what needs approval and what is denied."""

import glob
import os
import re
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache, lru_cache
from itertools import islice, pairwise
from pathlib import Path
from typing import Literal

from midstream._core.errors import GadgetError
from midstream._gadget.context import Host
from midstream.gadgets import _secrets
from midstream.gadgets._listing import printable, some_of
from midstream.gadgets._paths import PathGlobs, outside, resolve, spelled

# These take a file's name, and show nothing of what it holds.
_BLIND_PROGRAMS = ("ls", "stat", "test", "touch", "chmod", "rm", "echo")
_TAKES_A_SCRIPT = re.compile(r"-[a-z]*[ce]|--eval|--command")
# A search of a folder whose lines do not start with their file's name, so that they cannot be masked.
_UNLABELLED_SEARCH = re.compile(
    r"\b[ef]?grep(?=.* (-[a-zA-Z]*[rR]|--recursive)).* (-[a-zA-Z]*h|--no-filename)"
    r"|\bdiff .*(?<= )(-[a-zA-Z]*r|--recursive)"
    r"|\brg .*(?<= )(-[a-zA-Z]*[Ip]|--(no-filename|heading|pretty|json))"
)
# One file's part of git's patch: its heading, its two names, and its lines.
_PATCH = re.compile(
    r'(?m)^(diff --git "?\w/(.{1,300}?)"? "?\w/(.{1,300}?)"?)$'
    r"(?:\n(?:[ +@\\-]|(?:index|new|old|deleted|similarity|rename|copy) ).*)*+"
)
_MOST_WORDS = 5_000
_MOST_FOLDERS = 10
_MOST_ENTRIES_FOR_MASKS = 10_000


@dataclass(frozen=True)
class Caution:
    """Why a call needs a person's approval. As a string, it is a sentence for that person."""

    kind: Literal["secret", "outside"]
    paths: tuple[Path, ...]

    def __str__(self) -> str:
        names = some_of([printable(str(path)) for path in self.paths])
        return (
            f"{names} {'may hold secrets' if self.kind == 'secret' else 'is outside the working directory'}."
        )


def require_approval(host: Host | None, caution: Caution | None) -> None:
    """The second line of defence, for a gadget whose `needs_approval` has been replaced."""
    if caution and host and host.by_model and not host.approved:
        raise GadgetError(
            f"{caution} That needs the user's approval, which this call lacks. Go on without it."
        )


class Access:
    def __init__(
        self,
        root: Path,
        *,
        allow_read: Sequence[str] = (),
        deny: Sequence[str] = (),
        ask_outside: bool = False,
        is_secret: Callable[[Path], bool] | None = None,
    ) -> None:
        self.root, self._ask_outside, self._is_secret = root, ask_outside, is_secret
        self._allowed = PathGlobs(root, allow_read)
        self._named = PathGlobs(root, filter(self._names_a_secret, allow_read))
        # What a denied link leads to is denied, wherever it is.
        targets = [resolve(root, pattern) for pattern in deny if pattern.strip() and "\0" not in pattern]
        self._denied_targets = [target for target in targets if os.path.lexists(target)]
        self._denied = PathGlobs(root, [*deny, *map(str, self._denied_targets)], ignore_case=True)

    def _names_a_secret(self, pattern: str) -> bool:
        """`.env` and `*.pem` do. A folder, `src/**` and `*.json` were not written with secrets in mind."""
        path = spelled(self.root, pattern)
        if re.search(r"[*?]", path.name):
            return bool(path.name.strip("*?.")) and any(
                self._looks_secret(str(self.root / re.sub(r"[*?]+", filler, path.name)))
                for filler in ("", "x")
            )
        return not os.path.isdir(path) and self._looks_secret(str(path))  # noqa: PTH112

    def _looks_secret(self, path: str) -> bool:
        return _secrets.is_secret_file(path, str(self.root)) or bool(
            self._is_secret and self._is_secret(Path(path))
        )

    def _is_guarded(self, path: str) -> bool:
        return self._denied.matches(path) or (self._looks_secret(path) and not self._named.matches(path))

    def locate(self, name: str, *, to_read: bool) -> Path:
        """The resolved path. Raises `GadgetError` if no approval could let a call use it."""
        path = resolve(self.root, name)
        may_leave = to_read and (self._ask_outside or self._allowed.matches(path))
        if not (path.is_relative_to(self.root) or may_leave):
            raise outside(self.root, name)
        self.check_not_denied([spelled(self.root, name), path])
        return path

    def check_not_denied(self, paths: Iterable[Path]) -> None:
        if denied := next(filter(self._denied.matches, paths), None):
            raise GadgetError(f"The user's rules forbid {str(denied)!r}. Go on without it.")

    def withholds(self, name: str | os.PathLike[str], test: Callable[[str], bool] | None = None) -> bool:
        """Whether this file is guarded under the given name, its real name, or that of a link to it."""
        path = str(resolve(self.root, name))
        return self._is_guarded(str(spelled(self.root, name))) or (test or self.file_test())(path)

    def file_test(self) -> Callable[[str], bool]:
        """`withholds` for many resolved paths, which looks for links only once."""

        @cache
        def identities(most: int | None) -> set[tuple[int, int] | None]:
            return set(map(_identity, self.guarded_files(most)))

        def test(path: str) -> bool:
            if self._is_guarded(path):
                return True
            try:
                status = os.stat(path)  # noqa: PTH116
            except OSError:
                return False
            # The top folder may have a link such as `.env` to it. Only a hard link is worth a whole walk.
            is_linked = status.st_nlink > 1 and _secrets.DEPENDENCY_FOLDERS.isdisjoint(path.split(os.sep))  # noqa: PTH206
            return (status.st_dev, status.st_ino) in identities(None if is_linked else 0)

        return test

    def guarded_files(self, most: int | None = None) -> Iterator[str]:
        """The root's secret and denied files."""
        return filter(os.path.isfile, filter(self._is_guarded, _walk(self.root, most)))

    def hidden(self) -> set[Path]:
        """The files and folders that a confined command must not see."""
        files = list(self.guarded_files())
        if linked := {_identity(path) for path in files if os.stat(path).st_nlink > 1}:  # noqa: PTH116
            files += [path for path in _walk(self.root, None) if _identity(path) in linked]
        found = {Path(os.path.realpath(path)) for path in files}
        home = {path for path in _secrets.home_credentials() if not self._named.matches(path)}
        return {path for path in (*found, *home, *self._denied_targets) if not self.root.is_relative_to(path)}

    def caution_for_read(self, name: str, *, shows_content: bool) -> Caution | None:
        path = self.locate(name, to_read=True)
        if shows_content and os.path.isfile(path) and self.withholds(name):  # noqa: PTH113
            return Caution("secret", (path,))
        if not (path.is_relative_to(self.root) or self._allowed.matches(path)):
            return Caution("outside", (path,))
        return None

    def caution_for_command(self, argv: Sequence[str], cwd: str) -> Caution | None:
        """All that can be known beforehand is which files a command names."""
        named = self.named_by(argv, cwd)
        self.check_not_denied(named)
        if argv[0] in _BLIND_PROGRAMS:
            return None
        is_withheld = self.file_test()
        secrets = [
            resolve(self.root, path)
            for path in named
            if (_secrets.is_secret_folder(path) if path.is_dir() else is_withheld(str(path)))
        ]
        if _UNLABELLED_SEARCH.search(" ".join(argv)[:_MOST_WORDS].replace("git diff", "")):
            folders = {*filter(Path.is_dir, named)} or {resolve(self.root, cwd)}
            below = [path for path in self.hidden() if not folders.isdisjoint(path.parents)]
            self.check_not_denied(below)
            secrets += sorted(below)
        return Caution("secret", tuple(dict.fromkeys(secrets))) if secrets else None

    def mask(
        self, argv: Sequence[str], cwd: str, variables: dict[str, str], approved: Sequence[Path]
    ) -> Callable[[str], str]:
        """What takes secrets out of a command's output, other than those of the `approved` paths."""

        @lru_cache(maxsize=1)  # To find them takes a walk, too slow for each report of progress.
        def values_at(second: int) -> dict[str, str]:
            values = {value: name for name, value in variables.items() if _secrets.is_distinctive(value)}
            for path in filter(self._looks_secret, self.guarded_files(_MOST_ENTRIES_FOR_MASKS)):
                values |= dict.fromkeys(_secrets.values_in(path), os.path.relpath(path, self.root))
            for file in approved:
                for value in _secrets.values_in(str(file)):
                    values.pop(value, None)
            return values

        def masked(output: str) -> str:
            output, values = (
                self._without_quotes(output, argv, cwd, approved),
                values_at(int(time.monotonic())),
            )
            for value in sorted(values, key=len, reverse=True):
                output = output.replace(value, f"[withheld: a value of {values[value]}]")
            return output

        return masked

    def _without_quotes(self, output: str, argv: Sequence[str], cwd: str, approved: Sequence[Path]) -> str:
        """Without what a search such as `grep -r`, or a patch, quotes from a guarded file."""
        named, is_withheld = self.named_by(argv, cwd), self.file_test()

        def is_approved(path: str) -> bool:
            return any(map(Path(os.path.realpath(path)).is_relative_to, approved))

        folders = [spelled(self.root, cwd), *filter(Path.is_dir, named)][:_MOST_FOLDERS]
        quoted = [
            name
            for name in set(re.findall(r"(?m)^([^:\n\0]{1,300})[:\0]", output))
            for path in (os.path.join(folder, name) for folder in folders)  # noqa: PTH118
            if os.path.isfile(path) and self.withholds(path, is_withheld) and not is_approved(path)  # noqa: PTH113
        ]
        for name in quoted:
            start = re.escape(name)
            output = re.sub(rf"(?m)^({start})[:\0-].*(\n{start}[:\0-].*)*", r"\1: [withheld]", output)

        def without_secret(patch: re.Match[str]) -> str:
            paths = [str(spelled(self.root, name)) for name in patch.groups()[1:]]
            is_secret = any(self._is_guarded(path) and not is_approved(path) for path in paths)
            return f"{patch[1]}\n[withheld]" if is_secret else patch[0]

        return _PATCH.sub(without_secret, output)

    def named_by(self, argv: Sequence[str], cwd: str) -> list[Path]:
        """The existing paths among a command's words, each as written and resolved."""
        folders, found = [spelled(self.root, cwd)], []
        for previous, word in pairwise(["", *islice(_words(argv), _MOST_WORDS)]):
            word = re.sub(r"^\$\{?HOME\}?(?=/|$)", "~", re.sub(r"^\$\{?PWD\}?/", "", word))
            for folder in folders[:]:
                with suppress(OSError, ValueError, GadgetError):
                    path = spelled(folder, word)
                    is_glob = re.search(r"[*?\[]", word) and word not in argv  # Only a shell expands one.
                    matches = islice(glob.iglob(str(path)), _MOST_WORDS) if is_glob else [str(path)]  # noqa: PTH207
                    for match in filter(os.path.exists, matches):
                        found += [Path(match), resolve(folder, match)]
                    if previous in ("cd", "-C") and path.is_dir() and len(folders) < _MOST_FOLDERS:
                        folders.append(path)
        return list(dict.fromkeys(found))


def _walk(root: Path, most: int | None) -> Iterator[str]:
    """The project's own files and links, level by level. It opens no folder after `most` entries."""
    folders, count = deque([str(root)]), 0
    while folders and (most is None or count <= most):
        with suppress(OSError), os.scandir(folders.popleft()) as entries:
            for entry in entries:
                count += 1
                if not entry.is_dir(follow_symlinks=False):
                    yield entry.path
                elif entry.name == ".git":
                    yield f"{entry.path}/config"
                elif entry.name not in _secrets.DEPENDENCY_FOLDERS:
                    folders.append(entry.path)


def _words(argv: Sequence[str]) -> Iterator[str]:
    """Each argument, its parts as in `--env-file=.env` or `HEAD:.env`, and the words of a script."""
    for previous, argument in pairwise(argv):
        for word in _script_words(argument) if _TAKES_A_SCRIPT.fullmatch(previous) else [argument]:
            yield from filter(None, dict.fromkeys([word, *re.split(r"[=:@]", word)]))


def _script_words(script: str) -> Iterator[str]:
    """What is in quotes may be one path, or a script of its own."""
    for single, double, bare in re.findall(r"""'([^']*)'|"([^"]*)"|((?:\\ |[^\s;&|()<>`'",])+)""", script):
        yield single or double or bare.replace("\\ ", " ")
        yield from _script_words(single or double)


def _identity(path: str) -> tuple[int, int] | None:
    with suppress(OSError):
        status = os.stat(path)  # noqa: PTH116
        return status.st_dev, status.st_ino
    return None
