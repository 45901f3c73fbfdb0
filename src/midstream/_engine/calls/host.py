"""The run, as its calls see it."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, contextmanager
from typing import Any, NamedTuple

from midstream._core.events import Event, GadgetProgressEvent, HumanInputRequiredEvent, OpenRequest
from midstream._core.messages import GadgetCall, GadgetResult, Message, Status
from midstream._engine.calls.people import Answer, Callbacks, People
from midstream._engine.calls.states import Job
from midstream._engine.feed import Feed
from midstream._engine.hooks import Hooks
from midstream._engine.ledger import Ledger
from midstream._gadget import Gadget
from midstream._gadget.context import Host, Unanswered


class StrayThread(NamedTuple):
    """The thread of a call that timed out, which Python cannot stop."""

    gadget_name: str
    ended: Future[Any]
    since: float


class RunScope(NamedTuple):
    """What all the calls of a run share."""

    feed: Feed
    people: People
    ledger: Ledger
    statuses: Mapping[str, Status]  # of the calls of earlier steps
    slots: asyncio.Semaphore
    deps: Any
    # The run's own, so that a call's context is not that of the request during which it began.
    context: contextvars.Context
    fail: Callable[[BaseException], None]
    stray_threads: list[StrayThread]
    cleanup: AsyncExitStack


class CallRules(NamedTuple):
    """How the calls of one step are treated."""

    gadgets: Mapping[str, Gadget]
    hooks: Hooks
    callbacks: Callbacks
    eager: bool
    result_limit: int
    messages: Sequence[Message]
    may_pause: bool = True  # if not, a request that nobody answers is denied


async def ask(run: RunScope, rules: CallRules, request: OpenRequest) -> Answer:
    answer = await run.people.ask(request, rules.callbacks)
    return False if answer is None and not rules.may_pause else answer


class CallHost(Host):
    """What `GadgetContext` and a sub-agent can ask of the run."""

    by_model = True

    def __init__(
        self, run: RunScope, rules: CallRules, job: Job, call: GadgetCall, siblings: Iterable[Job]
    ) -> None:
        super().__init__(call, run.deps)
        self.in_script = job.parent is not None
        self.approved = job.held is not None and job.held.state == "approved"
        self._siblings = siblings
        self.run = run
        self.rules = rules
        self.job = job
        self._one_question = asyncio.Lock()  # an answer names only the call

    @property
    def messages(self) -> Sequence[Message]:
        return self.rules.messages

    @property
    def sibling_results(self) -> Sequence[GadgetResult]:
        return [job.result for job in list(self._siblings) if job.result and job.parent is self.job.parent]

    @property
    def cleanup(self) -> AsyncExitStack:
        return self.run.cleanup

    def progress(self, message: str, event: Event | None = None) -> None:
        if self.job.result is not None:  # a thread that outlived its call
            return
        if not self.on_loop:
            self.loop.call_soon_threadsafe(self.progress, message, event)
            return
        call = self.call
        self.run.feed.put_progress(GadgetProgressEvent(call.gadget_name, call.invocation_id, message, event))

    def forward(self, event: Event) -> None:
        """Pass on an event of the sub-agent that runs in this call."""
        self.progress(event.content if event.type == "text" else "", event)

    def finish(self, message: str) -> None:
        self.job.closing_words = message

    async def ask(self, question: str) -> str:
        async with self._one_question:
            answer = await self.relay(HumanInputRequiredEvent(question, self.call))
        if not isinstance(answer, str):
            raise Unanswered
        return answer

    async def relay(self, request: OpenRequest) -> Answer:
        """Ask a person, for as long as the call lasts. A thread's question would otherwise outlive it."""
        if self.job.result is not None:
            return None
        asking = self.loop.create_task(self._ask_or_fail(request))
        self.job.task.add_done_callback(lambda _: asking.cancel())
        with self.clock_stopped():
            return await asking

    @contextmanager
    def clock_stopped(self) -> Iterator[None]:
        with super().clock_stopped(), self.run.people.outer_clocks_stopped():
            yield

    async def _ask_or_fail(self, request: OpenRequest) -> Answer:
        """A callback's exception ends the run. Raised into the gadget, it would only fail the call."""
        try:
            return await ask(self.run, self.rules, request)
        except asyncio.CancelledError:
            raise
        except BaseException as error:
            self.run.fail(error)
            return None
