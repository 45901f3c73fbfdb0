"""Run the benchmarks, and write their figures into docs/benchmarks.md. Use it through scripts/benchmark."""

import argparse
import logging
import multiprocessing
import os
import platform
import re
import resource
import shutil
import statistics
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from functools import cache, partial
from importlib.metadata import version
from itertools import product
from pathlib import Path

import contenders
import report
import trials
from report import Sample, number, sample, table, targets
from scenes import Job

HERE = Path(__file__).resolve().parent
TELEMETRY_OFF = {
    "AGNO_TELEMETRY": "false",
    "LANGSMITH_TRACING": "false",
    "LANGSMITH_TRACING_V2": "false",
    "LANGCHAIN_TRACING_V2": "false",
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "PYDANTIC_AI_NO_BANNER": "1",
}
NAMES = {
    "midstream": "midstream",
    "floor": "floor (no agent)",
    "openai_loop": "openai SDK loop",
    "agno": "agno",
    "openai_agents": "OpenAI Agents SDK",
    "langchain": "LangChain",
    "pydantic_ai": "Pydantic AI",
}
PEERS = {*NAMES, "sdk", "jsonriver"} - {"midstream", "floor"}
SHAPES = ("list", "string", "wide")
START = """
import contenders
ask = contenders.{}({!r}, [contenders.example])
"""
FIRST_REPLY = """
import asyncio
chunks = []
asyncio.Runner().run(ask({!r}, chunks.append))
assert chunks == ["The "], chunks
"""

tiny = False


def small(size):
    return max(size // 100, 2) if tiny else size


def process():
    # The floor's session ends with its process, which asyncio would remark on.
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), logging.disable)


@cache
def worker(contender):
    return process()


def measure(trial, job, contender="midstream", **options):
    return worker(contender).submit(trials.perform, trial, job, contender, **options).result()


def alone(trial, *arguments, **options):
    """In a new process, so that its peak memory is this trial's."""
    with process() as pool:
        return pool.submit(trials.perform, trial, *arguments, **options).result()


def rounds(count, entries):
    """Every entry once, and then again, so that a slow spell of the machine falls on all alike."""
    figures = {name: [] for name in entries}
    for _, (name, entry) in product(range(1 if tiny else count), entries.items()):
        if not (tiny and name in PEERS):
            figures[name].append(entry())
    return figures


def start(contender, reply=False):
    code = START.format(contender, os.environ["BENCHMARK_URL"])
    code += FIRST_REPLY.format(trials.fresh(Job("text", 1))) * reply
    # The clock stops before the interpreter's teardown, which a user does not wait for.
    code += "import os, time; print(time.monotonic(), flush=True); os._exit(0)"
    started = time.monotonic()
    return {"wall": float(subprocess.check_output([sys.executable, "-c", code], cwd=HERE)) - started}


def peers():
    agents = [name for name in NAMES if name != "floor"]

    def race(count, job, key, scale, field=agents):
        entries = {name: partial(measure, trials.converse, job, name) for name in field}
        return {name: sample(figures, key, scale) for name, figures in rounds(count, entries).items()}

    def starts(reply):
        entries = {name: partial(start, name, reply) for name in agents}
        return {name: sample(figures, "wall") for name, figures in rounds(5, entries).items()}

    race(1, Job("text", small(500)), "cpu", 1, NAMES)
    race(1, Job("steps", 3), "cpu", 1)
    slot = small(500)
    chunk = race(5, Job("text", small(20_000)), "cpu", 1e6 / small(20_000), NAMES)
    paced = race(3, Job("text", small(200), 0.02), "cpu", 1e6 / small(200), NAMES)
    step = race(7, Job("steps", small(50)), "cpu", 1e3 / small(50))
    ready, replied = starts(False), starts(True)
    overlap = race(2, Job("overlap", slot), "wall", 1)
    columns = {
        "CPU for a chunk, queued (µs)": chunk,
        "CPU for a chunk, 50 a second (µs)": paced,
        "CPU for a step (ms)": step,
        "Start (s)": ready,
        "Start and first reply (s)": replied,
        "Four-call overlap (s)": overlap,
    }
    if not tiny:
        panels = {title: {NAMES[n]: s.median for n, s in column.items()} for title, column in columns.items()}
        report.draw(panels)

    def ratio(column, other):
        return column["midstream"].median / column[other].median

    def over_ideal(scene, protocol, slots):
        wall = measure(trials.converse, Job(scene, slot), protocol=protocol)["wall"]
        return wall / (slots * slot / 1000)

    return [
        table(
            ["", *columns], [[NAMES[n], *(column.get(n, "") for column in columns.values())] for n in NAMES]
        ),
        targets(
            ("Queued chunk ÷ agno", ratio(chunk, "agno"), 1 / 8),
            ("Queued chunk ÷ floor", ratio(chunk, "floor"), 2.5),
            ("Step ÷ agno", ratio(step, "agno"), 1 / 4),
            ("Start ÷ agno", ratio(ready, "agno"), 0.4),
            ("Overlap ÷ 2.5 s, native", overlap["midstream"].median / (5 * slot / 1000), 1.02),
            ("Overlap ÷ 2.5 s, blocks", over_ideal("overlap", "blocks", 5), 1.02),
            ("Drawn-out overlap ÷ 3 s, native", over_ideal("drawn_out", "native", 6), 1.02),
            ("Drawn-out overlap ÷ 3 s, blocks", over_ideal("drawn_out", "blocks", 6), 1.02),
        ),
    ]


def paths():
    sizes = {"text": 10_000, "argument": 40_000, "calls": 50, "list": 40_000}
    jobs = [Job(scene, small(size) * times) for scene, size in sizes.items() for times in (1, 10)]
    jobs += [Job("steps", small(50)), Job("latency", small(10))]
    costs, growth = [], []
    for wire, protocol in product(contenders.MODELS, ("native", "blocks")):
        trial = partial(measure, wire=wire, protocol=protocol)
        trial(trials.converse, Job("steps", 2))
        entries = {
            j: partial(trial, trials.partials if j.scene == "list" else trials.converse, j) for j in jobs
        }
        *pairs, steps, latency = rounds(5, entries).values()
        less, more = pairs[::2], pairs[1::2]
        units = [1e6 / small(10_000), 4e6 / small(40_000), 1e6 / small(50), 4e6 / small(40_000)]
        each = [sample(figures, "cpu", unit) for figures, unit in zip(less, units, strict=True)]
        step, delay = sample(steps, "cpu", 1e6 / small(50)), sample(latency, "delay", 1e6)
        costs.append([f"{wire}, {protocol}", *each, step, delay])
        growth.append(
            [sample(b, "cpu").median / sample(a, "cpu").median for a, b in zip(less, more, strict=True)]
        )
    kinds = ["Text", "Argument size", "Calls in a reply", "Object size"]
    return [
        table(
            ["µs", "Text chunk", "Argument delta", "Call", "Object delta", "Step", "Last byte to start"],
            costs,
        ),
        table(
            ["CPU for ten times the", *kinds],
            [[cost[0], *map(number, ratios)] for cost, ratios in zip(costs, growth, strict=True)],
        ),
        targets(*((f"{k}, worst path", max(row[i] for row in growth), 12) for i, k in enumerate(kinds))),
    ]


def objects():
    size, rows, parsers, goals = small(80_000), [], [], []
    rounds(1, {who: partial(measure, trials.partials, Job("list", 200), who) for who in ("midstream", "sdk")})
    for (pace, gap), shape in product({"queued": 0.0, "a delta a read": 0.0001}.items(), SHAPES):
        entries = {
            "sdk": partial(measure, trials.partials, Job(shape, size, gap), "sdk"),
            "ours": partial(measure, trials.partials, Job(shape, size, gap)),
            "tenfold": partial(measure, trials.partials, Job(shape, size * 10, gap)),
        }
        figures = rounds(1 if gap else 3, entries)
        theirs, ours, tenfold = (sample(figures[name], "cpu") for name in entries)
        counts = [Sample([run["partials"] for run in figures[name][:1]]) for name in ("sdk", "ours")]
        rows.append([f"{shape}, {pace}", theirs, ours, tenfold, *counts])
        goals.append((f"80 KB ÷ SDK: {shape}, {pace}", ours.median / theirs.median, 0.1))
        goals.append((f"800 KB ÷ 80 KB: {shape}, {pace}", tenfold.median / ours.median, 12))
    for shape in SHAPES:
        entries = {n: partial(measure, trials.parse, Job(shape, size), n) for n in ("midstream", "jsonriver")}
        figures = rounds(7, entries)
        ours, theirs = sample(figures["midstream"], "cpu"), sample(figures["jsonriver"], "cpu")
        parsers.append([shape, theirs, ours])
        goals.append((f"Parser ÷ jsonriver: {shape}", ours.median / theirs.median, 1))
    header = [
        "CPU (s)",
        "SDK, 80 KB",
        "midstream, 80 KB",
        "midstream, 800 KB",
        "SDK's partials",
        "Our partials",
    ]
    return [
        table(header, rows),
        table(["Parser alone, 80 KB, CPU (s)", "jsonriver", "midstream"], parsers),
        targets(*goals),
    ]


def memory():
    job = Job("elements", small(10_000_000))
    figures = rounds(
        3, {f: partial(alone, trials.long_list, job, f) for f in ("element_stream", "text_object")}
    )
    rows = [[f"`{form}`", sample(each, "peak"), sample(each, "cpu")] for form, each in figures.items()]
    return [table(["10 MB list", "Peak memory added (MB)", "CPU (s)"], rows)]


def crowd():
    job = Job("text", small(200), 0.05)
    entries = {who: partial(alone, trials.crowd, job, who, small(1_000)) for who in ("midstream", "floor")}
    figures = rounds(3, entries).values()
    ours, floor = ([sample(each, key) for key in ("cpu", "peak", "wall")] for each in figures)
    return [
        table(
            ["", "CPU (s)", "Peak memory (MB)", "Wall time (s)"], [["midstream", *ours], ["floor", *floor]]
        ),
        targets(
            ("CPU ÷ floor", ours[0].median / floor[0].median, 1.5),
            ("Memory ÷ floor", ours[1].median / floor[1].median, 1.5),
        ),
    ]


def long():
    steps, rows = 10 if tiny else 500, []
    for protocol in ("native", "blocks"):
        runs = rounds(3, {0: partial(alone, trials.long_run, Job("long", steps), protocol=protocol)})[0]
        fifths = [slice(at, at + steps // 5) for at in range(0, steps, steps // 5)]
        cells = [Sample(statistics.mean(run["steps"][fifth]) * 1e3 for run in runs) for fifth in fifths]
        rows.append([protocol, *cells, runs[0]["compactions"]])
    spans = [f"{fifth.start + 1} to {fifth.stop}" for fifth in fifths]
    return [table(["CPU for a step (ms)", *spans, "Compactions"], rows)]


def soak():
    rows = [[f"{figure:,.0f}" for figure in row] for row in alone(trials.soak, small(10_000))]
    return [table(["Runs", "Memory (MB)", "Python objects", "Tasks", "Threads", "Sockets"], rows)]


def printed(script):
    command = [sys.executable, HERE / script, *["--tiny"] * tiny]
    return [f"```text\n{subprocess.check_output(command, text=True)}```"]


def edits():
    return printed("edits.py")


def durable():
    return printed("durable.py") if shutil.which("temporal") else []


def versions():
    pinned = re.findall(r"(?m)^[\w-]+", (HERE / "requirements.txt").read_text())
    packages = ", ".join(
        f"{n} {version(n)}" for n in ["midstream", "aiohttp", "pydantic", *pinned * (not tiny)]
    )
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = f"{os.cpu_count()} cores ({processor[1] if processor else platform.machine()})"
    return [f"Linux, {machine}, Python {platform.python_version()}.", f"{packages}."]


SECTIONS = {
    f.__name__: f for f in (peers, paths, objects, memory, crowd, long, soak, edits, durable, versions)
}


def main():
    global tiny
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"any of {', '.join(SECTIONS)}; all unless given")
    parser.add_argument("--tiny", action="store_true", help="a smoke run, with no peers, that writes nothing")
    options = parser.parse_args()
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {', '.join(unknown)}; choose from {', '.join(SECTIONS)}")
    tiny = options.tiny
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    command = [sys.executable, HERE / "server.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as server:
        os.environ.update(TELEMETRY_OFF, BENCHMARK_URL=server.stdout.readline().strip(), no_proxy="127.0.0.1")
        for name in options.sections or SECTIONS:
            started = time.monotonic()
            text = "\n\n".join(SECTIONS[name]())
            print(f"## {name} ({time.monotonic() - started:.0f} s)\n\n{text or 'Skipped.'}\n", flush=True)
            if text and not tiny:
                report.publish(name, text)


if __name__ == "__main__":
    main()
