import os
import random
import subprocess

import pytest
import regex

from midstream import GadgetError
from midstream.gadgets import Workspace, _search


def make(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def results(text):
    return [line for line in text.split("\n") if not regex.match(r"\[[A-Z]", line)]


def test_by_content_and_by_name(workspace, root):
    make(root, {"a.py": "x = 1\ny = 2\n", "src/b.py": "y = 3", "src/deep/c.js": "y = 4\n", "bin": b"\0y = 5"})
    search = workspace.search_files
    assert search(r"^y = \d$") == "a.py:2:y = 2\nsrc/b.py:1:y = 3\nsrc/deep/c.js:1:y = 4"
    assert search("(?i)Y", "src", "*.py") == search("y", "src/b.py") == "src/b.py:1:y = 3"
    assert search(glob="*.py") == "a.py\nsrc/b.py"
    assert search(glob="./src/**/*.{py,js}") == search(path="src") == "src/b.py\nsrc/deep/c.js"
    assert search(glob="!*.py") == "bin\nsrc/deep/c.js"
    assert search("z").startswith("[No match in 4 files.")


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("codec", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_file_is_searched_the_same_however_it_was_saved(workspace, root, codec, ending):
    make(root, {"f": f"Le café est prêt{ending}à côté, déjà{ending}".encode(codec)})
    assert workspace.search_files("^Le café|déjà$") == "f:1:Le café est prêt\nf:2:à côté, déjà"


def test_a_search_says_where_an_unknown_encoding_may_hide_a_match(workspace, root):
    make(root, {"f": "café\n".encode("cp1252")})
    assert workspace.search_files("caf") == "f:1:caf\ufffd"
    assert workspace.search_files("café").endswith("read them with their encoding: f]")


def test_the_lines_found_are_those_that_match_on_their_own(workspace, root):
    rng = random.Random(1)
    parts = [
        *"ab ab-,.^$|?*+é",
        "(a)",
        "(?:ab)",
        "[ab]",
        "[^a]",
        "{0,2}",
        r"\b",
        r"\s",
        r"\<",
        r"\x61",
        r"\Z",
    ]
    parts += [r"\A", r"(?!\s)", r"(?<!\s)", "(?=b)", "[[:alpha:]]", r"\(", "[(]", r"\p{Ll}", "(b[a]b)"]
    lines = ["".join(rng.choices("aab -<(é", k=rng.randrange(6))) for _ in range(40)]
    make(root, {"f": "\n".join(lines) + "\n"})
    for _ in range(400):
        pattern = "".join(rng.choices(parts, k=rng.randrange(1, 5)))
        try:
            expected = [f"f:{n}:{line}" for n, line in enumerate(lines, 1) if regex.search(pattern, line)]
        except regex.error:
            with pytest.raises(GadgetError, match="not valid"):
                workspace.search_files(pattern)
        else:
            assert results(workspace.search_files(pattern)) == expected, pattern


def test_the_files_found_are_those_that_git_shows(workspace, root, monkeypatch):
    rng = random.Random(2)
    for name in ("HOME", "XDG_CONFIG_HOME"):
        monkeypatch.setenv(name, str(root.parent))
    subprocess.run(["git", "init", "-q", root], check=True)
    names = ["a", "b", "ab", "a.c", "b.c", "[a]", "a b", "#", "é.c", "g", "x"]
    make(root, {f"{folder}{name}": "" for folder in ("", "d/", "d/e/", "e/", "e/d/") for name in names})
    make(root, {".git/info/exclude": "x\n", "../git/ignore": "g\n"})
    parts = [
        "*",
        "**",
        "***",
        "a",
        "d",
        "e",
        "*.c",
        "?b",
        "a*",
        "[a-b]",
        "[!a]",
        r"\[a]",
        "a b  ",
        r"\#",
        "[[:alpha:]]",
    ]
    for _ in range(40):
        rules = {
            file: "\n".join(
                rng.choice(["", "", "!"])
                + rng.choice(["", "", "/"])
                + "/".join(rng.choices(parts, k=rng.choice([1, 1, 2, 3])))
                + rng.choice(["", "", "/"])
                for _ in range(4)
            )
            for file in (".gitignore", "d/.gitignore")
        }
        make(root, rules)
        shown = subprocess.check_output(["git", "ls-files", "-oz", "--exclude-standard"], cwd=root, text=True)
        assert sorted(results(workspace.search_files())) == sorted(shown.split("\0")[:-1]), rules


def test_rules_come_from_the_repository_above_and_an_ignored_folder_can_be_named(workspace, root):
    make(root.parent, {".git/HEAD": "", ".gitignore": b"# caf\xe9\n/project/build\n"})
    make(root, {"build/f": "x", "f": "x"})
    assert workspace.search_files("x") == "f:1:x"
    assert workspace.search_files("x", "build") == "build/f:1:x"


def test_links_pipes_and_odd_names(workspace, root):
    make(root.parent, {"outside/f": "x", "project/a\nb": "x", os.fsdecode(b"project/\xff.c"): "x"})
    (root / "file").symlink_to("../outside/f")
    (root / "folder").symlink_to("../outside")
    os.mkfifo(root / ".gitignore")
    assert workspace.search_files("x") == "'a\\nb':1:x\n'\\udcff.c':1:x"
    assert workspace.search_files(glob="*.c") == "'\\udcff.c'"
    with pytest.raises(GadgetError, match="pipe"):
        workspace.search_files("x", ".gitignore")


def test_a_secret_is_searched_only_by_name_and_a_search_does_not_tell_whether_it_matches(root):
    make(root, {".env": "KEY=abc", "f": "KEY"})
    search = Workspace(root, is_secret=lambda path: path == root / ".env").search_files
    note = "[Not searched, as they may hold secrets (give one as path): .env]"
    assert search("KEY") == f"f:1:KEY\n{note}"
    assert search("KEY=a", glob=".env") == search("KEY=z", glob=".env")
    assert search("KEY", ".env") == ".env:1:KEY=abc"


def test_what_is_left_out_is_named(workspace, root):
    make(root, {"a": "x\n" * 100, "big": "x" * 20_000_001, "c": "y", "d": "x"})
    found = workspace.search_files("x")
    assert len(results(found)) == 100
    assert found.endswith("too large: big]\n[Stopped at the limit; narrow the search. More may be in: d]")
    assert len(results(Workspace(root, page_size=20).search_files("x"))) == 4


def test_long_files_and_long_lines(workspace, root):
    make(root, {"f": "filler\n" * 50_000 + "needle\n" + "a" * 200_000 + "needle" + "a" * 999})
    short, long = workspace.search_files("needle").split("\n")
    assert short == "f:50001:needle"
    assert regex.fullmatch(r"f:50002:a+needlea+ \[from column 199801 of 201005\]", long)


def test_no_pattern_hangs(workspace, root, monkeypatch):
    make(root, {"a": "aa", "f": "a" * 80 + "!"})
    assert workspace.search_files("(a|aa)+$") == "a:1:aa"
    for pattern in ("((a{999}){999}){999}", "(?x)( (a{9 99}) {999} ) {999}", "a" * 9_999):
        with pytest.raises(GadgetError, match="too large"):
            workspace.search_files(pattern)
    monkeypatch.setattr(_search, "MAX_SECONDS", 0.3)
    assert "[Stopped early" in workspace.search_files(r"(a|aa)+\1$")
