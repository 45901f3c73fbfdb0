"""The key and the headers of a request, which a user may give as values or as functions."""

import asyncio
import inspect
import re
from collections.abc import Awaitable, Callable, Mapping
from typing import Any, NamedTuple, TypeAlias

from midstream._core.awaiting import awaited
from midstream._core.errors import AuthenticationError, UsageError

Key: TypeAlias = str | Callable[[], str | Awaitable[str]]
Headers: TypeAlias = Mapping[str, str] | Callable[[], Mapping[str, str] | Awaitable[Mapping[str, str]]]

PADDING = " \t\r\n\ufeff"
# Anything shorter is a placeholder for a server that wants no key, and may well be a word of a reply.
SHORTEST_REAL_KEY = 12
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_PUBLIC_HEADER = re.compile(
    r"accept|connection|content-type|user-agent|http-referer|x-title|anthropic-(beta|version)"
)
_ACCOUNT_HEADERS = ("openai-organization", "openai-project", "x-goog-user-project")
_KEY_PREFIXES = {
    "anthropic": ("sk-ant-",),
    "openai": ("sk-proj-", "sk-svcacct-", "sk-admin-", "sk-None-"),
    "gemini": ("AIza",),
    "openrouter": ("sk-or-",),
    "groq": ("gsk_",),
    "huggingface": ("hf_",),
    "bedrock": ("ABSK", "bedrock-api-key-"),
    "vertex": ("ya29.",),
}
_SCHEME = re.compile(r"^(bearer|basic|token) +", re.IGNORECASE)
_TOKEN_LIKE = re.compile(r"[\w.~+/=-]{32,}|(?=[\w.~+/=-]*[\d=-])[\w.~+/=-]{12,}")


class Credentials(NamedTuple):
    """What one model's requests carry. A function's key must not show another issuer than `provider`."""

    key: Key
    key_header: str
    headers: tuple[tuple[str, str], ...] = ()
    get_headers: Callable[[], Any] | None = None
    provider: str | None = None


def issuer_of(key: str) -> str | None:
    """The provider whose key this is, if its form shows that."""
    return next((name for name, prefixes in _KEY_PREFIXES.items() if key.startswith(prefixes)), None)


def is_public_header(name: str) -> bool:
    """Whether any host may get it."""
    return _PUBLIC_HEADER.fullmatch(name) is not None


def checked_key(key: object, source: str) -> str:
    if not isinstance(key, str):
        raise UsageError(
            f"{source} must give a plain string, not {type(key).__name__}. Unwrap a secret or token object."
        )
    key = key.strip(PADDING)
    if not (key.isascii() and key.isprintable()):
        raise AuthenticationError(
            f"The key in {source} holds a line break or a character that is not ASCII. Copy it again."
        )
    return key


def checked_headers(headers: object) -> dict[str, str]:
    """The headers by their lower-case names. No error repeats a value, nor a name that may hold one."""
    if not isinstance(headers, Mapping):
        raise UsageError(
            f"headers must be a dict, or a function that gives one; got {type(headers).__name__}."
        )
    checked = {}
    for name, value in headers.items():
        if not (isinstance(name, str) and _HEADER_NAME.fullmatch(name)):
            raise UsageError("A header's name is one word, such as 'x-team', with no space or colon.")
        value = value.strip(PADDING) if isinstance(value, str) else None
        if value is None or not value.replace("\t", " ").isprintable():
            raise UsageError(f"The value of the header {name!r} must be a string with no line break in it.")
        checked[name.lower()] = value
    return checked


async def authorization(credentials: Credentials) -> tuple[dict[str, str], list[str]]:
    """The headers of one attempt, and the values that nothing may show, longest first."""
    key, key_header, fixed, get_headers, provider = credentials
    if callable(key):
        if not (key := checked_key(await _ask(key, "api_key"), "api_key")):
            raise AuthenticationError("The api_key function gave an empty string, where a key was expected.")
        if provider and (issuer := issuer_of(key)) not in (None, provider):
            raise AuthenticationError(
                f"The api_key function gave a key of {issuer}, so it is not sent to {provider}. "
                "Say whose key it gives, with Midstream(provider=...)."
            )
    given = dict(fixed) | (checked_headers(await _ask(get_headers, "headers")) if get_headers else {})
    ours = {key_header: f"Bearer {key}" if key_header == "authorization" else key} if key else {}
    values = [
        value for name, value in given.items() if not (is_public_header(name) or name in _ACCOUNT_HEADERS)
    ]
    secrets = {key, *values, *(_SCHEME.sub("", value) for value in values)} - {""}
    return ours | given, sorted(secrets, key=len, reverse=True)


async def _ask(function: Callable[[], Any], name: str) -> object:
    """A plain function runs in a thread, because fetching a token blocks."""
    try:
        value = function() if inspect.iscoroutinefunction(function) else await asyncio.to_thread(function)
        return await awaited(value)
    except Exception as error:
        cause = f"{type(error).__name__}: {_TOKEN_LIKE.sub('...', str(error)[:500])}"
    # Raised outside the handler, so that no traceback shows the cause's whole text.
    raise AuthenticationError(f"The {name} function failed, so no request was sent. {cause}")
