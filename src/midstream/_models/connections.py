"""One pool of connections for each event loop, closed with its loop. Importing this imports aiohttp.

A pool holds no key and no cookie, so every client on a loop shares it.
"""

import asyncio
import atexit
import contextlib
import urllib.request
from collections.abc import AsyncGenerator
from urllib.parse import urlsplit

import aiohttp

_TIMEOUT = aiohttp.ClientTimeout(total=None, sock_connect=20)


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


_pools: dict[asyncio.AbstractEventLoop, tuple[_Connector, AsyncGenerator[None, None]]] = {}


async def post(url: str, body: bytes, headers: dict[str, str], proxy: str | None) -> aiohttp.ClientResponse:
    """The response, with its body unread. It outlives the session, which is cheap and owns nothing."""
    loop = asyncio.get_running_loop()
    if loop not in _pools:
        _close_abandoned()
        _pools[loop] = _Connector(limit=0, keepalive_timeout=60), _keep(loop)
        await anext(_pools[loop][1])
    async with aiohttp.ClientSession(
        connector=_pools[loop][0],
        connector_owner=False,
        timeout=_TIMEOUT,
        cookie_jar=aiohttp.DummyCookieJar(),
    ) as session:
        return await session.post(url, data=body, headers=headers, proxy=proxy, allow_redirects=False)


def proxy_for(url: str) -> str | None:
    """The proxy that the environment names. aiohttp's own lookup would use a thread for every request."""
    address = urlsplit(url)
    proxies = urllib.request.getproxies()
    proxy = proxies.get(address.scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(address.netloc.rpartition("@")[2]):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


async def _keep(loop: asyncio.AbstractEventLoop) -> AsyncGenerator[None, None]:
    """A loop closes its generators as it shuts down, which is the only notice of that it gives."""
    try:
        yield
    finally:
        if pool := _pools.pop(loop, None):
            await pool[0].close()


def _close_abandoned(*, exiting: bool = False) -> None:
    """Close the pools of loops that gave no such notice."""
    for loop in list(_pools):
        if (loop.is_closed() or (exiting and not loop.is_running())) and (pool := _pools.pop(loop, None)):
            pool[0].close_sockets()
            with contextlib.suppress(StopIteration):  # or its finalizer asks the loop, which will never run
                pool[1].aclose().send(None)


atexit.register(_close_abandoned, exiting=True)
