"""A conversation's messages and their parts, the same for every provider and call protocol."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from operator import attrgetter
from typing import Annotated, Any, ClassVar, Literal, TypeAlias, TypeVar

from midstream._core.encoding import SPARSE, STORED, TRANSIENT, ByType, Serializable, well_formed
from midstream._core.errors import UsageError
from midstream._core.frozen import quick
from midstream._core.media import Document, Image, Media

T = TypeVar("T")

Role: TypeAlias = Literal["system", "user", "assistant", "gadget"]
Status: TypeAlias = Literal["ok", "error", "skipped", "denied", "interrupted"]


@quick
@dataclass(frozen=True, slots=True)
class Text:
    type: ClassVar[Literal["text"]] = "text"
    text: str


@dataclass(frozen=True, slots=True)
class Citation(Serializable):
    """A source that a provider's search gave for the text before it. It is also the `citation` event."""

    type: ClassVar[Literal["citation"]] = "citation"
    url: str
    title: str | None = None
    cited_text: str | None = None


@dataclass(frozen=True, slots=True)
class ProviderData:
    """What a provider demands back on later turns, such as signed reasoning.

    It keeps its place among a reply's parts. Only the model whose `origin` it names reads it.
    """

    type: ClassVar[Literal["provider_data"]] = "provider_data"
    origin: str
    data: dict[str, Any]


@quick
@dataclass(frozen=True, slots=True)
class GadgetCall:
    """A complete call, as the model wrote it. `invocation_id` is unique in its conversation."""

    type: ClassVar[Literal["gadget_call"]] = "gadget_call"
    gadget_name: str
    parameters: dict[str, Any]
    invocation_id: str
    dependencies: tuple[str, ...] = ()

    @property
    def tool_name(self) -> str:
        """Another name for `gadget_name`."""
        return self.gadget_name

    @property
    def args(self) -> dict[str, Any]:
        """Another name for `parameters`."""
        return self.parameters

    def outcome(self, status: Status, text: str, *, seconds: float = 0.0) -> GadgetResult:
        """This call's result, with `text` as what the model reads."""
        text = well_formed(text)
        result, error = (text, None) if status == "ok" else (None, text)
        return GadgetResult(
            self.gadget_name, self.parameters, self.invocation_id, status, result, error, seconds
        )


@quick
@dataclass(frozen=True, slots=True)
class GadgetResult:
    """A call's one outcome. It has a `result` if its `status` is `ok`, and an `error` otherwise.

    `unexpected` says that the error is the text of an exception other than `GadgetError`, which may hold
    what users should not see. It is not stored.

    `memo` is what a built-in noted for its later calls, such as which version of a file this text shows.
    The model never reads it, and it is dropped when the text changes.

    `whole` is all of the text, where that was too long to send.
    """

    type: ClassVar[Literal["gadget_result"]] = "gadget_result"
    gadget_name: str
    parameters: dict[str, Any]
    invocation_id: str
    status: Status
    result: str | None = None
    error: str | None = None
    seconds: float = 0.0
    attachments: tuple[Annotated[Media, ByType], ...] = field(default=(), metadata=SPARSE)
    unexpected: bool = field(default=False, compare=False, repr=False, metadata=TRANSIENT)
    memo: dict[str, Any] | None = field(default=None, compare=False, repr=False, metadata=STORED)
    whole: str | None = field(default=None, compare=False, repr=False, metadata=STORED)

    @property
    def text(self) -> str:
        """What the model reads: the result or the error."""
        return (self.result if self.status == "ok" else self.error) or ""

    def with_text(self, text: str) -> GadgetResult:
        """The same outcome, with other words for the model."""
        text = well_formed(text)
        result, error = (text, None) if self.status == "ok" else (None, text)
        if text == self.text:
            return replace(self, result=result, error=error)
        return replace(self, result=result, error=error, memo=None, whole=None)


CallOrResult = TypeVar("CallOrResult", GadgetCall, GadgetResult)
Part: TypeAlias = Text | Image | Document | Citation | ProviderData | GadgetCall | GadgetResult
Prompt: TypeAlias = str | Sequence[str | Image | Document]


@quick
@dataclass(frozen=True, slots=True)
class Message:
    """One turn. An `assistant` message that makes calls is followed by one `gadget` message of results.

    A `user` message is `by_library` when it is a note or a summary of ours, and not the user's words.
    `id` is the one that a web client gave it.
    """

    role: Role
    parts: tuple[Annotated[Part, ByType], ...]
    by_library: bool = field(default=False, metadata=SPARSE)
    id: str | None = field(default=None, compare=False, repr=False, metadata=STORED)
    _derived: dict[str, tuple[object, Any]] = field(
        default_factory=dict, init=False, repr=False, compare=False
    )

    @property
    def text(self) -> str:
        """The message's prose."""
        return "".join([part.text for part in self.parts if isinstance(part, Text)])

    @property
    def calls(self) -> tuple[GadgetCall, ...]:
        return tuple([part for part in self.parts if isinstance(part, GadgetCall)])

    @property
    def results(self) -> tuple[GadgetResult, ...]:
        return tuple([part for part in self.parts if isinstance(part, GadgetResult)])

    def __reduce__(self) -> tuple[Any, ...]:
        return Message, (self.role, self.parts, self.by_library, self.id)


def copied(value: CallOrResult, id_prefix: str = "") -> CallOrResult:
    """With parameters of its own, so that whoever is handed it cannot change the run's."""
    parameters, id = _copy_of(value.parameters), id_prefix + value.invocation_id
    if isinstance(value, GadgetCall):
        return GadgetCall(value.gadget_name, parameters, id, value.dependencies)
    return GadgetResult(value.gadget_name, parameters, id, *_rest_of_result(value))


_rest_of_result = attrgetter(*(field.name for field in fields(GadgetResult)[3:]))


def _copy_of(data: Any) -> Any:
    if isinstance(data, dict):
        copy = data.copy()
        for key, value in data.items():
            if type(value) is not str:
                copy[key] = _copy_of(value)
        return copy
    return [_copy_of(item) for item in data] if isinstance(data, list) else data


def note(text: str) -> Message:
    """Words of ours to the model, which must not be taken for the user's task."""
    return Message("user", (Text(f"[Note: {well_formed(text)}]"),), by_library=True)


def derived(message: Message, purpose: str, key: object, derive: Callable[[Message], T]) -> T:
    """`derive(message)`, kept while `key` stays the same, so that no step encodes the history afresh.

    A message keeps one value for each `purpose`, however many agents and models it meets.
    """
    kept = message._derived.get(purpose)
    if kept is None or kept[0] != key:
        kept = message._derived[purpose] = key, derive(message)
    value: T = kept[1]
    return value


def each_derived(
    messages: Sequence[Message], purpose: str, key: object, derive: Callable[[Message], T]
) -> list[T]:
    """`derived` for a whole history, with no call for a message that has its value."""
    return [
        kept[1] if (kept := m._derived.get(purpose)) and kept[0] is key else derived(m, purpose, key, derive)
        for m in messages
    ]


def prompt_message(prompt: Prompt | Message, role: Role = "user") -> Message:
    if isinstance(prompt, Message) and prompt.role == role:
        return prompt
    items = prompt if isinstance(prompt, list | tuple) else [prompt]
    parts: list[Part] = []
    for item in items:
        if isinstance(item, Image | Document):
            parts.append(item)
        elif not isinstance(item, str):
            raise UsageError(
                "A prompt is a string, or a list of strings, images and documents; "
                f"got {type(item).__name__}. "
                "For earlier turns, pass history=History.from_messages([...])."
            )
        elif item.strip():
            parts.append(Text(well_formed(item)))
    if not parts:
        raise UsageError("The prompt is empty. Give the model something to answer.")
    return Message(role, tuple(parts))
