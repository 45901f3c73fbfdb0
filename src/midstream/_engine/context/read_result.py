"""`ReadResult`, which pages and searches a result that was cut. Only a run that has one imports this."""

from __future__ import annotations

import time
from typing import Any

from midstream._core.errors import GadgetError
from midstream._core.patterns import compile_pattern
from midstream._engine.context.excerpts import whole_text
from midstream._engine.context.loaded import PAGE_CHARACTERS, READ_RESULT
from midstream._gadget import gadget
from midstream._gadget.context import GadgetContext

_FOOTER_CHARACTERS = 100
_SMALLEST_PAGE = 100
_AROUND_MATCH = 200
_SEARCH_SECONDS = 3


@gadget(name=READ_RESULT, read_only=True)
def read_result(id: str, context: GadgetContext, start: int = 0, pattern: str | None = None) -> str:
    """Read or search the whole of an earlier result that was cut.

    Args:
        id: As given where the result was cut.
        start: The character to start at.
        pattern: A regular expression. Gives the matching lines, each after its position.
    """
    host: Any = context._host
    results = [result for message in host.messages for result in message.results]
    result = next((result for result in results if result.invocation_id == id), None)
    if result is None:
        cut = [result.invocation_id for result in results if result.whole is not None]
        raise GadgetError(
            f"This conversation has no result {id!r}, or no longer has it. "
            f"The latest that were cut: {', '.join(cut[-10:]) or 'none'}."
        )
    text = whole_text(result)
    if not 0 <= start <= len(text):
        raise GadgetError(f"start must be from 0 to {len(text)}, which is the result's length.")
    room = max(min(PAGE_CHARACTERS, host.rules.result_limit) - _FOOTER_CHARACTERS, _SMALLEST_PAGE)
    return _search(text, pattern, start, room) if pattern else _page(text, start, room)


def _page(text: str, start: int, room: int) -> str:
    end = start + room
    if end >= len(text):
        return f"{text[start:]}\n[That is the end, at character {len(text)}.]"
    end = text.rfind("\n", start + room // 2, end) + 1 or end
    return f"{text[start:end]}\n[It has {len(text)} characters. Go on with start={end}.]"


def _search(text: str, pattern: str, start: int, room: int) -> str:
    compiled, deadline = compile_pattern(pattern), time.monotonic() + _SEARCH_SECONDS
    around = min(_AROUND_MATCH, room // 4)
    lines: list[str] = []
    while start < len(text):
        try:
            seconds = max(deadline - time.monotonic(), 0)
            match = compiled.search(text, start, concurrent=True, timeout=seconds)
        except (TimeoutError, MemoryError):
            return "\n".join([*lines, f"[Stopped early, after start={start}. Use a simpler pattern.]"])
        if not match:
            break
        begin, end = _surroundings(text, match.start(), min(match.end(), match.start() + around), around)
        line = f"{begin}: {text[begin:end]}".rstrip("\r\n")
        if lines and len(line) >= room:
            return "\n".join([*lines, f"[There are more. Go on with start={match.start()}.]"])
        lines.append(line)
        room -= len(line) + 1
        # A long line is shown only in part, so a match that the part cuts in two must still be found.
        start = end if text[end - 1 : end] == "\n" else max(match.end(), match.start() + 1, end - around // 2)
    return "\n".join(lines) or "[No match.]"


def _surroundings(text: str, begin: int, end: int, around: int) -> tuple[int, int]:
    """The line that holds a stretch, or `around` characters to either side if the line is longer."""
    first, last = max(begin - around, 0), min(end + around, len(text))
    return text.rfind("\n", first, begin) + 1 or first, text.find("\n", max(begin, end - 1), last) + 1 or last
