"""One reply and its calls. A step sends events and books its charge, and leaves all else to its outcome."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

from midstream._core.errors import InvalidOutput, MidstreamError, ModelError, StreamInterrupted
from midstream._core.events import OpenRequest
from midstream._core.history import HeldCall
from midstream._core.messages import GadgetCall, GadgetResult, Message
from midstream._core.model import Request
from midstream._core.results import FinishReason, Step
from midstream._core.usage import Usage
from midstream._engine.calls.host import RunScope
from midstream._engine.calls.scheduler import Scheduler
from midstream._engine.calls.states import Job, State
from midstream._engine.configure import StepConfig
from midstream._engine.context.conversation import Conversation, OpenStep
from midstream._engine.output.display import Display, Retry
from midstream._engine.output.finder import AnswerFinder
from midstream._engine.plan import Handoff, Plan
from midstream._engine.reply import Reply
from midstream._gadget.invocation import call_unblocked, given_deps
from midstream._models.prices import Charge
from midstream._protocols.items import Item
from midstream._protocols.reader import ReplyReader

# What was wrong: the request failed, the reply was no answer, or the answer failed its type or a check.
Fault: TypeAlias = Literal["request", "no_answer", "type", "check"]


@dataclass(eq=False, repr=False, slots=True, kw_only=True)
class Outcome:
    """What a step came to. With an `error`, the request is sent again at `retry_at`, or the run fails."""

    number: int
    reply: Message = field(default=Message("assistant", ()))
    results: tuple[GadgetResult, ...] = ()
    finish_reason: FinishReason = "interrupted"
    usage: Usage | None = None
    object: Any = None
    error: MidstreamError | None = None
    fault: Fault | None = None
    retry_at: float | None = None
    withdrawn: bool = False  # it leaves nothing in the history
    broken_text: str = ""  # all that a reply had said when it broke off
    held: tuple[HeldCall, ...] = ()
    pending: tuple[OpenRequest, ...] = ()
    closing_words: str | None = None
    handoff: str | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    finished_earlier: Collection[str] | None = None  # for a step that an earlier run began

    def as_step(self) -> Step:
        text, calls, results = self.reply.text, self.reply.calls, self.results
        if (earlier := self.finished_earlier) is not None:
            text, calls = "", tuple(call for call in calls if call.invocation_id not in earlier)
            results = tuple(result for result in results if result.invocation_id not in earlier)
        return Step(self.number, text, calls, results, self.usage or Usage(), self.finish_reason)


class StepRunner:
    """`recover` decides, for an error, whether the model is asked again."""

    def __init__(
        self,
        plan: Plan,
        config: StepConfig,
        scope: RunScope,
        conversation: Conversation,
        number: int,
        recover: Callable[[MidstreamError, Fault], Retry | None],
    ) -> None:
        self.scheduler = Scheduler(scope, config.rules)
        self._plan = plan
        self._config = config
        self._scope = scope
        self._recover = recover
        self._outcome = Outcome(number=number)
        self.display = Display(scope.feed, number)
        self._reply = Reply(
            scope.feed.put, self.display, self._finder, conversation.ids, conversation.labels, self._submit
        )
        self._stored_reply: Message | None = None
        self._handoffs = 0
        scripts = config.profile.toolbox.scripts
        self._scripts = scripts.in_step(config, self.scheduler, self._reply) if scripts else None
        self._schedule = self._scripts.submit if self._scripts else self.scheduler.submit

    async def run(self) -> Outcome:
        """Send the request, and see its reply and calls through."""
        outcome, scheduler, reply = self._outcome, self.scheduler, self._reply
        reader = ReplyReader(self._config.request, self._config.rules.gadgets, lambda: reply.prose.text())
        try:
            await self._read(self._config.request, reader)
        except ModelError as error:
            # The run goes on from the closed calls if one has started. Otherwise nothing of the reply stays.
            scheduler.interrupt("the reply broke off", running_too=False)
            outcome.withdrawn = not any(job.started for job in scheduler.jobs.values())
            outcome.broken_text = reply.message().text
            self._fail(error, "request", reply.cut_back(keep_calls=not outcome.withdrawn))
            return await self.drain()
        if outcome.finish_reason in ("length", "refusal"):
            scheduler.interrupt(f"the reply ended ({outcome.finish_reason})", running_too=False)
        scheduler.reply_ended.set()
        if outcome.finish_reason == "done" and not scheduler.jobs:
            await self._judge(reader.problem)
        elif reply.finder:
            reply.finder.cut_off(reply.prose)
        return await self.drain()

    async def resume(self, step: OpenStep, *, moved_on: bool) -> Outcome:
        """Take up the calls that a stored history left open. A new prompt turns the unanswered ones down."""
        self._stored_reply = step.reply
        self._outcome.finish_reason, self._outcome.usage = step.uncounted or ("done", None)
        self._outcome.finished_earlier = None if step.uncounted else step.finished
        self.scheduler.reply_ended.set()
        for call in step.reply.calls:
            id = call.invocation_id
            answers = {key: answer for key, answer in step.answers.items() if key.partition("/")[0] == id}
            job, verdict = Job(call, step.held.get(id), answers), None
            if id in step.finished:
                job.state, job.result = State.DONE, step.finished[id]
                job.decided.set()
            elif moved_on and not answers:
                if job.held and job.held.state != "approved":
                    partly = " It may have done part of its work." if job.held.history else ""
                    verdict = call.outcome("denied", f"Denied: the user sent a new message instead.{partly}")
                elif not step.answers:
                    verdict = call.outcome("skipped", "Not run: the user sent a new message first.")
            self._schedule(job, verdict)
        return await self.drain()

    async def conclude(self, closing_words: str) -> Outcome:
        """Take what a gadget gave `finish` as the answer."""
        self._reply.take([closing_words])
        self._outcome.finish_reason = "done"
        await self._judge(None)
        return self.outcome()

    async def drain(self) -> Outcome:
        await self.scheduler.drain()
        return self.outcome()

    def so_far(self) -> Outcome:
        """The reply as it stands, with any script that is still being written, and no results."""
        reply = self._stored_reply or self._reply.message()
        return replace(self._outcome, reply=self._scripts.with_unclosed(reply) if self._scripts else reply)

    def outcome(self, *, if_stopped: bool = False) -> Outcome:
        """The outcome as it stands. `if_stopped` counts the unfinished calls as interrupted."""
        outcome, jobs = self._outcome, list(self.scheduler.jobs.values())
        if if_stopped:
            return replace(self.so_far(), results=tuple(job.result or job.interrupted() for job in jobs))
        outcome.reply, outcome.labels = self._stored_reply or self._reply.message(), self._reply.labels
        outcome.results = tuple(job.result for job in jobs if job.result)
        outcome.held = tuple(job.held for job in jobs if job.held and not job.result)
        outcome.pending = tuple(request for job in jobs if not job.result for request in job.requests)
        for job in reversed(jobs):
            if job.result and job.result.status == "ok":
                if job.closing_words is not None:
                    outcome.closing_words = job.closing_words
                if not outcome.pending and isinstance(
                    self._config.profile.toolbox.gadgets.get(job.call.gadget_name), Handoff
                ):
                    outcome.handoff = job.call.gadget_name
        return outcome

    async def _read(self, request: Request, reader: ReplyReader) -> None:
        config, outcome = self._config, self._outcome
        async with config.rules.hooks.around(request) as report:
            try:
                await self._stream(reader.request, reader)
                if reader.stop is None:
                    raise StreamInterrupted("The stream ended before the reply had finished.")
                items: list[Item] = []
                reader.finish(items)
                self._reply.take(items)
                outcome.finish_reason = reader.stop.reason
            finally:
                outcome.usage = reader.usage
                if reader.usage or reader.stop:
                    self._scope.ledger.add(
                        Charge(request.model, config.prices, reader.usage, reader.bill), config.profile
                    )
                self._scope.ledger.release()
                if report:
                    report(replace(outcome, reply=self._reply.message()).as_step())

    async def _stream(self, request: Request, reader: ReplyReader) -> None:
        feed, take, jobs, submitted = self._scope.feed, self._reply.take, self.scheduler.jobs, 0
        async with aclosing(self._config.model.stream(request)) as stream:
            async for deltas in stream:
                items: list[Item] = []
                reader.feed(deltas, items)
                take(items)
                if len(jobs) > submitted:
                    submitted = len(jobs)
                    await asyncio.sleep(0)  # the calls start now, even if the next read is already there
                if feed.backed_up:
                    await feed.reader_caught_up()

    def _submit(self, call: GadgetCall, problem: str | None) -> None:
        gadget, verdict = self._config.rules.gadgets.get(call.gadget_name), None
        if not self._config.request.allow_calls:
            verdict = call.outcome("skipped", "Not run: no more calls can be made. Give your answer.")
        elif problem and gadget:
            verdict = call.outcome("error", problem)
        elif isinstance(gadget, Handoff):
            self._handoffs += 1
            if self._handoffs > 1:
                verdict = call.outcome("skipped", "Not run: a reply can hand the conversation off only once.")
        self._schedule(Job(call), verdict)

    def _finder(self) -> AnswerFinder | None:
        plan, request = self._plan, self._config.request
        calls_possible = request.allow_calls and bool(request.gadgets)
        if plan.output is None:
            return None
        return AnswerFinder(
            plan.output, self.display, calls_possible=calls_possible, keep_elements=plan.keep_elements
        )

    async def _judge(self, problem: str | None) -> None:
        """Hold a reply that would end the run to the output type and the checks."""
        finder, text = self._reply.finder, self._reply.prose.text()
        fault: Fault = "no_answer"
        try:
            if problem:
                raise InvalidOutput(problem)
            fault = "type"
            answer = await finder.finish(text) if finder else text
            fault = "check"
            for check in self._config.checks:
                bound: Any = given_deps(check, self._plan.deps, answer)
                if await call_unblocked(bound) is False:
                    raise InvalidOutput("The answer did not pass its check.")
        except InvalidOutput as error:
            error.text = text
            self._fail(error, fault, self.display.shown)
            if finder and fault == "type" and self._outcome.retry_at is None:
                finder.cut_off(self._reply.prose)
        except BaseException:
            if fault == "check":  # what could not be checked must not stand either
                self._outcome.fault = fault
                self.display.withdraw(
                    self.display.shown, InvalidOutput("The answer's check did not finish.", text=text)
                )
            raise
        else:
            self._outcome.object = answer if finder else None

    def _fail(self, error: MidstreamError, fault: Fault, shown: int) -> None:
        retry = self._recover(error, fault)
        self._outcome.error, self._outcome.fault = error, fault
        if retry:
            self._outcome.retry_at = time.monotonic() + retry.delay
        # Text that failed a check must not stand, even when the run ends here.
        if retry or fault == "check":
            self.display.withdraw(shown, error, retry)
