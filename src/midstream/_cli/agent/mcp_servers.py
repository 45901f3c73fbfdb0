"""MCP, both ways. It is an extra, so it is imported only when it is used."""

from contextlib import AsyncExitStack, chdir
from itertools import count
from pathlib import Path
from typing import Any

from midstream import Gadget
from midstream._cli.process.lifecycle import Code
from midstream._cli.settings import McpServer, config_path
from midstream.gadgets import Workspace


async def connected(
    prefix: str | None, server: McpServer, connections: AsyncExitStack, *, taken: set[str]
) -> list[Gadget]:
    """The server's tools. Each asks first, whatever the server says of it, and gives way on a taken name."""
    from midstream.integrations.mcp import connect

    given = {"prefix": prefix, "env": server.env, "headers": server.headers, "timeout": server.timeout}
    options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    # `python -m` and `npx` take code from the folder that they start in.
    with chdir(Path() if server.in_working_directory or server.url else config_path().parent):
        tools = await connections.enter_async_context(connect(server.url or list(server.command), **options))
    gadgets, used = [], taken | {tool.name for tool in tools}
    for tool in tools:
        spares = (f"{tool.name[:60]}_{number}" for number in count(2))
        name = next(spare for spare in spares if spare not in used) if tool.name in taken else tool.name
        used.add(name)
        gadgets.append(tool.with_options(name=name, needs_approval=True))
    return gadgets


async def serve(*, allow_commands: bool, sandbox: bool, network: bool) -> Code:
    from midstream.integrations.mcp import serve_stdio

    workspace = Workspace(Path.cwd(), sandbox=sandbox, network=network)
    await serve_stdio(
        [gadget for gadget in workspace if allow_commands or gadget is not workspace.RunCommand]
    )
    return Code.DONE
