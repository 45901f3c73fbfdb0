"""Streams that no recording shows. These are written by hand, from the SDKs' types and the vendors' docs."""

import contextlib
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st
from models.harness import answer
from models.scenes import agent_on
from support.server import WIRES, Call, Cut, Drop, Finish, RawReply, Server, Stall, Thinking, Tokens
from support.wires import sse

from midstream._core import errors
from midstream._core.usage import Usage
from midstream._models.decoding import EventReader

DONE = b"data: [DONE]\n\n"


def chunk(**delta):
    return sse({"choices": [{"delta": delta}]})


def fragment(arguments, name=None, **fields):
    return {"function": {"name": name, "arguments": arguments}, **fields}


ODD_LINES = [
    ": ping",
    "event: other",
    "event: error",
    "data: [DONE]",
    "data: 5",
    'data: {"a":',
    "data: 1}",
    'data: {"a": "\\ud83d"}',
    'data: {"a": "\\ude00"}',
    'data:{"b": 1}',
    "stray",
    "",
]


@given(
    st.lists(st.tuples(st.integers(0, 40), st.lists(st.sampled_from(ODD_LINES), max_size=3)), max_size=4),
    st.sampled_from(["", "event: delta\n"]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_a_long_read_gives_the_events_of_many_short_ones(runs, name, newline):
    event = f'{name}data: {{"text": "{"x" * 200}"}}\n\n'
    text = "".join(event * count + "".join(f"{line}\n" for line in odd) for count, odd in runs) + event * 21
    data = text.replace("\n", newline).encode()

    def read(size):
        reader, events = EventReader(), []
        with contextlib.suppress(errors.ModelError):
            for start in range(0, len(data), size):
                events += reader.feed(data[start : start + size])
        return events, reader.stray

    assert read(len(data)) == read(1_000)


@pytest.mark.parametrize("wire", WIRES)
@pytest.mark.parametrize("ending", ["done", "length", "refusal"])
async def test_endings_and_usage_mean_the_same_on_every_wire(wire, ending):
    reply = await answer(
        wire, [Thinking("Hm."), "Hi", Tokens(100, 20, cached=60, reasoning=7), Finish(ending)]
    )
    assert (reply.thinking, reply.text, reply.stop) == ("Hm.", "Hi", ending)
    assert reply.usage == Usage(100, 20, cached_input_tokens=60, reasoning_tokens=7)


@pytest.mark.parametrize(
    ("wire", "ending"),
    [("chat", "error"), ("anthropic", "schema_enforcement_failed"), ("gemini", "MALFORMED_FUNCTION_CALL")],
)
async def test_an_ending_that_leaves_no_answer_is_retryable(wire, ending):
    reply = await answer(wire, ["Hi", Finish(ending)])
    assert (reply.text, reply.stop, reply.error.retryable) == ("Hi", None, True)


async def test_a_paused_turn_asks_to_continue_and_a_blocked_prompt_is_a_refusal():
    assert (await answer("anthropic", ["Hi", Finish("pause_turn")])).stop == "continue"
    assert (
        await answer("gemini", RawReply(sse({"promptFeedback": {"blockReason": "OTHER"}})))
    ).stop == "refusal"


@pytest.mark.parametrize("wire", WIRES)
@pytest.mark.parametrize("fault", [Drop(), Stall()])
async def test_a_connection_lost_after_the_ending_is_no_error(wire, fault):
    reply = await answer(wire, ["Hi", Finish(), fault], idle_timeout=0.2)
    assert (reply.text, reply.stop, reply.error) == ("Hi", "done", None)


async def test_geminis_stop_is_withdrawn_when_more_follows():
    reply = await answer("gemini", ["One", Finish(), "Two", Cut()])
    assert (reply.text, reply.stop, type(reply.error)) == ("OneTwo", None, errors.StreamInterrupted)
    half = await answer("gemini", ["One", Finish(), b'data: {"candidates": [{"con', Cut()])
    assert (half.stop, type(half.error)) == (None, errors.StreamInterrupted)


async def test_usage_that_cannot_be_read_is_a_typed_error():
    reply = await answer("chat", RawReply([chunk(content="Hi"), sse({"usage": "many"}), DONE]))
    assert (reply.text, type(reply.error)) == ("Hi", errors.ModelError)


@pytest.mark.parametrize("wire", ["responses", "anthropic"])
async def test_an_empty_call_is_closed_only_once_later_content_proves_it_whole(wire):
    reply = await answer(wire, [Call("first"), Call("second"), Finish("length")])
    assert [arguments for _, _, arguments in reply.calls] == ["{}", ""]


A, B = '{"a":1}', '{"a":2}'


async def ran(*fragments, closing=()):
    """The `a` of each call that ran, which is 0 by default. Each fragment is an event of its own."""
    values = []

    async def f(a: int = 0):
        values.append(a)

    ending = sse({"choices": [{"finish_reason": "tool_calls", "message": {"tool_calls": closing}}]})
    with Server([RawReply([*(chunk(tool_calls=[one]) for one in fragments), ending, DONE]), "Ok"]) as server:
        result = await agent_on(server, "chat", "native", f, max_retries=0).run("Hello")
    assert [one.status for one in result.gadget_results] == ["ok"] * len(values)
    return values


def pieces(*texts, **fields):
    """One call's fragments. A field is the same in all, or a list with a value for each."""
    columns = {
        key: value if isinstance(value, list) else [value] * len(texts) for key, value in fields.items()
    }
    return [fragment(text, **{key: one[at] for key, one in columns.items()}) for at, text in enumerate(texts)]


TWO_CALLS = {
    "interleaved": pieces("", "", B, A, name=["f", "f", None, None], index=[0, 1, 1, 0]),
    "interleaved by id": pieces("", "", B, A, name=["f", "f", None, None], id=[*"xyyx"]),
    "one index": pieces(A, B, name="f", index=0, id=[*"xy"]),
    "no index and no id": pieces(A, B, name="f"),
    "one id": pieces("", A, "", B, name=["f", None] * 2, id=["x", None] * 2),
    "name repeated": pieces(A[:3], A[3:], "", B, name="f", index=[0, 0, 0, 7]),
    "call repeated": pieces(A, A, A, B, name="f", index=[0, 0, 0, 1], id=["x", "x", None, None]),
    "late name, object arguments": pieces(A, "", {"a": 2}, name=[None, "f", "f"], index=[0, 0, 1]),
    "late id": pieces("", "", A, B, name="f", index=[0, 0, 0, 1], id=[None, *"xxy"]),
    "new ids": pieces("", A[:3], A[3:], "", B, name="f", index=[0, 0, 0, 0, 1], id=[*"vwxyz"]),
    "new ids and no index": pieces("", A[:3], A[3:], "", "", B, name="f", id=[*"uvwxyz"]),
    "new ids and one name": pieces("", A, "", B, name=["f", None] * 2, id=[*"wxyz"]),
    "new indexes": pieces("", A[:3], A[3:], "", B, name=["f", None, None, "f", None], index=[*range(5)]),
    "new indexes and one id": pieces("", A, "", B, name=["f", None] * 2, index=[*range(4)], id=[*"xxyy"]),
}


@pytest.mark.parametrize("case", TWO_CALLS)
async def test_calls_stay_apart_however_a_host_numbers_them(case):
    assert await ran(*TWO_CALLS[case]) == [1, 2]


async def test_a_call_that_never_gets_a_name_fails_the_reply():
    with pytest.raises(errors.ModelError, match="no name"):
        await ran(*pieces("", A, name=["f", None], index=[0, 1], id=[*"xy"]))


HELLO = b'{"choices": [{"delta": {"content": "Hello"}}]}'


@pytest.mark.parametrize(
    "body",
    [
        b"\xef\xbb\xbfdata:" + HELLO + b"\r\rdata:[DONE]",
        b"data: " + HELLO + b"\n" + DONE,
        b'data: {"choices":\r\ndata: [{"delta": {"content": "Hello"}}]}\r\n\r\n' + DONE,
        b": hi\nid: 1\nretry: 5\nnew: field\n\ndata:\n\ndata: ping\n\ndata: {}\n\ndata: "
        + HELLO
        + b"\n\n"
        + DONE,
    ],
    ids=["BOM and CR", "no blank line", "data on two lines", "unknown fields and events"],
)
async def test_every_way_to_frame_events_is_read(body):
    for pieces in (body, [bytes([byte]) for byte in body]):
        reply = await answer("chat", RawReply(pieces))
        assert (reply.text, reply.stop) == ("Hello", "done")


async def test_a_character_split_between_two_events_is_joined():
    halves = [
        b"data: %b\n\n" % json.dumps({"choices": [{"delta": {"content": half}}]}).encode()
        for half in ("a\ud83d", "\ude00b", "\udc00")
    ]
    assert (await answer("chat", RawReply([*halves, DONE]))).text == "a\U0001f600b\ufffd"


@pytest.mark.parametrize(
    "failure",
    [
        b'{\n  "error": {\n    "code": 503,\n    "message": "Too busy"\n  }\n}\n',
        b'event: error\ndata: {"message": "Too busy"}\n\n',
        b"event: error\ndata: Too busy\n\n",
        b'error: {"code": 500, "message": "Too busy"}\n\n',
    ],
)
@pytest.mark.parametrize("wire", WIRES)
async def test_an_error_in_any_form_ends_the_stream_after_what_came_before(wire, failure):
    reply = await answer(wire, ["Hi", failure, Cut()])
    assert (reply.text, type(reply.error)) == ("Hi", errors.OverloadedError)
    assert "Too busy" in str(reply.error)


@pytest.mark.parametrize(
    "rest",
    [
        [fragment(A[:3], index=0), fragment(A[3:], index=0)],
        [fragment(A[:3], "f", index=0), fragment(A[3:], "f", index=0)],
        [fragment("", "f", index=0, id="x"), fragment(A, index=0)],
        [fragment(A, "f", index=0, id="x"), fragment(A, "f", index=0, id="x")],
    ],
)
async def test_an_empty_object_and_the_real_arguments_stay_one_call(rest):
    assert await ran(fragment({}, "f", index=0, id="x"), *rest) == [1]


@pytest.mark.parametrize("streamed", [None, "", "{}", "null", A])
@pytest.mark.parametrize("ids", ["xy", "vw"])
async def test_chats_closing_message_gives_only_what_was_not_streamed(streamed, ids):
    start = [] if streamed is None else [fragment(streamed, "f", index=0, id="x")]
    assert await ran(*start, closing=pieces(A, B, name="f", id=[*ids])) == [1, 2]


@pytest.mark.parametrize("streamed", ["", "{}", A[:3], A])
@pytest.mark.parametrize("whole_from", range(3))
async def test_arguments_in_responses_closing_events_are_given_once(streamed, whole_from):
    def item(id, place):
        return {
            "type": "function_call",
            "name": "f",
            "call_id": id,
            "arguments": A if place >= whole_from else "",
        }

    events = []
    for index, id in enumerate("xy"):
        events += [
            {"type": f"response.{kind}", "output_index": index, **fields}
            for kind, fields in {
                "output_item.added": {"item": item(id, -1)},
                "function_call_arguments.delta": {"delta": streamed},
                "function_call_arguments.done": {"arguments": item(id, 0)["arguments"]},
                "output_item.done": {"item": item(id, 1)},
            }.items()
        ]
    events.append({"type": "response.completed", "response": {"output": [item(id, 2) for id in "xyz"]}})
    reply = await answer("responses", RawReply([*map(sse, events)]))
    whole = "{}" + A if streamed == "{}" else A
    assert reply.calls == [("x", "f", whole), ("y", "f", whole), ("z", "f", A)]


PIECE = "x" * 1_000
UNENDING = {
    "signatures": ("anthropic", [Thinking("a", PIECE)] * 20),
    "encrypted reasoning": ("responses", [Thinking("a", PIECE)] * 20),
    "thought signatures": ("gemini", [Thinking("a", PIECE), "b"] * 20),
    "reasoning details": ("chat", [chunk(reasoning_details=[{"data": PIECE}])] * 20),
    "thinking": ("chat", [Thinking(PIECE)] * 20),
    "a call with no name": ("chat", [chunk(tool_calls=[fragment(PIECE, index=0)])] * 20),
    "sources": ("chat", [chunk(annotations=[{"url_citation": {"url": PIECE}}])] * 20),
    "a block that stays open": (
        "anthropic",
        [sse({"type": "content_block_start", "index": 0, "content_block": {"type": "server_tool_use"}})]
        + [sse({"type": "content_block_delta", "index": 0, "delta": {"partial_json": PIECE}})] * 20,
    ),
    "commentary": (
        "responses",
        [sse({"type": "response.output_item.added", "item": {"type": "message", "phase": "commentary"}})]
        + [sse({"type": "response.output_text.delta", "delta": PIECE})] * 20,
    ),
}


@pytest.mark.parametrize("kind", UNENDING)
async def test_the_limit_on_a_reply_covers_all_that_a_decoder_holds_or_gives(kind, monkeypatch):
    monkeypatch.setattr("midstream._models.decoding.MAX_REPLY_CHARACTERS", 10_000)
    monkeypatch.setattr("midstream._protocols.reader.MAX_REPLY_CHARACTERS", 10_000)
    wire, reply = UNENDING[kind]
    with Server([reply]) as server, pytest.raises(errors.LimitExceeded, match="10,000 characters"):
        await agent_on(server, wire).run("Hello")
