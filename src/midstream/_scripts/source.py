"""A script's text, between the model that writes it and the interpreter that waits for its statements."""

from __future__ import annotations

import asyncio
from collections.abc import AsyncIterator
from io import StringIO

from midstream._core.encoding import well_formed
from midstream._scripts import limits
from midstream._scripts.interpreter import ScriptError
from midstream._scripts.splitter import Splitter, Statement


class Source:
    def __init__(self) -> None:
        self.ended = asyncio.Event()
        self._text = StringIO(newline="")
        self._splitter = Splitter()
        self._given = 0
        self._statements: asyncio.Queue[Statement | None] = asyncio.Queue()

    @property
    def has_statement(self) -> bool:
        return self._splitter.closed > 0

    @property
    def closed_code(self) -> str:
        return self._text.getvalue()[: self._splitter.closed]

    def newly_closed(self) -> str:
        """The code that has closed since this was last asked."""
        end, count = self._text.tell(), self._splitter.closed - self._given
        self._text.seek(self._given)
        code = self._text.read(count)
        self._text.seek(end)
        self._given += count
        return code

    def write(self, code: str) -> None:
        self._text.write(code := well_formed(code))
        self._add(self._splitter.feed(code) if self._fits else [])

    def is_start_of(self, code: object) -> bool:
        return isinstance(code, str) and well_formed(code).startswith(self._text.getvalue().rstrip("\r\n"))

    def end(self, whole: str | None) -> None:
        """Without the `whole` code, what has not closed never runs."""
        if whole is not None:
            self.write(whole[self._text.tell() :])
            self._add(self._splitter.finish() if self._fits else [])
        self._statements.put_nowait(None)
        self.ended.set()

    def __aiter__(self) -> AsyncIterator[Statement]:
        return self

    async def __anext__(self) -> Statement:
        if statement := await self._statements.get():
            return statement
        if not self._fits:
            raise ScriptError(
                f"A script may have {limits.MAX_CHARACTERS:,} characters. The rest did not run."
            )
        raise StopAsyncIteration

    @property
    def _fits(self) -> bool:
        return self._text.tell() <= limits.MAX_CHARACTERS

    def _add(self, statements: list[Statement]) -> None:
        for statement in statements:
            self._statements.put_nowait(statement)
