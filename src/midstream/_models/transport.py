"""A model behind HTTP: one attempt at a request, on any wire."""

from __future__ import annotations

import asyncio
import contextlib
import re
from collections.abc import AsyncGenerator, Sequence
from functools import cached_property
from time import monotonic
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlsplit

from midstream._core.errors import ConnectionFailed, ModelError, StreamInterrupted, UsageError
from midstream._core.messages import GadgetResult, Message, Text, derived
from midstream._core.model import Delta, ModelInfo, Request
from midstream._models.authorization import Credentials, authorization
from midstream._models.decoding import EventReader
from midstream._models.failures import refused, retirement_advice
from midstream._models.families import Family
from midstream._models.hosts import Host, Target
from midstream._models.routes import Route, Routes
from midstream._models.wire import Encoded, Wire, log

if TYPE_CHECKING:
    from aiohttp import ClientResponse, StreamReader

_HEADERS = {"content-type": "application/json", "accept": "text/event-stream", "user-agent": "midstream"}
_UNREADABLE = (ModelError, AttributeError, LookupError, TypeError, ValueError)
_MAX_ERROR_BYTES = 256_000
_MAX_MESSAGE_CHARACTERS = 2_000
_LAST_BYTE_SECONDS = 0.25
# Anything shorter is a placeholder for a server that wants no key, and may well be a word of a reply.
_SHORTEST_REAL_KEY = 12
_SMALLEST_WINDOW = 500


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
        self._timeouts = timeouts
        self._address = routes.current.base_url.netloc.rpartition("@")[2]
        self._warned_of_cut = False

    def __repr__(self) -> str:
        return f"<{self._routes.current.target.host.name}:{self.info.name} at {self._address}>"

    async def stream(self, request: Request) -> AsyncGenerator[list[Delta], None]:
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
        response, route, (body, mark), secrets = opened
        # A secret that the conversation itself holds may be in a file that the model is writing back.
        real = [secret.encode() for secret in secrets if len(secret) >= _SHORTEST_REAL_KEY]
        reader, sent = EventReader([secret for secret in real if secret not in body]), len(body)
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
            if decoder.stop and not failure:
                self._warn_of_cut(request, sent, decoder.input_tokens)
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
        headers, secrets = await authorization(self._credentials)
        encoded = _encoded(request, route)
        while True:
            response, failure = await self._post(
                route.url, encoded.body, {**_HEADERS, **route.wire.headers, **headers}
            )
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
                log.debug("%r answered %d to %d bytes", self, response.status, len(body))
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

    def _warn_of_cut(self, request: Request, sent: int, read: int) -> None:
        """Some servers, such as Ollama, drop what does not fit their window, and say nothing."""
        # Most requests have under five bytes for each token, and need no closer look.
        if _SMALLEST_WINDOW <= read < sent / 5 and not self._warned_of_cut and read < _fewest_tokens(request):
            self._warned_of_cut = True
            log.warning(
                "%s at %s read only %d tokens of a longer prompt, so it seems to have cut the rest. Raise "
                "the server's window (Ollama: OLLAMA_CONTEXT_LENGTH), or set the agent's context_window.",
                self.info.name,
                self._address,
                read,
            )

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
        text = re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", "", text)
        for secret in secrets:
            word = r"(?<!\w)%s(?!\w)" if len(secret) < _SHORTEST_REAL_KEY else "%s"
            text = re.sub(word % re.escape(secret), "[key]", text)
        text = re.sub(r"(?<=://)[^/@\s]+@", "", text)
        if query := self._routes.current.base_url.query:
            text = text.replace(query, "...")
        return text if len(text) <= _MAX_MESSAGE_CHARACTERS else text[:_MAX_MESSAGE_CHARACTERS] + "..."


class _Watchdog:
    """Fails a read that has waited too long, or is past the deadline. It does not wake for each read."""

    def __init__(self, content: StreamReader, timeouts: Timeouts, deadline: float | None) -> None:
        self.waiting_since: float | None = None
        self._content = content
        self._loop = asyncio.get_running_loop()
        self._timer: asyncio.Handle | None = None
        self._deadline: asyncio.Handle | None = None
        if deadline is not None:
            late = StreamInterrupted(f"The reply took more than {timeouts.request} s (request_timeout).")
            self._deadline = self._loop.call_at(deadline, content.set_exception, late)
        if (seconds := timeouts.idle) is not None:
            self._timer = self._loop.call_later(seconds, self._check, seconds)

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


def _fewest_tokens(request: Request) -> int:
    """A count that no tokenizer goes under for the request's text: one for each word, or eight letters."""

    def count(text: str) -> int:
        words = text.split()
        return max(len(words), sum(map(len, words)) // 8)

    def of_message(message: Message) -> int:
        return sum(count(part.text) for part in message.parts if isinstance(part, Text | GadgetResult))

    return count(request.system) + sum(derived(one, "words", None, of_message) for one in request.messages)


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
