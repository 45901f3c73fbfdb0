"""One attempt at a model, with no loop around it."""

import json
from dataclasses import dataclass, field

from support.server import MODELS, Server

from midstream import Midstream
from midstream._core.errors import ModelError
from midstream._core.messages import GadgetCall, Message, ProviderData, Text, prompt_message
from midstream._core.model import CallDelta, GadgetSpec, Request, Stop, ThinkingDelta
from midstream._core.usage import Usage

KEY = "test-key-0123456789abcdef"
ADD = GadgetSpec("add", "Adds.", {"type": "object", "properties": {"a": {"type": "integer"}}})


@dataclass
class Reply:
    """A stream's deltas, folded."""

    deltas: list = field(default_factory=list)
    error: ModelError | None = None

    def of(self, kind):
        return [delta for delta in self.deltas if isinstance(delta, kind)]

    @property
    def text(self):
        return "".join(self.of(str))

    @property
    def thinking(self):
        return "".join(delta.text for delta in self.of(ThinkingDelta))

    @property
    def stop(self):
        assert len(self.of(Stop)) <= 1
        return self.deltas[-1].reason if self.of(Stop) else None

    @property
    def usage(self):
        return [Usage(), *self.of(Usage)][-1]

    @property
    def calls(self):
        """(id, name, argument text) for each call."""
        pieces = {}
        for delta in self.of(CallDelta):
            pieces.setdefault(delta.index, []).append(delta)
        return [
            (one[0].id, one[0].name, "".join(piece.arguments for piece in one)) for one in pieces.values()
        ]

    @property
    def message(self):
        parts = []
        for delta in self.deltas:
            if isinstance(delta, str):
                parts.append(Text(delta))
            elif isinstance(delta, ProviderData):
                parts.append(delta)
            elif isinstance(delta, CallDelta) and delta.name:
                id, name, arguments = self.calls[delta.index]
                parts.append(GadgetCall(name, json.loads(arguments or "{}") or {}, id))
        return Message("assistant", tuple(parts))


def connect(server, model, *, key=KEY, idle_timeout=10):
    return Midstream(base_url=server.url, api_key=key, idle_timeout=idle_timeout)._access.model(
        MODELS.get(model, model)
    )


def request_for(model, **settings):
    return Request(model=model.info, **{"messages": (prompt_message("Hello"),), **settings})


async def attempt(model, **settings):
    reply = Reply()
    try:
        async for deltas in model.stream(request_for(model, **settings)):
            reply.deltas += deltas
    except ModelError as error:
        reply.error = error
    return reply


async def answer(model, scripted, **options):
    """What comes of one scripted reply."""
    with Server([scripted]) as server:
        return await attempt(connect(server, model, **options))


async def sent(model, **settings):
    """The body of the request that these settings make."""
    with Server(["Hi"]) as server:
        reply = await attempt(connect(server, model), **settings)
    assert reply.error is None
    return server.requests[0].body
