"""What is typed while a run has the screen: messages, and the answers to requests, kept apart."""

import asyncio
import re
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import TYPE_CHECKING

from midstream._cli.display.screen import Screen, in_background
from midstream._cli.process.streams import drained

if TYPE_CHECKING:
    from prompt_toolkit.input import Input
    from prompt_toolkit.key_binding import KeyPress

# Esc is also the first byte of other keys, so it counts once nothing has followed it for this long.
_ESCAPE_SECONDS = 0.05
_PAUSE_SECONDS = 1.5
_ERASERS = {"c-h": r".\Z", "c-w": r"(?<!\S)\S+\s*\Z", "c-u": r".*"}


class _Stop(Exception):
    """Esc, Ctrl-C or Ctrl-D at a request."""


class Keyboard:
    """`draft` is the unfinished line, and `waiting` the lines that no run has taken. Both outlast a run."""

    def __init__(self) -> None:
        self.draft = ""
        self.waiting: list[str] = []
        self._typed_at = 0.0
        self._stop: Callable[[], object] = lambda: None

    @cached_property
    def _input(self) -> "Input":
        from prompt_toolkit.input import create_input

        return create_input()

    @contextmanager
    def serving(self, stop: Callable[[], object], *, listens: bool) -> Iterator[None]:
        """Unless it `listens`, keys are read only before a request."""
        self._stop = stop
        if not listens:
            yield
            return
        with self._input.attach(self._read):
            asyncio.get_running_loop().call_soon(self._read)
            yield

    def submit(self, ending: str = "") -> None:
        """Finish the draft, and queue it."""
        line, self.draft = (self.draft + ending).strip("\n").rstrip(), ""
        if line:
            self.waiting.append(line)

    async def ask(self, label: str, screen: Screen) -> str:
        """Read one line during a run. Esc stops the run."""
        try:
            return await self._line(label, screen)
        except _Stop:
            self._stop()
            raise asyncio.CancelledError from None

    async def confirm(self, question: str, screen: Screen) -> bool:
        """Outside a run. Anything but a yes is a no."""
        screen.say(f"{question} (y)es · (n)o", "yellow")
        try:
            return (await self._line("  Answer: ", screen)).strip().lower() in ("y", "yes")
        except _Stop:
            return False

    async def _line(self, label: str, screen: Screen) -> str:
        """If it is given up, what was typed joins the draft."""
        from prompt_toolkit import PromptSession
        from prompt_toolkit.key_binding import KeyBindings
        from prompt_toolkit.output import create_output

        keys = KeyBindings()
        keys.add("escape")(lambda event: event.app.exit(exception=_Stop))
        session: PromptSession[str] = PromptSession(
            label,
            output=create_output(screen.file),
            key_bindings=keys,
            interrupt_exception=_Stop,
            eof_exception=_Stop,
        )
        session.app.ttimeoutlen = session.app.timeoutlen = _ESCAPE_SECONDS
        await drained()
        self._catch_up()  # keys from before the request could be seen are no answer to it
        try:
            return await session.prompt_async(handle_sigint=False, set_exception_handler=False)
        except (_Stop, asyncio.CancelledError):
            self.draft += session.default_buffer.text
            raise
        finally:
            self._catch_up()

    def _catch_up(self) -> None:
        """Take all the keys so far. Only in raw mode does a terminal hand over an unfinished line."""
        with self._input.raw_mode():
            self._read()

    async def paused(self) -> None:
        """Wait for whoever is in the middle of a line to stop typing."""
        while self.draft and (seconds := self._typed_at + _PAUSE_SECONDS - time.monotonic()) > 0:
            await asyncio.sleep(min(seconds, 0.1))

    def _read(self) -> None:
        from prompt_toolkit.input.typeahead import get_typeahead

        if not in_background(sys.stdin):
            self._take(get_typeahead(self._input))
            while presses := self._input.read_keys():
                self._take(presses)
            asyncio.get_running_loop().call_later(
                _ESCAPE_SECONDS, lambda: self._take(self._input.flush_keys())
            )

    def _take(self, presses: Iterable["KeyPress"]) -> None:
        is_alt = False
        for press in presses:
            key, self._typed_at = press.key, time.monotonic()
            if key in ("c-m", "c-j") and not is_alt:
                self.submit()
            elif key in _ERASERS:
                self.draft = re.sub(_ERASERS[key], "", self.draft, count=1, flags=re.DOTALL)
            elif key == "c-d" and not self.draft:
                self.waiting.append("/exit")
            elif key == "c-c":
                self._stop()
            elif key in ("c-m", "c-j", "c-i", "<bracketed-paste>") or (len(key) == 1 and not is_alt):
                self.draft += re.sub("\r\n?", "\n", press.data)
            is_alt = key == "escape"
        if is_alt:
            self._stop()
