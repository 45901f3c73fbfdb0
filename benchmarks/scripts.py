"""Scripts beside Pydantic AI's `CodeMode` in its three modes, and what many calls in a script cost.

    python benchmarks/scripts.py [--tiny] [--peer-python PATH]

The model, on loopback, takes 0.5 s to begin a reply and writes 200 characters a second. Each contender has a
process of its own and one run to warm up. Rounds are interleaved, and each figure is a median.
`--peer-python` is an interpreter that has `pydantic-ai-harness[codemode]`, if this one has not.
"""

import argparse
import asyncio
import json
import resource
import statistics
import subprocess
import sys
import time
from pathlib import Path

from typing_extensions import TypedDict

SECONDS_TO_BEGIN, CHARACTERS_A_SECOND, ANSWER = 0.5, 200, "It is sent"
PEERS = {
    "CodeMode": {},
    "CodeMode, eager": {"eager": True},
    "CodeMode, eager and speculate": {
        "eager": True,
        "speculate": ["list_orders", "exchange_rate", "get_order"],
    },
}
SCRIPTS = {
    "orders": """\
ids = await list_orders(customer="ito")
rate = await exchange_rate(currency="JPY")
import asyncio
orders = await asyncio.gather(*[get_order(id=i) for i in ids])
total = sum(o["total"] for o in orders) * rate
await send_report(text=f"{total:.0f} JPY")""",
    # One statement, which is not closed until its call is, and in which each call needs the one before.
    "chain": """\
id = 0
for step in range(4):
    id = (await get_order(id=id))["next"]
else:
    await send_report(text=f"order {id}")""",
}
REPORTS = {"orders": "28500 JPY", "chain": "order 4"}
STEPS = {
    "orders": [
        [("list_orders", {"customer": "ito"}), ("exchange_rate", {"currency": "JPY"})],
        [("get_order", {"id": id}) for id in range(20)],
        [("send_report", {"text": REPORTS["orders"]})],
    ],
    "chain": [
        *([("get_order", {"id": id})] for id in range(4)),
        [("send_report", {"text": REPORTS["chain"]})],
    ],
}
reports = []
pace = 1.0


class Order(TypedDict):
    total: int
    next: int
    notes: str


async def list_orders(customer: str) -> list[int]:
    """The ids of a customer's orders."""
    await asyncio.sleep(1 * pace)
    return list(range(20))


async def exchange_rate(currency: str) -> float:
    """How much of a currency a dollar buys."""
    await asyncio.sleep(2 * pace)
    return 150.0


async def get_order(id: int) -> Order:
    """One order, with its total in dollars."""
    await asyncio.sleep(0.5 * pace)
    return {"total": id, "next": id + 1, "notes": "Leave it at the door. " * 90}


async def send_report(text: str) -> str:
    """Send a report to the customer."""
    await asyncio.sleep(0.3 * pace)
    reports.append(text)
    return "Sent"


def critical_path(scene):
    """When the run would end if each statement ran the moment that it was written and had what it needs."""
    lines = SCRIPTS[scene].splitlines(keepends=True)
    lengths = [
        len(json.dumps({"code": "".join(lines[: n + 1])})) - 2 * (n + 1 < len(lines)) for n in range(6)
    ]
    written = [SECONDS_TO_BEGIN + length / CHARACTERS_A_SECOND for length in lengths]
    if scene == "orders":
        reads_end = max(max(written[0] + 1, written[3]) + 0.5, written[1] + 2, written[5])
    else:
        reads_end = written[4] + 4 * 0.5
    return reads_end + 0.3 + SECONDS_TO_BEGIN + len(ANSWER) / CHARACTERS_A_SECOND


def our_gadgets():
    from midstream import gadget

    return [*(gadget(read, read_only=True) for read in (list_orders, exchange_rate, get_order)), send_report]


def contender(name, url):
    """A function from a prompt to the answer."""
    if name not in PEERS:
        from midstream import Agent, Midstream

        client = Midstream(base_url=url, api_key="none")
        ours = Agent("openai-chat:gpt-4o", client=client, gadgets=our_gadgets(), scripts="script" in name)
        return ours.ask_and_collect

    from pydantic_ai import Agent
    from pydantic_ai.models.openai import OpenAIChatModel
    from pydantic_ai.providers.openai import OpenAIProvider
    from pydantic_ai_harness import CodeMode

    model = OpenAIChatModel("gpt-4o", provider=OpenAIProvider(base_url=url, api_key="none"))
    tools = [list_orders, exchange_rate, get_order, send_report]
    theirs = Agent(model, tools=tools, capabilities=[CodeMode(**PEERS[name])])

    async def ask(prompt):
        async with theirs.run_stream_events(prompt) as events:
            return [event async for event in events][-1].result.output

    return ask


async def compete(name, url):
    """Play each scene that is named on a line of input, and print its seconds."""
    ask = contender(name, url)
    while scene := (await asyncio.to_thread(sys.stdin.readline)).strip():
        reports.clear()
        started = time.perf_counter()
        answer = await ask(f"<scene {scene}>")
        if (answer, reports) != (ANSWER, [REPORTS[scene]]):
            sys.exit(f"{name} went wrong: it answered {answer!r}, and reported {reports}.")
        print(time.perf_counter() - started, flush=True)


async def serve(sizes):
    """Start the model, and give its runner. `sizes` gets the bytes of each request."""
    from aiohttp import web
    from server import ChatWriter, wires

    async def reply(request):
        started, body = time.monotonic(), await request.text()
        step, scene = len(sizes), next(scene for scene in SCRIPTS if f"<scene {scene}>" in body)
        sizes.append(len(body.encode()))
        offered = {tool["function"]["name"] for tool in json.loads(body)["tools"]}
        runners = offered & {"RunScript", "run_code"}
        steps = [[(runners.pop(), {"code": SCRIPTS[scene]})]] if runners else STEPS[scene]
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        writer, written = ChatWriter(step), 0
        await response.write(writer.start())
        for name, text in [(n, json.dumps(p)) for n, p in steps[step]] if steps[step:] else [(None, ANSWER)]:
            opening = writer.write(wires.Call(name)) if name else b""
            for piece in (text[start : start + 4] for start in range(0, len(text), 4)):
                written += len(piece)
                due = started + (SECONDS_TO_BEGIN + written / CHARACTERS_A_SECOND) * pace
                await asyncio.sleep(due - time.monotonic())
                await response.write(opening + writer.write(wires.Arguments(piece) if name else piece))
                opening = b""
        await response.write(writer.finish("done"))
        return response

    app = web.Application()
    app.router.add_post("/v1/chat/completions", reply)
    runner = web.AppRunner(app)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    return runner


async def compare(options):
    sizes, players, figures = [], {}, {}
    runner = await serve(sizes)
    url = f"http://127.0.0.1:{runner.addresses[0][1]}/v1"

    async def play(name, scene):
        sizes.clear()
        players[name].stdin.write(f"{scene}\n".encode())
        seconds = await players[name].stdout.readline() or sys.exit(f"{name} did not finish.")
        return float(seconds), len(sizes), sum(sizes) / 1000

    for name in ["midstream, steps", "midstream, a script", *([] if options.tiny else PEERS)]:
        python = options.peer_python if name in PEERS else sys.executable
        arguments = [__file__, "--compete", name, url, *["--tiny"] * options.tiny]
        players[name] = await asyncio.create_subprocess_exec(
            python, *arguments, stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        await play(name, "chain")
    for _ in range(1 if options.tiny else options.rounds):
        for scene in SCRIPTS:
            for name in players:
                figures.setdefault((scene, name), []).append(await play(name, scene))
    for player in players.values():
        player.stdin.close()
        await player.wait()
    await runner.cleanup()

    for scene in SCRIPTS:
        path = critical_path(scene) * pace
        print(f"\n| {scene.title()} | Seconds | Times the critical path | Requests | KB sent |")
        print("|---|--:|--:|--:|--:|")
        for name in players:
            seconds, requests, sent = map(statistics.median, zip(*figures[scene, name], strict=True))
            print(f"| {name} | {seconds:.2f} | {seconds / path:.2f} | {requests:.0f} | {sent:.1f} |")
        print(f"| The critical path | {path:.2f} | 1.00 | 2 | |")


def many_calls(shape, count):
    """Print the CPU, of this process and the interpreter's, and the memory that a script's calls take."""
    from midstream import Agent
    from midstream.testing import ScriptedModel

    def run(count):
        code = {
            "a loop": f"for i in range({count}):\n    await get_order(id=i)",
            "one gather": f"orders = await asyncio.gather(*[get_order(id=i) for i in range({count})])",
            "a line each": "".join(f"order_{i} = await get_order(id={i})\n" for i in range(count)),
        }[shape]
        model = ScriptedModel([ScriptedModel.call("RunScript", {"code": code}), ANSWER])
        (outcome,) = Agent(model, gadgets=our_gadgets(), scripts=True).run("Go").wait().gadget_results
        if f"get_order: {count} ok" not in outcome.text:
            sys.exit(f"The script went wrong: {outcome.text}")
        usages = [resource.getrusage(who) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
        return sum(usage.ru_utime + usage.ru_stime for usage in usages), usages[0].ru_maxrss

    (cpu_before, peak_before), (cpu, peak) = run(1), run(count)
    print(f"{(cpu - cpu_before) / count * 1000:.2f} ms, {(peak - peak_before) / count:.1f} KB")


def scaling(counts):
    print(f"\n| CPU and peak memory for each call | {' | '.join(f'{n:,} calls' for n in counts)} |")
    print("|---|" + "--:|" * len(counts))
    for shape in ("a loop", "one gather", "a line each"):
        commands = ([sys.executable, __file__, "--calls", shape, str(count)] for count in counts)
        print(f"| {shape} | {' | '.join(subprocess.check_output(c, text=True).strip() for c in commands)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--tiny", action="store_true", help="only our side, at a size that proves it runs")
    parser.add_argument("--peer-python", default=sys.executable, type=Path)
    parser.add_argument("--rounds", default=1, type=int)
    parser.add_argument("--compete", nargs=2, help=argparse.SUPPRESS)
    parser.add_argument("--calls", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    pace = 0 if options.calls else 0.02 if options.tiny else 1
    if options.compete:
        asyncio.run(compete(*options.compete))
    elif options.calls:
        many_calls(options.calls[0], int(options.calls[1]))
    else:
        asyncio.run(compare(options))
        scaling([10] if options.tiny else [300, 3_000])
