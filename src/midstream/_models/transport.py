"""A model behind HTTP: one attempt at a request, on any wire."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import AsyncGenerator, Sequence
from functools import cached_property
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from midstream._core.errors import ConnectionFailed, ModelError, StreamInterrupted, UsageError
from midstream._core.excerpts import shorten
from midstream._core.media import Document, Image
from midstream._core.messages import GadgetResult, Message, each_derived
from midstream._core.model import Delta, ModelInfo, Request, ThinkingDelta
from midstream._core.usage import Bill, Usage
from midstream._models.authorization import SHORTEST_REAL_KEY, Credentials, authorization
from midstream._models.decoding import MAX_EVENT_BYTES, EventReader
from midstream._models.failures import refused, retirement_advice
from midstream._models.families import Family
from midstream._models.hosts import Host, Target
from midstream._models.redaction import harmless, log_request, request_log
from midstream._models.routes import Route, Routes
from midstream._models.wire import Encoded, Wire, log

if TYPE_CHECKING:
    from aiohttp import ClientResponse, StreamReader

_HEADERS = {"content-type": "application/json", "accept": "text/event-stream", "user-agent": "midstream"}
_UNREADABLE = (ModelError, AttributeError, LookupError, TypeError, ValueError)
_NO_THOUGHT = ThinkingDelta("")
_MAX_ERROR_BYTES = 256_000
_MAX_MESSAGE_CHARACTERS = 2_000
_MAX_IGNORED_LINES = 1_000_000
_LAST_BYTE_SECONDS = 0.25
# Keep-alives hold a stream open for this many idle timeouts, while a model thinks and shows nothing.
_KEPT_ALIVE_TIMEOUTS = 6


class Timeouts(NamedTuple):
    idle: float | None = None
    request: float | None = None


def loopback_model(name: str, url: str, key: str, wire: Wire) -> HttpModel:
    """A server of our own: a plain host, with no proxy and no timeout, and nothing guessed from `name`."""
    route = Route(wire, Target(name, Host("local"), Family(), f"{wire.name}:local"), urlsplit(url))
    info = ModelInfo(name, "local", "native")
    # llama.cpp offers to keep a connection, and then closes it as the stream ends.
    credentials = Credentials(key, wire.key_header, (("connection", "close"),))
    return HttpModel(info, Routes([route]), credentials, Timeouts())


class HttpModel:
    def __init__(self, info: ModelInfo, routes: Routes, credentials: Credentials, timeouts: Timeouts) -> None:
        self.info = info
        self._routes = routes
        self._credentials = credentials
        self._authorization: tuple[dict[str, str], list[str]] | None = None  # unless a function gives it
        self._timeouts = timeouts
        self._address = routes.current.base_url.netloc.rpartition("@")[2]

    def __repr__(self) -> str:
        return f"<{self._routes.current.target.host.name}:{self.info.name} at {self._address}>"

    def stream(self, request: Request) -> AsyncGenerator[list[Delta], None]:
        if any(each_derived(request.messages, "has media", None, _has_media)):
            from midstream._models.attachments import stream_with_media

            return stream_with_media(self._attempt, request, self._routes)
        return self._attempt(request)

    async def _attempt(self, request: Request) -> AsyncGenerator[list[Delta], None]:
        limit = self._timeouts.request
        deadline = None if limit is None else asyncio.get_running_loop().time() + limit
        opened = None
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout_at(deadline):
                opened = await self._open(request)
        if opened is None:
            raise self._finished(
                ConnectionFailed(f"No answer came within {limit} s (request_timeout)."), None, ()
            )
        response, route, (body, mark, _), secrets = opened
        # A secret that the conversation itself holds may be in a file that the model is writing back.
        real = [secret.encode() for secret in secrets if len(secret) >= SHORTEST_REAL_KEY]
        reader = EventReader([secret for secret in real if secret not in body])
        sent = len(body)
        del body, opened
        decoder = route.wire.decoder(request, route.target, mark)
        content = response.content
        watchdog = _Watchdog(content, self._timeouts, deadline)
        failure: ModelError | None = None
        lost: ModelError | None = None
        try:
            while True:
                watchdog.waiting_since = monotonic()
                try:
                    data = b"" if lost else await content.readany()
                except Exception as error:
                    lost, data = _broken_off(error, content)
                watchdog.waiting_since = None
                deltas: list[Delta] = []
                try:
                    decoder.feed(reader.feed(data) if data else reader.close(), deltas)
                except _UNREADABLE as error:
                    failure = _unreadable(error)
                if deltas and (type(deltas[0]) is str or _says_something(deltas)):
                    watchdog.ignored_bytes = 0
                else:
                    failure = failure or watchdog.ignore(data)
                if deltas:
                    yield deltas
                if failure or decoder.over or not data:
                    break
            if not failure and not decoder.over:
                failure = _stray_failure(response, reader.stray, reader.spoke)
            if not failure and (not decoder.stop or (reader.unfinished and not decoder.stop_is_final)):
                failure = lost or _cut(content)
            try:
                deltas = decoder.remainder()
            except _UNREADABLE as error:
                deltas, failure = [], failure or _unreadable(error)
            if not failure and _may_cut_in_silence(route.target):
                from midstream._models.truncation import silent_cut

                failure = silent_cut(request, route.target, decoder.input_tokens, sent)
            if decoder.stop and not failure:
                deltas.append(decoder.stop)
                await _await_last_byte(content)
        finally:
            watchdog.cancel()
            # A connection whose body has ended is already back in the pool.
            response.close()
        if deltas:
            yield deltas
        if failure:
            raise self._finished(failure, response, secrets)

    async def _open(self, request: Request) -> tuple[ClientResponse, Route, Encoded, list[str]]:
        """Send the request, and again at once for as long as a refusal shows what the server would take."""
        route = self._routes.first(request)
        headers, secrets = self._authorization or await authorization(self._credentials)
        if not (callable(self._credentials.key) or self._credentials.get_headers):
            self._authorization = headers, secrets
        encoded = _encoded(request, route)
        while True:
            sent = {**_HEADERS, **route.wire.headers, **headers}
            if encoded.beta:
                sent["anthropic-beta"] = ",".join(filter(None, (sent.get("anthropic-beta"), encoded.beta)))
            if request_log.isEnabledFor(logging.DEBUG):
                log_request(route.url, route.base_url.query, sent, encoded.body, secrets)
            response, failure = await self._post(route.url, encoded.body, sent)
            if failure is None:
                assert response
                self._routes.accepted(route, request)
                return response, route, encoded, secrets
            for other in self._routes.others(route, request, failure):
                again = _encoded(request, other)
                if (other.url, again.body) != (route.url, encoded.body):
                    log.info("Asking in another way after: %s", self._finished(failure, response, secrets))
                    route, encoded = other, again
                    break
            else:
                raise self._finished(failure, response, secrets)

    async def _post(
        self, url: str, body: bytes, headers: dict[str, str]
    ) -> tuple[ClientResponse | None, ModelError | None]:
        """Failures are returned, not raised, because aiohttp's own errors hold the request's headers."""
        import aiohttp

        from midstream._models.connections import post

        response = None
        page = bytearray()
        try:
            async with asyncio.timeout(self._timeouts.idle):
                response = await post(url, body, headers, self._proxy)
                request_log.debug("%r answered %d to %d bytes", self, response.status, len(body))
                if response.status < 300 and "html" not in response.headers.get("Content-Type", ""):
                    return response, None
                with contextlib.closing(response):
                    while len(page) < _MAX_ERROR_BYTES and (data := await response.content.readany()):
                        page += data
        except (aiohttp.ClientError, OSError, ValueError) as error:
            if response is None:
                cause = str(error) or f"no answer within {self._timeouts.idle} s (idle_timeout)"
                through = " through the proxy" if self._proxy else ""
                hopeless = isinstance(error, aiohttp.ClientSSLError | ValueError)
                return None, ConnectionFailed(f"The request failed{through}: {cause}", retryable=not hopeless)
        return response, refused(response.status, response.headers, bytes(page))

    @cached_property
    def _proxy(self) -> str | None:
        from midstream._models.connections import proxy_for

        return proxy_for(self._routes.current.url) if self.info.provider != "local" else None

    def _finished(
        self, error: ModelError, response: ClientResponse | None, secrets: Sequence[str]
    ) -> ModelError:
        """A copy of the error that says who failed, and holds no secret and no control character."""
        headers = response.headers if response else dict[str, str]()
        request_id = error.request_id or headers.get("x-request-id") or headers.get("request-id")
        status = f" (HTTP {error.status})" if error.status else ""
        advice = retirement_advice(error, self.info.like or self.info.name)
        return type(error)(
            f"{self.info.name} at {self._address}{status}: {self._harmless(error.message, secrets)}{advice}",
            status=error.status,
            request_id=request_id and self._harmless(request_id, secrets),
            retry_after=error.retry_after,
            retryable=error.retryable,
        )

    def _harmless(self, text: str, secrets: Sequence[str]) -> str:
        return shorten(harmless(text, secrets, self._routes.current.base_url.query), _MAX_MESSAGE_CHARACTERS)


class _Watchdog:
    """Fails a read that has waited too long, or is past the deadline. It does not wake for each read."""

    def __init__(self, content: StreamReader, timeouts: Timeouts, deadline: float | None) -> None:
        self.waiting_since: float | None = None
        self.ignored_bytes = 0  # since the reply last said something
        self._ignored_since, self._ignored_lines = 0.0, 0
        self._idle = timeouts.idle
        self._content = content
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.Handle | None = None
        self._deadline: asyncio.Handle | None = None
        if deadline is not None:
            late = StreamInterrupted(f"The reply took more than {timeouts.request} s (request_timeout).")
            self._deadline = self._loop.call_at(deadline, content.set_exception, late)
        if (seconds := timeouts.idle) is not None:
            self._timer = self._loop.call_later(seconds, self._check, seconds)

    def ignore(self, data: bytes) -> ModelError | None:
        """Count a read that brought nothing of the reply. Gives the error once there are too many."""
        if not self.ignored_bytes:
            self._ignored_since, self._ignored_lines = monotonic(), 0
        self.ignored_bytes += len(data)
        self._ignored_lines += data.count(b"\n") or data.count(b"\r")
        if self.ignored_bytes > MAX_EVENT_BYTES or self._ignored_lines > _MAX_IGNORED_LINES:
            return ModelError(
                f"The stream sent more than {_MAX_IGNORED_LINES:,} lines or {MAX_EVENT_BYTES:,} bytes with "
                "nothing of a reply in them. Check the server, and any proxy before it."
            )
        if self._idle and monotonic() - self._ignored_since > (longest := self._idle * _KEPT_ALIVE_TIMEOUTS):
            return StreamInterrupted(
                f"The reply stalled: only keep-alives came for {longest:g} s, "
                f"which is {_KEPT_ALIVE_TIMEOUTS} times idle_timeout."
            )
        return None

    def cancel(self) -> None:
        for timer in filter(None, (self._timer, self._deadline)):
            timer.cancel()

    def _check(self, seconds: float, overdue: bool = False) -> None:
        left = seconds if self.waiting_since is None else self.waiting_since + seconds - monotonic()
        if left > 0:
            self._timer = self._loop.call_later(left, self._check, seconds)
        elif not overdue:
            # If the loop itself was held up, the bytes are here and the reader is about to wake.
            self._timer = self._loop.call_soon(self._check, seconds, True)
        else:
            self._content.set_exception(
                StreamInterrupted(f"The reply stalled: nothing came for {seconds} s (idle_timeout).")
            )


def _encoded(request: Request, route: Route) -> Encoded:
    try:
        return route.wire.encode(request, route.target)
    except (ValueError, TypeError) as error:
        raise UsageError(f"The request is not JSON data; check provider_options. {error}") from None


def _has_media(message: Message) -> bool:
    for part in message.parts:
        if isinstance(part, (Image, Document)) or (isinstance(part, GadgetResult) and part.attachments):
            return True
    return False


def _may_cut_in_silence(target: Target) -> bool:
    """Ollama may be behind a maker's prefix, and OpenRouter cuts for small models. Other hosts refuse."""
    name = target.host.name
    return name == "ollama" or (name in ("openai", "anthropic", "openrouter") and not target.family.maker)


def _says_something(deltas: list[Delta]) -> bool:
    return any(not isinstance(delta, (Usage, Bill)) and delta != _NO_THOUGHT for delta in deltas)


def _broken_off(error: Exception, content: StreamReader) -> tuple[ModelError, bytes]:
    """aiohttp raises ahead of the bytes that had already arrived, so the error is lifted to read them."""
    content.set_exception(None)  # type: ignore[arg-type]
    data = content.read_nowait()
    content.set_exception(error)
    lost = StreamInterrupted(f"The connection was lost in mid-reply ({type(error).__name__}).")
    return error if isinstance(error, ModelError) else lost, data


def _unreadable(error: Exception) -> ModelError:
    if isinstance(error, ModelError):
        return error
    return ModelError(f"An event is not in the form that this API uses: {error!r}.")


def _stray_failure(response: ClientResponse, stray: bytearray, spoke: bool) -> ModelError | None:
    """What is not an event is the whole answer if no event came. After events, it may be a bare error."""
    if not stray or (spoke and b'"error"' not in stray):
        return None
    failure = refused(response.status, response.headers, bytes(stray[:_MAX_ERROR_BYTES]))
    unreadable = failure.status == response.status
    return _cut(response.content) if spoke and unreadable else failure


def _cut(content: StreamReader) -> ModelError:
    if content.total_bytes:
        return StreamInterrupted("The stream ended before the reply did.")
    return StreamInterrupted("The response has an empty body, where a stream of events was asked for.")


async def _await_last_byte(content: StreamReader) -> None:
    """The body's end may trail its last event, and the connection can be reused only after it."""
    if not content.is_eof() and not content.exception():
        with contextlib.suppress(Exception):
            async with asyncio.timeout(_LAST_BYTE_SECONDS):
                await content.wait_eof()
