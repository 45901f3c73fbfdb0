"""Temporal's development server, from `temporal` on PATH, on loopback ports of its own."""

import fcntl
import os
import socket
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path

# Tests stop their workers all the time. By default, a task that one of them took along waits ten seconds.
PROMPT = [
    "frontend.enableCancelWorkerPollsOnShutdown=true",
    'history.defaultWorkflowTaskTimeout="2s"',
    'history.workflowIdReuseMinimalInterval="0s"',
]


@contextmanager
def dev_server(*settings):
    """Gives the address."""
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        port, http, metrics = (listener.getsockname()[1] for listener in listeners)
    ports = [f"--port={port}", f"--http-port={http}", f"--metrics-port={metrics}"]
    command = ["temporal", "server", "start-dev", "--headless", "--ip=127.0.0.1", "--log-level=never", *ports]
    command += (f"--dynamic-config-value={setting}" for setting in settings)
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as server:
        try:
            # It prints its address once it serves.
            if not any(f":{port}" in line for line in server.stdout):
                raise RuntimeError(f"{' '.join(command)} ended with the status {server.wait()}.")
            yield f"127.0.0.1:{port}"
        finally:
            server.kill()


@contextmanager
def shared_server(folder):
    """One server for all the processes that name this folder. It ends when the last has left, or died."""
    with (folder / "temporal-users").open("a") as users:
        fcntl.flock(users, fcntl.LOCK_SH)
        with (folder / "temporal-address").open("a+") as note:
            fcntl.flock(note, fcntl.LOCK_EX)
            note.seek(0)
            if not (address := note.read()):
                note.write(address := subprocess.check_output([sys.executable, __file__, folder], text=True))
        if not address:
            raise RuntimeError("Temporal's development server did not start.")
        yield address


def _keep_server(folder):
    with (folder / "temporal-users").open("a") as users, dev_server(*PROMPT) as address:
        os.write(1, address.encode())
        os.close(1)
        fcntl.flock(users, fcntl.LOCK_EX)
        (folder / "temporal-address").write_text("")


if __name__ == "__main__" and not os.fork():  # so that it can outlive the process that began it
    _keep_server(Path(sys.argv[1]))
