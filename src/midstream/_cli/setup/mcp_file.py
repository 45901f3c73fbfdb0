"""A project's .mcp.json, and the record of what the user has trusted."""

import hashlib
import json
import os
import re
import shlex
from collections.abc import Callable
from pathlib import Path
from typing import Any

from midstream import UsageError
from midstream._cli.setup.project import project_folders
from midstream.gadgets._skills_header import read_markdown

_VARIABLE = re.compile(r"\$\{(?:env:)?([^{}:]+)(?::-((?:[^{}]|\{[^{}]*\})*))?\}")
_FOLDER_VARIABLES = ("workspaceFolder", "CLAUDE_PROJECT_DIR")
_HTTP_TYPES = ("http", "streamable-http", "streamable_http", "streamablehttp")


class McpFile:
    """It is read once, so what is shown, what is trusted and what is started are the same content."""

    def __init__(self, path: Path, private: Path) -> None:
        self.path = Path(os.path.realpath(path.parent), path.name)
        try:
            text = read_markdown(path)
            content = json.loads(text) if text.strip() else {}
        except OSError as error:
            raise UsageError(f"Cannot read {path}: {error.strerror or error}.") from None
        except (ValueError, RecursionError) as error:
            raise UsageError(f"{path} is not valid JSON: {error}.") from None
        tables = (
            content.get("mcpServers", content.get("servers", content)) if isinstance(content, dict) else 0
        )
        if not isinstance(tables, dict):
            raise UsageError(f'{path} must hold an object, such as {{"mcpServers": {{"NAME": {{...}}}}}}.')
        self._tables = {name: table for name, table in tables.items() if _is_enabled(name, table)}
        self._digest = hashlib.sha256(text.encode(errors="backslashreplace")).hexdigest()
        self._record = private / "trusted" / hashlib.sha256(os.fsencode(self.path)).hexdigest()

    @classmethod
    def find(cls, private: Path) -> "McpFile | None":
        """The nearest up to the repository's root, unless it lists no server."""
        path = next(filter(os.path.lexists, (folder / ".mcp.json" for folder in project_folders())), None)
        file = cls(path, private) if path else None
        return file if file and file._tables else None

    @property
    def is_trusted(self) -> bool:
        try:
            return self._record.read_bytes() == self._digest.encode()
        except OSError:
            return False

    def trust(self) -> None:
        try:
            self._record.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._record.touch(mode=0o600)
            self._record.write_bytes(self._digest.encode())
        except OSError as error:
            raise UsageError(f"Cannot record that {self.path} is trusted: {error.strerror}.") from None

    def describe(self) -> list[str]:
        """A line for each server, with all that decides what runs. Variables are named, and not filled in."""
        lines = []
        for name, table in self._tables.items():
            try:
                server = self._server(table, lambda text: text)
            except ValueError as error:
                line = f"{name}: will not be started, since {error}"
            else:
                line = f"{name}: {server.get('url') or shlex.join(server['command'])}"
                if server.get("cwd", self.path.parent) != self.path.parent:
                    line += f" in {server['cwd']}"
                if given := server.get("env") or server.get("headers"):
                    line += f" with {', '.join(f'{key}={value}' for key, value in given.items())}"
            lines.append(line.replace("\n", "\\n"))
        return lines

    def servers(self) -> tuple[dict[str, dict[str, Any]], list[str]]:
        """Each server's keywords, and a message for each that is left out."""
        servers, problems = {}, []
        for name, table in self._tables.items():
            try:
                servers[name] = self._server(table, lambda text: _VARIABLE.sub(self._value, text))
            except ValueError as error:
                problems.append(f"The server {name} in {self.path.name} is left out: {error}.")
        return servers, problems

    def _server(self, table: object, fill: Callable[[str], str]) -> dict[str, Any]:
        def text(key: str, value: object) -> str:
            if not isinstance(value, str | int | float):
                raise ValueError(f"its {key} must be given as text")
            return fill(value) if isinstance(value, str) else json.dumps(value)

        def texts(key: str, values: object) -> dict[str, str]:
            if not isinstance(values, dict | None):
                raise ValueError(f"its {key} must be an object of names and values")
            return {name: text(key, value) for name, value in (values or {}).items()}

        if not isinstance(table, dict) or bool(table.get("command")) == bool(table.get("url")):
            raise ValueError("it must be an object with either a command or a url")
        kind = str(table.get("type") or "").lower()
        if kind not in ("", *(_HTTP_TYPES if table.get("url") else ("stdio",))):
            raise ValueError(f"its type is {kind!r}. Use 'stdio' with a command, or 'http' with a url")
        if table.get("url"):
            return {
                "url": text("url", table["url"]).strip(),
                "headers": texts("headers", table.get("headers")) or None,
            }
        if not isinstance(arguments := table.get("args") or [], list):
            raise ValueError("its args must be a list")
        return {
            "command": [
                text("command", table["command"]).strip(),
                *(text("args", each) for each in arguments),
            ],
            "env": texts("env", table.get("env")) or None,
            "cwd": self.path.parent / text("cwd", table.get("cwd") or "."),
        }

    def _value(self, variable: re.Match[str]) -> str:
        name, default = variable.groups()
        value = str(self.path.parent) if name in _FOLDER_VARIABLES else os.environ.get(name)
        if value is None and default is None:
            raise ValueError(f"the variable {name} is not set. Set it, or write ${{{name}:-default}}")
        return value or _VARIABLE.sub(self._value, default or "")


def _is_enabled(name: str, table: object) -> bool:
    is_off = isinstance(table, dict) and (table.get("disabled") is True or table.get("enabled") is False)
    return not is_off and name != "$schema"
