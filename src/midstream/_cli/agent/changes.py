"""What `WriteFile` and `EditFile` have changed in a chat, for /diff and /undo."""

import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from midstream import GadgetError
from midstream.gadgets import Workspace
from midstream.gadgets._atomic import Snapshot, remove_empty, snapshot, write
from midstream.gadgets._changes import Change, unified_diff
from midstream.gadgets._sandbox import confine


class _Entry(NamedTuple):
    turn: int
    change: Change
    new_folders: list[Path]


class RecordingWorkspace(Workspace):
    """The working directory, with a record of each change, and of what the model knows of each file."""

    def __init__(self, **options: Any) -> None:
        super().__init__(Path.cwd(), **options)
        self.forget()

    def forget(self) -> None:
        self.turn = 0
        self._entries: list[_Entry] = []
        self._known: dict[Path, int] = {}

    async def _write(self, change: Change) -> None:
        entry = _Entry(self.turn, change, await write(change.path, change.data, change.previous))
        before = change.previous
        if self._known.get(change.path) == before.version:
            self._known[change.path] = Snapshot(data=change.data).version
        is_too_large = before.status and before.data is None
        if before.data != change.data and not is_too_large:
            self._entries.append(entry)

    def note_known(self, path: Path) -> None:
        """The model has just read this file, or written all of it."""
        with suppress(OSError, GadgetError):
            self._known[confine(self._root(), path)] = snapshot(path).version

    def has_unseen_change(self, path: Path) -> bool:
        with suppress(OSError, GadgetError):
            path = confine(self._root(), path)
            return path in self._known and path.exists() and snapshot(path).version != self._known[path]
        return False

    def diff(self) -> Iterator[str]:
        """A file's changes are joined, but never across one that someone else made."""
        files: dict[Path, list[Change]] = {}
        for _, change, _ in self._entries:
            joined = files.setdefault(change.path, [])
            follows = joined and joined[-1].data == change.previous.data
            joined.append(replace(joined.pop(), new=change.new, data=change.data) if follows else change)
        for change in (change for joined in files.values() for change in joined):
            if change.previous.data != change.data:
                yield from unified_diff(self._root(), change).removesuffix("\n").split("\n")

    async def undo(self) -> dict[str, str | None]:
        """Take back the latest turn that changed anything. For each of its files, what stood in the way."""
        problems: dict[str, str | None] = {}
        for entry in [entry for entry in reversed(self._entries) if entry.turn == self._entries[-1].turn]:
            name = os.path.relpath(entry.change.path)
            try:
                if not problems.setdefault(name, None):
                    await _take_back(entry.change)
                    remove_empty(entry.new_folders)
                    self._known.pop(entry.change.path, None)
                    self._entries = [other for other in self._entries if other is not entry]
            except OSError as error:
                problems[name] = error.strerror or str(error)
        return problems


async def _take_back(change: Change) -> None:
    now, before = snapshot(change.path), change.previous
    if now.version == before.version:  # the user has done it
        return
    if now.data != change.data or change.path.resolve() != change.path:
        raise OSError("something else has changed it since")
    if before.data is None:
        change.path.unlink()
    else:
        await write(change.path, before.data, now)
