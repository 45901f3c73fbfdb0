"""The one loop: configure a step, run it, commit its outcome, and decide what follows."""

from __future__ import annotations

import asyncio
import time
from dataclasses import replace
from functools import partial

from midstream._core.errors import MidstreamError, ModelError
from midstream._core.messages import Message, note
from midstream._core.results import StopReason
from midstream._core.usage import Usage
from midstream._engine.calls.host import RunScope
from midstream._engine.configure import ActiveAgent, StepConfig, follow_handoffs, logger
from midstream._engine.context import summary
from midstream._engine.context.compaction import Compaction
from midstream._engine.context.excerpts import excerpt
from midstream._engine.feed import Feed
from midstream._engine.output.display import Retry
from midstream._engine.plan import Plan
from midstream._engine.state import RunState
from midstream._engine.step import Fault, Outcome, StepRunner
from midstream._models.prices import Charge

_MOST_REPLIES_WITH_NO_ANSWER = 2  # in a row, before the one that ends the run
_SUMMARY_TOKENS = 4_000
# What a request is taken to cost at most, where no setting says.
_ASSUMED_WINDOW = 200_000
_ASSUMED_MAX_TOKENS = 32_000


class Loop:
    def __init__(self, plan: Plan, state: RunState, scope: RunScope) -> None:
        self.step: StepRunner | None = None  # the one in progress
        self._plan = plan
        self._state = state
        self._scope = scope
        self._repairs = self._replies_with_no_answer = 0
        self._calls_are_off = False
        self._agent: ActiveAgent

    async def run(self) -> StopReason:
        state = self._state
        await self._follow_handoffs()
        reason = await self._resume() if state.conversation.open_step else None
        while reason is None:
            await self._scope.feed.checkpoint()
            if reason := self._limit_reached():
                return reason
            config = await self._configure()
            if not await self._reserve(config):
                return "max_cost"
            window, self.step = self._agent.window, self._new_step(config)
            outcome = await self.step.run()
            window.report(outcome.usage.input_tokens if outcome.usage else 0)
            self.commit(outcome)
            reason = await self._decide(outcome)
        return reason

    async def compact(self) -> None:
        """Shorten the conversation now, as if it had filled the window."""
        await self._follow_handoffs()
        config = await self._agent.configure()
        if not self._state.conversation.open_step and self._agent.window.overflowed(keep_words=True):
            await self._compact(config)
            self._state.conversation.keep_compaction()

    def commit(self, outcome: Outcome) -> None:
        self.step = None
        self._state.commit(outcome)

    async def _decide(self, outcome: Outcome) -> StopReason | None:
        """The reason to stop after this step, if there is one."""
        state = self._state
        if outcome.fault != "request":
            self._agent.replied()
        if outcome.fault != "no_answer" and not outcome.withdrawn:
            self._replies_with_no_answer = 0
        if outcome.error and outcome.retry_at is None:
            state.text = outcome.broken_text or state.text
            raise outcome.error
        if outcome.finish_reason == "length" or outcome.finish_reason == "refusal":
            return outcome.finish_reason
        if state.pending:
            return "paused"
        if outcome.handoff:
            await self._follow_handoffs()
        if state.closing_words is not None:
            config = await self._agent.configure(allow_calls=False)
            outcome = await self._new_step(config, concluding=True).conclude(state.closing_words)
            state.commit_closing_words(outcome)
            if outcome.error and outcome.retry_at is None:
                raise outcome.error
        if outcome.retry_at is not None:
            if outcome.fault != "request":
                again = (
                    "Answer, or make a call properly."
                    if outcome.fault == "no_answer"
                    else "Give the whole answer again, corrected."
                )
                state.conversation.extend([note(f"{outcome.error}\n{again}")])
            await asyncio.sleep(outcome.retry_at - time.monotonic())
        elif outcome.finish_reason == "done" and not outcome.reply.calls:
            await self._scope.feed.checkpoint()  # the reader may send a message on seeing the last step
            if state.inbox.close_if_empty():
                return "done"
            self._repairs = 0
        return None

    def _limit_reached(self) -> StopReason | None:
        # A run with an output type gets one last reply, with gadgets off, to answer in.
        if self._state.steps_left < (0 if self._plan.output else 1):
            return "max_steps"
        return "max_cost" if self._state.ledger.is_spent() else None

    async def _configure(self) -> StepConfig:
        state, agent = self._state, self._agent
        state.take_sent_messages()
        if state.steps_left == 0 and not self._calls_are_off:
            self._calls_are_off = True
            state.conversation.extend([note("No more gadget calls can be made. Give your final answer now.")])
        config = await agent.configure(allow_calls=not self._calls_are_off)
        if await agent.window.is_full():
            await self._compact(config)
        await agent.models.retries.turn(config.model)
        state.take_sent_messages()
        return await self._with_messages(config, *state.conversation.messages)

    async def _with_messages(self, config: StepConfig, *messages: Message) -> StepConfig:
        rules, request = config.rules, config.request
        if request.messages != messages:
            request = replace(request, messages=messages)
        request = await rules.hooks.before_request(request)
        if request.gadgets is not config.request.gadgets:
            offered = {spec.name for spec in request.gadgets}
            rules = rules._replace(gadgets={name: g for name, g in rules.gadgets.items() if name in offered})
        return StepConfig(config.profile, config.model, config.prices, request, rules, config.checks)

    def _new_step(self, config: StepConfig, *, concluding: bool = False) -> StepRunner:
        def recover(error: MidstreamError, fault: Fault) -> Retry | None:
            if isinstance(error, ModelError):
                return self._recover_request(error)
            if fault == "no_answer":
                attempt = self._replies_with_no_answer = self._replies_with_no_answer + 1
                allowed = attempt <= _MOST_REPLIES_WITH_NO_ANSWER
            else:
                attempt = self._repairs = self._repairs + 1
                allowed = attempt <= config.profile.max_repairs and not (concluding and fault == "type")
            return Retry(attempt, 0.0, config.model.info.name) if allowed else None

        state = self._state
        number = state.steps_before + len(state.steps) + (not concluding)
        return StepRunner(self._plan, config, self._scope, state.conversation, number, recover)

    def _recover_request(self, error: ModelError) -> Retry | None:
        window, retry = self._agent.window, self._agent.after_failure(error)
        if self._agent.window is not window:
            self._state.conversation.undo_compaction()  # the next model has a window of its own
            self._state.models_failed += 1
        return retry

    async def _resume(self) -> StopReason | None:
        conversation = self._state.conversation
        step, moved_on = conversation.open_step, conversation.prompt is not None
        assert step
        config = await self._agent.configure()
        if step.answers or not moved_on:
            step.require_gadgets(self._agent.profile.toolbox.gadgets)
        self.step = self._new_step(config._replace(rules=config.rules._replace(may_pause=not moved_on)))
        outcome = await self.step.resume(step, moved_on=moved_on)
        has_news = bool(conversation.queued)
        self.commit(outcome)
        if has_news and not outcome.pending:
            self._state.closing_words = None
        return await self._decide(outcome)

    async def _follow_handoffs(self) -> None:
        plan, state = self._plan, self._state
        profile, state.handoffs = await follow_handoffs(plan.profile, state.handoffs)
        if plan.deps is None and profile is not plan.profile:
            profile.warn_of_missing_deps()
        self._agent = ActiveAgent(plan, profile, state.conversation, state.ledger, state.models_failed)
        self._scope.feed.observe_with(self._agent.hooks.observers)

    async def _compact(self, config: StepConfig) -> None:
        window = self._agent.window
        work = window.compaction(summarised=bool(config.profile.summarize))
        if work and config.profile.summarize and work.steps_removed:
            work.summary = await self._summary(config, work)
            work = work if work.summary else window.compaction(summarised=False)
        if work:
            self._scope.feed.put(window.apply(work))

    async def _summary(self, config: StepConfig, work: Compaction) -> Message | None:
        """One attempt, through an ordinary step whose events nobody reads."""
        state, window = self._state, self._agent.window.tokens or _ASSUMED_WINDOW
        try:
            config = self._agent.configure_summary(
                config, summary.INSTRUCTIONS, min(_SUMMARY_TOKENS, window // 4)
            )
            state.ledger.require_price(config.model.info, config.prices)
        except ModelError as error:
            logger.warning("The conversation is compacted with no summary: %s", error)
            return None
        room = 2 * min(window, config.model.info.context_window or window)
        await self._agent.models.retries.turn(config.model)
        config = await self._with_messages(config, summary.transcript(work.to_summarise(), room))
        if not await self._reserve(config):
            return None
        unread = Feed((), self._scope.fail)
        unread.drop_reader()
        scope, plan = self._scope._replace(feed=unread), self._plan._replace(output=None)
        outcome = await StepRunner(plan, config, scope, state.conversation, 0, lambda *_: None).run()
        if outcome.error or outcome.finish_reason != "done" or not outcome.reply.text.strip():
            logger.warning(
                "The conversation is compacted with no summary: %s", outcome.error or outcome.finish_reason
            )
            return None
        return summary.summary_note(excerpt(outcome.reply.text, max(1_000, window // 2)))

    async def _reserve(self, config: StepConfig) -> bool:
        with self._scope.people.outer_clocks_stopped():  # waiting for the budget is no part of a timeout
            return await self._state.ledger.reserve(partial(self._cost_at_most, config))

    def _cost_at_most(self, config: StepConfig) -> float:
        """Until one of a sub-agent's requests has been priced, each is taken to fill the window."""
        dearest, window = self._state.ledger.dearest(config.profile), self._agent.window
        unknown = dearest is None and self._plan.outer is not None
        prompt = (window.tokens or _ASSUMED_WINDOW) if unknown else 2 * window.estimate()
        usage = Usage(prompt, config.request.max_tokens or _ASSUMED_MAX_TOKENS)
        return max(dearest or 0.0, Charge(config.model.info, config.prices, usage).dollars() or 0.0)
