"""An agent's gadgets by name, kept up to date with the sets among them."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from pydantic_core import to_json

from midstream._core.messages import Message
from midstream._core.model import GadgetSpec
from midstream._gadget import Gadget
from midstream._gadget.gadget import WebSearch
from midstream._gadget.invocation import awaited, given_deps
from midstream._gadget.sets import GadgetSet, members

logger = logging.getLogger("midstream.run")


class Offer(NamedTuple):
    """The gadgets of one step."""

    gadgets: Mapping[str, Gadget]  # that can be called
    specs: tuple[GadgetSpec, ...]  # that the request describes
    instructions: Sequence[str]  # for the system prompt
    characters: int  # that they take of each request
    web_search: bool


class Toolbox:
    def __init__(
        self, sources: Sequence[Gadget | GadgetSet], make_scripts: Callable[[Sequence[Gadget]], Any] | None
    ) -> None:
        self._sources = sources
        self._make_scripts = make_scripts
        self._listed: dict[GadgetSet, Sequence[Gadget] | None] = {
            source: None for source in sources if isinstance(source, GadgetSet)
        }
        self._index(members(sources))

    async def offer(self, messages: Sequence[Message], deps: Any) -> Offer:
        if self._listed:
            await self._refresh()
        disabled = [g.name for g in self._conditional if not await _is_enabled(g, deps)]
        return self._offer_without(disabled) if disabled else self._whole_offer

    def _offer_without(self, names: Collection[str]) -> Offer:
        gadgets = {name: gadget for name, gadget in self.gadgets.items() if name not in names}
        if self.scripts:
            gadgets[self.scripts.name] = self.scripts.over(gadgets)
        ours = {name: gadget for name, gadget in gadgets.items() if not isinstance(gadget, WebSearch)}
        return Offer(
            ours,
            tuple(gadget._spec for gadget in ours.values()),
            [*dict.fromkeys(gadget._instructions for gadget in gadgets.values())],
            sum(self._characters.get(name, 0) for name in gadgets),
            len(ours) < len(gadgets),
        )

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
        found = list(gadgets)
        self.scripts = self._make_scripts(found) if self._make_scripts else None
        self.gadgets = {g.name: g for g in (*found, self.scripts) if g}
        self._characters = {
            name: len(to_json([name, g.description, g._spec.schema])) for name, g in self.gadgets.items()
        }
        self._conditional = [gadget for gadget in found if gadget.enabled is not True]
        self._whole_offer = self._offer_without(())


async def _is_enabled(gadget: Gadget, deps: Any) -> bool:
    rule = gadget.enabled
    return bool(await awaited(given_deps(rule, deps)()) if callable(rule) else rule)
