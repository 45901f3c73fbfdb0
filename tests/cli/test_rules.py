"""Rules, the sandbox, and what asks whatever is allowed."""

import json
import os
import shlex
import shutil
import sys
from contextlib import AsyncExitStack

import pytest
from cli.program import ENTER
from support.server import Call
from support.shared import missing

from midstream import Gadget, GadgetCall, UsageError
from midstream._cli.agent.coding_agent import CodingAgent, open_coding_agent
from midstream._cli.settings import load_settings


def command(line, **more):
    return GadgetCall("RunCommand", {"argv": shlex.split(line), **more}, "id")


def run(line):
    return Call("RunCommand", {"argv": shlex.split(line)})


def write(name):
    return Call("WriteFile", {"file_path": name, "content": "new\n"})


def read(name):
    return Call("ReadFile", {"file_path": name})


def policy(**flags):
    coding = CodingAgent(load_settings(flags), AsyncExitStack(), can_ask=False)
    names = [coding.policy.guarded(gadget).name for gadget in coding.workspace]
    coding.policy.require_matches([*names, "notes_add", "notebook"])
    return coding.policy


def fate(policy, call):
    call = call if isinstance(call, GadgetCall) else GadgetCall(call.name, call.arguments, "id")
    return "denied" if policy.before_call(call) else "runs" if policy.approve(call) else "asks"


def after_always(call):
    rules = policy()
    rules.always.add(rules.question(call, is_built_in=True).always)
    return rules


@pytest.mark.parametrize(
    ("approved", "also", "but_not"),
    [
        ("git status", "git status --short", "git checkout -- ."),
        ("git status", "git status", "./git status"),
        ("git -C sub status", "git -C sub status", "git -C sub reset --hard"),
        ("npm test", "npm test -- -u", "npm publish"),
        ("pytest -q", "pytest tests/a.py", "python -m pytest"),
        ("sh -c ls", "sh -c ls", "sh -c 'rm a'"),
        ("/bin/bash build", "/bin/bash build", "/bin/bash build --wipe"),
        ("python3.12 manage", "python3.12 manage", "python3.12 manage flush"),
        ("env ls", "env ls", "env ls a"),
        ("uv run pytest", "uv run pytest", "uv run rm a"),
        ("rm a", "rm a", "rm a b"),
        ("python3 -m pytest -q", "python3 -m pytest tests", "python3 -m pip uninstall a"),
        ("git checkout -b new", "git checkout -b new", "git checkout -- ."),
        ("git stash list", "git stash list", "git stash clear"),
        ("git branch", "git branch", "git branch -D old"),
        ("git reset a", "git reset a", "git reset --hard"),
        ("git clean -n", "git clean -n", "git clean -fdx"),
        ("git push", "git push", "git push --force"),
        ("git diff", "git diff HEAD", "git diff --output=notes.md"),
        ("git commit -m a", "git commit -m b", "git commit --amend -m b"),
        ("pytest", "pytest -x", "pytest --basetemp=src"),
        ("make test", "make test", "make test clean"),
        ("docker compose up", "docker compose up", "docker compose down -v"),
    ],
)
def test_what_always_covers(here, approved, also, but_not):
    rules = after_always(command(approved))
    assert (fate(rules, command(also)), fate(rules, command(but_not))) == ("runs", "asks")


def test_an_exact_command_is_allowed_in_its_own_folder_only(here):
    rules = after_always(command("python a.py"))
    assert fate(rules, command("python a.py", cwd="./")) == "runs"
    assert fate(rules, command("python a.py", cwd="other")) == "asks"


@pytest.mark.parametrize(
    ("rule", "line", "is_denied"),
    [
        ("git push", "git push origin", True),
        ("git push", "/usr/bin/git -C . push", True),
        ("git push", "sh -c 'git add . && git push'", True),
        ("Git\xa0push", "git push", True),
        ("git push", "env A=1 git push", True),
        ("git push --force", "git push origin main --force", True),
        ("git push --force", "git push origin main", False),
        ("git push", "git commit -m push", False),
        ("git push", "git", False),
        ("rm", "grep rm notes", False),
        ("rm", "rmdir a", False),
        ("run_command", "ls", True),
        ("WriteFile", "ls", False),
        ("RunCommand not-installed apply", "not-installed apply", True),
    ],
)
@pytest.mark.usefixtures("here")
def test_what_a_deny_rule_covers(rule, line, is_denied):
    rules = policy(deny=[rule], yes=True)
    assert (fate(rules, command(line)) == "denied") is is_denied
    as_text = GadgetCall("RunCommand", {"argv": json.dumps(shlex.split(line))}, "id")
    assert (fate(rules, as_text) == "denied") is is_denied


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ("RunComand", "Did you mean 'RunCommand'?"),
        ("Edit", "Did you mean 'EditFile'?"),
        ("WriteFile,EditFile", "one gadget's name"),
        ("RunCommand(git:*)", "one gadget's name"),
        ("git *", "first words"),
        ("make && rm a", "one command"),
        ("git 'push", "No closing quotation"),
        (" ", "one gadget's name"),
        ("WebFetch", "The gadgets are: ListDirectory"),
        ("ReadFile .env", "one path or glob"),
        ("*.pem *.key", "one path or glob"),
        (".env notes.txt", "one path or glob"),
    ],
)
@pytest.mark.usefixtures("here")
def test_a_bad_rule_is_named_with_its_source(program, rule, cause):
    with pytest.raises(UsageError, match=r"^--allow ") as caught:
        policy(allow=[rule])
    assert cause in str(caught.value)
    program.configure(f"deny = [{json.dumps(rule)}]")
    with pytest.raises(UsageError, match=f"^{program.config}: deny "):
        policy()


@pytest.mark.parametrize("rule", ["privat", "gti push"])
def test_a_flag_that_names_nothing_is_refused_but_the_config_serves_other_folders_too(program, here, rule):
    with pytest.raises(UsageError, match="names no gadget, program or file"):
        policy(deny=[rule])
    program.configure(f'deny = ["{rule}"]')
    assert fate(policy(), command(rule)) == "denied"


@pytest.mark.parametrize(
    ("rule", "covered", "other"),
    [
        ("private", "private/my notes.txt", "public.txt"),
        ("private/", "link/my notes.txt", "privateer"),
        ("private/my notes.txt", "./private/../private/my notes.txt", "private/other.txt"),
        ("*.txt", "private/my notes.txt", "a.md"),
        ("*.{{md,txt}}", "private/my notes.txt", "a.py"),
        ("./later.md", "later.md", "other.md"),
        ("{here}/private/**", "private/new/file", "a.md"),
    ],
)
def test_a_path_or_a_glob_is_denied_to_every_gadget(here, rule, covered, other):
    (here / "private").mkdir()
    (here / "private/my notes.txt").touch()
    (here / "link").symlink_to("private")
    rules = policy(deny=[rule.format(here=here)], yes=True)
    assert [fate(rules, call(covered)) for call in (read, write)] == ["denied"] * 2
    assert [fate(rules, call(other)) for call in (read, write)] == ["runs"] * 2
    if (here / covered).exists():
        assert fate(rules, command(f"cat '{covered}'")) == "denied"
        assert fate(rules, Call("notes_add", {"files": [covered]})) == "denied"


def test_an_allowed_path_can_be_changed_but_opens_no_command_link_or_secret(here):
    (here / "src").mkdir()
    (here / "src/.env").touch()
    (here / "src/link").symlink_to("../setup.py")
    rules = policy(allow=["src"])
    assert fate(rules, write("src/new/a.py")) == "runs"
    others = [write("a.py"), write("src/link"), write("src/.git/config"), read("src/.env"), run("rm -r src")]
    assert [fate(rules, call) for call in others] == ["asks"] * 5


def test_a_folder_gives_no_meaning_to_a_word_that_allows_a_program(program, here):
    for name in ("cat", "not-installed"):
        (here / name).mkdir()
    program.configure('allow = ["not-installed"]')
    rules = policy(allow=["cat"])
    assert [fate(rules, write(name)) for name in ("cat/a", "not-installed/a")] == ["asks"] * 2


def test_always_for_a_read_outside_covers_its_folder_but_no_secret_and_never_the_home_folder(here):
    for name in ("library/a.py", "library/inner/b.py", "library/.env", "other.py"):
        (here.parent / name).parent.mkdir(exist_ok=True)
        (here.parent / name).touch()
    rules = after_always(GadgetCall("ReadFile", {"file_path": "../library/a.py"}, "id"))
    names = "../library/inner/b.py", "../library/.env", "../other.py"
    assert [fate(rules, read(name)) for name in names] == ["runs", "asks", "asks"]
    assert not rules.question(GadgetCall("ReadFile", {"file_path": names[2]}, "id"), is_built_in=True).always


def test_yes_does_not_let_another_gadget_that_asks_be_given_a_secret(here):
    for name in (".env", "notes"):
        (here / name).touch()
    asks = policy(yes=True).guarded(
        Gadget(name="cat", execute=lambda path: path, schema={}, needs_approval=True)
    )
    assert [asks.needs_approval({"path": name}) for name in (".env", "notes")] == [True, False]


def test_a_rule_can_name_all_the_tools_of_a_server(here):
    rules = policy(deny=["notes_*"], yes=True)
    assert [fate(rules, Call(name, {})) for name in ("notes_add", "notebook")] == ["denied", "runs"]


@pytest.mark.parametrize(
    ("line", "warning"),
    [
        ("cat .env", "secrets"),
        ("sh -c 'grep KEY <.env | wc'", "secrets"),
        ("cp hook .git/hooks/pre-commit", "under .git"),
        ("sh -c 'echo x >.git/config'", "under .git"),
        ("grep -r credentials .", None),
        ("cat .git/HEAD", None),
        ("find . -not -path './.git/*'", None),
        ("git status", None),
    ],
)
def test_a_command_that_names_a_secret_or_git_asks_whatever_is_allowed(here, line, warning):
    (here / ".env").touch()
    question = policy(allow=["RunCommand"]).question(command(line), is_built_in=True)
    assert warning in question.warning if warning else question is None


@pytest.mark.real
def test_rules_decide_in_a_pipe_and_the_folder_grants_nothing(program):
    program.configure('allow = ["WriteFile"]\ndeny = ["touch no"]')
    (program.folder / ".git").mkdir()
    (program.folder / "link").symlink_to(".git")
    (program.folder / "notes").write_text("A note.")
    for name in ("config.toml", "midstream.toml", "AGENTS.md"):
        (program.folder / name).write_text('allow = ["RunCommand"]')
    calls = [write("a"), run("touch b"), read("notes")]
    calls += [run("touch no"), run("mkdir c"), write(".git/config"), write("link/config")]
    server = program.serve([*calls, Call("ListDirectory", {})], "Done.")
    program.run(
        "agent", "--allow", "touch", "--deny", "ListDirectory", "--deny", "RunScript", "--scripts", "Go"
    )
    assert "RunScript" not in server.requests[0].text
    results = server.requests[1].results
    assert ["denied" in result for result in results] == [False] * 3 + [True] * 5
    assert "forbid touch no" in results[3]
    assert {"a", "b", "no", "c"} & {file.name for file in program.folder.iterdir()} == {"a", "b"}
    assert not list((program.folder / ".git").iterdir())


@pytest.mark.real
def test_yes_approves_all_but_what_is_denied_which_can_fail_the_run(program):
    server = program.serve([write(".git/config"), run("git push"), write("later")], "Done.")
    output, errors = program.run("agent", "--yes", "--deny", "git push", "--fail-on-deny", "Go", code=4)
    assert (output, len(server.requests)) == ("", 1)
    assert "RunCommand was denied" in errors.splitlines()[-1]
    assert not (program.folder / "later").exists()


@pytest.mark.real
def test_git_and_secrets_ask_even_after_always(program):
    (program.folder / ".env").write_text("KEY=hunter2\n")
    (program.folder / "notes").symlink_to(".env")
    search = {"pattern": "KEY"}
    calls = [write("a"), write("b"), write(".git/hooks/pre-commit"), Call("SearchFiles", search)]
    calls += [Call("SearchFiles", search | {"path": ".env"}), Call("ReadFile", {"file_path": "notes"})]
    calls += [
        Call("EditFile", {"file_path": ".env", "search": "KEY=hunter3", "replace": ""}),
        run("cat .env"),
    ]
    server = program.serve(calls, "Done.")
    terminal = program.open("agent", "--allow", "ReadFile", "--allow", "cat", "Go")
    terminal.reply("Allow?", "a" + ENTER)
    terminal.see("This is under .git")
    terminal.reply("Allow?", "no need to run it all" + ENTER)
    for request in ("? SearchFiles", "? ReadFile", "? EditFile", "? RunCommand"):
        terminal.see(request)
        terminal.reply("Allow?", "n" + ENTER)
    assert terminal.exit_code() == 0
    assert terminal.text.count("(a)lways") == 1
    assert terminal.text.count("may hold secrets.\n  (y)es") == 4
    assert (program.folder / "b").exists()
    assert not (program.folder / ".git").exists()
    assert "hunter2" not in server.requests[1].text
    assert server.requests[1].results[2].endswith(": no need to run it all")


@pytest.mark.real
@pytest.mark.parametrize(
    ("flags", "seen"),
    [
        (["--yes"], [False] * 4),
        (["--allow", "cat", "--allow", "ReadFile", "--allow", "*"], [False] * 4),
        (["--allow", "cat .env"], [False, False, False, True]),
        (["--allow", ".env", "--allow", "cat"], [True] * 4),
    ],
)
def test_with_nobody_to_ask_a_secret_is_read_only_if_a_rule_names_it(program, flags, seen):
    (program.folder / ".env").write_text("KEY=hunter2\n")
    (program.folder / "AGENTS.md").symlink_to(".env")
    calls = [read(".env"), read("AGENTS.md"), Call("SearchFiles", {"pattern": "KEY"}), run("cat .env")]
    server = program.serve(calls, "Done.")
    program.run("agent", *flags, "Go")
    assert ["hunter2" in result for result in server.requests[1].results] == seen
    assert all(seen) or "hunter2" not in server.requests[0].text


@pytest.mark.real
def test_a_file_outside_is_read_with_approval_and_our_own_files_are_secrets(program):
    (program.folder.parent / "library.py").write_text("the source")
    program.configure('headers = { x-token = "hunter2" }')
    calls = [read("../library.py"), read(str(program.config)), write("../made")]
    server = program.serve(calls[0], "Done.", *[calls, "Done."] * 2)
    terminal = program.open("agent", "Go")
    terminal.see("outside")
    terminal.reply("Allow?", "y" + ENTER)
    assert terminal.exit_code() == 0
    assert server.requests[1].results == ["the source"]
    program.run("agent", "Go")
    assert "denied" in server.requests[3].results[0]
    program.run("agent", "--yes", "Go")
    assert server.requests[5].results[0] == "the source"
    assert "hunter2" not in server.requests[5].text
    assert not (program.folder.parent / "made").exists()


@pytest.mark.real
def test_a_variable_that_looks_secret_is_passed_only_by_name(program):
    program.env |= {"ONE_TOKEN": "first-value", "OTHER_TOKEN": "second-value"}
    server = program.serve(run("env"), "Done.")
    program.run("agent", "--yes", "--pass-env", "ONE_TOKEN", "Go")
    assert "first-value" in server.requests[1].text
    assert "second-value" not in server.requests[1].text


@pytest.mark.real
def test_an_unseen_file_is_replaced_only_after_a_mention_or_a_diff(program):
    file = program.folder / "a"
    file.write_text("old\n")
    server = program.serve(read("a"), "Read.", *[write("a"), "Done."] * 4)
    program.run("agent", "Read it")
    file.write_text("mine\n")
    terminal = program.open("agent", "--continue", "--allow", "WriteFile")
    terminal.reply(">", "Write" + ENTER)
    terminal.see("✗ WriteFile")
    assert file.read_text() == "mine\n"
    terminal.reply(">", "Write @a" + ENTER)
    terminal.see("✓ WriteFile")
    terminal.reply(">", "/undo" + ENTER)
    terminal.see("Took back")
    file.write_text("mine too\n")
    terminal.reply(">", "Write again" + ENTER + "/exit" + ENTER)
    assert terminal.exit_code() == 0
    assert file.read_text() == "mine too\n"
    assert "Wrote" not in server.requests[-1].results[-1]

    terminal = program.open("agent", "Write")
    terminal.see("-mine")
    terminal.reply("Allow?", "y" + ENTER)
    assert terminal.exit_code() == 0
    assert file.read_text() == "new\n"


async def test_with_no_terminal_of_its_own_the_agent_pauses_for_what_no_rule_allows(
    program, here, monkeypatch
):
    program.serve([write("a.md"), write("b.py")], "Done.")
    for name, value in program.server.env.items():
        monkeypatch.setenv(name, value)
    async with open_coding_agent(load_settings({"allow": ["*.md"]}), can_ask=True) as coding:
        agent = await coding.on("openai:any")
        paused = await agent.run("Go")
        assert [file.name for file in here.iterdir()] == ["a.md"]
        (request,) = paused.pending
        await agent.run(history=paused.history, answers={request.invocation_id: True})
    assert (here / "b.py").exists()


@pytest.mark.real
def test_a_write_to_the_config_asks_whatever_is_allowed(program):
    server = program.serve(write("config/midstream/config.toml"), "Done.")
    program.run("agent", "--allow", "WriteFile", "Go", cwd=program.folder.parent)
    assert "denied" in server.requests[1].results[0]


@pytest.mark.real
def test_the_sandbox_needs_no_approval_and_has_the_network_only_if_allowed(program):
    if not shutil.which("bwrap"):
        missing("bubblewrap is not installed")
    port = program.server.root.rpartition(":")[2]
    connect = f"import socket; socket.create_connection(('127.0.0.1', {port})); print('reached')"
    online = Call("RunCommand", {"argv": [os.path.realpath(sys.executable), "-c", connect]})
    server = program.serve([write("a"), run("touch b"), run("touch ../c"), online], "Done.", online, "Done.")
    assert program.open("agent", "--sandbox", "Go").exit_code() == 0
    assert sorted(file.name for file in program.folder.iterdir()) == ["a", "b"]
    assert not (program.folder.parent / "c").exists()
    assert "ConnectionRefusedError" in server.requests[1].results[3]
    program.configure("sandbox = true")
    program.run("agent", "--network", "Go")
    assert "\nreached" in server.requests[3].results[0]

    program.env["PATH"] = str(program.folder.parent / "nothing")
    _, errors = program.run("agent", "Go", code=2)
    assert "bubblewrap" in errors
    assert errors.count("\n") == 1
