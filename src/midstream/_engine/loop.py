"""The one loop: read from the state what comes next, and take that step."""

from __future__ import annotations

import asyncio
import time

from midstream._core.messages import note
from midstream._core.results import StopReason
from midstream._engine.calls.scope import RunScope, Suspended
from midstream._engine.compacting import compact
from midstream._engine.configure import ActiveAgent, StepConfig, follow_handoffs
from midstream._engine.plan import Plan
from midstream._engine.state.entries import Delivered, Noted, Rerouted
from midstream._engine.step import StepRunner

_GO_ON = note("Go on from where you stopped.")
_NO_MORE_CALLS = note("No more gadget calls can be made. Give your final answer now.")


class Loop:
    def __init__(self, plan: Plan, scope: RunScope) -> None:
        self.runner: StepRunner | None = None  # of the step in progress
        self._plan = plan
        self._scope = scope
        self._log = scope.log
        self._state = scope.log.state
        self._calls_are_off = False
        self._agent: ActiveAgent

    async def run(self) -> StopReason:
        state, scope = self._state, self._scope
        await self._follow_handoffs()
        if state.step:
            config = await self._agent.configure_resumption(state)
            if state.handoffs != self._agent.handoffs:
                self._log.write(Rerouted(self._agent.handoffs))
            await self._go_on()
            await self._play(config)
        while not state.step:
            await scope.feed.checkpoint()  # the reader may stop the run, or send a message, on seeing a step
            if state.ending and (state.ending != "done" or await self._has_no_message()):
                return state.ending
            if state.handoffs != self._agent.handoffs:
                await self._follow_handoffs()
            if state.closing_words is not None:
                runner = StepRunner(await self._agent.configure(allow_calls=False), scope, self._agent)
                await runner.conclude(state.closing_words)
                await _raise_or_wait(runner)
            # A run with an output type gets one last reply, with gadgets off, to answer in.
            elif self._steps_left() < (0 if self._plan.output else 1):
                return "max_steps"
            elif scope.ledger.is_spent() or not await self._agent.reserve(config := await self._configure()):
                return "max_cost"
            else:
                await self._play(config)
        return "paused"

    async def compact(self) -> None:
        """Shorten the conversation now, as if it had filled the window."""
        await self._follow_handoffs()
        config = await self._agent.configure()
        if not self._state.step and self._agent.window.overflowed(keep_words=True):
            await compact(self._agent, config, self._scope, on_trial=False)

    async def _play(self, config: StepConfig) -> None:
        runner = self.runner = StepRunner(config, self._scope, self._agent)
        await (runner.resume() if self._state.step else runner.run())
        self.runner = None
        await _raise_or_wait(runner)

    async def _configure(self) -> StepConfig:
        state, agent = self._state, self._agent
        await self._go_on()
        self._deliver()
        if state.conversation.messages[-1].role == "assistant" and not state.continues_reply:
            self._log.write(Noted(_GO_ON))
        if self._steps_left() == 0 and not self._calls_are_off:
            self._calls_are_off = True
            self._log.write(Noted(_NO_MORE_CALLS))
        config = await agent.configure(allow_calls=not self._calls_are_off)
        if await agent.window.is_full() and await compact(agent, config, self._scope, on_trial=True):
            config = await agent.configure(allow_calls=not self._calls_are_off)
        await agent.models.retries.turn(config.model)
        self._deliver()
        return await config.for_messages(tuple(state.conversation.messages))

    async def _follow_handoffs(self) -> None:
        profile, way = await follow_handoffs(self._plan.profile, self._state.handoffs)
        self._agent = ActiveAgent(self._plan, profile, way, self._scope)
        self._scope.feed.observe_with(self._agent.hooks.observers)
        if way != self._state.handoffs and not self._state.step:  # a resumption may yet be refused
            self._log.write(Rerouted(way))

    async def _go_on(self, *, closing: bool = False) -> None:
        if not await self._scope.may_go_on(closing=closing):
            raise Suspended

    async def _has_no_message(self) -> bool:
        if not self._plan.outer:
            await self._go_on(closing=True)
        return self._log.close_inbox(only_if_empty=True)

    def _deliver(self) -> None:
        if self._state.queued:
            self._log.write(Delivered())

    def _steps_left(self) -> int:
        return self._plan.profile.settings.max_steps - self._state.totals.steps_with_calls


async def _raise_or_wait(runner: StepRunner) -> None:
    if runner.retry_at is not None:
        await asyncio.sleep(runner.retry_at - time.monotonic())
    elif runner.error:
        raise runner.error
