"""The embedded engine's grammar, run by llguidance, which is the library that the engine runs it with."""

import json
import random
from contextlib import nullcontext
from enum import Enum
from typing import Annotated, Literal

import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel, Field
from support.shared import shared_path

from midstream import Agent, Gadget, Markers, gadget
from midstream._models.local.grammar import MAX_CALLS, calls_grammar, reply_grammar
from midstream.gadgets import Workspace
from midstream.testing import ScriptedModel

BYTES = LLTokenizer("byte")


class Size(Enum):
    SMALL = "small"
    LARGE = "large"


class Part(BaseModel):
    size: Size
    inside: "Part | None" = None


def order(
    item: str,
    count: Annotated[int, Field(ge=1, le=99)],
    wrap: Literal["paper", "none at all"] | None = None,
    parts: list[Part] = (),
    urgent: bool = False,
) -> str:
    """Order something."""
    return "ordered"


def ping() -> str:
    """Take no parameters."""
    return "pong"


async def grammar_for(agent, **options):
    model = ScriptedModel(lambda request: "")
    with pytest.raises(Exception, match="output type") if options else nullcontext():
        await agent.with_model(model).run("Go.", **options)
    return reply_grammar(model.requests[0])


def admits(grammar, text):
    matcher = LLMatcher(BYTES, grammar, log_level=0)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


def babble(grammar, markers, seed):
    """A reply with calls from a writer that knows nothing, and picks any ASCII that the grammar allows."""
    chance, matcher = random.Random(seed), LLMatcher(BYTES, grammar, log_level=0)
    habits = [f"\n{markers.argument}", f"\n{markers.end}", f"\n{markers.start}", "\n", "]", "}", '"', "null"]
    written, wish = bytearray(), markers.start.encode()
    while True:
        allowed = [byte for byte, bias in enumerate(matcher.compute_logit_bias()[:127]) if bias]
        if matcher.is_accepting() and (not allowed or (not wish and chance.random() < 0.5)):
            return written.decode()
        if not wish or wish[0] not in allowed:
            wish = chance.choice(habits).encode()
        if wish[0] not in allowed or (len(written) > len(markers.start) and chance.random() < 0.05):
            wish = bytes([chance.choice([byte for byte in allowed if byte >= 32] or allowed)])
        assert matcher.consume_token(wish[0])
        written.append(wish[0])
        wish = wish[1:]


@pytest.mark.parametrize("markers", [Markers(), Markers("<call ", "<arg ", "</call>")], ids=["own", "custom"])
async def test_whatever_the_grammar_admits_is_a_call_that_runs(markers):
    agent = Agent(gadgets=[order, ping], markers=markers, max_steps=1)
    grammar, seen = await grammar_for(agent), set()
    for seed in range(60):
        reply = babble(grammar, markers, seed)
        outcomes = (await agent.with_model(ScriptedModel([reply])).run("Go.")).gadget_results
        assert {outcome.status for outcome in outcomes} == {"ok"}, reply
        seen |= {name for outcome in outcomes for name in (outcome.gadget_name, *outcome.parameters)}
    assert seen == {"order", "ping", "item", "count", "wrap", "parts", "urgent"}


CALL = "!!!GADGET_START:order\n!!!ARG:item\nnails,\nlong ones\n!!!ARG:count\n3\n!!!GADGET_END"


@pytest.mark.parametrize(
    ("text", "admitted"),
    [
        ("Just an answer!!!\nOver two lines.", True),
        (f"Let me see.\n{CALL}\n", True),
        ("\n".join([CALL] * MAX_CALLS), True),
        ("\n".join([CALL] * (MAX_CALLS + 1)), False),
        (f"{CALL}\nThe result is 7.", False),
        (CALL.replace("order", "unknown"), False),
        (CALL.replace("!!!ARG:count\n3\n", ""), False),
        (CALL.replace("\n3\n", "\nthree\n"), False),
        (CALL.removesuffix("!!!GADGET_END"), False),
        (" \n", False),
    ],
)
async def test_a_reply_is_prose_or_ends_with_whole_calls(text, admitted):
    assert admits(await grammar_for(Agent(gadgets=[order, ping])), text) == admitted


async def test_with_an_output_type_a_reply_is_its_json_or_calls():
    grammar = await grammar_for(Agent(gadgets=[order]), output=Part)
    assert admits(grammar, '{"size": "small", "inside": {"size": "large"}}')
    assert admits(grammar, CALL)
    for wrong in ('{"size": "huge"}', '{"size": "small", "colour": "red"}', "It is small."):
        assert not admits(grammar, wrong)


async def test_the_built_ins_and_outside_schemas_have_a_grammar(tmp_path):
    sets = [list(Workspace(tmp_path))]
    for line in shared_path("bfcl/cases.jsonl").read_text(encoding="utf-8").splitlines():
        sets.append(
            [
                Gadget(name=f["name"], description=f["description"], schema=f["parameters"], execute=ping)
                for f in json.loads(line)["functions"]
            ]
        )
    for gadgets in sets:
        assert LLMatcher.validate_grammar(await grammar_for(Agent(gadgets=gadgets)), BYTES) == ""
        assert {LLMatcher.validate_grammar(calls_grammar(one), BYTES) for one in gadgets} == {""}


@pytest.mark.parametrize(
    ("listed", "admitted"),
    [
        ("", True),
        ('{"name": "order", "arguments": {"item": "tea", "count": 2, "parts": [{"size": "small"}]}}', True),
        ('{"name": "ping", "arguments": {}}', False),
        ('{"name": "order", "arguments": {"item": "tea"}}', False),
        ('{"name": "order", "arguments": {"item": "tea", "count": 100}}', False),
        ('{"name": "order", "arguments": {"item": "tea", "count": 2, "colour": "red"}}', False),
    ],
)
def test_native_calls_fit_the_chosen_gadget(listed, admitted):
    assert admits(calls_grammar(gadget(order)), f"<tool_call>[{listed}]</tool_call>") == admitted


def test_a_gadget_with_no_parameters_is_given_none():
    grammar, call = calls_grammar(gadget(ping)), '<tool_call>[{"name": "ping", "arguments": %s}]</tool_call>'
    assert (admits(grammar, call % "{}"), admits(grammar, call % '{"a": 1}')) == (True, False)
