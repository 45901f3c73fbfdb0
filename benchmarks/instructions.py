"""Machine instructions for one step in process, counted by Valgrind. A busy machine hardly changes them.

    python benchmarks/instructions.py [--tiny]

A step is a request to a model that answers at once, one call, and its result. Two counts are subtracted,
which leaves out starting Python and warming up. Run it with another release's interpreter to compare the two.
"""

import asyncio
import os
import re
import subprocess
import sys

from midstream import Agent, CallDelta, ModelInfo, Stop, Usage

STEPS_IN_A_RUN = 51


class Model:
    info = ModelInfo("m", protocol="native")

    async def stream(self, request):
        count = len(request.messages)
        is_last = count == 2 * STEPS_IN_A_RUN - 1
        said = "Done" if is_last else CallDelta(0, '{"text": "hello"}', "echo", f"id_{count}")
        yield [said, Usage(10, 5), Stop()]


async def echo(text: str) -> str:
    """Repeat."""
    return text


async def converse(runs):
    agent = Agent(Model(), gadgets=[echo], max_steps=100)
    for _ in range(runs):
        async for _ in (run := agent.run("Go")):
            pass
        if (run.result.text, len(run.result.steps)) != ("Done", STEPS_IN_A_RUN):
            sys.exit(f"The run went wrong: {run.result}")


def count(runs):
    valgrind = ["valgrind", "--tool=callgrind", f"--callgrind-out-file={os.devnull}"]
    command = [*valgrind, sys.executable, __file__, "--runs", str(runs)]
    settings = {**os.environ, "PYTHONHASHSEED": "0"}
    done = subprocess.run(command, env=settings, capture_output=True, text=True, check=True)
    return int(re.search(r"Collected : (\d+)", done.stderr)[1])


if __name__ == "__main__":
    if "--runs" in sys.argv:
        asyncio.run(converse(int(sys.argv[-1])))
    else:
        asyncio.run(converse(1))  # so that neither count includes compiling a module
        runs = 1 if "--tiny" in sys.argv else 10
        each = (count(2 + runs) - count(2)) / runs / STEPS_IN_A_RUN
        print(f"A step in process, with no HTTP, takes {round(each, -3):,.0f} machine instructions.")
