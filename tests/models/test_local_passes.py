"""How the embedded engine makes a reply from passes, with a script in place of the model's weights."""

import asyncio
from contextlib import contextmanager

import pytest

from midstream import Agent, GadgetError, Image, Usage, UsageError


class Engine:
    """Answers every plan with `plan`, and each other pass with the next of `script`, letter by letter."""

    def __init__(self):
        self.plan, self.script, self.prompts, self.open = "", [], [], 0

    @contextmanager
    def generation(self, name, order):
        reports = asyncio.Queue()
        if "I need" in order.get("grammar", ""):
            text = self.plan
        else:
            self.prompts.append("\n".join(message["content"] for message in order["messages"]))
            text = self.script.pop(0)
        for character in text.removesuffix("..."):
            reports.put_nowait(("text", character))
        if not text.endswith("..."):
            ending = "length" if text.startswith("<") and not text.endswith(">") else "stop"
            reports.put_nowait(("end", [ending, 100, 10, 50]))
        self.open += 1
        try:
            yield reports
        finally:
            self.open -= 1


@pytest.fixture
def engine(monkeypatch):
    engine = Engine()
    monkeypatch.setattr("midstream._models.local.reply.generation", engine.generation)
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
        (lambda: AGENT.run(["Look.", Image("data:image/png;base64,AAAA")]), "cannot see images"),
    ],
)
async def test_what_the_engine_cannot_do_is_refused_before_it_starts(engine, start, words):
    with pytest.raises(UsageError, match=words):
        await start()
    assert engine.prompts == []
