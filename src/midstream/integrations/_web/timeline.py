"""Marks in a run's log for what no event tells: a request's start and end, and a call's start."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from midstream import Event, GadgetCall, GadgetProgressEvent, Hook, Request


class Timeline(Hook):
    """For one run. A mark is progress with no gadget's name, and only followers of the store get it."""

    _record: Callable[[Event], None]

    @asynccontextmanager
    async def around(self, work: Any) -> AsyncIterator[None]:
        if isinstance(work, Request):
            self._record(GadgetProgressEvent("", "", "", data=True))
        elif isinstance(work, GadgetCall):
            self._record(GadgetProgressEvent("", work.invocation_id, ""))
        else:
            self._record = work._driver._start.journal.add_event
        try:
            yield
        finally:
            if isinstance(work, Request):
                self._record(GadgetProgressEvent("", "", "", data=False))
