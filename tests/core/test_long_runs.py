"""Context and cost."""

import subprocess
import sys

import pytest
from support.runs import Probe, assert_continuable, call, events_of, scripted, told, types
from support.server import MODELS, Call, HttpError, Server, Tokens

from midstream import Agent, ContextTooLongError, Midstream, Prices, StreamInterrupted, Usage, UsageError

TOO_LONG = {"error": {"code": "context_length_exceeded", "message": "The maximum context length is passed."}}


def page(size: int = 2_000) -> str:
    return "HEAD" + "x" * size + "TAIL"


async def test_an_oversized_result_is_cut_to_its_head_and_tail():
    agent = scripted(call("page", {"size": 5_000_000}), "Done", gadgets=[page])
    text = (await agent.run("Go")).gadget_results[0].result
    assert (text[:4], text[-4:]) == ("HEAD", "TAIL")
    assert "characters were cut" in text
    assert len(told(agent)) < 201_000


async def test_a_task_that_opens_with_a_note_outlasts_compaction():
    task = "[Note: I am in a hurry] Read every page."
    agent = scripted(*[call("page")] * 40, "Done", gadgets=[page], context_window=3_000, max_steps=50)
    events = await events_of(agent.run(task))
    assert any(event.steps_removed for event in events if event.type == "compaction")
    assert task in told(agent)


@pytest.mark.parametrize("known_window", [32_000, None])
async def test_500_steps_fit_a_32000_token_window(known_window):
    def provider(request):
        if len(request.raw) // 4 > 32_000:
            return HttpError(400, TOO_LONG)
        accepted.append(request.raw)
        return [Call("page", {}), Tokens(input=len(request.raw) // 4)] if len(accepted) <= 500 else "Done"

    accepted = []
    with Server(provider) as server:
        client = Midstream(base_url=server.url)
        options = {"system_prompt": "The rules.", "max_steps": 501, "context_window": known_window}
        run = Agent("openai-chat:unlisted", client=client, gadgets=[page], **options).run("The task.")
        compactions = types(await events_of(run), "compaction")
    assert (run.result.text, len(run.result.gadget_results)) == ("Done", 500)
    assert len(server.requests) - len(accepted) == (0 if known_window else 1)
    assert 1 < len(compactions) < 30
    last = server.requests[-1]
    assert "The rules." in last.text
    assert "The task." in last.text
    assert last.results[-3:] == [page()] * 3
    assert_continuable(run.result.history)


async def test_a_prompt_that_is_refused_though_cut_small_is_not_cut_again():
    too_long = ContextTooLongError("Too long.")
    agent = scripted(*[call("page")] * 8, too_long, too_long, gadgets=[page])
    with pytest.raises(ContextTooLongError):
        await agent.run("Go")
    assert len(agent.model.requests) == 10
    assert len(told(agent)) < len(told(agent, -2)) / 2


async def test_a_prompt_that_cannot_be_shortened_fails_at_once():
    agent = scripted(ContextTooLongError("Too long."))
    with pytest.raises(ContextTooLongError):
        await agent.run("Go " * 10_000)
    assert len(agent.model.requests) == 1


async def test_cost_counts_cached_tokens_and_failed_attempts():
    failed = [Usage(1_000_000, 0), StreamInterrupted("Broke.", retry_after=0)]
    answered = ["Done", Usage(3_000_000, 1_000_000, cached_input_tokens=2_000_000)]
    result = await scripted(failed, answered, prices=Prices(input=2, output=10, cached_input=0.5)).run("Go")
    assert (result.usage.input_tokens, result.cost) == (4_000_000, 2 + 2 + 1 + 10)


async def test_an_unknown_cost_is_none():
    assert (await scripted(["No price", Usage(5, 5)]).run("Go")).cost is None
    assert (await scripted("No usage", prices=Prices(1, 1)).run("Go")).cost is None


@pytest.mark.parametrize("model", [*MODELS.values(), "groq:llama-3.3-70b-versatile"])
async def test_the_price_library_knows_hosted_models(model):
    with Server([["Done", Tokens(input=1_000, output=1_000)]]) as server:
        result = await Agent(model, client=Midstream(base_url=server.url)).run("Go")
    assert 0.0001 < result.cost < 0.1


async def test_max_cost_stops_between_steps():
    reply = [call("work", {"tag": "a"}), Usage(1_000_000, 0)]
    result = await scripted(*[reply] * 9, gadgets=[Probe().gadget], prices=Prices(1, 1), max_cost=2.5).run(
        "Go"
    )
    assert (result.stop_reason, result.cost, len(result.gadget_results)) == ("max_cost", 3, 3)
    assert_continuable(result.history)


async def test_max_cost_with_no_price_is_refused_up_front():
    agent = scripted("Never asked", max_cost=1)
    with pytest.raises(UsageError, match="prices="):
        await agent.run("Go")
    assert agent.model.requests == []


def test_a_plain_run_imports_no_heavy_library():
    program = """
import sys, midstream
from midstream.testing import ScriptedModel
midstream.Agent(ScriptedModel(["Hi"])).run("Go").wait()
heavy = "aiohttp genai_prices rich typer prompt_toolkit jsonschema chardet"
heavy += " opentelemetry xllamacpp mcp temporalio"
print([name for name in heavy.split() if name in sys.modules])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
