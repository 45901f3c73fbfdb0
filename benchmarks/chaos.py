"""Kill and freeze workers at random, and judge that no call ran twice and no result was lost.

    python benchmarks/chaos.py LOCATION [--faults 1000] [--seed 0]

LOCATION is a new SQLite file or an empty PostgreSQL database. Workers contend for the same conversations, and
note what they do and see in a ledger outside the store. The seed fixes the faults, and the machine fixes what
each one hits. It prints its counts as JSON, and fails if a promise was broken.
"""

import argparse
import asyncio
import json
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from collections import Counter, defaultdict
from contextlib import suppress
from pathlib import Path

from midstream import (
    Agent,
    CallDelta,
    ConversationBusy,
    GadgetContext,
    ModelInfo,
    Stop,
    Store,
    StoreError,
    UsageError,
    gadget,
)

WORKERS, LANES, AT_ONCE = 4, 4, 12  # processes, runs at a time in each, and conversations open
TAKEOVER_AFTER = 0.5
SHARE_FROZEN = 0.25
CALLS_IN_A_REPLY = 3
# The gadget for each task of a conversation. All but `look` have effects.
TASKS = ["act", "look", "act", "alone", "act", "look", "pay", "act", "alone"]
UNKNOWN = "outcome is unknown"

forking = multiprocessing.get_context("fork")


class Ledger:
    """Each line is one appending write. A kill can tear one at the end of a page, and it is then left out."""

    def __init__(self, path):
        self.path = path
        self.file = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND)

    def note(self, *fields):
        os.write(self.file, b"\n" + json.dumps(fields).encode())

    def note_results(self, messages):
        for result in results_in(messages):
            if result.status == "ok":
                self.note("seen", result.parameters["task"], result.text)

    def lines(self):
        return [json.loads(line) for line in self.path.read_text().splitlines() if line.endswith("]")]


def results_in(messages):
    return [result for message in messages for result in message.results]


def may_have_run(result):
    return result.status == "ok" or UNKNOWN in result.text


class Model:
    """It calls for each task that its history does not show as done, so a forgotten call is made again."""

    info = ModelInfo("chaos", protocol="native")

    def __init__(self, ledger):
        self.ledger = ledger

    async def stream(self, request):
        self.ledger.note_results(request.messages[-1:])
        done = {result.parameters["task"] for result in results_in(request.messages) if may_have_run(result)}
        tasks = [(name, f"{request.messages[0].text}/{number}") for number, name in enumerate(TASKS)]
        left = [(name, task) for name, task in tasks if task not in done]
        yield ["Working. " if left else "Done."]
        for index, (name, task) in enumerate(left[:CALLS_IN_A_REPLY]):
            await asyncio.sleep(random.uniform(0, 0.02))
            yield [CallDelta(index, json.dumps({"task": task}), name, f"call_{os.urandom(6).hex()}")]
        yield [Stop()]


def agent_for(ledger, on_call=lambda: None):
    async def act(task: str, context: GadgetContext) -> str:
        result = os.urandom(6).hex()
        ledger.note("started", task, result, context.idempotency_key)
        on_call()
        await asyncio.sleep(random.uniform(0, 0.04))
        return result

    gadgets = [
        gadget(act),
        gadget(act, name="look", idempotent=True),
        gadget(act, name="pay", needs_approval=True),
        gadget(act, name="alone", exclusive=True),
    ]
    return Agent(Model(ledger), gadgets=gadgets, max_steps=1_000)


async def advance(agent, chat, ledger):
    """Do what a conversation needs next, as any worker may. Whether it is over."""
    match await chat.status():
        case "idle":
            return True
        case "new":
            await agent.run(chat.id, conversation=chat)
        case "unfinished":
            await agent.run(conversation=chat)
        case "paused":
            await agent.run(
                conversation=chat, answers={one.invocation_id: True for one in await chat.pending()}
            )
        case "running":
            if random.random() < 0.1:
                ledger.note_results(await chat.transcript())
            await asyncio.sleep(0.03)
    return False


def work(location, ledger, generations, has_called):
    store = Store(location, takeover_after=TAKEOVER_AFTER)
    agent, parent = agent_for(ledger, lambda: setattr(has_called, "value", True)), os.getppid()

    async def lane():
        while os.getppid() == parent:
            slot = random.randrange(AT_ONCE)
            generation = generations[slot]
            try:
                if await advance(agent, store.conversation(f"{slot}-{generation}"), ledger):
                    generations[slot] = max(generations[slot], generation + 1)
            except ConversationBusy as error:
                if "took it over" in str(error):
                    ledger.note("replaced")
            except (StoreError, UsageError) as error:
                ledger.note("refused", f"{type(error).__name__}: {error}")

    async def lanes():
        await asyncio.gather(*(lane() for _ in range(LANES)))

    asyncio.run(lanes())


class Worker:
    def __init__(self, *arguments):
        self.has_called = forking.RawValue("b", False)
        self.process = forking.Process(target=work, args=(*arguments, self.has_called))
        self.process.start()
        self.thaws_at = None

    def freeze(self, seconds):
        os.kill(self.process.pid, signal.SIGSTOP)
        self.thaws_at, self.has_called.value = time.monotonic() + seconds, False

    def is_at_work(self):
        """Thaws it, if that is due. A fault is wasted on one that has yet to make a call."""
        if self.process.exitcode is not None:
            raise SystemExit(f"A worker ended by itself, with status {self.process.exitcode}.")
        if self.thaws_at and self.thaws_at < time.monotonic():
            os.kill(self.process.pid, signal.SIGCONT)
            self.thaws_at = None
        return self.has_called.value and not self.thaws_at

    def kill(self):
        self.process.kill()
        self.process.join()


def harass(location, ledger, faults, seed):
    """This process has no threads and no connections yet, so a new worker is only a fork."""
    chance, counts = random.Random(seed), Counter(kills=0, freezes=0)
    arguments = location, ledger, forking.RawArray("q", AT_ONCE)
    workers = [Worker(*arguments) for _ in range(WORKERS)]
    try:
        for _ in range(faults):
            pause, pick, kind, length = (chance.random() for _ in range(4))
            deadline = time.monotonic() + 60
            while not (at_work := [worker for worker in workers if worker.is_at_work()]):
                if time.monotonic() > deadline:
                    raise SystemExit("No worker has made a call for a minute.")
                time.sleep(0.005)
            time.sleep(pause * 0.12)
            worker = at_work[int(pick * len(at_work))]
            if kind < SHARE_FROZEN:
                worker.freeze(length * 3 * TAKEOVER_AFTER)
            else:
                worker.kill()
                workers[workers.index(worker)] = Worker(*arguments)
            counts["freezes" if kind < SHARE_FROZEN else "kills"] += 1
    finally:
        for worker in workers:
            worker.kill()
    return counts


async def finish(location, ledger):
    """Bring each conversation to its end. Gives the results in all the transcripts, and any disagreement."""
    agent, results, faults = agent_for(ledger), [], []
    with Store(location) as store:
        for chat in await store.conversations(limit=sys.maxsize):
            with suppress(TimeoutError):
                async with asyncio.timeout(30):
                    while not await advance(agent, chat, ledger):
                        pass
            transcript = await chat.transcript()
            kept = [(one.parameters["task"], one.status, one.text) for one in results_in(transcript)]
            events = [event async for _, event in chat.follow(after=0)] if transcript else []
            followed = [event.result.text for event in events if event.type == "gadget_result"]
            if not transcript or transcript[-1].text != "Done.":
                faults.append(f"unfinished: {chat.id}")
            if sorted(followed) != sorted(text for _, _, text in kept):
                faults.append(f"followed wrongly: {chat.id}")
            results += kept
    return results, faults


def judge(lines, results):
    """Each broken promise, from the ledger's lines and the task, status and text of each stored result."""
    starts, outcomes = defaultdict(list), defaultdict(list)
    for _, task, text, key in (line for line in lines if line[0] == "started"):
        starts[task].append((text, key))
    for task, status, text in results:
        if status == "ok" or UNKNOWN in text:
            outcomes[task].append(text)
        if status == "ok" and text not in dict(starts.get(task, ())):
            yield f"invented: {task}"
    for task, attempts in starts.items():
        is_idempotent = TASKS[int(task.rpartition("/")[2])] == "look"
        if len({key for _, key in attempts} if is_idempotent else attempts) > 1:
            yield f"twice: {task}"
        if len(outcomes[task]) != 1:
            yield f"lost: {task} began, and has {len(outcomes[task])} outcomes"
    for _, task, text in {tuple(line) for line in lines if line[0] == "seen"}:
        if text not in outcomes[task]:
            yield f"lost: the result of {task}"


def trial(location, faults, seed):
    with tempfile.TemporaryDirectory() as folder:
        ledger = Ledger(Path(folder) / "ledger")
        warm_up(Ledger(Path(folder) / "warm-up"), location)
        counts = harass(location, ledger, faults, seed)
        results, broken = asyncio.run(finish(location, ledger))
        lines = ledger.lines()
    return {
        **counts,
        "conversations": len({task.partition("/")[0] for task, _, _ in results}),
        "calls": len({line[1] for line in lines if line[0] == "started"}),
        "unknown": sum(UNKNOWN in text for _, _, text in results),
        "replaced": lines.count(["replaced"]),
        "refused": Counter(line[1] for line in lines if line[0] == "refused"),
        "broken": [*broken, *judge(lines, results)],
    }


def warm_up(ledger, location):
    """So that no worker spends its short life on imports."""
    Store(location)  # imports its driver, and does not connect

    async def converse():
        with Store() as store:
            while not await advance(agent_for(ledger), store.conversation("warm-up"), ledger):
                pass

    asyncio.run(converse())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("location")
    parser.add_argument("--faults", type=int, default=1_000)
    parser.add_argument("--seed", type=int, default=0)
    report = trial(**vars(parser.parse_args()))
    print(json.dumps(report))
    sys.exit(bool(report["broken"]))
