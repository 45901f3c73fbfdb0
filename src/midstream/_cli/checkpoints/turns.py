"""The record of each turn: one JSON file, rewritten whole."""

import json
import os
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from midstream._cli.checkpoints.entries import Change, Entry
from midstream._cli.checkpoints.git import replace_file
from midstream._cli.checkpoints.scan import Snapshot
from midstream._cli.text import key_of


@dataclass
class Turn:
    file: Path
    label: str
    # When it was last done, undone or redone. /undo and /redo each take the latest that they can.
    order: int = field(default_factory=time.time_ns)
    is_undone: bool = False
    changes: dict[str, Change] = field(default_factory=dict)
    contested: set[str] = field(default_factory=set)  # may hold someone else's edits as well
    missed: set[str] = field(default_factory=set)  # changed, but not covered
    uncovered: set[str] = field(default_factory=set)  # a command may have changed them
    failure: str = ""  # why some of its changes were not recorded
    ran_commands: bool = False
    # While a call runs: the folder, if that is a command, and single paths, as they were before it.
    snapshot: Snapshot | None = None
    watched: dict[str, Entry | None] = field(default_factory=dict)

    @classmethod
    def new(cls, folder: Path, chat: str, label: str) -> "Turn":
        return cls(folder / f"{key_of(chat)}-{os.urandom(6).hex()}.json", label)

    @classmethod
    def load(cls, file: Path) -> "Turn":
        try:
            turn = cls(file, **json.loads(file.read_bytes()))
            turn.changes = {path: Change.from_json(list(pair)) for path, pair in turn.changes.items()}
            saved = vars(turn)
            turn.snapshot = saved["snapshot"] and Snapshot(**saved["snapshot"])
            turn.watched = {path: entry and Entry(**entry) for path, entry in saved["watched"].items()}
            turn.contested, turn.missed = set(turn.contested), set(turn.missed)
            turn.uncovered = set(turn.uncovered)
        except (ValueError, TypeError, AttributeError):
            raise OSError(f"the record {file} is damaged. Delete it, and that turn is forgotten") from None
        return turn

    def save(self) -> None:
        fields = {name: value for name, value in vars(self).items() if name != "file"}
        replace_file(self.file, as_json(fields))

    def delete(self) -> None:
        for file in self.file.parent.glob(f"{self.file.stem}.*"):
            file.unlink(missing_ok=True)

    @property
    def is_open(self) -> bool:
        return bool(self.snapshot or self.watched)

    def add(self, changes: Mapping[str, Change]) -> None:
        for path, (old, new) in changes.items():
            if old == new:
                continue
            if not all(entry.is_restorable for entry in (old, new) if entry):
                self.missed.add(path)
                continue
            if earlier := self.changes.pop(path, None):
                if earlier.new != old:
                    self.contested.add(path)
                old = earlier.old
            if old != new:
                self.changes[path] = Change(old, new)

    def blobs(self) -> Iterator[str]:
        entries = (*self.watched.values(), *(entry for change in self.changes.values() for entry in change))
        return (entry.id for entry in entries if entry and entry.id)


def turns_of(folder: Path, chat: str) -> list[Turn]:
    """The earliest first."""
    return sorted(map(Turn.load, folder.glob(f"{key_of(chat)}-*.json")), key=lambda turn: turn.order)


def as_json(value: object) -> str:
    return json.dumps(value, default=lambda part: sorted(part) if isinstance(part, set) else vars(part))
