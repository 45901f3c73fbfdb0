"""What the user has asked for: flags, then variables, then the config file, and the files that they name."""

import json
import os
import re
import tomllib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from midstream import (
    Agent,
    AuthenticationError,
    Image,
    Midstream,
    MidstreamError,
    ModelInfo,
    UsageError,
    model_catalog,
)
from midstream._cli.folders import config_path
from midstream._cli.key_command import KeyCommand
from midstream._cli.text import nearest, openable, read_file

# For the type of a field below: what TOML must give, and how to ask for it.
_KINDS: Mapping[Any, tuple[Any, str]] = {
    str | None: (str, "a string"),
    int | None: (int, "a whole number"),
    float | None: (int | float, "a number"),
    str | int | None: (str | int, 'an effort such as "low", or a number of tokens'),
    bool: (bool, "true or false"),
    Sequence[str]: (list, 'a list of strings, such as ["one", "two"]'),
    Mapping[str, Any] | None: (dict, "a table"),
}
_EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max", "default")
_LISTS = ("gadgets", "allow", "deny", "pass_env")
_OAUTH_KEYS = ("client_id", "client_secret", "issuer", "scopes", "redirect_uri")
_AGENT_OPTIONS = ("protocol", "max_steps", "max_cost", "reasoning", "context_window", "fallbacks")


@dataclass(frozen=True)
class McpServer:
    """The keys of an `[mcp.NAME]` table."""

    command: Sequence[str] = ()
    url: str | None = None
    env: Mapping[str, Any] | None = None
    headers: Mapping[str, Any] | None = None
    timeout: float | None = None
    oauth: Mapping[str, Any] | None = field(default=None, repr=False)
    in_working_directory: bool = False


@dataclass(frozen=True)
class Config:
    """The keys of the config file."""

    model: str | None = None
    system: str | None = None
    protocol: str | None = None
    max_steps: int | None = None
    max_cost: float | None = None
    reasoning: str | int | None = None
    context_window: int | None = None
    fallbacks: Sequence[str] = ()
    base_url: str | None = None
    headers: Mapping[str, Any] | None = field(default=None, repr=False)
    api_key_command: Sequence[str] = ()
    allow: Sequence[str] = ()
    deny: Sequence[str] = ()
    pass_env: Sequence[str] = ()
    sandbox: bool = False
    network: bool = False
    scripts: bool = False
    gadgets: Sequence[str] = ()
    mcp: Mapping[str, Any] | None = None

    def agent(self) -> Agent:
        options = {name: value for name in _AGENT_OPTIONS if (value := getattr(self, name)) is not None}
        return Agent(self.model, system_prompt=self.system, summarize=True, **options)


@dataclass(frozen=True)
class Settings(Config):
    """The config with the flags laid over it, and the flags that have no key."""

    file: Config = field(default_factory=Config)
    servers: Sequence[str] = ()
    yes: bool = False
    plan: bool = False
    fail_on_deny: bool = False
    as_json: bool = False
    verbose: bool = False

    async def connected_agent(self, model: str | None, **client_options: Any) -> Agent:
        """The agent on this model, or else on the default. Its `model` is a full name."""
        name = _full_name(model or self.model or model_catalog().default)
        configured = _full_name(self.file.model) or name
        for written in (*self.fallbacks, *([name] if name and name == self.file.model else [])):
            _check_model(written)
        is_gateway = self.base_url and self.api_key_command  # it stands for every provider, with its own key
        if _provider(name) != "local" and (is_gateway or _provider(name) == _provider(configured)):
            client_options |= {"base_url": self.base_url, "headers": self.headers}
            if not is_gateway and (self.base_url or self.headers or self.api_key_command):
                client_options["provider"] = _provider(configured) or None
            if self.api_key_command:
                client_options["api_key"] = key = KeyCommand(self.api_key_command, config_path()).key
                await key()  # a failure here can name its cause, and in a run it cannot
        agent = self.agent().with_options(model=name, client=Midstream(**client_options))
        # A chat on a private model must not fall back on the providers that stand in for another.
        return agent if name == configured else agent.with_options(context_window=None, fallbacks=())


def model_of(agent: Agent) -> ModelInfo:
    """Raises for a missing key or an unknown name, which is better said before anything is typed."""
    if agent.model is None or isinstance(agent.model, str):
        return (agent.client or Midstream).model(agent.model).info
    return agent.model.info


def is_embedded(agent: Agent) -> bool:
    return _provider(str(agent.model)) == "local"


def _full_name(model: str | None) -> str | None:
    return model and model_catalog().aliases.get(model.strip().lower(), model)


def _provider(model: str | None) -> str:
    """Of `openai-chat:` too, it is `openai`."""
    return re.split("[:-]", (model or "").strip().lower())[0]


def _check_model(name: str) -> None:
    """A run would refuse a wrong name too, but could not say where it was written."""
    if _provider(_full_name(name)) not in ("local", *model_catalog().providers_with_keys):
        try:
            with suppress(AuthenticationError):
                Midstream.model(name)
        except UsageError as error:
            raise UsageError(f"{config_path()}: {error}") from None


def load_settings(flags: Mapping[str, Any]) -> Settings:
    """`flags` hold the variables too. They replace the file's values, but add to its lists."""
    file = _read_config(config_path())
    given = {key.name: flags[key.name] for key in fields(Settings) if flags.get(key.name) is not None}
    lists = {key: (*getattr(file, key), *given.get(key, ())) for key in _LISTS}
    if "reasoning" in given:
        given["reasoning"] = parse_reasoning(given["reasoning"])
    return Settings(**{**vars(file), **given, **lists}, file=file)


def parse_reasoning(text: str) -> str | int:
    """An effort, or a number of tokens."""
    effort = text.strip().lower()
    if re.fullmatch("[0-9]{1,9}", effort):
        return int(effort)
    if effort not in _EFFORTS:
        raise UsageError(f"reasoning cannot be {text!r}. {nearest(effort, _EFFORTS)}")
    return effort


def _server_of_table(name: str, table: object) -> McpServer:
    try:
        server = McpServer(**_checked(table, McpServer)) if isinstance(table, dict) else McpServer()
        if bool(server.command) == bool(server.url):
            raise UsageError("It must be a table with either a command or a url.")
        if key := next((key for key in server.oauth or () if key not in _OAUTH_KEYS), None):
            raise UsageError(f"oauth has no key {key!r}. {nearest(key, _OAUTH_KEYS)}")
    except UsageError as error:
        raise UsageError(f"[mcp.{name}]: {error}") from None
    return server


def is_url(text: str) -> bool:
    return text.lower().startswith(("http://", "https://"))


def _read_config(path: Path) -> Config:
    text = read_file(path) if os.path.lexists(path) else ""
    try:
        config = Config(**_checked(tomllib.loads(text), Config))
        config.agent()
        Midstream(base_url=config.base_url, headers=config.headers)
        effort = parse_reasoning(config.reasoning) if isinstance(config.reasoning, str) else config.reasoning
        servers = {name: _server_of_table(name, table) for name, table in (config.mcp or {}).items()}
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path} is not valid TOML: {error}.") from None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    # Beside the config file, so that the working directory never decides what is loaded.
    gadgets = [
        str(path.parent / os.path.expanduser(source)) if names_a_file(source) else source  # noqa: PTH111
        for source in config.gadgets
    ]
    return replace(config, reasoning=effort, mcp=servers, gadgets=gadgets)


def names_a_file(source: str) -> bool:
    return bool(re.search(r"\.py(:\w+)?$|[/\\]", source, re.IGNORECASE))


def _checked(table: dict[str, Any], shape: type[Config | McpServer]) -> dict[str, Any]:
    keys = {key.name: _KINDS[key.type] for key in fields(shape)}
    values: dict[str, Any] = {}
    for written, value in table.items():
        key = written.lower().replace("-", "_")
        if key not in keys:
            raise UsageError(f"There is no key {written!r}. {nearest(written, keys)}")
        if key in values:
            raise UsageError(f"{key} is given twice. Keep one.")
        kind, wanted = keys[key]
        if not isinstance(value, kind) or (kind is list and not all(isinstance(v, str) for v in value)):
            raise UsageError(f"{written} must be {wanted}.")
        values[key] = value
    return values


def load_schema(name: str) -> dict[str, Any]:
    text = read_file(Path(name))
    try:
        schema = json.loads(text)
        if not isinstance(schema, dict):
            raise UsageError('It must hold a JSON Schema object, such as {"type": "string"}.')
        Agent().run("Never started: this only checks the schema.", output=schema)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name} is not valid JSON: {error}.") from None
    except MidstreamError as error:
        raise UsageError(f"{name}: {error}") from None
    return schema


def load_image(name: str) -> Image:
    return Image(name) if is_url(name) else Image.from_file(openable(os.path.expanduser(name)))  # noqa: PTH111
