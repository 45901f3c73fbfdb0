"""What the page's server answers: its static files to anyone on this machine, and the rest for the token."""

import json
import secrets
from collections.abc import Awaitable, Callable, MutableMapping
from pathlib import Path
from typing import Any

Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Message, Receive, Send], Awaitable[None]]

_STATIC = Path(__file__).with_name("static")
_MEDIA_TYPES = {
    ".css": "text/css; charset=utf-8",
    ".html": "text/html; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
    ".txt": "text/plain; charset=utf-8",
}
_POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src 'self' data: blob:",
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    "require-trusted-types-for 'script'",
    "trusted-types dompurify",
)
_HEADERS = {
    b"cache-control": b"no-store",
    b"content-security-policy": "; ".join(_POLICY).encode(),
    b"cross-origin-opener-policy": b"same-origin",
    b"cross-origin-resource-policy": b"same-origin",
    b"referrer-policy": b"no-referrer",
    b"x-content-type-options": b"nosniff",
    b"x-dns-prefetch-control": b"off",
}
# With any port, since `ssh -L` can bring the page to another.
_HOSTS = ("127.0.0.1", "localhost", "[::1]")


class Site:
    """An ASGI app. `agent` is served at /agent, and what `about` gives at /about.json."""

    def __init__(self, agent: App, token: str, about: Callable[[], object]) -> None:
        self._agent, self._about = agent, about
        self._authorization = f"Bearer {token}".encode()
        self._files = {
            f"/{file.relative_to(_STATIC).as_posix()}": (_MEDIA_TYPES[file.suffix], file.read_bytes())
            for file in _STATIC.rglob("*")
            if file.suffix in _MEDIA_TYPES
        }
        self._files["/"] = self._files.pop("/index.html")

    async def __call__(self, scope: Message, receive: Receive, send: Send) -> None:
        async def guarded(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*{**dict(message.get("headers", ())), **_HEADERS}.items()]
            await send(message)

        path, headers = scope["path"], dict(scope["headers"])
        if problem := _why_foreign(headers):
            await _answer_json(guarded, 403, {"error": problem})
        elif path in self._files:
            await _answer(guarded, 200, *self._files[path])
        elif path not in ("/agent", "/about.json"):
            await _answer_json(guarded, 404, {"error": "There is no such page."})
        elif not secrets.compare_digest(headers.get(b"authorization", b""), self._authorization):
            await _answer_json(guarded, 401, {"error": "Open the link that midstream web has printed."})
        elif path == "/agent":
            await self._agent(scope, receive, guarded)
        else:
            await _answer_json(guarded, 200, self._about())


def _why_foreign(headers: dict[bytes, bytes]) -> str | None:
    """Another site can make a browser send requests here, and can make its own name resolve to loopback."""
    host = headers.get(b"host", b"").decode("latin-1").lower()
    name, _, port = host.rpartition(":")
    if (name if port.isdigit() else host) not in _HOSTS:
        return "This server answers only at 127.0.0.1 or localhost."
    if headers.get(b"origin", b"").decode("latin-1") not in ("", f"http://{host}"):
        return "This server answers only its own page."
    return None


async def _answer_json(send: Send, status: int, value: object) -> None:
    await _answer(send, status, "application/json", json.dumps(value).encode())


async def _answer(send: Send, status: int, media_type: str, body: bytes) -> None:
    headers = [(b"content-type", media_type.encode()), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})
