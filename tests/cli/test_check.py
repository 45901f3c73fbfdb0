"""`midstream check`, against a sound server and against servers that are each broken in one way."""

import itertools
import json
import re

import pytest
from support.server import MODELS, WIRES, Call, Cut, Gate, HttpError, Server, Thinking, Tokens, block

from midstream._cli.check import probes
from midstream._cli.check.report import check

COLOURS = ("red", "green", "blue")
GATES = {}


def until(kind):
    """The reply waits until the check has seen an event of this kind."""
    return GATES.setdefault(kind, Gate())


def provider(fault=None):
    def reply(request):
        text = request.text
        counts = Tokens(0, 0) if fault == "no usage" else Tokens(5000, 5, cached=0)
        if fault == "bad key":
            return HttpError(401, {"error": {"message": "Wrong \x1b[2J key"}})
        if "Count from" in text:
            ending = [Cut()] if fault == "cut off" else [counts]
            return ["1, 2, 3", *ending] if fault == "buffers" else ["1, 2", until("text"), ", 3", *ending]
        if "4817" in text:
            refusal = HttpError(400, {"error": {"message": "Unknown role: tool"}})
            return {"refuses results": refusal, "drops results": "Hello"}.get(fault, ["4817", counts])
        if "door_code" in text:
            native = "tools" in request.body
            if fault == "never calls" or (native and fault == "drops tools"):
                return "I have no tools."
            if native and fault == "refuses tools":
                return HttpError(400, {"error": {"message": "This model does not support tools"}})
            first, *rest = ((Call if native else block)("door_code", {"colour": one}) for one in COLOURS)
            if fault == "calls at once":
                return ["".join(block("door_code", {"colour": one}) for one in COLOURS), counts]
            return [first, counts] if fault == "one call" else [first, until("gadget_result"), *rest, counts]
        if "capital" in text:
            return ["Paris!" if fault == "no JSON" else '{"city": "Paris"}', counts]
        if "picture" in text:
            return ["Red" if fault == "blind" else "Green", counts]
        if "prime" in text:
            return ["No", counts] if fault == "no reasoning" else [Thinking("13 times 17."), "No", counts]
        return ["OK", counts if fault in ("no cache", "no usage") else Tokens(5000, 5, cached=4096)]

    return reply


@pytest.fixture
def checked(monkeypatch, capsys, tmp_path):
    def note(trial, kind):
        trial.times.setdefault(kind, []).append(next(clock))
        if gate := GATES.pop(kind, None):
            gate.open()

    GATES.clear()
    clock = itertools.count(step=0.006)
    monkeypatch.setattr(probes._Trial, "note", note)

    async def run(script, model="openai-chat:gpt-4o-mini", **flags):
        with Server(script) as server:
            for name, value in {**server.env, "XDG_CONFIG_HOME": str(tmp_path)}.items():
                monkeypatch.setenv(name, value)
            code = await check({"model": model, "as_json": True, **flags})
        report = json.loads(capsys.readouterr().out)
        assert code == (not report["ok"])
        return report["ok"], {one["name"]: one for one in report["checks"] if one["status"] != "pass"}

    return run


@pytest.mark.parametrize("wire", WIRES)
async def test_a_sound_server_passes(checked, wire):
    works, problems = await checked(provider(), MODELS[wire])
    assert (works, problems.keys() - {"cost"}) == (True, set())


@pytest.mark.parametrize(
    ("fault", "name", "status", "fix"),
    [
        ("bad key", "text streams", "fail", "its key"),
        ("cut off", "text streams", "fail", "finish reason"),
        ("buffers", "text streams", "fail", "buffering"),
        ("drops tools", "a call", "fail", 'Use protocol="blocks"'),
        ("refuses tools", "a call", "fail", 'Use protocol="blocks"'),
        ("never calls", "a call", "fail", "failed too"),
        ("one call", "parallel calls", "warn", "parallel_tool_calls"),
        ("refuses results", "second turn", "fail", "blocks"),
        ("drops results", "second turn", "fail", "blocks"),
        ("no JSON", "typed answer", "fail", "JSON Schemas"),
        ("blind", "image", "warn", "vision"),
        ("no reasoning", "reasoning", "warn", "a model that reasons"),
        ("no cache", "cache hit", "warn", "prompt cache"),
    ],
)
async def test_a_fault_is_found_alone_and_its_fix_is_named(checked, fault, name, status, fix):
    works, problems = await checked(provider(fault))
    (found,) = [one for one in problems.values() if one["status"] != "skip"]
    assert (found["name"], found["status"], works) == (name, status, status == "warn")
    assert fix in found["fix"]


async def test_the_fix_for_dropped_tools_works(checked):
    assert await checked(provider("drops tools"), protocol="blocks") == (True, {})


async def test_calls_that_come_in_one_piece_did_not_start_early(checked):
    works, problems = await checked(provider("calls at once"), protocol="blocks")
    assert (works, list(problems)) == (True, ["early start"])


async def test_an_unknown_cost_says_what_is_missing(checked):
    assert "send usage" in (await checked(provider("no usage")))[1]["cost"]["fix"]
    assert "prices=" in (await checked(provider(), "openai-chat:private"))[1]["cost"]["fix"]


@pytest.mark.real
def test_the_command_prints_a_table_and_keeps_a_servers_words_as_text(program):
    program.serve(script=provider("bad key"))
    output, _ = program.run("check", "--model", "openai-chat:m", code=1)
    assert re.fullmatch(r"openai-chat:m\n\ntext streams +fail +.*Wrong .*\n +Fix: .*\n", output)
    assert "\x1b" not in output
