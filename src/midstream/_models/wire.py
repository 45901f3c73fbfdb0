"""What the four wires have in common as they encode a request. A wire does no I/O."""

import hashlib
import logging
import re
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache, lru_cache
from itertools import chain
from typing import Any, NamedTuple

from pydantic_core import to_json

from midstream._core.checks import check_names
from midstream._core.media import Document, Image, Media
from midstream._core.messages import (
    Citation,
    GadgetCall,
    GadgetResult,
    Message,
    Part,
    ProviderData,
    Role,
    Text,
    each_derived,
)
from midstream._core.model import GadgetSpec, Request, joined_gadgets
from midstream._models.decoding import Decoder
from midstream._models.families import EFFORTS
from midstream._models.hosts import Target
from midstream._models.schemas import Json, openai_output, tool_schema

log = logging.getLogger("midstream.models")

_BUDGETS = {"none": 0, "minimal": 1024, "low": 2048, "medium": 8192, "high": 16384, "xhigh": 24576}
_BUDGETS["max"] = _BUDGETS["xhigh"]
_USUAL_ID = re.compile(r"[\w-]{1,40}", re.ASCII)


class Encoded(NamedTuple):
    body: bytes
    mark: ProviderData | None = None  # see `bound`
    beta: str = ""  # for the header anthropic-beta


class Wire(NamedTuple):
    name: str
    path: Callable[[str, Target], str]
    key_header: str
    encode: Callable[[Request, Target], Encoded]
    decoder: type[Decoder]
    form: "Form"
    headers: Mapping[str, str] = {}


def native_gadgets(request: Request) -> tuple[GadgetSpec, ...]:
    return request.gadgets if request.markers is None else ()


@lru_cache(maxsize=4096)
def declaration(gadget: GadgetSpec, field: str, adapt: Callable[[Json], Json] = tool_schema) -> bytes:
    return to_json({"name": gadget.name, "description": gadget.description, field: adapt(gadget.schema)})


def calls_are_off(request: Request) -> bool:
    return bool(native_gadgets(request)) and not request.allow_calls


def enforceable_schema(request: Request, target: Target, *, beside_tools: bool = True) -> Json | None:
    """The output schema, unless holding the model to it would keep it from calling gadgets."""
    # An enforced answer leaves no room for the prose and citations that a search brings.
    if target.family.schemas == "never" or request.web_search:
        return None
    if native_gadgets(request):
        return request.output_schema if beside_tools and target.family.schemas != "alone" else None
    return None if request.gadgets and request.allow_calls else request.output_schema


def effort(reasoning: str | int) -> str:
    """`reasoning` as an effort word. A budget becomes a word that every reasoning model takes."""
    if isinstance(reasoning, str):
        return reasoning.lower()
    return next((word for word in ("none", "low", "medium") if reasoning <= _BUDGETS[word]), "high")


def nearest_effort(request: Request, efforts: tuple[str, ...] | None) -> str | None:
    """The nearest of the model's `efforts`: the higher of two, and "none" only if that was asked for."""
    if request.reasoning is None:
        return None
    asked = effort(request.reasoning)
    if efforts is None or asked in efforts:
        return asked
    check_names([asked], EFFORTS, "reasoning effort")
    others = [word for word in reversed(efforts) if word != "none"]
    nearest = min(others, key=lambda word: abs(EFFORTS.index(word) - EFFORTS.index(asked)), default=None)
    log.info("%s lacks the reasoning effort %r, so %r is sent.", request.model.name, asked, nearest)
    return nearest


def budget(request: Request, target: Target, effort: str) -> int | None:
    """`reasoning` as a number of tokens, if that is how the model takes it."""
    if target.family.budget != "never" and isinstance(request.reasoning, int) and request.reasoning:
        return request.reasoning
    return _BUDGETS[effort] if target.family.budget == "always" else None


def temperature(request: Request, target: Target, effort: str | None) -> float | None:
    rule = target.family.temperature
    reasons = target.family.reasons if effort is None else effort != "none"
    if request.temperature is not None and (rule == "never" or (rule == "unless reasoning" and reasons)):
        log.info("%s takes no temperature with these settings, so none is sent.", request.model.name)
        return None
    return request.temperature


def call_id(invocation_id: str, accepted: re.Pattern[str] = _USUAL_ID) -> str:
    """The id itself if the provider takes it, else nine letters and digits that it always maps to."""
    if accepted.fullmatch(invocation_id):
        return invocation_id
    return hashlib.sha256(invocation_id.encode(errors="replace")).hexdigest()[:9]


@lru_cache(maxsize=1024)
def call_name(name: str) -> str:
    """A name that providers take. A model may have called a gadget by any name at all."""
    return re.sub(r"[^\w-]", "_", name[:64], flags=re.ASCII) or "_"


def body(settings: Json, options: Mapping[str, Any], **lists: list[bytes]) -> bytes:
    """A request body, from settings, the user's options and lists whose items are already encoded."""
    settings = _merged(settings, options) if options else present(settings)
    fields: list[bytes] = []
    for name, items in lists.items():
        if items := [*filter(None, items), *map(to_json, settings.pop(name, ()))]:
            fields += b",", b'"%b":[' % name.encode(), b",".join(items), b"]"
    return b"".join([to_json(settings)[:-1], *(fields if settings else fields[1:]), b"}"])


def _merged(settings: Json, options: Mapping[str, Any]) -> Json:
    merged = dict(settings)
    for name, value in options.items():
        ours = merged.get(name)
        both = isinstance(ours, dict) and isinstance(value, Mapping)
        merged[name] = _merged(merged[name], value) if both else value
    return present(merged)


def present(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def is_openais(target: Target) -> bool:
    """Whether the request meets OpenAI's own rules, which a router hides."""
    return target.family.maker == "openai" and not target.host.router


def openai_format(request: Request, target: Target) -> Json | None:
    """Other servers enforce a schema by a grammar, which leaves the model no way to call a tool."""
    schema = enforceable_schema(request, target, beside_tools=is_openais(target))
    strict = schema and openai_output(schema)
    return {"name": "answer", "schema": strict, "strict": True} if strict else None


def openai_function(call: GadgetCall) -> Json:
    return {"name": call_name(call.gadget_name), "arguments": to_json(call.parameters).decode()}


class Turn(NamedTuple):
    role: Role
    parts: list[Part]
    json: bytes  # the wire's items for `parts`, with commas between
    kept: list[ProviderData]  # the server's own parts
    mark: Json | None  # see `bound`


class Form(NamedTuple):
    """How a wire writes a turn, and which media it can carry: at all, and inside a call's result."""

    items: Callable[[Role, list[Part], Target], list[Json]]
    carries: Callable[[Media, Target], bool] = lambda media, target: True
    in_result: Callable[[Media, Target], bool] = lambda media, target: True

    def takes(self, media: Media, target: Target) -> bool:
        reads = target.family.images if isinstance(media, Image) else target.family.documents
        return bool(reads) and self.carries(media, target)

    def turn(self, role: Role, parts: list[Part], target: Target, mark: Json | None = None) -> Turn:
        kept = [part for part in parts if isinstance(part, ProviderData)]
        return Turn(role, parts, to_json(self.items(role, parts, target))[1:-1], kept, mark)


def history(request: Request, target: Target, form: Form) -> list[Turn]:
    """The messages as one server must get them. None is encoded twice."""

    def encode(message: Message) -> list[Turn]:
        if _is_plain(message):
            json = to_json(form.items(message.role, parts := [*message.parts], target))[1:-1]
            return [Turn(message.role, parts, json, [], None)] if json else []
        parts, after = _fitted(message, target, form)
        made = [form.turn(message.role, parts, target, aside(message.parts, target, "prefix"))]
        made += [form.turn("user", after, target)] if after else []
        return [turn for turn in made if turn.json]

    return [*chain.from_iterable(each_derived(request.messages, "wire", target, encode))]


def _is_plain(message: Message) -> bool:
    """Whether every server gets the message's parts as they are, as it does with most."""
    texts = 0
    for part in message.parts:
        if type(part) is Text:
            texts += 1
        elif type(part) is not GadgetCall and (type(part) is not GadgetResult or part.attachments):
            return False
    return texts < 2


def joiners(request: Request, target: Target) -> tuple[GadgetSpec, ...]:
    """The tools that this model is told of in mid-conversation, and not at its start."""
    return joined_gadgets(request) if target.family.joins and request.markers is None else ()


def with_joiners(
    turns: list[Turn], gadgets: tuple[GadgetSpec, ...], announce: Callable[[list[GadgetSpec]], bytes]
) -> list[Turn]:
    """The turns, with each gadget announced just before the first reply that could call it."""
    after: dict[str | None, list[GadgetSpec]] = {}
    for gadget in gadgets:
        after.setdefault(gadget.after, []).append(gadget)
    made: list[Turn] = []
    waiting: list[GadgetSpec] = []
    for turn in (*turns, None):
        if waiting and (turn is None or turn.role == "assistant"):
            made.append(Turn("system", [], announce(waiting), [], None))
            waiting = []
        if turn:
            made.append(turn)
            results = (part for part in turn.parts if isinstance(part, GadgetResult))
            waiting += (gadget for result in results for gadget in after.pop(result.invocation_id, ()))
    return made


def aside(parts: Iterable[Part], target: Target, topic: str) -> Json | None:
    """What a decoder noted on `topic`. Its origin is no server's, so it is never sent as a part."""
    origin = f"{target.origin}#{topic}"
    return next((one.data for one in parts if isinstance(one, ProviderData) and one.origin == origin), None)


def _fitted(message: Message, target: Target, form: Form) -> tuple[list[Part], list[Part]]:
    """The parts that are for this server, and the attachments that must follow in a user's turn."""
    parts: list[Part] = []
    after: list[Part] = []
    for part in message.parts:
        if isinstance(part, Citation) or (isinstance(part, ProviderData) and part.origin != target.origin):
            continue
        if isinstance(part, Image | Document):
            part = _stand_in(part, target, form) or part
        elif isinstance(part, GadgetResult) and part.attachments:
            part = _fitted_result(part, target, form, after)
        elif isinstance(part, Text) and parts and isinstance(parts[-1], Text) and message.role == "assistant":
            part = Text(parts.pop().text + part.text)  # type: ignore[union-attr]
        parts.append(part)
    return parts, after


def _fitted_result(result: GadgetResult, target: Target, form: Form, after: list[Part]) -> GadgetResult:
    lines, inside = [result.text], []
    for number, media in enumerate(result.attachments, 1):
        if words := _stand_in(media, target, form):
            lines.append(words.text)
        elif form.in_result(media, target):
            inside.append(media)
        else:
            lines.append(f"[Attachment {number} follows the results.]")
            after += Text(f"[Attachment {number} of the call {call_id(result.invocation_id)}:]"), media
    return replace(result.with_text("\n".join(filter(None, lines))), attachments=tuple(inside))


def _stand_in(media: Media, target: Target, form: Form) -> Text | None:
    """Words in place of a picture or document that the model cannot take."""
    if form.takes(media, target):
        return None
    log.warning("%s cannot take this %s here, and is told so in words.", target.model, media.type)
    return words_for(media, "this model cannot take it")


def words_for(media: Media, reason: str) -> Text:
    what = f"The PDF {media.name}" if isinstance(media, Document) else "An image"
    what += "" if media.url.startswith("data:") else f" at {media.url}"
    return Text(f"[{what} was attached here, but {reason}, so it is left out.]")


def bound(turns: list[Turn], start: list[bytes], target: Target, form: Form) -> ProviderData | None:
    """Take out of `turns` the thinking that Claude would refuse, and give the mark for its next reply.

    Claude's thinking is valid only after the same `start` (system prompt and tools) and the same turns as
    when it was written. A reply's mark is a checksum of those. It also says whether all the thinking before
    it was left out, as happens after a refusal of thinking that has no mark or came from another account.
    """
    if target.family.replays and not target.family.binds:
        return None
    kept = [(place, turn.mark or {}) for place, turn in enumerate(turns) if turn.kept or turn.mark]
    first = max((place for place, mark in kept if mark.get("restart")), default=0)
    checksum, summed = zlib.crc32(b"".join(start)), 0
    for place, mark in kept:
        for turn in turns[summed:place]:
            checksum = zlib.crc32(turn.json, checksum)
        summed = place
        if not target.family.replays or place < first or mark.get("crc", checksum) != checksum:
            turns[place] = form.turn(turns[place].role, unthinking(turns[place].parts), target)
    checksum = zlib.crc32(b"".join([turn.json for turn in turns[summed:]]), checksum)
    return ProviderData(f"{target.origin}#prefix", {"crc": checksum, "restart": not target.family.replays})


def unthinking(parts: list[Part]) -> list[Part]:
    """All but the reasoning: a block of thinking on Claude's wire, and data with no type on Chat."""
    kinds = (None, "thinking", "redacted_thinking")
    return [part for part in parts if not (isinstance(part, ProviderData) and part.data.get("type") in kinds)]


@cache
def _openings(assistant: bytes, field: bytes) -> dict[Role, bytes]:
    names: dict[Role, bytes] = {
        "user": b"user",
        "gadget": b"user",
        "assistant": assistant,
        "system": b"system",
    }
    return {role: b']},{"role":"%b","%b":[' % (name, field) for role, name in names.items()}


def alternating(
    turns: list[Turn], assistant: bytes, field: bytes, *, results_apart: bool = False
) -> list[bytes]:
    """Turns of the user and the assistant, with neighbours on one side joined."""
    openings = _openings(assistant, field)
    pieces: list[bytes] = []
    last = None
    for role, _, json, _, _ in turns:
        if json:
            side = "user" if role == "gadget" and not results_apart else role
            pieces += b"," if side == last else openings[side], json
            last = side
    return [b"".join([pieces[0].removeprefix(b"]},"), *pieces[1:], b"]}"])] if pieces else []
