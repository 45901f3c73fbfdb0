"""A call's life in this process, as one table. What must outlive the process is in its record."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum, auto
from typing import Protocol

from midstream._core.messages import GadgetCall, GadgetResult
from midstream._engine.state.records import CallRecord
from midstream._gadget import Gadget


class Phase(IntEnum):
    NEW = auto()
    PREPARING = auto()  # dependencies, hooks, validation, approval and its turn
    EXECUTING = auto()
    HELD = auto()  # nobody answered for it or for a call that it must follow, or the run is suspended
    FINALISING = auto()  # it has an outcome, which hooks may still change
    DONE = auto()


# Every phase can lead to FINALISING, since a stop gives an outcome to a call wherever it is.
TRANSITIONS = {
    Phase.NEW: {Phase.PREPARING, Phase.FINALISING},
    Phase.PREPARING: {Phase.EXECUTING, Phase.HELD, Phase.FINALISING},
    Phase.EXECUTING: {Phase.HELD, Phase.FINALISING},
    Phase.HELD: {Phase.FINALISING},
    Phase.FINALISING: {Phase.DONE},
    Phase.DONE: set(),
}


class Body(Protocol):
    """Runs in place of a call's gadget, and schedules calls of its own."""

    async def run(self, call: GadgetCall) -> GadgetResult | None:
        """None if it is held."""

    def stop(self, why: str, *, running_too: bool) -> None: ...


@dataclass(eq=False, repr=False, slots=True)
class Job:
    record: CallRecord
    body: Body | None = None
    gadget: Gadget | None = None  # once submitted, if the step has one of that name
    follows: Sequence[Job] = ()  # the earlier calls that it must wait for
    phase: Phase = Phase.NEW
    started: bool = False  # it, or a call that its body made, has been EXECUTING
    stopped_by: str | None = None
    result: GadgetResult | None = None  # once DONE
    is_json: bool = False
    closing_words: str | None = None
    # Its result: whether this call, and all that it had to follow, have their outcomes.
    task: asyncio.Task[bool] = field(init=False)
    _decided: asyncio.Event | None = None

    @property
    def is_decided(self) -> bool:
        return self.phase is Phase.HELD or self.phase is Phase.DONE

    async def decided(self) -> None:
        if not self.is_decided:
            self._decided = self._decided or asyncio.Event()
            await self._decided.wait()

    def move(self, phase: Phase) -> None:
        assert phase in TRANSITIONS[self.phase], (self.phase, phase)
        self.phase = phase
        if self._decided and self.is_decided:
            self._decided.set()
