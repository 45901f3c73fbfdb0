"""A request's pictures and PDFs: fitted to the provider's limits, and left out if it refuses them."""

import asyncio
from collections.abc import AsyncGenerator, Callable, Iterator
from contextlib import aclosing
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from midstream._core.errors import BadRequestError, ContextTooLongError, ModelError
from midstream._core.media import Document, Image, Media
from midstream._core.messages import GadgetResult, Message, Part, Text, each_derived
from midstream._core.model import Delta, Request
from midstream._core.usage import Bill, Usage
from midstream._models.failures import is_gone, says
from midstream._models.hosts import Target
from midstream._models.routes import Routes
from midstream._models.wire import log, words_for

Attempt = Callable[[Request], AsyncGenerator[list[Delta], None]]

_MB = 1_000_000
_SMALLEST_SHARE = 250_000
_MOST_TRIED_ALONE = 4
# A 500 is first taken to be the server's own trouble.
_SERVER_ERRORS_TO_BLAME_MEDIA = 3
_REFUSED = "the provider refused it"
_NO_ROOM = "the request has no room for it"


class Limits(NamedTuple):
    """A provider's limits for pictures. Sizes are in characters of base64, and `total` counts PDFs too."""

    side: int = 65_500
    each: int = 70 * _MB
    most: int = 10_000
    total: int = 1_000 * _MB
    formats: tuple[str, ...] = ("PNG", "JPEG", "WEBP", "GIF")
    side_of_many: int | None = None  # in a request with more than `_MANY`


_MANY = 20
# Each `total` leaves room for the request's text.
_CLAUDE = Limits(8_000, 5 * _MB, 100, 28 * _MB, side_of_many=2_000)
_BY_MAKER = {
    "anthropic": _CLAUDE,
    "openai": Limits(each=20 * _MB, most=500, total=46 * _MB),
    "gemini": Limits(each=7 * _MB, most=3_000, total=18 * _MB, formats=("PNG", "JPEG", "WEBP")),
}
_BY_HOST = {
    "groq": Limits(5_760, 3 * _MB, 5, 3_500_000),
    "mistral": Limits(10_000, 10 * _MB, 8),
}


def limits_of(target: Target) -> Limits:
    maker, host = target.family.maker, target.host.name
    if maker == "anthropic" and host == "bedrock":
        return _CLAUDE._replace(total=18 * _MB)
    return _BY_HOST.get(host) or _BY_MAKER.get(maker) or Limits()


@dataclass(eq=False, slots=True)
class _Item:
    """One picture or PDF, and how it has fared with one model."""

    media: Media
    sent: Media  # as fitted
    fitted_to: tuple[int, int] | None = None
    accepted: bool = False
    refused: bool = False
    server_errors: int = 0


@dataclass(eq=False, slots=True)
class _Attached:
    """The media of one message. It is kept with the message, so that no step fits a picture again."""

    items: list[_Item]
    parts: list[Media | Text] = field(default_factory=list)  # what stood for each item when last sent
    message: Message | None = None  # with those, unless they are the originals


def _find(message: Message) -> _Attached | None:
    found: list[Media] = []
    for part in message.parts:
        if isinstance(part, GadgetResult):
            found += part.attachments
        elif isinstance(part, Image | Document):
            found.append(part)
    return _Attached([_Item(media, media) for media in found], [*found]) if found else None


async def stream_with_media(
    attempt: Attempt, request: Request, routes: Routes
) -> AsyncGenerator[list[Delta], None]:
    """Ask again with words in place of more and more of the media, for as long as the request is refused."""
    found = each_derived(request.messages, "media", routes, _find)
    form, target = routes.current.wire.form, routes.current.target
    limits = limits_of(target)
    items = [item for one in found if one for item in one.items]
    # The wire has words of its own for a kind that the model cannot take.
    items = [item for item in items if form.takes(item.media, target)]
    usable = [item for item in items if not item.refused]
    await _fit(usable, limits)
    words = dict.fromkeys(items, _REFUSED) | dict.fromkeys(usable, _NO_ROOM)
    usable = _newest_that_fit(usable, limits)
    refusal: ModelError | None = None
    needed = _needed(request, found)
    if not needed.issubset(usable):
        raise BadRequestError(
            f"{request.model.name} cannot be sent all the pictures and PDFs of this prompt, and an object "
            "would be made up without them. Send fewer or their text, or choose a model that takes them."
        )
    for suspects in _suspects(usable):
        if needed.intersection(suspects):
            continue
        kept = {*usable} - {*suspects}
        reasons = {item: why for item, why in words.items() if item not in kept}
        reasons |= dict.fromkeys(suspects, _REFUSED)
        messages = (_rewritten(*pair, reasons) for pair in zip(request.messages, found, strict=True))
        answered = False
        try:
            async with aclosing(attempt(replace(request, messages=tuple(messages)))) as stream:
                async for deltas in stream:
                    if not answered and not all(isinstance(delta, Usage | Bill) for delta in deltas):
                        answered = True
                        _note_answer(kept, suspects, refusal)
                    yield deltas
            return
        except ModelError as error:
            if answered or not _may_be_for_media(error, usable):
                raise
            refusal = refusal or error
    assert refusal
    for item in usable:
        item.server_errors = 0
    raise refusal


async def _fit(items: list[_Item], limits: Limits) -> None:
    pictures = [item for item in items if item.media.type == "image"]
    side = (len(pictures) > _MANY and limits.side_of_many) or limits.side
    each, room = limits.each, limits.total - sum(len(i.media.url) for i in items if i.media.type != "image")
    if pictures and sum(min(len(item.media.url), each) for item in pictures) > room:
        # The share changes only when the count doubles, since a change empties the provider's cache.
        each = min(each, max(room >> (len(pictures) - 1).bit_length(), _SMALLEST_SHARE))
    for item in pictures[-limits.most :]:
        if item.fitted_to != (side, each) and item.media.url.startswith("data:"):
            item.sent = await asyncio.to_thread(_fitted, item.media, side, each, limits.formats)
            item.fitted_to = side, each


def _fitted(media: Media, side: int, characters: int, formats: tuple[str, ...]) -> Image:
    from midstream._models.pictures import fitted

    assert isinstance(media, Image)
    return fitted(media, side, characters, formats)


def _newest_that_fit(items: list[_Item], limits: Limits) -> list[_Item]:
    """The oldest pictures make way several at a time, so that most requests start as the last one did."""
    pictures = [item for item in items if item.media.type == "image"]
    size, stride, gone = sum(len(item.sent.url) for item in items), max(1, limits.most // 10), 0
    while len(pictures) - gone > limits.most:
        gone += stride
    size -= sum(len(item.sent.url) for item in pictures[:gone])
    pdfs_fit = sum(len(item.sent.url) for item in items if item.media.type != "image") < limits.total
    while pdfs_fit and size > limits.total and gone < len(pictures) - 1:
        size -= len(pictures[gone].sent.url)
        gone += 1
    left_out = {*pictures[:gone]}
    return [item for item in items if item not in left_out]


def _needed(request: Request, found: list[_Attached | None]) -> set[_Item]:
    """The prompt's own media, if an object is asked for. It has no room to say that it saw none of them."""
    pairs = zip(reversed(request.messages), reversed(found), strict=True)
    prompts = (media for message, media in pairs if message.role == "user" and not message.by_library)
    media = next(prompts, None) if request.output_schema else None
    return set(media.items) if media else set()


def _suspects(items: list[_Item]) -> Iterator[list[_Item]]:
    """What to leave out in each try: nothing, then the old ones, then one new one, and at last all."""
    old, new = [item for item in items if item.accepted], [item for item in items if not item.accepted]
    alone = [[item] for item in (new or old)[-_MOST_TRIED_ALONE:]]
    # Where there are too many, it is the newest that the model most needs.
    tries = [[], old if new else [], new[:1], *alone, items[: len(items) // 2], items[:-1], new, items]
    yield from (one for place, one in enumerate(tries) if one not in tries[:place])


def _may_be_for_media(error: ModelError, items: list[_Item]) -> bool:
    if error.status == 500 and error.retryable:
        for item in items:
            item.server_errors += 1
        return any(item.server_errors >= _SERVER_ERRORS_TO_BLAME_MEDIA for item in items)
    if isinstance(error, ContextTooLongError) or is_gone(error):  # Compaction or a fall-back may do better.
        return error.status == 413 or says(r"image|picture|pdf|\bdocuments?\b|\bpages?\b", error.message)
    return not error.retryable and (isinstance(error, BadRequestError) or error.status in (400, 422))


def _note_answer(kept: set[_Item], left_out: list[_Item], refusal: ModelError | None) -> None:
    for item in kept:
        item.accepted, item.server_errors = True, 0
    if refusal:
        log.warning("%d pictures or PDFs are left out, and the model is told so: %s", len(left_out), refusal)
        for item in left_out:
            item.refused = not refusal.retryable  # After a server's error, the next step tries it again.


def _rewritten(message: Message, media: _Attached | None, reasons: dict[_Item, str]) -> Message:
    """The message as it is sent. It stays the same object while it can, and so is not encoded again."""
    if media is None:
        return message
    parts: list[Media | Text] = [
        words_for(item.media, reasons[item]) if item in reasons else item.sent for item in media.items
    ]
    if parts != media.parts:
        new = iter(parts)
        media.message = replace(message, parts=tuple(_with_media(part, new) for part in message.parts))
        media.parts = parts
    return media.message or message


def _with_media(part: Part, new: Iterator[Media | Text]) -> Part:
    if isinstance(part, Image | Document):
        return next(new)
    if not (isinstance(part, GadgetResult) and part.attachments):
        return part
    given = [next(new) for _ in part.attachments]
    lines = [part.text, *(one.text for one in given if isinstance(one, Text))]
    media = tuple(one for one in given if not isinstance(one, Text))
    return replace(part.with_text("\n".join(filter(None, lines))), attachments=media)
