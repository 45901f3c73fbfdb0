"""`recorded` and `from_history`: what is replayed, and what makes a replay fail."""

import asyncio
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import pytest
from support.server import MODELS, WIRES, Arguments, Call, Drop, Finish, HttpError, Server, Thinking, Tokens

from midstream import (
    Agent,
    BadRequestError,
    Document,
    History,
    Midstream,
    RateLimitError,
    Usage,
    UsageError,
)
from midstream.testing import ScriptedModel, override, recorded

call = ScriptedModel.call


def add(a: int, b: int) -> int:
    """Add two numbers."""
    return a + b


def wrong_add(a: int, b: int) -> int:
    """Add two numbers."""
    return a - b


wrong_add.__name__ = "add"


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.delenv("MIDSTREAM_RECORD", raising=False)
    return tmp_path / "recordings" / "test.json"


@pytest.fixture(autouse=True)
def unreached(no_provider_settings, monkeypatch):
    """Outside `provider`, no key is usable, and a request that got out would end here."""
    with Server() as server:
        for name, value in {**server.env, "GROQ_API_KEY": ""}.items():
            monkeypatch.setenv(name, "not\na key" if name.endswith("_KEY") else value)
        yield
    assert server.requests == []


@contextmanager
def provider(script):
    with Server(script) as server, pytest.MonkeyPatch.context() as patch:
        for name, value in server.env.items():
            patch.setenv(name, value)
        yield server


def twice(path, script, program, **options):
    with provider(script), recorded(path, **options):
        first = program()
    before = path.read_bytes()
    with recorded(path, **options):
        assert program() == first
    assert path.read_bytes() == before
    assert b"loopback-key" not in before
    return first


def summary(result):
    return result.text, result.usage, result.cost, [(r.invocation_id, r.text) for r in result.gadget_results]


@pytest.mark.parametrize("protocol", ["native", "blocks"])
@pytest.mark.parametrize("wire", WIRES)
def test_a_run_is_replayed_with_its_events_usage_and_cost(path, wire, protocol):
    calls = [Call("add", '{"a": 2,'), Arguments(' "b": 3}'), Call("add", {"a": 1, "b": 1})]
    blocks = ["\n!!!GADGET_START:add\n!!!ARG:a\n2\n!!!A", "RG:b\n3\n!!!GADGET_END\n"]
    first = [Thinking("Hm."), "Zoë ", "adds.", *(calls if protocol == "native" else blocks)]

    def program():
        run = Agent(MODELS[wire], gadgets=[add], protocol=protocol, max_cost=1).run("2 + 3?")
        events = [event for event in run if event.type in ("text", "thinking", "gadget_call")]
        return events, *summary(run.result)

    _, text, usage, cost, results = twice(path, [first, ["It is", " 5.", Tokens(input=900)]], program)
    assert (text, usage.input_tokens, cost > 0, results[0][1]) == ("It is 5.", 910, True, "5")
    assert path.read_text(encoding="utf-8").count('"2 + 3?"') == 1
    assert "Zoë adds." in path.read_text(encoding="utf-8")


def test_sub_agents_may_ask_in_another_order(path):
    order, turns = [], {}

    async def wait(name: str) -> str:
        """Wait for one's turn."""
        if name != order[0]:
            await turns.setdefault(name, asyncio.Event()).wait()
        return name

    def reply(request):
        if request.wire == "anthropic":
            return "All done." if request.results else [Call("ask", {"task": f"Be {n}"}) for n in "ab"]
        name = re.search(r"Be (\w)", request.text)[1]
        return f"I am {name}." if request.results else Call("wait", {"name": name})

    async def program(first, second):
        order[:], _ = [first], turns.clear()
        child = Agent(MODELS["gemini"], gadgets=[wait]).as_gadget(name="ask")
        run = Agent("haiku", gadgets=[child]).run("Go")
        async for event in run:
            if event.type == "gadget_result":
                turns.setdefault(second, asyncio.Event()).set()
        return summary(run.result)

    orders = iter(["ab", "ba"])
    *_, results = twice(path, reply, lambda: asyncio.run(program(*next(orders))))
    assert [text for _, text in results] == ["I am a.", "I am b."]


def test_hand_offs_fall_backs_and_summaries_are_replayed(path):
    def reply(request):
        if request.wire == "anthropic":
            return HttpError(529, headers={"retry-after": "0"})
        return {"responses": Call("billing", {}), "gemini": "Paid.", "chat": "They spoke."}[request.wire]

    def program():
        billing = Agent(MODELS["gemini"]).as_handoff(name="billing")
        fallbacks = ["groq:has-no-key", MODELS["responses"]]
        result = Agent("haiku", fallbacks=fallbacks, gadgets=[billing]).run("Pay").wait()
        turns = [{"role": role, "content": "word " * 500} for role in ("user", "assistant") * 9]
        agent = Agent("haiku", summarize=MODELS["chat"], context_window=8_000)
        short = asyncio.run(agent.compact(History.from_messages(turns)))
        return summary(result), any("They spoke." in message.text for message in short.messages)

    (text, *_), summarised = twice(path, reply, program)
    assert (text, summarised) == ("Paid.", True)


@pytest.mark.parametrize("ending", [Drop(), Finish("length")])
def test_a_reply_that_breaks_after_a_call_goes_the_same_way(path, ending):
    def program():
        return summary(Agent("haiku", gadgets=[add]).run("Go").wait())

    *_, results = twice(path, [[Call("add", {"a": 2, "b": 3}), "And", ending], "It is 5."], program)
    assert results[0][1] == "5"


def test_a_failure_is_replayed_whole(path):
    def program():
        with pytest.raises(BadRequestError) as raised:
            Agent("haiku").run("Go").wait()
        return str(raised.value), raised.value.status, raised.value.request_id

    assert twice(path, [HttpError(400)], program)[1:] == (400, "req_0")


def test_a_replay_waits_for_no_retry_and_no_rate_limit(path):
    with recorded(path):
        Agent(ScriptedModel([RateLimitError("Slow.", retry_after=0), "Hi."])).run("Go").wait()
    path.write_text(path.read_text().replace('"retry_after": 0', '"retry_after": 299'))
    with recorded(path):
        run = Agent(ScriptedModel([]), client=Midstream(rate_limit=0.1)).run("Go")
        assert [(e.delay, e.error.retry_after) for e in run if e.type == "retry"] == [(0, 299)]


def test_a_cancelled_reply_is_replayed_as_far_as_it_got(path):
    def program():
        run = Agent(ScriptedModel([["Well", asyncio.Event()]])).run("Go")
        for event in run:
            if event.type == "text":
                run.cancel()
        return run.result.stop_reason, run.result.text

    assert twice(path, [], program) == ("cancelled", "Well")


def test_equal_requests_keep_their_order_and_other_threads_are_covered(path):
    def program():
        with ThreadPoolExecutor(1) as pool:
            return list(pool.map(lambda prompt: Agent().run(prompt).wait().text, "aaba"))

    assert twice(path, list("1234"), program) == list("1234")


def test_what_override_answers_is_recorded(path):
    with recorded(path), override(ScriptedModel([["Hi.", Usage(3, 4)]])):
        first = Agent("haiku").run("Go").wait()
    with recorded(path):
        assert summary(Agent("haiku").run("Go").wait()) == summary(first)


def test_no_key_is_stored(path):
    key = "made-up-key-0123456789"
    options = {
        "api_key": "made-up-one",
        "tools": [{"url": "https://u:made-up@h/?t=made-up", "max_tokens": 7}],
    }

    def program(server_url):
        client = Midstream(base_url=server_url, api_key=key)
        return (
            Agent("haiku", client=client, provider_options={"x": options}).run(f"Is {key} mine?").wait().text
        )

    with Server([[key[:9], key[9:], " is."]]) as server, recorded(path):
        program(server.url)
    assert "made-up" not in path.read_text()
    with recorded(path):
        assert program(server.url) == "[key] is."


def adder(model="haiku", prompt="2 + 3?", **options):
    options = {"gadgets": [add], "system_prompt": "Be exact.\nBe brief.\n", **options}
    return Agent(model, **options).run([prompt, Document.from_bytes(b"%PDF-" + bytes(99_999))]).wait()


@pytest.fixture
def sums(path):
    with provider([Call("add", {"a": 2, "b": 3}), "It is 5."]), recorded(path):
        adder()
    assert path.stat().st_size < 4_000
    return path


@pytest.mark.parametrize(
    ("change", "shown"),
    [
        ({"prompt": "2 + 4?"}, r'-\s+"2 \+ 3\?",\n\+\s+"2 \+ 4\?"'),
        ({"system_prompt": "Be exact.\nBe kind.\n"}, r'-\s+"Be brief.*\n\+\s+"Be kind'),
        ({"gadgets": [wrong_add]}, r'-\s+"ok": "5"\n\+\s+"ok": "-1"'),
        ({"gadgets": []}, r'-\s+"name": "add"'),
        ({"temperature": 0}, r'\+\s+"temperature": 0'),
        ({"model": "opus"}, "'opus' is not in .* 'haiku'"),
        ({"max_steps": 1}, "1 of the requests .* went unsent"),
    ],
)
def test_a_changed_agent_fails_with_the_difference(sums, change, shown):
    with pytest.raises(AssertionError, match=shown), recorded(sums):
        adder(**change)


def test_a_request_too_many_fails_even_if_the_program_swallows_it(sums):
    def program():
        adder()
        with suppress(Exception):
            adder()

    with pytest.raises(AssertionError, match="more often"), recorded(sums):
        program()


def test_a_changed_sub_agent_fails_the_run(path):
    def program(system_prompt):
        child = Agent("opus", system_prompt=system_prompt).as_gadget(name="child")
        Agent("haiku", gadgets=[child]).run("Go").wait()
        ended.append(system_prompt)

    ended = []
    twice(path, [Call("child", {"task": "Look"}), "Found.", "Done."], lambda: program("Old."))
    with pytest.raises(AssertionError, match=r'\+\s+"system": "New."'), recorded(path):
        program("New.")
    assert "New." not in ended


def test_ignored_text_may_differ(path):
    twice(path, ["Late."], lambda: Agent("haiku").run(f"It is {time.time_ns()}.").wait().text, ignore=r"\d+")
    with pytest.raises(UsageError, match="regular expressions"), recorded(path, ignore=["("]):
        pass


def test_recording_afresh_replaces_the_file_only_if_the_block_succeeds(sums, monkeypatch):
    before = sums.read_bytes()
    monkeypatch.setenv("MIDSTREAM_RECORD", "1")
    with provider(["Six.", HttpError(404), "Seven."]):
        with pytest.raises(BadRequestError, match="Nothing was recorded"), recorded(sums):
            [adder(), adder()]
        assert sums.read_bytes() == before
        with recorded(sums):
            adder()
    assert ("Seven." in sums.read_text(), list(sums.parent.iterdir())) == (True, [sums])


def test_recording_can_be_forbidden(path, monkeypatch):
    monkeypatch.setenv("MIDSTREAM_RECORD", "0")
    with pytest.raises(AssertionError, match="no recording"), recorded(path):
        adder()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_that_was_edited_and_saved_another_way_replays(sums, encoding):
    text = json.dumps(json.loads(sums.read_text().replace("It is 5.", "Five!")), indent=4, sort_keys=True)
    sums.write_text(text, encoding=encoding, newline="\r\n")
    with recorded(sums):
        assert adder().text == "Five!"


@pytest.mark.parametrize("text", ["", "[]", "<<<<<<< HEAD", '{"version": 2}', '{"version": 1, "models": 3}'])
def test_a_damaged_file_is_refused_and_kept(tmp_path, text):
    (path := tmp_path / "bad.json").write_text(text)
    with pytest.raises(UsageError, match=r"bad\.json is damaged"), recorded(path):
        pass
    assert path.read_text() == text


@pytest.mark.parametrize("protocol", ["native", "blocks"])
def test_from_history_passes_only_the_same_prompts_and_results(protocol):
    model = ScriptedModel([call("add", {"a": 2, "b": 3}), "It is 5."])
    history = Agent(model, gadgets=[add]).run("2 + 3?").wait().history

    def replay(prompt, gadgets, **options):
        model = ScriptedModel.from_history(history, **options)
        return Agent(model, gadgets=gadgets, protocol=protocol).run(prompt).wait().text

    assert replay("2 + 3?", [add]) == replay("7 + 3?", [add], ignore=r"\d \+") == "It is 5."
    for prompt, gadgets in [("Other.", [add]), ("2 + 3?", [wrong_add]), ("2 + 3?", [])]:
        with pytest.raises(AssertionError, match="no longer matches"):
            replay(prompt, gadgets)
