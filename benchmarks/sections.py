"""The sections of docs/benchmarks.md. Each runs its trials, and gives its tables."""

import os
import platform
import re
import shutil
import statistics
import subprocess
import sys
from functools import partial
from importlib.metadata import version
from itertools import product
from pathlib import Path

import contenders
import measuring
import report
import trials
from measuring import HERE, alone, measure, rounds, small, start
from report import Sample, number, ratio, sample, table, targets
from scenes import Job

NAMES = {
    "midstream": "midstream",
    "floor": "floor (no agent)",
    "openai_loop": "openai SDK loop",
    "agno": "agno",
    "openai_agents": "OpenAI Agents SDK",
    "langchain": "LangChain",
    "pydantic_ai": "Pydantic AI",
}
AGENTS = [name for name in NAMES if name != "floor"]
PROTOCOLS = ("native", "blocks")
SHAPES = ("list", "string", "wide")


def race(count, job, key, scale=1, field=AGENTS):
    entries = {name: partial(measure, trials.converse, job, name) for name in field}
    return {name: sample(figures, key, scale) for name, figures in rounds(count, entries).items()}


def peers():
    race(1, Job("text", small(500)), "cpu", field=NAMES)
    race(1, Job("steps", 3), "cpu")
    chunk = race(5, Job("text", small(20_000)), "cpu", 1e6 / small(20_000), NAMES)
    paced = race(3, Job("text", small(150), 0.02), "cpu", 1e6 / small(150), NAMES)
    step = race(7, Job("steps", small(50)), "cpu", 1e3 / small(50))
    starts = rounds(5, {name: partial(start, name) for name in AGENTS})
    ready, replied = ({name: sample(starts[name], key) for name in AGENTS} for key in ("ready", "replied"))
    columns = {
        "CPU for a chunk, queued (µs)": chunk,
        "CPU for a chunk, 50 a second (µs)": paced,
        "CPU for a step (ms)": step,
        "Four-call overlap (s)": race(2, Job("overlap", small(500)), "wall"),
        "Start (s)": ready,
        "Start and first reply (s)": replied,
    }
    if not measuring.tiny:
        report.draw({title: {NAMES[n]: s.median for n, s in each.items()} for title, each in columns.items()})
    rows = [[NAMES[name], *(column.get(name, "") for column in columns.values())] for name in NAMES]
    leads = [number(ratio(column["agno"], column["midstream"])) for column in columns.values()]
    return [
        table(["", *columns], [*rows, ["agno ÷ midstream", *leads]]),
        targets(
            ("Queued chunk ÷ agno", ratio(chunk["midstream"], chunk["agno"]), 1 / 8),
            ("Queued chunk ÷ floor", ratio(chunk["midstream"], chunk["floor"]), 2.5),
            ("Step ÷ agno", ratio(step["midstream"], step["agno"]), 1 / 4),
            ("Start ÷ agno", ratio(ready["midstream"], ready["agno"]), 0.4),
        ),
    ]


def overlap():
    slot, rows, goals = small(500), [], []
    for protocol in PROTOCOLS:
        measure(trials.converse, Job("steps", 2), protocol=protocol)
    for scene, title, slots in (("overlap", "Four-call overlap", 6), ("front_loaded", "Front-loaded", 5)):
        entries = {p: partial(measure, trials.converse, Job(scene, slot), protocol=p) for p in PROTOCOLS}
        walls = [sample(figures, "wall") for figures in rounds(3, entries).values()]
        slower, ideal = max(wall.median for wall in walls), slots * slot / 1000
        rows.append([title, number(ideal), *walls])
        goals.append((f"{title} ÷ its ideal, slower protocol", slower / ideal, 1.02))
        if scene == "overlap":
            goals.append((f"{title} ÷ 2.5 s, which is under its ideal", slower / (5 * slot / 1000), 1.02))
    return [table(["Wall time (s)", "Ideal", *PROTOCOLS], rows), targets(*goals)]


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
        *pairs, steps, latency = rounds(9, entries).values()
        less, more = pairs[::2], pairs[1::2]
        each = [sample(figures, "cpu", unit) for figures, unit in zip(less, units, strict=True)]
        costs[path] = [*each, sample(steps, "cpu", 1e6 / small(50)), sample(latency, "delay", 1e6)]
        growth[path] = [ratio(sample(b, "cpu"), sample(a, "cpu")) for a, b in zip(less, more, strict=True)]
    pieces = ["Text chunk", "Argument delta", "Call", "Object delta", "Step", "Last byte to start"]
    kinds = ["text", "argument size", "calls in a reply", "object size"]
    worst = map(max, zip(*growth.values(), strict=True))
    return [
        table(["µs", *pieces], [[path, *row] for path, row in costs.items()]),
        table(["CPU for ten times the", *kinds], [[path, *map(number, row)] for path, row in growth.items()]),
        targets(*((f"Ten times the {k}, worst path", w, 12) for k, w in zip(kinds, worst, strict=True))),
    ]


def objects():
    size, queued, paced, parsers, goals = small(80_000), [], [], [], []

    def compare(count, trial, job, peer, tenfold=True):
        entries = {who: partial(measure, trial, job, who) for who in (peer, "midstream")}
        if tenfold:
            entries["tenfold"] = partial(measure, trial, job._replace(size=job.size * 10))
        return list(rounds(count, entries).values())

    def counts(figures):
        return [number(sample(each, "partials").median) for each in figures[:2]]

    for shape in SHAPES:
        compare(1, trials.partials, Job(shape, 200), "sdk", tenfold=False)
        figures = compare(3, trials.partials, Job(shape, size), "sdk")
        theirs, ours, tenfold = (sample(each, "cpu") for each in figures)
        queued.append([shape, theirs, ours, tenfold, *counts(figures)])
        goals.append((f"80 KB {shape} ÷ SDK", ratio(ours, theirs), 0.1))
        goals.append((f"800 KB {shape} ÷ 80 KB", ratio(tenfold, ours), 12))

        figures = compare(1, trials.partials, Job(shape, size, 0.0001), "sdk", tenfold=False)
        paced.append([shape, *(sample(each, "cpu") for each in figures), *counts(figures)])

        figures = compare(5, trials.parse, Job(shape, size), "jsonriver")
        theirs, ours, tenfold = (sample(each, "cpu") for each in figures)
        parsers.append([shape, theirs, ours, tenfold])
        goals.append((f"Parser ÷ jsonriver, {shape}", ratio(ours, theirs), 1))
    sizes, given = ["midstream, 80 KB", "midstream, 800 KB"], ["SDK's partials", "midstream's partials"]
    return [
        table(["Queued, CPU (s)", "SDK, 80 KB", *sizes, *given], queued),
        table(["Spaced, CPU (s)", "SDK, 80 KB", sizes[0], *given], paced),
        table(["Parser alone, CPU (s)", "jsonriver, 80 KB", *sizes], parsers),
        targets(*goals),
    ]


def memory():
    job, forms = Job("elements", small(10_000_000)), ("element_stream", "text_object")
    figures = rounds(3, {form: partial(alone, trials.long_list, job, form) for form in forms})
    rows = [[f"`{form}`", sample(each, "peak"), sample(each, "cpu")] for form, each in figures.items()]
    return [table(["10 MB list", "Peak memory added (MB)", "CPU (s)"], rows)]


def crowd():
    job = Job("text", small(200), 0.05)
    entries = {who: partial(alone, trials.crowd, job, who, small(1_000)) for who in ("midstream", "floor")}
    figures = rounds(3, entries).values()
    ours, floor = ([sample(each, key) for key in ("cpu", "peak", "wall")] for each in figures)
    header = ["", "CPU (s)", "Peak memory (MB)", "Wall time (s)"]
    return [
        table(header, [["midstream", *ours], ["floor", *floor]]),
        targets(
            ("CPU of 1,000 runs ÷ floor", ratio(ours[0], floor[0]), 1.5),
            ("Memory of 1,000 runs ÷ floor", ratio(ours[1], floor[1]), 1.5),
        ),
    ]


def long():
    steps, rows, goals = 10 if measuring.tiny else 500, [], []
    fifths = [slice(at, at + steps // 5) for at in range(0, steps, steps // 5)]
    entries = {p: partial(alone, trials.long_run, Job("long", steps), protocol=p) for p in PROTOCOLS}
    for protocol, runs in rounds(5, entries).items():
        cells = [Sample(statistics.mean(run["steps"][fifth]) * 1e3 for run in runs) for fifth in fifths]
        rows.append([protocol, *cells, runs[0]["compactions"]])
        goals.append((f"A step of the last 100 ÷ of the second, {protocol}", ratio(cells[-1], cells[1]), 1.2))
    spans = [f"{fifth.start + 1} to {fifth.stop}" for fifth in fifths]
    return [table(["CPU for a step (ms)", *spans, "Compactions"], rows), targets(*goals)]


def soak():
    rows = alone(trials.soak, small(10_000))
    names = ["Memory (MB)", "Python objects", "Tasks", "Threads", "Sockets"]
    growth = max(last / first for first, last in zip(rows[0][1:-1], rows[-1][1:-1], strict=True))
    return [
        table(["Runs", *names], [list(map(number, row)) for row in rows]),
        targets(
            ("Soak: memory, objects, tasks or threads, last ÷ first", growth, 1.05),
            ("Soak: most sockets", max(row[-1] for row in rows), trials.LANES + 2),
        ),
    ]


def printed(script):
    return subprocess.check_output([sys.executable, HERE / script, *["--tiny"] * measuring.tiny], text=True)


def edits():
    text = printed("edits.py")
    seconds = float(re.search(r"20-line miss in [\d,]+ lines: ([\d.]+) s", text)[1])
    return [f"```text\n{text}```", targets(("CPU for a 20-line miss in 20,000 lines (s)", seconds, 0.2))]


def durable():
    if not shutil.which("temporal"):
        return [report.not_measured("durable runs need the `temporal` program on `PATH`")]
    return [f"```text\n{printed('durable.py')}```"]


def versions():
    pinned = [] if measuring.tiny else re.findall(r"(?m)^[\w-]+", (HERE / "requirements.txt").read_text())
    packages = ", ".join(f"{name} {version(name)}" for name in ["midstream", "aiohttp", "pydantic", *pinned])
    processor = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    machine = f"{os.cpu_count()} cores ({processor[1] if processor else platform.machine()})"
    return [f"Linux, {machine}, Python {platform.python_version()}.", f"{packages}."]


SECTIONS = {
    section.__name__: section
    for section in (peers, overlap, paths, objects, memory, crowd, long, soak, edits, durable, versions)
}
