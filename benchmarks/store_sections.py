"""The sections of docs/benchmarks.md on stored runs."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import measuring
from actors import Actor
from measuring import HERE, rounds, small, staggered
from report import number, ratio, sample, table
from scenes import Job
from trials import check

UNSTORED, OURS = "midstream, not stored", "midstream"
PEERS = {
    "LangGraph": "langgraph",
    "OpenAI Agents SDK": "openai_agents",
    "Pydantic AI with DBOS": "pydantic_ai",
    "Mastra, durable": "mastra",
}
TRIES = 10


def field():
    return {OURS: "midstream", **({} if measuring.tiny else PEERS)}


@contextmanager
def new_file():
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder) / "store.db"


@contextmanager
def new_database():
    sys.path.insert(0, str(HERE.parent / "tests"))
    from support.postgres import Postgres

    with Postgres() as server:
        yield server.new_database()


def store():
    steps, gadgets = Job("pages", small(50)), ["fetch", "wait"]
    with ExitStack() as stack:
        actors = {UNSTORED: stack.enter_context(Actor("midstream", gadgets=gadgets))}
        for name, library in field().items():
            actors[name] = stack.enter_context(Actor(library, stack.enter_context(new_file()), gadgets))
        for actor in actors.values():
            actor.converse(steps._replace(size=5))
        overlap = Job("overlap", small(500))
        slow = staggered({name: partial(actor.converse, overlap) for name, actor in actors.items()})
        entries = {name: partial(actor.converse, steps) for name, actor in actors.items()}
        cpu = rounds(9, entries, fewer={**dict.fromkeys(PEERS, 1), "LangGraph": 5})
    columns = [{name: sample([slow[name]], "wall") for name in actors}]
    columns.append({name: sample(cpu[name], "cpu", 1e3 / steps.size) for name in actors})
    rows = [[name, *(column[name] for column in columns)] for name in actors]
    for other, title in ((UNSTORED, "not stored"), ("LangGraph", "LangGraph")):
        if other in actors:
            rows.append([f"midstream ÷ {title}", *(ratio(column[OURS], column[other]) for column in columns)])
    return [table(["", "Four slow calls (s)", "CPU for a step (ms)"], rows)]


def chat():
    turns, job = 20 if measuring.tiny else 2_000, Job("chat", 50)
    with new_file() as file, Actor("midstream", file, context_window=8_000) as actor:
        cpu = [actor.converse(job, id="chat")["cpu"] for _ in range(turns)]
    early, late = (statistics.mean(cpu[end - turns // 20 : end]) for end in (turns // 10, turns))
    return [
        f"At {turns:,} turns, a turn takes {late / early:.2f} times the CPU that it took at {turns // 10:,}."
    ]


def throughput():
    job, rows = Job("steps", 1), []
    for title, library, place, workers, runs in [
        ("midstream, one SQLite file", "midstream", new_file, 1, 1_000),
        ("midstream, one SQLite file", "midstream", new_file, 4, 1_000),
        ("midstream, PostgreSQL", "midstream", new_database, 4, 1_000),
        *((name, library, new_file, 1, 50) for name, library in field().items() if name != OURS),
    ]:
        each = small(runs) // workers
        with place() as location, ExitStack() as stack:
            actors = [stack.enter_context(Actor(library, location)) for _ in range(workers)]
            for actor in actors:
                actor.converse(job)
            started = time.perf_counter()
            for actor in actors:
                actor.start(job, each)
            # A peer's errors are counted. One of ours fails the section.
            ends = [
                actor.finish(job, each) if library == "midstream" else actor.receive() for actor in actors
            ]
            seconds = time.perf_counter() - started
        done = sum(end["texts"].count("Done.") for end in ends)
        rows.append([title, workers, number(each * workers), each * workers - done, number(done / seconds)])
    return [table(["", "Processes", "Runs at once", "Failed", "Runs a second"], rows)]


def growth():
    def grow(library, steps, is_stored=True, **options):
        with new_file() as file:
            with Actor(library, file if is_stored else "", ["fetch"], **options) as actor:
                cpu = actor.converse(Job("pages", steps))["cpu"]
            return sum(one.stat().st_size for one in file.parent.iterdir()) / 1e6, cpu

    sizes = [small(50), small(250) + measuring.tiny, small(500)]
    entries = {name: partial(grow, library) for name, library in field().items() if library != "mastra"}
    if not measuring.tiny:
        entries["LangGraph, `DeltaChannel`"] = partial(grow, "langgraph", deltas=True)
    _, unstored = grow("midstream", sizes[-1], is_stored=False)
    rows = []
    for name, entry in entries.items():
        disks, cpus = zip(*map(entry, sizes), strict=True)
        rows.append([name, *map(number, (*disks, cpus[-1] / unstored))])
    header = [
        "Disk (MB)",
        *(f"{size} steps" for size in sizes),
        f"CPU for {sizes[-1]}, over midstream unstored",
    ]
    return [table(header, rows)]


def crash(library, runs):
    """Killed when one of each run's three calls has finished. A new process then takes the runs up."""
    start = partial(Actor, library, gadgets=["act"])
    ids = [f"run{index}" for index in range(runs)]
    with new_file() as file:
        with start(file, hold=True) as first:
            first.send("run", [(id, Job("crash", index).prompt) for index, id in enumerate(ids)])
            while len(first.began) < 3 * runs:
                first.receive("began")
            time.sleep(0.5 if measuring.tiny else 3)  # ample time to store the finished call
            first.process.kill()
        with start(file) as second:
            second.send("recover", [[id] for id in ids])
            ended = second.receive()
    check(f"ending of {library}", (ended["errors"], len(ended["texts"])), ([], runs))
    twice = Counter(
        text.split()[0] for text, count in Counter(first.began + second.began).items() if count > 1
    )
    # The server answers with the results that it got. One that is not the gadget's own tells of the crash.
    answers = [json.loads(text[text.index("[") :]) for text in ended["texts"]]
    told = sum(not all(result.startswith("did ") for result in results) for results in answers)
    return [f"{twice['quick']} of {runs}", f"{twice['slow']} of {2 * runs}", f"{told} of {runs}"]


def race(library, runs):
    """One process pauses each run for an approval, and ends. Two others then give it at the same moment."""
    start = partial(Actor, library, gadgets=["pay"])
    with new_file() as file:
        with start(file) as first:
            first.send("run", [(f"run{index}", Job("approval", index).prompt) for index in range(runs)])
            check(f"pause of {library}", (first.receive()["errors"], first.began), ([], []))
        with start(file) as one, start(file) as other:
            for index in range(runs):
                for actor in (one, other):
                    actor.send("approve", [[f"run{index}"]])
                for actor in (one, other):
                    actor.receive()
    counts = Counter(one.began + other.began)
    check(f"number of approved calls that {library} ran", len(counts), runs)
    return [f"{sum(count > 1 for count in counts.values())} of {runs}"]


def crashes():
    runs = 2 if measuring.tiny else TRIES
    with ThreadPoolExecutor(len(field())) as pool:  # they mostly wait, and nothing is timed
        crashed = list(pool.map(partial(crash, runs=runs), field().values()))
    raced = [race(library, runs) for library in field().values()]
    titles = [
        "After a crash: finished calls that ran again",
        "After a crash: calls in flight that ran again",
        "After a crash: runs whose model was told",
        "Two processes approve at once: calls that ran twice",
    ]
    columns = [one + other for one, other in zip(crashed, raced, strict=True)]
    return [table(["", *field()], zip(titles, *columns, strict=True))]


def chaos():
    rows = []
    for title, place in (("SQLite", new_file), ("PostgreSQL", new_database)):
        with place() as location:
            command = [sys.executable, HERE / "chaos.py", location, "--faults", str(small(1_000))]
            counts = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)
        print(title, counts, file=sys.stderr)  # it names what was broken
        twice = sum(fault.startswith("twice") for fault in counts["broken"])
        figures = [counts[key] for key in ("kills", "freezes", "replaced", "calls", "unknown")]
        rows.append([title, *map(number, figures), twice, len(counts["broken"]) - twice])
    header = ["Kills", "Freezes", "Runs taken over from a silent worker", "Calls", "Outcome unknown"]
    return [table(["", *header, "Ran twice", "Lost or wrong"], rows)]
