"""An agent against a server that we did not write: llama.cpp's, with SmolLM2-360M-Instruct."""

import shutil
import socket
import subprocess
import time
from contextlib import suppress
from http.client import HTTPConnection
from pathlib import Path

import pytest
from pydantic import BaseModel
from support.shared import missing

from midstream import Agent, ContextTooLongError, GadgetCall, History, Message, Midstream, Text
from midstream._models.local.weights import locate

pytestmark = [pytest.mark.real, pytest.mark.timeout(600)]


@pytest.fixture(scope="module")
def agent():
    program = shutil.which("llama-server") or missing("llama-server, of llama.cpp, is not on PATH")
    model = locate("HuggingFaceTB/SmolLM2-360M-Instruct", lambda *_: None)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [program, "--model", model, "--host", "127.0.0.1", "--port", str(port), "--ctx-size", "2048"]
    command += ["--threads", "1", "--parallel", "1"]
    command += ["--jinja", "--chat-template-file", Path(__file__).with_name("tools.jinja")]
    with subprocess.Popen(command) as server:
        try:
            while not is_ready(port):
                assert server.poll() is None, "llama-server ended before it was ready"
                time.sleep(0.1)
            client = Midstream(base_url=f"http://127.0.0.1:{port}", api_key="none")
            yield Agent("openai:smollm2", client=client, temperature=0, max_tokens=80, max_steps=3)
        finally:
            server.kill()


def is_ready(port):
    connection = HTTPConnection("127.0.0.1", port, timeout=5)
    with suppress(OSError):
        connection.request("GET", "/health")
        with connection.getresponse() as response:
            connection.close()
            return response.status == 200
    connection.close()
    return False


def stock(item: str) -> str:
    """How many of an item are in stock."""
    return {"nails": "310", "hammers": "12", "ladders": "4817"}[item]


def worked_turns():
    """A model this small calls a gadget only after it has seen it done."""
    for item in ("nails", "hammers"):
        call = GadgetCall("stock", {"item": item}, item)
        yield Message("user", (Text(f"How many {item} are in stock?"),))
        yield Message("assistant", (call,))
        yield Message("gadget", (call.outcome("ok", stock(item)),))
        yield Message("assistant", (Text(f"There are {stock(item)} {item}."),))


@pytest.mark.parametrize("protocol", ["native", "blocks"])
async def test_the_model_calls_a_gadget_and_answers_from_its_result(agent, protocol):
    agent = agent.with_gadgets(stock).with_options(protocol=protocol)
    result = await agent.run("How many ladders are in stock?", history=History(tuple(worked_turns())))
    assert [(one.parameters, one.result) for one in result.gadget_results] == [({"item": "ladders"}, "4817")]
    assert (result.stop_reason, "4817" in result.text.replace(",", "")) == ("done", True)
    assert result.steps[1].usage.cached_input_tokens >= result.steps[0].usage.input_tokens > 0


class Capital(BaseModel):
    city: str


async def test_the_server_takes_an_output_schema(agent):
    assert (await agent.run("What is the capital of France?", output=Capital)).object == Capital(city="Paris")


async def test_the_token_limit_and_a_full_window_are_reported(agent):
    assert (await agent.with_options(max_tokens=3).run("Tell a long story.")).stop_reason == "length"
    with pytest.raises(ContextTooLongError, match="context"):
        await agent.run("word " * 3000)
