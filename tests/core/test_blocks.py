"""The block format, through an agent."""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import BaseModel
from support.runs import call, events_of, scripted
from support.strategies import json_values, pieces_of

from midstream import Gadget, Markers, UsageError

START, ARG, END = "!!!GADGET_START:", "!!!ARG:", "!!!GADGET_END"
FRAGMENTS = [
    START,
    ARG,
    END,
    "\n",
    "\n",
    "\n",
    "\r\n",
    "\\",
    "!",
    "!!!",
    "f",
    "text",
    " ",
    ":",
    "é",
    "007",
    '"',
    "null",
]
tricky_text = st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join)


class Options(BaseModel):
    tags: list[str] = []
    depth: int | None = None


def f(
    text: str = "", count: int = 0, flag: bool = False, note: str | None = "", options: Options | None = None
):
    return "ok"


async def read(*chunks, gadget=f, **options):
    events = await events_of(scripted(list(chunks), "", gadgets=[gadget], **options).run("Go"))
    text = "".join(event.content for event in events if event.type == "text")
    return text, [event.call for event in events if event.type == "gadget_call"]


@pytest.mark.parametrize(
    ("body", "parameters"),
    [
        (f"{ARG}text\n007\n{ARG}count\n007\n", {"text": "007", "count": 7}),
        (f"{ARG}text\n\n  two\nlines \n\n", {"text": "\n  two\nlines \n"}),
        (f"{ARG}text\n", {"text": ""}),
        (f"{ARG}text\ntrue\n{ARG}flag\nTrue\n", {"text": "true", "flag": True}),
        (f'{ARG}text\n"quoted"\n{ARG}note\nnull\n', {"text": '"quoted"', "note": None}),
        (f"{ARG}text\n\\{END}\n mid {END}\n\\n\n", {"text": f"{END}\n mid {END}\n\\n"}),
        (
            f"{ARG}options/tags/0\n1\n{ARG}options/tags/1\nb\n{ARG}options/depth\n2\n",
            {"options": {"tags": ["1", "b"], "depth": 2}},
        ),
        (f'{ARG}options/tags\n["a"]\n', {"options": {"tags": ["a"]}}),
        (f"{ARG}options\n{{}}\n", {"options": {}}),
    ],
)
async def test_the_schema_decides_what_a_value_is(body, parameters):
    text, [written] = await read(f"Before\n{START}f\n{body}{END}\nAfter")
    assert (text, written.parameters) == ("Before\nAfter", parameters)


async def test_crlf_around_markers_follows_the_header():
    _, [crlf] = await read(f"{START}f:a\r\n{ARG}text\r\none\r\ntwo\r\n{END}\r\n")
    _, [lf] = await read(f"{START}f:a\n{ARG}text\none\r\n{END}\n")
    assert (crlf.invocation_id, crlf.parameters, lf.parameters) == (
        "a",
        {"text": "one\r\ntwo"},
        {"text": "one\r"},
    )


async def test_a_start_marker_closes_the_block_before_it():
    _, calls = await read(f"{START}f:a\n{ARG}text\none\n{START}f:b:a\n")
    assert [(c.parameters, c.dependencies) for c in calls] == [({"text": "one"}, ()), ({}, ("a",))]


async def test_a_marker_counts_only_at_the_start_of_a_line():
    assert await read(f"Write {START}f to call.\n{END}") == (f"Write {START}f to call.\n{END}", [])


async def test_the_markers_can_be_changed():
    markers = Markers(start="<call>", argument="<arg>", end="</call>")
    text, [written] = await read(f"{START}f\n<call>f\n<arg>count\n3\n</call>", markers=markers)
    assert (text, written.parameters) == (f"{START}f\n", {"count": 3})
    with pytest.raises(UsageError, match="distinct"):
        Markers(start="<", argument="<arg>")


@settings(max_examples=200)
@given(
    st.lists(st.sampled_from([*FRAGMENTS, f"\n{START}f\n", f"\n{ARG}text\n"]), max_size=16).map("".join),
    st.data(),
)
def test_a_reply_reads_the_same_wherever_it_is_split(reply, data):
    assert asyncio.run(read(*data.draw(pieces_of(reply)))) == asyncio.run(read(reply))


@settings(max_examples=120)
@given(
    st.fixed_dictionaries(
        {},
        optional={
            "text": tricky_text | st.text(),
            "note": st.none() | tricky_text,
            "any": json_values(tricky_text),
        },
    )
)
def test_any_parameters_survive_being_written_as_a_block(parameters):
    properties = {"text": {"type": "string"}, "note": {"type": ["string", "null"]}, "any": {}}
    gadget = Gadget(name="f", schema={"properties": properties}, execute=lambda **_: "ok")

    async def written_and_read():
        agent = scripted(call("f", parameters), "", gadgets=[gadget])
        await agent.run("Go")
        return await read(agent.model.requests[1].messages[1].text, gadget=gadget)

    _, [again] = asyncio.run(written_and_read())
    assert again.parameters == parameters
