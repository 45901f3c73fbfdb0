"""A command's output, as a terminal would leave it and within a limit."""

import asyncio
import codecs
import os
import re
from collections import deque
from collections.abc import Callable

MAX_CHARACTERS = 1_000_000
_HEAD_CHARACTERS = 200_000
_LONGEST_OPEN_LINE = 4_000
_ESCAPE = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\a\x1b\n]*(?:\a|\x1b\\)|[ -/]*[0-~])")
_UNFINISHED_ESCAPE = re.compile(r"\x1b(?:\[[0-?]{0,99}|\][^\a\x1b\n]{0,999}\x1b?|[ -/]?)\Z")
_TO_FIRST_COLUMN = re.compile(r"\x1b\[[01]?G")
_OVERWRITTEN = re.compile(r"^.*\r(?=[^\r\n])", re.MULTILINE)


class Output:
    """Reads a pipe as it fills. Memory does not depend on how much comes."""

    def __init__(self, pipe: int, progress: Callable[[str], None] | None) -> None:
        self.watchers: list[Callable[[str], None]] = []  # Each gets the lines that a read adds or extends.
        self._pipe, self._progress = pipe, progress
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._head = ""
        self._tail: deque[str] = deque()
        self._tail_size = self._lost = 0
        self._escape = self._line = ""  # What the next read may complete, or overwrite.
        self._loop = asyncio.get_running_loop()
        self.ended = self._loop.create_future()
        self._loop.add_reader(pipe, self._read)

    def _read(self) -> None:
        data = os.read(self._pipe, 65_536)
        text, self._escape = self._escape + self._decoder.decode(data, final=not data), ""
        if "\x1b" in text:
            if data and (unfinished := _UNFINISHED_ESCAPE.search(text)):
                text, self._escape = text[: unfinished.start()], unfinished[0]
            text = _ESCAPE.sub("", _TO_FIRST_COLUMN.sub("\r", text))
        lines = self._line + text
        if "\b" in lines:
            lines = _rubbed_out(lines)
        if "\r" in lines:
            lines = _OVERWRITTEN.sub("", lines)
        cut = max(lines.rfind("\n") + 1, len(lines) - _LONGEST_OPEN_LINE)
        self._keep(lines[:cut])
        self._line = lines[cut:]
        if self._progress:
            self._progress(text)
        for watcher in self.watchers:
            watcher(lines)
        if not data:
            self.close()

    def _keep(self, text: str) -> None:
        room = _HEAD_CHARACTERS - len(self._head)
        self._head += text[:room]
        if rest := text[room:]:
            self._tail.append(rest)
            self._tail_size += len(rest)
        while (excess := self._tail_size - (MAX_CHARACTERS - _HEAD_CHARACTERS)) > 0:
            oldest = self._tail.popleft()
            if len(oldest) > excess:
                self._tail.appendleft(oldest[excess:])
            self._tail_size -= min(excess, len(oldest))
            self._lost += min(excess, len(oldest))

    def close(self) -> None:
        if self.ended.done():
            return
        self.ended.set_result(None)
        self._loop.remove_reader(self._pipe)
        os.close(self._pipe)

    @property
    def is_cut(self) -> bool:
        return bool(self._lost)

    def unread(self) -> str:
        gap = f"\n[{self._lost} characters left out]\n" if self._lost else ""
        return "".join([self._head, gap, *self._tail, self._line])

    def take(self) -> str:
        """What has come since the last take."""
        text = self.unread()
        self._head = self._line = ""
        self._tail.clear()
        self._tail_size = self._lost = 0
        return text


def _rubbed_out(text: str) -> str:
    kept: list[str] = []
    for character in text:
        if character != "\b":
            kept.append(character)
        elif kept and kept[-1] != "\n":
            kept.pop()
    return "".join(kept)
