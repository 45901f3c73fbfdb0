"""In a replay the sandbox answers most calls by itself, and still makes the same calls in the same order."""

import json
from datetime import UTC, datetime
from itertools import takewhile

import pytest

from midstream import gadget
from midstream._scripts.execution import CallFailed, Execution
from midstream._scripts.interpreter import Interpreter, ScriptError
from midstream._scripts.source import Source


@gadget(read_only=True)
def read(n: float) -> float: ...


@gadget
def write(n: float) -> float: ...


class Calls:
    """A call's value is its place and its argument. The seventh fails."""

    def __init__(self, stored=()):
        self.made, self._stored = [], stored

    @property
    def is_replaying(self):
        return len(self.made) < len(self._stored)

    def start(self, name, parameters):
        if self.is_replaying and self._stored[len(self.made)] != (name, parameters):
            raise ScriptError("another call")
        self.made.append((name, parameters))
        return len(self.made) - 1

    def has_ended(self, place):
        return True

    async def value(self, place):
        if place == 6:
            raise CallFailed("the seventh")
        return [place, self.made[place][1]["n"]]

    def stored_values(self):
        places = takewhile(lambda place: place != 6, range(len(self.made), len(self._stored)))
        return (json.dumps([place, self._stored[place][1]["n"]]) for place in places)


async def output_of(code, calls):
    source = Source()
    source.end(code)
    execution = Execution({"read": read, "write": write}, calls, datetime.now(UTC), 0)
    await execution.run(source)
    return execution.output


LOOP = "for n in range({}):\n    try: print(await write(n))\n    except RuntimeError as error: print(error)\n"
TWICE = "async def twice(n):\n    print(await read((await read(n))[0]))\n"


@pytest.mark.parametrize(
    "middle",
    [
        "await asyncio.gather(twice(1), twice(2))",
        "later = asyncio.gather(twice(1), twice(2))\nawait read(0)\nawait read(0)\nawait later",
        "await read(0)\ntask = asyncio.create_task(twice(1))\nawait twice(2)\nawait task",
        "a = await read((await write(1))[0])\nb = await read(2)\nprint(b, a)",
        "for arguments in ([1, 2], [float('nan')], [3]):\n"
        "    try: print(await write(*arguments))\n    except TypeError: print('refused')",
    ],
)
async def test_a_replay_from_any_point_is_the_same_run(middle):
    code = f"{TWICE}{LOOP.format(10)}{middle}\n{LOOP.format(5)}"
    expected = await output_of(code, first := Calls())
    for stored in (first.made[:5], first.made[:-6], first.made):
        assert await output_of(code, again := Calls(stored)) == expected
        assert again.made == first.made


async def test_a_replay_needs_few_round_trips_and_notices_another_call(monkeypatch):
    await output_of(LOOP.format(300), first := Calls())
    turns, turn = [], Interpreter.turn
    monkeypatch.setattr(Interpreter, "turn", lambda self, work: turns.append(work) or turn(self, work))
    await output_of(LOOP.format(300), Calls(first.made))
    assert len(turns) < 30

    first.made[20] = ("write", {"n": -1})
    with pytest.raises(ScriptError, match="another call"):
        await output_of(LOOP.format(301), again := Calls(first.made))
    assert len(again.made) == 20
