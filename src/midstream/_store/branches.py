"""A conversation as it was before one of its user's messages."""

from __future__ import annotations

from typing import NamedTuple

from midstream._core.errors import UsageError
from midstream._core.history import History
from midstream._core.messages import GadgetResult, Message, note
from midstream._engine.context.conversation import with_results_joined
from midstream._engine.state.accounts import listing
from midstream._engine.state.entries import Ended
from midstream._engine.state.histories import history_of
from midstream._engine.state.stops import after_stop, result_of
from midstream._store.batches import Replay

_EFFECTS = (
    "The user has taken back later turns of this conversation. These calls were made in them, and stand:"
)


class Branch(NamedTuple):
    history: History
    transcript: list[Message]
    effects_note: tuple[Message, ...] = ()  # for the model, if calls with effects come after the branch


def transcript_of(replay: Replay) -> list[Message]:
    """With what a run in progress would add if it were cancelled now."""
    state = replay.state
    rest = result_of(state).new_messages[len(state.work.messages) :]
    return with_results_joined([*(replay.transcript or ()), *rest])


def branch_at(batches: list[bytes], before: int | None) -> Branch:
    whole = Replay(keeps_transcript=True).fold(*batches)
    state, had = whole.state, len(whole.state.work.messages)
    for target, entry in after_stop(state, "the conversation was forked"):
        target.apply(entry)
    state.apply(Ended("cancelled"))
    transcript = with_results_joined([*(whole.transcript or ()), *state.work.messages[had:]])
    if before is None or before == len(transcript):
        return Branch(history_of(state), transcript)
    if before > len(transcript) or transcript[before].role != "user" or transcript[before].by_library:
        raise UsageError(f"before={before} is not the index of a user's message in the transcript.")
    history, effects = _when_said(batches, sum(m.role != "gadget" for m in transcript[:before]))
    carried = [m for m in transcript[before:] if m.by_library and _EFFECTS in m.text]
    told = (*carried, *([note("\n".join([_EFFECTS, *listing(effects)]))] if effects else []))
    return Branch(history or History(tuple(transcript[:before])), transcript[:before], told)


def _when_said(batches: list[bytes], place: int) -> tuple[History | None, list[GadgetResult]]:
    """The history just before a message, and the effects that came after it.

    `place` counts the messages before it, except those of results. An imported message has no history.
    """
    replay = Replay(keeps_transcript=True)
    history: History | None = None
    effects: list[GadgetResult] = []
    transcript, read, count, run_effects, effects_read = replay.transcript, 0, 0, replay.state.effects, 0
    for batch in batches:
        for _ in replay.read(batch, with_events=False):
            state, was_past = replay.state, count > place
            assert replay.transcript is not None
            new = replay.transcript[read:]
            if is_loaded := replay.transcript is not transcript:
                transcript, new, count, history, effects = replay.transcript, replay.transcript, 0, None, []
            read, count = len(replay.transcript), count + sum(m.role != "gadget" for m in new)
            if state.effects is not run_effects:
                run_effects, effects_read = state.effects, 0
            effects += run_effects[effects_read:] if was_past else []
            effects_read = len(run_effects)
            if is_loaded and count > place:  # which of its calls had effects was not stored
                later = [m for m in with_results_joined(new) if m.role != "gadget"][place]
                results = (r for m in new[[id(m) for m in new].index(id(later)) :] for r in m.results)
                effects = [result for result in results if result.status not in ("denied", "skipped")]
            elif count > place and not was_past:
                messages = (*state.conversation.system, *state.conversation.messages[: place - count])
                history = History(messages, handoffs=state.handoffs)
    return history, effects
