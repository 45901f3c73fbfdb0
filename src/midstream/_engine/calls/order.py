"""What a call waits for before its turn: its dependencies, exclusive calls, and threads left over."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Mapping, Sequence

from midstream._core.limits import SECONDS_FOR_STRAY_THREAD
from midstream._core.messages import GadgetCall, Status
from midstream._engine.calls.approval import MustWait, Settled
from midstream._engine.calls.job import Job
from midstream._engine.calls.scope import StrayThread


class WrittenOrder:
    """An exclusive call follows all earlier ones, and any other call follows the last exclusive one."""

    def __init__(self) -> None:
        self._last_exclusive: list[Job] = []
        self._since_exclusive: list[Job] = []

    def add(self, job: Job) -> None:
        job.follows = self._last_exclusive
        if job.gadget and job.gadget.exclusive:
            job.follows = self._last_exclusive + self._since_exclusive
            self._last_exclusive, self._since_exclusive = [job], []
        else:
            self._since_exclusive.append(job)


async def all_done(jobs: Sequence[Job]) -> bool:
    for job in jobs:
        if not await asyncio.shield(job.task):
            return False
    return True


async def await_turn(job: Job) -> None:
    if not await all_done(job.follows):
        raise MustWait


async def await_dependencies(
    call: GadgetCall, jobs: Mapping[str, Job], earlier: Mapping[str, Status]
) -> None:
    for name in call.dependencies:
        if other := jobs.get(name):
            await other.decided()
            if other.result is None:
                raise MustWait
        status = other.result.status if other and other.result else earlier[name]
        if status != "ok":
            raise Settled(
                call.outcome("skipped", f"Not run: it depends on {name!r}, which ended as {status}.")
            )


async def await_stray_threads(call: GadgetCall, threads: Sequence[StrayThread]) -> None:
    for name, ended, since in threads:
        if not ended.done() and (left := since + SECONDS_FOR_STRAY_THREAD - time.monotonic()) > 0:
            await asyncio.wait([asyncio.wrap_future(ended)], timeout=left)
        if not ended.done():
            why = f"Not run: it must run alone, and a call of {name} that timed out is still running."
            raise Settled(call.outcome("skipped", why))
