"""A conversation's messages and their parts, the same for every provider and call protocol."""

from __future__ import annotations

import base64
import os
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, Literal, TypeAlias, TypeVar

from midstream._core.encoding import well_formed
from midstream._core.errors import LimitExceeded, UsageError
from midstream._core.limits import MAX_IMAGE_BYTES

T = TypeVar("T")

Role: TypeAlias = Literal["system", "user", "assistant", "gadget"]
Status: TypeAlias = Literal["ok", "error", "skipped", "denied", "interrupted"]

_IMAGE_SIGNATURE = re.compile(
    rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<gif>GIF8)|(?P<webp>RIFF....WEBP)", re.DOTALL
)
_NOTE_PREFIX = "[Note: "


@dataclass(frozen=True, slots=True)
class Text:
    type: ClassVar[Literal["text"]] = "text"
    text: str


@dataclass(frozen=True, slots=True, repr=False)
class Image:
    """A picture in a prompt: a web address that the provider fetches, or a base64 `data:` URL."""

    type: ClassVar[Literal["image"]] = "image"
    url: str

    def __post_init__(self) -> None:
        if not isinstance(self.url, str) or not re.match(r"https?://|data:image/[\w.+-]+;base64,", self.url):
            raise UsageError(
                f"{str(self.url)[:80]!r} is not an http(s) or base64 data URL of an image. "
                "For a file, use Image.from_file(path)."
            )

    @classmethod
    def from_bytes(cls, data: bytes) -> Image:
        """The image in `data`: a PNG, JPEG, GIF or WebP."""
        if len(data) > MAX_IMAGE_BYTES:
            raise LimitExceeded(f"The image is larger than {MAX_IMAGE_BYTES:,} bytes. Scale it down.")
        signature = _IMAGE_SIGNATURE.match(data)
        if signature is None:
            raise UsageError("The image is not a PNG, JPEG, GIF or WebP. Convert it to one of those.")
        return cls(f"data:image/{signature.lastgroup};base64,{base64.b64encode(data).decode()}")

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Image:
        """The image in a PNG, JPEG, GIF or WebP file."""
        try:
            with Path(path).open("rb") as file:
                return cls.from_bytes(file.read(MAX_IMAGE_BYTES + 1))
        except OSError as error:
            raise UsageError(f"Cannot read the image {path}: {error.strerror}.") from error
        except (UsageError, LimitExceeded) as error:
            raise type(error)(f"{path}: {error}") from None

    def __repr__(self) -> str:
        return f"Image({self.url[:60]!r}{'...' if len(self.url) > 60 else ''})"


@dataclass(frozen=True, slots=True)
class ProviderData:
    """What a provider demands back on later turns, such as signed reasoning.

    It keeps its place among a reply's parts. Only the model whose `origin` it names reads it.
    """

    type: ClassVar[Literal["provider_data"]] = "provider_data"
    origin: str
    data: dict[str, Any]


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


@dataclass(frozen=True, slots=True)
class GadgetResult:
    """A call's one outcome. It has a `result` if its `status` is `ok`, and an `error` otherwise."""

    type: ClassVar[Literal["gadget_result"]] = "gadget_result"
    gadget_name: str
    parameters: dict[str, Any]
    invocation_id: str
    status: Status
    result: str | None = None
    error: str | None = None
    seconds: float = 0.0

    @property
    def text(self) -> str:
        """What the model reads: the result or the error."""
        return (self.result if self.status == "ok" else self.error) or ""

    def with_text(self, text: str) -> GadgetResult:
        """The same outcome, with other words for the model."""
        call = GadgetCall(self.gadget_name, self.parameters, self.invocation_id)
        return call.outcome(self.status, text, seconds=self.seconds)


Part: TypeAlias = Text | Image | ProviderData | GadgetCall | GadgetResult
Prompt: TypeAlias = str | Sequence[str | Image]


@dataclass(frozen=True, slots=True)
class Message:
    """One turn. An `assistant` message that makes calls is followed by one `gadget` message of results."""

    role: Role
    parts: tuple[Part, ...]
    _derived: dict[Hashable, Any] = field(default_factory=dict, init=False, repr=False, compare=False)

    @property
    def text(self) -> str:
        """The message's prose."""
        return "".join(part.text for part in self.parts if isinstance(part, Text))

    @property
    def calls(self) -> tuple[GadgetCall, ...]:
        return tuple(part for part in self.parts if isinstance(part, GadgetCall))

    @property
    def results(self) -> tuple[GadgetResult, ...]:
        return tuple(part for part in self.parts if isinstance(part, GadgetResult))

    def __reduce__(self) -> tuple[Any, ...]:
        return Message, (self.role, self.parts)


def note(text: str) -> Message:
    """Words of ours to the model, which must not be taken for the user's task."""
    return Message("user", (Text(f"{_NOTE_PREFIX}{text}]"),))


def is_note(message: Message) -> bool:
    text = message.text if message.role == "user" else ""
    return text.startswith(_NOTE_PREFIX) and text.endswith("]")


def derived(message: Message, key: Hashable, derive: Callable[[Message], T]) -> T:
    """`derive(message)`, computed once for each `key`, so that no step encodes the history afresh."""
    try:
        value: T = message._derived[key]
    except KeyError:
        value = message._derived[key] = derive(message)
    return value


def prompt_message(prompt: Prompt, role: Role = "user") -> Message:
    items = prompt if isinstance(prompt, list | tuple) else [prompt]
    parts: list[Part] = []
    for item in items:
        if isinstance(item, Image):
            parts.append(item)
        elif not isinstance(item, str):
            raise UsageError(
                f"A prompt is a string, or a list of strings and images; got {type(item).__name__}. "
                "For earlier turns, pass history=History.from_messages([...])."
            )
        elif item.strip():
            parts.append(Text(well_formed(item)))
    if not parts:
        raise UsageError("The prompt is empty. Give the model something to answer.")
    return Message(role, tuple(parts))
