"""`midstream web` as a real process, and Chromium to look at its page."""

import json
import os
import select
import shutil
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

from cli.program import PATIENCE

CHROMIUM_FLAGS = [
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-gpu",
    "--disable-quic",
    "--disable-sync",
    "--no-first-run",
]


class Web:
    """A server that has printed its link."""

    def __init__(self, program, *arguments):
        self.process = program.start("web", *arguments)
        assert select.select([self.process.stdout], [], [], PATIENCE)[0]
        self.link = self.process.stdout.readline().decode().strip()
        assert self.link, self.process.stderr.read().decode()
        address = urlsplit(self.link)
        self.host, self.port = address.netloc, address.port
        self.token = address.fragment.removeprefix("token=")

    def request(self, path, body=None, **headers):
        """The status, headers and text of the answer. It has the token unless `authorization` is given."""
        headers = {"authorization": f"Bearer {self.token}", "content-type": "application/json", **headers}
        with closing(HTTPConnection(self.host, timeout=PATIENCE)) as connection:
            connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
            response = connection.getresponse()
            return response.status, response.headers, response.read().decode()

    def stop(self, signal):
        """What it printed on standard error."""
        self.process.send_signal(signal)
        errors = self.process.communicate(timeout=PATIENCE)[1].decode()
        assert "Traceback" not in errors
        return errors


def find_chromium():
    return next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)


def launch_chromium(playwright):
    return playwright.chromium.launch(
        executable_path=find_chromium(),
        args=CHROMIUM_FLAGS,
        chromium_sandbox=os.geteuid() != 0,  # as root, Chromium starts only without it
    )
