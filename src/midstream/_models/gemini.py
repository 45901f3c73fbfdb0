"""Gemini's `streamGenerateContent` wire."""

import re
from collections.abc import Iterable
from urllib.parse import quote

from pydantic_core import to_json

from midstream._core.errors import BadRequestError, UsageError
from midstream._core.media import Document, Image, Media, split_data_url
from midstream._core.messages import GadgetCall, GadgetResult, Part, ProviderData, Role, Text
from midstream._core.model import Delta, HostedCall, Request, Stop, ThinkingDelta
from midstream._core.usage import Bill, Usage
from midstream._models import decoding, wire
from midstream._models.failures import no_answer, reported
from midstream._models.hosts import Target
from midstream._models.schemas import Json, gemini_output, gemini_tool_schema

_SIGNATURE = "thoughtSignature"
# Gemini 3 refuses a call that it did not sign, unless this stands in for the signature.
_FOREIGN_CALL = "skip_thought_signature_validator"
_LARGEST_BUDGET = 32_768
_HOSTED = {"executableCode", "codeExecutionResult", "toolCall", "toolResponse"}
_LEVELS = {"none": "MINIMAL", "max": "XHIGH"}
_REFUSAL = re.compile(r"SAFETY|RECITATION|BLOCKLIST|PROHIBITED|SPII|LANGUAGE|ESCALATION|PUP_|MODEL_ARMOR")


def encode(request: Request, target: Target) -> wire.Encoded:
    gadgets = wire.native_gadgets(request)
    both = request.web_search and bool(gadgets)
    if both and target.family.early:
        raise UsageError(f"{target.model} cannot use WebSearch beside gadgets. Use Gemini 3 or later.")
    schema = wire.enforceable_schema(request, target)
    schema = schema and gemini_output(schema)
    config = {
        "temperature": wire.temperature(request, target, None),
        "maxOutputTokens": request.max_tokens,
        "thinkingConfig": _thinking(request, target),
        "responseMimeType": "application/json" if schema else None,
        "responseJsonSchema": schema or None,
    }
    tool_config = {
        "functionCallingConfig": {"mode": "NONE"} if wire.calls_are_off(request) else None,
        "includeServerSideToolInvocations": (both and not target.host.vertex) or None,
    }
    settings = {
        "systemInstruction": {"parts": [{"text": request.system}]} if request.system else None,
        "generationConfig": wire.present(config) or None,
        "toolConfig": wire.present(tool_config) or None,
    }
    functions = [wire.declaration(gadget, "parametersJsonSchema", gemini_tool_schema) for gadget in gadgets]
    tools = [b'{"functionDeclarations":[%b]}' % b",".join(functions)] if functions else []
    tools += [b'{"googleSearch":{}}'] if request.web_search else []
    history = wire.alternating(wire.history(request, target, _FORM), b"model", b"parts", results_apart=True)
    return wire.Encoded(wire.body(settings, request.provider_options, tools=tools, contents=history))


def _thinking(request: Request, target: Target) -> Json | None:
    if (effort := wire.nearest_effort(request, target.family.efforts)) is None:
        return None
    config: Json = {} if effort == "none" else {"includeThoughts": True}
    if (tokens := wire.budget(request, target, effort)) is not None:
        return config | {"thinkingBudget": min(tokens, _LARGEST_BUDGET)}
    return config | {"thinkingLevel": _LEVELS.get(effort, effort.upper())}


def _parts(role: Role, given: list[Part], target: Target) -> list[Json]:
    """A signature is kept just before the text or call that it came on, which `signs` names."""
    parts: list[Json] = []
    waiting: Json = {}
    sign = not target.family.early
    for part in given:
        if isinstance(part, ProviderData) and "signs" in part.data:
            waiting = part.data
        elif item := _part(part):
            if waiting.get("signs") in item:
                item, waiting = {**item, _SIGNATURE: waiting.get(_SIGNATURE)}, {}
            if sign and "functionCall" in item:
                item.setdefault(_SIGNATURE, _FOREIGN_CALL)
                sign = False
            parts.append(item)
    return parts if any(item.get("text") != "" for item in parts) else []


def _part(part: Part) -> Json | None:
    match part:
        case Text(text):
            return {"text": text} if text else None
        case Image(url) | Document(url) if url.startswith("data:"):
            media_type, data = split_data_url(url)
            return {"inlineData": {"mimeType": media_type, "data": data}}
        case Image(url):
            suffix = re.search(r"\.(png|gif|webp)(\?|#|$)", url.lower())
            return {"fileData": {"mimeType": f"image/{suffix[1] if suffix else 'jpeg'}", "fileUri": url}}
        case Document(url):
            return {"fileData": {"mimeType": "application/pdf", "fileUri": url}}
        case GadgetCall(name, args, id):
            return {"functionCall": {"id": wire.call_id(id), "name": wire.call_name(name), "args": args}}
        case GadgetResult(name, _, id, status):
            call = {"id": wire.call_id(id), "name": wire.call_name(name)}
            response = {"output" if status == "ok" else "error": part.text}
            media = {"parts": [*map(_part, part.attachments)]} if part.attachments else {}
            return {"functionResponse": {**call, "response": response, **media}}
        case ProviderData(data=item):
            return item
    return None


def _fits_result(media: Media, target: Target) -> bool:
    return not target.family.early and re.match(r"data:(?!image/gif)", media.url) is not None


_FORM = wire.Form(_parts, in_result=_fits_result)


class Decoder(decoding.Decoder):
    """There is no last event, and more can follow a `STOP`: only the end of the body settles it."""

    stop_is_final = False

    def __init__(self, request: Request, target: Target, mark: ProviderData | None) -> None:
        super().__init__(request, target, mark)
        self._usage: Json | None = None
        self._queries: set[str] = set()
        self._sources: list[Json] = []
        self._billed_once = target.family.early

    def feed(self, events: Iterable[Json], out: list[Delta]) -> None:
        for event in events:
            if (usage := event.get("usageMetadata")) and "promptTokenCount" in usage:
                self._usage = usage
            if event.get("error"):
                raise reported(event)
            if candidates := event.get("candidates"):
                candidate = candidates[0]
                if candidate.get("index"):
                    continue
                parts = (content := candidate.get("content")) and content.get("parts")
                # An ending is read first, since the calls that come with a bad one must not run.
                if stop := (reason := candidate.get("finishReason")) and _stop(reason, candidate):
                    parts = parts if stop.reason == "done" else self._without_calls(parts or (), stop)
                for part in parts or ():
                    if len(part) == 1 and (text := part.get("text")):
                        out.append(text)
                        self.stop = None
                    else:
                        self._part(part, out)
                if "groundingMetadata" in candidate:
                    self._grounding(candidate["groundingMetadata"] or {}, out)
                # Code that the server is about to run is never the end.
                if stop and not (parts and "executableCode" in parts[-1]):
                    self.stop = stop
            elif reason := (event.get("promptFeedback") or {}).get("blockReason"):
                self.stop = Stop("refusal", reason)

    def remainder(self) -> list[Delta]:
        if self._usage is None:
            return []
        usage = wire.present(self._usage)
        thoughts = usage.get("thoughtsTokenCount", 0)
        read = usage.get("promptTokenCount", 0) + usage.get("toolUsePromptTokenCount", 0)
        written = usage.get("candidatesTokenCount", 0) + thoughts
        tokens = Usage(read, written, usage.get("cachedContentTokenCount", 0), reasoning_tokens=thoughts)
        self.input_tokens = read
        searches = min(1, len(self._sources)) if self._billed_once else len(self._queries)
        served = str(usage.get("serviceTier") or usage.get("trafficType", ""))  # Vertex has the second.
        tier = decoding.special_tier(served.removeprefix("ON_DEMAND").lstrip("_"))
        return [tokens, Bill(searches=searches, tier=tier)] if searches or tier else [tokens]

    def _grounding(self, grounding: Json, out: list[Delta]) -> None:
        """A support's indexes count through the sources of the whole reply."""
        self._searched(grounding.get("webSearchQueries"), out)
        sources = [chunk.get("web") or {} for chunk in grounding.get("groundingChunks") or ()]
        self._hold(len(to_json(sources)))
        self._sources += sources
        for support in grounding.get("groundingSupports") or ():
            for index in support.get("groundingChunkIndices") or ():
                for source in self._sources[index : index + 1]:
                    self._cite(source, (support.get("segment") or {}).get("text"), out)

    def _searched(self, queries: list[str] | None, out: list[Delta]) -> None:
        if new := [query for query in queries or () if query.strip() and query not in self._queries]:
            self._queries.update(new)
            out.append(HostedCall("google_search", {"queries": new}))

    def _part(self, part: Json, out: list[Delta]) -> None:
        text, call, signature = part.get("text"), part.get("functionCall"), part.get(_SIGNATURE)
        if text or call:
            self.stop = None
        if call or (text and not part.get("thought")):
            if signature:
                self._keep({"signs": "functionCall" if call else "text", _SIGNATURE: signature}, out)
            if call and (call.get("willContinue") or "partialArgs" in call):
                raise UsageError(
                    "A call came in pieces. Leave streamFunctionCallArguments out of the options."
                )
            if call:
                self._open_call(call["name"], call.get("id"), to_json(call.get("args") or {}).decode(), out)
            elif text:
                out.append(text)
            return
        if text:
            out.append(ThinkingDelta(text))
        if signature or part.keys() & _HOSTED:
            self._keep(part, out)
        if (hosted := part.get("toolCall")) and hosted.get("toolType") == "GOOGLE_SEARCH_WEB":
            self._searched((hosted.get("args") or {}).get("queries"), out)

    def _without_calls(self, parts: Iterable[Json], stop: Stop) -> list[Json]:
        kinds = {"functionCall", "text"} if self._text_may_call(stop) else {"functionCall"}
        return [part for part in parts if not kinds & part.keys()]


def _stop(reason: str, candidate: Json) -> Stop | None:
    if reason == "STOP":
        return Stop("done", reason)
    if reason in ("MAX_TOKENS", "CONTINUATION"):
        return Stop("length", reason)
    if _REFUSAL.search(reason):
        return Stop("refusal", reason)
    if reason == "MISSING_THOUGHT_SIGNATURE":
        raise BadRequestError("A call in the history lacks its thought signature.")
    if reason == "FINISH_REASON_UNSPECIFIED":
        return None
    explanation = candidate.get("finishMessage")
    raise no_answer(f"{reason} ({explanation})" if explanation else reason)


def _path(base: str, target: Target) -> str:
    model = target.model
    version = "" if re.search(r"/v\d\w*(/|$)", base) else "/v1beta"
    name = model if model.startswith(("models/", "tunedModels/")) else f"models/{model}"
    collection, _, name = name.partition("/")
    return f"{base}{version}/{collection}/{quote(name, safe='')}:streamGenerateContent?alt=sse"


WIRE = wire.Wire("gemini", _path, "x-goog-api-key", encode, Decoder, _FORM)
