"""No model reads a note in a script, so a built-in gives all its data or raises."""

import pytest

from midstream.gadgets import Workspace


@pytest.fixture
def script(root, converse):
    async def script(code):
        gadgets = Workspace(root, page_size=100)
        result = await converse(gadgets, ("RunScript", {"code": code}), scripts=True)
        return result.gadget_results[-1].text

    return script


async def test_a_long_file_is_read_added_to_and_written_whole(script, root):
    (root / "f").write_bytes(before := b"a line\r\n" * 20_000)
    await script("await WriteFile('f', await ReadFile('f') + 'more\\n')")
    assert (root / "f").read_bytes() == before + b"more\r\n"
    assert "Read it first" in await script("await WriteFile('f', await ReadFile('f', end_line=5))")


async def test_counts_are_right(script, root):
    for number in range(600):
        (root / f"{number}.txt").write_text("hit" + "x" * 400 + "\n")
    (root / ".git").mkdir()
    code = """
found = (await SearchFiles('hit')).splitlines()
others = [await SearchFiles(), await SearchFiles('absent'), await ListDirectory()]
others.append(await RunCommand(['seq', '50000']))
print(len(found), len(found[0]), [len(text.splitlines()) for text in others])
"""
    assert "600 411 [600, 0, 600, 50000]" in await script(code)


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ("RunCommand(['seq', '300000'])", "a part is lost"),
        ("ReadFile('old')", "not utf-8"),
        ("SearchFiles('é')", "cannot give every match"),
    ],
)
async def test_what_cannot_be_whole_raises(script, root, call, reason):
    (root / "old").write_bytes("café\n".encode("cp1252"))
    assert reason in await script(f"await {call}\nprint('went on')")


async def test_a_script_gets_a_background_commands_id(script):
    code = """
id = await RunCommand(['sh', '-c', 'echo up; sleep 60'], background=True)
print(await ReadCommand(id, until='up'), await StopCommand(id))
"""
    assert "Still running.\nup\n Stopped." in await script(code)
