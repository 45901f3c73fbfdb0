"""The embedded engine with real weights: SmolLM2's 360M model, and once the default model."""

import asyncio
import json
import secrets
import shutil
from pathlib import Path
from typing import Literal

import pytest
from models.hub import Hub
from models.test_llama_cpp import stock, worked_turns
from pydantic import BaseModel

from midstream import Agent, ContextTooLongError, History
from midstream._models.local import engine
from midstream.gadgets import Workspace

pytestmark = [pytest.mark.real, pytest.mark.timeout(1200)]

SMALL = "HuggingFaceTB/SmolLM2-360M-Instruct"


@pytest.fixture(scope="module", autouse=True)
def own_cache(tmp_path_factory):
    """Conversions and kept prompts are made afresh. Downloads are not."""
    from huggingface_hub import constants

    folder = tmp_path_factory.mktemp("cache")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_CACHE", constants.HF_HUB_CACHE)
        patch.setenv("XDG_CACHE_HOME", str(folder))
        yield
    while engine._engines:
        engine._engines.popitem()[1].close()
    shutil.rmtree(folder)


def copy_of(repository, folder, file, **changes):
    from huggingface_hub import snapshot_download

    source = Path(snapshot_download(repository, allow_patterns=["*.json", "*.safetensors"]))
    for path in source.iterdir():
        if path.name != file:
            (folder / path.name).symlink_to(path)
    (folder / file).write_text(json.dumps(json.loads((source / file).read_bytes()) | changes), "utf-8")
    return folder


@pytest.fixture
def agent():
    return Agent(f"local:{SMALL}", max_tokens=60)


@pytest.mark.parametrize("model", [f"local:{SMALL}", "local"], ids=["small, in blocks", "default, in passes"])
async def test_the_model_reports_a_value_that_only_a_file_holds(tmp_path, model):
    code = str(1000 + secrets.randbelow(9000))
    (tmp_path / "locker.txt").write_text(f"locker code: {code}\n", encoding="utf-8")
    agent = Agent(model, gadgets=[Workspace(tmp_path).ReadFile], max_tokens=100, max_steps=3)
    result = await agent.run("Read locker.txt and tell me the locker code.")
    assert result.gadget_results[0].parameters["file_path"] == "locker.txt"
    assert (result.stop_reason, code in result.text) == ("done", True), result.text


async def test_a_gguf_repository_makes_native_calls_with_its_own_template(tmp_path, monkeypatch):
    from midstream._models.local.convert import convert

    template = Path(__file__).with_name("tools.jinja").read_text(encoding="utf-8")
    folder = copy_of(SMALL, tmp_path, "tokenizer_config.json", chat_template=template)
    convert(folder, tmp_path / "m.gguf", lambda *_: None)
    with Hub({"acme/m-GGUF": {"m-Q8_0.gguf": (tmp_path / "m.gguf").read_bytes()}}) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        agent = Agent("local:acme/m-GGUF:Q8_0", gadgets=[stock], max_tokens=80, max_steps=3)
        run = agent.run("How many ladders are in stock?", history=History(tuple(worked_turns())))
        kinds = {event.type async for event in run}
    result = run.result
    assert [(one.parameters, one.result) for one in result.gadget_results] == [({"item": "ladders"}, "4817")]
    assert ("4817" in result.text.replace(",", ""), "thinking" in kinds) == (True, False)
    assert result.steps[1].usage.cached_input_tokens >= result.steps[0].usage.input_tokens


class Animal(BaseModel):
    kind: Literal["mammal", "bird", "fish"]
    has_wings: bool


async def test_an_object_streams_and_fits_its_type_at_once(agent):
    events = [event async for event in agent.run("Describe a horse.", output=Animal)]
    kinds = [event.type for event in events]
    assert isinstance(events[-1].result.object, Animal)
    assert (kinds.count("object") > 1, "retry" in kinds) == (True, False)


async def test_runs_at_once_each_get_their_own_reply(agent):
    options = {"top_p": 0.9, "top_k": 5, "min_p": 0.1, "repetition_penalty": 1.0}
    agent = agent.with_options(provider_options=options | {"frequency_penalty": 0.0, "presence_penalty": 0.0})
    capitals = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome"}
    results = await asyncio.gather(
        *(agent.run(f"What is the capital of {name}? Be brief.") for name in capitals)
    )
    assert [city in one.text for city, one in zip(capitals.values(), results, strict=True)] == [True] * 3


async def test_a_prompt_past_the_window_is_refused(agent):
    with pytest.raises(ContextTooLongError, match="8,192"):
        await agent.run("word " * 9000)
