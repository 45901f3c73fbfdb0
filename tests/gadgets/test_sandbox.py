import subprocess
import sys

import pytest

from midstream import MidstreamError, gadgets
from midstream.gadgets import PathSandboxException, Workspace, validate_path_is_within_cwd

CALLS = {
    "ListDirectory": lambda path: {"directory_path": path},
    "SearchFiles": lambda path: {"pattern": "hidden", "path": path},
    "ReadFile": lambda path: {"file_path": path},
    "WriteFile": lambda path: {"file_path": path, "content": "changed"},
    "EditFile": lambda path: {"file_path": path, "search": "hidden", "replace": "changed"},
    "RunCommand": lambda path: {"argv": ["touch", "made"], "cwd": path},
}
ESCAPES = [
    "..",
    "../project-2/file",
    "missing/../../project-2",
    "{outside}",
    "{outside}/file",
    "file-link",
    "folder-link",
    "folder-link/new/file",
    "dangling",
    "loop/../file-link",
    "nul\0byte",
    "~/file",
]


@pytest.fixture
def outside(root):
    folder = root.with_name("project-2")
    folder.mkdir()
    (folder / "file").write_text("hidden")
    links = {"file-link": folder / "file", "folder-link": folder, "dangling": folder / "new", "loop": "loop"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    return folder


@pytest.mark.parametrize("path", ESCAPES)
async def test_nothing_outside_is_read_listed_or_made(workspace, root, outside, monkeypatch, path):
    path = path.format(outside=outside)
    link = root.with_name("link")
    link.symlink_to(root)
    before = sorted(root.parent.rglob("*"))
    for gadget in (getattr(each, name) for each in (workspace, Workspace(link)) for name in CALLS):
        result = await gadget.invoke(CALLS[gadget.name](path))
        assert "outside the working directory" in result.error or "not a valid path" in result.error
    assert sorted(root.parent.rglob("*")) == before
    assert (outside / "file").read_text() == "hidden"
    monkeypatch.chdir(root)
    with pytest.raises(PathSandboxException):
        validate_path_is_within_cwd(path)


@pytest.mark.parametrize("folder", ["sub", "sub/../sub", "{root}/sub", "{link}/sub", "..dots"])
async def test_paths_inside_work_through_a_root_that_is_a_link(root, folder):
    link = root.with_name("link")
    link.symlink_to(root)
    folder = folder.format(root=root, link=link)
    workspace = Workspace(link)
    await workspace.write_file(f"{folder}/file", "hidden")
    for name in ("ListDirectory", "RunCommand"):
        assert (await getattr(workspace, name).invoke(CALLS[name](folder))).status == "ok"
    await workspace.edit_file(f"{folder}/file", "hidden", "changed")
    assert workspace.read_file(f"{folder}/file") == "changed"


async def test_the_modules_gadgets_follow_the_working_directory_and_a_workspace_does_not(root, monkeypatch):
    (root / "sub").mkdir()
    monkeypatch.chdir(root)
    fixed = Workspace(".")
    monkeypatch.chdir("sub")
    await gadgets.write_file("f", "text")
    assert fixed.read_file("sub/f") == gadgets.read_file("f") == "text"
    assert validate_path_is_within_cwd("new/file") == root / "sub/new/file"


def test_a_root_must_be_a_folder(root):
    with pytest.raises(MidstreamError, match="not a folder"):
        Workspace(root / "missing")


@pytest.mark.parametrize(
    "option", [{"sandbox": "no"}, {"network": 1}, {"page_size": 0}, {"is_secret": ".env"}]
)
def test_a_bad_option_is_named(root, option):
    with pytest.raises(MidstreamError, match=next(iter(option))):
        Workspace(root, **option)


def test_spellings_and_exclusive_gadgets(workspace):
    exclusive = {gadget.name for gadget in workspace if gadget.exclusive}
    assert exclusive == {"WriteFile", "EditFile", "RunCommand", "StopCommand"}
    read_only = {gadget.name for gadget in workspace if gadget.read_only}
    assert read_only == {"ListDirectory", "SearchFiles", "ReadFile", "ReadCommand"}
    snake_case = ["list_directory", "search_files", "read_file", "write_file", "edit_file", "run_command"]
    for owner in (workspace, gadgets):
        assert [getattr(owner, name) for name in snake_case] == [getattr(owner, name) for name in CALLS]
    assert gadgets.ask_user is gadgets.AskUser


def test_heavy_libraries_wait_for_their_first_use():
    script = "import sys, midstream.gadgets; print({'chardet', 'rapidfuzz', 'regex'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"
