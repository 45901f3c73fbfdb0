"""How much of a prompt a message takes, and shorter forms of what is too long."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

from pydantic_core import to_json

from midstream._core.excerpts import MAX_KEPT_CHARACTERS, shorten
from midstream._core.media import Document, Image, Media
from midstream._core.messages import (
    Citation,
    GadgetCall,
    GadgetResult,
    Message,
    Part,
    ProviderData,
    Text,
    derived,
)
from midstream._core.model import GadgetSpec

_PART_CHARACTERS = 40
_IMAGE_CHARACTERS = 4_000
# A PDF's page costs about 2,000 tokens. Pages are guessed from the size, and reported usage corrects that.
_PAGE_CHARACTERS = 8_000
_BASE64_PER_PAGE = 100_000
_SHORTEST_EXCERPT = 200

_LOST = "\n[... {:,} characters were cut here to fit the context ...]\n"
_KEPT = '\n[... {count:,} characters were cut here: ReadResult(id="{id}", start={start}) ...]\n'
_KEPT_PATTERN = re.compile(r"\n\[\.{3} [\d,]+ characters were cut here: ReadResult\(.{1,200}\) \.{3}\]\n")


def size_of(message: Message) -> int:
    """Roughly how many characters of a prompt the message takes."""
    return derived(message, "size", None, lambda m: sum(map(_size, m.parts)))


def size_of_spec(spec: GadgetSpec) -> int:
    return len(to_json([spec.name, spec.description, spec.schema]))


def _size(part: Part) -> int:
    match part:
        case Text():  # a space is part of the next word's token
            return _PART_CHARACTERS + len(part.text) - part.text.count(" ")
        case GadgetResult():
            return _PART_CHARACTERS + len(part.text) + sum(map(_size, part.attachments))
        case GadgetCall():
            return _PART_CHARACTERS + len(part.gadget_name) + len(to_json(part.parameters, fallback=str))
        case ProviderData():
            return len(to_json(part.data)) // 2  # much of it is a signature, which costs no tokens
        case Image():
            return _IMAGE_CHARACTERS
        case Document():
            return _PAGE_CHARACTERS * (1 + len(part.url) // _BASE64_PER_PAGE)
        case Citation():
            return 0


def excerpt(text: str, limit: int) -> str:
    """A head and a tail, where the rest is not kept."""
    return shorten(text, limit, lambda _, count: _LOST.format(count), keep_end=True)


def fitted(texts: Sequence[str], room: int) -> list[str]:
    """The texts in `room`, with two characters between them. The longest are cut, then the first go."""
    limit = room
    while limit > _SHORTEST_EXCERPT and sum(min(len(text), limit) + 2 for text in texts) > room:
        limit = max(limit * 7 // 8, _SHORTEST_EXCERPT)
    cut = [excerpt(text, limit) for text in texts]
    fitting = sum(total <= room for total in accumulate(len(text) + 2 for text in reversed(cut)))
    return cut[len(cut) - fitting :]


def head_and_tail(result: GadgetResult, limit: int) -> GadgetResult:
    """The result in `limit` characters, with all of it kept for `ReadResult`."""
    if len(result.text) <= limit:
        return result
    whole = excerpt(whole_text(result), MAX_KEPT_CHARACTERS)

    def marker(start: int, count: int) -> str:
        return _KEPT.format(count=count, id=result.invocation_id, start=start)

    return replace(result.with_text(shorten(whole, limit, marker, keep_end=True)), whole=whole)


def whole_text(result: GadgetResult) -> str:
    """The text before it was cut, unless it has been changed since: that may have been to hide something."""
    if result.whole is not None:
        for marker in _KEPT_PATTERN.finditer(result.text):
            head, tail = result.text[: marker.start()], result.text[marker.end() :]
            if result.whole.startswith(head) and result.whole.endswith(tail):
                return result.whole
    return result.text


def shortened(message: Message, limit: int) -> Message:
    """The message with each result, or else its prose, cut to `limit` characters."""
    if message.role == "gadget":
        return replace(message, parts=tuple(head_and_tail(result, limit) for result in message.results))
    if len(message.text) <= limit:
        return message
    others = (part for part in message.parts if isinstance(part, Image | Document))
    return replace(message, parts=(Text(excerpt(message.text, limit)), *others))


def without_media(message: Message) -> Message:
    def stripped(part: Part) -> Part:
        if isinstance(part, Image | Document):
            return Text(_removed(part))
        if isinstance(part, GadgetResult) and part.attachments:
            added = "".join(f"\n{line}" for line in dict.fromkeys(map(_removed, part.attachments)))
            text = part.text + added if part.text else added.lstrip()
            return replace(part.with_text(text), attachments=(), whole=part.whole and part.whole + added)
        return part

    return replace(message, parts=tuple(map(stripped, message.parts)))


def _removed(media: Media) -> str:
    what = f"The document {media.name}" if isinstance(media, Document) else "An image"
    return f"[{what} was removed here to fit the context.]"
