"""What a model is to the loop: a request goes in, and a stream of deltas comes out."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import permutations
from typing import Any, ClassVar, Literal, Protocol, TypeAlias

from midstream._core.encoding import Serializable
from midstream._core.errors import UsageError
from midstream._core.frozen import quick
from midstream._core.messages import Citation, Message, ProviderData
from midstream._core.usage import Bill, Usage


@dataclass(frozen=True, slots=True)
class Markers:
    """The three markers of the block format. Each counts only at the start of a line."""

    start: str = "!!!GADGET_START:"
    argument: str = "!!!ARG:"
    end: str = "!!!GADGET_END"

    def __post_init__(self) -> None:
        markers = (self.start, self.argument, self.end)
        for marker in markers:
            if not isinstance(marker, str) or not marker.isprintable() or marker[:1] in " \\":
                raise UsageError(
                    f"{marker!r} cannot be a marker. Use one line of text that starts with "
                    "neither a space nor a backslash."
                )
        for one, other in permutations(markers, 2):
            if one.startswith(other):
                raise UsageError(f"The marker {one!r} starts with the marker {other!r}. Make them distinct.")


@dataclass(frozen=True, slots=True, eq=False)
class GadgetSpec:
    """What a model is told of a gadget. Hashed by identity, so that what is made of it can be cached.

    `after` is the id of the result after which the gadget joined the conversation. A model that can
    declare it at that place keeps its cached prefix. Any other sends it like the rest.
    """

    name: str
    description: str
    schema: dict[str, Any]
    after: str | None = None


@dataclass(frozen=True, slots=True, weakref_slot=True)
class ModelInfo:
    """What the loop needs to know of a model.

    `name` and `provider` look up its price. `protocol` is what `protocol="auto"` picks for it.
    `like` is the model that a private `name` stands for, which then sets the price.
    """

    name: str
    provider: str = "custom"
    protocol: Literal["blocks", "native"] = "blocks"
    context_window: int | None = None
    like: str | None = None


@quick
@dataclass(frozen=True, slots=True, kw_only=True)
class Request:
    """One request for a reply. A setting that is None is not sent.

    With `markers` set, the block protocol is in use. By the time a model gets the request, `system`
    then describes the gadgets and `messages` holds calls and results as text, so `gadgets` serves only
    a model that can constrain its output. With `markers` None, `gadgets` are sent as native tools.

    `output_schema` is already asked for in `system`. A model also enforces it where it can, unless
    that would stop it from calling gadgets while `allow_calls` is true.

    `web_search` asks for the provider's own search. A model that has none raises `UsageError`.
    """

    model: ModelInfo
    messages: tuple[Message, ...]
    system: str = ""
    gadgets: tuple[GadgetSpec, ...] = ()
    markers: Markers | None = None
    allow_calls: bool = True
    output_schema: dict[str, Any] | None = None
    temperature: float | None = None
    max_tokens: int | None = None
    reasoning: str | int | None = None
    web_search: bool = False
    provider_options: Mapping[str, Any] = field(default_factory=dict, repr=False)


def joined_gadgets(request: Request) -> tuple[GadgetSpec, ...]:
    """The gadgets that can be declared where they joined, since that result is among the messages."""
    if not (request.gadgets and request.gadgets[-1].after):
        return ()
    results = {result.invocation_id for m in request.messages if m.role == "gadget" for result in m.results}
    joined = tuple(gadget for gadget in request.gadgets if gadget.after in results)
    return joined if len(joined) < len(request.gadgets) else ()


@dataclass(frozen=True, slots=True)
class ThinkingDelta:
    """A piece of reasoning, for display. What must be sent back comes apart, as `ProviderData`."""

    text: str


@quick
@dataclass(frozen=True, slots=True)
class CallDelta:
    """A piece of a native call. Pieces with one `index` are one call, and the first has its name and id.

    The call is complete when its `arguments`, joined, close their JSON object. One with no arguments
    at all cannot be told from one that was cut off, so it waits for the reply to end cleanly.
    """

    index: int
    arguments: str = ""
    name: str = ""
    id: str = ""


@dataclass(frozen=True, slots=True)
class HostedCall(Serializable):
    """The provider ran a tool of its own, such as a search. It is also the `hosted_call` event."""

    type: ClassVar[Literal["hosted_call"]] = "hosted_call"
    name: str
    input: dict[str, Any]


@quick
@dataclass(frozen=True, slots=True)
class Stop:
    """The reply has ended. `continue` asks for the reply to be sent back, so that the model goes on.

    `detail` is the provider's own word for the ending.
    """

    reason: Literal["done", "length", "refusal", "continue"] = "done"
    detail: str = ""


# A plain string is a piece of text. A `Usage` or a `Bill` is the reply's total so far.
Delta: TypeAlias = (
    str | ThinkingDelta | CallDelta | HostedCall | Citation | ProviderData | Usage | Bill | Stop
)


class Model(Protocol):
    """Anything that can answer a request."""

    @property
    def info(self) -> ModelInfo: ...

    def stream(self, request: Request) -> AsyncGenerator[Sequence[Delta], None]:
        """Make one attempt, and yield the deltas of each network read together.

        A stream that ends with no `Stop` was cut off. A failure is a `ModelError`; the loop does the
        retrying. When the generator is closed or cancelled, generation must stop.
        """
        ...
