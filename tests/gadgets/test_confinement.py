import asyncio
import os
import shutil
import socket
import subprocess
import sys
import time

import pytest

from midstream import UsageError
from midstream.gadgets import Workspace

CONNECT = "import socket, sys; socket.socket({}).connect({!r})"


async def shell(workspace, script, **options):
    return await workspace.run_command.invoke({"argv": ["sh", "-c", script], **options})


async def python(workspace, script):
    return await workspace.run_command.invoke({"argv": [sys.executable, "-S", "-c", script]})


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


async def test_only_the_workspace_and_a_private_folder_take_writes(confined, root):
    (root.parent / "outside").write_text("kept")
    (root / "link").symlink_to("../outside")
    (root / "sub").mkdir()
    result = await shell(
        confined, 'echo a > made; f=$(mktemp); echo b > "$f"; cat "$f"; echo "$f"', cwd="sub"
    )
    _, kept, temporary = result.result.splitlines()
    assert (kept, (root / "sub/made").read_text(), os.path.lexists(temporary)) == ("b", "a\n", False)
    result = await shell(confined, "cat link; echo x > link; echo x > ../outside; touch ../new")
    assert result.error.count("Read-only file system") == 3
    assert "kept" in result.error
    assert sorted(path.name for path in root.parent.iterdir()) == ["outside", "project"]


async def test_a_command_has_no_privileges_and_sees_no_other_process(confined):
    result = await shell(confined, f"grep CapEff /proc/self/status; test ! -e /proc/{os.getpid()}/cmdline")
    assert result.result.split()[-1] == "0" * 16


async def test_repositories_are_read_only_wherever_they_are_kept(confined, root):
    for name in (".git/config", "a/b/.git/config", "store/trees/t/HEAD", "store/config"):
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text("kept")
    (root / "tree").mkdir()
    (root / "tree/.git").write_text("gitdir: ../store/trees/t\n")
    (root / "store/trees/t/commondir").write_text("../..\n")
    before = contents(root)
    files = [".git/config", ".git/new", "a/b/.git/config", "tree/.git", "store/config", "store/trees/t/HEAD"]
    script = "".join(f"echo x > {name}; " for name in files)
    await shell(confined, script + "for f in .git a a/b tree store; do mv $f $f.moved; done; touch a/b/ran")
    for name in [*files, "new/.git/config"]:
        assert "read-only" in (await confined.write_file.invoke({"file_path": name, "content": "x"})).error
    assert contents(root) == before | {root / "a/b/ran": b""}


async def test_no_repository_can_be_started_at_the_root_even_after_another_command_ends(confined, root):
    os.mkfifo(root / "gate")
    slow = asyncio.create_task(shell(confined, "touch up; cat gate; rmdir .git; mkdir -p .git/hooks"))
    while not (root / "up").exists() and not slow.done():
        await asyncio.sleep(0.01)
    await shell(confined, "true")
    (root / "gate").write_text("")
    assert "Read-only file system" in (await slow).error
    assert not (root / ".git").exists()


async def test_an_empty_git_folder_of_the_users_own_stays(confined, root):
    (root / ".git").mkdir()
    assert "Read-only file system" in (await shell(confined, "touch .git/x")).error
    assert list((root / ".git").iterdir()) == []


async def test_git_reads_a_repository_that_lies_above_the_root(confined, root):
    subprocess.run(["git", "init", "-q", root.parent], check=True)
    (root / "f").touch()
    assert (await shell(confined, "git status --short -uall")).result == "Exit status 0.\n?? f\n"
    assert "Read-only file system" in (await shell(confined, "git add f")).error


async def test_a_linked_repository_is_refused(confined, root):
    (root / "store").mkdir()
    (root / ".git").symlink_to("store")
    assert "cannot protect" in (await shell(confined, "touch ran")).error
    assert not (root / "ran").exists()


async def test_the_programs_own_environment_is_read_only(confined, root, monkeypatch):
    (root / "venv").mkdir()
    monkeypatch.setattr(sys, "prefix", str(root / "venv"))
    assert "Read-only file system" in (await shell(confined, "touch venv/x")).error


async def test_there_is_no_network_unless_it_is_allowed(confined, root):
    with socket.create_server(("127.0.0.1", 0)) as server:
        script = CONNECT.format("", server.getsockname())
        assert "ConnectionRefusedError" in (await python(confined, script)).error
        assert (await python(Workspace(root, sandbox=True, network=True), script)).status == "ok"


@pytest.mark.parametrize("place", ["s", "../s"])
async def test_a_socket_on_the_file_system_is_shut(confined, workspace, root, place):
    path = os.path.normpath(root / place)
    with socket.create_server(path, family=socket.AF_UNIX):
        script = CONNECT.format("socket.AF_UNIX", path)
        assert (await python(workspace, script)).status == "ok"
        assert "ConnectionRefusedError" in (await python(confined, script)).error


async def test_background_processes_are_ended_and_named(confined, all_ended):
    result = await shell(confined, "exec 3>alive; setsid sleep 60 & exit 3")
    assert result.error.startswith("Exit status 3. Its background processes were ended (sleep)")
    assert all_ended()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the refusal names Linux")
def test_it_refuses_where_it_cannot_confine(root, monkeypatch):
    shell = shutil.which("sh")
    monkeypatch.setenv("PATH", f"{root}:{root.parent}")
    with pytest.raises(UsageError, match="apt install bubblewrap"):
        Workspace(root, sandbox=True)
    for folder, message in (
        (root.parent, r"\(bwrap: not permitted\).*user namespaces"),
        (root, "Install it"),
    ):
        (folder / "bwrap").write_text(f"#!{shell}\necho bwrap: not permitted >&2; exit 1")
        (folder / "bwrap").chmod(0o755)
        with pytest.raises(UsageError, match=message):
            Workspace(root, sandbox=True)


@pytest.mark.real
def test_a_killed_program_leaves_no_process_and_no_placeholder(confined, root, all_ended):
    script = "import asyncio, sys, midstream.gadgets as g\n"
    script += "asyncio.run(g.Workspace('.', sandbox=True).RunCommand.invoke({'argv': sys.argv[1:]}))"
    command = ["sh", "-c", "exec 3>alive; setsid sleep 60 & touch up; wait"]
    with subprocess.Popen([sys.executable, "-c", script, *command], cwd=root) as program:
        while not (root / "up").exists() and program.poll() is None:
            time.sleep(0.01)
        program.kill()
    assert all_ended()
    while (root / ".git").exists():  # The test's timeout ends this wait.
        time.sleep(0.01)
