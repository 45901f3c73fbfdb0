"""A run with an output type, seen as its object grows."""

from __future__ import annotations

import asyncio
from collections import deque
from collections.abc import AsyncGenerator, Awaitable, Callable, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypeVar, overload

from midstream._agent.run import Run
from midstream._core.awaiting import awaited
from midstream._core.errors import IncompleteRun, StreamInterrupted, UsageError
from midstream._core.events import Event
from midstream._core.messages import GadgetCall
from midstream._core.results import Output, RunResult, require_done
from midstream._engine.background import Stream, run_sync
from midstream._engine.feed import wake
from midstream._parsing.partial_json import PartialJson

StepHandler: TypeAlias = Callable[[str], object]

# A reader that is behind gets its partials made a few at a time, so that they are not all in memory.
_ITEMS_AT_ONCE = 64
# With keep_elements=False, a reader that is this far behind slows the model's stream.
_BACKLOG_DELTAS = 1_024


Item = TypeVar("Item")

if TYPE_CHECKING:

    class _ElementStream:
        """A property whose items have the type of the list's, which `property` cannot express."""

        def __init__(self, getter: Callable[[Any], Stream[Any]]) -> None: ...
        @overload
        def __get__(
            self, stream: ObjectStream[list[Item]] | SyncObjectStream[list[Item]], owner: type
        ) -> Stream[Item]: ...
        @overload
        def __get__(self, stream: object, owner: type) -> Stream[Any]: ...
        def __get__(self, stream: object, owner: type) -> Stream[Any]: ...

else:
    _ElementStream = property


class ObjectStream(Generic[Output]):
    """The run goes on whether or not anyone reads. Read at most one stream; leaving it stops the run."""

    def __init__(self, run: Run[Output], on_step_finish: StepHandler | None) -> None:
        self.error: BaseException | None = None
        self._run = run
        self._deltas: deque[str | Exception] = deque()  # an exception withdraws the deltas before it
        self._written = False  # there are deltas that a retry would withdraw
        self._arrival: asyncio.Future[None] | None = None
        self._room = asyncio.Event()
        self._bounded = not run._driver.plan.keep_elements
        self._reading: str | None = None
        feed = run._driver.feed
        feed.divert, feed.take_delta = self._take, None if self._bounded else self._add
        self._pump = asyncio.create_task(self._follow(on_step_finish))
        self._pump.add_done_callback(lambda _: wake(self._arrival))

    @property
    def text_stream(self) -> Stream[str]:
        """The object's JSON, as it is written."""
        return Stream(lambda: self._read("text_stream", _Text))

    @property
    def partial_stream(self) -> Stream[Any]:
        """The object so far, as plain dicts and lists. After a retry or a repair it starts over."""
        return Stream(lambda: self._read("partial_stream", _Partials))

    @_ElementStream
    def element_stream(self) -> Stream[Any]:
        """The items of a list output, each validated as it closes."""
        output = self._run._driver.plan.output
        assert output
        return Stream(lambda: self._read("element_stream", lambda: _Elements(output.validate_item)))

    @property
    def result(self) -> Awaitable[RunResult[Output]]:
        """The run's result, with its usage and history, however it stopped. A failure is raised."""
        return self._outcome(lambda result: result)

    @property
    def object(self) -> Awaitable[Output]:
        """The validated object."""
        if not (self._run._driver.plan.keep_elements or self._reading):
            raise UsageError("With keep_elements=False the object is an empty list. Read element_stream.")
        return self._outcome(lambda result: require_done(result).object)

    @property
    def tool_calls(self) -> Awaitable[list[GadgetCall]]:
        return self._outcome(lambda result: result.tool_calls)

    def cancel(self) -> None:
        self._run.cancel()
        with suppress(RuntimeError):  # its loop has closed
            self._pump.get_loop().call_soon_threadsafe(self._stop_backpressure)

    def _stop_backpressure(self) -> None:
        """Nobody is going to make room."""
        self._bounded = False
        self._room.set()

    def _add(self, delta: str) -> None:
        self._written = True
        self._deltas.append(delta)
        wake(self._arrival)

    def _take(self, event: Event) -> bool:
        """Deltas go straight to the reader. By way of `_follow`, each would cost another turn of the loop."""
        if event.type == "object":
            self._add(event.delta)
            return not self._bounded or len(self._deltas) <= _BACKLOG_DELTAS
        if event.type == "retry" and self._written:
            self._written = False
            if self._reading:
                self._deltas.append(event.error)
                wake(self._arrival)
            else:
                self._deltas.clear()
        return False

    async def _follow(self, on_step_finish: StepHandler | None) -> None:
        try:
            async with self._run as run:
                async for event in run:
                    if event.type == "object" and self._bounded and len(self._deltas) > _BACKLOG_DELTAS:
                        self._room.clear()
                        await self._room.wait()
                    elif event.type == "step_finish" and on_step_finish:
                        await awaited(on_step_finish(event.step.to_json()))
            require_done(run.result)
        except (Exception, SystemExit, KeyboardInterrupt) as error:
            self.error = error
        finally:
            feed = self._run._driver.feed
            feed.divert = feed.take_delta = None  # or the answer would wait for the cycle collector

    def _require_own_loop(self) -> None:
        """On another loop, a reader would wait for ever: nothing there would wake it."""
        if self._pump.get_loop() is not asyncio.get_running_loop():
            raise UsageError(
                "This stream belongs to another event loop. Read stream_object with `async for` and `await` "
                "on the loop that started it, and stream_object_sync with `for`."
            )

    async def _outcome(self, pick: Callable[[RunResult[Output]], Any]) -> Any:
        self._require_own_loop()
        self._stop_backpressure()
        try:
            await asyncio.wait([self._pump])
        finally:
            await self._stopped()
        if self.error and not isinstance(self.error, IncompleteRun):
            raise self.error
        return pick(self._run.result)

    async def _stopped(self) -> None:
        if not self._pump.done():
            self.cancel()
            await asyncio.wait([self._pump])

    async def _read(self, name: str, start: Callable[[], _Text]) -> AsyncGenerator[Sequence[Any], None]:
        self._require_own_loop()
        if self._reading:
            raise UsageError(
                f"{self._reading} has been read, and only one stream can be. Await .object instead."
            )
        view, deltas = start(), self._deltas
        self._reading = name
        withdrawn, new_future = None, self._pump.get_loop().create_future
        try:
            while not withdrawn:
                if not deltas:
                    if self._pump.done():
                        break
                    self._arrival = new_future()
                    await self._arrival
                batch: list[Any] = []
                while deltas and len(batch) < _ITEMS_AT_ONCE and not withdrawn:
                    delta = deltas.popleft()
                    if isinstance(delta, str):
                        batch += view.feed(delta)
                    elif view.committed:
                        withdrawn = delta
                    else:
                        view = start()
                if self._bounded:
                    self._room.set()
                if batch:
                    yield batch
        except BaseException:
            await self._stopped()
            raise
        if withdrawn:
            raise StreamInterrupted(
                f"What {name} gave is withdrawn: {withdrawn} The run goes on, so await .object."
            ) from withdrawn
        if self.error:
            raise self.error
        yield view.rest(self._run.result.object)


class _Text:
    """Turns the deltas of one attempt at the object into a stream's items."""

    committed = False  # it has given what it cannot take back

    def feed(self, delta: str) -> Sequence[Any]:
        self.committed = True
        return (delta,)

    def rest(self, validated: Any) -> Sequence[Any]:
        return ()


class _Partials(_Text):
    def __init__(self) -> None:
        self._parser = PartialJson()
        self._last: Any = self

    def feed(self, delta: str) -> Sequence[Any]:
        self._parser.feed(delta)
        if self._last is self and delta[0] not in "{[":  # a bare value comes whole
            self._parser.finish()
        previous, self._last = self._last, self._parser.partial()
        return () if self._last is previous else (self._last,)


class _Elements(_Text):
    def __init__(self, validate: Callable[[Any], Any]) -> None:
        self._parser = PartialJson()
        self._validate = validate
        self._given = 0
        self._halted = False

    def feed(self, delta: str) -> Sequence[Any]:
        if self._halted:
            return ()
        self._parser.feed(delta)
        items = []
        try:
            for item in self._parser.take_items():
                items.append(self._validate(item))
        except Exception:  # the whole answer is judged at its end, and repaired if it can be
            self._halted = True
        self._given += len(items)
        self.committed = self._given > 0
        return items

    def rest(self, validated: Any) -> Sequence[Any]:
        return list(getattr(validated, "root", validated))[self._given :] if self._halted else ()


class SyncObjectStream(Generic[Output]):
    """`ObjectStream` for sync code: iterate its streams with `for`. `object` and its like block."""

    def __init__(self, stream: ObjectStream[Output]) -> None:
        self._stream = stream

    @property
    def text_stream(self) -> Iterable[str]:
        return self._stream.text_stream

    @property
    def partial_stream(self) -> Iterable[Any]:
        return self._stream.partial_stream

    @_ElementStream
    def element_stream(self) -> Stream[Any]:
        return self._stream.element_stream

    @property
    def result(self) -> RunResult[Output]:
        return run_sync(lambda: self._stream.result)

    @property
    def object(self) -> Output:
        return run_sync(lambda: self._stream.object)

    @property
    def tool_calls(self) -> list[GadgetCall]:
        return run_sync(lambda: self._stream.tool_calls)

    @property
    def error(self) -> BaseException | None:
        return self._stream.error

    def cancel(self) -> None:
        self._stream.cancel()
