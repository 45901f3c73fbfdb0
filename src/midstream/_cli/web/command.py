"""From the flags of `midstream web` to a page that is being served."""

import asyncio
import secrets
import sys
from collections.abc import Iterator, Mapping
from contextlib import AsyncExitStack, aclosing, contextmanager
from pathlib import Path
from typing import Any

from midstream import UsageError
from midstream._cli.chat.saved import Chats
from midstream._cli.chat.undo import checkpoints_here
from midstream._cli.folders import private_folder
from midstream._cli.process.lifecycle import Code, warn
from midstream._cli.process.logs import Log
from midstream._cli.settings import load_schema, model_of
from midstream._cli.web.agents import coding_agent, own_agent
from midstream._cli.web.app import OwnersApp
from midstream._cli.web.server import HOST, listen, serving
from midstream._cli.web.site import Site
from midstream.integrations.ag_ui import Caller

_FOR_ANY_AGENT = ("source", "port", "model", "schema", "verbose")
_MAX_REQUEST_BYTES = 50_000_000
# Below the ports that systems give to outgoing connections.
_PORTS = range(20_000, 30_000)


async def serve(flags: Mapping[str, Any], typed: Mapping[str, str]) -> Code:
    """`typed` has the spelling of each flag that was on the command line, and not in a variable."""
    output = sys.stdout  # the coding agent sends what gadgets print elsewhere
    schema = None if flags["schema"] is None else load_schema(flags["schema"])
    async with AsyncExitStack() as stack:
        log = Log(warn, verbose=flags["verbose"])
        stack.enter_context(log.attached())
        if flags["source"] is None:
            served = await stack.enter_async_context(coding_agent(flags))
        else:
            if unused := next((flag for name, flag in typed.items() if name not in _FOR_ANY_AGENT), None):
                raise UsageError(f"{unused} is for the coding agent. Set up your own agent in its file.")
            served = own_agent(flags["source"], flags["model"] if "model" in typed else None)
        model = model_of(served.agent).name

        tokens = private_folder("web")
        chats = await stack.enter_async_context(aclosing(Chats(served.name)))
        owner = chats.owner
        await chats.store.conversations(owner, limit=1)  # so that a damaged file is reported now
        # An agent keeps its port, and so its tabs and bookmarks, from one start to the next.
        listener = stack.enter_context(listen(flags["port"], _PORTS[int(owner, 16) % len(_PORTS)]))
        port = listener.getsockname()[1]
        token = stack.enter_context(_token(tokens / f"{owner}-{port}.token"))

        def about() -> dict[str, str | None]:
            progress = log.progress.getMessage() if log.progress else None
            return {"name": served.name, "model": model, "progress": progress}

        app = OwnersApp(
            served.agent,
            store=chats.store,
            authenticate=lambda scope: Caller(owner),  # Site has checked the token
            output=schema,
            describe=served.describe,
            max_request_bytes=_MAX_REQUEST_BYTES,
        )
        if flags["source"] is None:
            app.checkpoints = await stack.enter_async_context(aclosing(checkpoints_here()))
        stack.push_async_callback(_finish_calls, app)
        server = await stack.enter_async_context(serving(Site(app, token, about), listener))
        print(f"http://{HOST}:{port}/#token={token}", file=output, flush=True)
        warn("Open that link. Whoever has it can use the agent as you. Ctrl-C stops the server.")
        await asyncio.shield(server)
    return Code.DONE


@contextmanager
def _token(file: Path) -> Iterator[str]:
    """A new one at each start, unless the last server was killed: its tabs then go on where they were."""
    token = (file.read_bytes().hex() if file.exists() else "") or secrets.token_hex(24)
    file.touch(0o600)
    file.write_bytes(bytes.fromhex(token))
    try:
        yield token
    finally:
        file.unlink(missing_ok=True)


async def _finish_calls(app: OwnersApp) -> None:
    hint = "Letting the running calls finish. Ctrl-C again stops them."
    reminder = asyncio.get_running_loop().call_later(0.5, warn, hint)
    try:
        await app.aclose()
    finally:
        reminder.cancel()
