"""An ASGI app on a loopback port, for as long as a block lasts."""

import asyncio
import os
import socket
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress

import uvicorn

from midstream import UsageError
from midstream._cli.web.site import App

HOST = "127.0.0.1"


def listen(port: int | None, usual_port: int) -> socket.socket:
    """On `port` if it is given. Otherwise on the usual one, or on any if that is taken."""
    if port is None:
        with suppress(OSError):
            return socket.create_server((HOST, usual_port))
    try:
        return socket.create_server((HOST, port or 0))
    except OSError as error:
        cause = os.strerror(error.errno or 0)
        raise UsageError(f"Cannot listen on port {port}: {cause}. Give another --port, or none.") from None


class _Server(uvicorn.Server):
    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        """The command line has its own handlers, which cancel the command."""
        yield


@asynccontextmanager
async def serving(app: App, listener: socket.socket) -> AsyncIterator["asyncio.Task[None]"]:
    config = uvicorn.Config(app, lifespan="off", ws="none", proxy_headers=False, log_config=None)
    server = _Server(config)
    task = asyncio.create_task(server.serve([listener]))
    try:
        yield task
    finally:
        server.should_exit = True
        while not task.done():
            # Uvicorn waits for each response to end, and a reply's stream would go on with its run.
            for connection in list(server.server_state.connections):
                connection.transport.abort()
            await asyncio.wait([task], timeout=0.1)
