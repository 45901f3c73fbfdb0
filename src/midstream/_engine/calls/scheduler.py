"""When each call of a step runs, and how it comes to exactly one outcome.

A call is one task, which prepares, executes and finalises it. A call that nobody answers for ends its task
held, and so does each call that waits for it. A step has paused if it ends with a held call.
"""

from __future__ import annotations

import asyncio
import contextvars
import json
import time
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import replace

from midstream._core.errors import did_you_mean
from midstream._core.history import Wait
from midstream._core.limits import HOOK_SECONDS_AFTER_STOP, SECONDS_TO_STOP
from midstream._core.messages import GadgetCall, GadgetResult, copied
from midstream._engine.calls.approval import Approvals, MustWait, Ready, Settled
from midstream._engine.calls.host import CallHost
from midstream._engine.calls.job import Job, Phase
from midstream._engine.calls.order import (
    WrittenOrder,
    all_done,
    await_dependencies,
    await_stray_threads,
    await_turn,
)
from midstream._engine.calls.scope import CallRules, RunScope, StrayThread
from midstream._engine.context.excerpts import head_and_tail
from midstream._engine.state.accounts import all_outcomes_known, with_account, with_edit_noted
from midstream._engine.state.entries import CallKind, Finished, Postponed, Refused, Started
from midstream._engine.state.state import State
from midstream._engine.state.stops import RUN_STOPPED, after_stop, interrupted
from midstream._gadget import Gadget
from midstream._gadget.context import ask_question, run_elsewhere
from midstream._gadget.invocation import execute


class Scheduler:
    """For the calls of a reply or else, with a `parent`, for those that a call's body makes."""

    def __init__(self, run: RunScope, rules: CallRules, state: State, parent: Job | None = None) -> None:
        self.jobs: dict[str, Job] = {}
        self.reply_ended = asyncio.Event()
        self.run = run
        self.rules = rules
        self.state = state
        self.stopped_by: str | None = None
        self.on_result: Callable[[GadgetResult], None] | None = None
        self._parent = parent
        self._approvals = Approvals(run, rules, state)
        self._deadline: float | None = None  # once the run is stopping
        self._order = WrittenOrder()

    def within(self, job: Job, state: State) -> Scheduler:
        """One for the calls of this job's body, which keeps them in order itself."""
        inner = Scheduler(self.run, self.rules, state, job)
        inner.reply_ended, inner.stopped_by = self.reply_ended, self.stopped_by
        return inner

    def submit(self, job: Job, verdict: GadgetResult | None = None) -> None:
        """`verdict` is an outcome that is already known, so that the call must not run."""
        record, call = job.record, job.record.call
        job.gadget = self.rules.gadgets.get(call.gadget_name)
        job.stopped_by = self.stopped_by
        if record.result:
            job.phase, job.result = Phase.DONE, record.result
        elif verdict := record.refusal or verdict or self._unknown_names(call):
            self.run.log.write(Refused(call.invocation_id, verdict.status, verdict.text), self.state)
        if not self._parent:
            self._order.add(job)
        self.jobs[call.invocation_id] = job
        self._start(job)

    def interrupt(self, why: str, *, running_too: bool) -> None:
        """No call starts from now on, and none is left waiting for a later run."""
        self.stopped_by = self.stopped_by or why
        if running_too and self._deadline is None:
            self._deadline = time.monotonic() + SECONDS_TO_STOP
        for body in [job.body for job in self.jobs.values() if job.body]:
            body.stop(why, running_too=running_too)
        for job in self.jobs.values():
            if job.phase is Phase.FINALISING or job.phase is Phase.DONE:
                self._bound_hooks(job)
            elif job.stopped_by is None and (running_too or not job.started or job.phase is Phase.HELD):
                job.stopped_by = why
                if job.phase is Phase.PREPARING or job.phase is Phase.EXECUTING:
                    job.task.cancel()

    async def drain(self) -> None:
        """Wait until no call is running, and none can start. After `interrupt`, each then has its outcome."""
        await self._wait()
        if self.stopped_by:
            for job in self.jobs.values():
                if job.phase is Phase.HELD and job.task.done():
                    job.stopped_by = job.stopped_by or self.stopped_by
                    self._start(job)
            await self._wait()
            for job in self.jobs.values():
                if job.phase is not Phase.DONE:  # it has outlasted the deadline
                    job.task.cancel()
                    self._record(job, self._interrupted(job))

    def _start(self, job: Job) -> None:
        # A body's calls run in its context, and so within its span.
        context = contextvars.copy_context() if self._parent else self.run.context.copy()
        job.task = asyncio.create_task(self._run_job(job), context=context)

    async def _wait(self) -> None:
        if tasks := [job.task for job in self.jobs.values() if not job.task.done()]:
            await asyncio.wait(tasks, timeout=self._deadline and max(0.0, self._deadline - time.monotonic()))

    def _unknown_names(self, call: GadgetCall) -> GadgetResult | None:
        gadgets = self.rules.gadgets
        if call.gadget_name not in gadgets:
            nearest, offered = did_you_mean(call.gadget_name, gadgets), ", ".join(gadgets) or "none"
            return call.outcome(
                "error", f"There is no gadget {call.gadget_name!r}.{nearest} Available: {offered}."
            )
        for name in call.dependencies:
            if name not in self.jobs and name not in self.state.conversation.statuses:
                return call.outcome(
                    "skipped", f"Not run: it depends on {name!r}, which is no earlier call's id."
                )
        return None

    def _as_known(self, call: GadgetCall) -> GadgetCall:
        """With the id by which events, hooks and people know it."""
        return copied(call, f"{self.state.name}/") if self._parent else call

    def _interrupted(self, job: Job) -> GadgetResult:
        result = interrupted(job.record, job.stopped_by or RUN_STOPPED)
        return copied(result, f"{self.state.name}/") if self._parent else result

    async def _run_job(self, job: Job) -> bool:
        outcome = None
        try:
            if job.phase is Phase.NEW and not (job.record.refusal or job.stopped_by):
                job.move(Phase.PREPARING)
                await self._execute(job, await self._prepare(job))
        except MustWait:
            if job.phase is not Phase.DONE:
                job.move(Phase.HELD)
            return False
        except Settled as settled:
            outcome = settled.result
        except asyncio.CancelledError:
            pass
        except GeneratorExit:
            raise
        except BaseException as error:
            job.stopped_by = job.stopped_by or RUN_STOPPED  # so that the stop does not cancel this task
            self.run.fail(error)
        if job.phase is not Phase.DONE:
            await self._finalise(job, outcome or self._interrupted(job))
        follows, job.follows = job.follows, ()
        return await all_done(follows) if follows else True

    async def _prepare(self, job: Job) -> Ready:
        record, gadget, approvals = job.record, job.gadget, self._approvals
        assert gadget
        call = self._as_known(record.prepared or record.call)
        if call.dependencies:
            await await_dependencies(call, self.jobs, self.state.conversation.statuses)
        # What someone else runs cannot be taken back if the reply then breaks off.
        if not (gadget.eager and self.rules.eager) or gadget.execute is run_elsewhere:
            await self.reply_ended.wait()
        is_question = gadget.execute is ask_question
        # People are asked ahead of a call's turn, so that one pause holds all the requests of a reply.
        if job.follows and not (gadget.needs_approval or is_question or record.prepared):
            await await_turn(job)
        ready = await approvals.validated(call, gadget, hooks=not record.prepared)
        if is_question:
            return await approvals.approved(record, ready, early=False)
        strays = self.run.family.stray_threads if gadget.exclusive else ()
        early = bool(strays) or any(not other.task.done() or not other.result for other in job.follows)
        if gadget.needs_approval or record.wait:
            ready = await approvals.approved(record, ready, early=early)
        if job.follows:
            await await_turn(job)
        if gadget.exclusive:
            await await_stray_threads(call, strays)
        # What ran meanwhile may have changed what its predicate looks at.
        return await approvals.approved(record, ready, early=False) if early else ready

    async def _execute(self, job: Job, ready: Ready) -> None:
        call, gadget, keywords = ready
        if gadget.execute is ask_question or gadget.execute is run_elsewhere:
            raise Settled(await self._ask(job, ready))
        async with nullcontext() if job.body else self.run.slots:
            await self._begin(job, call, "parent" if job.body else self._kind_of(gadget))
            async with self.rules.hooks.around(call) as report:
                if job.body:
                    result = await job.body.run(call)
                else:
                    host = CallHost(self.run, self.rules, self.state, job, call)
                    result = await execute(gadget, keywords, host)
                    result, job.is_json = None if host.is_held else result, host.gave_json
                    if host.thread and not host.thread.done() and not gadget.read_only:
                        stray = StrayThread(gadget.name, host.thread, time.monotonic())
                        self.run.family.stray_threads.append(stray)
                if result and job.phase is not Phase.DONE:
                    await self._finalise(job, result)
                    if report and job.result:
                        report(copied(job.result))
        if result is None:
            raise MustWait

    async def _ask(self, job: Job, ready: Ready) -> GadgetResult:
        call, gadget, keywords = ready
        wait: Wait = "question" if gadget.execute is ask_question else "result"
        if wait == "question":
            call = replace(call, parameters=keywords)
        kind = "read_only" if wait == "question" else self._kind_of(gadget)
        if not job.record.answer:
            await self._begin(job, call, kind)
        answer = await self._approvals.outcome_from_outside(job.record, wait, call)
        if not job.record.kind:  # it was done during a pause
            self.run.log.write(Started(job.record.call.invocation_id, kind), self.state)
        job.started, job.is_json = True, answer.is_json
        return replace(
            call.outcome("ok" if answer.ok else "error", answer.text), attachments=answer.attachments
        )

    def _kind_of(self, gadget: Gadget) -> CallKind:
        if gadget._makes_calls:
            return "parent"
        return "read_only" if gadget.read_only else "idempotent" if gadget.idempotent else "effects"

    async def _begin(self, job: Job, call: GadgetCall, kind: CallKind) -> None:
        """A call that may have effects is in the journal, and on its disk, before it starts."""
        run, record, id = self.run, job.record, job.record.call.invocation_id
        if job.stopped_by:
            await asyncio.sleep(0)  # a cancel that is on its way lands here, and not in a hook
            raise asyncio.CancelledError
        # A call that began while it was written may have closed since it was validated.
        changes = record.changes_in(call) if not job.body or self.rules.hooks.judges_scripts else None
        run.log.write(Started(id, kind, changes), self.state)
        journal, has_effects = run.log.journal, kind == "effects" or kind == "idempotent"
        # A rerun is recorded first too, or a read that kills its process would be run for ever.
        must_record = journal is not None and (has_effects or record.starts > 1 or not journal.is_current)
        if must_record or run.is_stopping or run.suspension.wanted:
            try:
                if not await run.may_go_on(durable=has_effects):
                    raise MustWait
            except BaseException:
                run.log.write(Postponed(id), self.state)
                raise
        job.move(Phase.EXECUTING)
        if not job.body:
            job.started = (self._parent or job).started = True

    async def _finalise(self, job: Job, result: GadgetResult) -> None:
        job.move(Phase.FINALISING)
        self._bound_hooks(job)
        is_whole = result.status == "ok"
        try:
            result = await self.rules.hooks.after_call(result)
        except asyncio.CancelledError:
            result, is_whole = _withheld(result, "the run stopped while a hook had it"), False
        except GeneratorExit:
            raise
        except BaseException as error:
            self.run.fail(error)
            result, is_whole = _withheld(result, "a hook failed on it"), False
        if job.phase is not Phase.DONE:
            self._record(job, result, is_whole=is_whole and result.status == "ok")

    def _record(self, job: Job, result: GadgetResult, *, is_whole: bool = False) -> None:
        """Unless a result `is_whole`, the model is also told of the calls that this one made."""
        record, log = job.record, self.run.log
        if job.phase is not Phase.FINALISING:
            job.move(Phase.FINALISING)
        for child in record.children.values():
            log.write_all(after_stop(child, job.stopped_by or "its caller ended", record.refusal))
        if record.children and not (is_whole and (self._parent or all_outcomes_known(record))):
            result = with_account(result, record)
        if self._parent:
            job.result, result = result, replace(result, invocation_id=record.call.invocation_id)
        else:
            limit = min(self.rules.result_limit, (job.gadget and job.gadget._result_limit) or 1 << 62)
            job.result = result = head_and_tail(with_edit_noted(result) if record.edited else result, limit)
        job.move(Phase.DONE)
        log.write(Finished(result, self._parent is not None and _is_json(job), job.closing_words), self.state)
        if self.on_result:
            self.on_result(result)

    def _bound_hooks(self, job: Job) -> None:
        """Work that was done should keep its result through a stop, but no hook may hold the stop up."""
        if self._deadline and not job.task.done():
            job.task.get_loop().call_later(HOOK_SECONDS_AFTER_STOP, job.task.cancel)


def _is_json(job: Job) -> bool:
    """Of a result that a hook gave in place of the gadget's, only the return type tells."""
    returns = None if job.started or not job.gadget else job.gadget._return_schema
    if not (job.result and (job.is_json or (returns and returns.get("type") != "string"))):
        return False
    try:
        json.loads(job.result.text)
    except (ValueError, RecursionError):  # a hook has made other text of it
        return False
    return True


def _withheld(result: GadgetResult, why: str) -> GadgetResult:
    return replace(result.with_text(f"The result was withheld, because {why}."), attachments=())
