"""Markdown that arrives in pieces. What is finished is rendered once, and only a short tail is redrawn."""

import re
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import ClassVar, NamedTuple

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.console import Console, ConsoleOptions, RenderableType
from rich.markdown import CodeBlock, Heading, Markdown, MarkdownElement, TableElement
from rich.syntax import Syntax
from rich.table import Table

from midstream._cli.display.screen import Screen
from midstream._cli.text import visible

# These rules would hide some of the model's text, or let it spell a control character.
_PARSER = (
    MarkdownIt("commonmark", {"html": False})
    .enable(["table", "strikethrough"])
    .disable(["entity", "image", "reference"])
)
_FENCE = re.compile(r"[\s>]*(```|~~~)")
_TAIL_LINES = 12
_TAIL_CHARACTERS = 1_500
# These cuts show, so they are put off: a table gets a second head, and a line a break.
_TABLE_ROWS = 60
_TABLE_CHARACTERS = 8_000
_LINE_CHARACTERS = 4_000


class _Heading(Heading):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        yield self.text


class _Code(CodeBlock):
    """With no frame or indentation, so that it can be copied, and a block that is cut shows no seam."""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        yield highlighted(str(self.text).removesuffix("\n"), self.lexer_name)


class _Table(TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        for table in super().__rich_console__(console, options):
            assert isinstance(table, Table)
            for column in table.columns:
                column.overflow = "fold"  # a long word would be cut off
            yield table


class _Markdown(Markdown):
    elements: ClassVar[dict[str, type[MarkdownElement]]] = {
        **Markdown.elements,
        "heading_open": _Heading,
        "table_open": _Table,
        "fence": _Code,
        "code_block": _Code,
    }

    def __init__(self, tokens: list[Token]) -> None:
        super().__init__("", hyperlinks=False)
        self.parsed = tokens
        for token in self.parsed:
            for child in token.children or ():
                if child.type == "softbreak":  # a model that breaks a line means it
                    child.type = "hardbreak"
                elif child.markup == "__" and child.nesting:  # far more often __init__ than bold
                    child.type, child.content, child.tag, child.nesting = "text", "__", "", 0


def highlighted(code: str, language: str) -> Syntax:
    return Syntax(code, language, theme="ansi_dark", word_wrap=True)


class StreamedMarkdown:
    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._pieces: list[str] = []
        self._tail = ""
        self._lines: list[str] = []
        self._repeated: int | None = None  # if the tail is the rest of a block: how many lines are not new

    def add(self, text: str) -> None:
        self._pieces.append(visible(text.replace("\r", "")))

    def advance(self) -> tuple[list[str], list[str]]:
        """The lines that are newly finished, and those of the tail."""
        finished: list[str] = []
        if self._pieces:
            self._tail += "".join(self._pieces)
            self._pieces.clear()
            while cut := _cut(self._tail):
                finished += self._new_lines(cut.done)
                self._tail = (cut.context or "") + cut.rest
                self._repeated = None if cut.context is None else len(self._render(cut.context))
            self._lines = self._new_lines(self._tail)
        return finished, self._lines

    def end(self) -> list[str]:
        """All that is left."""
        finished, tail = self.advance()
        self.drop()
        return finished + tail

    def drop(self) -> None:
        self._pieces, self._tail, self._lines, self._repeated = [], "", [], None

    def _new_lines(self, source: str) -> list[str]:
        """An empty line goes before a block."""
        lines = self._render(source)
        if self._repeated is not None:
            return lines[self._repeated :]
        return ["", *lines] if lines else []

    def _render(self, source: str) -> list[str]:
        """Block by block, so that the gap between two is the same whether or not they came together."""
        tokens = _PARSER.parse(source)
        edges = [n for n, token in enumerate(tokens) if token.level == 0 and token.nesting >= 0]
        blocks = (_Markdown(tokens[start:end]) for start, end in pairwise([*edges, None]))
        text = "\n\n".join(filter(None, ("\n".join(self._screen.lines(b)).strip("\n") for b in blocks)))
        return text.split("\n") if text else []


class _Cut(NamedTuple):
    done: str
    rest: str
    # Within a block: lines of `done` that must go before `rest`, for it to be read as it would have been.
    context: str | None = None


def _cut(source: str) -> _Cut | None:
    """Split off a start that more text cannot change."""
    # The last line is still being written: "1" may yet become an item of the list above it.
    *lines, last = re.split(r"(?<=\n)", source)
    tokens = _PARSER.parse("".join(lines))

    def at(number: int, context: str | None = None, head: str = "") -> _Cut:
        return _Cut("".join(lines[:number]), "".join([head, *lines[number:], last]), context)

    if len(blocks := _starts(tokens, level=0)) > 1:
        return at(blocks[-1])
    if len(lines) <= _TAIL_LINES and len(source) <= _TAIL_CHARACTERS:
        return None
    if tokens and tokens[0].type.endswith("list_open") and len(items := _starts(tokens, level=1)) > 1:
        return at(items[-1], "")
    worded = [n for n, line in enumerate(lines[:-1]) if re.search(r"\w", line) and not _FENCE.match(line)]
    anchor = max(worded, default=0)
    around = [(token.type, token.map[0]) for token in tokens if token.map and anchor in range(*token.map)]
    if (top := dict(around).get("table_open")) is not None:
        if anchor > top + 2 and (len(lines) > _TABLE_ROWS or len(source) > _TABLE_CHARACTERS):
            return at(anchor, "", head="".join(lines[top : top + 2]))
    elif worded:
        kept = sorted({anchor, *(start for kind, start in around if kind in ("list_item_open", "fence"))})
        if len(kept) <= anchor:
            return at(anchor + 1, "".join(lines[number] for number in kept))
    if len(source) <= (_LINE_CHARACTERS if top is None else 2 * _TABLE_CHARACTERS):
        return None
    start = len(source) - _TAIL_CHARACTERS
    end = source.rfind("\n", start) + 1 or source.rfind(" ", start) + 1 or start
    is_code = tokens and tokens[0].type == "fence" and _is_open(source[:end])
    return _Cut(source[:end], (f"{lines[blocks[0]][:80].rstrip()}\n" if is_code else "") + source[end:], "")


def _is_open(code: str) -> bool:
    return _PARSER.parse(f"{code}\n\ntext")[-1].type == "fence"


def _starts(tokens: Sequence[Token], *, level: int) -> list[int]:
    return [token.map[0] for token in tokens if token.level == level and token.map]
