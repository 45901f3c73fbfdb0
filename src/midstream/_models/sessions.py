"""One HTTP session for each event loop, closed with its loop. Importing this module imports aiohttp.

A session holds connections and nothing else, no key and no cookie, so every client on a loop shares it.
"""

import asyncio
import atexit
import contextlib
import urllib.request
from collections.abc import AsyncGenerator
from urllib.parse import urlsplit

import aiohttp


class _Connector(aiohttp.TCPConnector):
    def __del__(self, _warnings: object = None) -> None:
        """Nobody has to close it, so there is nothing to warn of."""

    def close_sockets(self) -> None:
        """Once a loop is closed, asyncio has no public way to close its connections."""
        for idle in self._conns.values():
            for protocol, _ in idle:
                with contextlib.suppress(AttributeError):
                    protocol.transport._sock.close()  # type: ignore[union-attr]
                    protocol.transport._sock = None  # type: ignore[union-attr]


_Kept = tuple[aiohttp.ClientSession, _Connector, AsyncGenerator[None, None]]
_sessions: dict[asyncio.AbstractEventLoop, _Kept] = {}


async def session() -> aiohttp.ClientSession:
    loop = asyncio.get_running_loop()
    if loop not in _sessions:
        _abandon(closed_only=True)
        connector = _Connector(limit=0, keepalive_timeout=60)
        created = aiohttp.ClientSession(
            connector=connector,
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=20),
            cookie_jar=aiohttp.DummyCookieJar(),
        )
        keeper = _keep(loop, created)
        _sessions[loop] = created, connector, keeper
        await anext(keeper)
    return _sessions[loop][0]


def proxy_for(url: str) -> str | None:
    """The proxy that the environment names. aiohttp's own lookup would use a thread for every request."""
    address = urlsplit(url)
    proxies = urllib.request.getproxies()
    proxy = proxies.get(address.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(address.netloc.rpartition("@")[2]):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


async def _keep(loop: asyncio.AbstractEventLoop, kept: aiohttp.ClientSession) -> AsyncGenerator[None, None]:
    """A loop closes its generators as it shuts down, which is the only notice of that it gives."""
    try:
        yield
    finally:
        if _sessions.pop(loop, None):
            await kept.close()


@atexit.register
def _abandon(*, closed_only: bool = False) -> None:
    """Let go of the sessions of loops that gave no such notice."""
    for loop in list(_sessions):
        if (loop.is_closed() or not closed_only) and (kept := _sessions.pop(loop, None)):
            kept[0].detach()
            if not loop.is_running():
                kept[1].close_sockets()
