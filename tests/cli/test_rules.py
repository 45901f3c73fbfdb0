"""Rules, the sandbox, and what asks whatever is allowed."""

import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from cli.program import ENTER
from support.server import Call, Gate
from support.shared import missing

from midstream import GadgetCall, UsageError
from midstream._cli.approval.rules import Rules, caution, is_secret, offer
from midstream._cli.settings import load_settings
from midstream.gadgets import Workspace


def command(line, **more):
    return GadgetCall("RunCommand", {"argv": shlex.split(line), **more}, "id")


def run(line):
    return Call("RunCommand", {"argv": shlex.split(line)})


def write(name):
    return Call("WriteFile", {"file_path": name, "content": "new\n"})


def rules(**flags):
    return Rules.of(load_settings(flags), Workspace("."))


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
    ],
)
def test_what_always_covers(approved, also, but_not):
    rule = offer(command(approved), is_built_in=True)
    assert rule.allows(command(also))
    assert not rule.allows(command(but_not))


def test_an_exact_command_is_allowed_in_its_own_folder_only():
    rule = offer(command("python a.py"), is_built_in=True)
    assert rule.allows(command("python a.py", cwd="./"))
    assert not rule.allows(command("python a.py", cwd="other"))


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
    ],
)
@pytest.mark.usefixtures("here")
def test_what_a_deny_rule_covers(rule, line, is_denied):
    (parsed,) = rules(deny=[rule]).denied
    assert parsed.denies(command(line)) is is_denied
    as_text = GadgetCall("RunCommand", {"argv": json.dumps(shlex.split(line))}, "id")
    assert parsed.denies(as_text) is is_denied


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
    ],
)
@pytest.mark.usefixtures("here")
def test_a_bad_rule_is_named_with_its_source(program, rule, cause):
    with pytest.raises(UsageError, match=r"^--allow ") as caught:
        rules(allow=[rule])
    assert cause in str(caught.value)
    program.configure(f"deny = [{json.dumps(rule)}]")
    with pytest.raises(UsageError, match=f"^{program.config}: deny "):
        rules()


def test_which_files_count_as_secret():
    secret = [".env", ".ENV", ".env.local", "prod.env", ".envrc", "id_rsa", "tls.key", ".netrc"]
    plain = [".env.example", "environment.py", "id_rsa.pub", "credentials.py", "keys.py"]
    assert [name for name in secret + plain if is_secret(Path(name))] == secret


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
    found = caution(command(line), on_terminal=True)
    assert warning in found if warning else found is None


def test_rules_decide_in_a_pipe_and_the_folder_grants_nothing(program):
    program.configure('allow = ["WriteFile"]\ndeny = ["touch no"]')
    (program.folder / ".git").mkdir()
    (program.folder / "link").symlink_to(".git")
    (program.folder / ".env").write_text("KEY=1")
    for name in ("config.toml", "midstream.toml", "AGENTS.md"):
        (program.folder / name).write_text('allow = ["RunCommand"]')
    calls = [write("a"), run("touch b"), Call("ReadFile", {"file_path": ".env"})]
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
    assert terminal.text.count("This file may hold secrets.") == 4
    assert (program.folder / "b").exists()
    assert not (program.folder / ".git").exists()
    assert "hunter2" not in server.requests[1].text
    assert server.requests[1].results[2].endswith(": no need to run it all")


@pytest.mark.real
def test_an_allowed_write_asks_if_the_file_has_changed_since_the_model_read_it(program):
    file, gate = program.folder / "a", Gate()
    file.write_text("old\n")
    edit = Call("EditFile", {"file_path": "a", "search": "old", "replace": "older"})
    program.serve([Call("ReadFile", {"file_path": "a"}), edit, write("a")], [gate, write("a")], "Done.")
    terminal = program.open("agent", "--allow", "WriteFile", "--allow", "EditFile", "Go")
    terminal.see("✓ WriteFile")
    file.write_text("new\nmine\n")
    gate.open()
    terminal.see("  -mine\n  This file has changed since the model read it.")
    terminal.reply("Allow?", "n" + ENTER)
    assert terminal.exit_code() == 0
    assert file.read_text() == "new\nmine\n"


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
