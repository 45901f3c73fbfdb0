"""What standard output carries when a program reads it."""

import json
from typing import TextIO

from midstream import Event, Hook, Request, StreamInterrupted
from midstream._cli.display.run_view import as_json
from midstream._cli.process.lifecycle import warn
from midstream._cli.process.streams import backlog, drained
from midstream._cli.text import visible, visible_json

_MOST_UNREAD_LINES = 10_000
_BEGAN_DIFFERENTLY = "The second try began differently, so the output is incomplete. Run it again."


class _Output(Hook):
    def __init__(self, file: TextIO) -> None:
        self._file = file

    async def before_request(self, request: Request) -> None:
        await drained()  # a reader that stalls holds the run between steps

    def _write(self, text: str) -> None:
        self._file.write(visible(text) if self._file.isatty() else text)
        self._file.flush()


class EventLines(_Output):
    """The `finish` event also has the chat's id."""

    def __init__(self, file: TextIO, chat: str) -> None:
        super().__init__(file)
        self._chat = chat

    def on_event(self, event: Event) -> None:
        if event.type == "gadget_progress" and backlog() > _MOST_UNREAD_LINES:
            return  # a command can print without end
        line = event.to_json()
        if event.type == "finish":
            line = f'{line[:-1]},"chat":{json.dumps(self._chat)}}}'
        self._write(f"{visible_json(line)}\n")


class FinalAnswer(_Output):
    """Only at its end is a reply known to be the answer, and not words before a call."""

    def __init__(self, file: TextIO, *, is_object: bool) -> None:
        super().__init__(file)
        self._is_object = is_object

    def on_event(self, event: Event) -> None:
        if event.type != "finish":
            return
        result = event.result
        if self._is_object:
            self._write(f"{as_json(result.object)}\n" if result.stop_reason == "done" else "")
        elif result.text and result.stop_reason in ("done", "length", "refusal"):
            self._write(result.text.removesuffix("\n") + "\n")


class StreamedAnswer(_Output):
    """Text as it comes. A retry can go on only if it begins by repeating what has been written."""

    def __init__(self, file: TextIO) -> None:
        super().__init__(file)
        self._written: list[str] = []
        self._to_repeat = ""
        self._cause = ""
        self._is_whole = False

    def on_event(self, event: Event) -> None:
        if event.type == "retry" and not event.attempt:
            self._is_whole = True  # the same text follows, less what proved to be reasoning
            warn(f"{event.error} It is in the output all the same. --json gives the answer apart.")
        elif event.type == "retry" and event.discarded:
            self._to_repeat = "".join(self._written)
            self._cause = f"{event.error} {_BEGAN_DIFFERENTLY}"
        elif event.type == "text" and not self._is_whole:
            repeated, new = event.content[: len(self._to_repeat)], event.content[len(self._to_repeat) :]
            if not self._to_repeat.startswith(repeated):
                raise StreamInterrupted(self._cause)
            self._to_repeat = self._to_repeat[len(repeated) :]
            self._written += [new] if new else []
            self._write(new)
        elif event.type == "finish":
            if self._written and not self._written[-1].endswith("\n"):
                self._write("\n")
            if self._to_repeat and event.result.stop_reason == "done":
                raise StreamInterrupted(self._cause)
