"""Moves a thread from the store that earlier releases were given into a `Store`.

That store's keys are hashes of the caller, the thread and its interrupts, and it cannot be listed. So a
thread can be found only when its client asks for it.
"""

from __future__ import annotations

import asyncio
import hashlib
import json
from collections.abc import Iterable
from dataclasses import replace
from itertools import takewhile
from typing import Any

from pydantic import BaseModel

from midstream import Conversation, History, Message
from midstream.integrations._web.ask import Ask, Reply, UserTurn, history_of
from midstream.integrations._web.view import IMPORTED_IDS


class _Kept(BaseModel):
    """A pause or else, with no interrupts, a thread that was handed off or has a summary."""

    history: str = ""
    invocation_ids: dict[str, str] = {}  # by interrupt id
    tool_call_ids: dict[str, str] = {}  # by invocation id
    seen_messages: set[str] = set()


async def migrate(old: Any, chat: Conversation, ask: Ask) -> bool:
    """Gives whether the old store had the thread. Its value leaves that store only once it is in the new."""
    return await asyncio.shield(_migrate(old, chat, ask))


async def _migrate(old: Any, chat: Conversation, ask: Ask) -> bool:
    keys = dict.fromkeys(
        [_key(chat, (entry.interrupt_id for entry in ask.original.resume or ())), _key(chat, ())]
    )
    for key in keys if not ask.follows else ():
        if (value := await old.take(key)) is not None:
            await old.put(key, value)
            await _import(_Kept.model_validate_json(value), chat, ask)
            for moved in keys:
                await old.take(moved)
            return True
    return False


def _key(chat: Conversation, interrupt_ids: Iterable[str]) -> str:
    return hashlib.sha256(json.dumps([chat.owner or "", chat.id, sorted(interrupt_ids)]).encode()).hexdigest()


async def _import(kept: _Kept, chat: Conversation, ask: Ask) -> None:
    """The model reads the stored history. The page goes on showing the client's earlier turns."""
    history = History.from_json(kept.history)
    turns = list(takewhile(lambda t: not isinstance(t, UserTurn) or t.id in kept.seen_messages, ask.turns))
    if kept.invocation_ids:
        requests = {f"{id.partition('-')[0]}:{call}": id for id, call in kept.invocation_ids.items()}
        await chat._set_notes(**{IMPORTED_IDS: kept.tool_call_ids | requests})
        history, transcript = _paused(history, turns)
    else:
        history, transcript = _idle(history, turns, kept.seen_messages)
    # Of two that are equal the store keeps only the history, which must then have the client's ids.
    await chat._import(
        replace(history, messages=transcript) if transcript == history.messages else history, transcript
    )


def _paused(history: History, turns: list[UserTurn | Reply]) -> tuple[History, tuple[Message, ...]]:
    theirs = [place for place, turn in enumerate(turns) if isinstance(turn, UserTurn)]
    ours = [place for place, m in enumerate(history.messages) if m.role == "user" and not m.by_library]
    if not ours or len(theirs) <= len(history.queued):
        return history, history.messages
    prompt, *steering = theirs[-1 - len(history.queued) :]
    queued = (replace(m, id=turns[place].id) for m, place in zip(history.queued, steering, strict=True))
    said, *replies = history.messages[ours[-1] :]
    earlier = history_of(turns[:prompt], "earlier_").messages
    return replace(history, queued=tuple(queued)), (*earlier, replace(said, id=turns[prompt].id), *replies)


def _idle(
    history: History, turns: list[UserTurn | Reply], seen: set[str]
) -> tuple[History, tuple[Message, ...]]:
    shown = history_of(turns)
    if history.messages and (not turns or seen <= {turn.id for turn in turns}):
        return history, shown.messages or history.messages
    # Its client has gone back, or past a pause. Calls can show that a hand-off is undone, but never make one.
    called = {call.gadget_name for message in shown.messages for call in message.calls}
    return replace(shown, handoffs=tuple(takewhile(called.__contains__, history.handoffs))), shown.messages
