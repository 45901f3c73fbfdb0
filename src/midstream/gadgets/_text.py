"""Read text files, whatever their encoding."""

import codecs
import io
import os
import stat
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO, TextIO

from midstream._core.errors import GadgetError

MAX_FILE_BYTES = 20_000_000
MAX_PAGE_CHARACTERS = 100_000
# A few accents in a file of code cannot tell single-byte code pages apart, so Western is the only one.
_ENCODINGS = (
    "ascii utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 utf-32-le utf-32-be cp1252 iso8859-1 "
    "cp932 euc_jis_2004 gb18030 big5hkscs cp949"
)
# Logs, manual pages and DOS files hold these, but chardet takes them for binary data, or at least not UTF-8.
_TEXT_CONTROLS = bytes.maketrans(b"\a\b\v\f\x1a\x1b", b" " * 6)


def check_regular(mode: int) -> None:
    if stat.S_ISDIR(mode):
        raise OSError("it is a directory. Name a file, or use ListDirectory")
    if not stat.S_ISREG(mode):
        raise OSError("it is a pipe, socket or device, not a regular file")


def open_regular(path: Path) -> BinaryIO:
    check_regular(path.stat().st_mode)
    # Should a pipe have taken the file's place since, opening it must not wait for a writer.
    return open(path, "rb", opener=lambda name, flags: os.open(name, flags | getattr(os, "O_NONBLOCK", 0)))


def read_bytes(path: Path) -> bytes:
    with open_regular(path) as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise OSError(f"it is over the limit of {MAX_FILE_BYTES // 10**6} MB. Use RunCommand")
    return data


def codec_of(data: bytes) -> str:
    """The data's codec, in the form that leaves a byte order mark in the text, so that it is written back."""
    import chardet

    found = chardet.detect(
        data.translate(_TEXT_CONTROLS),
        max_bytes=MAX_FILE_BYTES,
        include_encodings=_ENCODINGS.split(),
        compat_names=False,
    )
    if found["encoding"] is None:
        raise OSError(f"it seems to be binary ({found['mime_type']}), not text. Inspect it with RunCommand")
    name = codecs.lookup(found["encoding"]).name
    if name in ("utf-16", "utf-32"):
        return name + ("-le" if data.startswith(codecs.BOM_LE) else "-be")
    return "utf-8" if name in ("ascii", "utf-8-sig") else name


def read_page(path: Path, first: int, last: int | None) -> str:
    """Lines `first` to `last`, or as many of them as fit a page, followed by how to read on."""
    if last is not None and last < first:
        raise GadgetError(f"end_line ({last}) is before start_line ({first}).")
    with open_regular(path) as file:
        codec = codec_of(file.read(MAX_FILE_BYTES))
        file.seek(0)
        # As in an edit, a lone carriage return ends a line only in a file that has no line feeds.
        sample = file.read(MAX_PAGE_CHARACTERS).decode(codec, "replace")
        file.seek(0)
        newline = "\n" if "\n" in sample else None
        with io.TextIOWrapper(file, codec, errors="replace", newline=newline) as text:
            return _page(_line_starts(text), first, last).removeprefix("\ufeff")


def _line_starts(text: TextIO) -> Iterator[str]:
    """Each line, cut to just over a page, so that none can fill the memory."""
    while line := text.readline(MAX_PAGE_CHARACTERS + 1):
        yield line.replace("\r\n", "\n")
        while line and not line.endswith("\n"):
            line = text.readline(MAX_PAGE_CHARACTERS)


def _page(lines: Iterator[str], first: int, last: int | None) -> str:
    page: list[str] = []
    room, number = MAX_PAGE_CHARACTERS, 0
    for number, line in enumerate(lines, 1):
        if number < first:
            continue
        if len(line) > room and page:
            return f"{''.join(page)}[Lines {first}-{number - 1} shown. Read on with start_line={number}.]"
        if len(line) > room:
            return (
                f"{line[:room]}\n[Line {number} is cut at {room} characters; RunCommand can show the rest. "
                f"Read on with start_line={number + 1}.]"
            )
        page.append(line)
        room -= len(line)
        if number == last:
            break
    if first > max(number, 1):
        raise GadgetError(f"start_line is {first}, but the file ends at line {number}.")
    return "".join(page)
