"""A request as readable JSON data, and the difference between two."""

from __future__ import annotations

import difflib
import hashlib
import json
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from midstream import Document, GadgetCall, GadgetResult, Image, Message, Request, Text, UsageError
from midstream._core.encoding import plain

Json: TypeAlias = dict[str, Any]
Patterns: TypeAlias = str | re.Pattern[str] | Iterable[str | re.Pattern[str]]

HIDDEN = "[key]"

_SECRET_OPTION = re.compile(r"(?i)key|auth|token|secret|password|credential|cookie|headers")
_SECRET_IN_URL = re.compile(r"(?<=://)[^/@\s]+(?=@)|(?<=\?)\S+=\S*")
_MOST_LINES_SHOWN = 60
_LINE_WIDTH = 200


class Describer:
    """Leaves out what changes from run to run: timings, and text that matches a pattern in `ignore`."""

    def __init__(self, ignore: Patterns) -> None:
        try:
            patterns = [ignore] if isinstance(ignore, str | re.Pattern) else list(ignore)
            self._ignored = [re.compile(pattern) for pattern in patterns]
        except (TypeError, re.error) as error:
            raise UsageError(f"ignore takes regular expressions; got {ignore!r} ({error}).") from None

    def settings(self, request: Request) -> Json:
        """All but the messages."""
        settings = plain(request, "log") | {
            "model": request.model.name,
            "system": self._lines(request.system),
            "gadgets": [
                {"name": g.name, "description": self._lines(g.description), "schema": self._data(g.schema)}
                for g in request.gadgets
            ],
            "provider_options": self._data(_without_secrets(request.provider_options)),
            "messages": None,
        }
        return {name: value for name, value in settings.items() if value not in (None, "", [], {})}

    def message(self, message: Message) -> Json:
        parts = [self._part(part) for part in message.parts]
        return {"note" if message.by_library else message.role: parts[0] if len(parts) == 1 else parts}

    def _part(self, part: object) -> object:
        match part:
            case Text():
                return self._lines(part.text)
            case GadgetCall():
                parameters = self._data(part.parameters)
                return {"call": part.gadget_name, "id": part.invocation_id, "parameters": parameters}
            case GadgetResult():
                result = {"id": part.invocation_id, part.status: self._lines(part.text)}
                attached = [self._part(media) for media in part.attachments]
                return result | ({"attachments": attached} if attached else {})
            case Image() | Document() if part.url.startswith("data:"):
                digest = hashlib.sha256(part.url.encode()).hexdigest()[:16]
                return self._data(plain(part) | {"url": f"{part.url.partition(';')[0]};sha256,{digest}"})
        return self._data(plain(part))

    def _lines(self, text: str) -> str | list[str]:
        return as_lines(self._text(text))

    def _data(self, value: object) -> Any:
        return with_strings(value, self._text)

    def _text(self, text: str) -> str:
        for pattern in self._ignored:
            text = pattern.sub(lambda found: found[0] and "[ignored]", text)
        return text


def as_lines(text: str) -> str | list[str]:
    """Several lines become a list, so that a diff shows the one that changed."""
    lines = text.splitlines(keepends=True)
    return lines if len(lines) > 1 else text


def with_strings(value: object, change: Callable[[str], str]) -> Any:
    if isinstance(value, Mapping):
        return {str(name): with_strings(item, change) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [with_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def difference(recorded: object, sent: object) -> str:
    diff = list(difflib.unified_diff(_shown(recorded), _shown(sent), "recorded", "sent", lineterm=""))
    more = [f"... and {len(diff) - _MOST_LINES_SHOWN} more lines"] if len(diff) > _MOST_LINES_SHOWN else []
    return "\n".join([*diff[:_MOST_LINES_SHOWN], *more])


def _shown(value: object) -> list[str]:
    """Long lines are folded and not cut, since the change may be at the end of one."""
    lines = json.dumps(value, indent=1, sort_keys=True, ensure_ascii=False, default=str).split("\n")
    return [line[start : start + _LINE_WIDTH] for line in lines for start in range(0, len(line), _LINE_WIDTH)]


def _without_secrets(options: object) -> object:
    """`provider_options` can hold the keys of a gateway or of a hosted tool."""
    if isinstance(options, Mapping):
        return {
            name: with_strings(value, lambda _: HIDDEN)
            if _SECRET_OPTION.search(str(name))
            else _without_secrets(value)
            for name, value in options.items()
        }
    if isinstance(options, list | tuple):
        return [_without_secrets(item) for item in options]
    return _SECRET_IN_URL.sub(HIDDEN, options) if isinstance(options, str) else options
