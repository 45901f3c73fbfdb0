"""The gadgets beyond the built-ins: the user's own, and the tools that the MCP servers have now."""

import asyncio
import operator
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import count

from midstream import Agent, Gadget, MidstreamError
from midstream._cli.agent.mcp_servers import McpServers
from midstream._cli.settings import model_of
from midstream._engine.context.deferred import crowds_window
from midstream._gadget.sets import GadgetSet
from midstream._models.prices import known_context_window
from midstream.gadgets import WebSearch

Offered = Callable[[Gadget], Gadget | None]  # a gadget as the model gets it, if at all

_SMALLEST_WINDOW = 4_000


class AddedGadgets(GadgetSet):
    """With `defer_for`, they are deferred once they would take a tenth of that agent's window."""

    def __init__(
        self,
        own: Sequence[Gadget],
        servers: McpServers,
        taken: set[str],
        offered: Offered,
        defer_for: Agent | None,
    ) -> None:
        self._own, self._servers, self._offered, self._agent = own, servers, offered, defer_for
        self._taken = taken | {gadget.name for gadget in own}
        self._lists: list[Sequence[Gadget]] | None = None
        self._members: Sequence[Gadget] = ()

    def __iter__(self) -> Iterator[Gadget]:
        return iter(self._members)

    async def current(self) -> Sequence[Gadget]:
        lists = [await connection.current() for connection in list(self._servers.connections.values())]
        known = self._lists
        if known is None or len(lists) != len(known) or not all(map(operator.is_, lists, known)):
            members = list(filter(None, map(self._offered, (*self._own, *self._tools(lists)))))
            if self._agent and await _crowd(members, self._agent):
                members = [g if isinstance(g, WebSearch) else g.with_options(deferred=True) for g in members]
            self._lists, self._members = lists, members
        return self._members

    def _tools(self, lists: list[Sequence[Gadget]]) -> Iterator[Gadget]:
        """Each asks first, whatever its server says of it, and gives way on a name that is taken."""
        taken = set(self._taken)
        for tools in lists:
            used = taken | {tool.name for tool in tools}
            for tool in tools:
                spares = (f"{tool.name[:60]}_{number}" for number in count(2))
                name = (
                    next(spare for spare in spares if spare not in used) if tool.name in taken else tool.name
                )
                used.add(name)
                yield tool.with_options(name=name, needs_approval=True)
            taken = used


async def _crowd(gadgets: Sequence[Gadget], agent: Agent) -> bool:
    window = agent.context_window
    # Looking a window up loads the price library, so it is not done for a few gadgets.
    if window is None and crowds_window(gadgets, _SMALLEST_WINDOW):
        with suppress(MidstreamError):  # the run will say what is wrong with the model
            model = model_of(agent)
            window = model.context_window or await asyncio.to_thread(known_context_window, model)
    return crowds_window(gadgets, window)
