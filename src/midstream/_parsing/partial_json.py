"""An incremental JSON parser, for showing a value while it grows. It validates nothing."""

from __future__ import annotations

import json
import re
from typing import Any

# Whole escapes only. The first half of a surrogate pair waits until what follows it is known.
_STRING_RUN = re.compile(
    r"""(?: [^"\\]++ | \\[^u]
          | \\u(?![dD][89abAB])[0-9a-fA-F]{4}
          | \\u[0-9a-fA-F]{4} (?: \\u[dD][c-fC-F][0-9a-fA-F]{2} | (?=[^\\]|\\[^u]|\\u[0-9a-fA-F]{4}) )
        )*+""",
    re.VERBOSE,
)
_TOKEN = re.compile(r'[\s,:]*+(?:"([^"\\]*+)"|([\[\]{}"])|([^\s,:\[\]{}"]++))?')
_decode = json.JSONDecoder(strict=False).decode

_LONGEST_TOKEN = 5_000
# A partial copies the containers that are still open. To keep that linear, each new character buys the
# copying of this many items, and an open string counts as one item for every so many characters.
_ITEMS_PER_CHARACTER = 64
_CHARACTERS_PER_ITEM = 64

_NOTHING: Any = object()


class PartialJson:
    """Feed it one JSON value in pieces, and take a `partial` whenever one is wanted."""

    def __init__(self) -> None:
        # Open containers hold only finished values, which never change and so are shared by partials.
        self._open: list[Any] = []
        self._keys: list[str | None] = []
        self._string: list[str] | None = None
        self._string_length = 0
        self._held = ""
        self._stopped = False
        self._partial: Any = None
        self._changed = False
        self._credit = 0

    def feed(self, text: str) -> None:
        self._credit += len(text) * _ITEMS_PER_CHARACTER
        if self._held:
            text, self._held = self._held + text, ""
        position, length = 0, len(text)
        try:
            while position < length and not self._stopped:
                if self._string is None:
                    position = self._read_token(text, position)
                else:
                    position = self._read_string(self._string, text, position)
            if len(self._held) > _LONGEST_TOKEN:
                raise ValueError("no number or escape is this long")
        except ValueError:
            self._stopped = True  # the last partial stands; validation will say what is wrong

    def finish(self) -> None:
        """The text has ended, which is the only sign that a bare number has."""
        self.feed(" ")

    def partial(self) -> Any:
        """The value so far, which never changes afterwards. The same object again if nothing is new."""
        if not self._changed:
            return self._partial
        cost = sum(map(len, self._open)) + self._string_length // _CHARACTERS_PER_ITEM
        if cost > self._credit:
            return self._partial
        value = _NOTHING
        if self._string is not None and not self._wants_key():
            value = "".join(self._string)
            self._string[:] = [value]
        for container, key in zip(reversed(self._open), reversed(self._keys), strict=True):
            copied = container.copy()
            if value is not _NOTHING and key is None:
                copied.append(value)
            elif value is not _NOTHING:
                copied[key] = value
            value = copied
        self._partial, self._changed, self._credit = value, False, 0
        return value

    def take_items(self) -> list[Any]:
        """The items of a top-level list that have closed since the last call. They are not kept."""
        root = self._open[0] if self._open else self._partial
        if not isinstance(root, list):
            return []
        items = root.copy()
        root.clear()
        return items

    def _read_token(self, text: str, position: int) -> int:
        token = _TOKEN.match(text, position)
        assert token
        string, mark, word = token.groups()
        if string is not None:
            self._add_string(string)
        elif mark == '"':
            self._string = []
            self._changed |= not self._wants_key()
        elif mark == "{" or mark == "[":
            if self._wants_key():
                raise ValueError("a key must be a string")
            self._open.append({} if mark == "{" else [])
            self._keys.append(None)
            self._changed = True
        elif mark:
            if not self._open:
                raise ValueError("nothing is open")
            self._keys.pop()
            self._add(self._open.pop())
        elif word and token.end() == len(text):
            self._held = word
        elif word:
            self._add(_decode(word))
        return token.end()

    def _read_string(self, pieces: list[str], text: str, position: int) -> int:
        run = _STRING_RUN.match(text, position)
        assert run
        if piece := run[0]:
            pieces.append(_decode(f'"{piece}"') if "\\" in piece else piece)
            self._string_length += len(piece)
            self._changed |= not self._wants_key()
        end = run.end()
        if text[end : end + 1] != '"':
            self._held = text[end:]
            return len(text)
        self._string, self._string_length = None, 0
        self._add_string("".join(pieces))
        return end + 1

    def _wants_key(self) -> bool:
        return bool(self._open) and self._keys[-1] is None and type(self._open[-1]) is dict

    def _add_string(self, string: str) -> None:
        if self._wants_key():
            self._keys[-1] = string
        else:
            self._add(string)

    def _add(self, value: Any) -> None:
        if not self._open:
            self._partial, self._changed, self._stopped = value, False, True
            return
        if self._keys[-1] is not None:
            self._open[-1][self._keys[-1]] = value
            self._keys[-1] = None
        elif type(self._open[-1]) is list:
            self._open[-1].append(value)
        else:
            raise ValueError("a key must be a string")
        self._changed = True
