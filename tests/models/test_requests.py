"""What is sent on each wire."""

import json
import re
from typing import Literal, NotRequired

import jsonschema
import pytest
from models import sdk_types
from models.harness import ADD, attempt, connect, sent
from pydantic import BaseModel, Field, TypeAdapter
from support.server import WIRES, Call, Server, Thinking
from typing_extensions import TypedDict

from midstream import Agent, Midstream
from midstream._core.errors import UsageError
from midstream._core.media import Image
from midstream._core.messages import GadgetCall, Message, ProviderData, Text, prompt_message
from midstream._core.model import GadgetSpec, Markers
from midstream._models import schemas

PICTURE = Image.from_bytes(b"\x89PNG\r\n")


class Place(BaseModel):
    name: str = Field(min_length=2)
    kind: Literal["city"] = "city"


class Weather(BaseModel):
    place: Place = Field(description="Where.")
    degrees: int = Field(ge=-90)
    note: str | None = None
    tags: list[str] = Field(default_factory=list)


class Tree(BaseModel):
    children: list["Tree"]


class Loose(TypedDict):
    count: NotRequired[int]


WEATHER = Weather.model_json_schema()


def exchange(*calls, before=()):
    results = tuple(call.outcome("ok" if call.parameters else "error", "1") for call in calls)
    return Message("assistant", (*before, *calls)), Message("gadget", results)


def enforced(body):
    return bool(re.search("json_schema|responseJsonSchema", json.dumps(body)))


@pytest.mark.parametrize("wire", WIRES)
@sdk_types.with_and_without
async def test_a_request_with_everything_fits_the_official_sdks_types(wire, sdk):
    with Server([[Thinking("Hm."), "Adding.", Call("add", {"a": 1}), Call("add")], "Two"]) as server:
        model = connect(server, wire)
        said = (await attempt(model)).message
        prompt = prompt_message(["Look", PICTURE, Image("https://example.com/a.png")])
        messages = (prompt, said, exchange(*said.calls)[1], Message("assistant", (Text("So."),)), prompt)
        await attempt(
            model,
            messages=messages,
            system="Be brief.",
            gadgets=(ADD, GadgetSpec("tree", "Grows.", Tree.model_json_schema())),
            allow_calls=False,
            output_schema=WEATHER,
            max_tokens=9000,
            temperature=0.5,
            reasoning="low",
        )
    request = server.requests[1]
    if wire == "chat":
        assert request.turns[2].pop("reasoning_content") == "Hm."
    else:
        assert "c2lnbmVk" in request.text
    assert request.results == ["1", "1"]
    assert enforced(request.body)
    assert re.search(r"(?im)^none$", request.text)
    for words in ("Be brief.", "Adding.", "Grows.", "iVBORw0K", "https://example.com/a.png"):
        assert words in request.text
    if sdk:
        sdk_types.check(wire, request.body)
        with pytest.raises((AssertionError, ValueError), match="surprise"):
            sdk_types.check(wire, request.body | {"surprise": 1})


@pytest.mark.parametrize(
    ("wire", "fields"),
    [
        ("chat", {"model", "stream", "stream_options", "messages"}),
        ("responses", {"model", "stream", "store", "include", "input"}),
        ("anthropic", {"model", "stream", "max_tokens", "cache_control", "messages"}),
        ("gemini", {"contents"}),
    ],
)
async def test_what_is_unset_is_not_sent_and_the_block_protocol_sends_no_tools(wire, fields):
    assert set(await sent(wire)) == set(await sent(wire, gadgets=(ADD,), markers=Markers())) == fields


@pytest.mark.parametrize("wire", WIRES)
async def test_each_request_starts_with_the_bytes_of_the_one_before(wire):
    first = (prompt_message("Hello"), *exchange(GadgetCall("add", {"a": 1}, "a")))
    with Server(["One", "Two"]) as server:
        for messages in (first, first + exchange(GadgetCall("add", {"a": 2}, "b"))):
            await attempt(connect(server, wire), messages=messages, system="Be brief.", gadgets=(ADD,))
    assert server.requests[1].raw.startswith(server.requests[0].raw.removesuffix(b"]}"))


@pytest.mark.parametrize("model", [*WIRES, "mistral:small"])
async def test_foreign_ids_and_names_become_ones_that_the_provider_takes(model):
    calls = [GadgetCall("no such/gadget", {"a": 1}, id) for id in ("a b", "a_b", "é" * 3, "x" * 200)]
    text = json.dumps(await sent(model, messages=(prompt_message("Hello"), *exchange(*calls))))
    ids = re.findall(r'"(?:id|call_id|tool_call_id|tool_use_id)": "(.*?)"', text)
    assert ids[:4] == ids[4:]
    assert len(set(ids)) == 4
    assert all(re.fullmatch("[A-Za-z0-9]{9}" if "mistral" in model else "[a-z0-9_]{1,40}", id) for id in ids)
    assert set(re.findall(r'"name": "(.*?)"', text)) == {"no_such_gadget"}


@pytest.mark.parametrize("wire", WIRES)
async def test_orphaned_and_foreign_data_is_left_out_and_roles_still_alternate(wire):
    with Server([[Thinking("Hm.")], "Hi"]) as server:
        model = connect(server, wire)
        thought_only = (await attempt(model)).message
        foreign = Message("assistant", (Text("A"), ProviderData("elsewhere", {"secret": "Hm."}), Text("B")))
        hello = prompt_message("Hello")
        await attempt(model, messages=(hello, thought_only, hello, foreign, hello))
    request = server.requests[1]
    assert "Hm." not in request.text
    assert "AB" in request.text
    roles = "".join(turn["role"][0] for turn in request.turns)
    assert roles == {"responses": "uuau", "gemini": "umu"}.get(wire, "uau")


async def test_signed_reasoning_goes_back_only_to_the_provider_that_made_it():
    with Server([[Thinking("Hm."), "Hi"], "Hi"]) as server:
        said = (await attempt(connect(server, "deepseek:v4"))).message
        await attempt(
            connect(server, "groq:llama"), messages=(prompt_message("A"), said, prompt_message("B"))
        )
    assert "Hm." not in server.requests[1].text


async def test_hosts_get_what_they_demand_of_calls_made_elsewhere():
    calls = GadgetCall("add", {"a": 1}, "a"), GadgetCall("add", {"a": 2}, "b")
    messages = (prompt_message("Hello"), *exchange(*calls), prompt_message("Go on"))
    parts = (await sent("gemini", messages=messages))["contents"][1]["parts"]
    assert [part.get("thoughtSignature") for part in parts] == ["skip_thought_signature_validator", None]
    assert (await sent("deepseek:v4", messages=messages))["messages"][1]["reasoning_content"] == ""
    mistral = await sent("mistral:small", messages=messages)
    assert [turn["role"] for turn in mistral["messages"][-3:]] == ["tool", "assistant", "user"]
    assert "stream_options" not in mistral


ADAPTIVE = {"type": "adaptive", "display": "summarized"}


def thinking_config(**config):
    return {"generationConfig": {"thinkingConfig": {"includeThoughts": True, **config}}}


@pytest.mark.parametrize(
    ("model", "settings", "expected"),
    [
        ("sonnet", {"reasoning": 4000}, {"thinking": ADAPTIVE, "output_config": {"effort": "medium"}}),
        ("anthropic:claude-sonnet-5-5", {"reasoning": "none"}, {"thinking": {"type": "between_tools"}}),
        ("haiku", {"reasoning": "none"}, {"thinking": {"type": "disabled"}}),
        ("sonnet", {"temperature": 0.2}, {"temperature": None}),
        ("anthropic", {"temperature": 0}, {"temperature": 0}),
        (
            "anthropic",
            {"reasoning": "low", "temperature": 0},
            {"thinking": {"type": "enabled", "budget_tokens": 2048}, "temperature": None},
        ),
        ("anthropic:claude-sonnet-4-20250514", {"reasoning": 40_000}, {"max_tokens": 44_096}),
        ("anthropic:claude-3-haiku-20240307", {}, {"max_tokens": 4096}),
        (
            "responses",
            {"reasoning": "high", "temperature": 1},
            {"reasoning": {"effort": "high", "summary": "auto"}, "temperature": None},
        ),
        (
            "responses",
            {"reasoning": 0, "temperature": 1},
            {"reasoning": {"effort": "none"}, "temperature": 1},
        ),
        ("openai-responses:gpt-4o", {"temperature": 1}, {"include": None, "temperature": 1}),
        ("openai:o3", {"max_tokens": 5}, {"max_completion_tokens": 5, "max_tokens": None}),
        (
            "openai:gpt-oss-20b",
            {"max_tokens": 5, "reasoning": "low"},
            {"max_tokens": 5, "reasoning_effort": "low"},
        ),
        ("openrouter:a/b", {"reasoning": 2000}, {"reasoning": {"max_tokens": 2000}}),
        ("flash", {"reasoning": "low"}, thinking_config(thinkingLevel="LOW")),
        ("gemini:gemini-2.5-pro", {"reasoning": "low"}, thinking_config(thinkingBudget=2048)),
    ],
)
async def test_settings_take_the_form_that_the_model_accepts(model, settings, expected):
    body = await sent(model, **settings)
    assert {name: body.get(name) for name in expected} == expected


async def test_provider_options_merge_add_tools_and_remove_fields():
    options = {"generationConfig": {"topK": 3}, "tools": [{"googleSearch": {}}], "systemInstruction": None}
    body = await sent("gemini", system="Hi", temperature=0.5, gadgets=(ADD,), provider_options=options)
    assert body["generationConfig"] == {"temperature": 0.5, "topK": 3}
    assert [next(iter(tool)) for tool in body["tools"]] == ["functionDeclarations", "googleSearch"]
    assert "systemInstruction" not in body
    with pytest.raises(UsageError, match="provider_options"):
        await sent("chat", provider_options={"seed": object()})


@pytest.mark.parametrize("model", ["anthropic:claude-haiku-4-5", "gemini:gemini-2.5-flash"])
def test_a_misspelt_effort_does_not_become_the_largest_budget(model):
    with Server(["Hi"]) as server:
        agent = Agent(model, client=Midstream(base_url=server.url))
        with pytest.raises(UsageError, match="Did you mean 'low'"):
            agent.with_options(reasoning="lwo").run("Go").wait()
        agent.with_options(reasoning="max").run("Go").wait()
    assert b"24576" in server.requests[0].raw


@pytest.mark.parametrize(
    ("model", "alone", "beside_tools"),
    [
        *[(wire, True, True) for wire in WIRES],
        ("gemini:gemini-2.5-flash", True, False),
        ("ollama:qwen3:8b", True, False),
        ("openai:some-local-model", True, False),
        ("deepseek:v4", False, False),
        ("anthropic:claude-3-haiku-20240307", False, False),
    ],
)
async def test_a_schema_is_enforced_only_where_gadgets_can_still_be_called(model, alone, beside_tools):
    blocks = {"gadgets": (ADD,), "markers": Markers()}
    cases = ({}, {"gadgets": (ADD,)}, blocks, {**blocks, "allow_calls": False})
    bodies = [await sent(model, output_schema=WEATHER, **case) for case in cases]
    assert [enforced(body) for body in bodies] == [alone, beside_tools, False, alone]


def test_strict_schemas_allow_only_answers_that_the_original_allows():
    strict = schemas.openai_output(WEATHER)
    assert strict["required"] == ["place", "degrees", "note", "tags"]
    assert strict["properties"]["place"] == {"$ref": "#/$defs/Place"}
    assert strict["$defs"]["Place"]["additionalProperties"] is False
    assert strict["$defs"]["Place"]["properties"]["name"]["description"] == '{"minLength":2}'
    good = {"place": {"name": "Oslo", "kind": "city"}, "degrees": 1, "note": None, "tags": []}
    jsonschema.validate(good, strict)
    Weather.model_validate(good)
    assert not jsonschema.Draft202012Validator(strict).is_valid({**good, "tags": None})
    assert "minimum" not in schemas.anthropic_output(WEATHER)["properties"]["degrees"]
    assert schemas.gemini_output(WEATHER)["$defs"]["Place"]["properties"]["kind"]["enum"] == ["city"]
    assert Weather.model_json_schema() == WEATHER


@pytest.mark.parametrize(
    ("kind", "expressible"),
    [
        (list[int], [False, False, True]),
        (dict[str, int], [False, False, True]),
        (Weather | Place, [False, False, True]),
        (Tree, [True, False, False]),
        (Loose, [False, True, True]),
    ],
)
def test_what_a_strict_mode_cannot_express_is_not_enforced(kind, expressible):
    schema = TypeAdapter(kind).json_schema()
    adapters = schemas.openai_output, schemas.anthropic_output, schemas.gemini_output
    assert [adapt(schema) is not None for adapt in adapters] == expressible


def test_tool_schemas_get_a_plain_root_and_keep_fields_named_like_keywords():
    fields = {"default": {"type": "array"}, "const": {"type": "string"}}
    adapted = schemas.gemini_tool_schema({"anyOf": [{"properties": fields}]})
    assert (adapted["type"], "anyOf" in adapted) == ("object", False)
    assert adapted["properties"] == {"default": {"type": "array", "items": {}}, "const": {"type": "string"}}
