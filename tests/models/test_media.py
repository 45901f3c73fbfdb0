"""Documents and pictures on each wire, against requests that the providers accepted."""

import json
import re

import pytest
from models import sdk_types
from models.harness import KEY
from models.scenes import agent_on
from support.rules import strict
from support.server import MODELS, WIRES, Call, HttpError, Server
from support.shared import shared_path

from midstream import Agent, BadRequestError, Document, Image, Midstream

ROOT = shared_path("feature-recordings") / "media"
PDF = Document.from_bytes(b"%PDF-1.7")
PICTURE = Image.from_bytes(b"\xff\xd8\xff\xe0")
REMOTE = [Document("https://example.com/a.pdf", "a.pdf"), Image("https://example.com/a.png")]


async def request_with(model, prompt=(), result="Nothing."):
    async def get_file() -> object:
        """Gets the file."""
        return result

    script = strict([[Call("get_file", {}), Call("get_file", {})], "Seen."])
    with Server(script) as server:
        client = Midstream(base_url=server.url, api_key=KEY)
        await Agent(MODELS.get(model, model), client=client, gadgets=[get_file]).run(["Look.", *prompt])
    assert script.refusals == []
    return server.requests[1]


def places(value, path=()):
    """Where the base64 is: the keys that lead to it, with their neighbours and the labels on the way."""
    if isinstance(value, str):
        found = re.fullmatch(r"(data:.*,)?(<BASE64.*|JVBER.*|/9j/.*)", value)
        return {(*path, found[1])} if found else set()
    if isinstance(value, list):
        return {place for item in value for place in places(item, path)}
    if not isinstance(value, dict):
        return set()
    fields = {name.replace("_", "").lower(): item for name, item in value.items() if name != "cache_control"}
    labels = tuple(fields.get(name) for name in ("type", "role", "mediatype", "mimetype", "detail"))
    return {
        place
        for name, item in fields.items()
        for place in places(item, (*path, frozenset(fields), labels, name))
    }


@pytest.mark.parametrize("name", sorted(path.stem for path in ROOT.glob("*.json")))
async def test_media_go_where_the_provider_accepted_them(name):
    about = json.loads((ROOT / f"{name}.json").read_text(encoding="utf-8"))
    media, wire = PDF if name.endswith("pdf") else PICTURE, about["wire"].removeprefix("openai-")
    request = await request_with(wire, **{"result": media} if "result" in name else {"prompt": [media]})
    accepted = (
        about["request"].get("messages") or about["request"].get("input") or about["request"]["contents"]
    )
    assert places(request.turns) == places(accepted) != set()


@pytest.mark.parametrize("model", [*WIRES, "gemini:gemini-2.5-flash"])
@sdk_types.with_and_without
async def test_every_kind_in_a_prompt_and_in_results_fits_the_sdks_types(model, sdk):
    everything = [Document.from_bytes(b"%PDF-1.7", "bill.pdf"), PICTURE, *REMOTE]
    request = await request_with(model, everything, ["Here.", *everything])
    if sdk:
        sdk_types.check(request.wire, request.body)
    assert [request.text.count(sign) for sign in ("Here.", "JVBER", "/9j/", "/a.pdf", "/a.png")] == [
        2,
        3,
        3,
        3,
        3,
    ]


@pytest.mark.parametrize(
    ("model", "media"),
    [
        ("ollama:qwen3", PDF),
        ("groq:m", PDF),
        ("groq:openai/gpt-oss-20b", PICTURE),
        ("deepseek:deepseek-chat", PICTURE),
        ("chat", REMOTE[0]),
        ("bedrock:anthropic.claude-opus-5-5", REMOTE[1]),
    ],
)
async def test_a_model_that_cannot_take_one_is_told_so(model, media, caplog):
    request = await request_with(model, [media], media)
    assert request.text.count("this model cannot take it") == 3
    assert all("cannot take it" in result for result in request.results)
    assert media.url not in request.text.splitlines()
    assert "is told so in words" in caplog.text


async def test_mistral_and_a_router_take_a_document_by_its_address():
    mistral = await request_with("mistral:m", result=REMOTE[0])
    assert [turn["role"] for turn in mistral.turns[-3:]] == ["tool", "assistant", "user"]
    assert mistral.turns[-1]["content"][-1]["document_url"] == REMOTE[0].url
    router = await request_with("openrouter:a/b", REMOTE[:1])
    assert router.turns[0]["content"][1]["file"] == {"filename": "a.pdf", "file_data": REMOTE[0].url}


async def test_an_object_is_not_made_up_without_the_document_that_it_is_about():
    def reply(request):
        return HttpError(400) if b"JVBERi0" in request.raw else "1"

    with Server(reply) as server:
        run = agent_on(server, "anthropic").run(["The total?", Document.from_bytes(b"%PDF-1.4")], output=int)
        with pytest.raises(BadRequestError):
            await run
        assert (
            await agent_on(server, "anthropic").run("One?", history=run.result.history, output=int)
        ).object == 1


@pytest.mark.parametrize("model", ["deepseek:deepseek-chat", "ollama:qwen3:8b"])
async def test_an_object_is_not_made_up_by_a_model_or_host_that_cannot_take_the_document(model):
    with Server(["1"]) as server, pytest.raises(BadRequestError, match="cannot be sent"):
        client = Midstream(base_url=server.url, api_key=KEY)
        await Agent(model, client=client).run(["The total?", PDF], output=int)
