"""Agents on a scripted server, and calls written in either protocol."""

import asyncio
import itertools
import json

from models.harness import KEY
from support.server import MODELS, WIRES, Arguments, Call, Cut, Drop, ErrorEvent, Stall, block

from midstream import Agent, Midstream

PROTOCOLS = ("native", "blocks")
SETUPS = list(itertools.product(WIRES, PROTOCOLS))
FAULTS = {"cut": Cut(), "drop": Drop(), "error": ErrorEvent(), "stall": Stall()}


def agent_on(server, wire, protocol="native", *gadgets, **client):
    client = Midstream(base_url=server.url, api_key=KEY, **client)
    return Agent(MODELS[wire], client=client, protocol=protocol, gadgets=gadgets)


def call(protocol, name, **arguments):
    """A call in two halves. The first ends inside the last value, where a lenient parser would run it."""
    if protocol == "native":
        text = json.dumps(arguments)
        return [Call(name, text[:-3]), Arguments(text[-3:])]
    text = block(name, arguments)
    middle = text.rindex("\n!!!GADGET_END") - 1
    return [text[:middle], text[middle:]]


def side_by_side(play, cases):
    """What `play` gives or raises for each case. The cases share their waits for timeouts and backoff."""

    async def play_all():
        return await asyncio.gather(*(play(*case) for case in cases), return_exceptions=True)

    outcomes = dict(zip(cases, asyncio.run(play_all()), strict=True))

    def outcome(*case):
        if isinstance(outcomes[case], BaseException):
            raise outcomes[case]
        return outcomes[case]

    return outcome
