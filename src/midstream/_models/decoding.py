"""From the bytes of a reply, split anywhere, to server-sent events, and from those to deltas."""

import contextlib
import math
import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

from pydantic_core import from_json

from midstream._core.errors import LimitExceeded, ModelError, StreamInterrupted
from midstream._core.limits import MAX_REPLY_CHARACTERS
from midstream._core.messages import Citation, ProviderData
from midstream._core.model import CallDelta, Delta, Request, Stop
from midstream._core.usage import Bill, Usage
from midstream._models.hosts import Target
from midstream._models.schemas import Json

MAX_EVENT_BYTES = 64_000_000

DONE: Json = {"type": "[DONE]"}

_STANDARD_TIERS = ("", "auto", "default", "standard", "on_demand", "unspecified", "traffic_type_unspecified")
_BACKLOG_BYTES = 4_096
_GAP = re.compile(rb"\n\r?\n(?:event: (?!error)[\w.]+\r?\n)?data: (?=\{)")
_FIELDS = (b"event:", b":", b"id:", b"retry:")
_ESCAPE = re.compile(
    rb"\\\\|\\ud[89ab]..\\ud[c-f]..|(?P<high>\\ud[89ab]..)(?=\")|(?P<low>\\ud[c-f]..)|(?P<lone>\\ud[89ab]..)",
    re.IGNORECASE,
)


class EventReader:
    """Gives an event as soon as its line is whole, with no wait for the blank line after it.

    `stray` collects whatever is not in the format, such as a plain JSON body, and `spoke` tells whether
    anything was. `unfinished` is the data of an event that is not yet whole. `secrets` are blotted out.
    """

    def __init__(self, secrets: Sequence[bytes] = ()) -> None:
        self.stray = bytearray()
        self.spoke = False
        self._secrets = secrets
        self._line = bytearray()
        self._after_return = False
        self.unfinished = bytearray()
        self._is_error = False
        self._high_surrogate = b""

    def feed(self, data: bytes) -> Iterator[Json]:
        """The events that `data` completes. A list of them would double the cost, in garbage collection."""
        if self._line or self._after_return or data[-1] != 10:
            data = self._whole_lines(data)
        for secret in self._secrets:
            data = data.replace(secret, b"[key]")
        if len(data) > _BACKLOG_BYTES and (gap := _GAP.search(data, len(data) // 2)):
            return self._backlog(data, gap[0])
        return self._lines(data)

    def close(self) -> Iterator[Json]:
        """The body has ended. A last event counts without its newline, but only if it is whole."""
        if any(field.startswith(self._line) for field in (b"data:", *_FIELDS)):
            self._line.clear()
        with contextlib.suppress(ModelError):
            yield from self.feed(b"\n\n")

    def _backlog(self, data: bytes, gap: bytes) -> Iterator[Json]:
        """Most events of a long read have the same `gap` between their data, and need no look at lines."""
        first, *pieces = data.split(gap)
        yield from self._lines(first)
        plain = not (self._is_error or self.unfinished)
        for piece in pieces:
            try:
                event = from_json(piece) if plain else None
            except ValueError:
                event = None
            if type(event) is dict:
                self.spoke = True
                yield event
            else:
                yield from self._lines(gap + piece)
                plain = not (self._is_error or self.unfinished)

    def _lines(self, data: bytes) -> Iterator[Json]:
        unusual = self._is_error or bool(self.unfinished)
        for line in data.splitlines():
            if not unusual:
                if line[:7] == b"data: {":
                    try:
                        event = from_json(line[6:])
                    except ValueError:
                        pass
                    else:
                        self.spoke = True
                        yield event
                        continue
                elif not line or (line[:7] == b"event: " and line != b"event: error"):
                    continue
            if event := self._other_line(line) if line else self._end_event():
                self.spoke = True
                yield event
            unusual = self._is_error or bool(self.unfinished)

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

    def _other_line(self, line: bytes) -> Json | None:
        line = line.removeprefix(b"\xef\xbb\xbf")
        if line.startswith((b"data:", b"error:")):
            self._is_error |= line.startswith(b"error:")
            first = not self.unfinished
            _extend(self.unfinished, line.partition(b":")[2] + b"\n")
            return self._end_event(may_go_on=True) if first else None
        if line.replace(b" ", b"") == b"event:error":
            self._is_error = True
        elif not line.startswith(_FIELDS):
            _extend(self.stray, line + b"\n")
        return None

    def _end_event(self, *, may_go_on: bool = False) -> Json | None:
        data = bytes(self.unfinished).strip()
        event = DONE if data == b"[DONE]" else None
        if data.startswith(b"{"):
            try:
                event = from_json(_ESCAPE.sub(self._paired, data))
            except ValueError as error:
                if may_go_on:
                    return None
                raise _unreadable(data, error) from None
        if self._is_error and data and "error" not in (event or ()):
            event = {"error": event or data.decode(errors="replace")}
        self.unfinished.clear()
        self._is_error = False
        return event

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


def special_tier(name: object) -> str | None:
    """A service tier as a reply names it, unless it is the standard one."""
    tier = str(name or "").lower()
    return None if tier in _STANDARD_TIERS else tier


class Decoder(ABC):
    """Turns the events of one reply into deltas.

    `stop` is how the reply has ended, if the body were to end now. `over` says that nothing more can follow.
    `mark` goes before the first data that the reply has to keep: see `wire.bound`.
    """

    stop_is_final = True

    def __init__(self, request: Request, target: Target, mark: ProviderData | None) -> None:
        self.origin = target.origin
        self.stop: Stop | None = None
        self.over = False
        self.input_tokens = 0
        self._count = 0
        self._held = 0
        self._mark = mark
        self._writes_blocks = bool(request.markers and request.gadgets)

    @abstractmethod
    def feed(self, events: Iterable[Json], out: list[Delta]) -> None:
        """Add the deltas of `events` to `out`, which keeps them if a later event raises."""

    def remainder(self) -> list[Delta]:
        """What was kept for the end of the body, however it ended."""
        return []

    def _open_call(self, name: str | None, id: str | None, arguments: str, out: list[Delta]) -> int:
        out.append(CallDelta(self._count, arguments, name or "", id or ""))
        self._count += 1
        return self._count - 1

    def _text_may_call(self, stop: Stop) -> bool:
        """Whether text that comes with this ending could close a block that the provider has refused."""
        return self._writes_blocks and stop.reason == "refusal"

    def _hold(self, size: int) -> None:
        """Count what is held back. The loop counts what it is given."""
        self._held += size
        if self._held > MAX_REPLY_CHARACTERS:
            raise LimitExceeded(
                f"The reply's reasoning, signatures and other data are longer than {MAX_REPLY_CHARACTERS:,} "
                "characters. Set max_tokens."
            )

    def _keep(self, data: Json, out: list[Delta]) -> None:
        """Give what must go back to the server."""
        self._give_mark(out)
        out.append(ProviderData(self.origin, data))

    def _give_mark(self, out: list[Delta]) -> None:
        out += [self._mark] if self._mark else []
        self._mark = None

    def _cite(self, source: Json, quote: object, out: list[Delta]) -> None:
        if isinstance(url := source.get("url") or source.get("uri"), str):
            title, quote = (text if isinstance(text, str) else None for text in (source.get("title"), quote))
            out.append(Citation(url, title, quote))


class OpenAIDecoder(Decoder):
    """What the two wires of OpenAI share."""

    _searches = 0
    _tier: object = None

    def _charge(self, counts: Json, input: str, output: str, out: list[Delta]) -> None:
        """Give the usage and the bill. The wires differ only in their words for `input` and `output`."""
        read, written = counts.get(f"{input}_tokens") or 0, counts.get(f"{output}_tokens") or 0
        cache = counts.get(f"{input}_tokens_details") or {}
        cached, stored = cache.get("cached_tokens") or 0, cache.get("cache_write_tokens") or 0
        thought = (counts.get(f"{output}_tokens_details") or {}).get("reasoning_tokens") or 0
        if counts.get("total_tokens") == read + written + thought:
            written += thought  # Some hosts count reasoning beside the output, not in it.
        self.input_tokens = read + cached if cached > read else read  # Some gateways count the two apart.
        out.append(Usage(read, written, cached, stored, thought))
        dollars = counts.get("cost")
        if not (isinstance(dollars, int | float) and 0 <= dollars < math.inf):
            dollars = None
        elif counts.get("is_byok"):  # With the user's own key for the model, a router bills only its fee.
            dollars += (counts.get("cost_details") or {}).get("upstream_inference_cost") or 0
        searches = (counts.get("server_tool_use_details") or {}).get("web_search_requests") or self._searches
        tier = special_tier(self._tier)
        out += [Bill(dollars, searches, tier=tier)] if searches or tier or dollars is not None else []
