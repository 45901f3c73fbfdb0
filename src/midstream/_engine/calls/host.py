"""The run, as a running call sees it."""

from __future__ import annotations

import asyncio
import hashlib
from collections.abc import Iterator, Sequence
from contextlib import AsyncExitStack, contextmanager
from functools import cached_property
from typing import Any

from pydantic_core import to_json

from midstream._core.events import Event, GadgetProgressEvent, HumanInputRequiredEvent, OpenRequest
from midstream._core.messages import GadgetCall, GadgetResult, Message, copied
from midstream._engine.calls.job import Job
from midstream._engine.calls.scope import CallRules, RunScope
from midstream._engine.state.answers import Answer
from midstream._engine.state.state import State
from midstream._gadget.context import Host, Unanswered


class CallHost(Host):
    """What `GadgetContext` and a sub-agent can ask of the run. `state` is the one that has the call."""

    by_model = True
    is_held = False  # set by a sub-agent that has paused
    result_limit: int

    def __init__(self, run: RunScope, rules: CallRules, state: State, job: Job, call: GadgetCall) -> None:
        super().__init__(call, run.deps)
        self.run = run
        self.rules = rules
        self.state = state
        self.job = job
        self.in_script = state is not run.log.state
        self.approved = job.record.wait == "approved"
        self.result_limit = rules.result_limit

    @property
    def messages(self) -> Sequence[Message]:
        return self.rules.messages

    @property
    def sibling_results(self) -> Sequence[GadgetResult]:
        records = list(self.state.step.calls.values()) if self.state.step else ()
        return [record.result for record in records if record.result]

    @property
    def cleanup(self) -> AsyncExitStack:
        family = self.run.family
        family.cleanup = family.cleanup or AsyncExitStack()
        return family.cleanup

    @cached_property
    def idempotency_key(self) -> str:
        # With the parameters, since a script that is resumed twice can go two ways under the same ids.
        step, call = self.run.log.state.step, self.call
        identity = [step.key if step else "", call.invocation_id, call.gadget_name, call.parameters]
        return hashlib.sha256(to_json(identity, fallback=str)).hexdigest()[:32]

    def progress(self, message: str, data: Any = None, event: Event | None = None) -> None:
        if self.job.result is not None:  # a thread that outlived its call
            return
        if not self.on_loop:
            self.loop.call_soon_threadsafe(self.progress, message, data, event)
            return
        name, id = self.call.gadget_name, self.call.invocation_id
        self.run.feed.put_progress(GadgetProgressEvent(name, id, message, event, data))

    def forward(self, event: Event) -> None:
        """Pass on an event of the sub-agent that runs in this call."""
        self.progress(event.content if event.type == "text" else "", event=event)

    def finish(self, message: str) -> None:
        self.job.closing_words = message

    async def ask(self, question: str) -> str:
        async with self._one_question:
            answer = await self.relay(HumanInputRequiredEvent(question, copied(self.call)))
        if not (answer and answer.ok):
            raise Unanswered
        return answer.text

    async def relay(self, request: OpenRequest) -> Answer | None:
        """Ask a person, for as long as the call lasts. A thread's question would otherwise outlive it."""
        if self.job.result is not None:
            return None
        asking = self.loop.create_task(self._ask_or_fail(request))
        self.job.task.add_done_callback(lambda _: asking.cancel())
        with self.clock_stopped():
            return await asking

    @contextmanager
    def clock_stopped(self) -> Iterator[None]:
        with super().clock_stopped(), self.run.requests.outer_clocks_stopped():
            yield

    @cached_property
    def _one_question(self) -> asyncio.Lock:
        """An answer names only the call, so its questions take turns."""
        return asyncio.Lock()

    async def _ask_or_fail(self, request: OpenRequest) -> Answer | None:
        """A callback's exception ends the run. Raised into the gadget, it would only fail the call."""
        try:
            return await self.run.ask(request, self.rules)
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            self.run.fail(error)
            return None
