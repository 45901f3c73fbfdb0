"""Temporal's development server, from `temporal` on PATH, on loopback ports of its own."""

import socket
import subprocess
from contextlib import ExitStack, contextmanager


@contextmanager
def dev_server(*flags):
    """Gives the address."""
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        port, http, metrics = (listener.getsockname()[1] for listener in listeners)
    ports = [f"--port={port}", f"--http-port={http}", f"--metrics-port={metrics}"]
    command = ["temporal", "server", "start-dev", "--headless", "--ip=127.0.0.1", "--log-level=never", *ports]
    with subprocess.Popen([*command, *flags], stdout=subprocess.PIPE, text=True) as server:
        try:
            # It prints its address once it serves.
            if not any(f":{port}" in line for line in server.stdout):
                raise RuntimeError(f"{' '.join(command)} ended with the status {server.wait()}.")
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()
