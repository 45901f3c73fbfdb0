"""When each call of a step runs, and how it comes to exactly one outcome.

A call is one task, which prepares, executes and finalises it. A call that nobody answers for ends its task
held, and so does each call that waits for it. A step has paused if it ends with a held call.
"""

from __future__ import annotations

import asyncio
import contextvars
import time
from collections.abc import Coroutine, Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from midstream._core.errors import did_you_mean
from midstream._core.events import (
    ApprovalRequiredEvent,
    GadgetResultEvent,
    HumanInputRequiredEvent,
    OpenRequest,
)
from midstream._core.history import HeldCall
from midstream._core.limits import HOOK_SECONDS_AFTER_STOP, SECONDS_FOR_STRAY_THREAD, SECONDS_TO_STOP
from midstream._core.messages import GadgetCall, GadgetResult
from midstream._engine.calls.host import CallHost, CallRules, RunScope, StrayThread, ask
from midstream._engine.calls.states import Job, State
from midstream._engine.context.excerpts import head_and_tail
from midstream._gadget import Gadget, ask_question
from midstream._gadget.invocation import awaited, error_text, execute, logger, with_deps


class _Ready(NamedTuple):
    call: GadgetCall
    gadget: Gadget
    keywords: dict[str, Any]


class _Held(Exception):
    """Ends the preparing of a call that must wait for a person."""


class _Settled(Exception):
    """Ends the preparing of a call that will not run."""

    def __init__(self, result: GadgetResult) -> None:
        self.result = result


class Scheduler:
    def __init__(self, run: RunScope, rules: CallRules) -> None:
        self.jobs: dict[str, Job] = {}
        self.reply_ended = asyncio.Event()
        self.run = run
        self.rules = rules
        self.stopped_by: str | None = None
        self._inner: list[Job] = []  # the calls that scripts have made
        self._deadline: float | None = None  # once the run is stopping
        self._last_exclusive: list[Job] = []
        self._since_exclusive: list[Job] = []

    def submit(self, job: Job, verdict: GadgetResult | None = None) -> None:
        """`verdict` is an outcome that is already known, so that the call must not run."""
        gadget = job.gadget = self.rules.gadgets.get(job.call.gadget_name)
        verdict = verdict or self._unknown_names(job.call)
        job.stopped_by = self.stopped_by
        earlier = self._last_exclusive
        if gadget and gadget.exclusive:
            earlier, self._last_exclusive, self._since_exclusive = earlier + self._since_exclusive, [job], []
        else:
            self._since_exclusive.append(job)
        self.jobs[job.call.invocation_id] = job
        self._start(job, self._run_job(job, earlier, verdict))

    def submit_inner(self, job: Job, verdict: GadgetResult | None = None) -> None:
        """A script's call, whose turn has come. It runs in the script's context, and so within its span."""
        job.gadget, job.stopped_by = self.rules.gadgets.get(job.call.gadget_name), self.stopped_by
        self._inner.append(job)
        work = self._run_job(job, (), verdict or self._unknown_names(job.call))
        job.task = asyncio.create_task(work, context=contextvars.copy_context())

    def interrupt(self, why: str, *, running_too: bool) -> None:
        """No call starts from now on, and none is left waiting for a later run."""
        self.stopped_by = self.stopped_by or why
        if running_too and self._deadline is None:
            self._deadline = time.monotonic() + SECONDS_TO_STOP
        for script in [job.script for job in self.jobs.values() if job.script]:
            script.stop(why)
        self._stop([*self._inner, *self.jobs.values()], why, running_too=running_too)

    async def drain(self) -> None:
        """Wait until no call is running, and none can start."""
        await self._wait([*self.jobs.values(), *self._inner])
        if self.stopped_by:
            await self.end([*self._inner, *self.jobs.values()], self.stopped_by)

    async def end(self, jobs: Sequence[Job], why: str) -> None:
        """Bring each of these calls to an outcome. One that has not started never will."""
        self._stop([job for job in jobs if not job.decided.is_set()], why, running_too=False)
        await self._wait(jobs)
        for job in jobs:
            if job.state is State.HELD and job.task.done():
                job.stopped_by = job.stopped_by or why
                self._start(job, self._run_job(job, (), job.interrupted()))
        await self._wait(jobs)
        for job in jobs:
            if job.state is not State.DONE:  # it has outlasted the deadline
                job.task.cancel()
                self._record(job, job.interrupted())

    def _stop(self, jobs: Sequence[Job], why: str, *, running_too: bool) -> None:
        for job in jobs:
            if job.state is State.FINALISING or job.state is State.DONE:
                self._bound_hooks(job)
            elif job.stopped_by is None and (running_too or not job.started or job.state is State.HELD):
                job.stopped_by = why
                if job.state is State.PREPARING or job.state is State.EXECUTING:
                    job.task.cancel()

    def _start(self, job: Job, work: Coroutine[Any, Any, bool]) -> None:
        job.task = asyncio.create_task(work, context=self.run.context.copy())

    async def _wait(self, jobs: Sequence[Job]) -> None:
        if tasks := [job.task for job in jobs if not job.task.done()]:
            await asyncio.wait(tasks, timeout=self._deadline and max(0.0, self._deadline - time.monotonic()))

    def _unknown_names(self, call: GadgetCall) -> GadgetResult | None:
        gadgets = self.rules.gadgets
        if call.gadget_name not in gadgets:
            nearest, offered = did_you_mean(call.gadget_name, gadgets), ", ".join(gadgets) or "none"
            return call.outcome(
                "error", f"There is no gadget {call.gadget_name!r}.{nearest} Available: {offered}."
            )
        for name in call.dependencies:
            if name not in self.jobs and name not in self.run.statuses:
                return call.outcome(
                    "skipped", f"Not run: it depends on {name!r}, which is no earlier call's id."
                )
        return None

    async def _run_job(self, job: Job, earlier: Sequence[Job], outcome: GadgetResult | None) -> bool:
        try:
            if job.state is State.NEW and not (outcome or job.stopped_by):
                job.move(State.PREPARING)
                await self._execute(job, await self._prepare(job, earlier))
        except _Held:
            if job.state is not State.DONE:
                job.move(State.HELD)
            return False
        except _Settled as settled:
            outcome = settled.result
        except asyncio.CancelledError:
            pass
        except GeneratorExit:
            raise
        except BaseException as error:
            job.stopped_by = job.stopped_by or "the run stopped"  # so that the stop does not cancel this task
            self.run.fail(error)
        if job.script:  # its result is announced after those of its calls
            await self._wait([inner for inner in self._inner if inner.parent is job])
        if job.state is not State.DONE:
            await self._finalise(job, outcome or job.interrupted())
        return await _all_done(earlier)

    async def _prepare(self, job: Job, earlier: Sequence[Job]) -> _Ready:
        call, gadget = job.held.call if job.held else job.call, self.rules.gadgets[job.call.gadget_name]
        await self._await_dependencies(call)
        if not (gadget.eager and self.rules.eager):
            await self.reply_ended.wait()
        is_question = gadget.execute is ask_question
        # People are asked ahead of a call's turn, so that one pause holds all the requests of a reply.
        if not (gadget.needs_approval or is_question or job.held):
            await _await_turn(earlier)
        if not job.held:
            changed = await self.rules.hooks.before_call(call)
            if isinstance(changed, GadgetResult):
                raise _Settled(changed)
            call = changed
        try:
            ready = _Ready(call, gadget, await gadget._validated(call.parameters))
        except ValueError as error:
            raise _Settled(call.outcome("error", str(error))) from None
        if is_question:
            await self._await_approval(job, ready, early=False)
            return ready
        strays = self.run.stray_threads if gadget.exclusive else ()
        early = bool(strays) or any(not other.task.done() or not other.result for other in earlier)
        await self._await_approval(job, ready, early=early)
        await _await_turn(earlier)
        if gadget.exclusive:
            await self._await_stray_threads(call)
        if early:  # what ran meanwhile may have changed what its predicate looks at
            await self._await_approval(job, ready, early=False)
        return ready

    async def _execute(self, job: Job, ready: _Ready) -> None:
        call, gadget, keywords = ready
        if gadget.execute is ask_question:
            await _begin(job)
            answer = await self._ask(job, HumanInputRequiredEvent(keywords["question"], call))
            raise _Settled(call.outcome("ok", answer) if isinstance(answer, str) else _denied(call, answer))
        async with nullcontext() if job.script else self.run.slots:
            await _begin(job)
            async with self.rules.hooks.around(call) as report:
                siblings = self._inner if job.parent else self.jobs.values()
                host = CallHost(self.run, self.rules, job, call, siblings)
                result = await (job.script.run(call) if job.script else execute(gadget, keywords, host))
                job.gave_json = host.gave_json
                if host.thread and not host.thread.done() and not gadget.read_only:
                    self.run.stray_threads.append(StrayThread(gadget.name, host.thread, time.monotonic()))
                if not job.requests and job.state is not State.DONE:
                    await self._finalise(job, result)
                    if report:
                        report(job.result)
        if job.requests:
            raise _Held

    async def _finalise(self, job: Job, result: GadgetResult) -> None:
        job.move(State.FINALISING)
        self._bound_hooks(job)
        try:
            result = await self.rules.hooks.after_call(result)
        except asyncio.CancelledError:
            result = _withheld(result, "the run stopped while a hook had it")
        except GeneratorExit:
            raise
        except BaseException as error:
            self.run.fail(error)
            result = _withheld(result, "a hook failed on it")
        if job.state is not State.DONE:
            self._record(job, result)

    def _record(self, job: Job, result: GadgetResult) -> None:
        if job.state is not State.FINALISING:
            job.move(State.FINALISING)
        job.result = result if job.parent else head_and_tail(result, self.rules.result_limit)
        job.move(State.DONE)
        self.run.feed.put(GadgetResultEvent(job.result))

    def _bound_hooks(self, job: Job) -> None:
        """Work that was done should keep its result through a stop, but no hook may hold the stop up."""
        if self._deadline and not job.task.done():
            job.task.get_loop().call_later(HOOK_SECONDS_AFTER_STOP, job.task.cancel)

    async def _await_dependencies(self, call: GadgetCall) -> None:
        for name in call.dependencies:
            if other := self.jobs.get(name):
                await other.decided.wait()
                if other.result is None:
                    raise _Held
            status = other.result.status if other and other.result else self.run.statuses[name]
            if status != "ok":
                raise _Settled(
                    call.outcome("skipped", f"Not run: it depends on {name!r}, which ended as {status}.")
                )

    async def _await_approval(self, job: Job, ready: _Ready, *, early: bool) -> None:
        call, rule = ready.call, ready.gadget.needs_approval
        needed = job.held.state == "approval" if job.held else rule
        if callable(needed):
            try:
                # A predicate sees the parameters as they will be used: converted, and with their defaults.
                parameters = to_jsonable_python(ready.keywords, fallback=str)
                needed = bool(await awaited(with_deps(needed, self.run.deps)(parameters)))
            except Exception as error:
                if early:
                    return
                logger.exception("The needs_approval predicate of %s raised", call.gadget_name)
                text = f"Not run: the check for whether it needs approval failed ({error_text(error)})."
                raise _Settled(replace(call.outcome("error", text), unexpected=True)) from None
        if needed:
            answer = await self._ask(job, ApprovalRequiredEvent(call))
            if answer is not True:
                raise _Settled(_denied(call, answer))
            job.held, job.answers = HeldCall(call, "approved"), {}

    async def _await_stray_threads(self, call: GadgetCall) -> None:
        for name, ended, since in self.run.stray_threads:
            if not ended.done() and (left := since + SECONDS_FOR_STRAY_THREAD - time.monotonic()) > 0:
                await asyncio.wait([asyncio.wrap_future(ended)], timeout=left)
            if not ended.done():
                why = f"Not run: it must run alone, and a call of {name} that timed out is still running."
                raise _Settled(call.outcome("skipped", why))

    async def _ask(self, job: Job, request: OpenRequest) -> str | bool:
        answer = job.answers.get(request.invocation_id)
        if answer is None and (answer := await ask(self.run, self.rules, request)) is None:
            job.requests = [request]
            job.held = HeldCall(
                request.call, "approval" if request.type == "approval_required" else "question"
            )
            raise _Held
        return answer


async def _begin(job: Job) -> None:
    if job.stopped_by:
        await asyncio.sleep(0)  # a cancel that is on its way lands here, and not in a hook
        raise asyncio.CancelledError
    job.move(State.EXECUTING)


async def _all_done(jobs: Sequence[Job]) -> bool:
    for job in jobs:
        if not await asyncio.shield(job.task):
            return False
    return True


async def _await_turn(earlier: Sequence[Job]) -> None:
    if not await _all_done(earlier):
        raise _Held


def _denied(call: GadgetCall, reason: str | bool) -> GadgetResult:
    return call.outcome(
        "denied", f"The user denied this call: {reason}" if reason else "The user denied this call."
    )


def _withheld(result: GadgetResult, why: str) -> GadgetResult:
    return replace(result.with_text(f"The result was withheld, because {why}."), attachments=())
