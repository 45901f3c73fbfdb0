from contextlib import asynccontextmanager
from dataclasses import replace

import pytest
from support.runs import Probe, call, events_of, scripted, statuses, told

from midstream import History, Hook, UsageError

WORK = call("work", {"tag": "a"}, id="a")


async def test_on_event_sees_what_a_reader_sees_even_with_no_reader():
    class Watch(Hook):
        def __init__(self):
            self.seen = []

        def on_event(self, event):
            self.seen.append(event)

    read, unread = Watch(), Watch()
    events = await events_of(scripted(WORK, "Done", gadgets=[Probe().gadget], hooks=[read]).run("Go"))
    await scripted(WORK, "Done", gadgets=[Probe().gadget], hooks=[unread]).run("Go")
    assert read.seen == events
    assert [event.type for event in unread.seen] == [event.type for event in events]


async def test_before_request_changes_the_request_and_can_take_a_gadget_away():
    class Restrict(Hook):
        async def before_request(self, request):
            return replace(request, temperature=0.5, gadgets=request.gadgets[1:])

    probe = Probe()
    agent = scripted(WORK, "Done", gadgets=[probe.gadget, Probe("other").gadget], hooks=[Restrict()])
    result = await agent.run("Go")
    assert agent.model.requests[0].temperature == 0.5
    assert (statuses(result), probe.ran) == ({"a": "error"}, [])


class Rename(Hook):
    def before_call(self, call):
        return replace(call, parameters={"tag": call.parameters["tag"] + "!"})


async def test_what_a_hook_changed_is_what_is_approved_and_runs_even_after_a_pause():
    probe = Probe(needs_approval=True)
    agent = scripted(WORK, "Done", gadgets=[probe.gadget], hooks=[Rename()])
    paused = await agent.run("Go")
    assert paused.pending[0].call.parameters == {"tag": "a!"}
    await agent.run(history=History.from_json(paused.history.to_json()), answers={"a": True})
    assert probe.ran == ["a!"]


async def test_before_call_can_settle_a_call():
    class Refuse(Hook):
        def before_call(self, call):
            return call.outcome("denied", "Not on Sundays.")

    probe = Probe()
    agent = scripted(WORK, "Done", gadgets=[probe.gadget], hooks=[Refuse()])
    assert (statuses(await agent.run("Go")), probe.ran) == ({"a": "denied"}, [])
    assert "Not on Sundays." in told(agent)


async def test_after_call_changes_a_result_before_anyone_sees_it():
    class Redact(Hook):
        def after_call(self, result):
            return result.with_text(result.text.replace("did", "[hidden]"))

    agent = scripted(WORK, "Done", gadgets=[Probe().gadget], hooks=[Redact()])
    run = agent.run("Go")
    everything = "".join(event.to_json() for event in await events_of(run)) + run.result.history.to_json()
    assert "did a" not in everything + told(agent)
    assert "[hidden] a" in told(agent)


@pytest.mark.parametrize("method", ["on_event", "before_request", "before_call", "after_call", "around"])
async def test_a_hook_that_raises_ends_the_run_and_leaks_no_result(method):
    broken = type("Broken", (Hook,), {method: lambda self, value: 1 / 0})
    run = scripted(WORK, "Done", gadgets=[Probe().gadget], hooks=[broken()]).run("Go")
    with pytest.raises(ZeroDivisionError):
        await run
    assert run.result.stop_reason == "error"
    assert "did a" not in run.result.history.to_json()


async def test_around_encloses_the_run_each_request_and_each_call():
    log = []

    class Enclose(Hook):
        @asynccontextmanager
        async def around(self, work):
            outcomes = []
            yield outcomes.append
            log.append((type(work).__name__, type(outcomes[0]).__name__))

    await scripted(WORK, "Done", gadgets=[Probe(eager=False).gadget], hooks=[Enclose()]).run("Go")
    assert log == [
        ("Request", "Step"),
        ("GadgetCall", "GadgetResult"),
        ("Request", "Step"),
        ("Run", "RunResult"),
    ]


async def test_misuse_is_named():
    class Wrong(Hook):
        def after_call(self, result):
            return "text"

    with pytest.raises(UsageError, match="must return a GadgetResult"):
        await scripted(WORK, gadgets=[Probe().gadget], hooks=[Wrong()]).run("Go")
    with pytest.raises(UsageError, match="instance"):
        scripted(hooks=[Wrong])
