"""Errors and requests as they may be shown: with no secret and no control character."""

import logging
import re
from collections.abc import Mapping, Sequence

from midstream._models.authorization import SHORTEST_REAL_KEY

request_log = logging.getLogger("midstream.requests")

_CONTROL = r"[\x00-\x08\x0b-\x1f\x7f-\x9f]"
# `provider_options` can hold the keys of a gateway or of a hosted tool.
_SECRET_FIELD = r'(?i)("[\w-]{0,40}(?:api[_-]?key|authorization|_token|secret|password)":")(?:[^"\\]|\\.)*+'


def harmless(text: str, secrets: Sequence[str], query: str) -> str:
    """`query` is that of the base URL."""
    text = re.sub(r"(?<=://)[^/@\s]+@", "", _without(re.sub(_CONTROL, "", text), secrets))
    return text.replace(query, "...") if query else text


def log_request(
    url: str, query: str, headers: Mapping[str, str], body: bytes, secrets: Sequence[str]
) -> None:
    """The body stays JSON, with the value that was sent."""
    lines = (f"{name}: {_without(value, secrets)}" for name, value in headers.items())
    text = _without(body.decode(), [secret for secret in secrets if len(secret) >= SHORTEST_REAL_KEY])
    text = re.sub(_CONTROL, lambda found: f"\\u{ord(found[0]):04x}", re.sub(_SECRET_FIELD, r"\1[key]", text))
    request_log.debug("POST %s\n%s\n\n%s", harmless(url, secrets, query), "\n".join(lines), text)


def _without(text: str, secrets: Sequence[str]) -> str:
    for secret in secrets:
        word = r"(?<!\w)%s(?!\w)" if len(secret) < SHORTEST_REAL_KEY else "%s"
        text = re.sub(word % re.escape(secret), "[key]", text)
    return text
