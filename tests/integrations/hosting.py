"""An ASGI app under uvicorn, on a loopback port of its own."""

import asyncio
import socket
from contextlib import asynccontextmanager

import uvicorn


class _Server(uvicorn.Server):
    def __init__(self, config):
        super().__init__(config)
        self.ready = asyncio.Event()

    async def startup(self, sockets=None):
        await super().startup(sockets)
        self.ready.set()


@asynccontextmanager
async def hosted(app, lifespan="on"):
    """Gives the root URL."""
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = _Server(uvicorn.Config(app, log_config=None, lifespan=lifespan, timeout_graceful_shutdown=5))
        serving = asyncio.create_task(server.serve([listener]))
        await asyncio.wait_for(server.ready.wait(), 10)
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            await serving
