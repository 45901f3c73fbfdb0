"""A stream that people read: lines that stay, and on a terminal a live area below them."""

import os
import signal
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TextIO

from rich.color import ColorSystem
from rich.console import COLOR_SYSTEMS, Console, RenderableType
from rich.segment import Segment
from rich.text import Text
from rich.theme import Theme

from midstream._cli.process.lifecycle import on_signals
from midstream._cli.text import visible

# Only the terminal's own colours, and no backgrounds, so that it reads on light and dark alike.
_THEME = Theme({"markdown.code": "cyan", "markdown.code_block": "none", "markdown.link_url": "underline"})
# One synchronized update. The live area must not wrap, or its height would not be known.
_FRAME = "\x1b[?2026h\r{kept}\x1b[?7l{passing}\x1b[?7h\x1b[J{back_up}\x1b[?2026l"
_HANDBACK = "\x1b[?25h\x1b[?2004l"  # show the cursor, and stop marking pastes


class Screen:
    def __init__(self, file: TextIO, *, live: bool) -> None:
        self.file = file
        self.console = Console(file=file, theme=_THEME, markup=False, emoji=False, highlight=False)
        self.is_live = live and file.isatty() and not self.console.is_dumb_terminal
        self.can_ask = sys.stdin is not None and sys.stdin.isatty() and file.isatty()
        self._colors: ColorSystem | None = COLOR_SYSTEMS.get(self.console.color_system or "")
        self._area: list[str] = []
        self.takeover = ""  # what sets the terminal up for animation, which a prompt undoes

    def lines(self, renderable: RenderableType) -> list[str]:
        """Wrapped to the window and styled. Padding is dropped: it would wrap if the window narrowed."""
        lines = []
        for segments in self.console.render_lines(renderable, pad=False):
            while segments and not segments[-1].text.strip(" "):
                segments.pop()
            if segments:
                segments[-1] = Segment(segments[-1].text.rstrip(" "), segments[-1].style)
            styled = Segment.remove_color(segments) if self.console.no_color else segments
            lines.append("".join(s.render(t, color_system=self._colors) if s else t for t, s, _ in styled))
        return lines

    def print(self, renderable: RenderableType = "") -> None:
        self.draw(self.lines(renderable))

    def say(self, text: str, style: str = "dim") -> None:
        self.print(Text(visible(text), style))

    def draw(self, lasting: Iterable[str], area: Iterable[str] = ()) -> None:
        """Add lines for good, and replace the live area.

        New text is written over the old in one write, so nothing flickers. The cursor is left at the top of
        the area, where another program's output does the least harm.
        """
        lasting, area = list(lasting), list(area)[1 - max(self.console.height, 2) :]
        if not self.is_live:
            frame = "".join(f"{line}\n" for line in lasting)
        elif lasting or area != self._area:
            kept, passing = ("".join(f"\x1b[K{line}\n" for line in lines) for lines in (lasting, area))
            back_up = f"\x1b[{len(area)}A" if area else ""
            frame = _FRAME.format(kept=kept, passing=passing, back_up=back_up)
            self._area = area
        else:
            return
        self.file.write(frame)
        self.file.flush()

    @contextmanager
    def animated(self, *, takes_keys: bool) -> Iterator[None]:
        """Hide the cursor, and keep keys that are typed meanwhile from being echoed into the live area.

        With `takes_keys`, each can be read at once, and a paste is marked as one.
        """
        if not self.is_live or sys.platform == "win32":
            yield
            return
        import termios

        before = termios.tcgetattr(self.file)
        quiet = [*before[:3], before[3] & ~(termios.ECHO | takes_keys * termios.ICANON), *before[4:]]
        self.takeover = "\x1b[?25l" + "\x1b[?2004h" * takes_keys

        def set_mode(mode: list[Any]) -> None:
            with suppress(OSError, termios.error):
                self.file.write(_HANDBACK if mode is before else self.takeover)
                if sys.stdin is not None and sys.stdin.isatty() and not in_background(self.file):
                    termios.tcsetattr(self.file, termios.TCSANOW, mode)

        def suspend(number: int) -> None:
            """Ctrl-Z hands the shell its terminal as it was."""
            set_mode(before)
            # Directly, since the stream's thread stops with the process. The live area is erased.
            os.write(self.file.fileno(), f"\r\x1b[J{_HANDBACK}".encode())
            self._area = []
            handler = signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
            signal.signal(number, handler)
            set_mode(quiet)

        set_mode(quiet)
        try:
            with on_signals(suspend, "SIGTSTP"):
                yield
        finally:
            set_mode(before)


def in_background(terminal: TextIO) -> bool:
    """A background job that reads the terminal, or changes its modes, is stopped."""
    if sys.platform != "win32":
        with suppress(OSError):  # it is not the controlling terminal, so there are no jobs
            return os.tcgetpgrp(terminal.fileno()) != os.getpgrp()
    return False
