"""The two ways to a server, a command and a URL, and how each shows that its session is lost."""

from __future__ import annotations

import asyncio
import inspect
import logging
import os
import re
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO, Any, Protocol, TypeAlias

import anyio
import httpx2
from mcp import StdioServerParameters, stdio_client
from mcp.client.streamable_http import MCP_SESSION_ID, streamable_http_client

from midstream import UsageError
from midstream._gadget.invocation import call_unblocked

Headers: TypeAlias = Mapping[str, str] | Callable[[], Mapping[str, str] | Awaitable[Mapping[str, str]]]

logger = logging.getLogger("midstream.mcp")

_MAX_EVENT_BYTES = 64_000_000
_STDERR_BYTES_SHOWN = 1_000
# The protocol asks for a 404, but many servers answer a session that they have forgotten with a 400.
_FORGOTTEN = re.compile(rb"session|not initialized|protocol version", re.IGNORECASE)


@dataclass(slots=True)
class Delivery:
    """What HTTP has told of one request, which the SDK's errors leave out."""

    status: int = 0
    accepted: bool = False
    session_unknown: bool = False


# The SDK sends each message in its sender's context, so these reach the HTTP client's hooks.
DELIVERY: ContextVar[Delivery | None] = ContextVar("delivery", default=None)
CALLERS_LOOP: ContextVar[asyncio.AbstractEventLoop] = ContextVar("callers_loop")


class Refused(httpx2.RequestError):
    """The server never took the request. As a `RequestError`, it fails that request and no other."""


class Watcher(Protocol):
    def lose(self) -> None:
        """The session is over."""

    def doubt(self) -> None:
        """Notifications may have been missed."""


class Command:
    def __init__(
        self,
        argv: Sequence[str | os.PathLike[str]],
        env: Mapping[str, str] | None,
        cwd: str | os.PathLike[str] | None,
        stderr: IO[bytes],
    ) -> None:
        try:
            program, *arguments = (os.fspath(argument) for argument in argv)
            # An absolute folder, so that a restart runs the same program even after a `chdir`.
            self._parameters = StdioServerParameters(
                command=program, args=arguments, env=dict(env or {}), cwd=Path(cwd or "").absolute()
            )
        except (TypeError, ValueError):  # pydantic's message would show the values of env
            raise UsageError(
                "An MCP command is a list of strings, such as ['python', 'server.py'], "
                "its env maps strings to strings, and its cwd is a path."
            ) from None
        self.label = program
        self._stderr = stderr

    @asynccontextmanager
    async def open(self, watcher: Watcher) -> AsyncIterator[Any]:
        """The SDK tells of a server's death only by failing the next call, as if it had been sent."""

        async def relay() -> None:
            message = None
            with relayed, suppress(anyio.BrokenResourceError):
                async for message in incoming:
                    await relayed.send(message)
                if message:  # otherwise the failure to connect tells of it
                    logger.warning("The MCP server %s has ended.%s", self.label, self.last_words())
            watcher.lose()

        self._stderr.seek(0)
        self._stderr.truncate()
        async with (
            stdio_client(self._parameters, self._stderr) as (incoming, outgoing),  # type: ignore[arg-type]
            anyio.create_task_group() as tasks,
        ):
            relayed, received = anyio.create_memory_object_stream[Any]()
            with relayed, received:
                tasks.start_soon(relay)
                yield received, outgoing
                tasks.cancel_scope.cancel()

    def last_words(self) -> str:
        self._stderr.seek(max(0, self._stderr.seek(0, os.SEEK_END) - _STDERR_BYTES_SHOWN))
        lines = self._stderr.read(_STDERR_BYTES_SHOWN).decode(errors="replace").strip().splitlines()
        return f" Its last words: {' '.join(line.strip() for line in lines[-3:])!r}" if lines else ""


class ReapingLoop(asyncio.SelectorEventLoop):
    """Kills what a server leaves running when it ends.

    The SDK kills the process group only of a server that will not exit, and gives no process id.
    """

    def __init__(self) -> None:
        super().__init__()
        self._reapers: set[asyncio.Task[None]] = set()

    async def subprocess_exec(self, *arguments: Any, **options: Any) -> Any:
        process, protocol = await super().subprocess_exec(*arguments, **options)
        self._reapers.add(reaper := self.create_task(self._reap(process)))
        reaper.add_done_callback(self._reapers.discard)
        return process, protocol

    async def _reap(self, process: asyncio.SubprocessTransport) -> None:
        try:
            while process.get_returncode() is None:
                await asyncio.sleep(0.25)
        finally:
            if sys.platform != "win32":
                with suppress(OSError):  # nothing is left
                    os.killpg(process.get_pid(), signal.SIGKILL)


class Endpoint:
    def __init__(self, url: str, headers: Headers | None, auth: httpx2.Auth | None) -> None:
        self.label = url_label(url)
        self._url = url
        self._auth = auth
        self._fresh_headers = headers if callable(headers) else None
        self._headers = {} if callable(headers) else _checked_headers(headers or {})
        if auth and "authorization" in map(str.lower, self._headers):
            raise UsageError("auth would replace the Authorization in headers. Give only one of them.")

    @asynccontextmanager
    async def open(self, watcher: Watcher) -> AsyncIterator[Any]:
        http = httpx2.AsyncClient(
            headers=self._headers,
            auth=self._auth,
            timeout=httpx2.Timeout(30, read=None),  # each call has its own timeout
            limits=httpx2.Limits(max_connections=None),
            event_hooks={"request": [self._add_headers], "response": [partial(self._inspect, watcher)]},
        )
        async with (
            http,
            streamable_http_client(
                self._url,
                http_client=http,
                max_sse_event_size=_MAX_EVENT_BYTES,
                keep_open_on_network_error=True,
            ) as streams,
        ):
            yield streams

    def last_words(self) -> str:
        return ""

    def _is_ours(self, request: httpx2.Request) -> bool:
        """An `auth` can send requests of its own, to an authorization server, through the same client."""
        return request.url.netloc == httpx2.URL(self._url).netloc

    async def _add_headers(self, request: httpx2.Request) -> None:
        if not (self._fresh_headers and self._is_ours(request)):
            return
        try:
            request.headers.update(_checked_headers(await call_back(self._fresh_headers)))
        except Exception as error:  # the text of any other may hold a credential
            cause = str(error) if isinstance(error, UsageError) else type(error).__name__
            raise Refused(f"the headers function failed: {cause}") from error

    async def _inspect(self, watcher: Watcher, response: httpx2.Response) -> None:
        request, status = response.request, response.status_code
        if request.method == "GET" and status != 405:  # the stream of notifications is new, or broken
            watcher.doubt()
        if request.method != "POST" or not self._is_ours(request):
            return
        delivery = DELIVERY.get() or Delivery()
        delivery.status = status
        delivery.accepted |= response.is_success
        if status in (401, 403) and not self._auth:
            raise Refused(
                f"it answered HTTP {status}. Check the credentials in headers, or give auth=OAuth()"
            )
        if status == 405:
            raise Refused("it answered HTTP 405. Give its streamable HTTP endpoint, often /mcp")
        if request.headers.get("mcp-method") == "server/discover":  # older servers are meant to refuse it
            return
        has_session = MCP_SESSION_ID in request.headers
        if (status == 404 and has_session) or (status == 400 and _FORGOTTEN.search(await response.aread())):
            delivery.session_unknown = has_session
            watcher.lose()


async def call_back(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call a user's function. An async one runs on its own program's loop, where its locks and pools are."""
    loop = CALLERS_LOOP.get(None)
    calling = call_unblocked(function, *arguments)
    if loop and loop.is_running() and inspect.iscoroutinefunction(function):
        return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(calling, loop))
    return await calling


def url_label(url: str) -> str:
    """The URL without the parts that can hold a secret."""
    parts = re.match(r"(https?://)(?:[^/?#]*@)?([^/?#]+[^?#]*)", url, re.IGNORECASE)
    if not parts:
        raise UsageError(
            "An MCP server is an http(s) URL, or a command as a list, such as ['python', 'server.py']."
        )
    return parts[1] + parts[2]


def _checked_headers(headers: object) -> Mapping[str, str]:
    if not isinstance(headers, Mapping):
        raise UsageError(
            f"headers must be a dict, or a function that gives one; got {type(headers).__name__}."
        )
    for name, value in headers.items():  # the HTTP library's message would show the value
        if not (isinstance(value, str) and value.strip().isascii() and value.strip().isprintable()):
            raise UsageError(f"The header {name!r} must be one line of ASCII text.")
    return {name: value.strip() for name, value in headers.items()}
