"""From a model's name to a model: aliases, prefixes, keys and base URLs."""

import time
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache, lru_cache
from importlib import import_module
from importlib.util import find_spec
from urllib.parse import SplitResult, urlsplit

from midstream._core.checks import check_kind
from midstream._core.credentials import PROVIDER_KEY_VARIABLES
from midstream._core.errors import UsageError, did_you_mean
from midstream._core.model import Model, ModelInfo
from midstream._core.usage import Usage
from midstream._models.authorization import PADDING, Credentials
from midstream._models.families import DEFAULTS, GPT_4O_ENDS, UNKNOWN, UNKNOWN_GPT, Family, family_of
from midstream._models.hosts import HOSTS, Host, Target, address, first_setting, refuse_diversion
from midstream._models.keys import Keyring, is_home
from midstream._models.prices import Charge, known_context_window
from midstream._models.routes import Route, Routes
from midstream._models.transport import HttpModel, Timeouts
from midstream._models.wire import Wire, log

# The newest models that the price library knows: cost, `max_cost` and compaction all depend on it.
ALIASES = {
    "haiku": "anthropic:claude-haiku-5-5",
    "sonnet": "anthropic:claude-sonnet-5-6",
    "opus": "anthropic:claude-opus-5-6",
    "gpt4o": "openai:gpt-4o",
    "gpt5": "openai:gpt-5.6-sol",
    "flash": "gemini:gemini-flash-latest",
    "pro": "gemini:gemini-pro-latest",
}
# What answers for an alias whose model is being shut down, at about the same price.
SUCCESSORS = {"gpt4o": "openai:gpt-5.6-terra"}
if time.strftime("%Y-%m-%d", time.gmtime()) >= GPT_4O_ENDS:
    ALIASES["gpt4o"] = SUCCESSORS["gpt4o"]

_PREFIXES = [*HOSTS, "openai-chat", "openai-responses", "local"]


@cache
def _wire(name: str) -> Wire:
    """Imported when it is first needed, since most programs speak only one."""
    wire: Wire = import_module(f"midstream._models.{name}").WIRE
    return wire


def providers_with_keys() -> dict[str, bool]:
    """For each provider, whether the environment holds a key for it."""
    return {name: _has_key(name) for name in HOSTS}


def default_model() -> str:
    """The model to use when none is named."""
    if named := first_setting("MIDSTREAM_MODEL")[0]:
        return named
    for provider, alias in DEFAULTS.items():
        if _has_key(provider):
            return ALIASES[alias]
    if find_spec("xllamacpp"):
        return "local"
    raise UsageError(
        "No model is named and no key is set. Set ANTHROPIC_API_KEY, OPENAI_API_KEY or GEMINI_API_KEY; or "
        "name a model, such as MIDSTREAM_MODEL=ollama:qwen3:8b; or install the embedded one with "
        'pip install ".[local]" in a checkout.'
    )


class Access:
    """A client's way to its models. What it was not given is read from the environment at each lookup."""

    def __init__(self, keyring: Keyring, timeouts: Timeouts) -> None:
        self._keyring = keyring
        self._timeouts = timeouts
        # A model is kept for what it learns: its proxy, its route, and what its server refuses.
        self._kept_model = lru_cache(maxsize=64)(self._http_model)

    def expect(self, names: Iterable[object]) -> None:
        """Note the models that an agent names, so that a doubt about a key shows before any request."""
        for name in names if self._keyring.is_unclear or self._keyring.base_url else ():
            with suppress(UsageError):  # The run reports a wrong name.
                prefix, model = _split(name.strip(PADDING)) if isinstance(name, str) else ("local", "")
                if prefix != "local":
                    self._keyring.expect(prefix.partition("-")[0], family_of(model).maker)

    def described_model(self, name: str | None, like: str | None) -> Model:
        """The model with its window filled in, which costs the import of the price library."""
        check_kind("A model's name", name, str | None, "a string")
        check_kind("like", like, str | None, "a model's name")
        model = self.model(name, None if like is None else _bare(like))
        if isinstance(model, HttpModel) and not model.info.context_window:
            model.info = replace(model.info, context_window=known_context_window(model.info))
        return model

    def model(self, name: str | None, like: str | None = None) -> Model:
        name = (self._default() if name is None else name).strip(PADDING)
        if like and family_of(like).maker and ":" not in name and name.lower() not in ALIASES:
            name = f"{family_of(like).maker}:{name}"
        prefix, model = _split(name)
        if name.lower() in SUCCESSORS and successor_of(name) is None:
            _warn_of_successor(name.lower())
        if prefix == "local":
            from midstream._models.local import local_model

            return local_model(model or None)
        provider, _, named_wire = prefix.partition("-")
        host, family = HOSTS[provider], family_of(like or model)
        # A cloud serves each maker's models on that maker's wire.
        wire = named_wire or (HOSTS[family.maker] if family.maker and not host.base_url else host).wire
        keyring = self._keyring
        base_url = keyring.base_url if keyring.is_for(provider) else None
        if base_url is None:
            refuse_diversion(provider)
        url, official = address(host, wire, base_url)
        credentials = keyring.credentials(host, wire, url, family.maker, _wire(wire).key_header)
        if official and provider != "ollama":
            keyring.require_key(credentials, host, wire, url, f"{prefix}:{model}")
        family = UNKNOWN_GPT if family is UNKNOWN and official and provider == "openai" else family
        wires = (wire,) if named_wire else _wires(wire, host, family, official)
        server = provider if official and host.base_url else f"{provider}@{url.hostname}"
        target = Target(model, host, family if host.schemas else family._replace(schemas="never"), server)
        return self._kept_model(target, like, wires, url, official, credentials)

    def _http_model(
        self,
        target: Target,
        like: str | None,
        wires: tuple[str, ...],
        url: SplitResult,
        official: bool,
        credentials: Credentials,
    ) -> HttpModel:
        host = target.host
        routes = [
            Route(_wire(wire), target._replace(origin=f"{wire}:{target.origin}"), url._replace(path=path))
            for wire in wires
            for path in dict.fromkeys([url.path, url.path or urlsplit(host.base_url).path])
        ]
        info = ModelInfo(target.model, "google" if host.name == "gemini" else host.name, "native", like=like)
        return HttpModel(info, Routes(routes, official=official), credentials, self._timeouts)

    def _default(self) -> str:
        keyring = self._keyring
        if not first_setting("MIDSTREAM_MODEL")[0]:
            if keyring.owner in DEFAULTS and keyring.key and not keyring.base_url:
                return DEFAULTS[keyring.owner]
            # A guess would send the key of whichever provider has one to the base URL.
            guess = HOSTS.get(next(filter(_has_key, DEFAULTS), ""))
            if (url := keyring.base_url) and not (guess and (keyring.key or is_home(guess, guess.wire, url))):
                raise UsageError("The client has a base_url but no model. Name one, as in 'openai:NAME'.")
            if keyring.key and keyring.is_unclear:
                raise UsageError(
                    "It is not clear whose the client's api_key is. Name a model, or name the key's "
                    "provider with Midstream(provider=...)."
                )
        return default_model()


def successor_of(name: object) -> str | None:
    """The model to ask once the one behind this alias is gone, unless the alias already stands for it."""
    alias = name.strip(PADDING).lower() if isinstance(name, str) else ""
    return SUCCESSORS[alias] if alias in SUCCESSORS and SUCCESSORS[alias] != ALIASES[alias] else None


@cache
def _warn_of_successor(alias: str) -> None:
    log.warning("The model behind %r has been shut down, so %s answers for it.", alias, ALIASES[alias])


def _wires(wire: str, host: Host, family: Family, official: bool) -> tuple[str, ...]:
    """Every gateway has Chat Completions. Older GPT models need Responses there only to search."""
    if wire != "responses" or (official and host.base_url):
        return (wire,)
    if family.responses or not host.base_url:
        return "responses", "chat"
    return ("chat", "responses") if family.maker == "openai" else ("chat",)


def _bare(like: str) -> str:
    """The model that `like` names, with no prefix."""
    name = like.strip(PADDING)
    prefix, _, rest = ALIASES.get(name.lower(), name).partition(":")
    name = rest if prefix.lower() in _PREFIXES else name
    if (
        family_of(name) is UNKNOWN
        and Charge(ModelInfo("", "", like=name), None, Usage(1, 1)).dollars() is None
    ):
        raise UsageError(
            f"like={like!r} is no model that is known.{did_you_mean(name, ALIASES)} "
            "Give an alias, or a maker's own name such as 'gpt-5.6-sol'."
        )
    return name


def _split(name: str) -> tuple[str, str]:
    prefix, colon, model = ALIASES.get(name.lower(), name).partition(":")
    prefix, model = prefix.lower().strip(), model.strip()
    if prefix == "local":
        return prefix, model
    if prefix in _PREFIXES:
        if not model or not model.isprintable():
            raise UsageError(f"{name!r} names no model. Write it as '{prefix}:MODEL'.")
        return prefix, model
    if colon:
        raise UsageError(
            f"There is no provider {prefix!r}.{did_you_mean(prefix, _PREFIXES)} "
            f"The providers are {', '.join(_PREFIXES)}."
        )
    provider = family_of(name).maker
    hint = f" Did you mean '{provider}:{name}'?" if provider else did_you_mean(name, [*ALIASES, "local"])
    raise UsageError(
        f"There is no model {name!r}.{hint} Write 'provider:model', 'local', or one of {', '.join(ALIASES)}."
    )


def _has_key(provider: str) -> bool:
    return bool(first_setting(*PROVIDER_KEY_VARIABLES[provider])[0])
