"""What every server of ours does: it decides who may call, and keeps exceptions' text to itself."""

from __future__ import annotations

import logging
from collections.abc import Awaitable, Callable, MutableMapping
from dataclasses import dataclass, replace
from ipaddress import ip_address
from typing import Any, Literal, TypeAlias
from urllib.parse import urlsplit

from midstream import GadgetResult, Hook, UsageError
from midstream._core.awaiting import awaited

logger = logging.getLogger("midstream.serving")

Scope: TypeAlias = MutableMapping[str, Any]

HIDDEN = "Something went wrong. The server's log has the cause."

_PROXY_HEADERS = (b"forwarded", b"via", b"x-forwarded", b"x-original-", b"x-envoy-", b"tailscale-")
_CLIENT_ADDRESS_HEADERS = (b"-real-ip", b"client-ip", b"-connecting-ip")


@dataclass(frozen=True, slots=True)
class Caller:
    """Who made a request. Only the same `id` can reach its conversations, and its runs get `deps`.

    Without `can_approve`, they can still deny a call, and answer a question.
    """

    id: str
    deps: Any = None
    can_approve: bool = True


Authenticate: TypeAlias = (
    Callable[[Scope], Caller | Awaitable[Caller | None] | None] | Literal["anyone"] | None
)


class Refusal(Exception):
    """A request that gets this HTTP status, and the message, in place of an answer."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def check_authenticate(authenticate: object) -> None:
    if not (authenticate is None or authenticate == "anyone" or callable(authenticate)):
        # Only its type is shown, since a string here may be a token.
        raise UsageError(f'authenticate must be a function or "anyone"; got {type(authenticate).__name__}.')


async def identify(scope: Scope, authenticate: Authenticate) -> Caller:
    """Who made this ASGI request. Raises `Refusal` if they may not."""
    if authenticate is None and not is_local(scope):
        raise Refusal(
            403,
            "This server answers only its own machine, at localhost and with no proxy. To serve others, "
            'give it an authenticate function, or authenticate="anyone".',
        )
    if not callable(authenticate):
        return Caller("")
    caller = await awaited(authenticate(scope))
    if caller is None:
        raise Refusal(401, "Sign in first.")
    if not isinstance(caller, Caller):
        raise UsageError(f"authenticate must return a Caller or None; got {type(caller).__name__}.")
    return caller


def is_local(scope: Scope) -> bool:
    """Whether a request came straight from this machine.

    A proxy on this machine makes every peer look local, and DNS rebinding lets any web page be the peer.
    So the request must also have no mark of a proxy, and name this machine as its Host.
    """
    if (
        not {"client", "server", "http_version"} & scope.keys()
    ):  # no server made it: this process calls itself
        return True
    headers = [(name.lower(), value) for name, value in scope.get("headers", ())]
    hosts = [value.decode("latin-1") for name, value in headers if name == b"host"]
    proxied = scope.get("http_version") == "1.0" or any(  # a bare nginx adds no header, but speaks 1.0
        name.startswith(_PROXY_HEADERS) or name.endswith(_CLIENT_ADDRESS_HEADERS) for name, _ in headers
    )
    peer = scope.get("client")  # None on a Unix socket, which is how proxies connect
    if peer and peer[0] == "testclient":  # Starlette's, which has no socket
        return not proxied
    return bool(peer and _is_loopback(peer[0]) and not proxied and len(hosts) == 1 and _names_us(hosts[0]))


def _names_us(host: str) -> bool:
    try:
        name = urlsplit(f"//{host}").hostname or ""
    except ValueError:
        return False
    return name == "localhost" or _is_loopback(name)


def _is_loopback(address: str) -> bool:
    try:
        parsed = ip_address(address)
    except ValueError:
        return False
    return (getattr(parsed, "ipv4_mapped", None) or parsed).is_loopback


class HideExceptions(Hook):
    """Logs an unexpected exception's text, which can tell of hosts, files and accounts, and replaces it.

    The model does not get it either, since a caller could ask the model to repeat it.
    """

    def after_call(self, result: GadgetResult) -> GadgetResult | None:
        if not result.unexpected:
            return None
        logger.error("%s failed, and its caller was not told why: %r", result.gadget_name, result.text)
        hidden = result.with_text(HIDDEN)
        return replace(hidden, unexpected=False)  # so that a script which made the call keeps its own result
