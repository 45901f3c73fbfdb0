"""A collection of gadgets that can change while an agent has it."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence

from midstream._gadget.gadget import Gadget


class GadgetSet(ABC):
    """An agent that is given the set itself, and not its members, asks it for them before each step."""

    @abstractmethod
    def __iter__(self) -> Iterator[Gadget]:
        """The members as they were last known."""

    @abstractmethod
    async def current(self) -> Sequence[Gadget]:
        """The members now. Give the same object while nothing has changed, so that nothing is rebuilt."""


def members(sources: Iterable[Gadget | GadgetSet]) -> Iterator[Gadget]:
    for source in sources:
        yield from source if isinstance(source, GadgetSet) else (source,)
