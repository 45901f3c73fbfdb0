"""A model that says what a test tells it to, with no network and no key."""

from __future__ import annotations

import asyncio
import json
import re
from collections.abc import AsyncGenerator, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, TypeAlias

from midstream import CallDelta, Delta, ModelInfo, Request, Stop, UsageError

__all__ = ["ScriptedModel"]

_Item: TypeAlias = Delta | Exception | asyncio.Event
_Reply: TypeAlias = _Item | Iterable[_Item]


class ScriptedModel:
    """Gives its replies in order, and keeps what it was sent in `requests`.

    A reply is a string, which streams word by word, or a list of items, which stream one by one: strings,
    `ScriptedModel.call(...)`, any other delta, an exception to raise, or an `asyncio.Event` to wait for.
    It ends cleanly unless it has a `Stop` of its own.

    Args:
        replies: One for each request, or a function from a request to its reply.
        protocol: With "blocks", calls can also be written as text, and `requests` show results as text.
    """

    def __init__(
        self,
        replies: Iterable[_Reply] | Callable[[Request], _Reply],
        *,
        protocol: Literal["blocks", "native"] = "blocks",
    ) -> None:
        self.info = ModelInfo("scripted", protocol=protocol)
        self.requests: list[Request] = []
        self._replies = (
            replies if callable(replies) else [replies] if isinstance(replies, str) else list(replies)
        )

    @staticmethod
    def call(gadget_name: str, parameters: Mapping[str, Any] | None = None, *, id: str = "") -> CallDelta:
        """A whole call, as an item of a reply. It works with either protocol."""
        return CallDelta(-1, json.dumps(dict(parameters or {})), gadget_name, id)

    async def stream(self, request: Request) -> AsyncGenerator[Sequence[Delta], None]:
        self.requests.append(request)
        stopped = False
        for position, item in enumerate(self._items(request)):
            await asyncio.sleep(0)
            if isinstance(item, Exception):
                raise item
            if isinstance(item, asyncio.Event):
                await item.wait()
            elif isinstance(item, CallDelta) and item.index < 0:
                yield [replace(item, index=-1 - position)]
            else:
                stopped |= isinstance(item, Stop)
                yield [item]
        if not stopped:
            yield [Stop()]

    def _items(self, request: Request) -> Iterable[_Item]:
        if callable(self._replies):
            reply = self._replies(request)
        elif len(self.requests) <= len(self._replies):
            reply = self._replies[len(self.requests) - 1]
        else:
            raise UsageError(f"The script has no reply for request {len(self.requests)}. Add one to it.")
        if isinstance(reply, str):
            return re.findall(r"\S+\s*|\s+", reply)
        return reply if isinstance(reply, Iterable) else [reply]
