"""How much of a conversation a page is given to hold. It sends all of that back with each request."""

from __future__ import annotations

from copy import copy
from dataclasses import replace

from midstream import Document, GadgetResult, Image
from midstream._core.excerpts import shorten
from midstream.integrations._serving import HIDDEN
from midstream.integrations._web.http import as_json
from midstream.integrations._web.items import Attachment, Call

_CHARACTERS = 2_000_000  # of results and media, as JSON
_INLINE_CHARACTERS = 100_000  # of one picture or PDF in base64
_SHORT_RESULT = 1_000
_CALLS_OF_SCRIPT = 100
_CHARACTERS_OF_CALL = 400  # for its ids and its name


class Allowance:
    def __init__(self, *, shows_errors: bool) -> None:
        self._shows_errors = shows_errors
        self.attachments: dict[str, Attachment] = {}
        self._left = _CHARACTERS

    def copy(self) -> Allowance:
        other = copy(self)
        other.attachments = {**self.attachments}
        return other

    def attach(self, id: str, media: Image | Document) -> Attachment:
        size = len(media.url)
        is_inline = not media.url.startswith("data:") or size <= min(_INLINE_CHARACTERS, self._left)
        self._left -= size * is_inline
        attachment = self.attachments[id] = Attachment(id, media, is_inline)
        return attachment

    def admits_call_of(self, script: Call) -> bool:
        return script.children < _CALLS_OF_SCRIPT and self._left > 0

    def settle(self, call: Call, result: GadgetResult) -> None:
        """Give the call as much of its result as the page may see."""
        text = HIDDEN if result.unexpected and not self._shows_errors else result.text
        if call.parent or len(as_json(text)) > self._left:
            text = shorten(text, _SHORT_RESULT + 1)
        self._left -= (
            len(as_json(text)) + _CHARACTERS_OF_CALL + (len(as_json(call.parameters)) if call.parent else 0)
        )
        call.result = replace(result.with_text(text), attachments=())
        media = () if call.parent else result.attachments
        call.attachments = [self.attach(f"{call.id}.{n}", each) for n, each in enumerate(media)]
