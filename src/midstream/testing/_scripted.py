"""A model that says what a test tells it to, with no network and no key."""

from __future__ import annotations

import asyncio
import json
import re
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, Literal, TypeAlias

from midstream import (
    CallDelta,
    Citation,
    Delta,
    GadgetCall,
    History,
    Message,
    Model,
    ModelInfo,
    Request,
    Stop,
    Text,
    UsageError,
)
from midstream._engine.plan import model_override
from midstream._protocols.blocks import as_text, call_as_block
from midstream.testing._requests import Describer, Patterns, difference

_Item: TypeAlias = Delta | Exception | asyncio.Event
_Reply: TypeAlias = _Item | Iterable[_Item]


class _ScriptEnded(UsageError, AssertionError):
    """An assertion too, so that it fails the test even when it is a sub-agent's."""


@contextmanager
def override(model: Model) -> Iterator[None]:
    """Answer every agent's requests with `model`, in this thread and the tasks that it starts."""
    if not (hasattr(model, "stream") and hasattr(model, "info")):
        raise UsageError(f"override takes a Model, such as a ScriptedModel; got {model!r}.")
    token = model_override.set(model)
    try:
        yield
    finally:
        model_override.reset(token)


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

    @classmethod
    def from_history(cls, history: History, *, ignore: Patterns = ()) -> ScriptedModel:
        """A model that gives the replies of a stored conversation again. The gadgets really run.

        It raises `AssertionError` if a prompt or a result is not the history's, apart from text that
        matches a regular expression in `ignore`.
        """
        if not isinstance(history, History):
            raise UsageError(
                f"from_history takes a History; got {type(history).__name__}. Use History.from_json."
            )
        messages, describer = history.messages, Describer(ignore)
        places = [place for place, message in enumerate(messages) if message.role == "assistant"]
        given = 0

        def next_reply(request: Request) -> _Reply:
            nonlocal given
            # A request can hold replies that this model never gave, such as a gadget's closing words.
            given = 1 + max(given, sum(message.role == "assistant" for message in request.messages))
            if given > len(places):
                raise _ScriptEnded(f"The history has {len(places)} replies, and the run asked for one more.")
            _require_same(messages[: places[given - 1]], request, describer)
            return _replayed(messages[places[given - 1]], request)

        needs_blocks = any(call.dependencies for message in messages for call in message.calls)
        return cls(next_reply, protocol="blocks" if needs_blocks else "native")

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
                yield [replace(item, index=-1 - position), ""]  # text after it shows that it is whole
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
            raise _ScriptEnded(f"The script has no reply for request {len(self.requests)}. Add one to it.")
        if isinstance(reply, str):
            return re.findall(r"\S+\s*|\s+", reply)
        return reply if isinstance(reply, Iterable) else [reply]


def _require_same(stored: Sequence[Message], request: Request, describer: Describer) -> None:
    """Compare what the model did not write itself: the user's messages and the gadgets' results."""
    expected = replace(request, messages=tuple(message for message in stored if message.role != "system"))
    recorded, sent = (
        [describer.message(m) for m in one.messages if m.role != "assistant" and not m.by_library]
        for one in (as_text(expected, request.markers) if request.markers else expected, request)
    )
    if recorded != sent:
        raise AssertionError(f"The run no longer matches the history:\n{difference(recorded, sent)}")


def _replayed(reply: Message, request: Request) -> Iterator[_Item]:
    for part in reply.parts:
        if isinstance(part, Text | Citation):
            yield part.text if isinstance(part, Text) else part
        elif isinstance(part, GadgetCall) and part.dependencies and request.markers:
            schema = next((spec.schema for spec in request.gadgets if spec.name == part.gadget_name), {})
            yield call_as_block(part, schema, request.markers) + "\n"
        elif isinstance(part, GadgetCall):
            yield ScriptedModel.call(part.gadget_name, part.parameters, id=part.invocation_id)
