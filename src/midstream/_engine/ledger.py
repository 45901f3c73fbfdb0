"""Budgets, and when a request may start under them."""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from collections.abc import Sequence
from contextlib import suppress

from midstream._core.checks import check_number
from midstream._core.errors import UsageError
from midstream._core.model import ModelInfo
from midstream._core.usage import Prices, Usage
from midstream._engine.feed import wake
from midstream._models.prices import Charge

# One for all budgets, since a request reserves several at once, and runs on any thread may share them.
_lock = threading.Lock()


class Budget:
    """US dollars for all the runs that have it as their `max_cost`, in any thread of this process."""

    def __init__(self, dollars: float, spent: float = 0) -> None:
        check_number("A budget's dollars", dollars, zero=True, optional=False)
        check_number("spent", spent, zero=True, optional=False)
        self.dollars = dollars
        self.spent = spent
        self._reserved = 0.0  # the most that the requests which are out may cost
        self._requests_out = 0
        self._waiters: deque[asyncio.Future[None]] = deque()

    def __repr__(self) -> str:
        return f"Budget({self.dollars!r}, spent={self.spent!r})"

    def _has_room(self) -> bool:
        return not self._requests_out or self.dollars - self.spent > self._reserved

    def _wake_next(self) -> None:
        """Only one, which wakes the next in turn: thousands of runs may be waiting."""
        while self._waiters:
            waiter = self._waiters.popleft()
            with suppress(RuntimeError):  # its loop has closed
                waiter.get_loop().call_soon_threadsafe(wake, waiter)
                return


class Ledger:
    """A run's budgets, which for a sub-agent include those of every run above it."""

    def __init__(self, own: Budget | None, outer: Ledger | None) -> None:
        inherited = outer.budgets if outer else ()
        self.budgets: Sequence[Budget] = (*inherited, own) if own and own not in inherited else inherited
        self._dearest: dict[object, float] = outer._dearest if outer else {}
        self._reserved: float | None = None
        self._lost_count = False

    async def reserve(self, at_most: float) -> bool:
        """Wait until the requests that are out could not use up a budget. False once one is spent."""
        waited_for: Budget | None = None
        waiter = asyncio.get_running_loop().create_future()
        try:
            while True:
                with _lock:
                    if self.is_spent():
                        return False
                    full = next((budget for budget in self.budgets if not budget._has_room()), None)
                    if full is None:
                        self._reserved = at_most
                        for budget in self.budgets:
                            budget._reserved += at_most
                            budget._requests_out += 1
                        return True
                    waiter = waiter.get_loop().create_future()
                    full._waiters.insert(0 if full is waited_for else len(full._waiters), waiter)
                    if waited_for and waited_for is not full:
                        waited_for._wake_next()
                    waited_for = full
                await waiter
        finally:
            with _lock:
                if waited_for:
                    if waiter.cancelled() and waiter in waited_for._waiters:
                        waited_for._waiters.remove(waiter)
                    waited_for._wake_next()

    def settle(self, charge: Charge | None = None, agent: object = None) -> None:
        """Book what the request that is out has cost, and free what was reserved for it."""
        if not self.budgets:
            return
        dollars = charge.dollars() if charge else 0.0
        self._lost_count |= dollars is None
        if charge:
            self._dearest[agent] = max(self._dearest.get(agent, 0.0), dollars or 0.0)
        with _lock:
            reserved, self._reserved = self._reserved, None
            for budget in self.budgets:
                # With no usage to go by, the runs that share a budget must assume the most.
                budget.spent += (reserved or 0.0) if dollars is None else dollars
                if reserved is not None:
                    budget._requests_out -= 1
                    budget._reserved = budget._reserved - reserved if budget._requests_out else 0.0
                    budget._wake_next()

    def dearest(self, agent: object) -> float | None:
        """The most that one request of this agent has cost, in any run under the same outermost one."""
        return self._dearest.get(agent)

    def require_price(self, model: ModelInfo, prices: Prices | None) -> None:
        if self.budgets and Charge(model, prices, Usage(1, 1)).dollars() is None:
            raise UsageError(
                f"max_cost needs a price, and none is known for {model.name!r}. "
                "Drop max_cost, or choose another model. In Python, you can give "
                "prices=Prices(input=..., output=...), in dollars for a million tokens."
            )

    def is_spent(self) -> bool:
        if self._lost_count:
            raise UsageError(
                "max_cost cannot be kept, because the provider reported no usage, or a service tier of "
                "unknown price. Drop it."
            )
        return any(budget.spent >= budget.dollars for budget in self.budgets)
