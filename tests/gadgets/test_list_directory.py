import os
import time

import pytest


def make(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()


def names(listing):
    return [line.split(" (")[0] for line in listing.splitlines() if not line.startswith("[")]


def test_entries_are_sorted_with_size_and_age(workspace, root):
    make(root, "b/c/d", "b.txt")
    (root / "a").write_text("x" * 2000)
    os.utime(root / "a", (0, time.time() - 3 * 86_400))
    assert workspace.list_directory().startswith("a (2kB, 3d old)\n")
    assert names(workspace.list_directory(max_depth=1)) == ["a", "b/", "b.txt"]
    assert names(workspace.list_directory(max_depth=3)) == ["a", "b/", "b/c/", "b/c/d", "b.txt"]
    assert names(workspace.list_directory("b")) == ["c/", "c/d"]


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"maxDepth": 0}, "max_depth"),
        ({"maxDepth": 11}, "max_depth"),
        ({"directoryPath": "f"}, "a folder is needed"),
    ],
)
async def test_bad_parameters(workspace, root, parameters, message):
    make(root, "f")
    assert message in (await workspace.list_directory.invoke(parameters)).error


def test_gitignore_files_are_honoured_at_every_level(workspace, root):
    make(root, ".git/HEAD", "build/out.log", "src/a.log", "src/keep.log", "src/main.c")
    (root / ".gitignore").write_bytes(b"\xef\xbb\xbf*.log\r\n!\r\n[z-a]\r\nbuild/\r\n")
    (root / "src/.gitignore").write_text("!keep.log\n")
    listing = workspace.list_directory()
    assert names(listing) == [".gitignore", "src/", "src/.gitignore", "src/keep.log", "src/main.c"]
    assert listing.endswith(".git/, build/, src/a.log]")
    assert names(workspace.list_directory("src")) == [".gitignore", "keep.log", "main.c"]
    assert names(workspace.list_directory("build")) == ["out.log"]


def test_the_cap_falls_on_the_deepest_entries(workspace, root):
    make(root, "z", *(f"a/{number}" for number in range(600)))
    listing = workspace.list_directory()
    assert (len(names(listing)), names(listing)[-1]) == (500, "z")
    assert "102 more entries" in listing


def test_links_are_not_followed(workspace, root):
    make(root.parent, "outside/secret", "project/f")
    (root.parent / "rules").write_text("*\n")
    for name, target in {"out": "../outside", "loop": ".", ".gitignore": "../rules"}.items():
        (root / name).symlink_to(target)
    assert names(workspace.list_directory(max_depth=10)) == [".gitignore", "f", "loop", "out"]


def test_a_name_cannot_pass_for_two_entries(workspace, root):
    make(root, "a\nb")
    assert names(workspace.list_directory()) == ["'a\\nb'"]
