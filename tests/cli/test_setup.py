"""A user's notes, skills, slash commands and .mcp.json."""

import json
import stat

import pytest

from midstream import Agent, UsageError
from midstream._cli.setup import McpFile, Setup
from midstream.gadgets import Workspace
from midstream.testing import ScriptedModel


@pytest.fixture
def put(tmp_path, monkeypatch):
    """Saves a file, or a link, by its path from the project. The home folder is ../home."""
    (tmp_path / "project/.git").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "project")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "home/.config"))

    def put(name, text="", *, link=None, encoding="utf-8"):
        path = tmp_path / "project" / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.symlink_to(tmp_path / "project" / link) if link else path.write_bytes(text.encode(encoding))

    return put


def load():
    return Setup.load(Workspace(".").withholds)


def skill(description, more=""):
    return f"---\ndescription: {description}\n{more}---\n{description} $ARGUMENTS"


def test_notes_go_from_the_user_s_to_the_nearest(put, monkeypatch):
    put("../AGENTS.md", "Above the repository.")
    put("../home/.claude/CLAUDE.md", "Mine.")
    put("agents.md", "Root é.\r\n", encoding="utf-16")
    put("CLAUDE.md", "Passed over.")
    put("app/AGENTS.md", "\n")
    put("app/CLAUDE.md", "See @../docs/style.md, not `@other.md` or me@other.md.")
    put("app/other.md", "Not imported.")
    put("docs/style.md", "Tabs. @../app/CLAUDE.md @../agents.md")
    monkeypatch.chdir("app")
    setup = load()
    assert setup.banner() == ["Following ~/.claude/CLAUDE.md, ../agents.md, CLAUDE.md, ../docs/style.md."]
    assert setup.notes.prompt.startswith(
        "The user's ~/.claude/CLAUDE.md says:\n\nMine.\n\nThe project's ../agents.md says:\n\nRoot é.\n\n"
    )
    put("../home/.config/midstream/AGENTS.md", "For midstream.")
    assert load().notes.names[:2] == ["~/.config/midstream/AGENTS.md", "../agents.md"]


@pytest.mark.parametrize("secret", [".env", ".git/config", "../home/diary.md"])
def test_no_file_brings_in_a_secret_or_a_file_from_outside(put, secret):
    put(secret, skill("classified"))
    for name in ("AGENTS.md", ".claude/commands/a.md", ".agents/skills/b/SKILL.md"):
        put(name, link=secret)
    put("CLAUDE.md", f"@{secret}")
    put(".claude/commands/c.md", f"Read @{secret} and @AGENTS.md")
    put("../home/.codex/AGENTS.md", link=".env")
    setup = load()
    assert "classified" not in setup.notes.prompt + setup.commands["/c"].expand("")
    assert (list(setup.commands), setup.skills) == (["/c"], [])
    assert len(setup.problems) == 4 + (secret == ".env")


async def test_a_subfolder_s_notes_join_once_the_agent_works_there(put):
    for folder in ("api", "api/v1", "web", "node_modules/x"):
        put(f"{folder}/AGENTS.md", f"Rules of {folder}.")
        put(f"{folder}/a.py")

    async def systems(notes, *paths, history=None):
        calls = [[ScriptedModel.call("ReadFile", {"file_path": path})] for path in paths]
        model = ScriptedModel([*calls, "Done."], protocol="native")
        result = await Agent(model, gadgets=[Workspace(".")], hooks=[notes]).run("Go", history=history)
        return [request.system.count("Rules of") for request in model.requests], result.history

    notes = load().notes
    counts, history = await systems(notes, "node_modules/x/a.py", "api/v1/a.py", "api/a.py")
    assert counts == [0, 0, 2, 2]
    assert (await systems(load().notes, history=history))[0] == [2]
    assert (await systems(notes, "api/a.py"))[0] == [0, 1]


async def test_the_project_s_skills_and_commands_beat_the_user_s(put):
    put(".agents/skills/pdf/SKILL.md", skill("Ours"))
    put(".claude/skills/pdf", link=".agents/skills/pdf")
    put(".claude/skills/broken/SKILL.md", "No header")
    put("../home/.claude/skills/pdf/SKILL.md", skill("Theirs"))
    put("../dotfiles/ship/SKILL.md", skill("Ship", "disable-model-invocation: true\n"))
    put("../home/.claude/skills/ship", link="../dotfiles/ship")
    put(".claude/commands/git/Push.MD", "# Push it\nNow")
    put(".claude/commands/empty.md")
    put("../home/.claude/commands/push.md", "Theirs")
    setup = load()
    assert setup.banner() == ["2 skills: pdf, ship.", "1 command: /push."]
    assert {name: command.description for name, command in setup.commands.items()} == {
        "/git:push": "Push it",
        "/push": "Push it",
        "/pdf": "Ours",
        "/ship": "Ship",
    }
    assert setup.commands["/ship"].expand("v2") == "Ship v2"
    assert (await setup.skills[0].invoke({"name": "ship"})).status == "error"
    assert len(setup.problems) == 2


@pytest.mark.parametrize(
    ("template", "arguments", "message"),
    [
        ("Fix $ARGUMENTS.", r"$1 \1 it's", r"Fix $1 \1 it's."),
        ("$2 then $1", "'a b' don't", "don't then a b"),
        ("$0, $1, $ARGUMENTS[0]", 'a "b c"', "a, b c, a"),
        ("---\nargument-hint: [pr] [level]\n---\nPR $1 $2.", "7", "PR 7 ."),
        ("Under $5, $10 or $1.50", "please", "Under $5, $10 or $1.50\n\nplease"),
        ("Status: !`git status`", "", "Status: (run `git status` to see)"),
        ("Review @$1.", "a.py", '<file path="a.py">\nx = 1\n</file>\n\nReview @a.py.'),
    ],
)
def test_a_command_s_arguments(put, template, arguments, message):
    put("a.py", "x = 1")
    put(".claude/commands/do.md", template.replace("\n", "\r\n"), encoding="utf-8-sig")
    assert load().commands["/do"].expand(arguments) == message


def test_mcp_servers_have_their_variables_filled_in_and_a_bad_one_costs_no_other(put, tmp_path, monkeypatch):
    monkeypatch.setenv("TOKEN", "made-up-${HOME}")
    servers = {
        "local": {"command": "run", "args": ["${UNSET_HERE:-a b}", 1], "env": {"KEY": "${TOKEN}"}, "note": 1},
        "web": {"type": "http", "url": "http://localhost/mcp", "headers": {"Key": "${NO:-${env:TOKEN}}"}},
        "off": {"command": "run", "disabled": True},
        "unset": {"command": "${UNSET_HERE}"},
        "old": {"type": "sse", "url": "http://localhost/sse"},
        "odd": [],
    }
    put(".mcp.json", json.dumps({"mcpServers": servers}), encoding="utf-16")
    file = McpFile.find(tmp_path)
    found, problems = file.servers()
    assert found == {
        "local": {"command": ["run", "a b", "1"], "env": {"KEY": "made-up-${HOME}"}, "cwd": file.path.parent},
        "web": {"url": "http://localhost/mcp", "headers": {"Key": "made-up-${HOME}"}},
    }
    for problem, cause in zip(problems, ["UNSET_HERE is not set", "'sse'", "command or a url"], strict=True):
        assert cause in problem
    assert file.describe()[0] == "local: run '${UNSET_HERE:-a b}' 1 with KEY=${TOKEN}"


def test_trust_is_of_one_content_in_one_place(put, tmp_path):
    assert McpFile.find(tmp_path) is None
    for name in (".mcp.json", "copy/.mcp.json"):
        put(name, '{"a": {"command": "one"}}')
    shown = McpFile.find(tmp_path)
    assert not shown.is_trusted
    put(".mcp.json", '{"a": {"command": "two"}}')
    shown.trust()
    assert shown.servers()[0]["a"]["command"] == ["one"]
    assert not McpFile.find(tmp_path).is_trusted
    assert not McpFile(tmp_path / "project/copy/.mcp.json", tmp_path).is_trusted
    put(".mcp.json", '{"a": {"command": "one"}}')
    assert McpFile.find(tmp_path).is_trusted
    assert [stat.S_IMODE(path.stat().st_mode) for path in (tmp_path / "trusted").iterdir()] == [0o600]


@pytest.mark.parametrize(("text", "cause"), [('{"a": 1,}', "line 1"), ("[]", "must hold an object")])
def test_a_broken_mcp_file_is_named(put, tmp_path, text, cause):
    put(".mcp.json", text)
    with pytest.raises(UsageError, match=rf"\.mcp\.json.*{cause}"):
        McpFile.find(tmp_path)
