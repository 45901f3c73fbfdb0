"""Hold 1,000 streams open on one worker, and take its CPU time for a chunk beside a bare ASGI app's.

    python benchmarks/web.py [--streams 1000] [--rate 10] [--seconds 4] [--rounds 3] [--tiny]

Each app runs under uvicorn in a process of its own, and gets the same paced chunks from inside that process.
The bare one only sends each as an event. A chunk's time is taken once all streams are open, and includes the
store's threads. Rounds alternate, and medians are shown. It fails if a client misses a chunk.
"""

import argparse
import asyncio
import json
import random
import resource
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import uvicorn
from report import number, table

from midstream import Agent, Stop, Store
from midstream.integrations.ag_ui import AgentApp
from midstream.integrations.ai_sdk import ChatApp
from midstream.testing import ScriptedModel

APPS = ["bare ASGI", "AgentApp, memory", "AgentApp, SQLite", "ChatApp, SQLite"]
WORD = "token "


class Paced(ScriptedModel):
    """Each reply has one chunk, waits until all streams are open, and goes on until it is told to stop."""

    def __init__(self, rate):
        super().__init__([])
        self.rate, self.chunks, self.is_over, self.may_begin = rate, 0, False, asyncio.Event()

    async def stream(self, request):
        self.chunks += 1
        yield [WORD]
        await self.may_begin.wait()
        await asyncio.sleep(random.random() / self.rate)
        while not self.is_over:
            self.chunks += 1
            yield [WORD]
            await asyncio.sleep(1 / self.rate)
        yield [Stop()]


def new_app(name, model, folder):
    async def bare(scope, receive, send):
        await receive()
        headers = [(b"content-type", b"text/event-stream")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        async for (delta,) in model.stream(None):
            if isinstance(delta, str):
                event = json.dumps({"type": "TEXT_MESSAGE_CONTENT", "messageId": "m", "delta": delta})
                await send(
                    {"type": "http.response.body", "body": f"data: {event}\n\n".encode(), "more_body": True}
                )
        await send({"type": "http.response.body", "body": b""})

    if name == "bare ASGI":
        return bare
    store = Store(Path(folder) / "chats.db") if name.endswith("SQLite") else None
    return (ChatApp if name.startswith("ChatApp") else AgentApp)(Agent(model), store=store)


def serve(name, descriptor, rate, folder):
    model = Paced(rate)
    app = new_app(name, model, folder)

    async def measured(scope, receive, send):
        if scope["method"] == "POST":
            await app(scope, receive, send)
            return
        model.is_over |= scope["path"] == "/end"
        if scope["path"] == "/begin":
            model.may_begin.set()
        figures = [time.process_time(), time.monotonic(), model.chunks]
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": f"<{json.dumps(figures)}>".encode()})

    config = uvicorn.Config(measured, log_level="warning", lifespan="off", backlog=4_096)
    uvicorn.Server(config).run([socket.socket(fileno=descriptor)])


class Client(asyncio.Protocol):
    """It only keeps what it is sent, so that it takes little of the machine."""

    def __init__(self, request):
        loop = asyncio.get_running_loop()
        self.request, self.received = request, bytearray()
        self.opened, self.closed = loop.create_future(), loop.create_future()

    def connection_made(self, transport):
        transport.write(self.request)

    def data_received(self, data):
        self.received += data
        if not self.opened.done() and WORD.encode() in self.received:
            self.opened.set_result(None)

    def connection_lost(self, error):
        self.closed.set_result(self.received)


async def connect(port, line, body=None):
    content = json.dumps(body).encode() if body else b""
    head = f"{line} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Type: application/json\r\n"
    client = Client(f"{head}Content-Length: {len(content)}\r\n\r\n".encode() + content)
    await asyncio.get_running_loop().create_connection(lambda: client, "127.0.0.1", port)
    return client


async def load(port, streams, seconds):
    """Microseconds for a chunk, milliseconds for opening and closing a stream, and chunks in a second."""

    async def figures(path="/"):
        received = await (await connect(port, f"GET {path}")).closed
        return json.loads(received.partition(b"<")[2].partition(b">")[0])

    async def open_stream(id):
        message = {
            "id": "m",
            "role": "user",
            "content": "Go on.",
            "parts": [{"type": "text", "text": "Go on."}],
        }
        client = await connect(
            port, "POST /", {"id": id, "threadId": id, "runId": "r", "messages": [message]}
        )
        await client.opened
        return client

    clients = [await open_stream("first")]  # which pays for the imports
    before, *_ = await figures()
    for start in range(1, streams, 50):
        clients += await asyncio.gather(
            *(open_stream(str(n)) for n in range(start, min(start + 50, streams)))
        )
    opened, *_ = await figures("/begin")
    await asyncio.sleep(seconds / 4)
    first = await figures()
    await asyncio.sleep(seconds)
    last = await figures("/end")
    received = await asyncio.gather(*(client.closed for client in clients))
    after, _, written = await figures()
    if (read := sum(each.count(WORD.encode()) for each in received)) != written:
        sys.exit(f"The clients read {read:,} chunks of {written:,}.")
    cpu, wall, chunks = (end - start for start, end in zip(first, last, strict=True))
    return cpu / chunks * 1e6, (opened - before + after - last[0]) / streams * 1e3, chunks / wall


def measure(name, options):
    with (
        socket.create_server(("127.0.0.1", 0), backlog=4_096) as listener,
        tempfile.TemporaryDirectory() as folder,
    ):
        given = json.dumps([name, listener.fileno(), options.rate, folder])
        with subprocess.Popen(
            [sys.executable, __file__, "--serve", given], pass_fds=[listener.fileno()]
        ) as worker:
            try:
                work = load(listener.getsockname()[1], options.streams, options.seconds)
                return asyncio.run(asyncio.wait_for(work, 300))
            finally:
                worker.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--streams", type=int, default=1_000)
    parser.add_argument("--rate", type=float, default=10, help="chunks in a second, of each stream")
    parser.add_argument("--seconds", type=float, default=4)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--apps", nargs="+", choices=APPS[1:], default=APPS[1:])
    parser.add_argument("--tiny", action="store_true", help="only see that it works")
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    options = parser.parse_args()
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(options.streams + 200, hard)), hard))
    if options.serve:
        serve(*json.loads(options.serve))
        return
    if options.tiny:
        options.streams, options.seconds, options.rounds = 10, 0.4, 1
    names = [APPS[0], *options.apps]
    rounds = [[measure(name, options) for name in names] for _ in range(options.rounds)]
    medians = [
        [statistics.median(column) for column in zip(*runs, strict=True)]
        for runs in zip(*rounds, strict=True)
    ]
    rows = [
        [name, number(chunk), f"{chunk / medians[0][0]:.2f}", number(stream), f"{rate:,.0f}"]
        for name, (chunk, stream, rate) in zip(names, medians, strict=True)
    ]
    print(f"{options.streams:,} streams, each asking for {options.rate:g} chunks a second\n")
    print(table(["", "µs of CPU for a chunk", "times bare", "ms to open and close", "chunks a second"], rows))


if __name__ == "__main__":
    main()
