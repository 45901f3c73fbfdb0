"""The scripted provider, in a process of its own. It prints its URL, and serves until its input closes.

Replies are rendered once and kept, so that the server is never what a client waits for.
"""

import asyncio
import contextlib
import json
import re
import sys
import time
from collections import Counter
from functools import lru_cache
from pathlib import Path

import scenes

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))
from support import wires
from support.server import PATHS

WINDOW_TOKENS = 32_000
HEAD = b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
REFUSAL = b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b"
JOB = re.compile(rb"<job (\w+) (\d+) ([\d.]+) ([\w-]+)>")

requests_of_run = Counter()


class ChatWriter(wires.ChatWriter):
    """With the fields that OpenAI sends in every chunk, some of which the peers require."""

    def chunk(self, delta, finish=None):
        return self.envelope(
            choices=[{"index": 0, "delta": delta, "logprobs": None, "finish_reason": finish}]
        )

    def finish(self, reason):
        sent, written = self.tokens.input, self.tokens.output
        usage = {"prompt_tokens": sent, "completion_tokens": written, "total_tokens": sent + written}
        ending = self.chunk({}, "tool_calls" if self.calls else "stop")
        return ending + self.envelope(choices=[], usage=usage) + b"data: [DONE]\n\n"

    def envelope(self, **fields):
        head = {"id": f"chatcmpl-{self.number}", "object": "chat.completion.chunk", "created": 1_700_000_000}
        return wires.sse({**head, "model": "gpt-4o", **fields})


def deltas(reply, blocks):
    """A scene's reply as the items of `support.wires`, in 4-character pieces, with pauses between them."""
    for item in reply:
        if not isinstance(item, scenes.Call):
            yield item
            continue
        arguments = {"text": item.text}
        text = wires.block(item.gadget, arguments) if blocks else json.dumps(arguments)
        if not blocks:
            yield wires.Call(item.gadget)
        # The clock must be in one piece with the call's last byte.
        start, now, end = text.partition(scenes.NOW)
        parts = [*scenes.pieces(start), *filter(None, [now + end])]
        for part in parts:
            if item.seconds:
                yield item.seconds / len(parts)
            yield part if blocks else wires.Arguments(part)


@lru_cache(maxsize=1024)
def rendered(scene, size, gap, step, wire, blocks, tokens, answer=None):
    """The writes of one reply, each with when it is due. Every delta is an HTTP chunk of its own."""
    writer = (ChatWriter if wire == "chat" else wires.WRITERS[wire])(step)
    due, writes = 0.0, {0.0: [HEAD]}

    def add(data):
        if data:
            writes.setdefault(due, []).append(b"%x\r\n%b\r\n" % (len(data), data))

    add(writer.start())
    for item in deltas([answer] if answer else scenes.replies(scene, size)[step], blocks):
        due += item if isinstance(item, float) else gap
        if not isinstance(item, float):
            add(writer.write(item))
    writer.write(wires.Tokens(input=tokens))
    add(writer.finish("done"))
    writes.setdefault(due, []).append(b"0\r\n\r\n")
    return [(due, b"".join(chunks)) for due, chunks in writes.items()]


async def answer(path, body, writer):
    started = time.monotonic()
    scene, size, gap, run = (field.decode() for field in JOB.search(body).groups())
    size, gap = int(size), float(gap)
    step = requests_of_run[run]
    requests_of_run[run] += 1
    broken = run.startswith("broken") and step == 0
    step -= run.startswith("broken") and not broken
    if scene in ("chat", "crash", "approval"):  # a request may come again, so its number says nothing
        step = 0
    results = results_in(body) if scene in ("crash", "approval") else []
    tokens = len(body) // 4 if scene in ("long", "chat") else 10
    if problem := fault(scene, size, step, body, tokens):
        error = json.dumps({"error": {"message": problem}}).encode()
        writer.write(REFUSAL % (len(error), error))
        return
    wire = next(wire for end, wire in PATHS.items() if end in path)
    blocks, recital = b"!!!GADGET_START" in body, json.dumps(results) if results else None
    for due, data in rendered(scene, size, gap, step, wire, blocks, tokens, recital):
        if 0 < gap < 0.001:  # finer than the event loop's clock
            time.sleep(gap)
        elif due:
            await asyncio.sleep(started + due - time.monotonic())
        if scene == "latency":
            data = data.replace(scenes.NOW.encode(), b"%020.9f" % time.monotonic())
        if broken:
            writer.write(data[: len(HEAD) + 400])
            raise ConnectionAbortedError
        writer.write(data)
        await writer.drain()


def results_in(body):
    """The calls' results in a request, on Chat Completions or Anthropic's wire."""
    messages = json.loads(body)["messages"]
    parts = [part for one in messages if isinstance(one.get("content"), list) for part in one["content"]]
    results = [one for one in messages if one["role"] == "tool"]
    results += [part for part in parts if part["type"] == "tool_result"]
    return [result["content"] for result in results]


def fault(scene, size, step, body, tokens):
    if tokens > WINDOW_TOKENS:
        return f"The request has {tokens} tokens, which the server does not take."
    if step and scene in ("steps", "pages") and body.count(b"step %d" % (step - 1)) < 2:
        return "The last call and its result were not sent back."
    return "The scene is over." if step >= len(scenes.replies(scene, size)) else None


async def converse(reader, writer):
    endings = (ConnectionError, asyncio.IncompleteReadError, asyncio.CancelledError)
    with contextlib.suppress(*endings), contextlib.closing(writer):
        while True:
            head = (await reader.readuntil(b"\r\n\r\n")).decode()
            body = await reader.readexactly(int(re.search(r"(?i)content-length: (\d+)", head)[1]))
            await answer(head.split()[1], body, writer)


async def main():
    server = await asyncio.start_server(converse, "127.0.0.1", 0, backlog=4096)
    print(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}/v1", flush=True)
    await asyncio.to_thread(sys.stdin.read)


if __name__ == "__main__":
    asyncio.run(main())
