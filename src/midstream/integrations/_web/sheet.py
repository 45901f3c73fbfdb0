"""The turn that is being written: its steps, its text and its object, and the ids of its items."""

from __future__ import annotations

from typing import Literal

from midstream import ObjectEvent, RetryEvent
from midstream.integrations._web.http import Json
from midstream.integrations._web.items import Aside, Item, Speech, Step, Turn
from midstream.integrations._web.screen import Screen

# An object is sent whole, so only once it has grown by this share. That keeps the traffic linear.
_OBJECT_GROWTH = 1 / 32

_NO_SCREEN = Screen()


class Sheet:
    def __init__(self) -> None:
        self.screen = _NO_SCREEN
        self.turn = Turn("", None)
        self.is_running = False
        self.position = 0
        self.time = 0.0
        self.reply_id = ""  # of the message that the next call belongs to
        self._salt = ""
        self._id_base = self._id_count = 0
        self._step: Step | None = None
        self._step_began = 0.0
        self._speech: Speech | None = None  # that is open
        self._prose: Speech | None = None  # the reply's latest
        self._chunks: list[str] = []  # of the reply's text and object
        self._holders: list[Speech | None] = []  # that those are in
        self._object: ObjectEvent | None = None
        self._object_size = self._object_sent = 0

    def new_id(self) -> str:
        self._id_count = self._id_count + 1 if self._id_base == self.position else 0
        self._id_base = self.position
        return f"{self._salt}-{self.position:x}-{self._id_count}"

    def add(self, item: Item | None, *, is_written: bool = True) -> None:
        """To the current step, which begins if need be. What the model has just written extends its time."""
        if self._step is None:
            self._step = Step()
            self.turn.items.append(self._step)
            self.screen.step_began()
        if is_written and self.is_running:
            self._step.started, self._step.ended = self._step.started or self._step_began, self.time
        if item:
            self.turn.items.append(item)

    def end_speech(self) -> None:
        speech, self._speech = self._speech, None
        if speech:
            if self._step and self._step.ended:
                self._step.ended = max(self._step.ended, speech.ended or 0)
            self.screen.speech_ended(speech)

    def _say(self, kind: Literal["text", "reasoning", "output"], text: str) -> None:
        speech = self._speech
        if text and not (speech and speech.kind == kind):
            self.end_speech()
            self.add(speech := Speech(self.new_id(), kind), is_written=kind != "output")
            self._speech, self.reply_id = speech, speech.id if kind == "text" else ""
            self._prose = speech if kind == "text" else self._prose
            self.screen.speech_began(speech)
        if text and speech:
            self._grow(speech, text)

    def _grow(self, speech: Speech, text: str) -> None:
        speech.pieces.append(text)
        speech.ended = self.time
        if speech.kind == "text":
            self._chunks.append(text)
            self._holders.append(speech)
        self.screen.speech_grew(speech, text)

    def _aside(self, kind: Literal["citation", "hosted_call", "handoff"], value: Json) -> None:
        aside = Aside(self.new_id(), kind, value, self._prose if kind == "citation" else None)
        if kind == "handoff":  # it comes between steps
            self.turn.items.append(aside)
        else:
            self.add(aside)
        self.screen.aside(aside)

    def _grow_object(self, event: ObjectEvent) -> None:
        self.add(None)
        self._chunks.append(event.delta)
        self._holders.append(None)
        self._object, self._object_size = event, self._object_size + len(event.delta)
        due = (self._object_sent + self.screen.output_overhead) * _OBJECT_GROWTH
        if self.screen is not _NO_SCREEN and self._object_size - self._object_sent >= due:
            self._object_sent = self._object_size
            self.screen.output(event.partial)

    def _forget_object(self, *, is_withdrawn: bool) -> None:
        if self._object and is_withdrawn:
            self.turn.output = None
            self.screen.output(None)
        self._object, self._object_size, self._object_sent = None, 0, 0

    def _withdraw(self, retry: RetryEvent) -> bool:
        """Gives whether any text has gone."""
        speeches = {speech: len(speech.text) for speech in set(self._holders) if speech}
        retry.withdraw(self._chunks)
        del self._holders[len(self._chunks) :]
        for speech in speeches:
            speech.pieces = []
        for holder, chunk in zip(self._holders, self._chunks, strict=True):
            if holder:
                holder.pieces.append(chunk)
        gone = {speech for speech in speeches if not speech.pieces}
        self.turn.items = [i for i in self.turn.items if not (isinstance(i, Aside) and i.speech in gone)]
        return any(len(speech.text) < length for speech, length in speeches.items())

    def _end_step(self) -> None:
        if self._step:
            self.screen.step_ended()
        self._step = self._prose = None
        self._step_began, self._chunks, self._holders = self.time, [], []
