"""Results that are too long to send, and `ReadResult`."""

import re
from dataclasses import replace

import pytest
from support.rules import strict
from support.runs import call, events_of, scripted, told, types
from support.server import MODELS, WIRES, Call, Server

from midstream import Agent, GadgetError, History, Hook, Image, Midstream, gadget
from midstream._core.excerpts import MAX_KEPT_CHARACTERS, shorten
from midstream.testing import ScriptedModel

LOG = "".join(f"line {n}: {'the key is 4711' if n == 15_000 else 'all is well'}\n" for n in range(30_000))
FETCH = call("log", id="a")
SEARCH = call("ReadResult", {"id": "a", "pattern": "key is"})


def log() -> str:
    return LOG


def page() -> str:
    return "x" * 3_000


async def read(text, **parameters):
    reading = call("ReadResult", {"id": "a", **parameters})
    agent = scripted(FETCH, reading, "Done", gadgets=[gadget(lambda: text, name="log")])
    return (await agent.run("Go")).gadget_results[1].text


@pytest.mark.parametrize("wire", WIRES)
async def test_it_is_offered_once_a_result_is_cut(wire):
    def provider(request):
        if request.number == 2:
            id = re.search(r'ReadResult\(id="(.*?)"', request.text)[1]
            return [Call("ReadResult", {"id": id, "pattern": "key"})]
        return [[Call("page", {})], [Call("log", {})], None, "Done"][request.number]

    with Server(strict(provider)) as server:
        await Agent(MODELS[wire], client=Midstream(base_url=server.url), gadgets=[log, page]).run("Go")
    assert ["ReadResult" in request.text for request in server.requests] == [False, False, True, True]
    assert "4711" not in server.requests[2].text
    assert server.requests[3].results[-1] == f"{LOG.index('line 15000')}: line 15000: the key is 4711"


@pytest.mark.parametrize("window", [4_000, None])
@pytest.mark.parametrize("line_end", ["\n", "é"])
async def test_the_pages_from_where_the_cut_starts_make_up_the_rest(window, line_end):
    text = LOG[: 20_000 if window else 220_000].replace("\n", line_end)

    def reader(request):
        if len(request.messages) == 1:
            return FETCH
        start = re.search(r"start=(\d+)", request.messages[-1].results[0].text)
        return call("ReadResult", {"id": "a", "start": int(start[1])}) if start else "Done"

    model, gadgets = ScriptedModel(reader, protocol="native"), [gadget(lambda: text, name="log")]
    cut, *pages = (await Agent(model, gadgets=gadgets, context_window=window).run("Go")).gadget_results
    assert len(cut.text) <= (window or 200_000)
    assert "".join(result.text.partition("\n[")[0] for result in (cut, *pages)) == text


async def test_a_search_goes_on_where_it_stopped():
    first = await read(LOG, pattern=r"^line \d*0:")
    start = int(re.search(r"start=(\d+)", first)[1])
    second = await read(LOG, pattern=r"^line \d*0:", start=start)
    numbers = [int(number) for number in re.findall(r"line (\d+)", first + second)]
    assert numbers == list(range(0, 10 * len(numbers), 10))


async def test_a_search_shows_each_match_in_one_long_line():
    found = await read("x" * 150_000 + "KEY1" + "x" * 198 + "KEY2" + "x" * 150_000 + "KEY3", pattern=r"KEY\d")
    assert (set(re.findall(r"KEY\d", found)), len(found) < 1_500) == ({"KEY1", "KEY2", "KEY3"}, True)


@pytest.mark.parametrize(
    ("parameters", "words"),
    [
        ({"id": "b"}, "The latest that were cut: a."),
        ({"start": -1}, "start must be from 0 to"),
        ({"start": 10**30}, "start must be from 0 to"),
        ({"pattern": "("}, "not valid"),
        ({"pattern": "((a{999}){999}){999}"}, "too large"),
        ({"pattern": "zebra"}, "No match"),
        ({"pattern": "z*"}, "There are more"),
    ],
)
async def test_a_bad_call_is_told_what_to_do(parameters, words):
    assert words in await read(LOG, **parameters)


async def test_a_pattern_that_would_never_end_is_stopped(monkeypatch):
    monkeypatch.setattr("midstream._engine.context.read_result._SEARCH_SECONDS", 0.05)
    assert "Use a simpler pattern" in await read("a" * 300_000 + "!", pattern=r"(a|aa)+$")


async def test_past_the_limit_the_middle_is_lost_and_that_is_said():
    text = "a" * MAX_KEPT_CHARACTERS + "b" * 1_000
    assert "characters were cut here to fit" in await read(text, start=MAX_KEPT_CHARACTERS // 2 - 500)


async def test_an_error_is_kept_too():
    def log() -> str:
        raise GadgetError(LOG)

    assert "4711" in (await scripted(FETCH, SEARCH, "Done", gadgets=[log]).run("Go")).gadget_results[1].text


@pytest.mark.parametrize("summarize", [False, ScriptedModel(lambda request: "Pages.")])
@pytest.mark.parametrize("picture", [False, True])
async def test_it_is_read_in_a_later_turn_after_many_compactions(summarize, picture):
    fetch = gadget(lambda: [LOG, Image.from_bytes(b"\x89PNG....")] if picture else LOG, name="log")
    options = {"gadgets": [fetch, page], "context_window": 4_000, "summarize": summarize}
    run = scripted(FETCH, *[call("page")] * 60, "Done", max_steps=70, **options).run("Go")
    assert len(types(await events_of(run), "compaction")) > 2
    history = History.from_json(run.result.history.to_json())
    result = await scripted(SEARCH, "Done", **options).run("The key?", history=history)
    assert "4711" in result.gadget_results[0].text


async def test_a_result_that_only_compaction_cut_can_be_read():
    history = (
        await scripted(call("page", id="a"), *[call("page")] * 8, "Done", gadgets=[page]).run("Go")
    ).history
    agent = scripted(call("ReadResult", {"id": "a"}), "Done", gadgets=[page])
    result = await agent.run("Again", history=await agent.compact(history))
    assert 'ReadResult(id="a"' in told(agent, 0)
    assert result.gadget_results[0].text.startswith(page())


@pytest.mark.parametrize(
    "change", [lambda r, text: r.with_text(text), lambda r, text: replace(r, result=text)]
)
async def test_what_a_hook_redacts_is_not_kept(change):
    class Redact(Hook):
        def after_call(self, result):
            return (
                change(result, result.text.replace("4711", "****")) if result.gadget_name == "log" else None
            )

    result = await scripted(FETCH, SEARCH, "Done", gadgets=[log], hooks=[Redact()]).run("Go")
    assert result.gadget_results[1].text.endswith("the key is ****")
    assert "key is 4711" not in result.history.to_json()


async def test_what_a_program_took_out_of_a_history_is_not_read():
    *before, cut, answer = (await scripted(FETCH, "Done", gadgets=[log]).run("Go")).history.messages
    hidden = replace(cut, parts=(replace(cut.results[0], result="Hidden."),))
    result = await scripted(SEARCH, "Done").run("The key?", history=History((*before, hidden, answer)))
    assert result.gadget_results[0].text == "[No match.]"


async def test_a_programs_own_gadget_keeps_the_name():
    own = gadget(lambda: "mine", name="ReadResult")
    result = await scripted(FETCH, call("ReadResult"), "Done", gadgets=[log, own]).run("Go")
    assert result.gadget_results[1].text == "mine"


def test_shorten():
    text = "0123456789" * 10
    assert (shorten(text, 100), shorten(text, 5), shorten(text, 5, keep_end=True)) == (text, "0123…", "01…89")
    assert shorten(text, 60, lambda start, count: f"[{start}+{count}]") == text[:52] + "[52+48]"


async def test_a_call_of_it_can_wait_in_a_pause():
    gadgets = [log, gadget(page, needs_approval=True, exclusive=True)]
    paused = await scripted(FETCH, [call("page", id="p"), SEARCH], gadgets=gadgets).run("Go")
    history = History.from_json(paused.history.to_json())
    done = await scripted("Done", gadgets=gadgets).run(history=history, answers={"p": True})
    assert "4711" in done.gadget_results[-1].text


async def test_it_is_offered_in_the_very_request_that_compaction_shortened():
    agent = scripted(
        *[call("page")] * 24, "Done", gadgets=[page], max_steps=30, context_window=20_000, native=True
    )
    await agent.run("Go")
    cut = [any(r.whole for m in request.messages for r in m.results) for request in agent.model.requests]
    assert cut == [request.gadgets[-1].name == "ReadResult" for request in agent.model.requests]
    assert any(cut)


async def test_what_a_hook_keeps_out_of_requests_is_not_read():
    class Hide(Hook):
        def before_request(self, request):
            def hidden(part):
                return part.with_text("Hidden.") if part.type == "gadget_result" else part

            return replace(
                request, messages=tuple(replace(m, parts=(*map(hidden, m.parts),)) for m in request.messages)
            )

    result = await scripted(FETCH, SEARCH, "Done", gadgets=[log], hooks=[Hide()]).run("Go")
    assert result.gadget_results[1].text == "[No match.]"
