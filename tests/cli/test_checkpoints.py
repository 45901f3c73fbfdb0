"""Undo and redo, with a scripted model, real commands and real git."""

import asyncio
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest

from midstream import Agent, Store, UsageError
from midstream._cli.chat.mentions import mentioned
from midstream._cli.checkpoints import Checkpoints, restore, scan, store
from midstream.gadgets import Workspace
from midstream.testing import ScriptedModel


def sh(script):
    return ScriptedModel.call("RunCommand", {"argv": ["sh", "-ec", script]})


def write(name, content):
    return ScriptedModel.call("WriteFile", {"file_path": name, "content": content})


def edit(name, search, replace):
    return ScriptedModel.call("EditFile", {"file_path": name, "search": search, "replace": replace})


class Project:
    def __init__(self, root, home):
        self.root, self.home, self.warnings = root, home, []
        self.checkpoints = Checkpoints(root, home, self.warnings.append)

    def sh(self, script):
        env = {"PATH": os.environ["PATH"]}
        subprocess.run(["sh", "-ec", script], cwd=self.root, env=env, check=True, capture_output=True)

    async def turn(self, *calls, chat="chat", message="Do it", approve=lambda call: True):
        gadgets = [g if g.read_only else g.with_options(needs_approval=True) for g in Workspace(self.root)]
        model = ScriptedModel([*([call] for call in calls), "Done."], protocol="native")
        hooks = [self.checkpoints.turn(chat, message)]
        result = await Agent(model, gadgets=gadgets, hooks=hooks, approve=approve).run("Go")
        assert {r.status for step in result.steps for r in step.results} <= {"ok"}

    async def plan(self, direction="undo", chat="chat"):
        return await self.checkpoints.plan(chat, direction)

    async def do(self, direction, chat="chat", conflicts=()):
        plan = await self.plan(direction, chat)
        assert plan.conflicts == list(conflicts)
        return " ".join([*plan.describe(), await self.checkpoints.apply(plan)])

    def state(self):
        found = {}
        for folder, folders, files in os.walk(self.root):
            for path in (Path(folder, name) for name in (*folders, *files)):
                mode = path.lstat().st_mode
                read = os.readlink if stat.S_ISLNK(mode) else Path.read_bytes if stat.S_ISREG(mode) else bool
                found[str(path.relative_to(self.root))] = mode, read(path)
        return found

    def text(self, name):
        return (self.root / name).read_text()

    async def round_trip(self, *calls):
        before = self.state()
        await self.turn(*calls)
        after = self.state()
        assert after != before
        await self.do("undo")
        assert self.state() == before
        await self.do("redo")
        assert self.state() == after
        assert not self.warnings


@pytest.fixture
async def project(tmp_path):
    (tmp_path / "project").mkdir()
    project = Project(tmp_path / "project", tmp_path / "data" / "checkpoints")
    yield project
    await project.checkpoints.aclose()


async def test_every_kind_of_change_goes_back_and_forth_exactly(project):
    project.sh(r"""
        printf 'a\r\nb\n' > crlf.txt; printf '\0\377' > binary; echo k > key; chmod 600 key; echo s > run.sh
        mkdir -p private/deep empty was_folder linked elsewhere; chmod 700 private; echo p > private/deep/p
        echo f > was_file; echo g > was_folder/g; ln -s ./crlf.txt/ link; echo m > mode; echo same > stamped
        echo x > linked/x; echo y > elsewhere/x
        for name in ':(top)*' '-n' '"q\' "$(printf 'a\nb')" "$(printf 'caf\351')" 'git~1'; do
            echo o > "./$name"
        done
    """)
    await project.round_trip(
        write("new/deep/file.py", "new\n"),
        sh(r"""
            printf 'c\r\n' >> crlf.txt; rm -r binary key private empty was_file was_folder link linked
            chmod +x run.sh; chmod 640 mode; mkdir -p was_file made/empty; echo i > was_file/i
            echo h > was_folder; ln -s nowhere link; ln -s elsewhere linked; rm ./:* ./-n \"* a?b caf* git~1
            touch -r stamped time; echo SAME > stamped; touch -r time stamped; chmod 555 was_file
        """),
    )


@pytest.mark.parametrize("seed", range(int(os.environ.get("MIDSTREAM_TEST_SEEDS", 1))))
@pytest.mark.real
async def test_random_turns_are_undone_one_by_one(project, seed):
    chance, states = random.Random(seed), [project.state()]
    for _ in range(4):
        lines = []
        for _ in range(6):
            a, b = ("/".join(chance.choices("ab", k=chance.randint(1, 3))) for _ in range(2))
            options = [f"mkdir -p {a}", f"echo {chance.random()} > {a}", f"rm -r {a}", f"mv {a} {b}"]
            lines.append(f"{chance.choice([*options * 2, f'chmod 750 {a}', f'ln -s {b} {a}'])} || true")
        await project.turn(sh("\n".join(lines[:3])), sh("\n".join(lines[3:])))
        states.append(project.state())
    for direction, expected in (("undo", states[-2::-1]), ("redo", states[1:])):
        for state in expected:
            await project.do(direction)
            assert project.state() == state
        assert await project.plan(direction) is None


async def test_git_settings_change_nothing_and_repositories_are_left_alone(project, tmp_path, monkeypatch):
    project.sh(r"""
        git init -q; git init -q nested; echo n > nested/n; echo '*.gen' > .gitignore; echo g > kept.gen
        git add -f kept.gen; printf '* text=auto eol=lf ident filter=bad\n' > .gitattributes
        printf '$Id: x $\r\n' > dos; git config core.fsmonitor 'touch ran'
    """)
    (tmp_path / ".gitconfig").write_text('[core]\nautocrlf=true\n[filter "bad"]\nclean=false\nrequired\n')
    for name in ("HOME", "GIT_DIR", "GIT_OBJECT_DIRECTORY", "GIT_INDEX_FILE", "GIT_WORK_TREE"):
        monkeypatch.setenv(name, str(tmp_path))
    await project.round_trip(sh("rm dos nested/n; echo m > nested/m; echo h > kept.gen"))
    assert not (project.root / "ran").exists()


async def test_a_subfolder_follows_its_repository_s_rules_unless_they_ignore_it(project):
    project.sh("git init -q ..; echo 'project/*.log' > ../.gitignore")
    await project.turn(sh("touch a.log b"))
    assert (await project.plan()).files == ["b"]
    project.sh("echo '*' > ../.gitignore")
    later = Project(project.root, project.home)
    await later.round_trip(sh("touch c"))
    await later.checkpoints.aclose()


async def test_what_is_not_covered_is_named_and_never_deleted(project, monkeypatch):
    monkeypatch.setattr(scan, "MAX_FILE_BYTES", 50)
    project.sh("printf '.env\nbuild/\n' > .gitignore; echo k > .env; mkdir build; seq 99 > big; echo > grows")
    await project.turn(sh("echo build/ > .gitignore; echo small > big; seq 99 > grows; mkfifo pipe"))
    said = await project.do("undo")
    assert "that stays: .env, big, grows." in said
    assert "(build)" in said
    assert [project.text(name) for name in (".env", "big")] == ["k\n", "small\n"]
    assert project.text("grows").endswith("99\n")


async def test_an_ignored_file_that_a_gadget_wrote_is_covered(project):
    project.sh("echo out > .gitignore; mkdir out; echo old > out/a")
    await project.round_trip(edit("out/a", "old", "new"), write("out/x/b", "b"), sh("echo more >> out/x/b"))


async def test_a_hard_link_follows_but_a_new_one_is_not_written_through(project, tmp_path):
    project.sh("echo 1 | tee a b; ln a ../a; echo shared > ../b")
    await project.turn(sh("echo 2 > a; ln -f ../b b"))
    await project.do("undo")
    assert [project.text(name) for name in ("a", "../a", "b", "../b")] == ["1\n", "1\n", "1\n", "shared\n"]


async def test_a_turn_that_is_stopped_during_a_command_is_covered(project):
    turn = asyncio.create_task(project.turn(sh("touch a; exec sleep 60")))
    while not (project.root / "a").exists():
        await asyncio.sleep(0.01)
    turn.cancel()
    await asyncio.wait([turn])
    await project.do("undo")
    assert project.state() == {}


async def test_what_a_background_command_does_during_its_turn_is_covered(project):
    script = "while [ ! -e go ]; do sleep 0.01; done; touch late; echo ready"
    start = ScriptedModel.call("RunCommand", {"argv": ["sh", "-c", script], "background": True}, id="job")
    wait = ScriptedModel.call("ReadCommand", {"id": "job", "until": "ready"})
    await project.round_trip(start, write("go", ""), wait)
    assert sorted(project.state()) == ["go", "late"]


async def test_a_later_edit_is_a_conflict_and_comes_back_with_redo(project):
    project.sh("echo 1 > a; echo 1 > b")
    await project.turn(sh("echo 2 > a; echo 2 > b; mkdir d; touch d/theirs"))
    stale = await project.plan()
    project.sh("echo mine >> a; echo mine > d/mine")
    edited = project.state()
    with pytest.raises(UsageError, match="changed meanwhile"):
        await project.checkpoints.apply(stale)
    assert "+mine" in (await project.plan()).conflict_diff
    assert project.state() == edited
    await project.do("undo", conflicts=["a"])
    assert [project.text(name) for name in ("a", "b", "d/mine")] == ["1\n", "1\n", "mine\n"]
    await project.do("redo")
    assert project.state() == edited


async def test_edits_between_a_turn_s_calls_are_the_user_s(project):
    async def approve(call):
        await project.checkpoints.diff("chat")  # the last call's checkpoint is done
        project.sh("echo mine >> notes; echo mine >> shared")
        return True

    await project.turn(sh("echo 1 >> shared; touch a"), sh("echo 2 >> shared"), approve=approve)
    await project.do("undo", conflicts=["shared"])
    assert project.text("notes") == "mine\nmine\n"
    assert not (project.root / "a").exists()


async def test_nothing_is_written_through_a_link_that_took_a_folder_s_place(project, tmp_path):
    project.sh("mkdir d ../outside; echo 1 > d/a")
    await project.turn(sh("rm d/a"))
    project.sh("rmdir d; ln -s ../outside d")
    await project.do("undo", conflicts=["d"])
    assert project.text("d/a") == "1\n"
    assert not list((tmp_path / "outside").iterdir())


async def test_a_turn_with_nothing_to_take_back_shields_the_one_before(project):
    await project.turn(write("feature", "x"), message="Write it")
    await project.turn(sh("true"), message="Test it")
    await project.turn(message="Thanks")
    assert 'nothing to take back of the turn "Test it"' in await project.do("undo")
    assert project.text("feature") == "x"
    assert 'Taking back the turn "Write it": feature.' in await project.do("undo")


@pytest.mark.real
async def test_chats_in_one_folder_are_kept_apart(project):
    other = Project(project.root, project.home)

    async def approve(call):
        await project.checkpoints.diff("chat")
        if "second" in str(call.parameters):
            await other.turn(sh("touch theirs"), chat="other")
            with pytest.raises(UsageError, match="still running"):
                await other.plan(chat="chat")
        return True

    await project.turn(sh("touch first"), sh("touch second"), approve=approve)
    await project.turn(sh("touch third"), message="")
    await other.do("undo", chat="chat")
    assert list(project.state()) == ["theirs"]
    await other.checkpoints.aclose()


@pytest.mark.real
async def test_another_chat_s_work_during_a_command_is_not_undone_unasked(project):
    other = Project(project.root, project.home)
    script = "touch ours; while [ ! -e ../go ]; do sleep 0.01; done"
    turn = asyncio.create_task(project.turn(sh(script)))
    while not (project.root / "ours").exists():
        await asyncio.sleep(0.01)
    await other.turn(write("written", "x"), chat="other")
    await other.turn(sh("touch touched"), chat="other")
    project.sh("touch ../go")
    await turn
    plan = await project.plan()
    assert (plan.files, plan.conflicts) == (["ours", "touched"], ["touched"])
    await other.checkpoints.aclose()


async def test_the_diff_has_the_whole_chat_and_none_of_the_user_s_edits(project):
    project.sh("echo 1 > a")
    for script in ("echo 2 > a", "echo 3 > a; echo b > b"):
        await project.turn(sh(script))
    project.sh("echo mine >> b")
    for script in ("echo c >> b", "echo undone > a"):
        await project.turn(sh(script))
    await project.do("undo")
    lines = [line for line in await project.checkpoints.diff("chat") if line[0] in "+-"]
    assert " ".join(lines) == "--- a/a +++ b/a -1 +3 --- /dev/null +++ b/b +b --- a/b +++ b/b +c"


async def test_a_failed_write_leaves_everything_as_it_was(project, monkeypatch):
    project.sh("mkdir d; echo 1 | tee a d/b z")
    await project.turn(sh("echo 2 | tee a z; rm -r d; echo file > d; mkdir new; touch new/n"))
    before, real = project.state(), restore._write

    def full_disk(path, entry, data):
        if path.name == "z":
            raise OSError(28, "No space left on device")
        real(path, entry, data)

    monkeypatch.setattr(restore, "_write", full_disk)
    with pytest.raises(UsageError, match="nothing was changed: No space"):
        await project.do("undo")
    assert project.state() == before


KILLED = """
import asyncio, os, sys
from contextlib import closing
from pathlib import Path
from cli.test_checkpoints import Project, restore, sh

async def main():
    project = Project(Path(sys.argv[1]), Path(sys.argv[2]))
    real = restore._write
    restore._write = lambda path, *rest: os.kill(os.getpid(), 9) if path.name == "b" else real(path, *rest)
    if sys.argv[3:]:
        await project.turn(sh(sys.argv[3].format(os.getpid())))
    await project.do("undo", conflicts=["c"])

asyncio.run(main())
"""


async def killed(project, *script):
    env = {**os.environ, "PYTHONPATH": str(Path(__file__).parents[1])}
    arguments = ("-c", KILLED, project.root, project.home, *script)
    process = await asyncio.create_subprocess_exec(sys.executable, *arguments, env=env)
    assert await process.wait() == -signal.SIGKILL


@pytest.mark.real
async def test_a_kill_during_a_command_or_an_undo_loses_nothing(project):
    project.sh("echo 1 | tee a b c")
    before = project.state()
    await killed(project, "echo 2 | tee a b c; kill -9 {}")
    (ended,) = project.home.glob("*/turns/*.ended")
    while not ended.stat().st_size or (project.root / "c").stat().st_ctime_ns <= ended.stat().st_mtime_ns:
        project.sh("echo mine > c")
    edited = project.state()
    await killed(project)
    assert (project.text("a"), project.text("b")) == ("1\n", "2\n")
    await project.plan()
    assert project.state() == edited
    await project.do("undo", conflicts=["c"])
    assert project.state() == before


@pytest.mark.real
async def test_old_turns_and_their_content_are_pruned(project, monkeypatch):
    monkeypatch.setattr(store, "KEPT_TURNS", 1)
    for number in range(3):
        await project.turn(sh(f"echo version{number} > a"))
    (folder,) = project.home.iterdir()
    (project.home / "unused").mkdir()
    for path in (folder / "pruned", project.home / "unused"):
        os.utime(path, (0, time.time() - 31 * 86_400))
    await project.turn()
    await project.do("undo")
    assert project.text("a") == "version1\n"
    assert await project.plan() is None
    dump = ["git", "--git-dir", folder / "git", "cat-file", "--batch", "--batch-all-objects"]
    stored = subprocess.check_output(dump)
    assert (b"version0" in stored, b"version2" in stored) == (False, True)
    assert list(project.home.iterdir()) == [folder]
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700


async def test_a_store_inside_the_project_is_left_out(tmp_path):
    project = Project(tmp_path, tmp_path / ".local/share/midstream/checkpoints")
    await project.turn(sh("touch a .local/share/midstream/chat"))
    assert (await project.plan()).files == ["a"]
    await project.checkpoints.aclose()


async def test_in_too_large_a_folder_the_gadgets_changes_are_still_covered(project, monkeypatch):
    monkeypatch.setattr(scan, "MAX_NEW_FILES", 2)
    project.sh("touch a b c")
    await project.turn(sh("touch d"), write("e", "e"))
    assert "were not recorded" in await project.do("undo")
    assert sorted(project.state()) == ["a", "b", "c", "d"]
    assert len(project.warnings) == 1


async def test_without_git_the_turn_runs_and_the_cause_is_named(project, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    await project.turn(write("a", "a"), write("b", "b"))
    assert project.text("b") == "b"
    (warning,) = project.warnings
    assert "git is not installed" in warning
    with pytest.raises(UsageError, match="Cannot undo: git is not installed"):
        await project.plan()


async def test_caches_are_neither_taken_back_nor_named(project):
    await project.turn(
        sh("mkdir -p a/__pycache__ .pytest_cache; touch a/__pycache__/m.pyc .pytest_cache/v a/m")
    )
    assert "cache" not in "".join(await project.checkpoints.diff("chat"))
    said = await project.do("undo")
    assert "cache" not in said
    assert 'the turn "Do it": a/m.' in said
    assert "Took back 1 change." in said


async def test_a_store_that_is_open_is_neither_taken_back_nor_attached(project):
    with closing(Store(project.root / "own.db")) as own:
        model = ScriptedModel([[sh("echo a > a")], "Done."])
        agent = Agent(model, gadgets=Workspace(project.root), hooks=[project.checkpoints.turn("chat", "Go")])
        project.sh("ln -s own.db own.png")
        await agent.run("Go", conversation=own.conversation("chat"))
        assert (await project.plan()).files == ["a"]
        for name in ("own.db", "own.png"):
            with pytest.raises(UsageError, match="a database that this program has open"):
                mentioned(f"See @{project.root / name}")


async def test_the_only_copy_of_what_was_ignored_is_not_deleted(project):
    project.sh("printf '.env\\ndata\\n' > .gitignore; echo key > .env; mkdir data; echo d > data/d")
    await project.turn(sh("mv .env saved; mv data kept; echo new > new"))
    assert "stays: .env, data, kept, saved." in await project.do("undo")
    assert sorted(project.state()) == [".gitignore", "kept", "kept/d", "saved"]
