"""A run's one task: it drives the loop, and every stop passes through it."""

from __future__ import annotations

import asyncio
import contextvars
from contextlib import AsyncExitStack, suppress
from typing import Any

from midstream._core.errors import MidstreamError
from midstream._core.events import FinishEvent
from midstream._core.limits import HOOK_SECONDS_AFTER_STOP
from midstream._core.results import RunResult, StopReason
from midstream._engine.calls.host import RunScope
from midstream._engine.calls.people import People
from midstream._engine.context.conversation import Conversation
from midstream._engine.feed import Feed
from midstream._engine.hooks import Hooks
from midstream._engine.ledger import Ledger
from midstream._engine.loop import Loop
from midstream._engine.plan import Plan
from midstream._engine.state import RunState
from midstream._engine.step import StepRunner


class Driver:
    def __init__(self, plan: Plan, conversation: Conversation, *, only_compact: bool = False) -> None:
        outer = plan.outer
        self.plan = plan
        self._hooks = Hooks((*plan.profile.hooks, *plan.hooks), plan.deps)
        self.feed = Feed(self._hooks.observers, self.stop, outer.forward if outer else None)
        self.people = People(self.feed, outer)
        self.state = RunState(
            conversation,
            Ledger(plan.max_cost, outer.run.ledger if outer else None),
            self.feed,
            plan.max_steps,
        )
        self.failure: BaseException | None = None
        self.stopping = False
        self._only_compact = only_compact
        self._final: RunResult[Any] | None = None
        self._loop: Loop | None = None
        self._task: asyncio.Task[Any] | None = None
        self._timer: asyncio.TimerHandle | None = None

    @property
    def step(self) -> StepRunner | None:
        return self._loop.step if self._loop else None

    def result(self) -> RunResult[Any]:
        """How the run ended, or what it would come to if it were cancelled now."""
        step = self.step
        return self._final or self.state.result("cancelled", step.outcome(if_stopped=True) if step else None)

    async def drive(self, run: Any) -> None:
        """`run` is what the `around` hooks are shown."""
        self._task = asyncio.current_task()
        try:
            async with self._hooks.around(run) as report:
                self._end(await self._run_to_its_end())
                if report:
                    report(self._final)
                if self.failure:
                    raise self.failure
        except asyncio.CancelledError:
            pass  # the task belongs to the run
        except GeneratorExit:
            raise
        except BaseException as error:  # SystemExit too, which would otherwise end the event loop
            self.failure = self.failure or error
        finally:
            self.stopping, self._task = True, None
            if self._timer:
                self._timer.cancel()
            if self._final is None or self.failure:
                self._end("cancelled")
            assert self._final
            self.feed.put(FinishEvent(self._final))
            self.feed.close()
            if isinstance(self.failure, MidstreamError):
                self.failure.result = self._final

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
        if self.step:
            self.step.scheduler.interrupt("the run stopped", running_too=True)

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

    async def _run_to_its_end(self) -> StopReason:
        plan, state = self.plan, self.state
        slots, context = asyncio.Semaphore(plan.max_concurrency), contextvars.copy_context()
        scope = RunScope(
            self.feed,
            self.people,
            state.ledger,
            state.conversation.statuses,
            slots,
            plan.deps,
            context,
            self.stop,
            plan.outer.run.stray_threads if plan.outer else [],
            plan.outer.run.cleanup if plan.outer else AsyncExitStack(),
        )
        loop = self._loop = Loop(plan, state, scope)
        reason: StopReason = "cancelled"
        try:
            await self.feed.checkpoint(wait=False)
            ending = await (loop.compact() if self._only_compact else loop.run())
            await self.feed.checkpoint()
            reason = ending or "done"
        except asyncio.CancelledError:
            pass  # it goes on only to give the open calls their outcomes
        except GeneratorExit:
            raise
        except BaseException as error:
            self.failure = self.failure or error
        self.stopping = True
        state.ledger.release()
        self._interrupt_calls()
        while loop.step:
            with suppress(asyncio.CancelledError):
                loop.commit(await loop.step.drain())
        if self._timer:
            self._insist_later()
        if not plan.outer:
            await scope.cleanup.aclose()
        return reason

    def _end(self, reason: StopReason) -> None:
        self.state.conversation.undo_compaction()
        self.state.take_sent_messages(close=True)
        self._final = self.state.result("error" if self.failure else reason)
