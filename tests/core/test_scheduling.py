"""Promises 6 and 7: every call has exactly one outcome, and order is as written."""

import asyncio
import threading

import pytest
from support.runs import Probe, assert_continuable, call, events_of, scripted, settle, statuses, told
from support.server import block

from midstream import CallDelta, GadgetContext, IncompleteRun, gadget


def work(tag, *after, name="work"):
    return block(name, {"tag": tag}, tag, after)


@pytest.mark.parametrize(
    ("written", "status", "words"),
    [
        (block("wrok", {"tag": "a"}), "error", "Did you mean 'work'?"),
        (block("work", {}), "error", "tag: Missing required"),
        (block("work", {"tag": "a", "extra": "1"}), "error", "It takes: tag."),
        ("!!!GADGET_START:work\n!!!ARG:tag\na\n!!!ARG:tag\nb\n!!!GADGET_END", "error", "given twice"),
        ("!!!GADGET_START:work\n!!!ARG:tag/1\na\n!!!GADGET_END", "error", "no item 0"),
        ("!!!GADGET_START:work\ntag: a\n!!!GADGET_END", "error", "belongs to no argument"),
        ("!!!GADGET_START:\n!!!GADGET_END", "error", "There is no gadget ''"),
        (CallDelta(0, "{tag: a}", "work"), "error", "not a JSON object"),
        (CallDelta(0, '{"tag": "a"', "work"), "error", "not a JSON object"),
        (CallDelta(0, '["a"]', "work"), "error", "by name"),
        (CallDelta(0, '{"tag": ' + "[" * 5000 + "]" * 5000 + "}", "work"), "error", "not a JSON object"),
        (work("fail"), "error", "RuntimeError: fail broke"),
        (work("slow"), "error", "timed out after 0.01 s"),
        (work("a", "nothing"), "skipped", "'nothing'"),
        (work("a", "a"), "skipped", "no earlier call"),
    ],
    ids=lambda value: str(value)[:40],
)
async def test_a_failed_call_is_one_outcome_that_the_model_reads(written, status, words):
    agent = scripted([written], "Done", gadgets=[Probe(held=["slow"], timeout=0.01).gadget])
    run = agent.run("Go")
    events = await events_of(run)
    [announced] = [event.call for event in events if event.type == "gadget_call"]
    [outcome] = [event.result for event in events if event.type == "gadget_result"]
    assert (outcome.invocation_id, outcome.status, outcome.result) == (announced.invocation_id, status, None)
    assert words in outcome.error
    assert outcome.error in told(agent)
    assert run.result.stop_reason == "done"


@pytest.mark.parametrize("error", [SystemExit(1), StopIteration(), asyncio.CancelledError(), TimeoutError()])
@pytest.mark.parametrize("kind", ["sync", "async"])
async def test_no_exception_of_a_gadget_ends_the_run(error, kind):
    def sync():
        raise error

    async def not_sync():
        raise error

    function = gadget(sync if kind == "sync" else not_sync, name="f")
    result = await scripted(call("f"), "Done", gadgets=[function]).run("Go")
    assert result.stop_reason == "done"
    assert result.gadget_results[0].status != "ok"


async def test_missing_and_repeated_ids_do_no_harm():
    probe = Probe()
    reply = [
        call("work", {"tag": tag}, id=id) for tag, id in zip("abcd", ["x", "x", "", "a b/c"], strict=True)
    ]
    result = await scripted(reply, reply, "Done", gadgets=[probe.gadget]).run("Go")
    assert probe.ran == list("abcdabcd")
    assert len(statuses(result)) == 8
    assert_continuable(result.history)


async def test_calls_overlap_and_the_history_keeps_written_order():
    probe = Probe(held=["a"])
    run = scripted(["One\n", work("a"), "Two\n", work("b")], "Done", gadgets=[probe.gadget]).run("Go")
    async for event in run:
        if event.type == "gadget_result":
            probe.release("a").set()
    assert probe.log == ["+a", "+b", "-b", "-a"]
    reply, results = run.result.history.messages[1:3]
    assert [part.type for part in reply.parts] == ["text", "gadget_call", "text", "gadget_call"]
    assert [result.invocation_id for result in results.results] == ["a", "b"]


async def test_an_exclusive_call_runs_alone():
    probe = Probe(held="ab")
    alone = Probe("alone", held="x", log=probe.log, exclusive=True)
    reply = work("a") + work("b") + work("x", name="alone") + work("c")
    async with scripted([reply], "Done", gadgets=[probe.gadget, alone.gadget]).run("Go") as run:
        for holder, tag in [(probe, "b"), (probe, "a"), (alone, "x")]:
            await settle()
            holder.release(tag).set()
        await run
    assert probe.log == ["+a", "+b", "-b", "-a", "+x", "-x", "+c", "-c"]


async def test_a_dependant_waits_and_is_skipped_unless_all_succeeded():
    probe = Probe(held="a")
    reply = work("a") + work("b", "a") + work("fail") + work("c", "a", "fail") + work("d", "c")
    async with scripted([reply], work("e", "b"), "Done", gadgets=[probe.gadget]).run("Go") as run:
        await settle()
        assert probe.ran == ["a", "fail"]
        probe.release("a").set()
        result = await run
    assert statuses(result) == {
        "a": "ok",
        "b": "ok",
        "fail": "error",
        "c": "skipped",
        "d": "skipped",
        "e": "ok",
    }


async def test_a_repeated_label_means_its_latest_call():
    probe = Probe()
    second = block("work", {"tag": "fail"}, "a") + work("b", "a")
    await scripted(work("a"), second, "Done", gadgets=[probe.gadget]).run("Go")
    assert probe.ran == ["a", "fail"]


@pytest.mark.parametrize(("gadget_eager", "agent_eager"), [(False, True), (True, False)])
async def test_a_call_that_is_not_eager_waits_for_the_reply(gadget_eager, agent_eager):
    probe, more = Probe(eager=gadget_eager), asyncio.Event()
    async with scripted([work("a"), more], "Done", gadgets=[probe.gadget], eager=agent_eager).run(
        "Go"
    ) as run:
        await settle()
        assert probe.ran == []
        more.set()
        await run
    assert probe.ran == ["a"]


async def test_max_concurrency_bounds_running_calls():
    probe = Probe(held="abc")
    agent = scripted([work("a") + work("b") + work("c")], "Done", gadgets=[probe.gadget], max_concurrency=2)
    async with agent.run("Go"):
        await settle()
        assert probe.ran == ["a", "b"]
        probe.release("b").set()
        await probe.started("c").wait()


async def test_many_sync_calls_overlap():
    together = threading.Barrier(64, timeout=10)

    def meet() -> int:
        return together.wait()

    result = await scripted([call("meet")] * 64, "Done", gadgets=[meet]).run("Go")
    assert set(statuses(result).values()) == {"ok"}


async def test_a_thread_that_times_out_is_of_unknown_outcome():
    started, release = threading.Event(), threading.Event()

    @gadget(timeout=0.2)
    def stuck() -> None:
        started.set()
        release.wait(10)

    result = await scripted(call("stuck"), "Done", gadgets=[stuck]).run("Go")
    release.set()
    assert started.is_set()
    assert "outcome is unknown" in result.gadget_results[0].error


async def test_max_steps_counts_steps_with_calls_whatever_their_outcome():
    agent = scripted(call("nothing"), work("a"), "Never asked", gadgets=[Probe().gadget], max_steps=2)
    with pytest.raises(IncompleteRun, match="max_steps") as raised:
        await agent.ask_and_collect("Go")
    assert len(agent.model.requests) == 2
    assert_continuable(raised.value.result.history)


async def test_finish_ends_the_run_after_its_step():
    def submit(answer: str, context: GadgetContext) -> str:
        context.finish(answer)
        return "Submitted"

    probe = Probe()
    agent = scripted(
        ["Sending.", call("submit", {"answer": "42"}), "\n" + work("a")], gadgets=[submit, probe.gadget]
    )
    run = agent.run("Go")
    texts = [event.content async for event in run if event.type == "text"]
    assert (run.result.stop_reason, run.result.text, texts[-1], probe.ran) == ("done", "42", "42", ["a"])


async def test_context_gives_deps_id_and_progress_from_a_thread():
    def report(context: GadgetContext[dict]) -> str:
        context.progress("half")
        return f"{context.deps['user']} {context.invocation_id}"

    events = await events_of(
        scripted(call("report", id="r"), "Done", gadgets=[report]).run("Go", deps={"user": "u"})
    )
    progress, outcome = [event for event in events if event.type in ("gadget_progress", "gadget_result")]
    assert (progress.invocation_id, progress.message, outcome.result.result) == ("r", "half", "u r")
