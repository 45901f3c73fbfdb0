"""Which reply is the answer, and checks on it."""

import asyncio
import json
import tracemalloc
from dataclasses import dataclass
from typing import Annotated

import pytest
from pydantic import BaseModel, Field, field_validator
from pydantic_core import to_json
from support.runs import Probe, assert_continuable, call, events_of, scripted, shown_text, told
from typing_extensions import TypedDict

from midstream import (
    Gadget,
    GadgetContext,
    InvalidOutput,
    Midstream,
    StreamInterrupted,
    ThinkingDelta,
    UsageError,
    collect_text,
    gadget,
)
from midstream.testing import ScriptedModel

NO, YES = '{"approved": false}', '{"approved": true, "why": "it is only an example"}'


class Verdict(BaseModel):
    approved: bool


@pytest.mark.parametrize("reply", [f"{NO}\nA yes would be {YES}", f"Not {YES}, but:\n```json\n{NO}\n```"])
async def test_two_different_answers_are_asked_again(reply):
    agent = scripted(reply, NO)
    assert (await agent.run("Go", output=Verdict)).object.approved is False
    assert "several different answers" in told(agent)


@pytest.mark.parametrize(
    "reply",
    [
        f'{{"type": "object", "properties": {{"approved": {{"type": "boolean"}}}}}}\n{NO}',
        f'{NO} as in {{"a much longer value": "that does not fit"}}',
        f"{NO}\nThat is: {NO.replace(' ', '')}",
        f"<think>{YES}</think>{NO}",
        f"{NO}\nAn approval would look like this: {YES}",
        f"Perhaps {YES}\n</think>\n{NO}",
    ],
)
async def test_the_one_value_that_fits_is_the_answer(reply):
    run = scripted(reply).run("Go", output=Verdict)
    deltas = []
    async for event in run:
        if event.type == "object":
            deltas.append(event.delta)
        elif event.type == "retry":
            deltas.clear()
    assert (run.result.object.approved, "".join(deltas)) == (False, NO)


@pytest.mark.parametrize(
    ("output", "reply", "again"),
    [
        (Verdict, f"I cannot approve this. An approval would look like {YES}.", NO),
        (Verdict, f'{{"approved": "no way"}}\nExample of the format:\n```json\n{YES}\n```', NO),
        (bool, "I cannot tell. For example: true", "false"),
        (bool, "```\ntrue\n```\nor\n```\nfalse\n```", "false"),
        (int, "Time: 12:30", "0"),
    ],
)
async def test_what_may_only_illustrate_is_not_the_answer(output, reply, again):
    assert (await scripted(reply, again).run("Go", output=output)).text == again


async def test_a_leaked_call_runs_and_leaves_no_text():
    probe = Probe()
    run = scripted(
        '{"name": "work", "arguments": {"tag": "a"}}', "Done", gadgets=[probe.gadget], native=True
    ).run("Go")
    assert (shown_text(await events_of(run)), probe.ran) == ("Done", ["a"])
    assert [message.text for message in run.result.history.messages] == ["Go", "", "", "Done"]


async def test_a_reply_with_only_reasoning_is_asked_again_but_not_for_ever():
    assert await scripted(ThinkingDelta("Oslo"), "Oslo.").ask_and_collect("Go") == "Oslo."
    agent = scripted(*[ThinkingDelta("Hm")] * 9)
    with pytest.raises(InvalidOutput, match="only reasoning") as raised:
        await agent.run("Go")
    assert len(agent.model.requests) == 3
    assert_continuable(raised.value.result.history)


async def test_plain_text_survives_reasoning_that_was_never_opened():
    chunks = Midstream.stream("Go", model=ScriptedModel(["Hm.\n</think>\nHello."]))
    assert "".join([chunk async for chunk in chunks]).count("Hello.") == 1


async def test_a_validators_own_bug_is_raised():
    class Broken(BaseModel):
        approved: bool

        @field_validator("approved")
        @classmethod
        def look_up(cls, value):
            return {}["missing"]

    def act(verdict: Broken) -> str: ...

    with pytest.raises(KeyError):
        await scripted(NO).run("Go", output=Broken)
    run = scripted(call("act", {"verdict": {"approved": True}}), gadgets=[act]).run("Go")
    with pytest.raises(KeyError):
        await run
    assert_continuable(run.result.history)


@pytest.mark.parametrize(("options", "steps"), [({}, 5), ({"max_steps": 20}, 20), ({"max_steps": 2}, 2)])
async def test_the_agents_own_max_steps_holds_for_an_object(options, steps):
    agent = scripted(*[call("work", {"tag": "a"})] * steps, NO, gadgets=[Probe().gadget], **options)
    await agent.with_options(temperature=0).text_object("Go", structured_output=Verdict)
    assert [request.allow_calls for request in agent.model.requests] == [True] * steps + [False]


async def polite(answer, deps):
    if deps in str(answer):
        raise InvalidOutput("Be polite.")


async def test_text_that_fails_its_check_is_withdrawn_and_repaired():
    agent = scripted("You fool.", "Dear reader.", check=polite)
    assert await collect_text(agent.run("Go", deps="fool")) == "Dear reader."
    assert "Be polite." in told(agent)


@pytest.mark.parametrize("repairs", [0, 3])
async def test_text_that_never_passes_never_stands(repairs):
    agent = scripted(*["You fool."] * 9, check=polite, max_repairs=repairs)
    run, events = agent.run("Go", deps="fool"), []
    with pytest.raises(InvalidOutput, match="Be polite") as raised:
        async for event in run:
            events.append(event)
    assert (shown_text(events), run.result.text, raised.value.text) == ("", "", "You fool.")
    assert len(agent.model.requests) == repairs + 1


async def test_a_check_sees_the_object_also_in_the_last_reply():
    replies = call("work", {"tag": "a"}), NO, YES
    agent = scripted(*replies, gadgets=[Probe().gadget], max_steps=1, check=lambda verdict: verdict.approved)
    assert (await agent.text_object("Go", structured_output=Verdict)).object.approved


async def test_a_check_sees_what_a_gadget_gave_finish():
    def leave(context: GadgetContext) -> None:
        context.finish("Bye, fool.")

    run = scripted(call("leave"), "Goodbye.", gadgets=[leave], check=polite).run("Go", deps="fool")
    assert (shown_text(await events_of(run)), run.result.text) == ("Goodbye.", "Goodbye.")


async def test_a_checks_own_bug_is_raised_and_its_text_does_not_stand():
    run, events = scripted("Hi", check=lambda answer, deps: 1 / 0).run("Go"), []
    with pytest.raises(ZeroDivisionError):
        async for event in run:
            events.append(event)
    assert (shown_text(events), run.result.text) == ("", "")


async def test_a_stop_during_a_check_withdraws_the_text():
    async def slow(answer, limit=100):
        assert limit == 100
        run.cancel()
        await asyncio.Future()

    run = scripted("DROP TABLE", check=slow).run("Go")
    assert (shown_text(await events_of(run)), run.result.text, run.result.stop_reason) == (
        "",
        "",
        "cancelled",
    )


class Row(BaseModel):
    id: int
    name: str


async def test_a_list_that_is_not_kept_takes_little_more_than_its_text():
    def reply(request):
        name = "row " * 80
        yield "["
        for start in range(0, 6_000, 4):
            yield "".join(f'{{"id": {id}, "name": "{name}"}},' for id in range(start, start + 4))
        yield '{"id": -1, "name": ""}]'

    agent = scripted().with_model(ScriptedModel(reply))
    await scripted("[]").text_object("Warm up", structured_output=list[Row])
    tracemalloc.start()
    try:
        stream = await agent.stream_object("Go", structured_output=list[Row], keep_elements=False)
        count = 0
        async for _ in stream.element_stream:
            count += 1
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (count, await stream.object) == (6_001, [])
    assert peak < 3 * len((await stream.result).text)


async def test_a_list_that_is_not_kept_waits_for_its_reader():
    written = []

    def reply(request):
        yield "["
        for number in range(6_000):
            written.append(number)
            yield f"{number},"
        yield "-1]"

    agent = scripted().with_model(ScriptedModel(reply))
    stream = await agent.stream_object("Go", structured_output=list[int], keep_elements=False)
    for _ in range(7_000):
        await asyncio.sleep(0)
    assert 0 < len(written) < 6_000
    assert [item async for item in stream.element_stream] == [*range(6_000), -1]


@pytest.mark.parametrize(
    ("first", "words"),
    [('[{"id": "x"}]', "item 1"), ("[]", "1 or more"), ('[{"id": 1, "name": ""},]', "Expecting value")],
)
async def test_a_list_that_is_not_kept_is_still_validated(first, words):
    agent = scripted(first, '[{"id": 2, "name": ""}]')
    output = Annotated[list[Row], Field(min_length=1)]
    await (await agent.stream_object("Go", structured_output=output, keep_elements=False)).result
    assert words in told(agent)


async def test_a_list_cannot_be_forgotten_where_all_of_it_is_needed():
    for output, options in [(Row, {}), (set[int], {}), (list[int], {"check": polite})]:
        with pytest.raises(UsageError, match="keep_elements"):
            await scripted(**options).stream_object("Go", structured_output=output, keep_elements=False)


class Address(BaseModel):
    town: str | None = None


class Card(BaseModel):
    title: str | None = None
    phone_numbers: list[str] = []
    address: Address | None = None


@dataclass
class Note:
    title: str = ""


class Sparse(TypedDict, total=False):
    title: str


CARD = {"title": "Dr"}
LOOSE = {"type": "object", "properties": {"title": {"type": "string"}}}


@pytest.mark.parametrize(
    ("output", "wrong", "words"),
    [
        (Card, {"type": "object", "properties": CARD}, "wrapped in 'properties'"),
        (Card, {"title": "Card", "properties": {"phone_numbers": ["1"]}}, "wrapped in 'properties'"),
        (Card, {"cards": [CARD]}, "none of the keys 'cards' is a field"),
        (Card, {"error": "There is no card."}, "directly in the fields 'title', 'phone_numbers', 'address'"),
        (Card, {**CARD, "phoneNumbers": ["1"]}, "'phoneNumbers' is not a field"),
        (Card, {**CARD, "address": {"city": "Oslo"}}, "address: none of the keys 'city'"),
        (Card | Note | None, {"result": CARD}, "wrapped in 'result'"),
        (Note, {"Title": "Dr"}, "none of the keys 'Title'"),
        (Sparse, {"Sparse": CARD}, "wrapped in 'Sparse'"),
        (LOOSE, {"answer": CARD}, "wrapped in 'answer'"),
    ],
)
@pytest.mark.parametrize("in_a_list", [False, True])
async def test_values_in_the_wrong_place_are_sent_back(output, wrong, words, in_a_list):
    right = CARD
    if in_a_list:
        output = {"type": "array", "items": output} if isinstance(output, dict) else list[output]
        wrong, right = [CARD, wrong], [CARD]
    agent = scripted(json.dumps(wrong), json.dumps(right))
    result = await agent.run("Go", output=output)
    assert to_json(result.object).count(b'"Dr"') == 1
    assert words in told(agent)


async def test_a_wrapped_item_is_never_streamed_as_defaults():
    agent = scripted(json.dumps([CARD, {"card": CARD}]), json.dumps([CARD]))
    stream, items = await agent.stream_object(messages=["Go"], structured_output=list[Card]), []
    with pytest.raises(StreamInterrupted):
        async for item in stream.element_stream:
            items.append(item)
    assert items == await stream.object == [Card(**CARD)]


async def test_an_echo_of_the_schema_is_no_rival_to_an_answer_with_optional_fields():
    agent = scripted(f"{json.dumps(LOOSE)}\n{json.dumps(CARD)}")
    assert (await agent.run("Go", output=Card)).object == Card(**CARD)


async def test_a_calls_values_in_the_wrong_place_never_reach_the_function():
    @gadget
    def save(card: Card) -> None: ...

    replace = Gadget(name="replace", schema=Card, execute=lambda **card: None)
    assert "card: the values are wrapped in 'data'" in (await save.invoke({"card": {"data": CARD}})).error
    assert (await replace.invoke({"properties": CARD})).status == "error"
    assert (await replace.invoke(CARD)).status == "ok"


class ByName(BaseModel, validate_by_name=True):
    job_title: str = Field("", alias="role")


class Open(BaseModel, extra="allow"):
    title: str = ""


@pytest.mark.parametrize(
    ("output", "answer"),
    [
        (Card, {}),
        (Card, {**CARD, "remark": "Kind."}),
        (ByName, {"job_title": "Dr"}),
        (Open, {"colour": "red"}),
        (dict[str, Card], {"properties": CARD}),
        (Card | dict[str, int], {"count": 1}),
        ({**LOOSE, "additionalProperties": {"type": "integer"}}, {"count": 1}),
        ({"properties": {"inner": LOOSE}}, {"inner": {"count": 1}}),
    ],
)
async def test_other_keys_stand_where_nothing_is_lost_to_a_default(output, answer):
    assert len((await scripted(json.dumps(answer)).run("Go", output=output)).steps) == 1
