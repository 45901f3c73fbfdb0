"""One project's checkpoints on disk. All of it blocks, and needs the lock that `opened` takes."""

import os
import shutil
import subprocess
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from midstream._cli.checkpoints.entries import Change, read_entries, status_of, with_parents
from midstream._cli.checkpoints.git import Git
from midstream._cli.checkpoints.ignoring import CACHES
from midstream._cli.checkpoints.restore import roll_back
from midstream._cli.checkpoints.scan import Scanner, Snapshot, compare
from midstream._cli.checkpoints.turns import Turn, turns_of
from midstream._cli.text import key_of
from midstream._core.open_databases import is_open_database

KEPT_DAYS = 30
KEPT_TURNS = 200
_DAY = 86_400
_LOCK_SECONDS = 120


class Store:
    def __init__(self, root: Path, home: Path) -> None:
        self.folder = home / key_of(root)
        self.records = self.folder / "turns"
        self.git = Git(self.folder / "git", root)
        self.scanner = Scanner(self.git, [home, home.parent])

    @contextmanager
    def opened(self) -> Iterator[None]:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        self.records.mkdir(exist_ok=True)
        lock, deadline = FileLock(self.folder / "lock"), time.monotonic() + _LOCK_SECONDS
        while not lock.is_locked:
            try:
                lock.acquire(timeout=0.2, poll_interval=0.01)
            except Timeout:
                if self.git.is_stopped or time.monotonic() > deadline:
                    raise OSError("another chat in this folder keeps them locked. Try again") from None
        try:
            os.utime(self.folder)
            self.git.create()
            roll_back(self.git)
            yield
        finally:
            lock.release()

    def mark(self, turn: Turn, watch: set[str], *, scan: bool, ended: int | None) -> None:
        """Add to the turn what has changed since its last mark, and remember these paths, or all.

        `ended` is when its last call ended, unless one is still running.
        """
        before, now = turn.snapshot, None
        if scan or before:
            turn.ran_commands = True
            try:
                now = self.scanner.scan()
            except OSError as error:
                turn.failure = error.strerror or str(error)
        entries = read_entries(self.git, {*turn.watched, *watch})
        changes = self._compare(turn, before, now) if before and now else {}
        changes |= {path: Change(old, entries[path]) for path, old in turn.watched.items()}
        # A store that a user's gadget has open changes by itself, and to put it back would corrupt it.
        changes = {path: each for path, each in changes.items() if not is_open_database(self.git.root / path)}
        turn.add(changes)
        for path, change in changes.items():
            if ended is not None and change.new not in (None, change.old) and not change.is_of_folder:
                status = status_of(self.git.root, path)
                if not status or status.st_ctime_ns > ended:
                    turn.contested.add(path)
        turn.snapshot, turn.watched = now if scan else None, {path: entries[path] for path in watch}

    def _compare(self, turn: Turn, before: Snapshot, now: Snapshot) -> dict[str, Change]:
        turn.uncovered |= _without_caches(before.uncovered) - {".git"}
        turn.missed |= _without_caches(path for path, _ in before.uncovered.items() ^ now.uncovered.items())
        changes = compare(self.git, before, now)
        # What was moved here from an uncovered place cannot be put back there, so this is its only copy.
        if moved := self.scanner.moved_in(before, now, changes):
            turn.missed |= moved
            changes = {path: each for path, each in changes.items() if moved.isdisjoint(with_parents([path]))}
        for other in self._overlapping(turn) if changes else ():
            for path in list(changes):
                if not other.ran_commands and other.changes.get(path) == changes[path]:
                    del changes[path]
                elif other.snapshot or path in other.changes or path in other.watched:
                    turn.contested.add(path)
        return changes

    def _overlapping(self, turn: Turn) -> Iterator[Turn]:
        """Other chats' turns that have been at work since this one's last mark."""
        since = turn.file.stat().st_mtime_ns
        for file in self.records.glob("*.json"):
            ended = status_of(self.records, file.with_suffix(".ended").name)
            is_newer = file.stat().st_mtime_ns > since
            if file != turn.file and (is_newer or (ended and not ended.st_size)):
                other = Turn.load(file)
                if is_newer or (other.snapshot and self.is_running(other)):
                    yield other

    @contextmanager
    def running(self, turn: Turn) -> Iterator[None]:
        """Show other processes that the turn is alive, and leave the time of death if it is killed.

        For that a child waits for the end of a pipe, and then writes to a file. Git can do so on any system.
        """
        with ExitStack() as stack:
            stack.enter_context(FileLock(turn.file.with_suffix(".lock"), thread_local=False))
            with turn.file.with_suffix(".ended").open("wb") as ended:
                witness = subprocess.Popen(
                    [shutil.which("git") or "git", "hash-object", "--stdin"],
                    cwd=self.folder,
                    env=self.git.environment(),
                    stdin=subprocess.PIPE,
                    stdout=ended,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                )
            stack.enter_context(witness)
            yield

    def is_running(self, turn: Turn) -> bool:
        try:
            with FileLock(turn.file.with_suffix(".lock"), timeout=0):
                return False
        except Timeout:
            return True

    def turns(self, chat: str) -> list[Turn]:
        """The earliest first. One that was killed during a call is completed from the folder as it is now."""
        turns = turns_of(self.records, chat)
        for turn in turns:
            if turn.is_open and not self.is_running(turn):
                self._complete(turn)
        return turns

    def _complete(self, turn: Turn) -> None:
        ended = status_of(self.records, turn.file.with_suffix(".ended").name)
        # After a power cut the witness has written nothing, and any change may be the user's.
        death = ended.st_mtime_ns if ended and ended.st_size else 0
        self.mark(turn, set(), scan=False, ended=death)
        turn.save()

    def prune(self) -> None:
        """Once a day: forget old turns, the content that only they needed, and projects long unused."""
        stamp, now = self.folder / "pruned", time.time()
        if stamp.exists() and now - stamp.stat().st_mtime < _DAY:
            return
        for other in self.folder.parent.iterdir():
            with suppress(OSError):
                if now - other.stat().st_mtime > KEPT_DAYS * _DAY:
                    with FileLock(other / "lock", timeout=0):
                        shutil.rmtree(other)
        turns = sorted(map(Turn.load, self.records.glob("*.json")), key=lambda turn: -turn.order)
        blobs, trees = set[str](), {self.scanner.latest().tree}
        for age, turn in enumerate(turns):
            is_old = age >= KEPT_TURNS or now - turn.order / 1e9 > KEPT_DAYS * _DAY
            if is_old and not self.is_running(turn):
                turn.delete()
            else:
                blobs.update(turn.blobs())
                trees.add(turn.snapshot.tree if turn.snapshot else "")
        if stamp.exists():
            self.git.keep_only(blobs, trees - {""})
        stamp.touch()


def _without_caches(paths: Iterable[str]) -> set[str]:
    return {path for path in paths if path.rpartition("/")[2] not in CACHES}
