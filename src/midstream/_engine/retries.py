"""When a request may be sent: after a failure, and under a rate limit."""

from __future__ import annotations

import asyncio
import math
import random
import threading
import time
from weakref import WeakValueDictionary

from midstream._core.errors import ModelError, RateLimitError, StreamInterrupted
from midstream._core.model import Model

_FIRST_BACKOFF = 0.5
_LONGEST_BACKOFF = 30.0
_LONGEST_PROVIDER_DELAY = 300.0  # a longer wait is for the caller to decide on
_MOST_FREE_RETRIES = 20

# After a 429: the first spacing of requests, how it grows with each more, and how soon it halves, in seconds.
_FIRST_SPACING = 0.02
_SLOWDOWN = 1.5
_HALF_LIFE = 2.0


class Retries:
    """Counts the failures since the last complete reply."""

    def __init__(self, most: int, pacer: Pacer) -> None:
        self.used = 0
        self._most = most
        self._pacer = pacer
        self._throttle: _Throttle | None = None
        self._ticket = 0, 0
        self._progress: int | None = None
        self._free = 0

    async def turn(self, model: Model) -> None:
        """Wait until a request may be sent to `model`."""
        throttle = self._throttle
        if throttle is None or throttle.model is not model:
            throttle = self._throttle = self._pacer.throttle(model)
        if throttle.interval or self._pacer.interval:
            await throttle.turn()
            await self._pacer.turn()
        self._ticket = throttle.ticket()

    def reset(self) -> None:
        self.used, self._progress, self._free = 0, None, 0

    def next_delay(self, error: ModelError) -> float | None:
        """Seconds to wait before trying again, or None to give up."""
        if not error.retryable or (error.retry_after or 0) > _LONGEST_PROVIDER_DELAY:
            return None
        if isinstance(error, RateLimitError) and self._throttle and self._most:
            pause = _FIRST_BACKOFF if error.retry_after is None else error.retry_after
            before, self._progress = self._progress, self._throttle.refused(self._ticket, pause)
            # Do not count this 429: other runs are getting through.
            if before is not None and self._progress > before and self._free < _MOST_FREE_RETRIES:
                self._free += 1
                self.used -= 1
        if self.used >= self._most:
            return None
        self.used += 1
        if error.retry_after is not None:
            return max(0.0, error.retry_after) * random.uniform(1, 1.1)
        # One broken stream says little about the provider's health, and a reader is waiting.
        if self.used == 1 and isinstance(error, StreamInterrupted):
            return random.uniform(0, 0.1)
        return min(_LONGEST_BACKOFF, _FIRST_BACKOFF * 2.0 ** min(self.used - 1, 10)) * random.uniform(0.5, 1)


class _Queue:
    """Spaces requests by `_spacing()`, across loops and threads, first come first served."""

    def __init__(self, interval: float = 0.0) -> None:
        self.interval = interval
        self._next = 0.0
        self._lock = threading.Lock()
        self._queues: WeakValueDictionary[asyncio.AbstractEventLoop, asyncio.Lock] = WeakValueDictionary()

    async def turn(self) -> None:
        if not self.interval:
            return
        # No time is booked ahead, so a run that is cancelled in the queue delays nobody.
        queue = self._queues.setdefault(asyncio.get_running_loop(), asyncio.Lock())
        async with queue:
            while (wait := self._take()) > 0:
                await asyncio.sleep(wait)

    def _take(self) -> float:
        with self._lock:
            wait = self._next - time.monotonic()
            if wait <= 0:
                self._next = time.monotonic() + self._spacing()
            return wait

    def _spacing(self) -> float:
        return self.interval


class _Throttle(_Queue):
    """Slows all the requests to one model after a 429, and lets them speed up again as time passes.

    A round lasts from one slowdown to the next. A 429 from an earlier round was already allowed for.
    """

    def __init__(self, model: Model) -> None:
        super().__init__()
        self.model = model  # Holding it keeps its id, which finds this throttle, from being used again.
        self._round = self._sent = self._refused = self._progress = 0
        self._resumed = 0.0

    def ticket(self) -> tuple[int, int]:
        """It takes no lock, since a count that is one short does no harm."""
        self._sent += 1
        return self._round, self._sent

    def refused(self, ticket: tuple[int, int], pause: float) -> int:
        """Note a 429. Gives the number of rounds in which some request got through."""
        round, place = ticket
        with self._lock:
            if round == self._round:
                self._refused += 1
                got_through = place > self._refused
                # If none gets through, slowing down would only make every run take longer to fail.
                if got_through or self._spacing() < _FIRST_SPACING / 10:
                    self.interval = min(max(self._spacing() * _SLOWDOWN, _FIRST_SPACING), _LONGEST_BACKOFF)
                    self._next = self._resumed = time.monotonic() + pause
                    self._round, self._sent, self._refused = round + 1, 0, 0
                    self._progress += got_through
            return self._progress

    def _spacing(self) -> float:
        return self.interval * math.pow(0.5, max(0.0, time.monotonic() - self._resumed) / _HALF_LIFE)


class Pacer(_Queue):
    """Keeps a client's `rate_limit`, and has a throttle for each model that its runs are using."""

    def __init__(self, per_minute: float | None) -> None:
        super().__init__(60 / per_minute if per_minute else 0.0)
        self._throttles: WeakValueDictionary[int, _Throttle] = WeakValueDictionary()

    def throttle(self, model: Model) -> _Throttle:
        with self._lock:
            return self._throttles.get(id(model)) or self._throttles.setdefault(id(model), _Throttle(model))
