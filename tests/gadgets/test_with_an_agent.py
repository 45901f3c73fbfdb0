import pytest

from midstream import Agent
from midstream.gadgets import AskUser
from midstream.testing import ScriptedModel


def block(header, **parameters):
    arguments = "".join(f"!!!ARG:{name}\n{value}\n" for name, value in parameters.items())
    return f"!!!GADGET_START:{header}\n{arguments}!!!GADGET_END\n"


async def test_calls_in_one_reply_see_each_others_work(workspace):
    reply = (
        block("WriteFile", filePath="src/n.txt", content="007\n")
        + block("EditFile", filePath="src/n.txt", search="007", replace="008")
        + block("ReadFile", filePath="src/n.txt")
        + block("RunCommand", argv='["cat", "n.txt"]', cwd="src")
    )
    result = await Agent(ScriptedModel([reply, "Done."]), gadgets=workspace).run("Go.")
    assert [outcome.result for outcome in result.gadget_results[2:]] == ["008\n", "Exit status 0.\n008\n"]


@pytest.mark.parametrize(("program", "statuses"), [("true", ["ok", "ok"]), ("false", ["error", "skipped"])])
async def test_a_failed_command_skips_its_dependant(workspace, root, program, statuses):
    reply = block("RunCommand:check", argv=f'["{program}"]')
    reply += block("WriteFile:record:check", file_path="passed", content="")
    result = await Agent(ScriptedModel([reply, "Done."]), gadgets=workspace).run("Go.")
    assert [outcome.status for outcome in result.gadget_results] == statuses
    assert (root / "passed").exists() == (program == "true")


@pytest.mark.parametrize("approved", [True, False])
async def test_an_edit_is_previewed_before_it_is_approved(workspace, root, approved):
    (root / "f").write_text("a\na\n")
    model = ScriptedModel(
        [block("EditFile", filePath="f", search="a", replace="b", replaceAll="true"), "Done."]
    )
    seen = []

    def approve(call):
        seen.append((workspace.preview(call), (root / "f").read_text()))
        return approved

    gadgets = [workspace.edit_file.with_options(needs_approval=True)]
    await Agent(model, gadgets=gadgets, approve=approve).run("Go.")
    assert seen == [("--- a/f\n+++ b/f\n@@ -1,2 +1,2 @@\n-a\n-a\n+b\n+b\n", "a\na\n")]
    assert (root / "f").read_text() == ("b\nb\n" if approved else "a\na\n")


async def test_a_question_pauses_the_run_until_it_is_answered():
    agent = Agent(ScriptedModel([block("AskUser:q", question="Which?"), "Done."]), gadgets=[AskUser])
    paused = await agent.run("Go.")
    assert paused.stop_reason == "paused"
    result = await agent.run(history=paused.history, answers={"q": "The first."})
    assert [outcome.result for outcome in result.gadget_results] == ["The first."]


async def test_a_failed_commands_long_output_is_shown_in_part_and_kept_whole(workspace, converse):
    result = await converse(workspace, ("RunCommand", {"argv": ["sh", "-c", "seq 20000; false"]}))
    [outcome] = result.gadget_results
    assert len(outcome.error) <= 30_000
    assert outcome.whole.split()[3:] == [str(number) for number in range(1, 20_001)]
