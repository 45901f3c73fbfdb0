"""`FindGadgets`, which searches the deferred gadgets. Only an agent that has one imports this."""

from __future__ import annotations

import re
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from typing import Any

from midstream._core.excerpts import shorten
from midstream._engine.context.excerpts import size_of_spec
from midstream._engine.context.loaded import FIND_GADGETS, entry
from midstream._gadget import Gadget, gadget

_MOST_FOUND = 5
_MOST_QUERY_WORDS = 500
_DESCRIPTION_CHARACTERS = 120
_ASSUMED_WINDOW = 128_000
_CHARACTERS_PER_TOKEN = 4

# A word ends inside camelCase. Chinese and Japanese have no spaces, so each character counts as a word.
_WORD_BREAK = re.compile(r"(?<=[a-z0-9])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z]{2})|(?=[぀-鿿])|(?<=[぀-鿿])")
_WORD = re.compile(r"[^\W_]+")
_FILLERS = re.compile(
    "a|an|and|are|as|at|be|by|can|could|do|for|from|have|how|i|in|is|it|me|my|of|on|or|please|that|the|this"
    "|to|want|what|with|would|you"
)


class Finder:
    """`signature` says how a script calls a gadget, if the agent has scripts and they can call it."""

    def __init__(self, gadgets: Sequence[Gadget], signature: Callable[[Gadget], str | None] | None) -> None:
        self._gadgets = gadgets
        self._signature = signature

    @gadget(name=FIND_GADGETS, read_only=True)
    def find_gadgets(self, query: str) -> str:
        """Search for more tools: you have many that are not listed. Search before you say that something
        cannot be done. The best five are loaded, and can be called from your next reply on.

        Args:
            query: What the tool should do, in a few words, or its name.
        """
        lines = []
        for found in best_matches(self._gadgets, query):
            lines.append(entry(found.name, shorten(found.description, _DESCRIPTION_CHARACTERS)))
            if signature := self._signature and self._signature(found):
                lines.append(f"  In a script: {signature}")
        return "\n".join(["You can now call:", *lines]) if lines else "Nothing matches. Try other words."


def best_matches(gadgets: Sequence[Gadget], query: str) -> list[Gadget]:
    """Those that the query names, and then the best by SQLite's BM25.

    The index takes milliseconds to build, so each search has its own, of just the gadgets that are enabled.
    """
    names = set(re.findall(r"[\w-]+", query))
    # A name that is a plain word, such as `search`, is more often meant as that word.
    named = [g for g in gadgets if g.name in names and (len(names) == 1 or len(_words(g.name)) > 1)]
    words = [word for word in dict.fromkeys(_words(query)) if not _FILLERS.fullmatch(word)]
    if not words:
        return named[:_MOST_FOUND]
    with closing(sqlite3.connect(":memory:")) as index:
        index.execute("CREATE VIRTUAL TABLE gadgets USING fts5(words, tokenize='porter unicode61')")
        index.executemany("INSERT INTO gadgets (rowid, words) VALUES (?, ?)", enumerate(map(_text, gadgets)))
        rows = index.execute(
            "SELECT rowid FROM gadgets WHERE gadgets MATCH ? ORDER BY rank, rowid LIMIT ?",
            [" OR ".join(f'"{word}"' for word in words[:_MOST_QUERY_WORDS]), _MOST_FOUND],
        )
        return [*dict.fromkeys([*named, *(gadgets[place] for (place,) in rows)])][:_MOST_FOUND]


def crowds_window(gadgets: Iterable[Gadget], window_tokens: int | None) -> bool:
    """Whether these gadgets would take a tenth of the window, and so are better deferred."""
    tokens = sum(size_of_spec(gadget._spec) for gadget in gadgets) / _CHARACTERS_PER_TOKEN
    return tokens >= (window_tokens or _ASSUMED_WINDOW) / 10


def _text(gadget: Gadget) -> str:
    return " ".join(_words(" ".join([gadget.name, gadget.description, *_prose(gadget._spec.schema)])))


def _prose(schema: Any) -> Iterator[str]:
    """The names, descriptions and choices of the parameters, at any depth."""
    if isinstance(schema, list):
        for item in schema:
            yield from _prose(item)
    elif isinstance(schema, dict):
        for key, value in schema.items():
            if key in ("properties", "enum") and isinstance(value, dict | list):
                yield from map(str, value)
            elif key == "description" and isinstance(value, str):
                yield value
            yield from _prose(value)


def _words(text: str) -> list[str]:
    """A word in camelCase counts whole and in parts, so that `github` and `hub` both find GitHub."""
    words = []
    for word in _WORD.findall(text):
        parts = [part for part in _WORD_BREAK.split(word) if part]
        words += [word, *parts] if len(parts) > 1 else parts
    return [word.lower() for word in words]
