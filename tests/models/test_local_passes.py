"""How the embedded engine makes a reply from passes, with a script in place of the model's weights."""

import asyncio

import pytest

from midstream import Agent, Document, GadgetError, Image, Usage, UsageError
from midstream._core.model import Stop
from midstream.gadgets import WebSearch


class Engine:
    """Answers every plan with `plan`, and each other pass with the next of `script`, letter by letter."""

    writes_calls, end_token = False, 2

    def __init__(self):
        self.plan, self.script, self.prompts, self.requests, self.open = "", [], [], [], 0

    async def server(self):
        return self

    async def stream(self, request, fixed):
        self.requests.append(request)
        if "I need" in (request.provider_options["grammar"] or ""):
            text = self.plan
        else:
            self.prompts.append("\n".join([request.system, *(one.text for one in request.messages)]))
            text = self.script.pop(0)
        self.open += 1
        try:
            for character in text.removesuffix("..."):
                yield [character]
            if text.endswith("..."):
                await asyncio.Event().wait()
            is_cut = text.startswith("<") and not text.endswith(">")
            yield [Usage(100, 10, 50), Stop("length" if is_cut else "done")]
        finally:
            self.open -= 1


@pytest.fixture
def engine(monkeypatch):
    engine = Engine()
    monkeypatch.setattr("midstream._models.local.reply.engine_for", lambda name: engine)
    return engine


def plan(*names):
    return "\nThen ".join(f"I need this.\nFunction: {name}" for name in names)


def calls(name, *arguments):
    listed = ", ".join(f'{{"name": "{name}", "arguments": {one}}}' for one in arguments)
    return f"<tool_call>[{listed}]</tool_call>"


def price(item: str) -> int:
    """An item's price."""
    if item == "unicorn":
        raise GadgetError("There is no such item.")
    return len(item)


def pay(amount: int) -> str:
    """Pay."""
    return "Paid."


AGENT = Agent("local", gadgets=[price, pay])


async def test_each_gadget_of_the_plan_has_its_step_and_then_the_model_answers(engine):
    tricky = r'{"item": "}}, {\"name\": \"price\", \"arguments\": "}'
    engine.plan = plan("price", "pay")
    engine.script = [calls("price", '{"item": "tea"}', tricky), calls("pay", '{"amount": 3}'), "All paid."]
    events = [event async for event in AGENT.run("Buy tea.")]
    result = events[-1].result
    assert [(one.parameters, one.result) for one in result.gadget_results] == [
        ({"item": "tea"}, "3"),
        ({"item": '}}, {"name": "price", "arguments": '}, "35"),
        ({"amount": 3}, "Paid."),
    ]
    assert "".join(event.content for event in events if event.type == "thinking") == engine.plan
    assert "".join(event.content for event in events if event.type == "text") == result.text == "All paid."
    assert result.usage == Usage(400, 40, 200)
    assert 'price {"item": "tea"}, and it gave:\n3' in engine.prompts[1]


@pytest.mark.parametrize(
    ("steps", "script"), [(["no function"], ["Hello."]), (["price"], [calls("price"), "Hello."])]
)
async def test_with_no_gadget_chosen_or_no_call_written_the_model_answers(engine, steps, script):
    engine.plan, engine.script = plan(*steps), script
    result = await AGENT.run("Hello?")
    assert (result.text, result.gadget_results, len(result.steps)) == ("Hello.", [], 1)


async def test_a_gadget_is_told_its_own_part_of_a_plan_that_has_others(engine):
    engine.plan = "I need the cost.\nFunction: price\nThen I need to settle up.\nFunction: pay"
    engine.script = [calls("price", '{"item": "tea"}'), calls("pay", '{"amount": 3}'), "All paid."]
    await AGENT.run("Buy tea.")
    needs = [("the cost" in prompt, "to settle up" in prompt) for prompt in engine.prompts]
    assert needs == [(True, False), (False, True), (False, False)]


async def test_an_error_is_tried_once_more_and_then_ends_the_plan(engine):
    engine.plan = plan("price", "pay")
    engine.script = [*[calls("price", '{"item": "unicorn"}')] * 2, "It is not sold."]
    result = await AGENT.run("Buy a unicorn.")
    assert ([one.status for one in result.gadget_results], result.text) == (["error"] * 2, "It is not sold.")


async def test_a_new_request_may_use_a_gadget_again(engine):
    engine.plan = plan("price")
    engine.script = [calls("price", '{"item": "tea"}'), "3", calls("price", '{"item": "coffee"}'), "6"]
    first = await AGENT.run("Tea?")
    second = await AGENT.run("And coffee?", history=first.history)
    assert [one.result for one in second.gadget_results] == ["6"]


async def test_a_call_starts_while_the_list_is_open_and_a_stop_reaches_the_engine(engine):
    engine.plan = plan("price")
    engine.script = [calls("price", '{"item": "tea"}').removesuffix("}]</tool_call>") + "..."]
    run = AGENT.run("Tea?")
    async for event in run:
        if event.type == "gadget_result":
            assert engine.open == 1
            run.cancel()
    assert (run.result.stop_reason, engine.open) == ("cancelled", 0)


async def test_a_call_that_the_token_limit_cuts_never_runs(engine):
    engine.plan, engine.script = plan("pay"), [calls("pay", '{"amount": 30}').partition("0")[0]]
    result = await AGENT.run("Pay 30.")
    assert (result.stop_reason, result.gadget_results) == ("length", [])


async def test_blocks_take_one_pass_with_every_gadget(engine):
    engine.script = ["!!!GADGET_START:price\n!!!ARG:item\ntea\n!!!GADGET_END", "It costs 3."]
    result = await AGENT.with_options(protocol="blocks").run("Tea?")
    assert ([one.result for one in result.gadget_results], result.text) == (["3"], "It costs 3.")
    assert "pay: Pay." in engine.prompts[0]


@pytest.mark.parametrize(
    ("start", "words"),
    [
        (lambda: Agent("local:./nowhere").run("Hi."), "no folder or file './nowhere'"),
        (lambda: Agent("local", provider_options={"topp": 1}).run("Hi."), "Did you mean 'top_p'"),
        (lambda: Agent("local", gadgets=[WebSearch()]).run("Hi."), "no web search"),
    ],
)
async def test_what_the_engine_cannot_do_is_refused_before_it_starts(engine, start, words):
    with pytest.raises(UsageError, match=words):
        await start()
    assert engine.prompts == []


async def test_the_model_is_told_of_a_picture_or_document_that_it_cannot_see(engine):
    def scan() -> Document:
        """Scan a page."""
        return Document.from_bytes(b"%PDF-1.7")

    engine.plan, engine.script = plan("scan"), [calls("scan", "{}"), "I cannot see them."]
    await Agent("local", gadgets=[scan]).run(["Look.", Image("data:image/png;base64,AAAA")])
    assert ["cannot see images" in engine.prompts[1], "cannot see documents" in engine.prompts[1]] == [
        True
    ] * 2


async def test_a_model_whose_template_writes_calls_gets_one_pass_and_the_gadgets_themselves(engine):
    engine.writes_calls, engine.script = True, ["Hello."]
    await AGENT.with_options(reasoning="low", provider_options={"repetition_penalty": 1.1}).run("Hello?")
    (request,) = engine.requests
    assert [one.name for one in request.gadgets] == ["price", "pay"]
    assert request.provider_options["repeat_penalty"] == 1.1
    assert request.provider_options["chat_template_kwargs"] == {"enable_thinking": True}
