"""The items of a scripted reply, and how each of the four wires writes them. See `support.server`."""

import json
from dataclasses import dataclass

WIRES = ("chat", "responses", "anthropic", "gemini")

# A model name that speaks each wire, given a base URL.
MODELS = {
    "chat": "openai-chat:gpt-4o",
    "responses": "openai-responses:gpt-5.4",
    "anthropic": "anthropic:claude-haiku-4-5",
    "gemini": "gemini:gemini-3.5-flash",
}


@dataclass
class Thinking:
    """Reasoning, signed where the wire signs it."""

    text: str
    signature: str = "c2lnbmVk"


@dataclass
class Call:
    """A native call. `arguments` is a dict, or JSON text that `Arguments` items may go on with."""

    name: str
    arguments: dict | str = ""
    id: str | None = None


@dataclass
class Arguments:
    """More JSON text for the latest `Call`. Gemini sends the call once the text is whole."""

    text: str


@dataclass
class Tokens:
    """The usage that the reply reports as it ends, with midstream's meaning for each count."""

    input: int = 10
    output: int = 5
    cached: int = 0
    reasoning: int = 0


@dataclass
class Finish:
    """The ending: `done` (added if a reply has none), `length`, `refusal`, or a wire's own word."""

    reason: str = "done"


@dataclass
class ErrorEvent:
    """A fault: an error inside the stream, of the kind that an overloaded provider sends."""

    message: str = "The server is overloaded."


def block(name, arguments=None, id=None, after=()):
    """A call in the block format, as text."""
    header = ":".join(filter(None, [name, id, ",".join(after)]))
    values = "".join(
        f"!!!ARG:{key}\n{value if isinstance(value, str) else json.dumps(value)}\n"
        for key, value in (arguments or {}).items()
    )
    return f"!!!GADGET_START:{header}\n{values}!!!GADGET_END\n"


def sse(data, *, named=False, newline="\n"):
    name = f"event: {data['type']}{newline}" if named else ""
    return f"{name}data: {json.dumps(data, ensure_ascii=False)}{newline}{newline}".encode()


class Writer:
    """Writes one reply. Each method returns the bytes to send."""

    def __init__(self, number=0):
        self.number = number
        self.tokens = Tokens()
        self.calls = 0

    def write(self, item):
        match item:
            case str():
                return self.text(item)
            case Thinking():
                return self.thinking(item)
            case Call(name, arguments, id):
                self.calls += 1
                start = self.call(name, f"call_{self.number}_{self.calls}" if id is None else id)
                text = arguments if isinstance(arguments, str) else json.dumps(arguments)
                return start + (self.arguments(text) if text else b"")
            case Arguments(text):
                return self.arguments(text)
            case Tokens():
                self.tokens = item
                return b""
            case Finish(reason):
                return self.finish(reason)
            case ErrorEvent(message):
                return self.error(message)
        raise TypeError(f"{item!r} is not an item of a reply")

    def start(self):
        return b""

    def unfinished(self):
        """What is on the wire of a call that is still being written, when the stream breaks."""
        return b""


class ChatWriter(Writer):
    def chunk(self, delta, finish=None):
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return sse({"id": "chatcmpl-1", "object": "chat.completion.chunk", "choices": [choice]})

    def start(self):
        return self.chunk({"role": "assistant", "content": ""})

    def text(self, text):
        return self.chunk({"content": text})

    def thinking(self, item):
        return self.chunk({"reasoning_content": item.text})

    def call(self, name, id):
        call = {"index": self.calls - 1, "id": id, "type": "function"}
        return self.chunk({"tool_calls": [{**call, "function": {"name": name, "arguments": ""}}]})

    def arguments(self, text):
        return self.chunk({"tool_calls": [{"index": self.calls - 1, "function": {"arguments": text}}]})

    def finish(self, reason):
        words = {"done": "tool_calls" if self.calls else "stop", "refusal": "content_filter"}
        usage = {
            "prompt_tokens": self.tokens.input,
            "completion_tokens": self.tokens.output,
            "total_tokens": self.tokens.input + self.tokens.output,
            "prompt_tokens_details": {"cached_tokens": self.tokens.cached},
            "completion_tokens_details": {"reasoning_tokens": self.tokens.reasoning},
        }
        ending = self.chunk({}, words.get(reason, reason))
        return ending + sse({"choices": [], "usage": usage}) + b"data: [DONE]\n\n"

    def error(self, message):
        return sse({"error": {"message": message, "type": "server_error", "code": None}})


class ResponsesWriter(Writer):
    item = None
    index = -1

    def event(self, kind, **fields):
        return sse({"type": f"response.{kind}", **fields}, named=True)

    def delta(self, kind, text):
        self.pieces.append(text)
        return self.event(f"{kind}.delta", item_id=self.item["id"], output_index=self.index, delta=text)

    def begin(self, kind, **fields):
        ended = self.end()
        self.index += 1
        self.item, self.pieces = {"type": kind, "id": f"item_{self.number}_{self.index}", **fields}, []
        return ended + self.event("output_item.added", output_index=self.index, item=self.item)

    def end(self, status="completed"):
        item, self.item = self.item, None
        if item is None:
            return b""
        text = "".join(self.pieces)
        whole = {
            "message": {"content": [{"type": "output_text", "text": text, "annotations": []}]},
            "reasoning": {"summary": [{"type": "summary_text", "text": text}]},
            "function_call": {"arguments": text},
        }[item["type"]]
        return self.event(
            "output_item.done", output_index=self.index, item={**item, **whole, "status": status}
        )

    def start(self):
        return self.event("created", response={"id": "resp_1", "status": "in_progress"})

    def text(self, text):
        writing = self.item and self.item["type"] == "message"
        start = b"" if writing else self.begin("message", role="assistant", content=[])
        return start + self.delta("output_text", text)

    def thinking(self, item):
        start = self.begin("reasoning", summary=[], encrypted_content=item.signature)
        return start + self.delta("reasoning_summary_text", item.text) + self.end()

    def call(self, name, id):
        return self.begin("function_call", name=name, call_id=id, arguments="")

    def arguments(self, text):
        return self.delta("function_call_arguments", text)

    def finish(self, reason):
        status = "completed" if reason == "done" else "incomplete"
        words = {"length": "max_output_tokens", "refusal": "content_filter"}
        usage = {
            "input_tokens": self.tokens.input,
            "output_tokens": self.tokens.output,
            "input_tokens_details": {"cached_tokens": self.tokens.cached},
            "output_tokens_details": {"reasoning_tokens": self.tokens.reasoning},
        }
        details = None if reason == "done" else {"reason": words.get(reason, reason)}
        response = {"id": "resp_1", "status": status, "incomplete_details": details, "usage": usage}
        return self.end(status) + self.event(status, response=response)

    def error(self, message):
        error = {"type": "server_error", "code": "server_error", "message": message}
        return sse({"type": "error", "error": error}, named=True)


class AnthropicWriter(Writer):
    kind = None
    index = -1

    def event(self, kind, **fields):
        return sse({"type": kind, **fields}, named=True)

    def delta(self, kind, **fields):
        return self.event("content_block_delta", index=self.index, delta={"type": kind, **fields})

    def begin(self, kind, **fields):
        ended = self.end()
        self.kind, self.index = kind, self.index + 1
        return ended + self.event(
            "content_block_start", index=self.index, content_block={"type": kind, **fields}
        )

    def end(self):
        kind, self.kind = self.kind, None
        return self.event("content_block_stop", index=self.index) if kind else b""

    def start(self):
        usage = {"input_tokens": 0, "output_tokens": 0}
        return self.event("message_start", message={"id": "msg_1", "role": "assistant", "usage": usage})

    def text(self, text):
        start = b"" if self.kind == "text" else self.begin("text", text="")
        return start + self.delta("text_delta", text=text)

    def thinking(self, item):
        start = self.begin("thinking", thinking="", signature="")
        signed = self.delta("signature_delta", signature=item.signature)
        return start + self.delta("thinking_delta", thinking=item.text) + signed + self.end()

    def call(self, name, id):
        return self.begin("tool_use", id=id, name=name, input={})

    def arguments(self, text):
        return self.delta("input_json_delta", partial_json=text)

    def finish(self, reason):
        words = {"done": "tool_use" if self.calls else "end_turn", "length": "max_tokens"}
        usage = {
            "input_tokens": self.tokens.input - self.tokens.cached,
            "cache_read_input_tokens": self.tokens.cached,
            "output_tokens": self.tokens.output,
            "output_tokens_details": {"thinking_tokens": self.tokens.reasoning},
        }
        ending = self.event("message_delta", delta={"stop_reason": words.get(reason, reason)}, usage=usage)
        return self.end() + ending + self.event("message_stop")

    def error(self, message):
        return self.event("error", error={"type": "overloaded_error", "message": message})


class GeminiWriter(Writer):
    pending = None
    signature = None

    def chunk(self, part, candidate=None, **fields):
        if self.signature and not part.get("thought"):
            part, self.signature = {**part, "thoughtSignature": self.signature}, None
        content = {"role": "model", "parts": [part]}
        return sse({"candidates": [{"content": content, **(candidate or {})}], **fields}, newline="\r\n")

    def end(self):
        """Sends a call that never got arguments. One that got only some is never sent."""
        empty = self.pending and not self.pieces
        return self.arguments("{}") if empty else b""

    def text(self, text):
        return self.end() + self.chunk({"text": text})

    def thinking(self, item):
        ended = self.end()
        self.signature = item.signature
        return ended + self.chunk({"text": item.text, "thought": True})

    def call(self, name, id):
        ended = self.end()
        self.pending, self.pieces = {"name": name, "id": id}, []
        return ended

    def arguments(self, text):
        self.pieces.append(text)
        try:
            arguments = json.loads("".join(self.pieces)) if text.rstrip().endswith("}") else None
        except ValueError:
            arguments = None
        if arguments is None:
            return b""
        call, self.pending = {**self.pending, "args": arguments}, None
        return self.chunk({"functionCall": call})

    def unfinished(self):
        if not self.pending:
            return b""
        start = '{"candidates": [{"content": {"parts": [{"functionCall": {"name": '
        return f'data: {start}"{self.pending["name"]}", "args": {"".join(self.pieces)}'.encode()

    def finish(self, reason):
        words = {"done": "STOP", "length": "MAX_TOKENS", "refusal": "SAFETY"}
        usage = {
            "promptTokenCount": self.tokens.input,
            "candidatesTokenCount": self.tokens.output - self.tokens.reasoning,
            "cachedContentTokenCount": self.tokens.cached,
            "thoughtsTokenCount": self.tokens.reasoning,
        }
        ended = self.end() if reason == "done" else b""
        return ended + self.chunk(
            {"text": ""}, {"finishReason": words.get(reason, reason)}, usageMetadata=usage
        )

    def error(self, message):
        return sse({"error": {"code": 503, "message": message, "status": "UNAVAILABLE"}}, newline="\r\n")


WRITERS = dict(zip(WIRES, (ChatWriter, ResponsesWriter, AnthropicWriter, GeminiWriter), strict=True))
