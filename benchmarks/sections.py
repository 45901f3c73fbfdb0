"""The sections of docs/benchmarks.md. Each runs its trials, and gives its tables."""

import json
import os
import platform
import re
import shutil
import statistics
import subprocess
import sys
from contextlib import ExitStack
from datetime import date
from functools import partial
from importlib.metadata import version
from itertools import product
from pathlib import Path

import contenders
import measuring
import report
import trials
from actors import Actor
from measuring import HERE, alone, measure, rounds, small, staggered, start
from report import Sample, number, ratio, sample, table
from scenes import Job
from store_sections import chaos, chat, crashes, growth, store, throughput

NAMES = {
    "midstream": "midstream",
    "floor": "floor (no agent)",
    "openai_loop": "openai SDK loop",
    "agno": "agno",
    "openai_agents": "OpenAI Agents SDK",
    "langchain": "LangChain",
    "pydantic_ai": "Pydantic AI",
    "mastra": "Mastra (Anthropic)",
}
AGENTS = [name for name in NAMES if name != "floor"]
PROTOCOLS = ("native", "blocks")
SHAPES = ("list", "string", "wide")
CODEMODE_PYTHON = HERE.parent / ".venv-codemode" / "bin" / "python"


def peers():
    with ExitStack() as stack:
        talk = {name: partial(measure, trials.converse, contender=name) for name in NAMES}
        if not measuring.tiny:
            talk["mastra"] = stack.enter_context(Actor("mastra")).converse
            talk["mastra_chat"] = stack.enter_context(Actor("mastra", wire="chat")).converse
            for job in (Job("text", 5_000), Job("steps", 50)):  # Node compiles only what has run often
                talk["mastra"](job)

        def race(job, scale=1, field=AGENTS, count=1, others=1, beside=None):
            """midstream and the one `beside` it get `count` rounds, since a target rests on their ratio."""
            fewer = {name: others for name in field if name not in ("midstream", beside)}
            figures = rounds(count, {name: partial(talk[name], job) for name in field}, fewer)
            return {name: sample(figures[name], "cpu", scale) for name in field}

        race(Job("text", small(500)), field=NAMES)
        race(Job("steps", small(10)), field=[name for name in talk if name != "floor"])
        chunk = race(Job("text", small(20_000)), 1e6 / small(20_000), NAMES, 15, 1, "floor")
        paced = race(Job("text", small(150), 0.02), 1e6 / small(150), NAMES, 3, 1, "floor")
        step = race(Job("steps", small(50)), 1e3 / small(50), AGENTS, 11, 2, "agno")
        overlap = Job("overlap", small(500))
        field = ["midstream"] if measuring.tiny else [*AGENTS, "mastra_chat"]
        slow = staggered({name: partial(talk[name], overlap) for name in field})
    fewer = {name: 1 for name in AGENTS if name not in ("midstream", "agno")}
    starts = rounds(5, {name: partial(start, name) for name in AGENTS}, fewer)
    ready, replied = ({name: sample(starts[name], key) for name in AGENTS} for key in ("ready", "replied"))
    walls = {name: Sample([figures["wall"]]) for name, figures in slow.items()}
    on_chat = walls.pop("mastra_chat", "")
    columns = {
        "A reply with four slow calls, to its answer (s)": walls,
        "CPU for a step (ms)": step,
        "CPU for a text chunk, queued (µs)": chunk,
        "CPU for a text chunk, at 50 a second (µs)": paced,
        "Start, import and build an agent (s)": ready,
        "Start, to the end of a first reply (s)": replied,
    }
    frameworks = [name for name in AGENTS if name != "openai_loop"]
    headline = [
        [title, *(number(each.get(name, Sample()).median) for name in frameworks)]
        for title, each in columns.items()
    ]
    report.publish("peers", table(["", *map(NAMES.get, frameworks)], headline[:-1]), report.README)
    rows = [[NAMES[name], *(column.get(name, "") for column in columns.values())] for name in NAMES]
    rows.append(["Mastra (Chat Completions)", on_chat, *[""] * (len(columns) - 1)])
    for other in ("agno", "floor"):
        ratios = (ratio(each["midstream"], each.get(other, Sample())) for each in columns.values())
        rows.append([f"midstream ÷ {other}", *ratios])
    bars = {title: {NAMES[n]: s.median for n, s in each.items() if s} for title, each in columns.items()}
    return [report.draw(bars), table(["", *columns], rows)]


def instructions():
    found = shutil.which("valgrind")
    return [printed("instructions.py") if found else report.not_measured("`valgrind` is not on `PATH`")]


def scripts():
    return [printed("scripts.py", "--peer-python", CODEMODE_PYTHON)]


def paths():
    sizes = {"text": 10_000, "argument": 40_000, "calls": 50, "list": 40_000}
    jobs = [Job(scene, small(size) * times) for scene, size in sizes.items() for times in (1, 10)]
    jobs += [Job("steps", small(50)), Job("latency", small(10))]
    units = [1e6 / small(10_000), 4e6 / small(40_000), 1e6 / small(50), 4e6 / small(40_000)]
    costs, growth = {}, {}
    for wire, protocol in product(contenders.MODELS, PROTOCOLS):
        path, trial = f"{wire}, {protocol}", partial(measure, wire=wire, protocol=protocol)
        trial(trials.converse, Job("steps", 2))
        entries = {
            job: partial(trial, trials.partials if job.scene == "list" else trials.converse, job)
            for job in jobs
        }
        *pairs, steps, latency = rounds(3, entries).values()
        less, more = pairs[::2], pairs[1::2]
        each = [sample(figures, "cpu", unit) for figures, unit in zip(less, units, strict=True)]
        costs[path] = [*each, sample(steps, "cpu", 1e6 / small(50)), sample(latency, "delay", 1e6)]
        costs[path].append(number(trial(trials.converse, Job("overlap", small(500)))["wall"]))
        growth[path] = [ratio(sample(b, "cpu"), sample(a, "cpu")) for a, b in zip(less, more, strict=True)]
    pieces = ["Text chunk", "Argument delta", "Call", "Object delta", "Step", "Last byte to start"]
    header = ["", *(f"{piece} (µs)" for piece in pieces), "Four slow calls (s)"]
    kinds = ["text", "argument size", "calls in a reply", "object size"]
    return [
        table(header, [[path, *row] for path, row in costs.items()]),
        table(["CPU for ten times the", *kinds], [[path, *row] for path, row in growth.items()]),
    ]


def objects():
    field, rows = ("midstream", "floor", "sdk"), []
    for shape in SHAPES:
        job = Job(shape, small(40_000))
        rounds(1, {who: partial(measure, trials.partials, Job(shape, 200), who) for who in field})
        figures = rounds(7, {who: partial(measure, trials.partials, job, who) for who in field}, {"sdk": 1})
        ours, floor, sdk = (sample(each, "cpu") for each in figures.values())
        entries = {who: partial(measure, trials.parse, job, who) for who in ("midstream", "jsonriver")}
        entries["tenfold"] = partial(measure, trials.parse, job._replace(size=job.size * 10))
        parser, river, tenfold = (sample(each, "cpu") for each in rounds(3, entries).values())
        rows.append(
            [shape, ratio(ours, floor), ratio(ours, sdk), ratio(parser, river), ratio(tenfold, parser)]
        )
    header = [
        "midstream's CPU",
        "÷ floor",
        "÷ SDK",
        "Parser alone, ÷ jsonriver",
        "Parser alone, 400 KB ÷ 40 KB",
    ]
    return [table(header, rows)]


def memory():
    size, rows = small(10_000_000), []
    for title, form, options in [
        ("`text_object`", "text_object", {}),
        ("`element_stream`", "element_stream", {}),
        ("`element_stream`, `keep_elements=False`", "element_stream", {"keep_elements": False}),
    ]:
        figures = alone(trials.long_list, Job("elements", size), form, **options)
        rows.append([title, *map(number, (figures["peak"], figures["peak"] * 1e6 / size))])
    return [table(["10 MB list", "Peak memory added (MB)", "Times the text"], rows)]


def crowd():
    job = Job("text", small(200), 0.05)
    entries = {who: partial(alone, trials.crowd, job, who, small(1_000)) for who in ("midstream", "floor")}
    figures = rounds(3, entries).values()
    ours, floor = ([sample(each, key) for key in ("cpu", "peak", "wall")] for each in figures)
    rows = [["midstream", *ours], ["floor", *floor], ["midstream ÷ floor", *map(ratio, ours, floor)]]
    return [table(["", "CPU (s)", "Peak memory (MB)", "Wall time (s)"], rows)]


def long():
    steps, rows = 10 if measuring.tiny else 500, []
    fifths = [slice(at, at + steps // 5) for at in range(0, steps, steps // 5)]
    entries = {p: partial(alone, trials.long_run, Job("long", steps), protocol=p) for p in PROTOCOLS}
    for protocol, runs in rounds(3, entries).items():
        cells = [Sample(statistics.mean(run["steps"][fifth]) * 1e3 for run in runs) for fifth in fifths]
        rows.append([protocol, *cells, runs[0]["compactions"]])
    spans = [f"{fifth.start + 1} to {fifth.stop}" for fifth in fifths]
    return [table(["CPU for a step (ms)", *spans, "Compactions"], rows)]


def soak():
    rows = alone(trials.soak, small(10_000))
    names = ["Memory (MB)", "Python objects", "Tasks", "Threads", "Sockets"]
    return [table(["Runs", *names], [list(map(number, row)) for row in rows])]


def printed(script, *arguments):
    """The Markdown of a benchmark that is a program of its own."""
    command = [sys.executable, HERE / script, *arguments, *["--tiny"] * measuring.tiny]
    return subprocess.check_output(command, text=True).strip()


def search():
    return [printed("search.py") if shutil.which("rg") else report.not_measured("`rg` is not on `PATH`")]


def edits():
    return [printed("edits.py")]


def durable():
    found = shutil.which("temporal")
    return [printed("durable.py") if found else report.not_measured("`temporal` is not on `PATH`")]


def versions():
    names = ["midstream", "aiohttp", "pydantic", "pydantic-monty", "psycopg", "temporalio", "openai"]
    packages = [f"{name} {version(name)}" for name in names]
    packages += re.findall(r"(?m)^[\w-]+==.*", (HERE / "constraints.txt").read_text())
    pinned = json.loads((HERE / "mastra/package.json").read_text())["dependencies"]
    packages += [f"`{name}` {number}" for name, number in pinned.items()]
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = f"{os.cpu_count()} cores ({processor[1] if processor else platform.machine()})"
    return [
        f"Measured on {date.today()}: Linux, {machine}, Python {platform.python_version()}.",
        ", ".join(packages).replace("==", " ") + ".",
    ]


# These need a quiet machine. The others give counts, sizes or ratios of CPU, or are not in the manual.
_TIMED = (peers, store, throughput, scripts, search, edits, durable, versions)
_OTHERS = (instructions, crashes, growth, chat, chaos, objects, memory, soak, crowd, paths, long)
SECTIONS = {section.__name__: section for section in (*_TIMED, *_OTHERS)}
TIMED = [section.__name__ for section in _TIMED]
