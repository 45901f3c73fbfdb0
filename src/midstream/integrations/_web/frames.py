"""A screen's frames as server-sent events, each with an id from which a client can go on.

The last frame of a log's event has that event's position as its id. An earlier one has `P.N`: the Nth after
the position P. What leads a stream in has `-N` added, which means nothing more.
"""

from __future__ import annotations

import re
from typing import NamedTuple

from midstream._store.batches import Followed, length_of
from midstream.integrations._web.log import Record
from midstream.integrations._web.screen import Screen
from midstream.integrations._web.view import View

_EVENT_ID = re.compile(r"([0-9]{1,20})(?:\.([0-9]{1,9}))?(?:-[0-9]+)?")


class Cut(NamedTuple):
    """Where a client's stream broke."""

    position: int
    frames: int

    @classmethod
    def of(cls, event_id: str) -> Cut | None:
        found = _EVENT_ID.fullmatch(event_id.strip())
        return cls(int(found[1]), int(found[2] or 0)) if found and int(found[1]) else None


class LostCut(Exception):
    """The cut is not in this run, or a crash kept it from being stored. Nothing has been written."""


class Frames:
    def __init__(self, view: View, screen: Screen, cut: Cut | None, *, is_replay: bool) -> None:
        view.screen, screen.view = screen, view
        self._view = view
        self._screen = screen
        self._cut = cut
        self._had: list[str] = []  # the frames before the cut
        self._text: list[str] = []
        screen.frames.clear()
        if cut is None:
            screen.begin(is_replay=is_replay)
            self._lead_in("0", str(view.position))

    def add(self, record: Record) -> None:
        if self._cut and not self._is_at_cut():
            self._seek(record, self._cut)
            return
        self._view.apply(record)
        if (frames := self._screen.frames) and isinstance(record, Followed):
            if len(frames) == 1:
                self._text.append(f"id: {record.position}\ndata: {frames.pop()}\n\n")
            else:
                self._number(record)

    def take(self) -> str:
        if self._cut:
            self._is_at_cut()
        text, self._text = "".join(self._text), []
        return text

    def before_end(self) -> None:
        if self._cut and self._view.position != self._cut.position:
            raise LostCut
        if self._cut:
            self._rejoin(self._cut)

    def take_last(self) -> str:
        """With the frames that the screen ended on."""
        self._cut = None
        self._text += [event(f"{self._view.position}.{n}", f) for n, f in enumerate(self._screen.frames, 1)]
        return self.take()

    def _number(self, one: Followed, skipped: int = 0) -> None:
        frames, start = self._screen.frames, one.position - length_of(one.event)
        ids = [*(f"{start}.{n}" for n in range(1, len(frames))), str(one.position)]
        self._text += list(map(event, ids, frames))[skipped:]
        frames.clear()

    def _lead_in(self, earlier_id: str, last_id: str) -> None:
        frames = self._screen.frames
        for n, frame in enumerate(frames, 1):
            self._text.append(event(f"{last_id if n == len(frames) else earlier_id}-{n}", frame))
        frames.clear()

    def _is_at_cut(self) -> bool:
        if self._cut and self._view.position > self._cut.position:
            raise LostCut
        if self._cut == (self._view.position, 0):
            self._rejoin(Cut(self._view.position, 0))
        return self._cut is None

    def _seek(self, record: Record, cut: Cut) -> None:
        frames = self._screen.frames
        if not isinstance(record, Followed) or record.position <= cut.position:
            self._view.apply(record)
            self._had += frames
            frames.clear()
        elif (start := record.position - length_of(record.event)) > cut.position:
            raise LostCut
        elif start < cut.position:  # the store has joined pieces of text that were sent apart
            self._seek(record.before(cut.position), cut)
            self.add(record.after(cut.position))
        else:
            self._view.apply(record)
            own = frames[:]
            self._had += own[: cut.frames]
            self._rejoin(cut)
            frames += own
            self._number(record, cut.frames)

    def _rejoin(self, cut: Cut) -> None:
        id, self._cut = f"{cut.position}.{cut.frames}", None
        self._screen.frames.clear()
        self._screen.rejoin(self._had)
        self._lead_in(id, id)
        self._had = []


def event(id: str, data: str) -> str:
    return f"id: {id}\ndata: {data}\n\n"
