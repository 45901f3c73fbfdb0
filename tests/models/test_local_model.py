"""The embedded engine with real weights: SmolLM2-360M-Instruct, and once the default model."""

import asyncio
import os
import secrets
import select
import signal
import socket
import subprocess
import sys
from pathlib import Path
from typing import Literal

import pytest
from pydantic import BaseModel

from midstream import Agent, ContextTooLongError, ModelError, UsageError
from midstream._models.local import engine
from midstream.gadgets import Workspace

pytestmark = [
    pytest.mark.real,
    pytest.mark.timeout(900),
    pytest.mark.skipif(sys.platform != "linux", reason="it watches processes as Linux does"),
]

REPOSITORY = "HuggingFaceTB/SmolLM2-360M-Instruct"
AGENT = Agent(f"local:{REPOSITORY}", max_tokens=100, max_steps=3)


@pytest.mark.parametrize("model", [AGENT.model, "local"], ids=["small, in blocks", "default, in passes"])
async def test_the_model_reports_a_value_that_only_a_file_holds(tmp_path, model):
    code = str(1000 + secrets.randbelow(9000))
    (tmp_path / "locker.txt").write_text(f"locker code: {code}\n", encoding="utf-8")
    agent = AGENT.with_gadgets(Workspace(tmp_path).ReadFile).with_model(model)
    result = await agent.run("Read locker.txt and tell me the locker code.")
    assert result.gadget_results[0].parameters["file_path"] == "locker.txt"
    assert (result.stop_reason, code in result.text) == ("done", True), result.text


class Animal(BaseModel):
    name: str
    legs: int
    kind: Literal["mammal", "bird", "fish"]


async def test_an_object_streams_and_fits_its_type_at_once():
    events = [event async for event in AGENT.run("Describe a horse.", output=Animal)]
    kinds = [event.type for event in events]
    assert isinstance(events[-1].result.object, Animal)
    assert (kinds.count("object") > 1, "retry" in kinds) == (True, False)


def worker_id():
    return engine._engines[os.getpid(), REPOSITORY]._process.pid


async def test_cancelling_stops_generation():
    run = AGENT.with_options(max_tokens=4000).run("Count from 1 to 1000, in words.")
    async for event in run:
        if event.type == "text":
            run.cancel()
    assert run.result.stop_reason == "cancelled"
    # Listen in its place. A reply that went on would send a token for each of the next one's.
    late, worker = [], engine._engines[os.getpid(), REPOSITORY]
    cancelled = next(engine._ids) - 1
    worker.listeners[cancelled] = late.append
    try:
        following = await AGENT.with_options(max_tokens=40).run("Tell a long story.")
    finally:
        del worker.listeners[cancelled]
    assert (following.stop_reason, len(late) < 10) == ("length", True)


async def test_runs_at_once_each_get_their_own_reply():
    capitals = {"France": "Paris", "Japan": "Tokyo", "Italy": "Rome"}
    questions = [f"What is the capital of {country}? Be brief." for country in capitals]
    answers = await asyncio.gather(*map(AGENT.ask_and_collect, questions))
    assert [city in answer for city, answer in zip(capitals.values(), answers, strict=True)] == [True] * 3


async def test_an_engine_that_dies_is_an_error_and_the_next_run_loads_it_again():
    killed = None
    with pytest.raises(ModelError, match="If memory ran out"):
        async for event in AGENT.with_options(max_tokens=4000).run("Count from 1 to 1000, in words."):
            if event.type == "text" and not killed:
                os.kill(killed := worker_id(), signal.SIGKILL)
    assert await AGENT.ask_and_collect("Say hello.")
    assert worker_id() != killed


async def test_a_new_process_takes_over_before_kept_prompts_fill_the_memory():
    agent = AGENT.with_options(system_prompt="word " * 900, max_tokens=1)
    await agent.run("Hello.")
    first = os.pidfd_open(worker_id())
    reused = []
    for number in range(20):
        reused.append((await agent.run(f"Say {number}.")).usage.cached_input_tokens > 900)
    assert reused.count(False) in (1, 2)  # the first reply of each new process
    assert select.select([first], [], [], 60)[0] == [first]
    os.close(first)


async def test_a_prompt_past_the_window_is_refused():
    with pytest.raises(ContextTooLongError, match="8,192"):
        await AGENT.run("word " * 9000)


async def test_a_gguf_file_runs(tmp_path):
    from huggingface_hub import snapshot_download
    from models.gguf_file import convert

    folder = snapshot_download(REPOSITORY, allow_patterns=["*.json", "*.safetensors"])
    convert(Path(folder), tmp_path / "model.gguf")
    agent = AGENT.with_model(f"local:{tmp_path / 'model.gguf'}")
    assert "Paris" in await agent.ask_and_collect("What is the capital of France?")


async def test_a_folder_with_no_model_says_what_it_lacks(tmp_path):
    with pytest.raises(UsageError, match=r"holds no model: it has no config\.json"):
        await Agent(f"local:{tmp_path}").run("Hello.")


def command_line(tmp_path, **env):
    return subprocess.run(
        [Path(sys.executable).with_name("midstream"), "complete", "--model", f"local:{REPOSITORY}", "Hello."],
        env={**os.environ, "HF_HUB_CACHE": str(tmp_path / "hub"), "XDG_CONFIG_HOME": str(tmp_path), **env},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        check=False,
    )


def test_the_first_run_states_the_size_of_its_download(tmp_path):
    done = command_line(tmp_path)
    assert (done.returncode, bool(done.stdout.strip())) == (0, True), done.stderr
    assert f"Downloading {REPOSITORY} (0.7 GB)" in done.stderr


def test_a_failed_download_names_the_cause_and_the_fix(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        done = command_line(tmp_path, HF_ENDPOINT=f"http://127.0.0.1:{closed.getsockname()[1]}", NO_PROXY="*")
    assert done.returncode == 1
    assert f"Could not download {REPOSITORY}" in done.stderr
    assert "Traceback" not in done.stderr
