"""The config file, variables, AGENTS.md, and what is said of bad input."""

import json

import pytest

from midstream import UsageError
from midstream._cli.settings import load_schema, load_settings, system_prompt_here


@pytest.fixture
def here(program, monkeypatch):
    """For the readers alone, which need no process of their own."""
    monkeypatch.setenv("XDG_CONFIG_HOME", program.env["XDG_CONFIG_HOME"])
    monkeypatch.chdir(program.folder)
    return program.folder


def test_flags_beat_variables_which_beat_the_file(program):
    program.configure('model = "openai:from-file"\nsystem = "From the file."\nprotocol = "blocks"')
    program.env |= {"MIDSTREAM_MODEL": "openai:from-variable", "MIDSTREAM_SYSTEM": "From the variable."}
    (program.folder / "AGENTS.md").write_text("Use tabs.")
    server = program.serve("Yes.")
    program.run("agent", "--model", "openai:from-flag", "Go")
    assert server.requests[0].body["model"] == "from-flag"
    system = server.requests[0].turns[0]["content"]
    assert "From the variable." in system
    assert "From the file." not in system
    assert "Use tabs." in system
    assert "!!!GADGET_START" in system


def test_models_shows_the_default_and_never_a_key(program):
    program.configure('model = "gpt4o"')
    output, _ = program.run("models")
    rows = dict(line.split(maxsplit=1) for line in output.splitlines() if " " in line.strip())
    assert (rows["Default"], rows["anthropic"], rows["groq"]) == ("openai:gpt-4o", "has a key", "no key")
    assert rows["haiku"].startswith("anthropic:")
    assert "loopback-key" not in output


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["agent", "-m", "hiaku", "Go"], "Did you mean 'haiku'?"),
        (["agent", "--image", "absent.png", "Go"], "absent.png: No such file"),
        (["complete", "--schema", "absent.json", "Go"], "absent.json: No such file"),
        (["agent"], "The prompt is empty"),
        (["gadget", "info", "RaedFile"], "Did you mean 'ReadFile'?"),
    ],
)
def test_bad_usage_gets_one_line(program, arguments, expected):
    output, errors = program.run(*arguments, code=2)
    assert output == ""
    assert expected in errors
    assert errors.count("\n") == 1
    assert not program.server.requests
    assert not list(program.data.glob("chats/*/*"))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('modle = "haiku"', "Did you mean 'model'?"),
        ("model = haiku", "line 1"),
        ('max_steps = "many"', "max_steps must be a whole number"),
        ("max_steps = 0", "above 0"),
        ("max_steps = 1\nmax-steps = 2", "given twice"),
        ('protocol = "blcks"', "Did you mean 'blocks'?"),
        ("gadgets = [1]", "a list of strings"),
        ("yes = true", "no key 'yes'"),
        ('[mcp.docs]\ncomand = ["x"]', "[mcp.docs]: There is no key 'comand'. Did you mean 'command'?"),
        ("[mcp.docs]", "either a command or a url"),
        ("a = " + "[" * 5000, "not valid TOML"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_config_is_named_with_its_cause(program, here, text, cause):
    program.configure(text)
    with pytest.raises(UsageError) as caught:
        load_settings({})
    assert str(program.config) in str(caught.value)
    assert cause in str(caught.value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "not valid JSON"),
        ("[]", "Schema object"),
        ('{"type": "strnig"}', "strnig"),
        ("[" * 10**5, "JSON"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_schema_is_named_with_its_cause(here, text, cause):
    (here / "s.json").write_text(text)
    with pytest.raises(UsageError, match=f"^s.json.*{cause}.*$"):
        load_schema("s.json")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
def test_files_read_the_same_however_they_were_saved(program, here, encoding):
    words = "Réponds toujours en français, s'il te plaît."
    program.configure(f'\r\nSystem = "{words}"\r\nmax-steps = 3\r\n', encoding)
    schema = {"type": "string", "description": words}
    (here / "s.json").write_bytes(json.dumps(schema, ensure_ascii=False).encode(encoding))
    (here / "agents.md").write_bytes(f"{words}\r\n{words}\r\n".encode(encoding))
    settings = load_settings({})
    assert (settings.system, settings.max_steps) == (words, 3)
    assert load_schema("s.json") == schema
    assert system_prompt_here(None).endswith(f"\n{words}\n{words}")


@pytest.mark.parametrize("command", [" ", "python 'server.py"])
def test_a_bad_mcp_flag_is_named(here, command):
    with pytest.raises(UsageError, match="after --mcp"):
        load_settings({"servers": [command]})


def test_agents_md_cannot_bring_in_a_file_from_outside(here):
    (here.parent / "private.txt").write_text("private")
    (here / "AGENTS.md").symlink_to(here.parent / "private.txt")
    with pytest.raises(UsageError, match=r"AGENTS\.md links to a file outside"):
        system_prompt_here(None)
