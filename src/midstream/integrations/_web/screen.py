"""One client's stream. An encoding overrides what it has events for, and this one shows nothing."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from midstream import GadgetResult
from midstream.integrations._web.http import Json, as_json
from midstream.integrations._web.items import Aside, Call, Said, Speech

if TYPE_CHECKING:
    from midstream.integrations._web.view import View


class Screen:
    output_overhead = 0  # characters that are sent along with each version of the object

    def __init__(self) -> None:
        self.frames: list[str] = []  # the data of the events that are yet to be sent
        self.view: View

    def put(self, type: str, **fields: Any) -> None:
        given = {name: value for name, value in fields.items() if value is not None}
        self.frames.append(as_json({"type": type, **given}))

    def begin(self, *, is_replay: bool) -> None:
        """The view stands just before the first event. In a replay, the run began before this request."""

    def rejoin(self, had: Sequence[str]) -> None:
        """In place of `begin`, for a client that has had these frames of the run."""

    def end(self, totals: Json, failure: str) -> None:
        """The run has ended or paused. `failure` is what to say if it failed."""

    def fail(self, code: str, message: str) -> None:
        """The stream ends here, whether or not it has begun."""

    def said(self, said: Said) -> None:
        """A message that steers the run."""

    def writing(self, *, is_active: bool) -> None: ...
    def step_began(self) -> None: ...
    def step_ended(self) -> None: ...
    def speech_began(self, speech: Speech) -> None: ...
    def speech_grew(self, speech: Speech, text: str) -> None: ...
    def speech_ended(self, speech: Speech) -> None: ...
    def call_began(self, call: Call) -> None: ...
    def call_grew(self, call: Call, delta: str) -> None: ...
    def call_closed(self, call: Call) -> None: ...
    def call_started(self, call: Call) -> None: ...
    def call_cut(self, call: Call) -> None: ...
    def call_reported(self, call: Call, message: str, data: Any) -> None: ...
    def call_ended(self, call: Call) -> None: ...
    def aside(self, aside: Aside) -> None: ...
    def output(self, value: Any) -> None: ...

    def script_called(self, script: Call, result: GadgetResult) -> None:
        """For a call that is no item, since its script has made so many."""

    def settled(self, *, was_revised: bool) -> None:
        """No speech is open. If the reply `was_revised`, text or calls have been taken out of the view."""
