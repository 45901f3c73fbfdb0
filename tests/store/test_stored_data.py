"""Data that a release stored. A file in `stored/` is never changed: every later release must open it."""

import json
import shutil
from pathlib import Path

from support.runs import Probe, scripted, shown_text, told

from midstream import Gadget, History, Store

STORED = Path(__file__).parent / "stored"
ANSWERS = {"clerk/call_2": True, "plan/2": True, "page": {"x": 1}}


def desk(log, *replies, clerk_replies=("Filed.",), **options):
    gadgets = [Probe(log=log).gadget, Probe("pay", log=log, needs_approval=True).gadget]
    clerk = scripted(*clerk_replies, gadgets=gadgets).as_gadget(name="clerk")
    billing = scripted(*replies, gadgets=[*gadgets, clerk, Gadget(name="page")], scripts=True, **options)
    return scripted(gadgets=[billing.as_handoff(name="to_billing")]), billing


def assert_finished(result, log, billing):
    assert (result.text, sorted(entry for entry in log if entry[0] == "+")) == ("Done.", ["+c", "+s"])
    assert [r.text for r in result.gadget_results] == ["Filed.", "did r did s", '{"x":1}']
    assert (result.usage.input_tokens, told(billing).endswith("Any news?")) == (700, True)


async def test_a_history_of_version_3_opens_whole_and_goes_on():
    text, log = (STORED.parents[1] / "core/stored/history-v3.json").read_text(encoding="utf-8"), []
    history = History.from_json(text)
    assert json.loads(history.to_json()) == json.loads(text)
    agent, billing = desk(log, "Done.")
    assert_finished(await agent.run(history=history, answers=ANSWERS), log, billing)


async def test_tables_of_version_1_open_whole_and_go_on(tmp_path):
    with Store(shutil.copy(STORED / "store-v1.sqlite", tmp_path)) as store:
        listed = await store.conversations()
        assert [(chat.id, chat.owner, await chat.status()) for chat in listed] == [
            ("killed", None, "unfinished"),
            ("paused", "u1", "paused"),
            ("long", "u1", "idle"),
        ]
        killed, paused, long = listed

        transcript = await long.transcript()
        assert (len(transcript), len((await long.history()).messages) < 40) == (100, True)
        assert shown_text([event async for _, event in long.follow(0)]) == "".join(
            m.text for m in transcript[1::2]
        )

        agent, billing = desk(log := [], "Done.")
        assert_finished(await agent.run(conversation=paused, answers=ANSWERS), log, billing)

        result = await scripted("Done.", gadgets=[Probe(log=(log := [])).gadget]).run(conversation=killed)
        assert ([r.status for r in result.gadget_results], log) == (["ok", "interrupted"], [])
