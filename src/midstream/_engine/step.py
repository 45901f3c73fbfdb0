"""One reply and its calls."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable
from contextlib import aclosing
from typing import Protocol

from midstream._core.errors import InvalidOutput, MidstreamError, ModelError, StreamInterrupted
from midstream._core.messages import GadgetCall, GadgetResult, Message, note
from midstream._core.results import FinishReason, Step
from midstream._engine.calls.job import Job
from midstream._engine.calls.scheduler import Scheduler
from midstream._engine.calls.scope import RunScope, Suspended
from midstream._engine.configure import ActiveAgent, StepConfig
from midstream._engine.output.display import Display, Retry
from midstream._engine.output.finder import AnswerFinder
from midstream._engine.output.judge import check_answer
from midstream._engine.reply import Reply
from midstream._engine.state.entries import Began, Concluded, Fault, Judgement, Replied, StepEnded, Withdrawn
from midstream._engine.state.records import CallRecord, OpenStep
from midstream._engine.state.stops import interrupted
from midstream._models.prices import Charge
from midstream._protocols.items import Item
from midstream._protocols.reader import ReplyReader

_MOST_REPLIES_WITH_NO_ANSWER = 2  # in a row, before the one that ends the run

Submit = Callable[[Job, GadgetResult | None], None]


class Intake(Protocol):
    """A gadget whose calls may begin while they are written. All of a reply's calls pass through it."""

    def in_step(self, config: StepConfig, scheduler: Scheduler, reply: Reply) -> Submit: ...


class StepRunner:
    """Without an `agent`, a failed request is not tried again."""

    def __init__(self, config: StepConfig, scope: RunScope, agent: ActiveAgent | None) -> None:
        state = scope.log.state
        self.scheduler = Scheduler(scope, config.rules, state)
        self.error: MidstreamError | None = None
        self.retry_at: float | None = None  # if the model is asked again after that error
        self._config = config
        self._scope = scope
        self._agent = agent
        self._log = scope.log
        self._display = Display(scope.feed, state.totals.steps + (state.closing_words is None))
        self.reply = Reply(scope.feed.put, self._display, self._finder, scope.log, self._submit)
        self._end = StepEnded()
        self._has_handoff = False
        self._step: OpenStep
        intake: Intake | None = config.profile.toolbox.scripts
        self._schedule = (
            intake.in_step(config, self.scheduler, self.reply) if intake else self.scheduler.submit
        )

    async def run(self) -> None:
        """Send the request, and see its reply and calls through."""
        scheduler, reply, step = self.scheduler, self.reply, self._begin()
        reader = ReplyReader(self._config.request, self._config.rules.gadgets, lambda: reply.prose.text())
        try:
            await self._read(reader)
        except ModelError as error:
            self._broke_off(error)
        else:
            if self._agent:
                self._agent.replied(step.usage)
            if not step.is_whole:
                scheduler.interrupt(f"the reply ended ({step.ending})", running_too=False)
            scheduler.reply_ended.set()
            if step.ending == "done" and not scheduler.jobs:
                await self._judge(reader.problem, may_retype=True)
            elif reply.finder:
                reply.finder.cut_off(reply.prose)
        await self.finish()

    async def resume(self) -> None:
        """Take up the calls that are still open. A new prompt turns the unanswered ones down."""
        step = self._begin()
        self.scheduler.reply_ended.set()
        for record in list(step.calls.values()):
            self._schedule(Job(record), _turned_down(record, step) if step.moved_on else None)
        await self.finish()

    async def conclude(self, closing_words: str) -> None:
        """Take what a gadget gave `finish` as the answer."""
        self.reply.take([closing_words])
        self._log.write(Concluded(await self._judge(None, may_retype=False)))

    async def finish(self) -> None:
        """Wait for the calls, and end the step. A stop calls this again until it returns."""
        await self.scheduler.drain()
        if self._scope.suspension.held_back and self._step.unfinished():
            raise Suspended
        self._log.write(self._end)

    def _begin(self) -> OpenStep:
        self._log.write(Began(self._config.handoffs))
        assert self._log.state.step
        self._step = self._log.state.step
        return self._step

    async def _read(self, reader: ReplyReader) -> None:
        config = self._config
        ending: FinishReason = "interrupted"
        async with config.rules.hooks.around(config.request) as report:
            keeps_prose = True
            try:
                await self._stream(reader)
                if reader.stop is None:
                    raise StreamInterrupted("The stream ended before the reply had finished.")
                items: list[Item] = []
                reader.finish(items)
                self.reply.take(items)
                ending = reader.stop.reason
            except ModelError:
                keeps_prose = False
                raise
            finally:
                if keeps_prose:
                    self.reply.end()
                charge = Charge(config.request.model, config.prices, reader.usage, reader.bill)
                charged = charge if reader.usage or reader.stop else None
                self._log.write(Replied(ending, charged))
                self._scope.ledger.settle(charged, config.profile)
                if report:
                    so_far = self._so_far()
                    number = self._log.state.totals.steps + 1
                    report(Step(number, so_far.text, so_far.calls, (), self._step.usage, ending)._copied())

    async def _stream(self, reader: ReplyReader) -> None:
        feed, take, jobs, submitted = self._scope.feed, self.reply.take, self.scheduler.jobs, 0
        async with aclosing(self._config.model.stream(reader.request)) as stream:
            async for deltas in stream:
                items: list[Item] = []
                reader.feed(deltas, items)
                take(items)
                if len(jobs) > submitted:
                    submitted = len(jobs)
                    await asyncio.sleep(0)  # the calls start now, even if the next read is already there
                if feed.backed_up:
                    await feed.reader_caught_up()

    def _so_far(self) -> Message:
        rest = (part for entry in self.reply.unwritten() for part in entry.parts)
        return Message("assistant", (*self._step.parts, *rest))

    def _broke_off(self, error: ModelError) -> None:
        """The run goes on from the closed calls if one has started. Otherwise nothing of the reply stays."""
        end, agent = self._end, self._agent
        self.scheduler.interrupt("the reply broke off", running_too=False)
        if not any(job.started for job in self.scheduler.jobs.values()):
            self._log.write(Withdrawn())
        text, retry = self._so_far().text, agent.after_failure(error) if agent else None
        end.fell_back = agent is not None and agent.models.failed > self._log.state.models_failed
        end.broken_text = "" if retry else text
        self._fail(error, retry, self.reply.cut_back(keep_calls=not self._step.is_withdrawn))

    def _submit(self, call: GadgetCall, problem: str | None) -> None:
        verdict = None
        if not self._config.request.allow_calls:
            verdict = call.outcome("skipped", "Not run: no more calls can be made. Give your answer.")
        elif problem and call.gadget_name in self._config.rules.gadgets:
            verdict = call.outcome("error", problem)
        elif call.gadget_name in self._config.handoffs:
            if self._has_handoff:
                verdict = call.outcome("skipped", "Not run: a reply can hand the conversation off only once.")
            self._has_handoff = True
        self._schedule(Job(self._step.calls[call.invocation_id]), verdict)

    def _finder(self) -> AnswerFinder | None:
        config, request = self._config, self._config.request
        if config.output is None:
            return None
        calls_possible = request.allow_calls and bool(request.gadgets)
        return AnswerFinder(
            config.output, self._display, calls_possible=calls_possible, keep_elements=config.keep_elements
        )

    async def _judge(self, problem: str | None, *, may_retype: bool) -> Judgement:
        """Hold a reply that would end the run to the output type and the checks."""
        finder, text, display = self.reply.finder, self.reply.prose.text(), self._display
        judgement = self._end.judgement = Judgement()
        fault: Fault = "no_answer"
        try:
            if problem:
                raise InvalidOutput(problem)
            fault = "type"
            answer = await finder.finish(text) if finder else text
            fault = "check"
            await check_answer(answer, self._config.checks, self._scope.deps)
        except InvalidOutput as error:
            error.text, judgement.fault = text, fault
            retry = self._repair(fault) if may_retype or fault != "type" else None
            if retry:
                again = "Give the whole answer again, corrected."
                judgement.note = note(f"{error}\n{'Answer, or make a call properly.' if problem else again}")
            self._fail(error, retry, display.shown)
            if not retry and fault == "check":  # text that failed a check must not stand, even at the end
                display.withdraw(display.shown, error)
            elif not retry and finder and fault == "type":
                finder.cut_off(self.reply.prose)
        except BaseException:
            if fault == "check":  # what could not be checked must not stand either
                judgement.fault = fault
                display.withdraw(
                    display.shown, InvalidOutput("The answer's check did not finish.", text=text)
                )
            raise
        else:
            judgement.accepted, judgement.object = True, answer if finder else None
        return judgement

    def _repair(self, fault: Fault) -> Retry | None:
        totals = self._log.state.totals
        if fault == "no_answer":
            used, most = totals.replies_with_no_answer, _MOST_REPLIES_WITH_NO_ANSWER
        else:
            used, most = totals.repairs, self._config.profile.settings.max_repairs
        return Retry(used + 1, 0.0, self._config.model.info.name) if self._agent and used < most else None

    def _fail(self, error: MidstreamError, retry: Retry | None, shown: int) -> None:
        self.error = error
        if retry:
            self.retry_at = time.monotonic() + retry.delay
            self._display.withdraw(shown, error, retry)


def _turned_down(record: CallRecord, step: OpenStep) -> GadgetResult | None:
    """The outcome of an open call, if a new prompt settles it."""
    call, child = record.call, record.own_child
    if record.result or record.answer or (child and any(inner.answer for _, inner in child.records())):
        return None
    if child:
        line = f" It had reached line {child.script.line}." if child.script else ""
        partly = f"It may have done part of its work.{line}"
        return call.outcome("denied", f"Denied: the user sent a new message instead. {partly}")
    if record.kind or record.wait == "result":
        return interrupted(record, "the user sent a new message")
    if record.is_waiting:
        return call.outcome("denied", "Denied: the user sent a new message instead.")
    return (
        None if step.has_answers else call.outcome("skipped", "Not run: the user sent a new message first.")
    )
