"""What the command line calls. The work is done on one thread, in the order in which it was asked for."""

import asyncio
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from midstream import Hook, UsageError
from midstream._cli.checkpoints.entries import Change, unified_diff
from midstream._cli.checkpoints.plan import Direction, Plan
from midstream._cli.checkpoints.recording import Recording
from midstream._cli.checkpoints.restore import restore
from midstream._cli.checkpoints.store import Store
from midstream._cli.checkpoints.turns import Turn

T = TypeVar("T")


class Checkpoints:
    """Of the project in `root`. They are kept under `home`, with those of other projects."""

    def __init__(self, root: Path, home: Path, warn: Callable[[str], object]) -> None:
        self._store = Store(Path(os.path.realpath(root)), Path(os.path.realpath(home)))
        self._thread = ThreadPoolExecutor(1, "midstream-checkpoints")
        self._warn, self._failures = warn, set[str]()

    def turn(self, chat: str, message: str) -> Hook:
        """The hook for the run that answers `message`. With no message, the chat's last turn goes on."""
        loop = asyncio.get_running_loop()

        def fail(cause: str) -> None:
            if cause not in self._failures:
                self._failures.add(cause)
                loop.call_soon_threadsafe(self._warn, f"Undo will not cover all changes: {cause}.")

        return Recording(self._store, chat, message, self._queue, fail)

    async def plan(self, chat: str, direction: Direction) -> Plan | None:
        """For the chat's latest turn that ran a command or changed a file, or the one last undone."""

        def plan() -> Plan | None:
            turns = [turn for turn in self._store.turns(chat) if turn.is_undone == (direction == "redo")]
            return self._plan(turns[-1], direction) if turns else None

        return await self._do(f"Cannot {direction}", plan)

    async def apply(self, plan: Plan) -> str:
        """Carry out a plan, conflicts and all, unless its files have changed since it was made."""

        def apply() -> str:
            if self._plan(Turn.load(plan.turn.file), plan.direction) != plan:
                raise OSError("files have changed meanwhile. Try again")
            restore(self._store.git, plan.steps, plan.turn_afterwards())
            return plan.outcome

        return await self._do(f"Cannot {plan.direction}, so nothing was changed", apply)

    async def diff(self, chat: str) -> list[str]:
        """A file's changes are joined, but never across one that someone else made."""

        def diff() -> list[str]:
            files: dict[str, list[Change]] = {}
            for turn in self._store.turns(chat):
                for path, change in () if turn.is_undone else turn.changes.items():
                    earlier = files.setdefault(path, [])
                    follows = earlier and earlier[-1].new == change.old
                    earlier.append(Change(earlier.pop().old, change.new) if follows else change)
            rounds = range(max(map(len, files.values()), default=0))
            parts = ({path: each[n] for path, each in files.items() if n < len(each)} for n in rounds)
            return [line for part in parts for line in unified_diff(self._store.git, part)]

        return await self._do("Cannot show the changes", diff)

    async def aclose(self) -> None:
        """Give up a snapshot that is still being taken. A run waits for its own before it ends."""
        self._store.git.stop()
        await self._queue(lambda: None)
        self._thread.shutdown()

    def _plan(self, turn: Turn, direction: Direction) -> Plan:
        if self._store.is_running(turn):
            raise OSError(f'the turn "{turn.label}" is still running. Stop it first')
        return Plan.of(self._store.git, turn, direction)

    def _queue(self, job: Callable[[], T]) -> "asyncio.Future[T]":
        return asyncio.get_running_loop().run_in_executor(self._thread, job)

    async def _do(self, failure: str, job: Callable[[], T]) -> T:
        def locked() -> T:
            with self._store.opened():
                return job()

        try:
            return await self._queue(locked)
        except OSError as error:
            where = f" ({error.filename2 or error.filename})" if error.filename else ""
            raise UsageError(f"{failure}: {error.strerror or error}{where}.") from None
