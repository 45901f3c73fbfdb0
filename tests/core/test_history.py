"""Stored histories. A file in `stored/` is never changed: every later release must open it."""

import json
import pickle
from pathlib import Path

import pytest
from support.runs import scripted, statuses, told

from midstream import Document, History, HistoryError, Image, LimitExceeded, UsageError, gadget
from midstream.gadgets import AskUser

V1 = (Path(__file__).parent / "stored" / "history-v1.json").read_text(encoding="utf-8")
V2 = (Path(__file__).parent / "stored" / "history-v2.json").read_text(encoding="utf-8")


def test_version_1_opens_whole():
    history = History.from_json(V1)
    assert json.loads(history.to_json()) == json.loads(V1) | {"version": 3}
    kinds = {part.type for message in history.messages for part in message.parts}
    assert kinds == {"text", "image", "provider_data", "gadget_call", "gadget_result"}
    assert pickle.loads(pickle.dumps(history)) == history


async def test_version_1_resumes():
    ran = []

    def record(order: int) -> None:
        ran.append(order)

    gadgets = [
        gadget(record, name="refund", needs_approval=True, exclusive=True),
        gadget(record, name="lookup"),
        AskUser,
    ]
    result = await scripted(gadgets=gadgets).run(
        history=History.from_json(V1), answers={"wait": True, "ask": "Mine"}
    )
    assert (result.text, ran, set(statuses(result).values())) == ("Refunded.", [7, 8, 9], {"ok"})


def test_version_2_opens_whole():
    history = History.from_json(V2)
    assert json.loads(history.to_json()) == json.loads(V2) | {"version": 3}
    kinds = {part.type for message in history.messages for part in message.parts}
    assert kinds == {"text", "image", "document", "citation", "provider_data", "gadget_call", "gadget_result"}
    assert [message.by_library for message in history.messages if message.role == "user"] == [
        False,
        True,
        True,
        False,
    ]
    assert pickle.loads(pickle.dumps(history)) == history


async def test_version_2_resumes():
    ran = []

    @gadget(needs_approval=True)
    def refund(order: int) -> None:
        ran.append(order)

    clerk = scripted("Done.", gadgets=[refund]).as_gadget(name="clerk")
    billing = scripted("It is on its way.", gadgets=[clerk, refund, AskUser])
    answers = {"call_6/call_2": True, "call_7": "Mine", "call_9": False}
    result = await scripted(gadgets=[billing.as_handoff(name="to_billing")]).run(
        history=History.from_json(V2), answers=answers
    )
    assert (result.text, sorted(ran)) == ("It is on its way.", [7, 8])
    assert told(billing).endswith("Any news?")


async def test_version_1_knows_the_librarys_notes_by_their_words():
    result = await scripted("No.", "1").run("[Note: quick] Count.", output=int)
    assert [message.by_library for message in result.history.messages] == [False, False, True, False]
    old = result.history.to_json().replace('"version":3', '"version":1').replace(',"by_library":true', "")
    assert History.from_json(old) == result.history


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: Document.from_bytes(b"PK a spreadsheet"), UsageError, "not a PDF"),
        (lambda: Document.from_bytes("invoice.pdf"), UsageError, "from_file"),
        (lambda: Document("invoice.pdf"), UsageError, "from_file"),
        (lambda: Document.from_file("missing.pdf"), UsageError, "Cannot read"),
        (lambda: Document("data:application/pdf;base64," + "A" * 70_000_000), LimitExceeded, "50,000,000"),
    ],
)
def test_what_is_no_pdf_or_too_large_is_refused(make, error, words):
    with pytest.raises(error, match=words):
        make()


@pytest.mark.parametrize(
    "saved",
    ["\ufeff" + V1, V1.replace("\n", "\r\n"), V1.encode("utf-8-sig"), V1.encode("utf-16")],
    ids=["mark", "crlf", "utf-8-sig", "utf-16"],
)
def test_a_history_opens_however_it_was_saved(saved):
    assert History.from_json(saved) == History.from_json(V1)


def changed(change):
    data = json.loads(V1)
    change(data)
    return json.dumps(data)


DAMAGE = {
    "not JSON": V1[:500],
    "no format version": "[]",
    "Upgrade midstream": changed(lambda data: data.update(version=4)),
    "messages/0/role": changed(lambda data: data["messages"][0].update(role="robot")),
    "has no result before": changed(lambda data: data["messages"].pop(3)),
    "result for no open call": changed(lambda data: data["messages"].pop(2)),
    "held call": changed(lambda data: data["held"][0]["call"].update(gadget_name="other")),
    "not a usable history": "[" * 100_000,
}


@pytest.mark.parametrize("words", DAMAGE)
def test_a_damaged_or_newer_history_gets_a_clear_error(words):
    with pytest.raises(HistoryError, match=words):
        History.from_json(DAMAGE[words])


def test_plain_turns_are_checked():
    with pytest.raises(UsageError, match=r"messages\[1\]"):
        History.from_messages([{"role": "user", "content": "Hi"}, {"role": "tool", "content": "x"}])
    with pytest.raises(UsageError, match="messages must be a list"):
        History.from_messages(None)
    with pytest.raises(UsageError, match=r"messages\[0\].*Only a user's"):
        History.from_messages([{"role": "system", "content": [Image("https://example.com/a.png")]}])


def test_an_image_is_known_by_its_content(tmp_path):
    (tmp_path / "photo.txt").write_bytes(b"\xff\xd8\xff\xe0")
    (tmp_path / "notes.png").write_text("words")
    assert Image.from_file(tmp_path / "photo.txt").url.startswith("data:image/jpeg;base64,")
    with pytest.raises(UsageError, match=r"notes\.png.*not a PNG"):
        Image.from_file(tmp_path / "notes.png")
    with pytest.raises(UsageError, match=r"gone\.png"):
        Image.from_file(tmp_path / "gone.png")
