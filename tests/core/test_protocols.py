"""The call protocols and the habits of open models, with no run: deltas in, items out."""

import json

import pytest

from midstream import (
    CallDelta,
    LimitExceeded,
    Markers,
    ModelError,
    ModelInfo,
    Request,
    Stop,
    ThinkingDelta,
    gadget,
)
from midstream._protocols.items import CallClosed, Retracted
from midstream._protocols.reader import ReplyReader


@gadget
def send(to: str, copies: int = 1) -> str: ...


@gadget
def look(folder: str = ".") -> str: ...


@gadget
def now() -> str: ...


GADGETS = {one.name: one for one in (send, look, now)}
SAM = '{"name": "send", "arguments": {"to": "sam"}}'
TO_SAM = [("send", {"to": "sam"})]


class Reading:
    def __init__(self, *deltas, blocks=False, stop="done", schema=None, model="m", system=""):
        markers = Markers() if blocks else None
        request = Request(
            model=ModelInfo(model) if isinstance(model, str) else model,
            messages=(),
            system=system,
            markers=markers,
            output_schema=schema,
        )
        self.reader = ReplyReader(request, GADGETS, lambda: self.text)
        self.text = self.thinking = ""
        self.calls, self.refused = [], []
        for delta in deltas:
            self._take(self.reader.feed, [delta])
        if stop:
            self._take(self.reader.feed, [Stop(stop)])
            self._take(self.reader.finish)
        self.problem = self.reader.problem

    def _take(self, step, *given):
        step(*given, items := [])
        for item in items:
            match item:
                case str():
                    self.text += item
                case ThinkingDelta():
                    self.thinking += item.text
                case Retracted():
                    self.text = ""
                case CallClosed():
                    (self.refused if item.problem else self.calls).append((item.call.name, item.parameters))


def at_every_split(text, **options):
    splits = [[text], list(text), *([text[:at], text[at:]] for at in range(1, len(text)))]
    readings = [Reading(*pieces, **options) for pieces in splits]
    outcomes = {repr((r.text, r.thinking, r.calls, r.problem)) for r in readings}
    assert len(outcomes) == 1, outcomes
    return readings[0]


@pytest.mark.parametrize("blocks", [False, True])
@pytest.mark.parametrize(
    ("reply", "thinking", "text"),
    [
        ("<think>a < b</think>\n\nHello.", "a < b", "Hello."),
        ("\n<think>\n\n</think>\n\nHi", "\n\n", "Hi"),
        ("<thinking>hm</thinking>\nHi", "hm", "Hi"),
        ("[THINK]hm[/THINK]Hi", "hm", "Hi"),
        ("<think>one</think>Hi\n<think>two</think>there", "onetwo", "Hi\nthere"),
        ("I should greet.\n</think>\n\nHello.", "I should greet.\n", "Hello."),
        ("I should greet.</think>Hello.", "I should greet.", "Hello."),
        (
            f"<think>\n<tool_call>{SAM}</tool_call>\n!!!GADGET_START:now\n</think>No.",
            f"\n<tool_call>{SAM}</tool_call>\n!!!GADGET_START:now\n",
            "No.",
        ),
    ],
)
def test_reasoning_in_tags_is_neither_an_answer_nor_a_call(reply, thinking, text, blocks):
    reading = at_every_split(reply, blocks=blocks)
    assert (reading.thinking, reading.text, reading.calls, reading.problem) == (thinking, text, [], None)


@pytest.mark.parametrize(
    "reply",
    [
        "Models write <think>like this</think> first.",
        "It ends with `</think>`\nand goes on.",
        "It ends with </think> and goes on.",
        "So:\n```\n<think>x</think>\n```\nDone",
        '{"tag": "a</think>b"}',
        "<thin>\n<b>\n[1]\n``",
        "  indented\n\n",
        "Strip the closing tag (</think>) first, and **</think>** too.",
        "It ends with </think>\nand goes on.",
        "So:\n~~~\n<think>\n~~~\nDone",
        '{"a": "say \\"hi</think>there"}',
        "Qwen wraps calls in <tool_call> tags, see [1]",
        "<tool_call> opens a call, and it ends with </tool_call> after that.",
        f'{{"plan": [{SAM}]}}',
        "print(1)",
        f"A call looks like `<tool_call>{SAM}</tool_call>`",
        f"The server expects <tool_call>{SAM}</tool_call> in the output.",
        f"For example:\n```\n<tool_call>\n{SAM}\n</tool_call>\n```",
        f"The log says:\n> <tool_call>{SAM}</tool_call>",
        f"It wrote {SAM} and failed.",
        f"Let me show you:\n```json\n{SAM}\n```",
        '{"name": "send"}',
        '{"name": "look", "why": "It lists files"}',
        '{"name": "Sam", "arguments": {"for": 1}}',
        '{"name": "send", "description": "A gadget", "parameters": {}}',
        json.dumps({"example": f"<tool_call>{SAM}</tool_call>"}),
    ],
)
def test_what_prose_only_quotes_stays_prose(reply):
    reading = at_every_split(reply)
    assert (reading.text, reading.thinking, reading.calls, reading.problem) == (reply, "", [], None)


def test_a_tag_after_prose_that_never_closes_is_prose():
    reply = "Two tags matter.\n<think> opens the reasoning.\nThat is all."
    assert at_every_split(reply).text == reply


def test_thinking_tags_that_the_prompt_asks_for_stay_in_the_text():
    reply = "<thinking>\nhm\n</thinking>\nHi"
    assert at_every_split(reply, system="Reason in <thinking> tags.").text == reply


def block_to(name):
    return f"!!!GADGET_START:send\n!!!ARG:to\n{name}\n!!!GADGET_END\n"


def test_reasoning_with_no_opening_tag_is_taken_back_before_the_first_call_starts():
    native = Reading("Send it.</thi", "nk>\nOn it.", opens(0, '{"to": "sam"}', "send"), stop=None)
    blocks = at_every_split(f"Send it.</think>\nOn it.\n{block_to('sam')}", blocks=True, stop=None)
    for reading in native, blocks:
        assert (reading.thinking, reading.text.strip(), reading.calls) == ("Send it.", "On it.", TO_SAM)


@pytest.mark.parametrize(("rest", "text", "calls"), [("No.", "No.", []), (block_to("sam"), "", TO_SAM)])
def test_a_block_drafted_in_reasoning_with_no_opening_tag_never_runs(rest, text, calls):
    reply = f"Maybe:\n{block_to('al')}Or not.\n</think>\n{rest}"
    for reading in Reading(*reply, blocks=True, model="DeepSeek-R1"), Reading(reply, blocks=True):
        assert (reading.text, reading.calls, reading.problem) == (text, calls, None)


def test_a_reasoning_models_blocks_wait_only_while_its_reasoning_is_unaccounted_for():
    options = {"blocks": True, "model": "qwq"}
    assert Reading(block_to("sam"), stop=None, **options).calls == []
    assert Reading(block_to("a.</think>"), **options).calls == [("send", {"to": "a.</think>"})]
    for start in ThinkingDelta("Hm."), "Hm.</think>\n", "<think>Hm.</think>":
        assert Reading(start, block_to("sam"), stop=None, **options).calls == TO_SAM


def test_an_unknown_models_blocks_wait_until_a_whole_reply_has_shown_how_it_reasons():
    plain, reasoner = ModelInfo("m", "openai"), ModelInfo("m", "openai")
    reply = f"I could:\n{block_to('sam')}"

    def starts_early(model):
        return Reading(*reply, blocks=True, model=model, stop=None).calls == TO_SAM

    assert [starts_early(plain), starts_early(ModelInfo("anthropic/claude-5", "openrouter"))] == [False, True]
    assert Reading(*reply, blocks=True, model=plain, stop="length").calls == []
    assert Reading(*reply, blocks=True, model=plain).calls == TO_SAM
    assert Reading(*reply, "No.</think>Hi", blocks=True, model=reasoner).calls == []
    assert Reading("Hi", blocks=True, model=reasoner).text == "Hi"
    assert [starts_early(plain), starts_early(reasoner)] == [True, False]


def test_a_draft_that_was_let_go_fails_the_reply_and_is_the_last():
    model, reply = ModelInfo("m", "openai"), f"{block_to('al')}Or not.\n</think>\n{block_to('sam')}"
    with pytest.raises(ModelError, match="reasoning parser"):
        Reading(*reply, blocks=True, model=model)
    assert Reading(*reply, blocks=True, model=model).calls == TO_SAM
    assert Reading(*f"{block_to('sam')}It ends with `</think>`.", blocks=True).calls == TO_SAM


def test_tags_in_a_blocks_value_are_its_data():
    value = "<think>\n```\n<tool_call>"
    reading = at_every_split(
        f"!!!GADGET_START:send\n!!!ARG:to\n{value}\n!!!GADGET_END\n<think>x</think>", blocks=True
    )
    assert (reading.calls, reading.thinking) == ([("send", {"to": value})], "x")


@pytest.mark.parametrize(
    ("reply", "calls"),
    [
        (f"<tool_call>\n{SAM}\n</tool_call>", TO_SAM),
        (f"<think>Send it.</think>\n<tool_call>{SAM}", TO_SAM),
        (
            f"<tool_call>{SAM}</tool_call>\n<tool_call>{SAM.replace('sam', 'al')}</tool_call>",
            [*TO_SAM, ("send", {"to": "al"})],
        ),
        (SAM, TO_SAM),
        (f"[TOOL_CALLS][{SAM}]", TO_SAM),
        ('<|python_tag|>{"type": "function", "name": "send", "parameters": {"to": "sam"}}', TO_SAM),
        ('{"function": {"name": "send", "arguments": "{\\"to\\": \\"sam\\"}"}}', TO_SAM),
        ('<function=send>{"to": "sam"}</function>', TO_SAM),
        (
            "<function=send>\n<parameter=to>\n007\n</parameter>\n<parameter=copies>\n2\n</parameter>\n</function>\n</tool_call>",
            [("send", {"to": "007", "copies": 2})],
        ),
    ],
)
def test_a_reply_that_is_only_a_leaked_call_is_that_call(reply, calls):
    reading = at_every_split(reply)
    assert (reading.calls, reading.text, reading.problem) == (calls, "", None)


@pytest.mark.parametrize(
    "reply",
    [
        f"I will send it.\n<tool_call>{SAM}</tool_call>",
        f"I will send it. <tool_call>{SAM}</tool_call>",
        f"I will send it.\n{SAM}",
        f"I will send it. {SAM}",
        f"I will send it.\n{SAM}\nIt has been sent.",
        f"<tool_call>{SAM}</tool_call>\nIt has been sent.",
        f"{SAM}\nIt has been sent.",
        f"```json\n{SAM}\n```",
        f"<tool_call>{SAM[:-3]}",
        SAM[:-1],
        "On it:\n" + json.dumps(json.loads(SAM), indent=4),
        '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>',
        '<invoke name="send"><parameter name="to">sam</parameter></invoke>',
        f"Let me see. <tool_call>{SAM}</tool_call> One moment.",
        f"```json\r\n{SAM}\r\n```",
        f'{{"tool_calls": [{{"type": "function", "function": {SAM}}}]}}',
        '{"tool_name": "functions.send", "parameters": {"to": "sam"}}',
        SAM.replace('"', "'"),
        '[send(to="sam")]',
        'send{"to": "sam"}',
        "<send><to>sam</to></send>",
        f"<TOOLCALL>[{SAM}]</TOOLCALL>",
        f"[TOOL_REQUEST]{SAM}[END_TOOL_REQUEST]",
        f"<|action_start|><|plugin|>{SAM}<|action_end|>",
        f"I'll send it now:\n```json\n{SAM}\n```",
        '<tool_call name="send">{"to": "sam"}</tool_call>',
        'commentary to=functions.send json{"to": "sam"}',
        'Action: send\nAction Input: {"to": "sam"}',
        '{"name": "send", "to": "sam"}',
        '{"send": {"to": "sam"}}',
        '{"name": "now"}',
        'On it.\n```tool_code\nsend(to="sam")\n```',
        "<think>Only this.</think>",
        "<think>Never closed",
    ],
)
def test_a_doubtful_reply_is_no_answer_and_runs_nothing(reply):
    reading = at_every_split(reply)
    assert (bool(reading.problem), reading.calls) == (True, [])


def test_a_leaked_call_that_was_cut_off_never_runs():
    assert Reading(f"<tool_call>{SAM}", stop="length").calls == []


def test_an_output_type_may_look_like_a_call():
    schema = {"type": "object", "properties": {"name": {}, "arguments": {}}}
    reading = Reading(SAM, schema=schema)
    assert (reading.text, reading.calls, reading.problem) == (SAM, [], None)


def opens(index, arguments, name="look", id="a"):
    return CallDelta(index, arguments, name, id)


DOCS, SRC = '{"folder": "docs"}', '{"folder": "src"}'


@pytest.mark.parametrize(
    ("deltas", "run", "refused"),
    [
        ([opens(0, "{}"), CallDelta(0, DOCS[:5]), CallDelta(0, DOCS[5:])], ["docs"], []),
        ([opens(0, "{}" + DOCS)], ["docs"], []),
        ([opens(0, "{ }"), CallDelta(0, DOCS)], ["docs"], []),
        ([opens(0, "{}"), CallDelta(0, json.dumps(DOCS))], ["docs"], []),
        ([opens(0, "{}"), CallDelta(0, DOCS[1:])], [], [None]),
        ([opens(0, "{}"), opens(1, DOCS)], ["docs"], []),
        ([opens(0, ""), opens(1, DOCS)], ["docs"], []),
        (
            [opens(0, "{}"), opens(1, "{}", id="b"), CallDelta(0, DOCS), CallDelta(1, SRC)],
            ["docs", "src"],
            [],
        ),
        ([opens(0, "{}"), opens(1, SRC, id="b")], [None, "src"], []),
        ([opens(0, DOCS), CallDelta(0, "{}")], ["docs"], []),
        ([opens(0, DOCS + DOCS)], ["docs"], []),
        ([opens(0, DOCS + "}")], ["docs"], []),
        ([opens(0, f"{DOCS}\n{SRC}")], ["docs"], ["src"]),
        ([opens(0, DOCS), opens(1, DOCS.replace(" ", ""))], ["docs"], []),
        ([opens(0, DOCS), opens(1, SRC), opens(2, DOCS)], ["docs", "src"], []),
        ([opens(0, DOCS), opens(1, DOCS, id="b")], ["docs", "docs"], []),
        ([opens(0, DOCS, id=""), opens(1, DOCS, id="")], ["docs", "docs"], []),
        ([opens(0, json.dumps(DOCS))], ["docs"], []),
    ],
)
def test_each_call_of_an_odd_stream_comes_once_with_what_was_meant(deltas, run, refused):
    reading = Reading(*deltas)
    assert [parameters.get("folder") for _, parameters in reading.calls] == run
    assert [parameters.get("folder") for _, parameters in reading.refused] == refused


def test_only_an_empty_object_that_could_be_filled_waits():
    assert Reading(opens(0, "{}"), stop=None).calls == []
    assert Reading(opens(0, "{}"), stop="length").calls == []
    assert Reading(opens(0, "{}"), "So", stop=None).calls == [("look", {})]
    assert Reading(opens(0, "{}", "now"), stop=None).calls == [("now", {})]


def test_repeats_and_what_follows_a_closed_call_count_toward_the_limits():
    with pytest.raises(LimitExceeded, match="calls in one reply"):
        Reading(opens(0, DOCS * 5_000))
    with pytest.raises(LimitExceeded, match="characters"):
        Reading(opens(0, DOCS), *[CallDelta(0, "x" * 1_000_000)] * 65)
