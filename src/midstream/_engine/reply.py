"""One reply as it is put together: its prose and calls in written order, announced as they come."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from midstream._core.encoding import well_formed
from midstream._core.errors import InvalidOutput, LimitExceeded
from midstream._core.events import Event, GadgetArgumentsEvent, ThinkingEvent
from midstream._core.limits import MAX_CALLS_PER_REPLY
from midstream._core.messages import Citation, GadgetCall, Part, ProviderData, Text
from midstream._core.model import ThinkingDelta
from midstream._engine.output.display import Display, Pieces
from midstream._engine.output.finder import AnswerFinder
from midstream._engine.state.entries import Wrote
from midstream._engine.state.log import Log
from midstream._protocols.items import CallClosed, CallOpened, CallText, Item, Retracted, only_prose


class Reply:
    """Takes the call protocols' items, and writes each call as it closes. `on_call` also gets its problem."""

    def __init__(
        self,
        put: Callable[[Event], None],
        display: Display,
        new_finder: Callable[[], AnswerFinder | None],
        log: Log,
        on_call: Callable[[GadgetCall, str | None], None],
    ) -> None:
        self.finder = new_finder()
        self.prose = Pieces()  # since the last call
        self.on_call_text: Callable[[str, CallText], None] | None = None
        self._put = put
        self._display = display
        self._new_finder = new_finder
        self._log = log
        self._labels: dict[str, str] = {}
        self._has_ended = False
        self._on_call = on_call
        self._marks: list[tuple[int, Part]] = []  # parts that stand within `prose`, and where
        self._length = 0
        self._calls: dict[CallOpened, str] = {}
        self._closed: set[CallOpened] = set()

    def take(self, items: list[Item]) -> None:
        """The items of one network read."""
        if text := only_prose(items):
            self._say(text, items)  # type: ignore[arg-type]
        else:
            for item in items:
                if isinstance(item, str):
                    self._say(item, (item,))
                else:
                    self._take(item)
        self.prose.pack()
        if self.finder:
            self.finder.flush()

    def cut_back(self, *, keep_calls: bool) -> int:
        """Drop what follows the last closed call, or everything. Gives how much of that was shown."""
        dropped = self._length if keep_calls else self._display.shown
        self.prose, self._marks, self._length = Pieces(), [], 0
        return dropped

    def unwritten(self) -> list[Wrote]:
        """The entry for what has come since the last call. It changes nothing, so any thread may ask."""
        parts = () if self._has_ended else self._since_last_call()
        return [Wrote(parts)] if parts else []

    def write_prose(self) -> None:
        """For a call that begins before it has closed: a crash then keeps what led up to it."""
        with self._log.lock:
            for entry in self.unwritten():
                self._log.write(entry)
            self.cut_back(keep_calls=True)

    def end(self) -> None:
        self.prose.text()  # joined once, so that the log and the answer share one string
        with self._log.lock:
            for entry in self.unwritten():
                self._log.write(entry)
            self._has_ended, self._length = True, 0

    def _say(self, text: str, chunks: Sequence[str]) -> None:
        self.prose.add(text)
        self._length += len(text)
        if self.finder:
            for chunk in chunks:
                self.finder.feed(chunk)
        else:
            self._display.text(text, chunks)

    def _take(self, item: Item) -> None:
        if isinstance(item, CallText):
            self._put(GadgetArgumentsEvent(item.call.name[:200], self._calls[item.call], item.text))
            if self.on_call_text:
                self.on_call_text(self._calls[item.call], item)
        elif isinstance(item, ThinkingDelta):
            self._put(ThinkingEvent(item.text))
        elif isinstance(item, CallOpened):
            self._open(item)
        elif isinstance(item, CallClosed):
            self._close(item)
        elif isinstance(item, Retracted):
            if self._display.shown:
                self._display.withdraw(self._display.shown, InvalidOutput(item.why))
            self._marks = [(0, part) for _, part in self._marks]
            self.prose, self._length, self.finder = Pieces(), 0, self._new_finder()
        elif not isinstance(item, str):
            if isinstance(item, ProviderData | Citation):
                self._marks.append((self._length, item))
            if not isinstance(item, ProviderData):
                self._put(item)

    def _open(self, call: CallOpened) -> None:
        if len(self._calls) >= MAX_CALLS_PER_REPLY:
            raise LimitExceeded(f"The model made more than {MAX_CALLS_PER_REPLY:,} calls in one reply.")
        if self.finder:
            self.finder.give_way_to_call(self.prose)
        self._calls[call] = self._log.state.conversation.ids.reserve(call.label)
        self._take(CallText(call, ""))

    def _close(self, closed: CallClosed) -> None:
        opened = closed.call
        if opened in self._closed:  # a script, which a stop had cut off
            return
        self._closed.add(opened)
        # A label that was used more than once means its latest earlier call.
        earlier = self._log.state.conversation.labels
        named = (self._labels.get(name) or earlier.get(name, name) for name in opened.dependencies)
        call = GadgetCall(
            opened.name[:200], closed.parameters, self._calls[opened], tuple(dict.fromkeys(named))
        )
        self._labels[opened.label] = call.invocation_id
        prose = () if self._has_ended else self._since_last_call()
        self.cut_back(keep_calls=True)
        self._log.write(Wrote((*prose, call), opened.label))
        self._on_call(call, closed.problem)

    def _since_last_call(self) -> tuple[Part, ...]:
        if not (self._length or self._marks):
            return ()
        text, start = self.prose.peek(), 0
        parts: list[Part] = []
        for end, part in [*self._marks, (len(text), None)]:
            parts += [Text(well_formed(text[start:end]))] if end > start else []
            parts += [part] if part else []
            start = end
        return tuple(parts)
