"""Snapshots of the whole folder.

Git's index finds the files that have changed. What git does not keep is kept beside it: permissions, empty
folders, and the list of what was left out. New folders are walked here, since git would stop at a nested
repository.
"""

import json
import os
import shutil
import stat
import sys
import time
from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from midstream._cli.checkpoints.entries import LINK_MODE, Change, Entry, parent, status_of
from midstream._cli.checkpoints.git import Git, joined, replace_file, split
from midstream._cli.checkpoints.ignoring import IgnoreRules

MAX_FILE_BYTES = 20_000_000
MAX_NEW_FILES = 200_000
MAX_NEW_BYTES = 2_000_000_000
# Git compares times in whole seconds, and some file systems keep only every other one.
_RECENT_NS = 2 * 10**9
_CLOCK_TICK_NS = 20 * 10**6
# Many files go into a pack, but git's time for one grows with the square of their number.
_FEWEST_IN_A_PACK, _MOST_IN_A_PACK = 200, 5_000


class TooLarge(OSError):
    pass


@dataclass
class Snapshot:
    tree: str = ""
    usual_mode: int = 0  # of a file that is not executable
    modes: dict[str, int] = field(default_factory=dict)  # of the files with any other
    inodes: dict[str, int] = field(default_factory=dict)  # of the files with hard links
    folders: dict[str, int] = field(default_factory=dict)  # with their modes
    uncovered: dict[str, str] = field(default_factory=dict)  # each with a stamp that changes when it does
    # Files that could change again without git seeing it, with their ctimes, or 0 if those could miss it too.
    recent: dict[str, int] = field(default_factory=dict)
    index: str = ""

    def covers(self, path: str) -> bool:
        while path and path not in self.uncovered:
            path = parent(path)
        return not path

    def note(self, files: dict[str, os.stat_result], stale: set[str], started: int) -> None:
        """Keep what git does not of these files, and forget it of the stale ones."""
        modes = {path: status.st_mode for path, status in files.items() if stat.S_ISREG(status.st_mode)}
        counted = Counter(mode & 0o666 for mode in modes.values())
        self.usual_mode = self.usual_mode or max(counted, key=counted.__getitem__, default=0o644)
        self.modes = {path: mode for path, mode in self.modes.items() if path not in stale}
        for path, mode in modes.items():
            if mode != self.expected_mode(bool(mode & stat.S_IXUSR) and sys.platform != "win32"):
                self.modes[path] = mode
        self.inodes = {path: inode for path, inode in self.inodes.items() if path not in stale}
        self.inodes |= {path: status.st_ino for path, status in files.items() if status.st_nlink > 1}
        ctimes = {path: ctime for path, ctime in self.recent.items() if path not in stale}
        ctimes |= {path: status.st_ctime_ns for path, status in files.items()}
        self.recent = {
            path: ctime if ctime % 10**7 and ctime < started - _CLOCK_TICK_NS else 0
            for path, ctime in ctimes.items()
            if ctime > started - _RECENT_NS
        }

    def expected_mode(self, is_executable: bool) -> int:
        return stat.S_IFREG | self.usual_mode | ((self.usual_mode & 0o444) >> 2 if is_executable else 0)

    def entry(self, path: str, git_mode: str, id: str) -> Entry | None:
        if git_mode == "000000":
            return Entry(self.folders[path]) if path in self.folders else None
        if git_mode == "120000":
            return Entry(LINK_MODE, id)
        mode = self.modes.get(path) or self.expected_mode(git_mode == "100755")
        return Entry(mode, id, self.inodes.get(path, 0))


class Scanner:
    def __init__(self, git: Git, private: Iterable[Path]) -> None:
        """`private` are the folders of the store, which may lie inside the project."""
        self._git, self._root, self._state = git, git.root, git.folder / "snapshot.json"
        self._private = {p.relative_to(git.root).as_posix() for p in private if p.is_relative_to(git.root)}
        self._refusal: TooLarge | None = None

    @cached_property
    def _rules(self) -> IgnoreRules:
        return IgnoreRules(self._git)

    def latest(self) -> Snapshot:
        with suppress(FileNotFoundError, ValueError, TypeError):
            snapshot = Snapshot(**json.loads(self._state.read_bytes()))
            if (self._git.folder / snapshot.index).is_file():
                return snapshot
        return Snapshot()

    def scan(self) -> Snapshot:
        if self._refusal:
            raise self._refusal
        try:
            return self._scan()
        except TooLarge as error:
            self._refusal = error
            raise
        except OSError:  # Git fails on a file that shrinks while it is read.
            return self._scan()

    def _scan(self) -> Snapshot:
        last, started = self.latest(), time.time_ns()
        new = replace(last, folders=self._surviving(last.folders), uncovered={})
        if last.index:
            index = self._git.folder / last.index
            dirty = set(split(self._git.run("diff-files", "-z", "--name-only", index=index)))
            others = split(self._git.run("ls-files", "-zo", "--directory", index=index))
        else:
            dirty, others = set(), self._children("")
        stale = dirty | {path for path, ctime in last.recent.items() if self._ctime(path) != ctime}
        repositories = (path for path in last.uncovered if path.endswith("/.git"))
        files = self._walk(
            {*stale, *(p.removesuffix("/") for p in others), *repositories, ".git"}, stale, new
        )
        new.note(files, stale, started)
        if stale or files or not last.index:
            self._store(new, stale - (dirty & files.keys()), files)
        if new != last:
            replace_file(self._state, json.dumps(vars(new)))
            for old in self._git.folder.glob("index-*"):
                if old.name != new.index:
                    old.unlink(missing_ok=True)
        return new

    def moved_in(self, before: Snapshot, now: Snapshot, paths: Iterable[str]) -> set[str]:
        """Those of these paths that have the size and time of something uncovered that is gone."""
        gone = {before.uncovered[path] for path in before.uncovered.keys() - now.uncovered.keys()}
        statuses = {path: status_of(self._root, path) for path in paths} if gone else {}
        return {path for path, status in statuses.items() if status and self._stamp(path, status) in gone}

    def _ctime(self, path: str) -> int | None:
        with suppress(OSError):
            return os.lstat(f"{self._root}/{path}").st_ctime_ns
        return None

    def _surviving(self, folders: dict[str, int]) -> dict[str, int]:
        found: dict[str, int] = {}
        for path in sorted(folders):
            with suppress(PermissionError):
                status = status_of(self._root, path) if "/" not in path or parent(path) in found else None
                if status and stat.S_ISDIR(status.st_mode):
                    found[path] = status.st_mode
        return found

    def _children(self, folder: str) -> list[str]:
        prefix = folder and f"{folder}/"
        return [prefix + name for name in os.listdir(self._root / folder)]  # noqa: PTH208

    def _walk(self, paths: Iterable[str], known: set[str], snapshot: Snapshot) -> dict[str, os.stat_result]:
        """The files to store, at or under these paths. Folders and what is left out go into `snapshot`."""
        files: dict[str, os.stat_result] = {}
        # Not what lies beyond a link that has taken a folder's place.
        level = [path for path in paths if "/" not in path or parent(path) in snapshot.folders]
        while level:
            ignored = self._rules.ignored([path for path in level if path not in known and path != ".git"])
            deeper: list[str] = []
            for path in level:
                try:
                    if path in self._private or not (status := status_of(self._root, path)):
                        continue
                    if path in ignored or not self._can_store(path, status):
                        snapshot.uncovered[path] = self._stamp(path, status)
                    elif stat.S_ISDIR(status.st_mode):
                        deeper += self._children(path)
                        snapshot.folders[path] = status.st_mode
                    else:
                        files[path] = status
                except OSError:
                    snapshot.uncovered[path] = "unreadable"
                if len(files) > MAX_NEW_FILES or self._git.is_stopped:
                    raise TooLarge(f"this folder has over {MAX_NEW_FILES:,} files. List some in .gitignore")
            level = deeper
        if sum(status.st_size for status in files.values()) > MAX_NEW_BYTES:
            raise TooLarge(
                f"this folder holds over {MAX_NEW_BYTES // 10**9} GB. List some of it in .gitignore"
            )
        return files

    def _can_store(self, path: str, status: os.stat_result) -> bool:
        name = path.rpartition("/")[2].lower()
        if name == ".git":
            return False
        if stat.S_ISREG(status.st_mode):
            return status.st_size <= MAX_FILE_BYTES and os.access(f"{self._root}/{path}", os.R_OK)
        return name != ".gitmodules" if stat.S_ISLNK(status.st_mode) else stat.S_ISDIR(status.st_mode)

    def _stamp(self, path: str, status: os.stat_result) -> str:
        if path.rpartition("/")[2] == ".git":  # Even `git status` touches the folder, but not this.
            log = status_of(self._root, f"{path}/logs/HEAD")
            return str(log and log.st_size)
        return f"{status.st_size} {status.st_mtime_ns}"

    def _store(self, snapshot: Snapshot, removed: set[str], files: Iterable[str]) -> None:
        """In a copy of the index, so that after a kill the old one still matches the saved snapshot."""
        git, paths = self._git, sorted(files)
        index = git.folder / f"index-{os.urandom(6).hex()}"
        if snapshot.index:
            shutil.copy2(git.folder / snapshot.index, index)
        if removed:  # Git then reads those that are added back, whatever their times say.
            git.run("update-index", "-z", "--force-remove", "--stdin", feed=joined(removed), index=index)
        packed = ("-c", "core.bigFileThreshold=1") if len(paths) >= _FEWEST_IN_A_PACK else ()
        add = (*packed, "update-index", "-z", "--add", "--remove", "--replace", "--stdin")
        for start in range(0, len(paths), _MOST_IN_A_PACK):
            git.run(*add, feed=joined(paths[start : start + _MOST_IN_A_PACK]), index=index)
        if not index.exists():
            git.run("read-tree", "--empty", index=index)
        snapshot.tree, snapshot.index = git.run("write-tree", index=index).decode().strip(), index.name


def compare(git: Git, before: Snapshot, after: Snapshot) -> dict[str, Change]:
    """Only what both cover: a file that has just stopped being ignored is not a new one."""
    rows: dict[str, list[str]] = {}  # git's two modes, and the two ids
    if before.tree != after.tree:
        fields = split(git.run("diff-tree", "-r", "-z", before.tree, after.tree))
        rows = {path: row[1:].split()[:4] for row, path in zip(fields[::2], fields[1::2], strict=True)}
    if chmodded := {path for path, _ in before.modes.items() ^ after.modes.items()} - rows.keys():
        for line in split(git.run("ls-tree", "-rz", after.tree)):
            row, path = line.split("\t", 1)
            if path in chmodded:
                mode, _, id = row.split()
                rows[path] = [mode, mode, id, id]
    for path, _ in before.folders.items() ^ after.folders.items():
        rows.setdefault(path, ["000000", "000000", "", ""])
    return {
        path: Change(before.entry(path, old_mode, old_id), after.entry(path, new_mode, new_id))
        for path, (old_mode, new_mode, old_id, new_id) in rows.items()
        if before.covers(path) and after.covers(path)
    }
