"""A real PostgreSQL server on a loopback port of its own."""

import os
import shutil
import socket
import subprocess
import tempfile
import uuid
from pathlib import Path

import psycopg
import pytest

_NOBODY = 65_534  # the server refuses to run as root


def _program(name):
    found = shutil.which(name) or next(iter(Path("/usr/lib/postgresql").glob(f"*/bin/{name}")), None)
    if not found and os.environ.get("MIDSTREAM_TEST_STRICT"):
        pytest.fail(f"PostgreSQL's {name} is not on the PATH")
    return os.path.realpath(found or pytest.skip("needs PostgreSQL's server programs"))


class Postgres:
    def __enter__(self):
        self._folder = Path(tempfile.mkdtemp(prefix="midstream-postgres-"))
        if os.geteuid() == 0:
            os.chown(self._folder, _NOBODY, _NOBODY)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self._run("initdb", "--username=midstream", "--auth=trust", "--no-sync", "--encoding=UTF8")
        self.start()
        return self

    def __exit__(self, *error):
        self.stop()
        shutil.rmtree(self._folder)

    def start(self):
        options = f"-h 127.0.0.1 -p {self.port} -k '' -c max_connections=200"
        self._run("pg_ctl", "start", "--wait", "-o", options, "-l", self._folder / "log")

    def stop(self, mode="immediate"):
        self._run("pg_ctl", "stop", "--wait", "-m", mode)

    def new_database(self):
        """The URL of an empty database."""
        name, base = f"test_{uuid.uuid4().hex}", f"postgresql://midstream@127.0.0.1:{self.port}"
        with psycopg.connect(f"{base}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return f"{base}/{name}"

    def _run(self, program, *arguments):
        user = {"user": _NOBODY, "group": _NOBODY, "extra_groups": []} if os.geteuid() == 0 else {}
        command = [_program(program), "-D", self._folder / "data", *arguments]
        done = subprocess.run(command, cwd=self._folder, capture_output=True, text=True, **user)
        assert done.returncode == 0, done.stdout + done.stderr
