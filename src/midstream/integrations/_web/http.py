"""Just enough ASGI: a limited JSON body in, and JSON, a file or an event stream out."""

from __future__ import annotations

import asyncio
import json
from collections.abc import Awaitable, Callable, Coroutine, Mapping, MutableMapping
from typing import Any, TypeAlias

from midstream.integrations._serving import Refusal, Scope

Receive: TypeAlias = Callable[[], Awaitable[MutableMapping[str, Any]]]
Send: TypeAlias = Callable[[MutableMapping[str, Any]], Awaitable[None]]
Write: TypeAlias = Callable[[str], Awaitable[None]]
Json: TypeAlias = dict[str, Any]

_encode = json.JSONEncoder(separators=(",", ":"), default=str, allow_nan=False).encode

_KEEP_ALIVE_SECONDS = 15  # proxies close a stream that is silent while a gadget works
_STREAM = {"content-type": "text/event-stream", "x-accel-buffering": "no"}
_PRIVATE = {"cache-control": "no-store", "x-content-type-options": "nosniff"}


def as_json(value: object) -> str:
    """All in ASCII, so that no client takes U+2028 for the end of a line."""
    try:
        return _encode(value)
    except ValueError:  # JSON has no infinity
        return _encode(json.loads(json.dumps(value, default=str), parse_constant=lambda _: None))


def header(scope: Scope, name: str) -> str:
    value: bytes = dict(scope["headers"]).get(name.encode(), b"")
    return value.decode("latin-1")


async def read_body(scope: Scope, receive: Receive, limit: int) -> bytearray:
    # Another site's page can post a form with the user's cookies, but not with this type.
    if header(scope, "content-type").partition(";")[0].strip().lower() != "application/json":
        raise Refusal(415, "Send the header Content-Type: application/json.")
    body = bytearray()
    while True:
        message = await receive()
        if message["type"] == "http.disconnect":
            raise Refusal(400, "The request was cut off.")
        body += message.get("body", b"")
        if len(body) > limit:
            raise Refusal(
                413,
                f"The request is larger than {limit:,} bytes. "
                "Send smaller messages, or only the new one: the server has the rest.",
            )
        if not message.get("more_body"):
            return body


async def send_bytes(send: Send, status: int, body: bytes = b"", headers: Mapping[str, str] = {}) -> None:
    await _start(send, status, headers)
    await send({"type": "http.response.body", "body": body})


async def send_json(send: Send, status: int, body: Json) -> None:
    headers = {"content-type": "application/json", "allow": "GET, POST, DELETE"}
    await send_bytes(send, status, as_json(body).encode(), headers)


async def send_events(
    writer: Callable[[Write], Coroutine[Any, Any, None]],
    receive: Receive,
    send: Send,
    headers: Mapping[str, str],
) -> None:
    """Send what `writer` writes. If the client leaves, it is cancelled and has ended before this does.

    The response starts with the first text, so that a client with its headers can follow the run.
    """
    has_started = False

    async def write(text: str, more: bool = True) -> None:
        nonlocal has_started
        try:
            if not has_started:
                has_started = True
                await _start(send, 200, {**_STREAM, **headers})
            await send({"type": "http.response.body", "body": text.encode(), "more_body": more})
        except OSError:  # how some servers tell of a disconnect
            writing.cancel()

    writing = asyncio.create_task(writer(write))
    tasks = [writing, asyncio.create_task(_disconnect(receive))]
    try:
        while not (await asyncio.wait(tasks, timeout=_KEEP_ALIVE_SECONDS, return_when="FIRST_COMPLETED"))[0]:
            await write(": still working\n\n")
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks)
    if not writing.cancelled():
        writing.result()
        await write("", more=False)


async def _disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        await asyncio.sleep(0)


async def _start(send: Send, status: int, headers: Mapping[str, str]) -> None:
    encoded = [(name.encode(), value.encode()) for name, value in {**_PRIVATE, **headers}.items()]
    await send({"type": "http.response.start", "status": status, "headers": encoded})
