"""The MCP servers' prompts, as slash commands such as /github:review."""

import re
import shlex
from contextlib import suppress
from typing import TYPE_CHECKING

from midstream import MidstreamError, UsageError
from midstream._cli.agent.mcp_servers import McpServers
from midstream._cli.chat.mentions import Part

if TYPE_CHECKING:
    from mcp.types import Prompt


class McpPrompts:
    def __init__(self, servers: McpServers) -> None:
        self._servers = servers
        self._prompts: dict[str, tuple[str, Prompt]] = {}  # by command, each with its server's name

    def names(self, server: str | None = None) -> list[str]:
        return [name for name, (its, _) in self._prompts.items() if server in (None, its)]

    def help(self) -> list[tuple[str, str]]:
        return [
            (_usage(name, prompt), prompt.description or "") for name, (_, prompt) in self._prompts.items()
        ]

    async def refresh(self) -> None:
        prompts = {}
        for server, connection in self._servers.connections.items():
            # A server of --mcp is known by its command or URL, which is no name to type.
            label = server if re.fullmatch(r"[\w.-]+", server) else connection.name or "mcp"
            with suppress(MidstreamError):  # /mcp shows that it is down
                for prompt in await connection.prompts():
                    prompts[re.sub(r"[^\w:.-]+", "-", f"{label}:{prompt.name}").lower()] = server, prompt
        self._prompts = {f"/{name}": found for name, found in prompts.items()}

    async def expand(self, name: str, text: str) -> list[Part]:
        server, prompt = self._prompts[name]
        return list(
            await self._servers.connections[server].get_prompt(prompt.name, _arguments(name, prompt, text))
        )


def _arguments(name: str, prompt: "Prompt", text: str) -> dict[str, str]:
    """Words are NAME=VALUE, or else fill the others in order, and the last takes all that remain."""
    wanted = [argument.name for argument in prompt.arguments or ()]
    try:
        words = [text] if len(wanted) == 1 and text else shlex.split(text)
    except ValueError:  # an apostrophe
        words = text.split()
    pairs = [word.partition("=") for word in words]
    given = {key: value for key, equals, value in pairs if equals and key in wanted}
    rest = ["".join(pair) for pair in pairs if not (pair[1] and pair[0] in wanted)]
    unfilled = [key for key in wanted if key not in given]
    if len(rest) > len(unfilled) > 0:
        rest[len(unfilled) - 1 :] = [" ".join(rest[len(unfilled) - 1 :])]
    given |= zip(unfilled, rest, strict=False)
    is_missing = any(argument.required and argument.name not in given for argument in prompt.arguments or ())
    if is_missing or len(rest) > len(unfilled):
        raise UsageError(f"Write it as: {_usage(name, prompt)}")
    return given


def _usage(name: str, prompt: "Prompt") -> str:
    arguments = (a.name.upper() if a.required else f"[{a.name.upper()}]" for a in prompt.arguments or ())
    return " ".join((name, *arguments))
