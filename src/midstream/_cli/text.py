"""Text on its way in from a user's files, and on its way out to a terminal."""

import hashlib
import os
import re
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path
from typing import BinaryIO

from midstream import UsageError
from midstream._core.excerpts import shorten
from midstream._core.open_databases import is_open_database
from midstream.gadgets._text import decode_or_warn

_MAX_INPUT_BYTES = 32_000_000

# Controls, and the characters that hide or reorder their neighbours. Joiners stay: scripts need them.
_UNSEEN = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\u200b\u2028-\u202e\u2060-\u2069\ud800-\udfff\ufeff\U000e0000-\U000e007f]"
)


def visible(text: str) -> str:
    """`text`, with all that a terminal would obey or hide written as an escape."""
    return _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], text)


def visible_json(line: str) -> str:
    """These are legal in JSON, but a terminal obeys some, and some readers take others for a line's end."""
    return re.sub("[\x7f-\x9f\u2028\u2029]", lambda found: f"\\u{ord(found[0]):04x}", line)


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def one_line(text: str, limit: int = 60) -> str:
    """The start of a text, as a title or a label."""
    return shorten(" ".join(text[:1_000].split()), limit)


def key_of(name: str | Path) -> str:
    """A short name for a folder or a chat, which is safe in any file's name."""
    return hashlib.sha256(os.fsencode(name)).hexdigest()[:16]


def nearest(name: str, known: Iterable[str]) -> str:
    """A sentence that offers the known name that is most like `name`, or else all of them."""
    spellings = {candidate.lower(): candidate for candidate in known}
    if close := get_close_matches(name[:200].lower(), spellings, n=1):
        return f"Did you mean {spellings[close[0]]!r}?"
    return f"There are: {', '.join(spellings.values())}."


def openable(path: str | Path) -> Path:
    if is_open_database(path):
        raise UsageError(f"Cannot read {path}: it belongs to a database that this program has open.")
    return Path(path)


def read_file(path: Path) -> str:
    try:
        with openable(path).open("rb") as file:
            return read_stream(file, str(path))
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def read_stream(stream: BinaryIO, name: str) -> str:
    """All of the text, in UTF-8 or UTF-16, whatever its line ends."""
    data = stream.read(_MAX_INPUT_BYTES + 1)
    if len(data) > _MAX_INPUT_BYTES:
        raise UsageError(f"{name} is larger than {_MAX_INPUT_BYTES:,} bytes. Give a part of it.")
    try:
        return decode_or_warn(data, name)
    except OSError:
        raise UsageError(f"{name} is not text. Save it as UTF-8, or give a picture with --image.") from None
