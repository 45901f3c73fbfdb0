"""A page's own tools. The model is offered them, and the page runs them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from functools import cache

from midstream import Agent, Gadget, UsageError
from midstream._engine.plan import Handoff, Profile
from midstream._engine.toolbox import Toolbox
from midstream._gadget.sets import GadgetSet
from midstream.integrations._web.http import Json, as_json

_MOST_TOOLS = 128
_MOST_CHARACTERS = 200_000
_ADDED_BY_THE_ENGINE = ("RunScript", "FindGadgets", "ReadResult")


class _PageTools(GadgetSet):
    """As the last set, with no members at first, it loses every name that an agent has or later gains."""

    def __init__(self, gadgets: Sequence[Gadget]) -> None:
        self._gadgets = gadgets

    def __iter__(self) -> Iterator[Gadget]:
        return iter(())

    async def current(self) -> Sequence[Gadget]:
        return self._gadgets


def with_page_tools(agent: Agent, tools: Sequence[Json]) -> Agent:
    """Those that it hands off to get them too. Raises `UsageError` for a tool that cannot be offered."""
    if len(tools) > _MOST_TOOLS or len(as_json(tools)) > _MOST_CHARACTERS:
        raise UsageError(f"A page can have {_MOST_TOOLS} tools, in {_MOST_CHARACTERS:,} characters of JSON.")
    gadgets = [
        Gadget(name=tool["name"], description=tool["description"], schema=_schema(tool))
        for tool in tools
        if tool["name"] not in _ADDED_BY_THE_ENGINE
    ]

    @cache  # so that a hand-off back leads to the same profile
    def equipped(profile: Profile) -> Profile:
        own = profile.toolbox
        sources = [redirected(source) if isinstance(source, Handoff) else source for source in own._sources]
        added = _PageTools([gadget for gadget in gadgets if gadget.name not in own.gadgets])
        return replace(profile, toolbox=Toolbox([*sources, added], own._make_scripts))

    def redirected(handoff: Handoff) -> Handoff:
        async def target() -> Profile:
            return equipped(await handoff.target())

        other = copy(handoff)
        other.target = target
        return other

    if gadgets:
        agent = copy(agent)
        vars(agent)["_profile"] = equipped(agent._profile)
    return agent


def _schema(tool: Json) -> Json:
    if not isinstance(schema := tool["parameters"] or {}, dict):
        raise UsageError(f"The parameters of the tool {tool['name'][:80]!r} must be a JSON Schema.")
    return schema
