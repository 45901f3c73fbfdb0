"""An agent's gadgets by name, and which of them each step offers."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

from midstream._core.awaiting import awaited
from midstream._core.errors import UsageError
from midstream._core.messages import Message
from midstream._core.model import GadgetSpec
from midstream._engine.context.excerpts import size_of_spec
from midstream._engine.context.loaded import FIND_GADGETS, READ_RESULT, loaded_by
from midstream._gadget import Gadget
from midstream._gadget.gadget import WebSearch
from midstream._gadget.invocation import given_deps
from midstream._gadget.sets import GadgetSet, members

logger = logging.getLogger("midstream.run")

_MOST_OFFERS_KEPT = 256

# The gadgets that were loaded on demand, each with the id of the result that it follows.
_Late: TypeAlias = tuple[tuple[str, str | None], ...]


class Offer(NamedTuple):
    """The gadgets of one step."""

    gadgets: Mapping[str, Gadget]  # that can be called
    specs: tuple[GadgetSpec, ...]  # that the request describes
    instructions: Sequence[str]  # for the system prompt
    characters: int  # that they take of each request
    web_search: bool


class _ByName(dict[str, Gadget]):
    """Has `ReadResult` too, since a call of it may wait in a pause, but makes it only on demand."""

    def __contains__(self, name: object) -> bool:
        return name == READ_RESULT or super().__contains__(name)

    def __missing__(self, name: str) -> Gadget:
        if name != READ_RESULT:
            raise KeyError(name)
        from midstream._engine.context.read_result import read_result

        return read_result


class Toolbox:
    def __init__(
        self, sources: Sequence[Gadget | GadgetSet], make_scripts: Callable[[Sequence[Gadget]], Any] | None
    ) -> None:
        self._sources = sources
        self._make_scripts = make_scripts
        self._listed: dict[GadgetSet, Sequence[Gadget] | None] = {
            source: None for source in sources if isinstance(source, GadgetSet)
        }
        self.gadgets: dict[str, Gadget]
        self._offers: dict[tuple[frozenset[str], _Late], Offer]
        self._index(members(sources))
        if self._deferred and FIND_GADGETS in self._given:
            raise UsageError(
                f"A deferred gadget adds {FIND_GADGETS!r}. Rename your own: gadget(function, name=...)."
            )

    @property
    def can_grow(self) -> bool:
        return bool(self._listed)

    async def offer(self, messages: Sequence[Message], deps: Any) -> Offer:
        if self._listed:
            await self._refresh()
        disabled: frozenset[str] = frozenset()
        if self._conditional:
            disabled = frozenset([g.name for g in self._conditional if not await _is_enabled(g, deps)])
        loaded = loaded_by(messages)
        late: _Late = ()
        if self._deferred or READ_RESULT in loaded:
            late = tuple(pair for pair in loaded.items() if self._joins_late(pair[0], disabled))
        # The same offer has the same specs, so that what a wire made of them is used again.
        if (offer := self._offers.get((disabled, late))) is None:
            if len(self._offers) >= _MOST_OFFERS_KEPT:
                self._offers.clear()
            offer = self._offers[disabled, late] = self._new_offer(disabled, late)
        return offer

    def _joins_late(self, name: str, disabled: Collection[str]) -> bool:
        if name in self._given:
            return name in self._deferred and name not in disabled
        return name == READ_RESULT

    def _new_offer(self, disabled: Collection[str], late: _Late) -> Offer:
        """What joins late comes last and changes nothing before it, so that the provider's cache can hold."""
        enabled = {name: gadget for name, gadget in self._given.items() if name not in disabled}
        gadgets = {
            name: gadget
            for name, gadget in enabled.items()
            if name not in self._deferred and not isinstance(gadget, WebSearch)
        }
        if self.scripts:
            gadgets[self.scripts.name] = self.scripts.over(gadgets)
        if self._deferred:
            gadgets[FIND_GADGETS] = self._finder([g for name, g in enabled.items() if name in self._deferred])
        specs = [gadget._spec for gadget in gadgets.values()]
        for name, after in late:
            gadgets[name] = enabled.get(name) or self.gadgets[READ_RESULT]
            specs.append(replace(gadgets[name]._spec, after=after))
        return Offer(
            gadgets,
            tuple(specs),
            [*dict.fromkeys(gadget._instructions for gadget in (*enabled.values(), *gadgets.values()))],
            sum(map(size_of_spec, specs)),
            any(isinstance(gadget, WebSearch) for gadget in enabled.values()),
        )

    def _finder(self, gadgets: Sequence[Gadget]) -> Gadget:
        from midstream._engine.context.deferred import Finder

        return Finder(gadgets, self.scripts.signature if self.scripts else None).find_gadgets

    async def _refresh(self) -> None:
        listed = {source: await source.current() for source in self._listed}
        if any(now is not self._listed[source] for source, now in listed.items()):
            # A name that was given outright is never taken over by a member that a set gains.
            found = {source.name: source for source in self._sources if isinstance(source, Gadget)}
            for gadget in (gadget for gadgets in listed.values() for gadget in gadgets):
                if found.setdefault(gadget.name, gadget) is not gadget:
                    logger.warning("A second gadget is now named %r. It is left out.", gadget.name)
            self._listed = dict(listed)
            self._index(found.values())

    def _index(self, gadgets: Iterable[Gadget]) -> None:
        found = list(dict.fromkeys(gadgets))
        self.scripts = self._make_scripts(found) if self._make_scripts else None
        self._given = {gadget.name: gadget for gadget in found}
        self._deferred = {g.name for g in found if g.deferred and not isinstance(g, WebSearch)}
        self._conditional = [gadget for gadget in found if gadget.enabled is not True]
        self._offers = {}
        added = (self.scripts, self._finder(()) if self._deferred else None)
        self.gadgets = _ByName({g.name: g for g in (*found, *added) if g})


async def _is_enabled(gadget: Gadget, deps: Any) -> bool:
    rule = gadget.enabled
    return bool(await awaited(given_deps(rule, deps)()) if callable(rule) else rule)
