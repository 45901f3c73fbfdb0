"""What an undo or a redo would do to the folder as it is now, and how to say so."""

import stat
import time
from dataclasses import dataclass, field, replace
from typing import Literal

from midstream._cli.checkpoints.entries import (
    Change,
    Entry,
    is_folder,
    read_entries,
    unified_diff,
    with_parents,
)
from midstream._cli.checkpoints.git import Git
from midstream._cli.checkpoints.scan import MAX_FILE_BYTES
from midstream._cli.checkpoints.turns import Turn
from midstream._cli.text import counted
from midstream._core.open_databases import is_open_database
from midstream.gadgets._listing import some_of

Direction = Literal["undo", "redo"]

_FOLDER = Entry(stat.S_IFDIR | 0o755)


@dataclass(frozen=True)
class Plan:
    direction: Direction
    turn: Turn
    steps: dict[str, Change]  # from what is there now
    conflicts: list[str]  # where someone else's change would be overwritten
    conflict_diff: list[str] = field(compare=False)  # those changes

    @classmethod
    def of(cls, git: Git, turn: Turn, direction: Direction) -> "Plan":
        wanted = {
            path: change if direction == "redo" else Change(change.new, change.old)
            for path, change in turn.changes.items()
        }
        now = read_entries(git, wanted)
        for folder in with_parents(path for path, change in wanted.items() if change.new) - wanted.keys():
            if not is_folder(now[folder]):  # Someone has removed it, or put something else there.
                wanted[folder] = Change(None, _FOLDER)
        steps = {path: Change(now[path], new) for path, (_, new) in wanted.items() if now[path] != new}
        for path, (found, new) in steps.items():
            if is_open_database(git.root / path):
                raise OSError(f"{path} belongs to a database that this chat has open. Leave the chat first")
            if found and not found.is_restorable:
                raise OSError(f"{path} is now unreadable, or not a regular file. Move it away")
            if is_folder(found) and new and not is_folder(new):
                inside = (inner.relative_to(git.root).as_posix() for inner in (git.root / path).rglob("*"))
                if other := next((name for name in inside if name not in steps), None):
                    raise OSError(f"{path} must become a file again, but it holds {other}. Move that away")
        theirs = {
            path: Change(wanted[path].old, step.old)
            for path, step in sorted(steps.items())
            if not step.is_of_folder and (step.old != wanted[path].old or path in turn.contested)
        }
        return cls(direction, turn, steps, list(theirs), unified_diff(git, theirs))

    @property
    def files(self) -> list[str]:
        """A folder is named only if nothing in it is."""
        implied = with_parents(path.rpartition("/")[0] for path in self.steps)
        return [
            f"{path}/" if step.is_of_folder else path
            for path, step in sorted(self.steps.items())
            if not (step.is_of_folder and path in implied)
        ]

    def turn_afterwards(self) -> Turn:
        """The record, such that the opposite command brings back all that this one overwrites."""
        changes = dict(self.turn.changes)
        for path, step in self.steps.items():
            if path in changes or path in self.conflicts:
                changes[path] = step if self.direction == "redo" else Change(step.new, step.old)
        order = max(time.time_ns(), self.turn.order + 1)
        return replace(
            self.turn, changes=changes, contested=set(), is_undone=self.direction == "undo", order=order
        )

    def describe(self) -> list[str]:
        turn, verb = self.turn, "Taking back" if self.direction == "undo" else "Putting back"
        lines = [f"{verb} {self._name}: {some_of(self.files)}."] if self.steps else []
        if turn.failure:
            lines.append(f"Some of its changes were not recorded, and stay: {turn.failure}.")
        if missed := turn.missed - turn.changes.keys():
            lines.append(f"It also changed what is not covered, and that stays: {some_of(sorted(missed))}.")
        if turn.ran_commands:
            examples = f" ({some_of(sorted(rest))})" if (rest := turn.uncovered - turn.missed) else ""
            lines.append(
                "Not covered: what commands did outside this folder, to .git, to ignored files, "
                f"or to files over {MAX_FILE_BYTES // 10**6} MB{examples}."
            )
        if self.conflicts:
            lines.append(
                f"Conflict: something else has also changed {some_of(self.conflicts)}. Going on overwrites "
                f"that, and {self._opposite} brings it back."
            )
        return lines

    @property
    def outcome(self) -> str:
        if self.steps:
            verb = "Took back" if self.direction == "undo" else "Put back"
            return f"{verb} {counted(len(self.files), 'change')}. To reverse this, {self._opposite}."
        verb, other = ("take back", "before") if self.direction == "undo" else ("put back", "after")
        return (
            f"There is nothing to {verb} of {self._name}. Another {self.direction} goes to the one {other}."
        )

    @property
    def note(self) -> str:
        """For the model, which would otherwise believe that its changes are still there."""
        verb = "took back" if self.direction == "undo" else "put back"
        names = some_of(self.files, most=100)
        return f"I {verb} your changes to {names}, from {self._name}.\n\n" if self.steps else ""

    @property
    def _name(self) -> str:
        return f'the turn "{self.turn.label}"' if self.turn.label else "the last turn"

    @property
    def _opposite(self) -> str:
        return "redo" if self.direction == "undo" else "undo"
