"""What a page is shown of a conversation. Every worker gives each item the same id."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias
from urllib.parse import quote

from midstream import Document, GadgetCall, GadgetResult, Image, Message, RunResult, Usage
from midstream._core.history import Wait
from midstream._core.media import split_data_url
from midstream.integrations._web.http import Json
from midstream.integrations._web.log import Failed


@dataclass(eq=False, slots=True)
class Attachment:
    """Unless it `is_inline`, a page fetches it by its id."""

    id: str
    media: Image | Document
    is_inline: bool

    def url(self, address: str) -> str:
        """`address` is the conversation's."""
        return self.media.url if self.is_inline else f"{address}&media={quote(self.id, safe='')}"

    @property
    def media_type(self) -> str | None:
        return (
            "application/pdf"
            if isinstance(self.media, Document)
            else split_data_url(self.media.url)[0] or None
        )


@dataclass(eq=False, slots=True)
class Said:
    """A user's message."""

    id: str
    message: Message
    parts: list[str | Attachment]


@dataclass(eq=False, slots=True)
class Step:
    """A reply begins. The times are those of the model's writing."""

    started: float | None = None
    ended: float | None = None


@dataclass(eq=False, slots=True)
class Speech:
    """The model's prose or reasoning, or the JSON of its typed answer."""

    id: str
    kind: Literal["text", "reasoning", "output"]
    pieces: list[str] = field(default_factory=list)
    ended: float | None = None

    @property
    def text(self) -> str:
        return "".join(self.pieces)


@dataclass(eq=False, slots=True)
class Call:
    """Its `parent` is a script or a sub-agent. A sub-agent's is an item only if it `relays` a request."""

    id: str
    name: str
    reply_id: str
    turn: Turn
    parent: Call | None = None
    relays: Wait | None = None
    arguments: list[str] = field(default_factory=list)  # its JSON so far
    is_json: bool | None = None  # a block is not, and is shown when it closes
    parameters: Json | None = None  # once it has closed
    children: int = 0
    data: Any = None  # of its latest progress
    result: GadgetResult | None = None
    attachments: list[Attachment] = field(default_factory=list)
    ended: float | None = None


@dataclass(eq=False, slots=True)
class Aside:
    """`speech` is the text that a citation is for."""

    id: str
    kind: Literal["citation", "hosted_call", "handoff"]
    value: Json
    speech: Speech | None = None


Item: TypeAlias = Said | Step | Speech | Call | Aside


@dataclass(eq=False, slots=True)
class Request:
    """What a pause waits for. `written` is the call exactly as it will run, under its invocation id."""

    id: str
    wait: Wait
    call: Call
    written: GadgetCall
    question: str = ""
    is_repeated: bool = False  # an earlier pause waited for it too
    detail: Any = None


@dataclass(eq=False, slots=True)
class Turn:
    """A prompt and all that answers it. A `Said` among its items steered the run."""

    id: str
    prompt: Said | None
    started: float | None = None
    ended: float | None = None
    items: list[Item] = field(default_factory=list)
    results: list[RunResult[Any]] = field(default_factory=list)  # of its runs, each over all its pauses
    output: Any = None
    error: Failed | None = None

    @property
    def stop_reason(self) -> str | None:
        return self.results[-1].stop_reason if self.results and self.ended else None

    def totals(self) -> Json:
        """The first cost takes a while, so call this in a thread."""
        usage = sum((result.usage for result in self.results), Usage())
        costs = [result.cost for result in self.results]
        return {
            "stopReason": self.stop_reason,
            "cost": sum(filter(None, costs), 0.0) if costs and None not in costs else None,
            "usage": {"inputTokens": usage.input_tokens, "outputTokens": usage.output_tokens},
        }


def milliseconds(time: float | None) -> int | None:
    return None if time is None else round(time * 1_000)
