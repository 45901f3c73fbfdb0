"""A turn: the activity in which one worker runs the ordinary agent, from the journal, as far as it can."""

from __future__ import annotations

import asyncio
import copy
from contextlib import suppress
from typing import Any

from temporalio import activity
from temporalio.exceptions import ApplicationError

from midstream import Agent
from midstream._core.encoding import well_formed
from midstream._core.errors import HistoryError, LimitExceeded, UsageError
from midstream._engine.driver import Start
from midstream._engine.output.types import output_type
from midstream._engine.state.encoding import read_error
from midstream.integrations.temporal._journal import TurnJournal
from midstream.integrations.temporal._signals import Reader, Writer
from midstream.integrations.temporal._view import RunView
from midstream.integrations.temporal._workflow import HANDED_OVER

HEARTBEAT_SECONDS = 0.5
_LONGEST_FAILURE = 10_000


async def take_turn(agent: Agent, output: Any) -> str:
    """Gives the run's stop reason, or says that another turn must follow."""
    turn = _Turn(agent, output)
    # A task of its own, so that cancelling the activity never cuts a record short.
    playing = asyncio.create_task(turn.play())
    while not playing.done():
        activity.heartbeat()
        try:
            await asyncio.wait([playing], timeout=HEARTBEAT_SECONDS)
        except asyncio.CancelledError:
            turn.interrupt()
    try:
        return playing.result()
    except (HistoryError, LimitExceeded, UsageError) as error:  # after any other, another turn follows
        raise _fatal(error) from None


class _Turn:
    def __init__(self, agent: Agent, output: Any) -> None:
        self._agent, self._output = agent, output
        self._journal: TurnJournal | None = None
        self._is_interrupted = False

    def interrupt(self) -> None:
        self._is_interrupted = True
        if self._journal:
            self._journal.interrupt(activity.cancellation_details())

    async def play(self) -> str:
        info, writer = activity.info(), Writer()
        reader = Reader(activity.client(), info.workflow_id or "")
        view = RunView.of(await reader.load(info.workflow_run_id))
        if view.error:
            raise _fatal(read_error(view.error))
        if view.stop_reason:
            return view.stop_reason
        if view.checkpoint or not reader.has_snapshot:
            snapshot, batch = await view.snapshot()
            await writer.write(batch, [], snapshot)
            # This turn's entries must mean the same to a reader that starts from the snapshot.
            view = RunView.of(await reader.load(info.workflow_run_id))
        return HANDED_OVER if self._is_interrupted else await self._run(view, reader, writer)

    async def _run(self, view: RunView, reader: Reader, writer: Writer) -> str:
        output = None if self._output is None else output_type(self._output)
        journal = TurnJournal(view, reader, writer)
        deps = copy.deepcopy(view.timeline.snapshot.deps)
        run = self._agent._run(Start(answers=view.answers(), journal=journal), output, deps)
        driver = journal.driver = run._driver
        self._journal = journal
        with suppress(Exception):
            await run
        if journal.fault:
            raise journal.fault
        if journal.has_left or driver.is_suspended:
            return HANDED_OVER
        if driver.failure:
            raise _fatal(driver.failure)
        return run.result.stop_reason


def _fatal(error: BaseException) -> ApplicationError:
    """Only its type and its message: a traceback or a cause could hold a key."""
    message = well_formed(str(error)[:_LONGEST_FAILURE])
    return ApplicationError(message, type=type(error).__name__, non_retryable=True)
