"""Telling the answer's JSON from the prose around it, while the reply streams."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import partial
from io import StringIO
from typing import Any

from pydantic_core import to_json

from midstream._agent.output import OutputType
from midstream._core.encoding import well_formed
from midstream._core.errors import InvalidOutput, LimitExceeded
from midstream._core.events import Event, ObjectEvent, RetryEvent, TextEvent
from midstream._core.limits import MAX_NESTING
from midstream._gadget.invocation import error_text
from midstream._parsing.json_values import JsonEnd, parse_json
from midstream._parsing.partial_json import PartialJson

_OPENERS = {"object": r'\{\s{0,200}["}]', "array": r'\[\s{0,200}(?:[\]\[{"\d-]|true|false|null)'}
_FENCE = r"```\w{0,20}\s{0,200}"
_COULD_OPEN = re.compile(r"(?:`{1,3}\w{0,20}\s{0,200})?(?:[{\[]\s{0,200}(?:[tfn][a-z]{0,3})?)?\Z")
_OPENS_WITH_STRING = re.compile(rf'\s*(?:{_FENCE})?"')
_LONGEST_OPENING = 430


class _State(Enum):
    SEEKING = auto()
    STREAMING = auto()  # sure enough of the answer to send it as it comes
    HOLDING = auto()  # what comes is judged when the reply ends
    PROSE = auto()  # the reply makes a call, so it has no answer in it


class AnswerFinder:
    """Sends a reply's text on as `text` and `object` events.

    JSON that opens the reply streams at once. JSON after a lead-in could be prose before a call, so
    while calls are possible it is held until the reply ends.
    """

    def __init__(self, output: OutputType, put: Callable[[Event], None], calls_possible: bool) -> None:
        self.shown = 0
        self._output = output
        self._put = put
        self._calls_possible = calls_possible
        openers = "|".join(pattern for kind, pattern in _OPENERS.items() if kind in output.types)
        self._start = re.compile(f"(?:{_FENCE})?(?={openers or '(?!)'})")
        self._state = _State.SEEKING if openers else _State.HOLDING
        self._undecided = ""
        self._lead_in = ""  # the last character of the prose so far, blanks aside
        self._end = JsonEnd()
        self._unsent: list[str] = []
        self._sent = _ObjectText()
        self._held = StringIO(newline="")

    def feed(self, text: str) -> None:
        if self._state is _State.STREAMING:
            end = self._end.feed(text)
            self._unsent.append(text[:end])
            if end is not None:
                self._state = _State.HOLDING
                self._held.write(text[end:])
        elif self._state is _State.SEEKING:
            self._seek(self._undecided + text)
        elif self._state is _State.HOLDING:
            self._held.write(text)
        else:
            self._show(text)

    def flush(self) -> None:
        """Send what one network read brought, as one event."""
        if self._unsent:
            _check_nesting(self._end)
            delta = "".join(self._unsent)
            self._unsent.clear()
            self.shown += len(delta)
            self._put(ObjectEvent(delta, self._sent.add(delta)))

    def give_way_to_call(self) -> None:
        if self._state is not _State.PROSE:
            streamed = self._withdraw("The reply went on to call a gadget, so its JSON was not the answer.")
            self._show(streamed + self._undecided + self._held.getvalue())
            self._state = _State.PROSE

    def cut_off(self) -> None:
        """The reply will bring no answer. What was held back is shown as the prose that it is."""
        self.flush()
        if self._state is not _State.PROSE and not self._sent.deltas:
            self.give_way_to_call()

    def finish(self, reply: str) -> Any:
        """The validated object of a reply that ended cleanly with no calls. Raises `InvalidOutput`."""
        self.flush()
        streamed = "".join(self._sent.deltas)
        for text in self._readings(reply, streamed):
            try:
                value = self._output.validator.validate(well_formed(text))
                break
            except Exception as error:  # a user's validator can raise anything
                problem = str(error) if isinstance(error, ValueError) else error_text(error)
        else:
            raise InvalidOutput(f"The answer does not fit the output type: {problem}", text=reply)
        if text != streamed:
            self._withdraw("The reply held more than one JSON value, and the first was not the answer.")
            self._unsent.append(text)
            self.flush()
        return value

    def _seek(self, text: str) -> None:
        if not self._lead_in and self._may_be_string(text):
            self._state, self._undecided = _State.HOLDING, ""
            self._held.write(text)
            return
        start = self._start.search(text)
        boundary = start or _COULD_OPEN.search(text, max(0, len(text) - _LONGEST_OPENING))
        assert boundary
        prose = text[: boundary.start()]
        if self._lead_in or prose.strip():
            self._show(prose)
            self._lead_in = prose.rstrip(" \t")[-1:] or self._lead_in
        if start is None:
            self._undecided = text[boundary.start() :]
            return
        self._undecided = ""
        introduced = bool(start[0]) or self._lead_in in (":", "\n") or text[start.end()] == "{"
        sure = not self._lead_in or (introduced and not self._calls_possible)
        self._state = _State.STREAMING if sure else _State.HOLDING
        self.feed(text[start.end() if sure else start.start() :])

    def _spans(self, text: str) -> Iterator[str]:
        """The outermost values in `text`. Nothing inside a broken one is ever offered in its place."""
        position: int | None = 0
        while position is not None and (start := self._start.search(text, position)):
            end = JsonEnd()
            position = end.feed(text, start.end())
            _check_nesting(end)
            yield text[start.end() : position]

    def _may_be_string(self, text: str) -> bool:
        """Whether a reply that opens with `text` may be one string, in which brackets mean nothing."""
        return "string" in self._output.types and bool(_OPENS_WITH_STRING.match(text))

    def _readings(self, reply: str, streamed: str) -> list[str]:
        """The JSON texts that the reply may mean, likeliest first. There is at least one."""
        if self._may_be_string(reply) and _is_json(whole := _unfenced(reply)):
            return [whole]
        if longest := max([streamed, *self._spans(self._held.getvalue())], key=len):
            return [longest]
        # A number, a string or an enum's value has no brackets to be found by.
        if _is_json(whole := _unfenced(reply)):
            return [whole]
        readings = [to_json(well_formed(whole)).decode()] if "string" in self._output.types else []
        if _is_json(after_lead_in := whole.rpartition(":")[2].strip().rstrip(".")):
            readings.append(after_lead_in)
        return readings or [whole]

    def _show(self, text: str) -> None:
        if text:
            self.shown += len(text)
            self._put(TextEvent(text))

    def _withdraw(self, why: str) -> str:
        sent, unsent = "".join(self._sent.deltas), "".join(self._unsent)
        self._sent, self._unsent = _ObjectText(), []
        if sent:
            self.shown -= len(sent)
            self._put(RetryEvent(0, 0.0, InvalidOutput(why, text=sent), len(sent)))
        return sent + unsent


class _ObjectText:
    """The deltas of one object. They are parsed only as far as a reader asks for partials."""

    def __init__(self) -> None:
        self.deltas: list[str] = []
        self._parser = PartialJson()
        self._parsed = 0

    def add(self, delta: str) -> Callable[[], Any]:
        self.deltas.append(delta)
        return partial(self._partial, len(self.deltas))

    def _partial(self, count: int) -> Any:
        if count < self._parsed:
            self._parser, self._parsed = PartialJson(), 0
        for delta in self.deltas[self._parsed : count]:
            self._parser.feed(delta)
        self._parsed = count
        if self.deltas[0][0] not in "{[":  # a bare value is always sent whole
            self._parser.finish()
        return self._parser.partial()


def _unfenced(reply: str) -> str:
    fenced = re.search(r"```\w*\n(.*?)```", reply, re.DOTALL)
    return (fenced[1] if fenced else reply).strip()


def _is_json(text: str) -> bool:
    try:
        parse_json(well_formed(text))
    except ValueError:
        return False
    return True


def _check_nesting(end: JsonEnd) -> None:
    if end.deepest > MAX_NESTING:
        raise LimitExceeded(f"The model's answer is nested more than {MAX_NESTING} deep.")
