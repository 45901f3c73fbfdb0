"""A model's WriteFile replaces only what its conversation has seen."""

import pytest

from midstream import History
from midstream.gadgets import Workspace
from midstream.gadgets._seen import file_prompt
from midstream.gadgets._text import decode

WRITE = "WriteFile", {"file_path": "f", "content": "new\n"}
EDIT = "EditFile", {"file_path": "f", "search": "two", "replace": "2"}


def read(**options):
    return "ReadFile", {"file_path": "f", **options}


@pytest.fixture
def file(root):
    (root / "f").write_bytes(b"one\r\ntwo\r\nthree\r\n")
    return root / "f"


def is_replaced(result):
    last = result.gadget_results[-1]
    assert last.status == "ok" or "Read it first" in last.error
    return last.status == "ok"


@pytest.mark.parametrize(
    ("replies", "expected"),
    [
        ([WRITE], False),
        ([read(), WRITE], True),
        ([[read(), WRITE]], False),
        ([read(end_line=2), WRITE], False),
        ([read(start_line=2), WRITE], False),
        ([read(end_line=1), read(start_line=3), WRITE], False),
        ([read(start_line=3), read(end_line=2), WRITE], True),
        ([read(end_line=3), WRITE], True),
        ([EDIT, WRITE], False),
        ([read(), EDIT, WRITE], True),
        ([read(), [EDIT, WRITE]], True),
        ([read(), ("RunCommand", {"argv": ["sh", "-c", "echo more >> f"]}), WRITE], False),
        ([[("WriteFile", {"file_path": "g", "content": text}) for text in "ab"]], True),
    ],
)
async def test_all_of_the_present_content_must_have_been_read(workspace, file, converse, replies, expected):
    assert is_replaced(await converse(workspace, *replies)) == expected


async def test_one_page_is_not_the_file(root, file, converse):
    workspace = Workspace(root, page_size=10)
    assert not is_replaced(await converse(workspace, read(), WRITE))
    assert is_replaced(await converse(workspace, read(), read(start_line=3), WRITE))


async def test_a_page_fits_what_the_run_sends_uncut(workspace, file, converse):
    file.write_text(("x" * 99 + "\n") * 150)
    result = await converse(workspace, read(), context_window=8_000)
    assert result.gadget_results[0].result.endswith("[Lines 1-76 of 150 shown. Read on with start_line=77.]")
    assert result.gadget_results[0].whole is None


async def test_letters_that_could_not_be_shown_have_not_been_seen(workspace, file, converse):
    file.write_bytes("да нет\n".encode("cp1251"))
    assert not is_replaced(await converse(workspace, read(), WRITE))
    assert is_replaced(await converse(workspace, read(encoding="cp1251"), WRITE))


async def test_what_was_seen_goes_with_the_conversation_and_not_the_workspace(
    workspace, root, file, converse
):
    history = History.from_json((await converse(workspace, read())).history.to_json())
    assert not is_replaced(await converse(workspace, WRITE))
    before = file.read_bytes()
    file.write_bytes(before + b"the user's line\n")
    assert not is_replaced(await converse(workspace, WRITE, history=history))
    file.write_bytes(before)
    assert is_replaced(await converse(Workspace(root), WRITE, history=history))


async def test_a_file_in_the_prompt_has_been_seen_until_it_changes(workspace, file, converse):
    before = file.read_bytes()
    prompt = [file_prompt("f", decode(before)), "Rewrite it."]
    assert is_replaced(await converse(workspace, WRITE, prompt=prompt))
    file.write_bytes(b"one\r\ntwo\r\n")
    assert not is_replaced(await converse(workspace, WRITE, prompt=prompt))


async def test_an_approval_counts_only_with_that_calls_diff(workspace, file, converse):
    gadgets = [workspace.WriteFile.with_options(needs_approval=True)]
    assert not is_replaced(await converse(gadgets, WRITE, approve=lambda call: True))
    verdicts = iter([lambda call: not workspace.preview(call), lambda call: True])
    assert not is_replaced(await converse(gadgets, WRITE, WRITE, approve=lambda call: next(verdicts)(call)))
    assert is_replaced(await converse(gadgets, WRITE, approve=lambda call: "-two" in workspace.preview(call)))


async def test_an_empty_file_and_a_programs_own_call_need_no_read(workspace, file, converse):
    assert (await workspace.WriteFile.invoke({"file_path": "f", "content": ""})).status == "ok"
    assert is_replaced(await converse(workspace, WRITE))
