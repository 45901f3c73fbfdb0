"""A turn: the activity in which one worker runs the ordinary agent, from a checkpoint, as far as it can."""

from __future__ import annotations

import asyncio
import copy
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from typing import Any

from temporalio import activity
from temporalio.client import AsyncActivityCancelledError
from temporalio.exceptions import ApplicationError

from midstream import Agent, Event, GadgetCall, Hook, MidstreamError, Request, Run, Step
from midstream.integrations.temporal._checkpoint import Checkpoint
from midstream.integrations.temporal._events import as_error, error_data
from midstream.integrations.temporal._journal import Journal, Writer
from midstream.integrations.temporal._recorder import Recorder
from midstream.integrations.temporal._workflow import HANDED_OVER

HEARTBEAT_SECONDS = 0.5
_WRITE_SECONDS = 0.25
_WRITE_SECONDS_WHEN_FULL = 5


async def take_turn(agent: Agent, output: Any) -> str:
    """Gives the run's stop reason, or says that another turn must follow."""
    turn = _Turn(agent, output)
    # A task of its own, so that cancelling the activity never cuts an entry short.
    playing = asyncio.create_task(turn.play())
    while not playing.done():
        activity.heartbeat()
        try:
            await asyncio.wait([playing], timeout=HEARTBEAT_SECONDS)
        except asyncio.CancelledError:
            turn.interrupt(activity.cancellation_details())
    try:
        return playing.result()
    except MidstreamError as error:  # anything else is a fault of this turn, and another will follow
        raise ApplicationError(str(error)[:2_000], type=type(error).__name__, non_retryable=True) from None


def _with_what_is_left(agent: Agent, checkpoint: Checkpoint, hook: Hook) -> Agent:
    max_cost = agent.max_cost and max(0.0, agent.max_cost - (checkpoint.cost or 0.0))
    # Unlike `with_options`, this drops a prompt that the agent holds, which the history has already.
    rest = replace(agent, hooks=(*agent.hooks, hook), max_cost=max_cost)
    # The private seam: a run can be taken up with no steps left, which `Agent` refuses as a setting.
    vars(rest)["max_steps"] -= checkpoint.steps_with_calls + bool(checkpoint.open_step)
    return rest


class _Turn(Hook):
    _run: Run[Any]
    _recorder: Recorder
    _writer: Writer

    def __init__(self, agent: Agent, output: Any) -> None:
        self._agent, self._output = agent, output
        self._changed = True
        self._urgent = asyncio.Event()
        self._starting: list[str] = []
        self._may_start = asyncio.Event()
        self._cancelled = self._leaving = False

    def interrupt(self, why: activity.ActivityCancellationDetails | None) -> None:
        if why and why.cancel_requested:
            self._cancelled = True
        else:
            self._leaving = True
        self._write_now()

    async def play(self) -> str:
        info = activity.info()
        journal = Journal(activity.client(), info.workflow_id or "")
        await journal.load(info.workflow_run_id)
        self._writer, checkpoint = Writer(journal), Checkpoint.from_cells(journal.cells)
        if not checkpoint.stop_reason and not await self._continue(checkpoint):
            return HANDED_OVER
        if checkpoint.error:
            raise as_error(checkpoint.error)
        return checkpoint.stop_reason or "paused"

    async def _continue(self, checkpoint: Checkpoint) -> bool:
        """Whether the run came to an end or a pause, rather than being left to the next turn."""
        if checkpoint.open_step:
            checkpoint.open_step.takeovers += 1
        recorder = self._recorder = Recorder(checkpoint, self._agent)
        waiting = {held.call.invocation_id for held in checkpoint.history.held if held.state != "approved"}
        self._run = _with_what_is_left(self._agent, checkpoint, self).run(
            history=checkpoint.history,
            output=self._output,
            deps=copy.deepcopy(checkpoint.deps),
            answers={id: answer for id, answer in checkpoint.answers.items() if id in waiting},
        )
        running = asyncio.ensure_future(self._run)
        running.add_done_callback(lambda _: self._write_now())
        try:
            await self._write_while(running)
        finally:
            self._run.cancel()
            (outcome,) = await asyncio.gather(running, return_exceptions=True)
        if self._leaving:
            return False
        recorder.note_end(self._run.result)
        checkpoint.error = error_data(outcome) if isinstance(outcome, Exception) else None
        await self._writer.write(checkpoint.to_cells(), recorder.batch)
        return True

    async def _write_while(self, running: asyncio.Future[Any]) -> None:
        """A call's start and its result are written at once, and all else a few times a second."""
        recorder, writer = self._recorder, self._writer
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(_WRITE_SECONDS_WHEN_FULL if writer.is_full else _WRITE_SECONDS):
                    await self._urgent.wait()
            self._urgent.clear()
            if running.done() or self._cancelled:
                self._leaving = False
                return
            # On leaving no more calls start, and those that are running count as if the worker had died.
            leaving, may_start = self._leaving, self._may_start
            starting = [] if leaving else self._starting
            self._may_start, self._starting = asyncio.Event(), []
            recorder.started.update(starting)
            if self._changed and recorder.note(self._run.result):
                cells = recorder.checkpoint.to_cells()
            elif recorder.batch and not self._changed:
                cells = {**writer.cells, "unkept": recorder.checkpoint.unkept}
            else:
                continue
            self._changed, batch, recorder.batch = False, recorder.batch, []
            if leaving:
                self._run.cancel()
            await writer.write(cells, batch)
            if leaving:
                return
            if starting:
                try:
                    await writer.confirm()
                except AsyncActivityCancelledError as error:
                    recorder.started.difference_update(starting)
                    self.interrupt(error.details)
                else:
                    may_start.set()

    def _write_now(self) -> None:
        self._changed = True
        self._urgent.set()

    def on_event(self, event: Event) -> None:
        if event.type == "gadget_progress" and self._writer.is_full:
            return
        self._recorder.see(event, self._run)
        self._changed |= event.type in ("gadget_call", "retry", "step_finish")
        if event.type == "gadget_result":
            self._write_now()

    async def before_request(self, request: Request) -> None:
        self._recorder.request_begins(self._run)
        self._changed = True
        if self._writer.is_full or activity.is_worker_shutdown():
            self.interrupt(None)
            await asyncio.Future()

    @asynccontextmanager
    async def around(self, work: object) -> AsyncIterator[Callable[[Step], None] | None]:
        if isinstance(work, GadgetCall):
            self._starting.append(work.invocation_id)
            self._write_now()
            await self._may_start.wait()
        yield self._reply_ends if isinstance(work, Request) else None

    def _reply_ends(self, reply: Step) -> None:
        self._recorder.reply_ends(reply)
        self._changed = True
