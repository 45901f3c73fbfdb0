"""What the command line's pages say, and the script that draws the README's picture."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from cli.program import EXECUTABLE, MCP_SERVER, PATIENCE
from support.obliging import obliging
from typer.main import get_command

from midstream._cli.commands import app
from midstream._cli.process.lifecycle import Code

ROOT = Path(__file__).parents[2]
PAGE, CODING_PAGE = (
    (ROOT / "docs" / name).read_text(encoding="utf-8") for name in ("cli.md", "coding-agent.md")
)


def blocks(language):
    return re.findall(rf"^```{language}\n(.*?)^```", PAGE + CODING_PAGE, re.DOTALL | re.MULTILINE)


def names(command):
    for parameter in command.params:
        yield from (flag for flag in (*parameter.opts, *parameter.secondary_opts) if flag.startswith("-"))
        yield from [parameter.envvar] if parameter.envvar else []
    for child in getattr(command, "commands", {}).values():
        yield from names(child)


def test_the_page_has_every_flag_variable_and_exit_code():
    mentioned = set(re.findall(r"(?<=[` ])(?:--?[a-z][a-z-]*|MIDSTREAM_\w+)", PAGE))
    assert mentioned - {"-n"} == set(names(get_command(app)))  # -n is tail's
    assert [int(code) for code in re.findall(r"^\| (\d+) \|", PAGE, re.MULTILINE)] == list(Code)


@pytest.mark.real
@pytest.mark.timeout(300)
@pytest.mark.usefixtures("mcp")
def test_the_examples_run(program):
    def shell(script):
        command = ["bash", "-e", "-o", "pipefail", "-c", script]
        options = {"cwd": program.folder, "env": program.env, "stdin": subprocess.DEVNULL}
        done = subprocess.run(command, capture_output=True, text=True, timeout=4 * PATIENCE, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout

    program.serve(script=obliging)
    program.env["PATH"] = f"{Path(EXECUTABLE).parent}{os.pathsep}{program.env['PATH']}"
    program.configure("")
    for folder in (program.folder, program.config.parent):
        (folder / "notes.txt").write_text("Some notes.")
        (folder / "tools.py").write_text(*blocks("python"))
        (folder / "server.py").write_text(MCP_SERVER)
    for script in blocks("sh"):
        assert set(re.findall(r"# prints: (.*)", script)) <= set(shell(script).splitlines())
    assert json.loads((program.folder / "answer.json").read_text()) == {"title": "sample"}
    assert json.loads((program.folder / "finish.json").read_text())["type"] == "finish"

    program.configure(*blocks("toml"))
    first = len(program.server.requests)
    shell("midstream agent Go")
    for expected in ("British English", "count_words", "notes_where"):
        assert expected in program.server.requests[first].text


@pytest.mark.real
def test_the_picture_shows_a_call_running_while_the_next_is_written(tmp_path):
    subprocess.run([sys.executable, ROOT / "scripts/screenshot", tmp_path / "new.svg"], check=True)
    words = "".join(ElementTree.parse(tmp_path / "new.svg").getroot().itertext())
    assert re.search(r"RunCommand .* running .*WriteFile writing", words, re.DOTALL)
