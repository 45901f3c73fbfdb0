"""The one loop: ask the model, let its calls run, keep the step, and go again."""

from __future__ import annotations

import asyncio
import contextvars
import logging
import random
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from midstream._agent.answer import AnswerFinder
from midstream._agent.attempt import read_reply
from midstream._agent.compaction import Window
from midstream._agent.conversation import Conversation, OpenStep, note
from midstream._agent.cost import Charge, Ledger
from midstream._agent.feed import Feed
from midstream._agent.output import OutputType
from midstream._agent.people import Desk, Relay
from midstream._agent.reply import Reply
from midstream._agent.scheduler import MOVED_ON, Job, Scheduler, Surroundings
from midstream._core.errors import (
    ContextTooLongError,
    InvalidOutput,
    MidstreamError,
    ModelError,
    StreamInterrupted,
)
from midstream._core.events import Event, FinishEvent, OpenRequest, RetryEvent, StepFinishEvent, TextEvent
from midstream._core.history import HeldCall
from midstream._core.messages import GadgetResult, Message, Text
from midstream._core.model import Model, Request
from midstream._core.results import FinishReason, RunResult, Step, StopReason
from midstream._core.usage import Usage
from midstream._gadget import Gadget

if TYPE_CHECKING:
    from midstream._agent.agent import Agent
    from midstream._agent.run import Run

logger = logging.getLogger("midstream.run")

_MAX_REPAIRS = 2
_LONGEST_BACKOFF = 30.0
_LONGEST_PROVIDER_DELAY = 300.0  # a longer wait is for the caller to decide on


class StepLoop:
    """All the work of one run. `drive` is its one task, and every stop passes through `stop`."""

    def __init__(
        self,
        agent: Agent,
        conversation: Conversation,
        output: OutputType | None,
        deps: Any,
        *,
        observers: Sequence[Callable[[Event], object]] = (),
        parent_ledger: Ledger | None = None,
        parent_desk: Relay | None = None,
    ) -> None:
        self.agent = agent
        self.feed = Feed([*agent._hooks.observers, *observers], self.stop)
        self.desk = Desk(self.feed, agent.approve, agent.ask_human, parent_desk, self.stop)
        self.failure: Exception | None = None
        self.final: RunResult[Any] | None = None
        self._conversation = conversation
        self._output = output
        self._deps = deps
        self._ledger = Ledger(agent.max_cost, parent_ledger)
        self._driver: asyncio.Task[Any] | None = None
        self._stopping = False

        self._steps: list[Step] = []
        self._results: list[GadgetResult] = []
        self._text = ""
        self._object: Any = None
        self._held: list[HeldCall] = []
        self._pending: list[OpenRequest] = []
        # The step in progress: what its reply says so far, and its calls.
        self._current: tuple[Callable[[], Message], Scheduler] | None = None

    async def drive(self, run: Run[Any]) -> None:
        try:
            async with self.agent._hooks.around(run) as report:
                reason = await self._run_to_its_end()
                self.final = self.result("error" if self.failure else reason)
                if report:
                    report(self.final)
                if self.failure:
                    raise self.failure
        except Exception as error:
            self.failure = self.failure or error
        finally:
            if self.final is None or self.failure:
                self.final = self.result("error" if self.failure else "cancelled")
            self.feed.put(FinishEvent(self.final))
            self.feed.close()
            if isinstance(self.failure, MidstreamError):
                self.failure.result = self.final

    def stop(self, failure: Exception | None = None) -> None:
        """Cancel the run, or fail it. Only the first stop cancels, so that cleaning up is not cut short."""
        self.failure = self.failure or failure
        if self._current:
            self._current[1].interrupt("the run stopped", running_too=True)
        if self._driver and not self._stopping:
            self._driver.cancel()
        self._stopping = True

    def result(self, stop_reason: StopReason) -> RunResult[Any]:
        """The result as it stands. The calls of a step in progress count as interrupted."""
        conversation, current = self._conversation, self._current
        text, results = self._text, list(self._results)
        if current:
            message, provisional = current[0](), current[1].provisional_results()
            history = conversation.history(_step_messages(message, provisional))
            text, results = message.text or text, results + provisional
        else:
            history = conversation.stored if conversation.open_step else conversation.history(held=self._held)
        cost = partial(self._ledger.cost, len(self._ledger.charges))
        usage, steps, pending = self._ledger.usage, list(self._steps), list(self._pending)
        return RunResult(stop_reason, text, self._object, results, usage, steps, history, pending, cost)

    async def _run_to_its_end(self) -> StopReason:
        reason: StopReason = "cancelled"
        try:
            if not self._stopping:
                self._driver = asyncio.current_task()
                ending = await self._take_steps()
                await self.feed.reader_caught_up()
                if self._stopping:
                    await asyncio.sleep(0)  # a cancellation is on its way, and must land here
                reason = ending
        except asyncio.CancelledError:
            self._object = None
        except Exception as error:
            self.failure = self.failure or error
        self._stopping = True
        self.stop()
        while self._current:
            with suppress(asyncio.CancelledError):
                await self._finish_step("interrupted", Usage())
        return reason

    async def _take_steps(self) -> StopReason:
        agent, conversation = self.agent, self._conversation
        model = agent._resolve_model()
        self._ledger.require_price(model.info, agent._prices)
        request = self._first_request(model)
        fixed = len(request.system) + agent._gadget_characters
        window = Window(conversation, model.info, agent.context_window, agent.max_tokens or 0, fixed)
        run = Surroundings(
            self.feed,
            self.desk,
            agent._hooks,
            self._ledger,
            window,
            conversation.statuses,
            asyncio.Semaphore(agent.max_concurrency),
            agent.eager,
            self._deps,
            contextvars.copy_context(),
            self.stop,
        )
        if conversation.open_step and (reason := await self._resume(conversation.open_step, run)):
            return reason
        steps_left, repairs = agent.max_steps, 0
        tries = _Tries(agent._client.max_retries)
        while True:
            await self.feed.reader_caught_up()
            if steps_left <= 0 and request.allow_calls and (self._output or self._steps):
                if not self._output:
                    return "max_steps"
                request = replace(request, allow_calls=False)
                conversation.extend([note("No more gadget calls can be made. Give your final answer now.")])
            if self._ledger.is_spent():
                return "max_cost"
            reply = await self._step(model, request, run, tries)
            if reply is None:
                continue
            step = self._steps[-1]
            if reason := self._reason_to_stop(step, reply.scheduler):
                return reason
            if step.calls or step.finish_reason == "continue":
                if not request.allow_calls:
                    return "max_steps"
                steps_left -= 1
                continue
            if reply.answer is None or self._object is not _INVALID:
                return "done"
            self._object, repairs = None, repairs + 1
            if repairs > _MAX_REPAIRS:
                raise self._invalid
