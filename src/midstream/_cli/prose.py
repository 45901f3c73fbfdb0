"""Markdown that arrives in pieces. What is finished is rendered once, and only a short tail is redrawn."""

from collections.abc import Iterator, Sequence
from typing import ClassVar

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.console import Console, ConsoleOptions, RenderableType
from rich.markdown import CodeBlock, Heading, Markdown, MarkdownElement, TableElement
from rich.syntax import Syntax
from rich.table import Table

from midstream._cli.screen import Screen
from midstream._cli.text import visible

# These rules would hide some of the model's text, or let it spell a control character.
_PARSER = (
    MarkdownIt("commonmark", {"html": False})
    .enable(["table", "strikethrough"])
    .disable(["entity", "image", "reference"])
)
_TAIL_LINES = 12
_TAIL_CHARACTERS = 1_500
_TABLE_CHARACTERS = 8_000  # a table that is cut gets a second head, so it may grow further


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

    def __init__(self, source: str) -> None:
        super().__init__("", hyperlinks=False)
        self.parsed = _PARSER.parse(source)
        for token in self.parsed:
            for child in token.children or ():
                if child.type == "softbreak":  # a model that breaks a line means it
                    child.type = "hardbreak"


def highlighted(code: str, language: str) -> Syntax:
    return Syntax(code, language, theme="ansi_dark", word_wrap=True)


class Prose:
    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        self._pieces: list[str] = []
        self._tail = ""
        self._lines: list[str] = []
        self._continues = False  # whether the tail is the rest of a block that was cut

    def add(self, text: str) -> None:
        self._pieces.append(visible(text.replace("\r", "")))

    def advance(self) -> tuple[list[str], list[str]]:
        """The lines that are newly finished, and those of the tail."""
        finished: list[str] = []
        if self._pieces:
            self._tail += "".join(self._pieces)
            self._pieces.clear()
            while cut := _cut(self._tail):
                done, self._tail, within_block = cut
                finished += self._render(done)
                self._continues = within_block
            self._lines = self._render(self._tail)
        return finished, self._lines

    def end(self) -> list[str]:
        """All that is left."""
        finished, tail = self.advance()
        self.drop()
        return finished + tail

    def drop(self) -> None:
        self._pieces, self._tail, self._lines, self._continues = [], "", [], False

    def _render(self, source: str) -> list[str]:
        """A block's lines. An empty one goes before them, unless they go on from the last."""
        lines = self._screen.lines(_Markdown(source))
        text = "\n".join(lines).rstrip("\n")
        # Where code was cut, an empty line is part of it.
        if not (self._continues and source.lstrip(" ").startswith(("```", "~~~"))):
            text = text.lstrip("\n")
        return (text if self._continues else f"\n{text}").split("\n") if text else []


def _cut(source: str) -> tuple[str, str, bool] | None:
    """Split off a start that more text cannot change, and say whether the cut is within a block."""
    lines = source.split("\n")
    # The last line is still being written: "1" may yet become an item of the list above it.
    tokens = _PARSER.parse("\n".join(lines[:-1]))
    if len(blocks := _starts(tokens, level=0)) > 1:
        return "\n".join([*lines[: blocks[-1]], ""]), "\n".join(lines[blocks[-1] :]), False
    kind, top = (tokens[0].type, blocks[0]) if tokens else ("", 0)
    if kind == "table_open":
        if len(source) > _TABLE_CHARACTERS and len(lines) > top + 4:
            return "\n".join(lines[:-2]), "\n".join([*lines[top : top + 2], *lines[-2:]]), True
    elif len(lines) <= _TAIL_LINES and len(source) <= _TAIL_CHARACTERS:
        return None
    elif kind.endswith("list_open") and len(items := _starts(tokens, level=1)) > 1:
        return "\n".join(lines[: items[-1]]), "\n".join(lines[items[-1] :]), True
    elif kind == "fence" and (kept := top + tokens[0].content.rstrip("\n").count("\n") + 1) > top + 1:
        return "\n".join([*lines[:kept], ""]), "\n".join([lines[top], *lines[kept:]]), True
    if len(source) <= _TABLE_CHARACTERS:
        return None
    # One huge paragraph, item or line: cut at a late break, at some cost to its formatting.
    start = len(source) - _TAIL_CHARACTERS
    at = source.rfind("\n", start) + 1 or source.rfind(" ", start) + 1 or start
    return source[:at], (f"{lines[top][:80]}\n" if kind == "fence" else "") + source[at:], True


def _starts(tokens: Sequence[Token], *, level: int) -> list[int]:
    return [token.map[0] for token in tokens if token.level == level and token.map]
