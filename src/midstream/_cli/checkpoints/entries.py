"""What is at a path, how it changed, and the diff of that."""

import os
import stat
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from midstream._cli.checkpoints.git import Git, joined

LINK_MODE = stat.S_IFLNK | 0o777


@dataclass(frozen=True)
class Entry:
    """A file, link or folder. Where nothing is, there is None."""

    mode: int
    id: str = ""  # of its content in git
    inode: int = field(default=0, compare=False)  # only of a file that has other hard links

    @property
    def is_restorable(self) -> bool:
        return bool(self.id) or stat.S_ISDIR(self.mode)


class Change(NamedTuple):
    old: Entry | None
    new: Entry | None

    @classmethod
    def from_json(cls, pair: list[Any]) -> "Change":
        return cls(*(entry and Entry(**entry) for entry in pair))

    @property
    def is_of_folder(self) -> bool:
        return all(entry is None or is_folder(entry) for entry in self)


def is_folder(entry: Entry | None) -> bool:
    return entry is not None and stat.S_ISDIR(entry.mode)


def parent(path: str) -> str:
    """Paths are relative to the project, with `/`. The project itself is the empty one."""
    return path.rpartition("/")[0]


def with_parents(paths: Iterable[str]) -> set[str]:
    found: set[str] = set()
    for path in paths:
        while path and path not in found:
            found.add(path)
            path = parent(path)
    return found


def status_of(root: Path, path: str) -> os.stat_result | None:
    try:
        return os.lstat(f"{root}/{path}")
    except (FileNotFoundError, NotADirectoryError):
        return None


def read_entries(git: Git, paths: Iterable[str]) -> dict[str, Entry | None]:
    """Store what is now at these paths and their parents, ignored or not. No link is followed."""
    entries: dict[str, Entry | None] = {}
    files = {}
    for path in sorted(with_parents(paths)):
        is_reachable = not parent(path) or is_folder(entries[parent(path)])
        status = status_of(git.root, path) if is_reachable else None
        entries[path] = status and Entry(status.st_mode)
        if status and stat.S_ISLNK(status.st_mode):
            target = os.readlink(os.fsencode(git.root / path))  # noqa: PTH115 (a Path would tidy it)
            entries[path] = Entry(LINK_MODE, git.store(target))
        elif status and stat.S_ISREG(status.st_mode) and os.access(git.root / path, os.R_OK):
            files[path] = status
    for (path, status), id in zip(files.items(), git.store_files(list(files)), strict=True):
        entries[path] = Entry(status.st_mode, id, status.st_ino if status.st_nlink > 1 else 0)
    return entries


def unified_diff(git: Git, changes: Mapping[str, Change]) -> list[str]:
    if not changes:
        return []
    old, new = (_tree(git, {path: change[side] for path, change in changes.items()}) for side in (0, 1))
    lines = git.run("diff-tree", "-p", old, new).decode(errors="replace").replace("\r\n", "\n").split("\n")
    return [line for line in lines[:-1] if not line.startswith("index ")]


def _tree(git: Git, entries: Mapping[str, Entry | None]) -> str:
    rows = (f"{entry.mode:o} {entry.id}\t{path}" for path, entry in entries.items() if entry and entry.id)
    with tempfile.TemporaryDirectory(dir=git.folder) as folder:
        index = Path(folder, "index")
        git.run("update-index", "-z", "--index-info", feed=joined(rows), index=index)
        return git.run("write-tree", index=index).decode().strip()
