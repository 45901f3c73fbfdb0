"""What a run has used and spent. It is priced only when someone asks."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from typing import NamedTuple

from midstream._core.usage import Usage
from midstream._models.prices import Charge

_pricing = threading.Lock()


class _Carried(NamedTuple):
    """All that a run had spent when it paused."""

    cost: float | None

    def dollars(self) -> float | None:
        return self.cost


class Spending:
    def __init__(self, usage: Usage = Usage(), cost: float | None = None) -> None:  # noqa: B008
        self.usage = usage
        has_spent = cost is not None or usage.input_tokens or usage.output_tokens
        self.charges: list[Charge | _Carried] = [_Carried(cost)] if has_spent else []
        self._totals: list[float | None] = []

    def add(self, charge: Charge) -> None:
        self.charges.append(charge)
        if charge.usage:
            self.usage += charge.usage

    def unpriced(self) -> Iterator[Charge]:
        return (charge for charge in self.charges[len(self._totals) :] if isinstance(charge, Charge))

    def cost(self, count: int | None = None) -> float | None:
        """The cost of the first `count` charges, or of all."""
        count = len(self.charges) if count is None else count
        with _pricing:  # a result can be read from any thread
            for charge in self.charges[len(self._totals) : count]:
                before = self._totals[-1] if self._totals else 0.0
                dollars = None if before is None else charge.dollars()
                self._totals.append(None if before is None or dollars is None else before + dollars)
        return self._totals[count - 1] if count else None
