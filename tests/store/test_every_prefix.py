"""Every prefix of a random run's log is a place where it could have crashed. Each is taken up to its end."""

import asyncio
import itertools
import json
import logging
import os
import random
from collections import Counter

import pytest
from models.scenes import agent_on
from support.rules import strict
from support.runs import assert_continuable, call, shown_text
from support.scripts import script
from support.server import WIRES, Server

from midstream import Agent, CallDelta, GadgetContext, MidstreamError, Store, StreamInterrupted, gadget
from midstream._engine.calls import scheduler
from midstream._engine.state import accounts, stops
from midstream._store import tables
from midstream._store.batches import Replay
from midstream.testing import ScriptedModel

SEEDS = range(int(os.environ.get("MIDSTREAM_TEST_SEEDS", "5")))
LEAVES = ("work", "work", "pay", "again", "look")


class World:
    """One process's life. Tags are never used twice, so a tag that runs twice is one call that does."""

    def __init__(self, seed, name, committed=lambda: 0):
        self.rng, self.committed = random.Random(f"{seed} {name}"), committed
        self.tags = (f"<{name}.{number}>" for number in itertools.count())
        self.replies_left = 6 if name == "first" else 1
        self.by_callback = seed % 2
        self.ran, self.keys, self.approved = [], {}, set()

    def agent(self):
        tools = [self.tool(kind) for kind in dict.fromkeys(LEAVES)]
        options = {"scripts": True, "max_steps": 50}
        helper = Agent(self.model((*LEAVES, "RunScript"), "helper"), gadgets=tools, **options)
        tools.append(helper.as_gadget(name="helper"))
        kinds, options["context_window"] = (*LEAVES, "helper", "RunScript"), 4_000
        other = Agent(self.model(kinds, "other"), gadgets=tools, **options).as_handoff(name="to_other")
        approve = self.callback if self.by_callback else None
        return Agent(
            self.model((*kinds, "to_other"), "first"), gadgets=[*tools, other], approve=approve, **options
        )

    def tool(self, kind):
        async def run(tag: str, context: GadgetContext) -> str:
            self.ran.append((kind, tag, self.committed()))
            self.keys[tag] = context.idempotency_key
            for _ in range(random.Random(tag).randrange(4)):
                await asyncio.sleep(0)
            return f"did {tag}"

        options = {
            "needs_approval": kind == "pay",
            "idempotent": kind == "again",
            "read_only": kind == "look",
        }
        return gadget(run, name=kind, **options)

    async def callback(self, call):
        return self.decide(call)

    def decide(self, call):
        if is_approved := random.Random(call.parameters["tag"]).random() < 0.7:
            self.approved.add(call.parameters["tag"])
        return is_approved

    def model(self, kinds, name):
        def reply(request):
            self.replies_left -= 1
            if self.replies_left < 0 or (name == "helper" and len(request.messages) > 2):
                told = [r.whole or r.text for message in request.messages for r in message.results]
                return [" ".join(["Helped:", *told]) if name == "helper" else "The answer."]
            items = ["Some prose. " * self.rng.choice([1, 400]) + "\n"]
            for index in range(self.rng.randrange(1, 4)):
                items += self.call(self.rng.choice(kinds), index, "helper" in kinds)
            if self.rng.random() < 0.3:
                items = [
                    *items[: self.rng.randrange(len(items) + 1)],
                    StreamInterrupted("Cut.", retry_after=0),
                ]
            return items

        return ScriptedModel(reply, protocol="native")

    def call(self, kind, index, has_helper):
        tag = next(self.tags)
        if kind == "RunScript":
            names = [self.rng.choice([*LEAVES, *["helper"] * has_helper]) for _ in range(3)]
            lines = [f"print(await {name}({next(self.tags)!r}))\n" for name in names]
            return script(*lines, native=True, index=100 + index)
        if kind == "to_other":  # the second is refused, and must stay so
            return [call(kind), call(kind)]
        text = json.dumps({"task" if kind == "helper" else "tag": tag})
        return [CallDelta(index, text[:-2], kind), CallDelta(index, text[-2:])]

    async def play(self, chat, prompt=None):
        answers = None
        for _ in range(50):
            try:
                result = await self.agent().run(prompt, conversation=chat, answers=answers)
            except MidstreamError as error:  # too many broken streams in a row
                result = error.result
            if result.stop_reason == "done":
                return result
            prompt, answers = None, {r.invocation_id: self.decide(r.call) for r in result.pending[:2]}
        raise AssertionError(f"it never ended: {result.stop_reason}")


async def first_life(seed, monkeypatch):
    """The world, and the records that reached the store."""
    stored, numbers, append = [], set(), tables.append

    def counting(session, new):
        posts = append(session, new)
        for number, batch in enumerate(new.batches, new.end - len(new.batches)):
            stored.extend([] if number in numbers else json.loads(batch)["records"])
            numbers.add(number)
        return posts

    with monkeypatch.context() as patch, Store() as store:
        patch.setattr(tables, "append", counting)
        world = World(seed, "first", lambda: len(stored))
        await world.play(store.conversation("chat"), "The task.")
    return world, stored


async def crashed(store, prefix):
    """A conversation whose process died when this much had been stored."""
    chat = store.conversation(str(len(prefix)))
    batch = json.dumps({"position": 0, "time": 0, "records": prefix}).encode()
    events = list(filter(None, Replay().read(batch)))
    finishes = [0, *(one.position for one in events if one.event.type == "finish")]
    run_start = finishes[-2 if prefix[-1].get("entry") == "Ended" and "path" not in prefix[-1] else -1]

    def write(session):
        key, changes = (
            tables.ensure(session, chat._name).key,
            {"status": "unfinished", "run_start": run_start},
        )
        tables.claim(session, key, 0)
        tables.append(session, tables.Append(key, 1, 1, [batch], 0, 0, False, changes, releases=True))

    await store._site.database.write(write)
    return chat


async def judge(seed, monkeypatch, server=None):
    first, stored = await first_life(seed, monkeypatch)
    with Store() as store:
        for length in range(1, len(stored) + 1):
            if "entry" not in stored[length - 1] and stored[length - 1]["type"] != "text":
                continue  # the state is as it was
            chat, second = await crashed(store, stored[:length]), World(seed, "second")
            history = await chat.history()
            if not history.held:
                assert_continuable(history)
            result = await second.play(chat)
            transcript = await chat.transcript()
            told = " ".join(r.whole or r.text for message in transcript for r in message.results)
            written = told + " ".join(str(c.parameters) for message in transcript for c in message.calls)

            ran = [(kind, tag) for kind, tag, committed in first.ran if committed <= length]
            ran += [(kind, tag) for kind, tag, _ in second.ran]
            effects = Counter(tag for kind, tag in ran if kind in ("work", "pay"))
            assert set(effects.values()) <= {1}, f"a call ran twice after {length}"
            assert {tag for kind, tag in ran if kind == "pay"} <= first.approved | second.approved
            handoffs = [sum("handed to you" in r.text for r in message.results) for message in transcript]
            assert max(handoffs) <= 1, f"a refused call ran after {length}"
            assert all(tag in written for tag in effects), f"a call with effects is hidden after {length}"
            finished = [
                r["result"].get("result", "") for r in stored[:length] if r.get("entry") == "Finished"
            ]
            finished = [text[4:] for text in finished if text[4:] in effects]
            assert all(f"did {tag}" in told for tag in finished), f"a result is lost after {length}"
            assert all(first.keys.get(tag, key) == key for tag, key in second.keys.items())
            assert len({*first.keys.values(), *second.keys.values()}) == len({*first.keys, *second.keys})

            assert (result.text, await chat.status()) == ("The answer.", "idle")
            assert_continuable(result.history)
            shown = shown_text([event async for _, event in chat.follow(0)])
            assert shown == "".join(message.text for message in transcript if message.role == "assistant")
            if server and not history.held:
                wire = WIRES[length % len(WIRES)]
                assert await agent_on(server, wire).ask_and_collect("And?", history=history) == "Fine."
    return stored


@pytest.mark.timeout(180)
@pytest.mark.parametrize("seed", [pytest.param(s, marks=[pytest.mark.real] * (s != 3)) for s in SEEDS])
async def test_a_run_is_taken_up_from_every_prefix(seed, monkeypatch, caplog):
    caplog.set_level(logging.CRITICAL)
    rules = strict(lambda request: "Fine.")
    with Server(rules) as server:
        assert len(await judge(seed, monkeypatch, server)) > 30
    assert rules.refusals == []


async def test_the_runs_mix_everything(monkeypatch):
    stored = [record for seed in range(5) for record in (await first_life(seed, monkeypatch))[1]]
    seen = {record.get("entry") or record["type"] for record in stored}
    assert seen >= {"Grew", "Held", "Refused", "Compacted", "retry"}
    assert any("/" in record.get("path", "") for record in stored)
    assert "handed to you" in json.dumps(stored)


def rerun_all(record, step, real=stops._may_go_on):
    return record.kind == "effects" or real(record, step)


BUGS = {
    "a call in flight runs again": (stops, "_may_go_on", rerun_all),
    "a start is not waited for": (scheduler.Scheduler, "_kind_of", lambda self, gadget: "read_only"),
    "children are not told of": (accounts, "account_of", lambda record: ""),
}


@pytest.mark.real
@pytest.mark.parametrize("bug", BUGS)
async def test_a_planted_bug_is_found(bug, monkeypatch):
    monkeypatch.setattr(*BUGS[bug])
    with pytest.raises(AssertionError, match=r"twice|hidden|lost"):
        for seed in range(5):
            await judge(seed, monkeypatch)
