"""Compacting a run's conversation, with a model's summary of what is removed."""

from __future__ import annotations

import logging
from dataclasses import replace

from midstream._core.errors import ModelError
from midstream._core.messages import Message
from midstream._engine.calls.scope import RunScope
from midstream._engine.configure import ASSUMED_WINDOW, ActiveAgent, StepConfig
from midstream._engine.context import summary
from midstream._engine.context.compaction import Compaction
from midstream._engine.context.excerpts import excerpt
from midstream._engine.feed import Feed
from midstream._engine.state.entries import Charged, Compacted
from midstream._engine.state.log import Log
from midstream._engine.state.state import State
from midstream._engine.step import StepRunner
from midstream._models.prices import Charge

logger = logging.getLogger("midstream.run")

_SUMMARY_TOKENS = 4_000


async def compact(agent: ActiveAgent, config: StepConfig, scope: RunScope, *, on_trial: bool) -> bool:
    """Gives whether the conversation has changed."""
    window, wants_summary = agent.window, bool(config.profile.settings.summarize)
    work = window.compaction(summarised=wants_summary)
    if work and wants_summary and work.steps_removed:
        work.summary = await _summary(agent, config, scope, work)
        work = work if work.summary else window.compaction(summarised=False)
    if work:
        messages, event = window.accept(work)
        scope.log.write(Compacted(scope.log.state.conversation.as_pieces(messages), event, on_trial))
    return work is not None


async def _summary(
    agent: ActiveAgent, config: StepConfig, scope: RunScope, work: Compaction
) -> Message | None:
    """One attempt, through an ordinary step on a state of its own, whose events nobody reads."""
    window = agent.window.tokens or ASSUMED_WINDOW
    try:
        config = agent.configure_summary(config, summary.INSTRUCTIONS, min(_SUMMARY_TOKENS, window // 4))
    except ModelError as error:
        logger.warning("The conversation is compacted with no summary: %s", error)
        return None
    room = 2 * min(window, config.model.info.context_window or window)
    await agent.models.retries.turn(config.model)
    config = await config.for_messages((summary.transcript(work.to_summarise(), room),))
    if not await agent.reserve(config):
        return None
    state, unread = State(), Feed.unread()
    runner = StepRunner(config, replace(scope, feed=unread, log=Log(state, unread.put, None)), None)
    try:
        await runner.run()
    finally:
        for charge in state.totals.spending.charges:
            assert isinstance(charge, Charge)
            scope.log.write(Charged(charge))
    if state.ending != "done" or not state.work.text.strip():
        logger.warning("The conversation is compacted with no summary: %s", runner.error or state.ending)
        return None
    return summary.summary_note(excerpt(state.work.text, max(1_000, window // 2)))
