"""A recording's file. Requests are grouped in conversations, and each has only the messages that it adds."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

from midstream import ModelInfo, UsageError
from midstream._core.encoding import plain
from midstream._engine.state.encoding import reader_of
from midstream.testing._replies import Item, read_error, read_reply, write_error, write_reply
from midstream.testing._requests import HIDDEN, Json, with_strings

_VERSION = 1


class Exchange(NamedTuple):
    """`request` is the settings and then each message, as JSON, so that it can be hashed."""

    request: tuple[str, ...]
    reply: list[Item]


class Contents(NamedTuple):
    models: dict[str, ModelInfo | Exception]  # what each name led to
    exchanges: list[Exchange]


def as_text(data: Json) -> str:
    return json.dumps(data, sort_keys=True, ensure_ascii=False, default=str)


def as_data(request: tuple[str, ...]) -> Json:
    return {"settings": json.loads(request[0]), "messages": [json.loads(text) for text in request[1:]]}


def save(path: Path, contents: Contents, secrets: Collection[str]) -> None:
    models = {
        name: plain(found, "log") if isinstance(found, ModelInfo) else write_error(found)
        for name, found in sorted(contents.models.items())
    }
    data = {"version": _VERSION, "models": models, "conversations": _conversations(contents.exchanges)}
    longest_first = sorted(secrets, key=len, reverse=True)

    def hide(text: str) -> str:
        for secret in longest_first:
            text = text.replace(secret, HIDDEN)
        return text

    text = json.dumps(with_strings(data, hide), indent=2, ensure_ascii=False, default=str) + "\n"
    draft = path.with_name(f"{path.name}.{os.getpid()}.tmp")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_bytes(text.encode(errors="backslashreplace"))
        draft.replace(path)
    except OSError as error:
        raise UsageError(f"Cannot write the recording {path}: {error.strerror}.") from error


def load(path: Path) -> Contents:
    try:
        data = json.loads(path.read_bytes())
        if data["version"] != _VERSION:
            raise ValueError(f"its version is {data['version']!r}, and this release reads {_VERSION}")
        return _contents(data)
    except OSError as error:
        raise UsageError(f"Cannot read the recording {path}: {error.strerror}.") from error
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UsageError(
            f"{path} is damaged, or is no recording ({type(error).__name__}: {error}). "
            "Restore it, or delete it to record afresh."
        ) from None


def _contents(data: Json) -> Contents:
    models = {
        name: read_error(found) if "error" in found else reader_of(ModelInfo)(found)
        for name, found in data["models"].items()
    }
    exchanges = []
    for conversation in data["conversations"]:
        request: tuple[str, ...] = (as_text(conversation["settings"]),)
        for step in conversation["requests"]:
            request += tuple(map(as_text, step["adds"]))
            exchanges.append(Exchange(request, list(read_reply(step["reply"]))))
    return Contents(models, exchanges)


def _conversations(exchanges: Iterable[Exchange]) -> list[Json]:
    conversations: list[Json] = []
    ends: dict[tuple[str, ...], int] = {}  # each conversation's place, by its latest request
    places: dict[tuple[str, ...], int] = {}  # equal requests must stay in the order of their replies
    for request, reply in exchanges:
        earliest = places.get(request, 0)
        known = next((n for n in range(len(request), 1, -1) if ends.get(request[:n], -1) >= earliest), 1)
        if known == 1:
            ends[request[:1]] = len(conversations)
            conversations.append({"settings": json.loads(request[0]), "requests": []})
        ends[request] = places[request] = ends.pop(request[:known])
        step = {"adds": [json.loads(text) for text in request[known:]], "reply": write_reply(reply)}
        conversations[ends[request]]["requests"].append(step)
    return conversations
