"""What a running gadget can ask of its run."""

from __future__ import annotations

import asyncio
import os
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, contextmanager, suppress
from functools import cached_property
from typing import Any, Generic

from pydantic_core import from_json, to_json
from typing_extensions import TypeVar

from midstream._core.encoding import well_formed
from midstream._core.errors import GadgetError, UsageError
from midstream._core.messages import GadgetCall, GadgetResult, Message

Deps = TypeVar("Deps", default=Any)


class Unanswered(GadgetError):
    """Nobody was there to answer a question."""

    def __init__(self) -> None:
        super().__init__("Nobody is there to answer the question. The agent needs an ask_human callback.")


class RelayedError(GadgetError):
    """Its message quotes another error, so it is for the model and not for users."""


class Host:
    """The run, as one call sees it. This base is the host of a gadget that is invoked on its own."""

    by_model = False  # a model made the call, and not the program with `invoke`
    in_script = False
    result_limit: int | None = None  # characters of a result that are sent uncut
    approved = False  # a person, or the `approve` callback, allowed this very call

    def __init__(self, call: GadgetCall, deps: Any) -> None:
        self.call = call
        self.deps = deps
        self.loop = asyncio.get_running_loop()
        self.deadline: asyncio.Timeout | None = None
        self.thread: Future[Any] | None = None  # while a sync gadget's thread has the call
        self.gave_json = False  # the result's text is a value's JSON, and not a string that the gadget gave
        self.memo: dict[str, Any] | None = None  # for the result, if it is `ok`
        self._loop_thread = threading.get_ident()
        self._people_awaited = 0
        self._time_left: float | None = None

    @property
    def on_loop(self) -> bool:
        return threading.get_ident() == self._loop_thread

    @property
    def messages(self) -> Sequence[Message]:
        """What the model had read when it wrote this call."""
        return ()

    @property
    def sibling_results(self) -> Sequence[GadgetResult]:
        """Those so far of the same reply or, in a script, of that script. The model has read none of them."""
        return ()

    @property
    def cleanup(self) -> AsyncExitStack | None:
        """Closed when the outermost run ends, pauses or is stopped. None where there is no run."""
        return None

    @cached_property
    def idempotency_key(self) -> str:
        return os.urandom(16).hex()

    def progress(self, message: str, data: Any = None) -> None:
        """May be called from any thread."""

    def finish(self, message: str) -> None:
        """May be called from any thread."""

    async def ask(self, question: str) -> str:
        raise Unanswered

    @contextmanager
    def clock_stopped(self) -> Iterator[None]:
        """Time spent waiting for a person does not count against the gadget's timeout."""
        if not self._people_awaited and self.deadline and (when := self.deadline.when()) is not None:
            self._time_left = when - self.loop.time()
            self._move_deadline(None)
        self._people_awaited += 1
        try:
            yield
        finally:
            self._people_awaited -= 1
            if not self._people_awaited and self._time_left is not None:
                self._move_deadline(self.loop.time() + self._time_left)

    def _move_deadline(self, when: float | None) -> None:
        if self.deadline:
            with suppress(RuntimeError):  # it has expired, or the call is over
                self.deadline.reschedule(when)


class GadgetContext(Generic[Deps]):
    """Annotate a gadget's parameter with this to get one. The model never sees that parameter."""

    def __init__(self, host: Host) -> None:
        self._host = host

    @property
    def deps(self) -> Deps:
        """What the caller gave the run as `deps`."""
        deps: Deps = self._host.deps
        return deps

    @property
    def invocation_id(self) -> str:
        return self._host.call.invocation_id

    @property
    def idempotency_key(self) -> str:
        """The same for every attempt at this call, and different for every other call anywhere."""
        return self._host.idempotency_key

    def progress(self, message: str, data: Any = None) -> None:
        """Send a `gadget_progress` event, with any JSON `data`. The model does not see it."""
        if isinstance(message, dict | list):  # as JSON, which a page can read, and not as Python's repr
            message = to_json(message, fallback=str, inf_nan_mode="null").decode()
        try:
            data = data if data is None else from_json(to_json(data, inf_nan_mode="null"))
        except ValueError as error:
            raise UsageError(f"The data of a progress report must be JSON data: {error}.") from None
        self._host.progress(well_formed(str(message)), data)

    def finish(self, message: str) -> None:
        """If this call succeeds, end the run as `done` after this step, with `message` as its text."""
        self._host.finish(well_formed(str(message)))

    async def ask_human(self, question: str) -> str:
        """Ask a person and wait for the answer. Raises `GadgetError` if nobody is there."""
        if self._host.on_loop:
            return await self._host.ask(question)
        return await asyncio.wrap_future(
            asyncio.run_coroutine_threadsafe(self._host.ask(question), self._host.loop)
        )

    def ask_human_sync(self, question: str) -> str:
        """`ask_human`, for a sync gadget."""
        if self._host.on_loop:
            raise UsageError("ask_human_sync would block the run. In an async gadget, await ask_human.")
        return asyncio.run_coroutine_threadsafe(self._host.ask(question), self._host.loop).result()


async def ask_question(question: str, context: GadgetContext) -> str:
    """The body of `AskUser`. It does nothing but ask, so a run can pause on it and ask again later."""
    return await context.ask_human(question)


def run_elsewhere(**parameters: Any) -> Any:
    raise GadgetError("This gadget has no execute, so someone else runs it. In a run, its call is a request.")
