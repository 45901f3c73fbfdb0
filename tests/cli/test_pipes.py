"""The program with no terminal."""

import json
import os
import signal
import subprocess
from importlib.metadata import version

import pytest
from cli.program import PATIENCE, is_running
from support.server import Call, Drop, Finish, Gate, HttpError, block

WRITE = Call("WriteFile", {"file_path": "new.txt", "content": "text"})


def test_only_the_answer_goes_to_stdout_and_nothing_is_approved_unasked(program):
    (program.folder / "notes.txt").write_text("a note")
    calls = [
        Call("ReadFile", {"file_path": "notes.txt"}),
        WRITE,
        Call("RunCommand", {"argv": ["touch", "b"]}),
    ]
    server = program.serve(["Let me look.", *calls], ["A false start", Drop()], "The **answer**.")
    output, errors = program.run("agent", "Sum", "up", piped="piped café\r\n".encode("utf-16"))
    assert output == "The **answer**.\n"
    assert "Let me look." in errors
    assert "ReadFile notes.txt" in errors
    assert "\x1b" not in errors
    assert "piped café\n\nSum up" in server.requests[0].text
    read, *denied = server.requests[1].results
    assert read == "a note"
    assert ["--yes" in result for result in denied] == [True, True]
    assert [file.name for file in program.folder.iterdir()] == ["notes.txt"]


@pytest.mark.real
def test_json_is_one_event_a_line_and_yes_approves(program):
    program.serve(block("WriteFile", {"file_path": "new.txt", "content": "text"}), "One\u2028line.")
    output, errors = program.run("agent", "--json", "--yes", "--protocol", "blocks", "Go")
    events = [json.loads(line) for line in output.splitlines()]
    assert {"gadget_call", "gadget_result", "text"} <= {event["type"] for event in events}
    assert events[-1]["type"] == "finish"
    assert events[-1]["result"]["text"] == "One\u2028line."
    assert (program.folder / "new.txt").read_text() == "text"
    assert errors == ""


@pytest.mark.real
def test_complete_streams_and_a_retry_that_repeats_itself_is_not_doubled(program):
    gate = Gate()
    server = program.serve(["Once upon", gate, Drop()], ["Once", " upon a time."])
    process = program.start("complete", "Tell")
    assert process.stdout.read(9) == b"Once upon"
    gate.open()
    assert process.stdout.read() == b" a time.\n"
    assert process.wait(PATIENCE) == 0
    assert "tools" not in server.requests[0].body


@pytest.mark.real
def test_complete_fails_if_a_retry_contradicts_what_it_has_written(program):
    program.serve(["Once upon", Drop()], "Long ago.")
    output, errors = program.run("complete", "Tell", code=1)
    assert output == "Once upon\n"
    assert "incomplete" in errors


@pytest.mark.real
def test_complete_warns_if_what_it_has_written_turns_out_to_be_reasoning(program):
    program.serve(["Let me think.\n", "</think>\n\nFour."])
    output, errors = program.run("complete", "-m", "ollama:any", "Add")
    assert output.count("Four.") == 1
    assert "--json gives the answer apart" in errors


@pytest.mark.real
def test_a_schema_gives_only_the_valid_object(program):
    schema = {"type": "object", "properties": {"größe": {"type": "integer"}}, "required": ["größe"]}
    (program.folder / "s.json").write_text(json.dumps(schema, ensure_ascii=False), "utf-16")
    (program.folder / "p.png").write_bytes(b"\x89PNG picture")
    server = program.serve('{"size": 1}', '{"größe": 2}')
    program.env["PYTHONIOENCODING"] = "ascii"
    output, _ = program.run("complete", "--schema", "s.json", "--image", "p.png", "How big?")
    assert json.loads(output) == {"größe": 2}
    assert "image/png" in server.requests[0].text


@pytest.mark.real
@pytest.mark.parametrize(
    ("reply", "flags", "code", "output", "cause"),
    [
        (HttpError(401), [], 1, "", "Scripted 401"),
        (["Looking.", Call("ListDirectory", {})], ["--max-steps", "1"], 3, "", "--max-steps"),
        (Call("ListDirectory", {}), ["-m", "openai:gpt-4o", "--max-cost", "0.00001"], 3, "", "--max-cost"),
        (["Half an", Finish("length")], [], 3, "Half an\n", "cut off"),
    ],
)
def test_the_exit_code_tells_how_a_run_ended(program, reply, flags, code, output, cause):
    program.serve(reply)
    written, errors = program.run("agent", *flags, "Go", code=code)
    assert written == output
    assert cause in errors.splitlines()[-1]


@pytest.mark.real
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_kills_the_command_and_still_ends_with_finish(program, number):
    argv, started = program.sleeper()
    program.serve(Call("RunCommand", {"argv": argv}))
    process = program.start("agent", "--yes", "--json", "Go")
    pid = started()
    process.send_signal(number)
    output, errors = process.communicate(timeout=PATIENCE)
    assert process.returncode == 128 + number
    assert json.loads(output.splitlines()[-1])["result"]["stop_reason"] == "cancelled"
    assert b"Traceback" not in errors
    assert not is_running(pid)


@pytest.mark.real
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_reader_that_has_stalled_holds_up_neither_a_call_nor_a_signal(program, number):
    argv, started = program.sleeper()
    program.serve([*["word " * 200] * 200, Call("RunCommand", {"argv": argv})])
    process = program.start("agent", "--yes", "--json", "Go", stderr=subprocess.STDOUT)
    pid = started()
    process.send_signal(number)
    assert process.wait(PATIENCE) == 128 + number
    assert not is_running(pid)


@pytest.mark.real
def test_a_closed_pipe_ends_quietly(program):
    gate = Gate()
    server = program.serve(["One\n", gate, "Two\n", Gate()])
    process = program.start("complete", "Count")
    assert process.stdout.readline() == b"One\n"
    process.stdout.close()
    gate.open()
    assert process.wait(PATIENCE) == 141
    assert process.stderr.read() == b""
    server.disconnected.wait()


@pytest.mark.real
def test_streams_that_the_shell_has_closed_do_no_harm(program):
    server = program.serve("The answer.")
    program.run("complete", "Go", preexec_fn=lambda: (os.close(0), os.close(1)))
    assert len(server.requests) == 1


@pytest.mark.real
def test_the_version_and_completion(program):
    assert program.run("--version")[0] == f"midstream {version('midstream')}\n"
    program.env |= {"_MIDSTREAM_COMPLETE": "complete_bash", "COMP_WORDS": "x agent --max", "COMP_CWORD": "2"}
    assert program.run()[0].split() == ["--max-steps", "--max-cost"]


def test_help_loads_no_heavy_library(program):
    program.env["PYTHONPROFILEIMPORTTIME"] = "1"
    output, errors = program.run("--help")
    assert "agent" in output
    loaded = {line.split("|")[-1].strip() for line in errors.splitlines()}
    assert "typer" in loaded
    assert not loaded & {"rich", "prompt_toolkit", "aiohttp", "pydantic.main", "mcp"}
