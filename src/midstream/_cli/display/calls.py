"""How a call looks: while it is written, waits and runs, when it has ended, and when it asks for approval."""

import json
import re
import shlex
import time
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from rich.cells import chop_cells
from rich.console import Console, ConsoleOptions, Group, RenderableType
from rich.padding import Padding
from rich.segment import Segment
from rich.style import Style
from rich.table import Table
from rich.text import Text

from midstream import GadgetCall, GadgetResult
from midstream._cli.text import counted, visible

_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_MARKS = {"ok": ("✓", "green"), "error": ("✗", "red")}
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}
_GLIMPSE_CHARACTERS = 300
_UNFOLDED_LINES = 20


def spinner() -> str:
    return _SPINNER[int(time.monotonic() * 10) % len(_SPINNER)]


@dataclass
class OpenCall:
    """A call that has no outcome yet."""

    name: str
    written: int = 0
    call: GadgetCall | None = None
    started: float | None = None
    progress: str = ""

    def line(self) -> RenderableType:
        if self.call is None:
            return _row(Text("✎", "cyan"), self.name, {}, f"writing, {counted(self.written, 'character')}")
        if self.started is None:
            return _row(Text("·", "dim"), self.name, self.call.parameters, "waiting")
        state = f"running {time.monotonic() - self.started:.1f}s"
        row = _row(Text(spinner(), "cyan"), self.name, self.call.parameters, state)
        latest = self.progress.rstrip().rpartition("\n")[2].rpartition("\r")[2]
        return Group(row, _glimpse(latest)) if latest else row


def summary_line(result: GadgetResult) -> RenderableType:
    mark, style = _MARKS.get(result.status, ("⊘", "yellow"))
    seconds = f"{result.seconds:.1f}s" if result.seconds >= 1 else f"{result.seconds * 1000:.0f}ms"
    state = {"ok": seconds, "error": f"failed {seconds}"}.get(result.status, result.status)
    return _row(Text(mark, style), result.gadget_name, result.parameters, state)


def outcome(result: GadgetResult, *, in_full: bool) -> RenderableType:
    parts = [summary_line(result)]
    lines = result.text.replace("\r\n", "\n").strip("\n").split("\n") if result.text else []
    if in_full:
        parts += [_Exact(text, "dim") for text in (*_parameters(result.parameters), *lines)]
    elif result.status != "ok" and len(lines) == 1 and len(lines[0]) <= _GLIMPSE_CHARACTERS:
        parts.append(indented(Text(visible(lines[0]), "dim")))
    elif result.gadget_name == "EditFile" and result.status == "ok":
        changed = [line for line in lines if line.startswith(("+", "-"))] or lines
        parts += [_glimpse(line, _DIFF_STYLES.get(line[:1], "dim")) for line in _excerpt(changed, 6, 0)]
    elif result.gadget_name in ("RunCommand", "ReadCommand", "StopCommand") or result.status != "ok":
        parts += map(_glimpse, _excerpt(lines, 1, 2))  # a verdict is usually at the end
    else:
        parts += map(_glimpse, _excerpt(lines, 3, 0))
    return Group(*parts)


def _excerpt(lines: list[str], first: int, last: int) -> list[str]:
    hidden = len(lines) - first - last
    return lines if hidden < 2 else [*lines[:first], f"… {hidden:,} more lines", *lines[first + hidden :]]


def script_of(invocation_id: str) -> str:
    """The id of the script that made a call, or nothing."""
    script, _, number = invocation_id.rpartition("/")
    return script if number.isdigit() else ""


def is_foldable(diff: str | None) -> bool:
    """Only a new file is: it destroys nothing."""
    return diff is not None and diff.startswith("--- /dev/null") and diff.count("\n") > 2 * _UNFOLDED_LINES


def proposal(call: GadgetCall, diff: str | None, *, is_folded: bool) -> RenderableType:
    """All that a call would do. Nothing is cut or hidden, unless it says so."""
    if diff is None:
        body = Group(*(_Exact(line) for line in _parameters(call.parameters)))
    else:
        lines = diff.removesuffix("\n").split("\n")
        body = diff_lines(_excerpt(lines, _UNFOLDED_LINES, 0) if is_folded else lines)
    return Group(Text.assemble(("? ", "yellow"), (call.gadget_name, "bold")), body)


def diff_lines(lines: list[str]) -> Group:
    return Group(*(_Exact(line, _DIFF_STYLES.get(line[:1], "")) for line in lines))


def hosted(name: str, parameters: Mapping[str, Any]) -> RenderableType:
    return _row(Text("✓", "green"), name, parameters, "by the provider")


@dataclass
class _Exact:
    """An indented line that keeps every space. Where it wraps is marked, so it cannot pass for two."""

    line: str
    style: str = ""

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment]:
        pieces = chop_cells(visible(self.line).expandtabs(4), max(options.max_width - 2, 2))
        for number, piece in enumerate(pieces or [""]):
            yield Segment("↪ " if number else "  ", Style(dim=True))
            yield Segment(piece, console.get_style(self.style or "none"))
            yield Segment.line()


def _parameters(parameters: Mapping[str, Any]) -> Iterator[str]:
    """Each as JSON, but a text of several lines is shown as they are, behind a bar."""
    for name, value in parameters.items():
        items = value if isinstance(value, list) else [value]
        texts = [item.split("\n") if isinstance(item, str) and "\n" in item else None for item in items]
        yield f"{_json(name)[1:-1]}: {'' if any(texts) else _json(value)}"
        for item, lines in zip(items, texts, strict=True) if any(texts) else ():
            yield from (
                (f"{'│' if n else '┌'} {line}" for n, line in enumerate(lines))
                if lines
                else [f"  {_json(item)}"]
            )


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=str)


def _summary(parameters: Mapping[str, Any]) -> str:
    """The first parameter, which says most, and those of the others that are short."""
    words: list[str] = []
    for name, value in parameters.items():
        if name == "argv" and isinstance(value, list):
            value = shlex.join(map(str, value))
        text = (value if isinstance(value, str) else _json(value))[:_GLIMPSE_CHARACTERS]
        if name in ("content", "search", "replace") or value is None:
            continue
        if not words:
            words.append(text)
        elif len(text) <= 30:
            words.append(f"{name}={text}")
    return re.sub(r"\s+", " ", " ".join(words))


def _row(mark: Text, name: str, parameters: Mapping[str, Any], state: str) -> Table:
    """One line. In a narrow window the parameters give way, and the state stays."""
    label = Text.assemble(mark, " ", (visible(name).replace("\n", " "), "bold"), no_wrap=True)
    if summary := _summary(parameters):
        label.append(f" {visible(summary)}")
    row = Table.grid(padding=(0, 2))
    row.add_column(overflow="ellipsis")
    row.add_column(no_wrap=True, style="dim")
    row.add_row(label, state)
    return row


def _glimpse(line: str, style: str = "dim") -> Padding:
    return indented(Text(visible(line[:_GLIMPSE_CHARACTERS]), style, no_wrap=True, overflow="ellipsis"))


def indented(content: RenderableType) -> Padding:
    return Padding(content, (0, 0, 0, 2))
