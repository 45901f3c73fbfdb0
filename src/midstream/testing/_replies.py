"""A reply as readable JSON data, and back."""

from __future__ import annotations

import builtins
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import groupby
from typing import Any, TypeAlias

import midstream
from midstream import (
    CallDelta,
    Citation,
    Delta,
    HostedCall,
    ModelError,
    ProviderData,
    Stop,
    ThinkingDelta,
    Usage,
)
from midstream._core.encoding import plain
from midstream._core.usage import Bill
from midstream._engine.state.encoding import reader_of
from midstream.testing._requests import Json, as_lines


class Cancelled:
    """Ends a reply that the run stopped reading."""


Item: TypeAlias = Delta | Exception | Cancelled

_WHOLE = {
    "hosted_call": HostedCall,
    "citation": Citation,
    "provider_data": ProviderData,
    "usage": Usage,
    "bill": Bill,
    "stop": Stop,
}
_ERROR_FIELDS = ("status", "request_id", "retry_after", "retryable")


def write_reply(items: Iterable[Item]) -> list[Json]:
    """Text is joined, to be readable. `chunks` has the lengths of the pieces that it came in."""
    written = []
    for key, group in groupby(items, _joinable):
        pieces: list[Any] = list(group)
        if key == "text":
            written.append(_joined("text", pieces))
        elif key == "thinking":
            written.append(_joined("thinking", [piece.text for piece in pieces]))
        elif key is None:
            written += map(_whole, pieces)
        else:
            for call in _calls(pieces):
                head = plain(replace(call[0], arguments=""), "log")
                written.append({"call": head} | _joined("arguments", [piece.arguments for piece in call]))
    return written


def read_reply(written: Iterable[Json]) -> Iterator[Item]:
    for item in written:
        if "text" in item:
            yield from _pieces(item, "text")
        elif "thinking" in item:
            yield from map(ThinkingDelta, _pieces(item, "thinking"))
        elif "call" in item:
            first, *rest = _pieces(item, "arguments")
            yield (head := reader_of(CallDelta)(item["call"] | {"arguments": first}))
            yield from (CallDelta(head.index, piece) for piece in rest)
        elif "error" in item:
            yield read_error(item)
        elif "cancelled" in item:
            yield Cancelled()
        else:
            ((name, fields),) = item.items()
            yield reader_of(_WHOLE[name])(fields)


def write_error(error: Exception) -> Json:
    """Under the nearest class that is midstream's or Python's own, since a file must import nothing."""
    fields = {name: getattr(error, name) for name in _ERROR_FIELDS} if isinstance(error, ModelError) else {}
    details = {"message": str(error)} | {name: value for name, value in fields.items() if value is not None}
    for kind in type(error).__mro__:
        with suppress(TypeError, ValueError):
            read_error(written := {"error": kind.__name__} | details)
            break
    return written


def read_error(written: Json) -> Exception:
    kind = getattr(midstream, written["error"], None) or getattr(builtins, written["error"], None)
    if not (isinstance(kind, type) and issubclass(kind, Exception)):
        raise ValueError(f"{written['error']!r} is no error")
    return kind(written["message"], **{name: written[name] for name in _ERROR_FIELDS if name in written})


def _joinable(item: Item) -> str | int | None:
    if isinstance(item, CallDelta):
        return item.index
    return "text" if isinstance(item, str) else "thinking" if isinstance(item, ThinkingDelta) else None


def _calls(pieces: Iterable[CallDelta]) -> list[list[CallDelta]]:
    """Some servers give every call the same index, so a name or an id starts another."""
    calls: list[list[CallDelta]] = []
    for piece in pieces:
        if piece.name or piece.id or not calls:
            calls.append([])
        calls[-1].append(piece)
    return calls


def _joined(name: str, pieces: Sequence[str]) -> Json:
    chunks = {"chunks": " ".join(str(len(piece)) for piece in pieces)} if len(pieces) > 1 else {}
    return {name: as_lines("".join(pieces))} | chunks


def _pieces(item: Json, name: str) -> Iterator[str]:
    """The last piece takes what is left, so the text can be edited by hand."""
    text, start = "".join(item[name]), 0
    for length in item.get("chunks", "").split()[:-1]:
        yield text[start : (start := start + int(length))]
    yield text[start:]


def _whole(item: Item) -> Json:
    if isinstance(item, Exception):
        return write_error(item)
    if isinstance(item, Cancelled):
        return {"cancelled": True}
    name = next(name for name, kind in _WHOLE.items() if isinstance(item, kind))
    return {name: {field: value for field, value in plain(item, "log").items() if field != "type"}}
