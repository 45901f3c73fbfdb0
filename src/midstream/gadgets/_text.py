"""Read text files: in the Unicode encoding that they have, or in another that is named."""

import codecs
import io
import logging
import os
import re
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, NamedTuple, TextIO

from midstream._core.encoding import well_formed
from midstream._core.errors import GadgetError, UsageError
from midstream._core.media import Document, Image
from midstream._core.open_databases import is_open_database

MAX_FILE_BYTES = 20_000_000
MAX_PAGE_CHARACTERS = 100_000
# The strictest provider takes 5 MB once it is in base64, and a picture that it refuses ends the run.
_MAX_IMAGE_BYTES = 3_750_000
# With code pages among these, one stray byte would make chardet take a UTF-8 file for one of them.
_ENCODINGS = (
    "ascii",
    "utf-8",
    "utf-8-sig",
    "utf-16",
    "utf-16-le",
    "utf-16-be",
    "utf-32",
    "utf-32-le",
    "utf-32-be",
)
_SAMPLE_BYTES = 8_000
# Logs, manual pages and DOS files hold these, but chardet takes them for binary data, or at least not UTF-8.
_TEXT_CONTROLS = bytes.maketrans(b"\a\b\v\f\x1a\x1b", b" " * 6)
PAGE_FOOTER = re.compile(r"(?m)^\[Lines? \d.* Read on with start_line=\d+\.\](\n\[Encoding: .*)?\n?\Z")
ENCODING_NOTE = re.compile(r"\n\[Encoding: [^\n]*\]\n?\Z")


class NotText(OSError):
    """The data is binary, or a database."""


class Page(NamedTuple):
    text: str
    last: int | None  # The last line that it shows whole, or None if it reaches the end of the file.
    is_cut: bool = False  # It holds less than was asked for.


def check_regular(mode: int) -> None:
    if stat.S_ISDIR(mode):
        raise OSError("it is a directory. Name a file, or use ListDirectory")
    if not stat.S_ISREG(mode):
        raise OSError("it is a pipe, socket or device, not a regular file")


def check_not_a_store(path: str | Path) -> None:
    """Even to read an open store's file would cost this process its locks on it."""
    if is_open_database(path):
        raise NotText("it belongs to a database that this program has open. Leave it alone")


def open_regular(path: Path) -> BinaryIO:
    check_regular(path.stat().st_mode)
    return open(path, "rb", opener=open_unblocked)


def open_unblocked(name: str, flags: int) -> int:
    """Should a pipe have taken a file's place, opening it must not wait for a writer."""
    check_not_a_store(name)
    return os.open(name, flags | getattr(os, "O_NONBLOCK", 0))


def read_bytes(path: Path) -> bytes:
    with open_regular(path) as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise OSError(f"it is over the limit of {MAX_FILE_BYTES // 10**6} MB. Use RunCommand")
    return data


def decode(data: bytes, codec: str | None = None) -> str:
    """The text as a model is shown it: with plain line endings, and no byte order mark. Raises `NotText`."""
    return with_line_feeds(data.decode(codec or codec_of(data), "replace")).removeprefix("\ufeff")


def decode_or_warn(data: bytes, name: object) -> str:
    """For a user's own file, whose encoding no model can name. Raises `NotText`."""
    if undecodable(data, codec := codec_of(data)):
        logging.getLogger("midstream").warning(
            "%s is not all UTF-8, so some of its letters are lost. Save it as UTF-8.", name
        )
    return decode(data, codec)


def codec_of(data: bytes) -> str:
    """The data's codec, in the form that leaves a byte order mark in the text, so that it is written back."""
    import chardet

    found = chardet.detect(
        data[:_SAMPLE_BYTES].translate(_TEXT_CONTROLS),
        include_encodings=_ENCODINGS,
        no_match_encoding="utf-8",
        compat_names=False,
    )
    if found["encoding"] is None:
        raise NotText(f"it seems to be binary ({found['mime_type']}), not text. Inspect it with RunCommand")
    return named_codec(found["encoding"], data)


def named_codec(encoding: str, data: bytes) -> str:
    try:
        b"\xff".decode(encoding, "replace")
    except (LookupError, ValueError):
        raise GadgetError(
            f"There is no encoding {encoding!r}. Leave it out, or name one like cp1251."
        ) from None
    name = codecs.lookup(encoding).name
    if name in ("utf-16", "utf-32"):
        return name + ("-be" if data.startswith((codecs.BOM_BE, codecs.BOM_UTF32_BE)) else "-le")
    return "utf-8" if name in ("ascii", "utf-8-sig") else name


def with_line_feeds(text: str) -> str:
    """A lone carriage return ends a line only in a text that has no line feeds."""
    return text.replace("\r\n" if "\n" in text else "\r", "\n") if "\r" in text else text


def encoding_note(codec: str) -> str:
    return "" if codec.startswith("utf") else f"\n[Encoding: {codec}]"


def undecodable(data: bytes, codec: str) -> str:
    """Words for a model about bytes that are not of this codec, if there are any."""
    try:
        codecs.getincrementaldecoder(codec)().decode(data, final=len(data) <= MAX_FILE_BYTES)
    except UnicodeDecodeError as error:
        sample = error.object[error.start : error.start + 12]
        return (
            f"it has bytes that are not {codec}, as at {sample!r}. Read it with its encoding, such as "
            f"cp1252, cp1251 or cp932, or with encoding={codec} if those are only stray bytes"
        )
    return ""


def unicode_codec_of(data: bytes) -> str | None:
    with suppress(NotText):
        return None if undecodable(data, codec := codec_of(data)) else codec
    return None


def media_in(data: bytes, path: Path) -> Image | Document | None:
    """The picture or PDF in a file's data. Text that only speaks of their signatures is neither."""
    head = data[:1_024]
    if head.startswith(b"%PDF-") or (b"%PDF-" in head and path.suffix.lower() == ".pdf"):
        return Document.from_bytes(read_bytes(path), well_formed(path.name))
    with suppress(UsageError):
        if b"\0" in head and Image.from_bytes(head):
            if len(data) > _MAX_IMAGE_BYTES:
                raise OSError(f"it is a picture of over {_MAX_IMAGE_BYTES / 10**6} MB. Scale it down")
            return Image.from_bytes(data)
    return None


def read_page(file: BinaryIO, codec: str, first: int, last: int | None, size: int) -> Page:
    """Lines `first` to `last`, or as many of them as fit `size` characters, followed by how to read on."""
    if last is not None and last < first:
        raise GadgetError(f"end_line ({last}) is before start_line ({first}).")
    file.seek(0)
    # As in an edit, a lone carriage return ends a line only in a file that has no line feeds.
    sample = file.read(MAX_PAGE_CHARACTERS).decode(codec, "replace")
    counted = file.seek(0, os.SEEK_END) <= MAX_FILE_BYTES
    file.seek(0)
    with io.TextIOWrapper(file, codec, errors="replace", newline="\n" if "\n" in sample else None) as text:
        page = _page(_line_starts(text, size), first, last, size, counted)
    return page._replace(text=page.text.removeprefix("\ufeff"))


def _line_starts(text: TextIO, size: int) -> Iterator[str]:
    """Each line, cut to just over a page, so that none can fill the memory."""
    while line := text.readline(size + 2):
        yield line.replace("\r\n", "\n")
        while line and not line.endswith("\n"):
            line = text.readline(MAX_PAGE_CHARACTERS)


def _page(lines: Iterator[str], first: int, last: int | None, room: int, counted: bool) -> Page:
    page: list[str] = []
    number = 0
    for number, line in enumerate(lines, 1):
        if number < first:
            continue
        if len(line) > room:
            if page:
                of = f" of {number + sum(1 for _ in lines)}" if counted else ""
                shown = f"Lines {first}-{number - 1}{of} shown"
                return Page(f"{''.join(page)}[{shown}. Read on with start_line={number}.]", number - 1, True)
            cut = f"Line {number} is cut at {room} characters; RunCommand can show the rest"
            return Page(f"{line[:room]}\n[{cut}. Read on with start_line={number + 1}.]", number - 1, True)
        page.append(line)
        room -= len(line)
        if number == last:
            return Page("".join(page), last if next(lines, None) else None)
    if first > max(number, 1):
        raise GadgetError(f"start_line is {first}, but the file ends at line {number}.")
    return Page("".join(page), None)
