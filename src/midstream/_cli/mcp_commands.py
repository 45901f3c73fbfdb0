"""`midstream mcp serve`, `login` and `logout`."""

from collections.abc import Mapping
from contextlib import AsyncExitStack
from typing import Any

from midstream import UsageError
from midstream._cli.agent.coding_agent import workspace_here
from midstream._cli.agent.mcp_servers import McpServers
from midstream._cli.approval.rules import read_rules
from midstream._cli.process.lifecycle import Code
from midstream._cli.settings import load_settings
from midstream._cli.text import visible

_COMMAND_GADGETS = ("RunCommand", "ReadCommand", "StopCommand")


async def serve(flags: Mapping[str, Any]) -> Code:
    from midstream.integrations.mcp import serve_stdio

    settings = load_settings(flags)
    workspace = workspace_here(settings, ask_outside=False)
    allowed, denied = read_rules(settings, "allow"), read_rules(settings, "deny")
    for rule in (*allowed, *denied):
        if rule.source.startswith("--") and not rule.path:
            raise UsageError(f"Here {rule.source} takes a path or a glob, and {rule.text!r} is neither.")
    left_out = () if flags["allow_commands"] else _COMMAND_GADGETS
    await serve_stdio([gadget for gadget in workspace if gadget.name not in left_out])
    return Code.DONE


async def login(name: str) -> Code:
    await (await _servers()).login(name)
    print(visible(f"Logged in to {name}."))
    return Code.DONE


async def logout(name: str) -> Code:
    had_tokens = await (await _servers()).logout(name)
    print(visible(f"Deleted the tokens of {name}." if had_tokens else f"There was no login to {name}."))
    return Code.DONE


async def _servers() -> McpServers:
    """Those that have a name. None is started."""

    async def never(file: object) -> bool:
        return False

    servers = McpServers(load_settings({}), AsyncExitStack())
    await servers.add_projects(never)
    return servers
