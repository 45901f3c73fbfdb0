"""What compaction keeps, and summaries."""

import re

import pytest
from support.runs import assert_continuable, call, events_of, scripted, told, types

from midstream import Agent, ContextTooLongError, Document, History, Image, OverloadedError, Prices, Usage
from midstream.testing import ScriptedModel

PICTURE = Image.from_bytes(b"\x89PNG....")


def page() -> str:
    return "x" * 3_000


def size(request):
    return sum(len(getattr(part, "text", "")) for message in request.messages for part in message.parts)


def provider(request):
    return ContextTooLongError("Too long.") if size(request) > 40_000 else "Noted."


async def chat(agent, *prompts, history=None):
    for prompt in prompts:
        history = (await agent.run(prompt, history=history)).history
    return history


@pytest.mark.parametrize("window", [None, 10_000])
@pytest.mark.parametrize("attempts", [1, 3])
@pytest.mark.parametrize("facts", [0, 5])
async def test_an_oversized_prompt_changes_nothing_and_the_next_one_works(window, attempts, facts):
    agent = Agent(ScriptedModel(provider), context_window=window)
    history = await chat(agent, *(f"Fact {n}" for n in range(facts)))
    past = history.messages if history else ()
    for _ in range(attempts):
        with pytest.raises(ContextTooLongError) as raised:
            await agent.run("log " * 50_000, history=history)
        before, history = history.messages if history else (), raised.value.result.history
        assert history.messages[:-1] == before
    result = await agent.run("Never mind.", history=history)
    assert (result.text, result.history.messages[: len(past)]) == ("Noted.", past)


@pytest.mark.parametrize("huge", ["y" * 90_000, call("page", {"text": "y" * 90_000})], ids=["text", "call"])
async def test_an_oversized_reply_costs_only_itself(huge):
    history = await chat(scripted("One.", huge, "Two.", gadgets=[page]), "Fact 1", "Write a lot")
    result = await Agent(ScriptedModel(provider), context_window=10_000).run("Hi", history=history)
    assert result.history.messages[:3] == history.messages[:3]


async def test_a_chat_goes_on_with_a_far_smaller_window_that_nobody_named():
    history = await chat(scripted(*[["y" * 20_000, call("page")]] * 19, "Done", gadgets=[page]), "Read")
    assert (await Agent(ScriptedModel(provider)).run("Hi", history=history)).text == "Noted."


async def test_a_compaction_that_led_to_no_reply_is_taken_back():
    history = await chat(scripted(*[call("page")] * 9, "Done", gadgets=[page]), "Read")
    run = scripted(OverloadedError("Down.", retryable=False), context_window=3_000).run(
        "Go on", history=history
    )
    with pytest.raises(OverloadedError):
        await run
    assert run.result.history.messages[:-1] == history.messages


@pytest.mark.parametrize("rule", ["Always answer in French.", "[Note: always answer in French]"])
async def test_a_standing_instruction_outlasts_every_result(rule):
    replies = ["Hello.", "D'accord.", *[["y" * 1_500, call("page")]] * 15, "Fini."]
    agent = scripted(*replies, gadgets=[page], context_window=4_000)
    history = History.from_json((await chat(agent, "Hi", rule)).to_json())
    result = await agent.run("Read it all", history=history)
    assert rule in told(agent)
    assert len(result.new_messages) == 32 > len(result.history.messages)
    assert_continuable(result.history)


async def test_a_chat_of_words_alone_still_fits():
    agent = Agent(ScriptedModel(provider), context_window=3_000)
    await chat(agent, "The first words.", *(f"Turn {n} " + "z" * 400 for n in range(80)))
    assert max(map(size, agent.model.requests)) < 12_000
    assert "The first words." in told(agent)


@pytest.mark.parametrize("label", ["", "a", "call_3"])
async def test_ids_stay_unique_across_compactions_and_runs(label):
    agent = scripted(
        *[["y" * 1_500, call("page", id=label)], "Done"] * 20, gadgets=[page], context_window=2_000
    )
    history, ids = None, []
    for _ in range(20):
        result = await agent.run("Read", history=history)
        history, ids = History.from_json(result.history.to_json()), ids + result.tool_calls
    assert len({made.invocation_id for made in ids}) == 20 > len([m for m in history.messages if m.calls])


async def test_old_pictures_go_before_old_text():
    def look() -> list:
        return ["A chart", PICTURE]

    agent = scripted(
        *[call("look")] * 20, "Done", gadgets=[look], max_steps=30, context_window=20_000, native=True
    )
    report = Document.from_bytes(b"%PDF-1.4")
    await agent.run(["Compare", report])
    prompt, *rest = agent.model.requests[-1].messages
    results = [result for message in rest for result in message.results]
    assert (len(results), report in prompt.parts) == (20, True)
    assert (results[0].attachments, results[-1].attachments) == ((), (PICTURE,))
    assert "A chart\n[An image was removed" in results[0].text


def reading(summariser, **options):
    replies = [[f"Page {n} says {'y' * 900}", call("page"), Usage(0, 0)] for n in range(14)]
    return scripted(
        *replies, ["Done", Usage(0, 0)], gadgets=[page], context_window=6_000, summarize=summariser, **options
    )


async def test_a_summary_stands_for_what_was_removed_and_is_paid_for():
    summariser = ScriptedModel(lambda request: [f"Summary {len(summariser.requests)}", Usage(1_000_000, 0)])
    agent = reading(summariser, prices={"scripted": Prices(1, 1)})
    run = agent.run("Read")
    events = await events_of(run)
    count = len(summariser.requests)
    assert count == len(types(events, "compaction")) == run.result.cost > 1
    assert "Page 0 says" in summariser.requests[0].messages[0].text
    assert "Summary 1" in summariser.requests[1].messages[0].text
    assert (told(agent).count("Summary "), f"Summary {count}" in told(agent)) == (1, True)
    assert not any("Summary" in event.content for event in events if event.type == "text")
    assert_continuable(run.result.history)


@pytest.mark.parametrize("reply", [OverloadedError("Down."), " "])
async def test_a_summary_that_fails_leaves_the_plain_compaction(reply):
    agent, plain = reading(ScriptedModel(lambda request: reply)), reading(False)
    await agent.run("Read"), await plain.run("Read")
    assert told(agent) == told(plain)


async def test_compacting_on_request_keeps_the_users_words():
    facts = [f"Fact {n}: " + "z" * 300 for n in range(6)]
    history = await chat(Agent(ScriptedModel(provider)), *facts)
    assert [
        m.text for m in (await scripted().compact(history)).messages if m.text.startswith("Fact")
    ] == facts


async def test_a_history_is_compacted_on_request():
    history = await chat(scripted(*[call("page")] * 9, "Done", gadgets=[page]), "Read")
    shorter = await scripted("Nine pages of x.", summarize=True).compact(history)
    assert len(shorter.to_json()) < len(history.to_json()) / 2
    assert "Nine pages of x." in shorter.to_json()
    assert (shorter.messages[0], shorter.messages[-1]) == (history.messages[0], history.messages[-1])
    assert await scripted().compact(History()) == History()


async def long_chat(agent, turns, question):
    history, compactions = None, 0
    for turn in range(turns):
        run = agent.run(f"Question {turn}: {question}", history=history)
        compactions += len(types(await events_of(run), "compaction"))
        history = run.result.history
    return history, compactions


@pytest.mark.parametrize("summarize", [False, ScriptedModel(lambda request: ["In short. " * 30])])
@pytest.mark.parametrize(("asked", "answered"), [(100, 600), (600, 100), (350, 350)])
async def test_a_long_chat_is_compacted_seldom_and_questions_go_with_their_answers(
    summarize, asked, answered
):
    agent = Agent(ScriptedModel(lambda request: ["a" * answered]), context_window=8_000, summarize=summarize)
    history, compactions = await long_chat(agent, 120, "q" * asked)
    roles = [message.role for message in history.messages if not message.by_library]
    assert compactions <= 8  # each frees 40% of the window, which is 12 turns
    assert roles.count("user") - roles.count("assistant") <= (1 if summarize else 10)
    assert roles.count("assistant") >= 7
    assert history.messages[0].text.startswith("Question 0")


async def test_a_compaction_that_would_free_little_is_put_off():
    agent = Agent(ScriptedModel(lambda r: ["a" * 200]), context_window=8_000, system_prompt="s" * 18_000)
    _, compactions = await long_chat(agent, 40, "Why?")
    assert 0 < compactions <= 5


async def test_early_and_late_instructions_outlast_a_long_chat_with_no_summary():
    agent = Agent(ScriptedModel(lambda request: ["a" * 1_500]), context_window=4_000)
    await chat(agent, "Hi", "Answer in French.", *(f"Question {n}" for n in range(40)))
    assert "Answer in French." in told(agent)
    assert "Question 15" not in told(agent)


def taking_notes(summarize, padding=""):
    replies = [[f"{padding}Finding {n} is {n * 37}.{padding}", *[call("page")] * 4] for n in range(40)]
    return scripted(
        *replies, "Done", gadgets=[page], context_window=12_000, max_steps=50, summarize=summarize
    )


async def test_the_models_notes_outlast_their_steps_with_no_summary():
    agent = taking_notes(False)
    events = await events_of(agent.run("Read"))
    assert sum(event.steps_removed for event in events if event.type == "compaction") > 20
    assert re.findall(r"Finding (\d+)", told(agent)) == [str(n) for n in range(40)]


async def test_the_writer_of_a_summary_is_given_every_note_whole():
    def copy_findings(request):
        return ["So far: " + " ".join(re.findall(r"Finding \d+ is \d+\.", request.messages[0].text))]

    agent = taking_notes(ScriptedModel(copy_findings), padding=" and so on " * 100)
    await agent.run("Read")
    assert {*re.findall(r"Finding (\d+)", told(agent))} == {str(n) for n in range(40)}


async def test_notes_are_kept_beside_a_system_prompt_that_takes_half_of_the_window():
    agent = taking_notes(False).with_options(system_prompt="s" * 18_000)
    await agent.run("Read")
    assert "Finding 0 is" in told(agent)
