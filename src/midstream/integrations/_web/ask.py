"""What is taken from a client, which is not trusted. Each encoding reads its requests into these."""

from __future__ import annotations

from base64 import b64decode
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, TypeAlias, TypeVar
from urllib.parse import parse_qs

from pydantic import BaseModel, ValidationError

from midstream import (
    Document,
    GadgetCall,
    GadgetResult,
    History,
    Image,
    LimitExceeded,
    Message,
    Text,
    UsageError,
)
from midstream._core.messages import prompt_message
from midstream._gadget.gadget import _NAME
from midstream.integrations._serving import Refusal
from midstream.integrations._web.http import Json
from midstream.integrations._web.items import Attachment

Model = TypeVar("Model", bound=BaseModel)


class File(NamedTuple):
    """A picture or a PDF in a request. `url` has its data, or is one that this server gave."""

    url: str
    name: Any = None


Content: TypeAlias = Sequence[str | File]


class UserTurn(NamedTuple):
    id: str
    content: Content


class WrittenCall(NamedTuple):
    """`parameters` are None if they are cut off. `output` is None until it has a result."""

    id: str
    name: str
    parameters: Json | None
    output: Content | None
    has_failed: bool = False


class Reply(NamedTuple):
    id: str
    text: str
    calls: Sequence[WrittenCall]


class Withdrawal(NamedTuple):
    """An answer that gives a request up. It is welcome even when the request is gone."""

    value: object


@dataclass(slots=True)
class Ask:
    """`answers` go by the ids of requests, and `results` by those of calls, for what the page runs."""

    thread: str
    turns: Sequence[UserTurn | Reply] = ()
    answers: Callable[[], Mapping[str, object]] = dict  # raises `UsageError` for one that is malformed
    results: Mapping[str, Content | Exception] = field(default_factory=dict)
    tools: Sequence[Json] = ()  # each with a name, a description and parameters
    steers: bool = False
    cancels: bool = False
    follows: bool = False
    regenerates: bool = False
    edits: bool = False  # the turns that it leaves out are taken back. Otherwise its client is out of date
    wants_timeline: bool = False
    original: Any = None  # as the encoding read it

    def __post_init__(self) -> None:
        """Ids need not have been unique when only the client kept the messages."""
        counts: dict[str, int] = {}
        self.turns = turns = list(self.turns)
        for index, turn in enumerate(turns):
            if isinstance(turn, UserTurn):
                count = counts[turn.id] = counts.get(turn.id, 0) + 1
                if count > 1 or not turn.id:
                    turns[index] = turn._replace(id=f"{turn.id}~{count}")


def parsed(kind: type[Model], body: bytes | bytearray, what: str) -> Model:
    try:
        return kind.model_validate_json(body)
    except ValidationError as error:
        first = error.errors()[0]
        problem = f"{'/'.join(map(str, first['loc'])) or 'the body'}: {first['msg']}"
        raise Refusal(400, f"This is not {what} ({problem[:300]}).") from None


def message_of(turn: UserTurn, ours: Mapping[str, Attachment]) -> Message:
    """Raises `UsageError` or `LimitExceeded`."""
    parts = [part if isinstance(part, str) else _media(part, ours) for part in turn.content]
    if not any(not isinstance(part, str) or part.strip() for part in parts):
        raise UsageError("There is no message from the user to answer: it is empty.")
    return replace(prompt_message(parts), id=turn.id)


def value_of(result: Content | Exception) -> object:
    """What the page's tool gave, as an answer."""
    if isinstance(result, Exception):
        return result
    text, media = _usable(result)
    return [text, *media] if media else text


def history_of(turns: Iterable[UserTurn | Reply], prefix: str = "call_") -> History:
    """For a thread that the store does not have. Every call gets a result, so that none is run."""
    messages: list[Message] = []
    count = 0
    for turn in turns:
        if isinstance(turn, UserTurn):
            parts = [_usable_part(part) for part in turn.content if not isinstance(part, str) or part.strip()]
            messages.append(Message("user", tuple(parts), id=turn.id))
            continue
        calls, results = [], []
        # A script's result tells of its calls. Without that result, the model must see them.
        told = {call.id for call in turn.calls if call.output is not None and call.parameters is not None}
        for written in turn.calls:
            is_told = written.id.rpartition("/")[0] in told
            if written.parameters is not None and _NAME.fullmatch(written.name) and not is_told:
                count += 1
                calls.append(GadgetCall(written.name, written.parameters, f"{prefix}{count}"))
                results.append(_result(calls[-1], written))
        words = [Text(turn.text)] if turn.text.strip() else []
        messages += [Message("assistant", (*words, *calls), id=turn.id), Message("gadget", tuple(results))]
    return History(tuple(message for message in messages if message.parts))


def _result(call: GadgetCall, written: WrittenCall) -> GadgetResult:
    if written.output is None:
        return call.outcome("interrupted", "This call has no result, so whether it ran is unknown.")
    text, media = _usable(written.output)
    return replace(call.outcome("error" if written.has_failed else "ok", text), attachments=media)


def _usable(content: Content) -> tuple[str, tuple[Image | Document, ...]]:
    parts = [_usable_part(part) for part in content]
    text = "".join(part.text for part in parts if isinstance(part, Text))
    return text, tuple(part for part in parts if not isinstance(part, Text))


def _usable_part(part: str | File) -> Text | Image | Document:
    """A URL in an earlier turn must not end the thread."""
    with suppress(UsageError, LimitExceeded):
        return Text(part) if isinstance(part, str) else _media(part, {})
    return Text("[An attachment is left out.]")


def _media(file: File, ours: Mapping[str, Attachment]) -> Image | Document:
    """Any other URL would be fetched from inside the network."""
    if file.url.startswith("data:image/"):
        return Image(file.url)
    if file.url.startswith("data:"):
        with suppress(ValueError):
            return Document.from_bytes(
                b64decode(file.url.partition(";base64,")[2]), file.name or "document.pdf"
            )
    elif attachment := ours.get(parse_qs(file.url.partition("?")[2]).get("media", [""])[0]):
        return attachment.media
    raise UsageError("A user's message can hold only text, and images and PDFs as inline data in base64.")
