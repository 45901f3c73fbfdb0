"""Files that a message names: after an @, or dragged into the window."""

import os
import re
from collections.abc import Iterator
from itertools import accumulate
from pathlib import Path
from urllib.parse import unquote

from midstream import Document, Image
from midstream._cli.text import openable, read_file
from midstream.gadgets._seen import file_prompt

Part = str | Image | Document

_MENTION = re.compile(r"""(?<![^\s(])(?:(@)|(?=['"]?(?:~?/|file://)))(?=(.{1,500}))""")
_MOST_WORDS = 12
_PICTURES = (".png", ".jpg", ".jpeg", ".gif", ".webp")


def as_path(text: str) -> str:
    """The path that a terminal wrote as `text`: quoted, with backslashes, as a URL, or just as it is."""
    bare = text.strip("'\"").replace("'\\''", "'")
    unescaped = (
        unquote(bare.removeprefix("file://")) if bare.startswith("file://") else re.sub(r"\\(.)", r"\1", bare)
    )
    spellings = (os.path.expanduser(path) for path in (bare, unescaped))  # noqa: PTH111
    return next(filter(os.path.exists, spellings), bare)


def mentioned(message: str) -> dict[str, Part]:
    """The content of each file after an @, and of each picture or PDF whose absolute path is there."""
    parts: dict[str, Part] = {}
    for at, rest in _MENTION.findall(message):
        # A path may hold spaces, so it ends at the first word that makes it a file's.
        starts = accumulate(re.findall(r"\s*\S+", rest)[:_MOST_WORDS])
        spellings = (as_path(text) for start in starts for text in (start, start.rstrip(".,;:!?)")))
        name = next(filter(os.path.isfile, spellings), "")
        if name.lower().endswith(_PICTURES):
            parts[name] = Image.from_file(openable(name))
        elif name.lower().endswith(".pdf"):
            parts[name] = Document.from_file(openable(name))
        elif name and at:
            parts[name] = file_prompt(name, read_file(Path(name)))
    return parts


def completions(typed: str) -> Iterator[tuple[str, int]]:
    """For text that ends in a mention: each name that completes it, and how many characters that replaces."""
    if found := re.search(r"(?<![^\s(])@((?:\\.|\S)*)\Z", typed):
        folder, slash, start = found[1].rpartition("/")
        prefix = start.replace("\\ ", " ")
        for path in sorted(Path(as_path(folder + slash)).glob("*")):
            if path.name.startswith(prefix) and (prefix or not path.name.startswith(".")):
                yield path.name.replace(" ", "\\ ") + "/" * os.path.isdir(path), len(start)  # noqa: PTH112
