"""Server-sent events whose data is JSON, read from bytes that may be split anywhere."""

import contextlib
import re

from pydantic_core import from_json

from midstream._core.errors import ModelError, StreamInterrupted
from midstream._models.schemas import Json

MAX_EVENT_BYTES = 64_000_000

DONE: Json = {"type": "[DONE]"}

_FIELDS = (b"event:", b":", b"id:", b"retry:")
_ESCAPE = re.compile(
    rb"\\\\|\\ud[89ab]..\\ud[c-f]..|(?P<high>\\ud[89ab]..)(?=\")|(?P<low>\\ud[c-f]..)|(?P<lone>\\ud[89ab]..)",
    re.IGNORECASE,
)


class EventReader:
    """Gives an event as soon as its line is whole, with no wait for the blank line after it.

    `stray` collects whatever is not in the format, such as a plain JSON body. `secret` is blotted out.
    """

    def __init__(self, secret: bytes = b"") -> None:
        self.stray = bytearray()
        self._secret = secret
        self._line = bytearray()
        self._after_return = False
        self._data = bytearray()
        self._is_error = False
        self._high_surrogate = b""

    def feed(self, data: bytes, events: list[Json]) -> None:
        """Add the events that `data` completes to `events`, which keeps them if a later line raises."""
        if self._line or self._after_return or data[-1] != 10:
            data = self._whole_lines(data)
        if self._secret:
            data = data.replace(self._secret, b"[key]")
        unusual = self._is_error or bool(self._data)
        for line in data.splitlines():
            if not line:
                if unusual:
                    self._end_event(events)
                    unusual = False
            elif line[:7] == b"data: {" and not unusual:
                try:
                    events.append(from_json(line[6:]))
                except ValueError:
                    unusual = self._other_line(line, events)
            elif line[:7] != b"event: " or line == b"event: error":
                unusual = self._other_line(line, events)

    def close(self, events: list[Json]) -> None:
        """The body has ended. A last event counts without its newline, but only if it is whole."""
        if any(field.startswith(self._line) for field in (b"data:", *_FIELDS)):
            self._line.clear()
        with contextlib.suppress(ModelError):
            self.feed(b"\n\n", events)

    def _whole_lines(self, data: bytes) -> bytes:
        if self._after_return:
            data = data.removeprefix(b"\n")
        self._after_return = data.endswith(b"\r")
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if not end:
            _extend(self._line, data)
            return b""
        lines = b"".join((self._line, data[:end]))
        self._line = bytearray(data[end:])
        return lines

    def _other_line(self, line: bytes, events: list[Json]) -> bool:
        """Whether the event now needs its blank line."""
        line = line.removeprefix(b"\xef\xbb\xbf")
        if line.startswith((b"data:", b"error:")):
            self._is_error |= line.startswith(b"error:")
            first = not self._data
            _extend(self._data, line.partition(b":")[2] + b"\n")
            if first:
                self._end_event(events, may_go_on=True)
        elif line.replace(b" ", b"") == b"event:error":
            self._is_error = True
        elif not line.startswith(_FIELDS):
            _extend(self.stray, line + b"\n")
        return self._is_error or bool(self._data)

    def _end_event(self, events: list[Json], *, may_go_on: bool = False) -> None:
        data = bytes(self._data).strip()
        if data == b"[DONE]":
            events.append(DONE)
        elif data.startswith(b"{"):
            try:
                event = from_json(_ESCAPE.sub(self._paired, data))
            except ValueError as error:
                if may_go_on:
                    return
                raise _unreadable(data, error) from None
            events.append({"error": event} if self._is_error and "error" not in event else event)
        elif self._is_error and data:
            events.append({"error": data.decode(errors="replace")})
        self._data.clear()
        self._is_error = False

    def _paired(self, escape: re.Match[bytes]) -> bytes:
        """Servers that count in UTF-16 can split one character between two events."""
        if escape["high"]:
            self._high_surrogate = escape[0]
            return b""
        if escape["low"] and self._high_surrogate:
            high, self._high_surrogate = self._high_surrogate, b""
            return high + escape[0]
        return rb"\ufffd" if escape.lastgroup else escape[0]


def _extend(buffer: bytearray, data: bytes) -> None:
    buffer += data
    if len(buffer) > MAX_EVENT_BYTES:
        raise ModelError(
            f"A line or event of the stream is longer than the limit of {MAX_EVENT_BYTES:,} bytes."
        )


def _unreadable(data: bytes, error: ValueError) -> ModelError:
    try:
        data.decode()
    except UnicodeDecodeError:
        return ModelError("The stream is not valid UTF-8. Check the server, and any proxy before it.")
    return StreamInterrupted(f"An event of the stream is not valid JSON: {error}.")
