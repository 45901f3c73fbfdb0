"""The config file, variables, and what is said of bad input."""

import json
import time

import pytest
from support.server import Call, HttpError
from typer.testing import CliRunner

from midstream import UsageError
from midstream._cli.agent.mcp_servers import McpServers
from midstream._cli.agent.system_prompt import system_prompt
from midstream._cli.commands import app
from midstream._cli.settings import load_schema, load_settings


@pytest.mark.real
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


@pytest.mark.real
def test_models_shows_the_default_and_never_a_key(program):
    program.configure('model = "openai:gpt-4o"')
    output, _ = program.run("models")
    rows = dict(line.split(maxsplit=1) for line in output.splitlines() if " " in line.strip())
    assert (rows["Default"], rows["anthropic"], rows["groq"]) == ("openai:gpt-4o", "has a key", "no key")
    assert rows["haiku"].startswith("anthropic:")
    assert "loopback-key" not in output


@pytest.mark.real
@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        (["agent", "-m", "hiaku", "Go"], "Did you mean 'haiku'?"),
        (["agent", "--image", "absent.png", "Go"], "absent.png: No such file"),
        (["complete", "--schema", "absent.json", "Go"], "absent.json: No such file"),
        (["agent"], "The prompt is empty"),
        (["agent", "--resume", "abc"], "no chat 'abc'"),
        (["agent", "--deny", "WirteFile", "Go"], "Did you mean 'WriteFile'?"),
        (["complete", "--reasoning", "hihg", "Go"], "Did you mean 'high'?"),
        (["undo"], "nothing to undo"),
        (["mcp", "login", "notes"], "no MCP server 'notes'"),
        (["gadget", "info", "RaedFile"], "Did you mean 'ReadFile'?"),
    ],
)
def test_bad_usage_gets_one_line(program, arguments, expected):
    output, errors = program.run(*arguments, code=2)
    assert output == ""
    assert expected in errors
    assert errors.count("\n") == 1
    assert not program.server.requests
    assert program.run("chats", "list")[0] == ""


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
        ('allow = "git"', "allow must be a list of strings"),
        ("reasoning = true", "an effort such as"),
        ('reasoning = "hihg"', "Did you mean 'high'?"),
        ("context_window = -1", "above 0"),
        ('base_url = "localhost"', "not an http or https URL"),
        ("headers = { team = 1 }", "'team' must be a string"),
        ('api_key = "sk-1"', "Did you mean 'api_key_command'?"),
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


async def test_a_private_model_does_not_take_the_fallbacks_of_the_configs_own(program, here):
    program.configure('model = "haiku"\nfallbacks = ["gpt5"]')
    settings = load_settings({})
    assert list((await settings.connected_agent(None)).fallbacks) == ["gpt5"]
    assert not (await settings.connected_agent("ollama:private")).fallbacks


@pytest.mark.parametrize("text", ['model = "hiaku"', 'fallbacks = ["gpt-4o", "opneai:x"]'])
async def test_a_wrong_model_in_the_config_is_named_with_the_file(program, here, text):
    program.configure(text)
    with pytest.raises(UsageError, match=f"^{program.config}: .*Did you mean"):
        await load_settings({}).connected_agent(None)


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


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_files_read_the_same_however_they_were_saved(program, here, encoding):
    words = "Réponds toujours en français, s'il te plaît."
    program.configure(f'\r\nSystem = "{words}"\r\nmax-steps = 3\r\n', encoding)
    schema = {"type": "string", "description": words}
    (here / "s.json").write_bytes(json.dumps(schema, ensure_ascii=False).encode(encoding))
    settings = load_settings({})
    assert (settings.system, settings.max_steps) == (words, 3)
    assert load_schema("s.json") == schema


def test_a_file_in_an_old_code_page_is_not_misread_in_silence(program, here, caplog):
    program.configure('system = "Réponds"', "cp1252")
    load_settings({})
    assert f"{program.config} is not all UTF-8" in caplog.text


@pytest.mark.parametrize("command", [" ", "python 'server.py"])
def test_a_bad_mcp_flag_is_named(here, command):
    with pytest.raises(UsageError, match="after --mcp"):
        McpServers(load_settings({"servers": [command]}), None)


def test_the_prompt_says_where_it_is_and_is_short_for_the_embedded_model(here):
    prompt = system_prompt(None, "The notes.", is_embedded=False, is_planning=False)
    assert prompt.endswith(f"Date: {time.strftime('%Y-%m-%d')}\n\nThe notes.")
    assert f"{here}\nSystem: " in prompt
    short = system_prompt(None, "", is_embedded=True, is_planning=False)
    assert len(short.split()) < 20
    assert not any(map(str.isdigit, short))


@pytest.mark.parametrize(
    ("arguments", "hint"),
    [
        (["chat"], "`midstream agent` with no prompt"),
        (["Mend the test"], 'midstream agent "PROMPT"'),
        (["--continue"], "goes after a command"),
        (["agent", "-p", "Go"], "give the prompt as an argument"),
        (["agent", "--max-turns", "3"], "Use --max-steps"),
        (["agnet"], "Did you mean 'agent'?"),
    ],
)
def test_a_near_miss_gets_a_hint(arguments, hint):
    result = CliRunner().invoke(app, arguments)
    assert result.exit_code == 2
    assert hint in result.output


@pytest.mark.real
def test_the_config_says_how_the_model_is_reached(program):
    long = "".join(f"line {n}\n" for n in range(5_000))
    (program.folder / "long.txt").write_text(long)
    server = program.serve(HttpError(401), Call("ReadFile", {"file_path": "long.txt"}), "Done.", "Other.")
    program.env = {name: value for name, value in program.env.items() if name != "OPENAI_API_KEY"}
    common = """model = "openai:first"
        reasoning = "Low"
        headers = { x-team = "billing" }
        api_key_command = ["sh", "-c", "echo >> asked; cat key"]
    """
    program.configure(f'{common}fallbacks = ["openai:second"]\nbase_url = "{server.root}/gateway/v1"')
    _, errors = program.run("agent", "Go", code=2)
    assert (
        errors == f"midstream: {program.config}: api_key_command failed: sh exited with 1. Run it yourself.\n"
    )

    (program.config.parent / "key").write_text("made-up-key\nurl: example\n")
    output, errors = program.run("agent", "Go")
    assert output == "Done.\n"
    assert "Trying again with second." in " ".join(errors.split())
    assert [request.body["model"] for request in server.requests[:2]] == ["first", "second"]
    for request in server.requests:
        assert request.path.startswith("/gateway/v1/")
        assert (request.headers["authorization"], request.headers["x-team"]) == (
            "Bearer made-up-key",
            "billing",
        )
        assert request.body["reasoning_effort"] == "low"
    assert (program.config.parent / "asked").read_text() == "\n\n"
    assert len(server.requests[2].results[0]) < 16_500

    program.configure(common)
    program.run("complete", "-m", "haiku", "Go")
    assert not {"made-up-key", "billing"} & set(server.requests[3].headers.values())
