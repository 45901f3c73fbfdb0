"""The MCP servers of the config, the flags and the project. MCP is imported only if there is one."""

import asyncio
import os
import shlex
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from midstream import MidstreamError, UsageError
from midstream._cli.folders import config_path, data_folder
from midstream._cli.process.lifecycle import warn
from midstream._cli.settings import McpServer, Settings, is_url
from midstream._cli.setup import McpFile
from midstream._cli.text import nearest

if TYPE_CHECKING:
    from midstream.integrations.mcp import Connection, OAuth

TrustQuestion = Callable[[McpFile], Awaitable[bool]]


@dataclass
class _Listed:
    server: McpServer
    origin: Literal["config", "flag", "project"]
    prefix: str | None
    folder: Path | None = None
    oauth: "OAuth | None" = None


class McpServers:
    """By name: that of its table or, for a flag, the command or URL itself."""

    def __init__(self, settings: Settings, stack: AsyncExitStack) -> None:
        self.connections: dict[str, Connection] = {}
        self.problems: dict[str, str] = {}  # why each of the others is not connected
        self._stack, self._files = stack, list[Path]()
        self._listed = {
            name: _Listed(server, "config", name) for name, server in (settings.mcp or {}).items()
        }
        for text in settings.servers:
            if text.lower().endswith(".json") and not is_url(text) and _is_one_path(text):
                self._add_file(McpFile(Path(text), data_folder()), "flag")
                self._files.append(Path(text).resolve())
            else:
                self._listed[text] = _Listed(_server_of_flag(text), "flag", None)

    async def start(self, trusts: TrustQuestion | None, *, is_chat: bool) -> None:
        await self.add_projects(trusts)
        outcomes = await asyncio.gather(*map(self._connect, self._listed), return_exceptions=True)
        # The tools keep one order however the servers raced, so that providers' caches hit.
        self.connections = {name: self.connections[name] for name in self._listed if name in self.connections}
        for (name, listed), error in zip(self._listed.items(), outcomes, strict=True):
            if error is None:
                continue
            is_needed = listed.origin == "flag" or (listed.origin == "config" and not is_chat)
            if is_needed or not isinstance(error, MidstreamError):
                raise error
            self.problems[name] = str(error)
            warn(f"Going on without the MCP server {name}. {error}")

    async def add_projects(self, trusts: TrustQuestion | None) -> None:
        """List the servers of the project's .mcp.json, if a person has trusted that very content."""
        try:
            file = McpFile.find(data_folder())
            if file is None or file.path.resolve() in self._files:
                return
            if trusts is None:
                name = shlex.quote(os.path.relpath(file.path))
                warn(f"To start this project's MCP servers, add --mcp {name}.")
            elif file.is_trusted or await trusts(file):
                file.trust()
                self._add_file(file, "project")
        except (UsageError, OSError) as error:
            warn(str(error))

    async def login(self, name: str) -> None:
        url, oauth = self._oauth(name)
        await oauth.login(url)

    async def logout(self, name: str) -> bool:
        """Whether there were tokens to delete."""
        url, oauth = self._oauth(name)
        return await oauth.logout(url)

    async def retry(self, name: str) -> None:
        if name in self.problems:
            await self._connect(name)
            del self.problems[name]

    def _add_file(self, file: McpFile, origin: Literal["flag", "project"]) -> None:
        """The user's own config wins a name."""
        servers, problems = file.servers()
        for problem in problems:
            warn(problem)
        for name, keywords in servers.items():
            folder = keywords.pop("cwd", None)
            self._listed.setdefault(name, _Listed(McpServer(**keywords), origin, name, folder))

    async def _connect(self, name: str) -> None:
        from midstream.integrations.mcp import LoginRequired, connect

        server, prefix = self._listed[name].server, self._listed[name].prefix
        given: dict[str, Any] = {"env": server.env, "headers": server.headers, "timeout": server.timeout}
        if not server.url:  # `python -m` and `npx` take code from the folder that they start in
            usual = Path.cwd() if server.in_working_directory else config_path().parent
            given["cwd"] = self._listed[name].folder or usual
        elif "authorization" not in map(str.lower, server.headers or ()):
            given["auth"] = self._oauth(name)[1]
        options = {key: value for key, value in given.items() if value is not None}
        try:
            connecting = connect(server.url or list(server.command), prefix=prefix, **options)
            self.connections[name] = await self._stack.enter_async_context(connecting)
        except LoginRequired:
            raise MidstreamError(f"{name} needs a login: midstream mcp login {shlex.quote(name)}") from None

    def _oauth(self, name: str) -> "tuple[str, OAuth]":
        from midstream.integrations.mcp import OAuth

        listed = self._listed.get(name) or (
            _Listed(McpServer(url=name), "flag", None) if is_url(name) else None
        )
        if listed is None:
            others = (
                nearest(name, self._listed) if self._listed else "Give its URL, or its name in the config."
            )
            raise UsageError(f"There is no MCP server {name!r}. {others}")
        if not listed.server.url:
            raise UsageError(f"{name} is a command, and only a server with a URL has a login.")
        listed.oauth = listed.oauth or OAuth(interactive=False, **(listed.server.oauth or {}))
        return listed.server.url, listed.oauth


def _is_one_path(text: str) -> bool:
    """And not a command, such as `server --config a.json`."""
    return len(text.split()) == 1 or Path(text).is_file()


def _server_of_flag(text: str) -> McpServer:
    try:
        if not text.strip():
            raise ValueError("it is empty")
        return (
            McpServer(url=text) if is_url(text) else McpServer(shlex.split(text), in_working_directory=True)
        )
    except ValueError as error:
        raise UsageError(f"The command after --mcp cannot be read: {error}.") from None
