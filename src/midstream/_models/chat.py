"""The Chat Completions wire: OpenAI's older API, and the one that most other hosts speak."""

import re
from collections.abc import Iterable

from pydantic_core import to_json

from midstream._core.media import Document, Image, Media
from midstream._core.messages import GadgetCall, GadgetResult, Part, ProviderData, Role, Text
from midstream._core.model import CallDelta, Delta, Request, Stop, ThinkingDelta
from midstream._models import decoding, wire
from midstream._models.failures import no_answer, reported
from midstream._models.hosts import Target
from midstream._models.schemas import Json

_CACHE = {"type": "ephemeral"}
_STRICT_ID = re.compile(r"[A-Za-z0-9]{9}")
_LENGTH = {"length", "model_length", "max_tokens", "max_output_tokens"}
_REFUSAL = {"content_filter", "refusal", "safety"}
_FAILED = {"error", "abort", "insufficient_system_resource", "network_error"}
_FAILED |= {"malformed_function_call", "unexpected_tool_call", "malformed_response", "invalid_tool_call"}


def encode(request: Request, target: Target) -> wire.Encoded:
    host, gadgets = target.host, wire.native_gadgets(request)
    schema = wire.openai_format(request, target)
    effort = _effort(request, target)
    # Claude caches only what is marked: the system prompt for other runs, and the history for the next step.
    marked = host.router and target.family.maker == "anthropic"
    settings: Json = {
        "model": target.model,
        "stream": True,
        "stream_options": None if host.usage_unasked else {"include_usage": True},
        "max_completion_tokens" if wire.is_openais(target) else "max_tokens": request.max_tokens,
        "temperature": wire.temperature(request, target, effort),
        "tool_choice": "none" if wire.calls_are_off(request) else None,
        "response_format": schema and {"type": "json_schema", "json_schema": schema},
        "cache_control": _CACHE if marked else None,
    }
    if not host.router:
        settings["reasoning_effort"] = effort
    elif effort and isinstance(request.reasoning, int) and request.reasoning:
        settings["reasoning"] = {"max_tokens": request.reasoning}
    elif effort:
        settings["reasoning"] = {"effort": effort}
    prompt = [{"type": "text", "text": request.system, "cache_control": _CACHE}] if marked else request.system
    system = [to_json({"role": "system", "content": prompt})] if request.system else []
    tools = [b'{"type":"function","function":%b}' % wire.declaration(one, "parameters") for one in gadgets]
    tools += [b'{"type":"openrouter:web_search"}'] if request.web_search else []
    history = wire.history(request, target, _FORM)
    mark = wire.bound(history, [*system, *tools], target, _FORM)
    messages = system + _alternating(history, target)
    return wire.Encoded(wire.body(settings, request.provider_options, tools=tools, messages=messages), mark)


def _effort(request: Request, target: Target) -> str | None:
    family, efforts = target.family, target.family.efforts
    if efforts and wire.is_openais(target):
        reasons = family.reasons or request.reasoning is not None
        if family.responses and reasons and "none" in efforts and wire.native_gadgets(request):
            wire.log.info("On Chat Completions %s has tools only with reasoning off.", target.model)
            return "none"
        efforts = tuple(word for word in efforts if word != "max")  # Only Responses has it.
    return wire.nearest_effort(request, efforts)


def _alternating(history: list[wire.Turn], target: Target) -> list[bytes]:
    """Many chat templates insist that roles alternate, so neighbours of one role are joined."""
    messages: list[bytes] = []
    joined: dict[int, list[wire.Turn]] = {}
    last, is_strict = None, target.host.strict_turns
    for turn in history:
        if last and last.role == turn.role:
            joined.setdefault(len(messages) - 1, [last]).append(turn)
            continue
        if is_strict and last and (last.role, turn.role) == ("gadget", "user"):
            messages.append(b'{"role":"assistant","content":"OK"}')
        messages.append(turn.json)
        last = turn
    for place, (first, *rest) in joined.items():
        gap = [Text("\n\n")] if first.role == "assistant" else []
        parts = [*first.parts, *(part for turn in rest for part in (*gap, *turn.parts))]
        messages[place] = _FORM.turn(first.role, parts, target).json
    return messages


def _items(role: Role, parts: list[Part], target: Target) -> list[Json]:
    if role == "gadget":
        return [
            {"role": "tool", "tool_call_id": _id(result.invocation_id, target), "content": result.text}
            for result in parts
            if isinstance(result, GadgetResult)
        ]
    if role == "assistant":
        return _assistant(parts, target)
    content: str | list[Json] = "\n\n".join(part.text for part in parts if isinstance(part, Text))
    if any(isinstance(part, Image | Document) for part in parts):
        content = [_content(part, target) for part in parts if isinstance(part, Text | Image | Document)]
    return [{"role": "user", "content": content}] if content else []


def _content(part: Text | Media, target: Target) -> Json:
    if isinstance(part, Text):
        return {"type": "text", "text": part.text}
    if isinstance(part, Image):
        return {"type": "image_url", "image_url": {"url": part.url}}
    if target.host.documents == "document_url":
        return {"type": "document_url", "document_url": part.url, "document_name": part.name}
    return {"type": "file", "file": {"filename": part.name, "file_data": part.url}}


def _carries(media: Media, target: Target) -> bool:
    form = target.host.documents
    return isinstance(media, Image) or (media.url.startswith("data:") if form == "file" else form != "none")


_FORM = wire.Form(_items, _carries, in_result=lambda media, target: False)


def _assistant(parts: list[Part], target: Target) -> list[Json]:
    calls: list[Json] = []
    reasoning: list[Json] = []
    extra: Json = {}
    for part in parts:
        if isinstance(part, ProviderData) and "extra_content" in part.data:
            extra = part.data
        elif isinstance(part, ProviderData):
            reasoning.append(part.data)
        elif isinstance(part, GadgetCall):
            id = _id(part.invocation_id, target)
            calls.append({"id": id, "type": "function", "function": wire.openai_function(part), **extra})
            extra = {}
    text = "".join(part.text for part in parts if isinstance(part, Text))
    if not calls and not text.strip():
        return []
    turn: Json = {"role": "assistant", "content": text, **(_joined_reasoning(reasoning) if reasoning else {})}
    if thought := turn.pop("thinking", None):  # Mistral has it inside the content.
        thinking = {"type": "thinking", "thinking": [{"type": "text", "text": thought}]}
        turn["content"] = [thinking, {"type": "text", "text": text}] if text else [thinking]
    if calls:
        turn["tool_calls"] = calls
        if target.host.reasoning_with_calls:
            turn.setdefault("reasoning_content", "")
    return [turn]


def _id(invocation_id: str, target: Target) -> str:
    if target.host.strict_turns:
        return wire.call_id(invocation_id, _STRICT_ID)
    return wire.call_id(invocation_id)


def _joined_reasoning(pieces: list[Json]) -> Json:
    """Pieces of reasoning made whole, in the field that the host sent them in."""
    groups: dict[object, list[Json]] = {}
    for piece in pieces:
        for detail in piece.get("reasoning_details") or ():
            whole = detail.get("data")
            groups.setdefault((detail.get("type"), detail.get("index"), whole), []).append(detail)
    if groups:
        return {"reasoning_details": [_joined_detail(group) for group in groups.values()]}
    for name in ("reasoning_content", "reasoning", "thinking"):
        if text := "".join(piece.get(name) or "" for piece in pieces):
            return {name: text}
    return {}


def _joined_detail(fragments: list[Json]) -> Json:
    detail = {name: value for fragment in fragments for name, value in fragment.items() if value is not None}
    for name in detail.keys() & {"text", "summary", "signature"}:
        detail[name] = "".join(fragment.get(name) or "" for fragment in fragments)
    return detail


def _arguments(fragment: Json) -> str:
    given = (fragment.get("function") or {}).get("arguments")
    return given if isinstance(given, str) else "" if given is None else to_json(given).decode()


class Decoder(decoding.OpenAIDecoder):
    """Fragments of calls go on as they came: the call protocol tells which call each belongs to."""

    def __init__(self, request: Request, target: Target, mark: ProviderData | None) -> None:
        super().__init__(request, target, mark)
        self._indexes: dict[object, int] = {}
        self._latest = 0
        self._named: set[int] = set()
        self._openings: dict[tuple[int, str], None] = {}
        self._ids: set[str] = set()
        self._nameless: dict[int, list[CallDelta]] = {}
        self._reasoning: list[Json] = []
        self._refused = False
        self._usage: Json | None = None

    def feed(self, events: Iterable[Json], out: list[Delta]) -> None:
        for event in events:
            if counts := event.get("usage") or ("x_groq" in event and (event["x_groq"] or {}).get("usage")):
                self._usage, self._tier = counts, event.get("service_tier") or self._tier
            if event.get("error"):
                raise reported(event)
            if choices := event.get("choices"):
                choice = choices[0]
                if choice.get("index"):
                    continue
                if choice.get("finish_reason") or (choice.get("error")):
                    self._tier = event.get("service_tier") or self._tier
                    self._finish(choice, out)
                elif delta := choice.get("delta"):
                    text = delta.get("content")
                    if len(delta) == 1 and type(text) is str and text and not self._reasoning:
                        out.append(text)
                    elif len(delta) == 1 and not self._reasoning and "tool_calls" in delta:
                        for fragment in delta["tool_calls"] or ():
                            self._fragment(fragment, out)
                    else:
                        self._delta(delta, out)
            elif event is decoding.DONE:
                if self.stop is None:
                    self._finish({"finish_reason": ""}, out)
                self.over = True
                return
            elif event.get("object") == "error":
                raise reported(event)

    def remainder(self) -> list[Delta]:
        out: list[Delta] = []
        self._keep_reasoning(out)
        if self._usage:
            self._charge(self._usage, "prompt", "completion", out)
        return out

    def _delta(self, delta: Json, out: list[Delta]) -> None:
        name = "reasoning_content" if delta.get("reasoning_content") else "reasoning"
        if thought := delta.get(name):
            out.append(ThinkingDelta(thought))
            self._reasoning.append({name: thought})
        if details := delta.get("reasoning_details"):
            self._hold(len(to_json(details)))
            self._reasoning.append({"reasoning_details": details})
        if isinstance(content := delta.get("content"), list):
            for part in content:
                self._content_part(part, out)
        elif content:
            self._keep_reasoning(out)
            out.append(str(content))
        for annotation in delta.get("annotations") or ():
            if source := annotation.get("url_citation"):
                self._cite(source, source.get("content"), out)
        if refusal := delta.get("refusal"):
            self._refused = True
            out.append(refusal)
        if fragments := delta.get("tool_calls"):
            self._keep_reasoning(out)
            for fragment in fragments:
                self._fragment(fragment, out)

    def _content_part(self, part: Json, out: list[Delta]) -> None:
        if part.get("type") == "text" and part.get("text"):
            self._keep_reasoning(out)
            out.append(part["text"])
        elif part.get("type") == "thinking" and (thought := part.get("thinking")):
            if not isinstance(thought, str):
                thought = "".join(piece.get("text") or "" for piece in thought)
            out += [ThinkingDelta(thought)] if thought else []
            self._reasoning.append({"thinking": thought})

    def _keep_reasoning(self, out: list[Delta]) -> None:
        if self._reasoning:
            self._keep(_joined_reasoning(self._reasoning), out)
            self._reasoning = []

    def _fragment(self, fragment: Json, out: list[Delta]) -> None:
        name, id = (fragment.get("function") or {}).get("name") or "", str(fragment.get("id") or "")
        if (slot := fragment.get("index")) is not None:
            self._latest = self._indexes.setdefault(slot, len(self._indexes))
        index = self._latest
        if extra := fragment.get("extra_content"):
            self._keep({"extra_content": extra}, out)
        pieces = [CallDelta(index, _arguments(fragment), name, id)]
        if not name and index in self._named and not self._nameless:
            out += pieces
            return
        if not (name or index in self._named or id in self._ids):
            self._hold(len(to_json(fragment)))
            self._nameless.setdefault(index, []).extend(pieces)
            return
        if early := self._nameless.pop(index, None):
            id = early[0].id or id
            pieces = [CallDelta(index, "".join(piece.arguments for piece in early + pieces), name, id)]
        if name:
            self._openings[index, id] = None
            self._ids |= {id} - {""}
        self._named.add(index)
        out += pieces

    def _close_calls(self, closing: list[Json], out: list[Delta]) -> None:
        """Give the arguments that came under an index of their own, or in the whole message at the end."""
        for index, pieces in self._nameless.items():
            before = max((other for other in self._named if other < index), default=None)
            if before is None or any(piece.id for piece in pieces):
                raise no_answer("a call that has no name")
            out += (CallDelta(before, piece.arguments) for piece in pieces)
        self._nameless.clear()
        streamed = list(self._openings)
        for (index, id), call in zip(streamed, closing, strict=False):
            out.append(CallDelta(index, _arguments(call), id=id))
        for call in closing[len(streamed) :]:
            if call.get("id") or not streamed:  # With no id, it may be one that shared another's index.
                self._fragment(call | {"index": object()}, out)

    def _finish(self, choice: Json, out: list[Delta]) -> None:
        """The ending is read before the delta that comes with it, whose calls must not run if it is bad."""
        reason, delta = str(choice.get("finish_reason")), choice.get("delta") or {}
        reasons = {reason.lower(), str(choice.get("native_finish_reason")).lower()}
        if choice.get("error"):
            raise reported(choice)
        if reasons & _FAILED:
            raise no_answer(f"the finish reason {reason!r}")
        if reasons & _LENGTH or reasons & _REFUSAL or self._refused or delta.get("refusal"):
            self.stop = Stop("length" if reasons & _LENGTH else "refusal", reason)
            text = None if self._text_may_call(self.stop) else delta.get("content")
            self._delta(delta | {"tool_calls": None, "content": text}, out)
            return
        self._delta(delta, out)
        self._close_calls((choice.get("message") or {}).get("tool_calls") or [], out)
        self.stop = self.stop or Stop("done", reason)


WIRE = wire.Wire(
    "chat", lambda base, target: f"{base}/chat/completions", "authorization", encode, Decoder, _FORM
)
