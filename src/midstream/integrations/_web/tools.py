"""A page's own tools. The model is offered them, and the page runs them."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from midstream import Agent, Gadget, UsageError
from midstream._gadget.sets import GadgetSet
from midstream.integrations._web.http import Json, as_json

_MOST_TOOLS = 128
_MOST_CHARACTERS = 200_000
_ADDED_BY_THE_ENGINE = ("RunScript", "FindGadgets", "ReadResult")


class _PageTools(GadgetSet):
    """As the last set, with no members at first, it loses every name that the agent has or later gains."""

    def __init__(self, gadgets: Sequence[Gadget]) -> None:
        self._gadgets = gadgets

    def __iter__(self) -> Iterator[Gadget]:
        return iter(())

    async def current(self) -> Sequence[Gadget]:
        return self._gadgets


def with_page_tools(agent: Agent, tools: Sequence[Json]) -> Agent:
    """Raises `UsageError` for a tool that no model could be offered."""
    if len(tools) > _MOST_TOOLS or len(as_json(tools)) > _MOST_CHARACTERS:
        raise UsageError(f"A page can have {_MOST_TOOLS} tools, in {_MOST_CHARACTERS:,} characters of JSON.")
    taken = {*_ADDED_BY_THE_ENGINE, *(gadget.name for gadget in agent.gadgets)}
    gadgets = [
        Gadget(name=tool["name"], description=tool["description"], schema=_schema(tool))
        for tool in tools
        if tool["name"] not in taken
    ]
    return agent.with_gadgets(_PageTools(gadgets)) if gadgets else agent


def _schema(tool: Json) -> Json:
    if not isinstance(schema := tool["parameters"] or {}, dict):
        raise UsageError(f"The parameters of the tool {tool['name'][:80]!r} must be a JSON Schema.")
    return schema
