"""Telling the answer's JSON from the prose around it, while the reply streams."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from enum import Enum, auto
from functools import partial
from typing import Any

from pydantic_core import to_json

from midstream._core.encoding import well_formed
from midstream._core.errors import InvalidOutput, LimitExceeded
from midstream._core.limits import MAX_NESTING
from midstream._engine.output.display import Display, Pieces
from midstream._engine.output.types import OutputType
from midstream._parsing.json_values import JsonEnd, parse_json
from midstream._parsing.partial_json import PartialJson

_OPENERS = {"object": r'\{\s{0,200}["}]', "array": r'\[\s{0,200}(?:[\]\[{"\d-]|true|false|null)'}
_FENCE = r"```\w{0,20}\s{0,200}"
_COULD_OPEN = re.compile(r"(?:`{1,3}\w{0,20}\s{0,200})?(?:[{\[]\s{0,200}(?:[tfn][a-z]{0,3})?)?\Z")
_OPENS_WITH_STRING = re.compile(rf'\s*(?:{_FENCE})?"')
_LONGEST_OPENING = 430
_LONGEST_UNSCANNED = 200
_FENCED = re.compile(r"```\w*\r?\n(.*?)```", re.DOTALL)
# The end of the prose before a value that only illustrates.
_EXAMPLE = re.compile(
    r"\b(?:example|e\.g\.|for instance|looks? like|such as)[^.!?{}\[\]]{0,80}\Z", re.IGNORECASE
)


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

    def __init__(
        self, output: OutputType, display: Display, *, calls_possible: bool, keep_elements: bool
    ) -> None:
        self._output = output
        self._display = display
        self._keep_elements = keep_elements
        self._calls_possible = calls_possible
        openers = "|".join(pattern for kind, pattern in _OPENERS.items() if kind in output.types)
        self._start = re.compile(f"(?:{_FENCE})?(?={openers or '(?!)'})")
        self._state = _State.SEEKING if openers else _State.HOLDING
        self._undecided = ""
        self._lead_in = ""  # the last character of the prose so far, blanks aside
        self._end = JsonEnd()
        self._unscanned = ""  # only a bracket can end the JSON, so what has none waits for the next
        self._unsent: list[str] = []
        self._fed = 0  # characters of the reply so far
        self._sent_from = self._sent_length = 0  # where in the reply the streamed JSON is
        self._partials = Partials()
        self._held = Pieces()

    def feed(self, text: str) -> None:
        self._fed += len(text)
        plain = not ("}" in text or "]" in text or "{" in text or "[" in text)
        if plain and self._state is _State.STREAMING and len(self._unscanned) < _LONGEST_UNSCANNED:
            self._unscanned += text
            self._unsent.append(text)
        else:
            self._route(text)

    def _route(self, text: str) -> None:
        if self._state is _State.STREAMING:
            self._end.feed(self._unscanned)
            self._unscanned, end = "", self._end.feed(text)
            _check_nesting(self._end)
            self._unsent.append(text[:end])
            if end is not None:
                self._state = _State.HOLDING
                self._held.add(text[end:])
        elif self._state is _State.SEEKING:
            self._seek(self._undecided + text)
        elif self._state is _State.HOLDING:
            self._held.add(text)
        else:
            self._show(text)

    def flush(self) -> None:
        """Send what one network read brought, as one event."""
        if self._unsent:
            delta = "".join(self._unsent)
            self._unsent.clear()
            self._sent_length += len(delta)
            self._display.object(delta, self._partials.add if self._keep_elements else lambda _: lambda: None)

    def give_way_to_call(self, reply: Pieces) -> None:
        if self._state is not _State.PROSE:
            streamed = self._streamed(reply.text())
            self._withdraw("The reply went on to call a gadget, so its JSON was not the answer.", streamed)
            self._show(streamed + self._undecided + self._held.text())
            self._state = _State.PROSE

    def cut_off(self, reply: Pieces) -> None:
        """The reply will bring no answer. What was held back is shown as the prose that it is."""
        self.flush()
        if not self._sent_length:
            self.give_way_to_call(reply)

    async def finish(self, reply: str) -> Any:
        """The validated object of a reply that ended cleanly with no calls. Raises `InvalidOutput`.

        Of the JSON values in the reply, those that fit the output type must agree. One that the prose calls
        an example is never the answer, and is ignored only after an answer that opens the reply.
        """
        self.flush()
        streamed = self._streamed(reply)
        readings, are_rivals = self._readings(reply, streamed)
        fitting: list[tuple[str, Any]] = []
        problem = (0, "")
        for text in readings:
            try:
                value = await self._output.validate(well_formed(text), keep_elements=self._keep_elements)
            except ValueError as error:  # anything else is a bug in the user's validator
                problem = max(problem, (len(text), str(error))) if are_rivals else (0, str(error))
                continue
            if _is_example(reply, text):
                if fitting and reply.lstrip("` \r\njson").startswith(fitting[0][0]):
                    continue
                raise InvalidOutput("The reply gives an example. Give the answer alone, as JSON.", text=reply)
            if fitting and parse_json(well_formed(text)) != parse_json(well_formed(fitting[0][0])):
                raise InvalidOutput(
                    "The reply has several different answers. Give only one JSON value.", text=reply
                )
            fitting = fitting or [(text, value)]
            if not are_rivals:
                break
        if not fitting:
            raise InvalidOutput(f"The answer does not fit the output type: {problem[1]}", text=reply)
        text, value = fitting[0]
        if text != streamed:
            self._withdraw(
                "The reply held more than one JSON value, and the first was not the answer.", streamed
            )
            self._unsent.append(text)
            self.flush()
        return value

    def _seek(self, text: str) -> None:
        if not self._lead_in and self._may_be_string(text):
            self._state, self._undecided = _State.HOLDING, ""
            self._held.add(text)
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
        self._sent_from = self._fed - len(text) + start.end()
        self._route(text[start.end() if sure else start.start() :])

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

    def _readings(self, reply: str, streamed: str) -> tuple[list[str], bool]:
        """The JSON texts that the reply may mean, and whether each is a value of its own in it."""
        if self._may_be_string(reply) and _is_json(whole := _unfenced(reply)):
            return [whole], False
        if values := [*dict.fromkeys(filter(None, [streamed, *self._spans(self._held.text())]))]:
            return values, True
        if len(fences := [*dict.fromkeys(filter(_is_json, map(str.strip, _FENCED.findall(reply))))]) > 1:
            return fences, True
        # A number, a string or an enum's value has no brackets to be found by.
        if _is_json(whole := _unfenced(reply)):
            return [whole], False
        readings = [to_json(well_formed(whole)).decode()] if "string" in self._output.types else []
        if _is_json(after_lead_in := re.split(r":\s", whole)[-1].strip().rstrip(".")):
            readings.append(after_lead_in)
        return readings or [whole], False

    def _show(self, text: str) -> None:
        self._display.text(text, (text,))

    def _streamed(self, reply: str) -> str:
        return reply[self._sent_from : self._sent_from + self._sent_length + sum(map(len, self._unsent))]

    def _withdraw(self, why: str, text: str) -> None:
        if self._sent_length:
            self._display.withdraw(self._sent_length, InvalidOutput(why, text=text))
        self._sent_length, self._unsent, self._partials = 0, [], Partials()


class Partials:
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
    fenced = _FENCED.search(reply)
    return (fenced[1] if fenced else reply).strip()


def _is_example(reply: str, value: str) -> bool:
    start = reply.find(value)
    return start > 0 and bool(_EXAMPLE.search(reply, max(0, start - 100), start))


def _is_json(text: str) -> bool:
    try:
        parse_json(well_formed(text))
    except ValueError:
        return False
    return True


def _check_nesting(end: JsonEnd) -> None:
    if end.deepest > MAX_NESTING:
        raise LimitExceeded(f"The model's answer is nested more than {MAX_NESTING} deep.")
