"""`recorded`: every model's replies are kept the first time, and given again after that."""

from __future__ import annotations

import asyncio
import copy
import os
import re
import threading
from collections import defaultdict, deque
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from difflib import SequenceMatcher
from pathlib import Path

from midstream import AuthenticationError, Delta, Model, ModelError, ModelInfo, Request, Stop, UsageError
from midstream._core.credentials import KEY_VARIABLES
from midstream._core.messages import each_derived
from midstream._engine.plan import open_recordings, recording_in_context
from midstream._engine.retries import Retries
from midstream._models.authorization import SHORTEST_REAL_KEY, is_public_header
from midstream.testing._file import Contents, Exchange, as_data, as_text, load, save
from midstream.testing._replies import Cancelled, Item
from midstream.testing._requests import HIDDEN, Describer, Patterns, difference

_AFRESH = "If the change is meant, record afresh: delete the file, or set MIDSTREAM_RECORD=1."
_SECONDS_FOR_CALLS_TO_START = 0.05
_SECONDS_TO_BE_CANCELLED = 60
_MOST_UNUSED_SHOWN = 5


@contextmanager
def recorded(path: str | os.PathLike[str], *, ignore: Patterns = ()) -> Iterator[None]:
    """Record every model's replies in the file `path`, or replay them if it exists.

    A replay needs no key and no network. It raises `AssertionError` if a request is not in the recording,
    or a recorded one is never sent. A block that raises while recording writes nothing.

    Args:
        path: A JSON file. To record afresh, delete it or set MIDSTREAM_RECORD=1.
        ignore: Regular expressions for text in requests that differs each time, such as a date.
    """
    if not (isinstance(path, str | os.PathLike) and os.fspath(path)) or Path(path).is_dir():
        raise UsageError(f"recorded takes the path of a file, such as 'tests/refund.json'; got {path!r}.")
    file = Path(path).absolute()
    setting = os.environ.get("MIDSTREAM_RECORD", "").lower()
    afresh = setting in ("1", "true", "yes")
    if setting in ("0", "false", "no") and not file.exists():
        raise AssertionError(
            f"There is no recording at {file}, and MIDSTREAM_RECORD={setting} forbids making one."
        )
    kind: type[_Replay | _Recorder] = _Replay if file.exists() and not afresh else _Recorder
    recording = kind(file, Describer(ignore))
    token = recording_in_context.set(recording)
    open_recordings.append(recording)
    try:
        yield
    except Exception as error:
        recording.failed(error)
        raise
    finally:
        open_recordings.remove(recording)
        recording_in_context.reset(token)
    recording.close()


class _Recording:
    def __init__(self, path: Path, describer: Describer) -> None:
        self._path = path
        self._describer = describer

    def _described(self, request: Request) -> tuple[str, ...]:
        describer = self._describer
        messages = each_derived(
            request.messages, "recording", describer, lambda message: as_text(describer.message(message))
        )
        return as_text(describer.settings(request)), *messages


class _StandIn:
    """Gives one delta at a time, so that a run has the same events when recording and replaying."""

    def __init__(self, info: ModelInfo, reply: Callable[[Request], AsyncGenerator[Delta, None]]) -> None:
        self.info = info
        self._reply = reply

    async def stream(self, request: Request) -> AsyncGenerator[Sequence[Delta], None]:
        has_begun = has_stopped = False
        try:
            async with aclosing(self._reply(request)) as deltas:
                async for delta in deltas:
                    if isinstance(delta, Stop):
                        has_stopped = True
                        if delta.reason in ("length", "refusal"):
                            await _let_calls_start(request)
                    has_begun = True
                    yield [delta]
                    await asyncio.sleep(0)
        except Exception:
            if has_begun:
                await _let_calls_start(request)
            raise
        if not has_stopped:
            await _let_calls_start(request)


async def _let_calls_start(request: Request) -> None:
    """What follows a broken reply depends on whether its calls had started. Do not leave that to a race."""
    if request.gadgets:
        await asyncio.sleep(_SECONDS_FOR_CALLS_TO_START)


class _Recorder(_Recording):
    def __init__(self, path: Path, describer: Describer) -> None:
        super().__init__(path, describer)
        self._contents = Contents({}, [])
        self._stand_ins: dict[int, _StandIn] = {}  # one for each model, so that its runs share a throttle
        self._secrets = {os.environ.get(name, "").strip() for name in KEY_VARIABLES}

    def model(self, named: str | Model | None, find: Callable[[], Model]) -> Model:
        try:
            model = find()
        except AuthenticationError as error:  # such as a fall-back with no key, which the run goes without
            self._contents.models.setdefault(_name(named), error)
            raise
        self._contents.models[_name(named)] = model.info
        if credentials := getattr(model, "_credentials", None):
            self._secrets.update(value for name, value in credentials.headers if not is_public_header(name))
            self._secrets.update([credentials.key] if isinstance(credentials.key, str) else [])
        stand_in = _StandIn(model.info, lambda request: self._record(model, request))
        return self._stand_ins.setdefault(id(model), stand_in)

    def retries(self, usual: Retries) -> Retries:
        return usual

    def failed(self, error: Exception) -> None:
        error.add_note(f"Nothing was recorded in {self._path}, because its block raised this.")

    def close(self) -> None:
        if self._contents.exchanges or self._path.exists():
            secrets = {secret for secret in self._secrets if len(secret) >= SHORTEST_REAL_KEY}
            save(self._path, self._contents, secrets)

    async def _record(self, model: Model, request: Request) -> AsyncGenerator[Delta, None]:
        reply: list[Item] = [Cancelled()]  # stays last, unless the reply comes to its end
        self._contents.exchanges.append(Exchange(self._described(request), reply))
        try:
            async with aclosing(model.stream(request)) as stream:
                async for deltas in stream:
                    for delta in deltas:
                        reply.insert(-1, copy.deepcopy(delta))
                        yield delta
        except Exception as error:
            reply[-1] = error
            raise
        reply.pop()


class _RetriesAtOnce(Retries):
    """A replay has no provider to spare, so it waits for no back-off and no rate limit."""

    async def turn(self, model: Model) -> None:
        pass

    def next_delay(self, error: ModelError) -> float | None:
        return None if super().next_delay(error) is None else 0.0


class _Replay(_Recording):
    """Finds a reply by what its request holds, so runs that overlap may ask in any order."""

    def __init__(self, path: Path, describer: Describer) -> None:
        super().__init__(path, describer)
        self._models, exchanges = load(path)
        self._unused: dict[tuple[str, ...], deque[list[Item]]] = defaultdict(deque)
        for request, reply in exchanges:
            self._unused[request].append(reply)
        self._mismatch: AssertionError | None = None
        self._lock = threading.Lock()

    def model(self, named: str | Model | None, find: Callable[[], Model]) -> Model:
        found = self._models.get(_name(named)) if isinstance(named, str | None) else find().info
        if found is None:
            known = ", ".join(map(repr, self._models))
            raise self._fail(f"The model {_name(named)!r} is not in {self._path}, which has {known}.")
        if isinstance(found, Exception):
            raise copy.copy(found)
        return _StandIn(found, self._replay)

    def retries(self, usual: Retries) -> Retries:
        return _RetriesAtOnce(usual._most, usual._pacer)

    def failed(self, error: Exception) -> None:
        if self._mismatch and error is not self._mismatch:
            raise self._mismatch from error

    def close(self) -> None:
        if self._mismatch:  # the program under test has swallowed it
            raise self._mismatch
        # A request that was cancelled may this time have been cancelled before it was sent.
        unused = [
            request
            for request, replies in self._unused.items()
            for reply in replies
            if not (reply and isinstance(reply[-1], Cancelled))
        ]
        if unused:
            ends = "\n".join(f"  {request[-1][:200]}" for request in unused[:_MOST_UNUSED_SHOWN])
            raise self._fail(f"{len(unused)} of the requests in {self._path} went unsent, ending in:\n{ends}")

    async def _replay(self, request: Request) -> AsyncGenerator[Delta, None]:
        for item in self._take(self._described(request)):
            if isinstance(item, Exception):
                raise item
            if isinstance(item, Cancelled):
                await asyncio.sleep(_SECONDS_TO_BE_CANCELLED)
                raise self._fail(f"A reply in {self._path} was cancelled, and this time it was not.")
            yield item

    def _take(self, request: tuple[str, ...]) -> list[Item]:
        with self._lock:
            if replies := self._unused.get(request):
                return replies.popleft()
            left = [other for other, replies in self._unused.items() if replies]
            for other in left:
                if len(other) == len(request) and all(map(_fits, other, request)):
                    return self._unused[other].popleft()
        if request in self._unused:
            raise self._fail(f"This request was sent more often than in {self._path}: {request[-1][:200]}")
        if not left:
            raise self._fail(f"{self._path} has no reply left for this request: {request[-1][:200]}")
        nearest = max(left, key=lambda other: _likeness(other, request))
        diff = difference(as_data(nearest), as_data(request))
        raise self._fail(f"A request is not in {self._path}. It differs from the nearest one:\n{diff}")

    def _fail(self, problem: str) -> AssertionError:
        error = AssertionError(f"{problem}\n{_AFRESH}")
        self._mismatch = self._mismatch or error
        return error


def _name(named: str | Model | None) -> str:
    return "(default)" if named is None else named if isinstance(named, str) else named.info.name


def _fits(recorded: str, sent: str) -> bool:
    """Any word stands for a key that was hidden, since a replay does not know the key."""
    if HIDDEN not in recorded:
        return recorded == sent
    return re.fullmatch(r'[^\s"]*'.join(map(re.escape, recorded.split(HIDDEN))), sent) is not None


def _likeness(recorded: tuple[str, ...], sent: tuple[str, ...]) -> tuple[int, float]:
    unequal = [pair for pair in zip(recorded, sent, strict=False) if pair[0] != pair[1]]
    words = (SequenceMatcher(None, one.split(), other.split()).quick_ratio() for one, other in unequal)
    return -len(unequal) - abs(len(recorded) - len(sent)), sum(words)
