"""Anthropic's Messages wire."""

from collections.abc import Iterable
from urllib.parse import quote

from pydantic_core import from_json, to_json

from midstream._core.media import Document, Image, split_data_url
from midstream._core.messages import GadgetCall, GadgetResult, Part, ProviderData, Role, Text
from midstream._core.model import CallDelta, Delta, GadgetSpec, HostedCall, Request, Stop, ThinkingDelta
from midstream._core.usage import Bill, Usage
from midstream._models import decoding, wire
from midstream._models.failures import no_answer, reported
from midstream._models.hosts import Target
from midstream._models.schemas import Json, anthropic_output

# The one version of the search that every cloud has, and that runs no code.
_SEARCH = b'{"type":"web_search_20250305","name":"web_search"}'
_TOOL_CHANGES = "mid-conversation-tool-changes-2026-07-01"
_SMALLEST_BUDGET = 1_024
_CACHE = {"type": "ephemeral"}
_THINKING = ("thinking", "redacted_thinking")
_STOPS = {word: Stop("length", word) for word in ("max_tokens", "model_context_window_exceeded")}
_STOPS |= {"refusal": Stop("refusal", "refusal"), "pause_turn": Stop("continue", "pause_turn")}


def encode(request: Request, target: Target) -> wire.Encoded:
    family, options, vertex = target.family, request.provider_options, target.host.vertex
    schema = wire.enforceable_schema(request, target)
    schema = schema and anthropic_output(schema)
    effort = wire.nearest_effort(request, family.efforts)
    thinking = _thinking(request, target, effort) or {}
    output = {
        "effort": {"minimal": "low"}.get(effort or "", effort) if "display" in thinking else None,
        "format": {"type": "json_schema", "schema": schema} if schema else None,
    }
    # The first mark lets runs share the tools and the system prompt; the second follows the history.
    system = [{"type": "text", "text": request.system, "cache_control": _CACHE}]
    eager = b'{"eager_input_streaming":true,' if family.eager else b"{"
    joiners = wire.joiners(request, target)
    gadgets = [gadget for gadget in wire.native_gadgets(request) if gadget not in joiners]
    tools = [eager + wire.declaration(gadget, "input_schema")[1:] for gadget in gadgets]
    tools += [_SEARCH] if request.web_search else []
    history = wire.history(request, target, _FORM)
    _drop_loose_ends(history, target)
    start = [to_json([request.system, options.get("system"), options.get("tools")]), *tools]
    if joiners:  # A deferred tool is no part of the prefix.
        tools += [
            eager + b'"defer_loading":true,' + wire.declaration(one, "input_schema")[1:] for one in joiners
        ]
        history = wire.with_joiners(history, joiners, _additions)
    mark = wire.bound(history, start, target, _FORM)
    settings = {
        **({"anthropic_version": "vertex-2023-10-16"} if vertex else {"model": target.model}),
        "stream": True,
        "max_tokens": request.max_tokens or max(family.max_tokens, thinking.get("budget_tokens", 0) + 4_096),
        "system": system if request.system.strip() else None,
        "cache_control": _CACHE,
        "temperature": wire.temperature(request, target, effort if thinking else None),
        "thinking": thinking or None,
        "output_config": wire.present(output) or None,
        "tool_choice": {"type": "none"} if wire.calls_are_off(request) else None,
        "container": _container(request, target),
    }
    messages = wire.alternating(history, b"assistant", b"content")
    body = wire.body(settings, options, tools=tools, messages=messages)
    return wire.Encoded(body, mark, _TOOL_CHANGES if joiners else "")


def _additions(gadgets: list[GadgetSpec]) -> bytes:
    references = ({"type": "tool_reference", "name": gadget.name} for gadget in gadgets)
    return to_json([{"type": "tool_addition", "tool": reference} for reference in references])[1:-1]


def _thinking(request: Request, target: Target, effort: str | None) -> Json | None:
    adaptive = {"type": "adaptive", "display": "summarized"}
    if effort is None:
        return adaptive if target.family.notes and "thinking" not in request.provider_options else None
    if effort == "none":
        return {"type": target.family.off}
    if (tokens := wire.budget(request, target, effort)) is None:
        return adaptive
    if (most := request.max_tokens) and (tokens >= most or isinstance(request.reasoning, str)):
        if most <= _SMALLEST_BUDGET:
            wire.log.info("max_tokens leaves %s no room to think, so it is not asked to.", target.model)
            return None
        tokens = min(tokens, most // 2)
    return {"type": "enabled", "budget_tokens": max(tokens, _SMALLEST_BUDGET)}


def _container(request: Request, target: Target) -> str | None:
    """The id of the latest container for code execution, which is refused without that tool."""
    if not (target.family.replays and "code_execution" in str(request.provider_options.get("tools"))):
        return None
    found = (wire.aside(message.parts, target, "container") for message in reversed(request.messages))
    return next((container.get("id") for container in found if container), None)


def _drop_loose_ends(history: list[wire.Turn], target: Target) -> None:
    """Claude refuses a server's call, result or citation whose counterpart is gone, as after compaction."""
    blocks = [part.data for turn in history for part in turn.kept if part.data.get("type") not in _THINKING]
    if not blocks:
        return
    calls = {block.get("id") for block in blocks if block.get("type", "").endswith("tool_use")}
    results = {block["tool_use_id"]: block for block in blocks if block.get("tool_use_id", "") in calls}
    hits = (hit for result in results.values() for hit in result.get("content") or ())
    sources = {hit.get("url") for hit in hits if isinstance(hit, dict)}
    # A call may still wait for its result while nothing but our own results follows it.
    latest = max(place for place, turn in enumerate(history) if turn.role != "gadget")

    def is_loose(block: Json, place: int) -> bool:
        if block.get("type") == "server_tool_use":
            return block.get("id") not in results and place < latest
        if "tool_use_id" in block:
            return block["tool_use_id"] not in calls
        return any(citation.get("url") not in sources for citation in block.get("citations", ()))

    for place, (role, parts, _, kept, _) in enumerate(history):
        if loose := [part for part in kept if is_loose(part.data, place)]:
            rest = [part for part in wire.unthinking(parts) if part not in loose]
            history[place] = _FORM.turn(role, rest, target)


def _blocks(role: Role, parts: list[Part], target: Target) -> list[Json]:
    blocks: list[Json] = []
    for block in filter(None, map(_block, parts)):
        if block.get("type") != "text" or "citations" not in block:
            blocks.append(block)
        elif blocks and (said := blocks[-1].get("text", "")).endswith(block["text"]):
            # A cited block takes the place of its words at the end of the text before it.
            before = _block(Text(said.removesuffix(block["text"])))
            blocks[-1:] = [before, block] if before else [block | {"text": said}]
    while blocks and blocks[-1].get("type") in _THINKING:
        blocks.pop()
    return blocks


def _block(part: Part) -> Json | None:
    match part:
        case Text(text):
            return {"type": "text", "text": text} if text.strip() else None
        case Image(url) | Document(url):
            source = {"type": "url", "url": url}
            if url.startswith("data:"):
                media_type, data = split_data_url(url)
                source = {"type": "base64", "media_type": media_type, "data": data}
            named = isinstance(part, Document) and part.name != "document.pdf" and {"title": part.name}
            return {"type": part.type, "source": source, **(named or {})}
        case GadgetCall(name, input, id):
            return {"type": "tool_use", "id": wire.call_id(id), "name": wire.call_name(name), "input": input}
        case GadgetResult(invocation_id=id, status=status):
            content: object = part.text or (None if status == "ok" else status)
            if part.attachments:
                content = [*filter(None, map(_block, (Text(part.text), *part.attachments)))]
            result = {"tool_use_id": wire.call_id(id), "content": content, "is_error": status != "ok"}
            return {"type": "tool_result", **wire.present(result)}
        case ProviderData(data=block):
            return block
    return None


_FORM = wire.Form(_blocks, lambda media, target: target.host.fetches or media.url.startswith("data:"))


class Decoder(decoding.Decoder):
    """Blocks come one after another. Those that are neither text nor our calls are kept, to be sent back."""

    def __init__(self, request: Request, target: Target, mark: ProviderData | None) -> None:
        super().__init__(request, target, mark)
        self._calls: dict[int, int] = {}
        self._without_arguments: set[int] = set()
        self._kept: dict[int, tuple[Json, dict[str, list[str]]]] = {}
        self._empty_call: int | None = None
        self._citations: list[Json] = []  # They come ahead of the text that they are for.
        self._cited: list[str] = []
        self._usage: Json = {}
        self._reason = ""

    def feed(self, events: Iterable[Json], out: list[Delta]) -> None:
        for event in events:
            kind = event.get("type")
            if kind == "content_block_delta":
                delta = event["delta"]
                if delta.get("type") != "text_delta":
                    self._delta(event["index"], delta, out)
                elif text := delta["text"]:
                    out.append(text)
                    if self._citations:
                        self._cited.append(text)
            elif kind == "content_block_start":
                self._begin(event["index"], event["content_block"], out)
            elif kind == "content_block_stop":
                self._end(event["index"], out)
            elif kind == "message_start":
                self._count_tokens(event["message"], out)
                if self._mark and self._mark.data["restart"]:  # It matters even if this reply does not think.
                    self._give_mark(out)
            elif kind == "message_delta":
                self._count_tokens(event, out)
                self._reason = event["delta"].get("stop_reason") or self._reason
                if container := event["delta"].get("container"):
                    out.append(ProviderData(f"{self.origin}#container", {"id": container["id"]}))
                if self._reason == "schema_enforcement_failed":
                    raise no_answer("output that Anthropic could not hold to its schema")
            elif kind == "message_stop":
                self.stop = _STOPS.get(self._reason) or Stop("done", self._reason)
                self.over = True
                return
            elif kind == "error" or event.get("error"):
                raise reported(event)

    def _begin(self, index: int, block: Json, out: list[Delta]) -> None:
        # A call that ended with no arguments may have met the token limit, until something follows it.
        if self._empty_call is not None:
            out.append(CallDelta(self._empty_call, "{}"))
            self._empty_call = None
        self._calls.pop(index, None)
        if block.get("type") == "text":
            for citation in block.get("citations") or ():
                self._delta(index, {"citation": citation}, out)
            out += [block["text"]] if block.get("text") else []
        elif block.get("type") == "tool_use":
            arguments = to_json(block["input"]).decode() if block.get("input") else ""
            call = self._open_call(block["name"], block.get("id"), arguments, out)
            if not arguments:
                self._calls[index] = call
                self._without_arguments.add(index)
        else:
            self._hold(len(to_json(block)))
            self._kept[index] = block, {}
            out += [ThinkingDelta(block["thinking"])] if block.get("thinking") else []

    def _delta(self, index: int, delta: Json, out: list[Delta]) -> None:
        if index in self._calls:
            if arguments := delta.get("partial_json"):
                self._without_arguments.discard(index)
                self._empty_call = None
                out.append(CallDelta(self._calls[index], arguments))
        elif index in self._kept:
            for name, piece in delta.items():
                if name != "type" and piece and isinstance(piece, str):
                    self._hold(len(piece))
                    self._kept[index][1].setdefault(name, []).append(piece)
            if thought := delta.get("thinking"):
                out.append(ThinkingDelta(thought))
        else:
            self._hold(len(to_json(delta)))
            self._citations += [delta["citation"]] if delta.get("citation") else []

    def _end(self, index: int, out: list[Delta]) -> None:
        for citation in self._citations:
            self._cite(citation, citation.get("cited_text"), out)
        found, text = [one for one in self._citations if one.get("encrypted_index")], "".join(self._cited)
        if found and text.strip():
            self._keep({"type": "text", "text": text, "citations": found}, out)
        self._citations, self._cited = [], []
        if index in self._without_arguments:
            self._without_arguments.remove(index)
            self._empty_call = self._calls[index]
        elif index in self._kept:
            block, pieces = self._kept.pop(index)
            for name, texts in pieces.items():
                block[name] = (block.get(name) or "") + "".join(texts)
            if "partial_json" in block:
                try:
                    block["input"] = from_json(block.pop("partial_json"))
                except ValueError:
                    return  # The token limit cut a server-side call short.
            if block.get("type") != "thinking" or block.get("signature"):
                self._keep(block, out)
            if block.get("type") == "server_tool_use":
                out.append(HostedCall(block["name"], block.get("input") or {}))

    def _count_tokens(self, holder: Json, out: list[Delta]) -> None:
        usage = self._usage = self._usage | wire.present(holder.get("usage") or {})
        read, written = usage.get("cache_read_input_tokens", 0), usage.get("cache_creation_input_tokens", 0)
        thinking = usage.get("output_tokens_details", {}).get("thinking_tokens") or 0
        prompt = self.input_tokens = usage.get("input_tokens", 0) + read + written
        out.append(Usage(prompt, usage.get("output_tokens", 0), read, written, thinking))
        searches = usage.get("server_tool_use", {}).get("web_search_requests") or 0
        long = usage.get("cache_creation", {}).get("ephemeral_1h_input_tokens") or 0
        tier = "fast" if usage.get("speed") == "fast" else None
        out += [Bill(None, searches, long, tier)] if searches or long or tier else []


def _path(base: str, target: Target) -> str:
    if target.host.vertex:
        return f"{base}/models/{quote(target.model, safe='@')}:streamRawPredict"
    return f"{base.removesuffix('/v1')}/v1/messages"


WIRE = wire.Wire("anthropic", _path, "x-api-key", encode, Decoder, _FORM, {"anthropic-version": "2023-06-01"})
