"""A conversation that can be stored as JSON and continued on any provider."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any, ClassVar, Literal, TypeAlias

from pydantic_core import ValidationError, to_json

from midstream._core.checks import check_kind
from midstream._core.encoding import SPARSE, Serializable, plain
from midstream._core.errors import HistoryError, UsageError
from midstream._core.media import Document, Image
from midstream._core.messages import (
    Citation,
    GadgetCall,
    GadgetResult,
    Message,
    ProviderData,
    Text,
    copied,
    prompt_message,
)
from midstream._core.usage import Usage

Wait: TypeAlias = Literal["approval", "question", "result", "approved"]

# Format 1 does not say who wrote a message, so the library's notes are known by their words.
_FORMAT_1_NOTE = re.compile(
    r"\[Note: (?:Earlier steps were removed here|Go on from where you stopped"
    r"|No more gadget calls can be made|.*\nGive the whole answer again, corrected\.\]\Z)",
    re.DOTALL,
)
_PARTS_OF_ROLE: dict[str, tuple[type, ...]] = {
    "system": (Text,),
    "user": (Text, Image, Document),
    "assistant": (Text, Citation, ProviderData, GadgetCall),
    "gadget": (GadgetResult,),
}


@dataclass(frozen=True, slots=True)
class HeldCall:
    """A call that a pause holds, exactly as a person was shown it.

    It is waiting for an `approval`, for the answer to its `question` or for someone else's `result`, or is
    `approved` and waiting for its turn. Or it is a sub-agent or a script that has `paused` part-way, with a
    `history` of its own. It is `edited` if a person changed its parameters.
    """

    call: GadgetCall
    state: Wait | Literal["paused"]
    history: History | None = field(default=None, metadata=SPARSE)
    edited: bool = field(default=False, metadata=SPARSE)


@dataclass(frozen=True, slots=True)
class PausedRun:
    """What a run had used when it paused. `key` makes its calls' idempotency keys.

    For a sub-agent or a script, `effects` has the start of each result that its parent must be told of.
    """

    key: str = field(default="", compare=False)
    steps: int = 0
    steps_with_calls: int = 0
    repairs: int = 0
    usage: Usage = Usage()  # noqa: RUF009
    cost: float | None = None
    effects: tuple[GadgetResult, ...] = field(default=(), metadata=SPARSE)


@dataclass(frozen=True, slots=True)
class History(Serializable):
    """The messages so far. Only the last reply can have calls with no result: a run takes them up.

    `held` and `closing_words` belong to that open step. The latter is what a gadget gave `finish`.
    `queued` messages were sent while it was open, and follow it. `handoffs` names the gadgets that lead
    from the first agent to the one that has the conversation. `run` makes a resumption the same run.
    """

    version: ClassVar[int] = 3

    messages: tuple[Message, ...] = ()
    held: tuple[HeldCall, ...] = ()
    closing_words: str | None = None
    queued: tuple[Message, ...] = field(default=(), metadata=SPARSE)
    handoffs: tuple[str, ...] = field(default=(), metadata=SPARSE)
    run: PausedRun | None = field(default=None, metadata=SPARSE)

    @property
    def waiting(self) -> tuple[HeldCall, ...]:
        """The calls that wait for a person, inside sub-agents and scripts too, as `answers` names them."""
        found: list[HeldCall] = []
        for held in self.held:
            if held.history:
                prefix = f"{held.call.invocation_id}/"
                found += (replace(inner, call=copied(inner.call, prefix)) for inner in held.history.waiting)
            elif held.state != "approved":
                found.append(held)
        return tuple(found)

    def to_json(self) -> str:
        """The history as one line of JSON."""
        data = {"version": self.version, **plain(self, "history")}
        return to_json(data, fallback=str, inf_nan_mode="null").decode()

    @classmethod
    def from_json(cls, text: str | bytes) -> History:
        """Open what `to_json` wrote, in this release or an earlier one."""
        try:
            data = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        except (ValueError, TypeError, RecursionError) as error:
            raise _damaged(f"it is not JSON text ({error})") from None
        version = data.get("version") if isinstance(data, dict) else None
        if type(version) is not int or version < 1:
            raise _damaged("it has no format version")
        if version > cls.version:
            raise HistoryError(
                f"This history has format version {version}, and this release reads up to version "
                f"{cls.version}. Upgrade midstream to open it."
            )
        try:
            if "messages" not in data:
                raise UsageError("messages: Field required")
            history: History = _stored_form().validate_python(data)
        except ValidationError as error:
            first = error.errors()[0]
            raise _damaged(f"{'/'.join(map(str, first['loc']))}: {first['msg']}") from None
        except UsageError as error:
            raise _damaged(str(error).rstrip(".")) from None
        if version == 1:
            messages = (replace(m, by_library=True) if _reads_as_note(m) else m for m in history.messages)
            history = replace(history, messages=tuple(messages))
        check_history(history)
        return history

    @classmethod
    def from_messages(cls, messages: Iterable[Mapping[str, Any]]) -> History:
        """A history of plain turns, each `{"role": "system" | "user" | "assistant", "content": ...}`."""
        check_kind("messages", messages, Iterable, "a list of dicts")
        turns = []
        for index, message in enumerate(messages):
            if not isinstance(message, Mapping) or message.get("role") not in ("system", "user", "assistant"):
                raise UsageError(
                    f"messages[{index}] must be a dict with a 'content' and a 'role' of "
                    "'system', 'user' or 'assistant'."
                )
            try:
                turns.append(prompt_message(message.get("content", ""), message["role"]))
            except UsageError:
                raise UsageError(
                    f"messages[{index}]['content'] must be text or a list of texts and media, not empty."
                ) from None
            if message["role"] != "user" and not all(isinstance(part, Text) for part in turns[-1].parts):
                raise UsageError(
                    f"messages[{index}] has an image or a document. Only a user's message can have one."
                )
        return cls(tuple(turns))


def check_history(history: History) -> None:
    """Refuse a history that no provider would take, or whose held calls are not its unfinished ones."""
    seen: set[str] = set()
    unfinished: dict[str, GadgetCall] = {}
    for index, message in enumerate(history.messages):
        if not all(isinstance(part, _PARTS_OF_ROLE.get(message.role, ())) for part in message.parts):
            raise _damaged(f"messages/{index} has a part that no {message.role} message can have")
        if unfinished and message.role != "gadget":
            raise _damaged(f"call {next(iter(unfinished))!r} has no result before messages/{index}")
        for part in message.parts:
            if isinstance(part, GadgetCall):
                if part.invocation_id in seen:
                    raise _damaged(f"two calls have the id {part.invocation_id!r}")
                seen.add(part.invocation_id)
                unfinished[part.invocation_id] = part
            elif isinstance(part, GadgetResult) and not unfinished.pop(part.invocation_id, None):
                raise _damaged(f"messages/{index} has a result for no open call: {part.invocation_id!r}")
    for held in history.held:
        written = unfinished.pop(held.call.invocation_id, None)
        if written is None or written.gadget_name != held.call.gadget_name:
            raise _damaged(f"the held call {held.call.invocation_id!r} is not an unfinished call")
        if (held.state == "paused") != (held.history is not None):
            raise _damaged(f"the held call {held.call.invocation_id!r} has a history only if it is paused")
        if held.history:
            check_history(held.history)
    if any(message.role != "user" for message in history.queued):
        raise _damaged("only a user's message can be queued")


def _reads_as_note(message: Message) -> bool:
    return message.role == "user" and bool(_FORMAT_1_NOTE.match(message.text))


def _damaged(cause: str) -> HistoryError:
    return HistoryError(f"This is not a usable history: {cause}. Pass exactly what History.to_json() gave.")


@cache
def _stored_form() -> Any:
    from pydantic import TypeAdapter

    return TypeAdapter(History)
