"""OpenAI's Responses wire, used without stored state: each request carries the whole conversation."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from pydantic_core import to_json

from midstream._core.media import Document, Image
from midstream._core.messages import GadgetCall, GadgetResult, Part, ProviderData, Role, Text
from midstream._core.model import CallDelta, Delta, GadgetSpec, HostedCall, Request, Stop, ThinkingDelta
from midstream._models import decoding, wire
from midstream._models.failures import no_answer, reported
from midstream._models.hosts import Target
from midstream._models.schemas import Json

_FEWEST_TOKENS = 16
_UNFINISHED = ("incomplete", "failed")
_HEADED = ("message", "function_call")
_HEADER = ("type", "id", "phase", "namespace", "caller")


def encode(request: Request, target: Target) -> wire.Encoded:
    family = target.family
    schema = wire.openai_format(request, target)
    effort = wire.nearest_effort(request, family.efforts)
    settings: Json = {
        "model": target.model,
        "stream": True,
        "store": False,
        "include": None if family.efforts == () else ["reasoning.encrypted_content"],
        "instructions": (family.instructions and request.system) or None,
        "max_output_tokens": request.max_tokens and max(request.max_tokens, _FEWEST_TOKENS),
        "temperature": wire.temperature(request, target, effort),
        "tool_choice": "none" if wire.calls_are_off(request) else None,
        "text": schema and {"format": {"type": "json_schema", **schema}},
        "reasoning": effort and {"effort": effort} | ({} if effort == "none" else {"summary": "auto"}),
    }
    joiners = wire.joiners(request, target)
    tools = [_tool(gadget) for gadget in wire.native_gadgets(request) if gadget not in joiners]
    tools += [b'{"type":"web_search"}'] if request.web_search else []
    turns = wire.history(request, target, _FORM)
    history = [turn.json for turn in (wire.with_joiners(turns, joiners, _additions) if joiners else turns)]
    if request.system and not family.instructions:
        history.insert(0, to_json({"role": "developer", "content": request.system}))
    return wire.Encoded(wire.body(settings, request.provider_options, tools=tools, input=history))


def _tool(gadget: GadgetSpec) -> bytes:
    return b'{"type":"function","strict":false,%b' % wire.declaration(gadget, "parameters")[1:]


def _additions(gadgets: list[GadgetSpec]) -> bytes:
    return b'{"type":"additional_tools","role":"developer","tools":[%b]}' % b",".join(map(_tool, gadgets))


def _items(role: Role, parts: list[Part], target: Target) -> list[Json]:
    if role == "gadget":
        return [_output(result) for result in parts if isinstance(result, GadgetResult)]
    if role == "assistant":
        return _assistant(parts)
    content = _content(parts)
    return [{"role": "user", "content": content}] if content else []


_FORM = wire.Form(_items)


def _output(result: GadgetResult) -> Json:
    output = _content([Text(result.text), *result.attachments]) if result.attachments else result.text
    return {"type": "function_call_output", "call_id": wire.call_id(result.invocation_id), "output": output}


def _content(parts: list[Part]) -> list[Json]:
    content: list[Json] = []
    for part in parts:
        match part:
            case Text(text) if text:
                content.append({"type": "input_text", "text": text})
            case Image(url):
                content.append({"type": "input_image", "image_url": url, "detail": "auto"})
            case Document(url, name) if url.startswith("data:"):
                content.append({"type": "input_file", "filename": name, "file_data": url})
            case Document(url):
                content.append({"type": "input_file", "file_url": url})
    return content


def _assistant(parts: list[Part]) -> list[Json]:
    """A message or a call takes its item's id and phase from the `header` that was kept just before it."""
    items: list[Json] = []
    header: Json = {}
    for part in parts:
        if isinstance(part, ProviderData) and part.data.get("type") in _HEADED and "role" not in part.data:
            header = part.data
        elif isinstance(part, ProviderData):
            items.append(part.data)
        elif item := _item(part):
            if header.get("type") == item["type"]:
                item = header | item
            elif header:
                _drop_last_reasoning(items)  # It led to a call that has since changed its protocol.
            items.append(_with_content(item))
            header = {}
    _drop_last_reasoning(items)
    return items


def _with_content(item: Json) -> Json:
    """A message that has an id must be in the form in which it came."""
    if item["type"] != "message" or "id" not in item:
        return item
    content = [{"type": "output_text", "text": item["content"], "annotations": []}]
    return item | {"content": content, "status": "completed"}


def _item(part: Part) -> Json | None:
    if isinstance(part, GadgetCall):
        return {
            "type": "function_call",
            "call_id": wire.call_id(part.invocation_id),
            **wire.openai_function(part),
        }
    text = isinstance(part, Text) and part.text
    return {"type": "message", "role": "assistant", "content": text} if text else None


def _drop_last_reasoning(items: list[Json]) -> None:
    """Reasoning without the item that followed it is refused."""
    while items and items[-1].get("type") == "reasoning":
        items.pop()


@dataclass(slots=True)
class _Call:
    index: int
    item: Json
    pieces: list[str] = field(default_factory=list)
    ended: bool = False


class Decoder(decoding.OpenAIDecoder):
    """Commentary waits for what follows it. Before a call it is text; otherwise it is shown as thinking."""

    def __init__(self, request: Request, target: Target, mark: ProviderData | None) -> None:
        super().__init__(request, target, mark)
        self._calls: list[_Call] = []
        self._open: dict[object, _Call] = {}
        self._commentary: list[str] | None = None
        self._header: Json = {}
        self._annotations = self._followed = 0
        self._refused = self._has_unfinished_call = False
        self._without_parameters = {one.name for one in request.gadgets if not one.schema.get("properties")}
        self._block_start = request.markers.start if request.markers else None

    def feed(self, events: Iterable[Json], out: list[Delta]) -> None:
        for event in events:
            kind = event.get("type")
            if kind == "response.output_text.delta":
                if self._commentary is not None:
                    self._hold(len(event["delta"]) + 1)
                    self._commentary.append(event["delta"])
                elif text := event["delta"]:
                    out.append(text)
            elif kind == "response.function_call_arguments.delta":
                if (call := self._open.get(event.get("output_index"))) and event["delta"]:
                    call.pieces.append(event["delta"])
                    out.append(CallDelta(call.index, event["delta"]))
            elif kind == "response.function_call_arguments.done":
                if call := self._open.get(event.get("output_index")):
                    self._settle(call, event.get("arguments"), out)
            elif kind == "response.output_text.annotation.added":
                self._annotations += 1
                self._cite(event["annotation"], None, out)
            elif kind in ("response.reasoning_summary_text.delta", "response.reasoning_text.delta"):
                out.append(ThinkingDelta(event["delta"] or ""))
            elif kind == "response.refusal.delta":
                self._refused = True
                out.append(event["delta"] or "")
            elif kind == "response.output_item.added":
                self._begin(event, out)
            elif kind == "response.output_item.done":
                self._end(event, out)
            elif kind in ("response.completed", "response.incomplete", "response.failed"):
                self._finish(kind, event["response"], out)
                return
            elif kind == "error" or event.get("error"):
                raise reported(event)

    def remainder(self) -> list[Delta]:
        out: list[Delta] = []
        self._release_commentary(out, as_text=False)
        return out

    def _begin(self, event: Json, out: list[Delta]) -> None:
        item = event["item"]
        self._release_commentary(out, as_text=item.get("type") == "function_call")
        # A call with no arguments may have met the token limit, until something follows it. One that
        # could have some waits longer, because they may come only as the response ends.
        if self._calls and (last := self._calls[-1]).ended and last.item["name"] in self._without_parameters:
            self._settle(last, "{}", out)
        self._header = wire.present({name: item.get(name) for name in _HEADER})
        self._annotations, self._followed = 0, self._count
        if item.get("phase") == "commentary":
            self._commentary = []
        elif item.get("type") in _HEADED:
            self._keep(self._header, out)
        if item.get("type") == "function_call":
            self._hold(len(to_json(item)))
            call = _Call(self._open_call(item["name"], item.get("call_id"), "", out), item)
            self._calls.append(call)
            self._open[event.get("output_index")] = call

    def _release_commentary(self, out: list[Delta], *, as_text: bool) -> None:
        text, self._commentary = "".join(self._commentary or ()), None
        if text and as_text:
            self._keep(self._header, out)
            out.append(text)
        elif text:
            out.append(ThinkingDelta(text))
            self._keep(_with_content(self._header | {"role": "assistant", "content": text}), out)

    def _settle(self, call: _Call, whole: object, out: list[Delta]) -> None:
        """Give what a closing event adds to the arguments that came before it."""
        if whole in (None, "", "null") or (whole == "{}" and call.pieces):
            return
        text, sent = whole if isinstance(whole, str) else to_json(whole).decode(), "".join(call.pieces)
        rest = text[len(sent) :] if text.startswith(sent) else text if sent.strip() == "{}" else ""
        if rest:
            call.pieces.append(rest)
            out.append(CallDelta(call.index, rest))

    def _end(self, event: Json, out: list[Delta]) -> None:
        item = event["item"]
        if item.get("type") == "function_call":
            call = self._open.get(event.get("output_index"))
            if call is None or (call.ended and call.item.get("call_id") != item.get("call_id")):
                self._begin(event, out)
                call = self._calls[-1]
            call.ended = item.get("status") not in _UNFINISHED
            if call.ended:
                self._settle(call, item.get("arguments") or call.item.get("arguments"), out)
            self._has_unfinished_call |= not call.ended
        elif item.get("type") == "message":
            if self._block_start and self._block_start in "".join(self._commentary or ()):
                self._release_commentary(out, as_text=True)
            annotations = [one for part in item.get("content") or () for one in part.get("annotations") or ()]
            for annotation in annotations[self._annotations :]:
                self._cite(annotation, None, out)
        elif item.get("type") == "reasoning":
            # With neither, the item is a mere reference to something that was not stored.
            if item.get("encrypted_content") or item.get("content"):
                kept = {name: item[name] for name in ("id", "content", "encrypted_content") if item.get(name)}
                self._keep({"type": "reasoning", "summary": item.get("summary") or [], **kept}, out)
        else:
            self._keep(item, out)
            if item.get("type") == "web_search_call":
                action = item.get("action") or {}
                self._searches += action.get("type", "search") == "search"  # Opening a page is free.
                out.append(HostedCall("web_search", action))

    def _settle_all(self, items: list[Json], out: list[Delta]) -> None:
        """The response's own list of items may hold arguments, or whole calls, that no event gave."""
        by_id = {call.item.get("call_id"): call for call in self._calls}
        unique = len(by_id) == len(self._calls)
        for place, item in enumerate(items):
            call = by_id.get(item.get("call_id")) if unique else None
            if call is None and place >= len(self._calls):
                self._begin({"item": item}, out)
            self._settle(call or self._calls[place], item.get("arguments"), out)

    def _finish(self, kind: str, response: Json, out: list[Delta]) -> None:
        if counts := response.get("usage"):
            self._tier = response.get("service_tier")
            self._charge(counts, "input", "output", out)
        status = response.get("status") or kind.removeprefix("response.")
        ending = (response.get("incomplete_details") or {}).get("reason") or status
        if response.get("error"):
            raise reported(response)
        if kind == "response.failed" or status in ("failed", "cancelled"):
            raise no_answer(f"the status {status!r}")
        if status == "completed" and not self._refused:
            calls = [item for item in response.get("output") or () if item.get("type") == "function_call"]
            if self._has_unfinished_call or any(item.get("status") in _UNFINISHED for item in calls):
                raise no_answer("a call that is marked as incomplete")
            self._settle_all(calls, out)
        for call in self._calls[: self._followed]:
            self._settle(call, "{}" if call.ended else None, out)
        if self._refused or ending == "content_filter":
            self.stop = Stop("refusal", ending)
        else:
            self.stop = Stop("length" if status == "incomplete" else "done", ending)
        self.over = True


WIRE = wire.Wire(
    "responses", lambda base, target: f"{base}/responses", "authorization", encode, Decoder, _FORM
)
