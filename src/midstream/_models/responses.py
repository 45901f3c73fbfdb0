"""OpenAI's Responses wire, used without stored state: each request carries the whole conversation."""

from __future__ import annotations

from functools import lru_cache

from pydantic_core import to_json

from midstream._core.messages import GadgetCall, Image, Message, ProviderData, Text
from midstream._core.model import CallDelta, Delta, GadgetSpec, Request, Stop, ThinkingDelta
from midstream._core.usage import Usage
from midstream._models import wire
from midstream._models.failures import no_answer, reported
from midstream._models.openai_models import accepted_temperature, generation, output_format
from midstream._models.schemas import tool_schema
from midstream._models.wire import Json, Target


def encode(request: Request, target: Target) -> bytes:
    gadgets = wire.native_gadgets(request)
    schema = output_format(request, target)
    reasons = (generation(target) or 5) >= 5
    settings: Json = {
        "model": target.model,
        "stream": True,
        "store": False,
        "include": ["reasoning.encrypted_content"] if reasons else None,
        "instructions": request.system or None,
        "max_output_tokens": request.max_tokens,
        "temperature": accepted_temperature(request, target),
        "tool_choice": "none" if gadgets and not request.allow_calls else None,
        "text": schema and {"format": {"type": "json_schema", **schema}},
    }
    if request.reasoning is not None and reasons:
        effort = wire.effort(request.reasoning)
        settings["reasoning"] = {"effort": effort} | ({} if effort == "none" else {"summary": "auto"})

    def items(message: Message) -> list[Json]:
        return _items(message, target.origin)

    return wire.body(
        settings,
        request.provider_options,
        tools=[_tool(gadget) for gadget in gadgets],
        input=[wire.encoded(message, target.origin, items) for message in request.messages],
    )


@lru_cache(maxsize=1024)
def _tool(gadget: GadgetSpec) -> bytes:
    function = {
        "name": gadget.name,
        "description": gadget.description,
        "parameters": tool_schema(gadget.schema),
    }
    return to_json({"type": "function", **function, "strict": False})


def _items(message: Message, origin: str) -> list[Json]:
    if message.role == "gadget":
        return [
            {
                "type": "function_call_output",
                "call_id": wire.call_id(result.invocation_id),
                "output": result.text,
            }
            for result in message.results
        ]
    if message.role == "assistant":
        return _assistant(message, origin)
    content = [
        {"type": "input_text", "text": part.text}
        if isinstance(part, Text)
        else {"type": "input_image", "image_url": part.url, "detail": "auto"}
        for part in message.parts
        if isinstance(part, Text | Image)
    ]
    return [{"role": "user", "content": content}] if content else []


def _assistant(message: Message, origin: str) -> list[Json]:
    """A message or a call takes its item's id and phase from the `header` that was kept just before it."""
    items: list[Json] = []
    header: Json = {}
    for part in wire.own_parts(message, origin):
        if isinstance(part, ProviderData) and part.data.get("type") in ("message", "function_call"):
            header = part.data
        elif isinstance(part, ProviderData):
            items.append(part.data)
        elif isinstance(part, GadgetCall):
            call = {
                "type": "function_call",
                "call_id": wire.call_id(part.invocation_id),
                "name": wire.call_name(part.gadget_name),
                "arguments": to_json(part.parameters).decode(),
            }
            items.append(header | call if header.get("type") == "function_call" else call)
            header = {}
        elif isinstance(part, Text) and part.text:
            prose: Json = {"role": "assistant", "content": part.text}
            if header.get("type") == "message":
                prose = header | prose
                if "id" in header:
                    content = [{"type": "output_text", "text": part.text, "annotations": []}]
                    prose |= {"content": content, "status": "completed"}
                header = {}
            items.append(prose)
    # Reasoning without the item that followed it is refused.
    while items and items[-1].get("type") == "reasoning":
        items.pop()
    return items


class Decoder(wire.Decoder):
    def __init__(self, origin: str) -> None:
        super().__init__(origin)
        self._indexes: dict[object, int] = {}
        self._count = 0
        self._with_arguments: set[int] = set()
        self._empty_call: int | None = None
        self._refused = False

    def feed(self, events: list[Json], out: list[Delta]) -> None:
        for event in events:
            kind = event.get("type")
            if kind == "response.output_text.delta":
                if text := event["delta"]:
                    out.append(text)
            elif kind == "response.function_call_arguments.delta":
                self._arguments(event, event["delta"], out)
            elif kind in ("response.reasoning_summary_text.delta", "response.reasoning_text.delta"):
                out.append(ThinkingDelta(event["delta"]))
            elif kind == "response.refusal.delta":
                self._refused = True
                out.append(event["delta"])
            elif kind == "response.output_item.added":
                self._begin(event, out)
            elif kind == "response.output_item.done":
                self._end(event, out)
            elif kind in ("response.completed", "response.incomplete", "response.failed"):
                self._finish(kind, event["response"], out)
                return
            elif kind == "error" or event.get("error"):
                raise reported(event)

    def _begin(self, event: Json, out: list[Delta]) -> None:
        if self._empty_call is not None:
            out.append(CallDelta(self._empty_call, "{}"))
            self._empty_call = None
        item = event["item"]
        if item.get("type") in ("message", "function_call"):
            header = wire.present({name: item.get(name) for name in ("type", "id", "phase")})
            out.append(ProviderData(self.origin, header))
        if item.get("type") == "function_call":
            self._indexes[event.get("output_index")] = self._count
            out.append(CallDelta(self._count, "", item["name"], item.get("call_id") or ""))
            self._count += 1

    def _arguments(self, event: Json, arguments: str, out: list[Delta]) -> None:
        index = self._indexes.get(event.get("output_index"))
        if arguments and index is not None:
            self._with_arguments.add(index)
            out.append(CallDelta(index, arguments))

    def _end(self, event: Json, out: list[Delta]) -> None:
        item = event["item"]
        if item.get("type") == "function_call":
            if event.get("output_index") not in self._indexes:
                self._begin(event, out)
            index = self._indexes[event.get("output_index")]
            if index not in self._with_arguments:
                if item.get("arguments") not in (None, "", "null"):
                    self._arguments(event, item["arguments"], out)
                elif item.get("status") != "incomplete":
                    self._empty_call = index
            del self._indexes[event.get("output_index")]
        elif item.get("type") == "reasoning":
            # With neither, the item is a mere reference to something that was not stored.
            if item.get("encrypted_content") or item.get("content"):
                kept = {name: item[name] for name in ("id", "content", "encrypted_content") if item.get(name)}
                out.append(
                    ProviderData(
                        self.origin, {"type": "reasoning", "summary": item.get("summary") or [], **kept}
                    )
                )
        elif item.get("type") != "message":
            out.append(ProviderData(self.origin, item))

    def _finish(self, kind: str, response: Json, out: list[Delta]) -> None:
        if usage := response.get("usage"):
            cache = usage.get("input_tokens_details") or {}
            out.append(
                Usage(
                    usage.get("input_tokens") or 0,
                    usage.get("output_tokens") or 0,
                    cache.get("cached_tokens") or 0,
                    cache.get("cache_write_tokens") or 0,
                    (usage.get("output_tokens_details") or {}).get("reasoning_tokens") or 0,
                )
            )
        status = response.get("status") or kind.removeprefix("response.")
        ending = (response.get("incomplete_details") or {}).get("reason") or status
        if response.get("error"):
            raise reported(response)
        if kind == "response.failed" or status in ("failed", "cancelled"):
            raise no_answer(f"the status {status!r}")
        if self._refused or ending == "content_filter":
            self.stop = Stop("refusal", ending)
        else:
            self.stop = Stop("length" if status == "incomplete" else "done", ending)
        self.over = True


WIRE = wire.Wire(lambda base, model: f"{base}/responses", wire.bearer, encode, Decoder)
