"""Whole JSON values: where one ends in a stream, and what it holds."""

import math
import re
from typing import Any

from pydantic_core import from_json

from midstream._core.limits import MAX_NESTING

_STRUCTURE = re.compile(r'[{}\[\]"]')
_EXPONENT = re.compile(r"\d[eE]")
_FLAT_OBJECT = re.compile(r'\{(?:[^{}\[\]"]++|"(?:[^"\\]++|\\.)*+")*+\}', re.DOTALL)
_STRING_BODY = re.compile(r'(?:[^"\\]++|\\.)*+', re.DOTALL)


class JsonEnd:
    """Finds where a streamed object or array closes. It counts brackets, and judges nothing else."""

    def __init__(self) -> None:
        self.deepest = 0
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def feed(self, text: str, position: int = 0) -> int | None:
        """The index in `text` just past the closing bracket, or None while the value is still open."""
        length = len(text)
        if not self.deepest and not self._in_string and (flat := _FLAT_OBJECT.match(text, position)):
            self.deepest = 1  # most calls' arguments, where they come in one piece
            return flat.end()
        if self._escaped and position < length:
            self._escaped = False
            position += 1
        while position < length:
            if self._in_string:
                body = _STRING_BODY.match(text, position)
                assert body
                position = body.end()
                if position == length:
                    break
                self._escaped = text[position] == "\\"
                self._in_string = self._escaped
                position += 1
                continue
            mark = _STRUCTURE.search(text, position)
            if mark is None:
                break
            position = mark.end()
            if mark[0] == '"':
                self._in_string = True
            elif mark[0] in "{[":
                self._depth += 1
                self.deepest = max(self.deepest, self._depth)
            else:
                self._depth -= 1
                if self._depth <= 0:
                    return position
        return None


def parse_json(text: str) -> Any:
    """The value in `text`. A ValueError if it is not JSON, or could not be written as JSON again."""
    value = from_json(text, allow_inf_nan=False)
    if len(text) <= 2 * MAX_NESTING and not _EXPONENT.search(text):  # it can be neither too deep nor infinite
        return value
    level = [value]
    for _ in range(MAX_NESTING + 1):
        inner: list[Any] = []
        for item in level:
            if isinstance(item, dict | list):
                inner += item.values() if isinstance(item, dict) else item
            elif isinstance(item, float) and math.isinf(item):
                raise ValueError("a number is too large")
        if not inner:
            return value
        level = inner
    raise ValueError(f"it is nested more than {MAX_NESTING} deep")
