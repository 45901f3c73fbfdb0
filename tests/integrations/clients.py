"""The official TypeScript clients, each in a Node process that a script beside this file drives."""

import asyncio
import json
import shutil
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

from support.shared import missing

PACKAGES = ["@ag-ui/client@1.0.5", "ai@7.1.5", "zod@4.6.7"]


def install(folder):
    if not (shutil.which("node") and shutil.which("npm")):
        missing("Node is not installed")
    if int(subprocess.check_output(["node", "--version"], text=True)[1:].partition(".")[0]) < 22:
        missing("The AI SDK needs Node 22")
    flags = ["--prefix", folder, "--no-package-lock", "--ignore-scripts", "--no-audit"]
    if subprocess.run(["npm", "install", *flags, *PACKAGES], capture_output=True).returncode:
        missing(f"npm could not install {', '.join(PACKAGES)}")
    return folder / "node_modules"


@asynccontextmanager
async def driven(script, node_modules):
    """Gives a function that sends it a line, and gives its answer. It must print no warning."""
    pipe = subprocess.PIPE
    node = await asyncio.create_subprocess_exec(
        "node",
        Path(__file__).with_name(script),
        node_modules,
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
        limit=2**24,
    )

    async def tell(**line):
        node.stdin.write(json.dumps(line).encode() + b"\n")
        return json.loads(await node.stdout.readline() or "null")

    try:
        yield tell
    finally:
        if node.returncode is None:
            node.kill()
        _, complaints = await node.communicate()
        assert complaints.decode() == ""
