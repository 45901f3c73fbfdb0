"""A run's one task: it opens the log, drives the loop, and every stop passes through it."""

from __future__ import annotations

import asyncio
import contextvars
from collections.abc import Awaitable, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from midstream._core.errors import MidstreamError, UsageError
from midstream._core.events import FinishEvent
from midstream._core.history import History
from midstream._core.limits import HOOK_SECONDS_AFTER_STOP
from midstream._core.messages import Message
from midstream._core.results import RunResult, StopReason
from midstream._engine.background import is_background_thread
from midstream._engine.calls.requests import Requests
from midstream._engine.calls.scope import Family, RunScope, Suspended, Suspension
from midstream._engine.feed import Feed
from midstream._engine.hooks import Hooks
from midstream._engine.ledger import Budget, Ledger
from midstream._engine.loop import Loop
from midstream._engine.output.display import Display
from midstream._engine.output.judge import show_again
from midstream._engine.plan import Plan
from midstream._engine.state.encoding import error_data
from midstream._engine.state.entries import Ended, Loaded
from midstream._engine.state.log import Journal, Log
from midstream._engine.state.state import State
from midstream._engine.state.stops import RUN_STOPPED, after_stop, result_of
from midstream._models.prices import load_prices


class Start(NamedTuple):
    """What a run is asked, and where it starts from: a `history`, a `journal`, or a sub-agent's `state`."""

    prompt: Message | None = None
    answers: Mapping[str, object] = {}
    history: History | None = None
    journal: Journal | None = None
    state: State | None = None
    only_compact: bool = False


class Driver:
    def __init__(self, plan: Plan, start: Start) -> None:
        outer, journal = plan.outer, start.journal
        self.plan = plan
        self._hooks = Hooks((*plan.profile.settings.hooks, *plan.hooks), plan.deps)
        forward = outer.forward if outer else journal.add_event if journal else None
        self.feed = Feed(self._hooks.observers, self.stop, forward)
        self.requests = Requests(self.feed, outer)
        self.log = Log(start.state or State(), self.feed.put, outer.run.log if outer else None)
        # A sub-agent that runs inside another gadget could not be taken up again.
        is_own_call = outer is not None and self.log.state is outer.job.record.own_child
        self.suspension = outer.run.suspension if outer and is_own_call else Suspension()
        self.failure: BaseException | None = None
        self.stopping = False
        self.is_suspended = False
        self._start = start
        self._has_opened = False
        self._final: RunResult[Any] | None = None
        self._object: Any = None  # of an answer that another process accepted
        self._loop: Loop | None = None
        self._task: asyncio.Task[Any] | None = None
        self._timer: asyncio.TimerHandle | None = None
        if not journal:  # so that bad input is refused at once
            self._open()

    def result(self, reason: StopReason = "cancelled") -> RunResult[Any]:
        """How the run ended, or what it would come to if it were cancelled now."""
        if self._final:
            return self._final
        with self.log.lock:
            runner = self._loop.runner if self._loop else None
            result = result_of(self.log.state, reason, runner.reply.unwritten() if runner else ())
        if result.stop_reason != reason:
            return replace(result, stop_reason=reason, object=None)
        return (
            replace(result, object=self._object) if self._object is not None and reason == "done" else result
        )

    async def drive(self, run: Any) -> None:
        """`run` is what the `around` hooks are shown."""
        self._task = asyncio.current_task()
        reason: StopReason = "cancelled"
        try:
            async with self._hooks.around(run) as report:
                reason = await self._run_to_its_end()
                if report:
                    report(self.result("error" if self.failure else reason))
                if self.failure:
                    raise self.failure
        except asyncio.CancelledError:
            pass  # the task belongs to the run
        except GeneratorExit:
            raise
        except BaseException as error:  # SystemExit too, which would otherwise end the event loop
            self.failure = self.failure or error
        self.stopping, self._task = True, None
        if self._timer:
            self._timer.cancel()
        try:
            await self._end(reason)
        finally:
            self._final = self.result("error" if self.failure else reason)
            self.feed.put(FinishEvent(self._final))
            self.feed.close()
            if isinstance(self.failure, MidstreamError):
                self.failure.result = self._final

    def send(self, message: Message) -> None:
        self.log.send(message)

    async def opened(self) -> int | None:
        return await self._start.journal.opened() if self._start.journal else None

    def suspend(self) -> None:
        """Let the reply and the calls that are under way finish, begin nothing more, and let go."""
        self.suspension.wanted = True

    def stop(self, failure: BaseException | None = None) -> None:
        """Cancel the run, or fail it. Only the first stop cancels, so that cleaning up is not cut short."""
        self.failure = self.failure or failure
        self._interrupt_calls()
        if self._task and not self.stopping:
            self._task.cancel()
        if self._task and self._timer is None:
            self._insist_later()
        self.stopping = self.feed.stopping = True

    def _interrupt_calls(self) -> None:
        if self._loop and self._loop.runner:
            self._loop.runner.scheduler.interrupt(RUN_STOPPED, running_too=True)

    def _insist_later(self) -> None:
        """Cancel again and again, in case a hook is waiting, or has swallowed the first."""

        def insist() -> None:
            if self._task:
                self._task.cancel()
                self._insist_later()

        if self._timer:
            self._timer.cancel()
        if self._task:
            self._timer = self._task.get_loop().call_later(HOOK_SECONDS_AFTER_STOP, insist)

    def _open(self, *, cancelled: bool = False) -> None:
        log, start = self.log, self._start
        if start.history:
            if log.state.conversation.messages or log.state.step:
                raise UsageError("The conversation has begun, and has its own history. Leave history= out.")
            log.write(Loaded(start.history))
        if not start.only_compact:
            self._has_opened = log.open(
                start.prompt, start.answers, has_output_type=self.plan.output is not None, cancelled=cancelled
            )

    async def _claim(self, journal: Journal) -> None:
        state, posted, cancelled = await journal.open(self)
        with self.log.lock:
            sent_meanwhile = self.log.state.queued
            self.log.state, self.log.journal = state, journal
            for message in posted:
                self.log.send(message)
            self._open(cancelled=cancelled)
            for message in sent_meanwhile:
                self.log.send(message)
            if sent_meanwhile and not (self._has_opened or self._start.only_compact):
                self._has_opened = self.log.open(None, {}, has_output_type=self.plan.output is not None)

    async def _run_to_its_end(self) -> StopReason:
        reason: StopReason = "cancelled"
        scope = None
        try:
            if self._start.journal:
                await self._claim(self._start.journal)
            await self.feed.checkpoint(wait=False)
            scope = await self._new_scope()
            ending = await self._run_loop(scope)
            await self.feed.checkpoint()
            reason = ending
        except Suspended:
            self.is_suspended = True
            self.failure = self.failure or (None if self.plan.outer else self.suspension.error)
        except asyncio.CancelledError:
            pass  # it goes on only to give the open calls their outcomes
        except GeneratorExit:
            raise
        except BaseException as error:
            self.failure = self.failure or error
        self.stopping = True
        if scope:
            await self._wind_down(scope)
        return reason

    async def _run_loop(self, scope: RunScope) -> StopReason:
        state, output = self.log.state, self.plan.output
        self._loop = Loop(self.plan, scope)
        if self._start.only_compact:
            await self._loop.compact()
            return "done"
        was_answered, steps = state.ending == "done" or not self._has_opened, state.totals.steps
        reason = await self._loop.run() if self._has_opened else state.stop_reason or "done"
        if reason == "done" and was_answered and state.totals.steps == steps:
            with self.feed.unforwarded():
                self._object = await show_again(state.work.text, output, Display(self.feed, steps))
        elif reason not in ("done", "paused") and self._has_opened and self._start.journal:
            await scope.may_go_on(closing=True)  # a message that the store has accepted joins the history
        return reason

    async def _new_scope(self) -> RunScope:
        plan, outer = self.plan, self.plan.outer.run if self.plan.outer else None
        budget = plan.max_cost
        if budget is not None:
            await load_prices()
        if isinstance(budget, int | float):
            budget = Budget(budget, self.log.state.totals.spending.cost() or 0.0)
        return RunScope(
            self.log,
            self.feed,
            self.requests,
            Ledger(budget, outer.ledger if outer else None),
            asyncio.Semaphore(plan.profile.settings.max_concurrency),
            plan.deps,
            contextvars.copy_context(),
            self.stop,
            self.suspension,
            outer.family if outer else Family(),
            outer,
        )

    async def _wind_down(self, scope: RunScope) -> None:
        scope.ledger.settle()
        if self._loop and self._loop.runner and not self.is_suspended:
            self._interrupt_calls()
            while self.log.state.step and not scope.log.state.is_abandoned:
                with suppress(asyncio.CancelledError):
                    await self._loop.runner.finish()
        self._loop = None
        if self._timer:
            self._insist_later()
        if scope.family.cleanup and not scope.outer:
            await _despite_cancels(scope.family.cleanup.aclose())
        # Reading a cost must not hold up the event loop. A sync form's caller can wait, unless this pauses.
        if self.log.state.step or not (scope.outer or is_background_thread()):
            with suppress(asyncio.CancelledError):
                await load_prices(self.log.state.totals.spending.unpriced())

    async def _end(self, reason: StopReason) -> None:
        log, journal = self.log, self._start.journal
        log.close_inbox()
        if self._has_opened and not self.is_suspended:
            if log.state.step and log.state.step.is_live:
                log.write_all(after_stop(log.state))
            log.write(Ended("error", error_data(self.failure)) if self.failure else Ended(reason))
        if journal:
            try:
                await _despite_cancels(journal.close(keep=self.failure is None))
            except MidstreamError as error:
                self.failure = self.failure or error


async def _despite_cancels(work: Awaitable[object]) -> None:
    task = asyncio.ensure_future(work)
    while not task.done():
        with suppress(asyncio.CancelledError):
            await asyncio.wait([task])
    if not task.cancelled():
        task.result()
