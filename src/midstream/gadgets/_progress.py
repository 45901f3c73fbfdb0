"""A running command's output as progress: ten reports a second at most, and masked as its result is."""

import asyncio
from collections.abc import Callable
from typing import Any

_SECONDS_BETWEEN = 0.1
_REPORTED_CHARACTERS = 4_000
# More than is reported, since a line can be known as a secret's by a heading far above it.
_KEPT_CHARACTERS = 200_000


class Progress:
    def __init__(self, report: Callable[[str], None], mask: Callable[[str], str]) -> None:
        self._report, self._mask = report, mask
        self._text, self._has_grown = "", False

    def add(self, text: str) -> None:
        self._text, self._has_grown = self._text + text, True
        if (excess := len(self._text) - _KEPT_CHARACTERS) > 0:
            self._text = self._text[self._text.find("\n", excess) + 1 or excess :]

    async def follow(self, until: "asyncio.Future[Any]") -> None:
        """A line that is still growing waits, or a secret could be cut in two and missed."""
        while not (await asyncio.wait([until], timeout=_SECONDS_BETWEEN))[0]:
            whole_lines = max(self._text.rfind("\n"), self._text.rfind("\r")) + 1
            await self.send(whole_lines if self._has_grown else None)

    async def send(self, length: int | None = None) -> None:
        text, self._has_grown = self._text[:length], False
        self._text = self._text[len(text) :]
        if text:
            self._report((await asyncio.to_thread(self._mask, text))[-_REPORTED_CHARACTERS:])
