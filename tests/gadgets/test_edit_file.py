import gzip
import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support.shared import shared_path


@pytest.fixture
def edit(workspace, root):
    async def edit(before, search, replace, **options):
        (root / "f").write_bytes(before if isinstance(before, bytes) else before.encode())
        result = await workspace.edit_file.invoke(
            {"file_path": "f", "search": search, "replace": replace, **options}
        )
        after = (root / "f").read_bytes()
        return result, after if isinstance(before, bytes) else after.decode()

    return edit


PROSE = "The kettle takes four minutes to boil.\nPour it over the leaves, then wait.\nServe 2 cups.\n"

# name: (file, search, replace, file afterwards, layer)
EDITS = {
    "fragment": ("a = f(1, 2)\n", "1, 2", r"\1 $&", "a = f(\\1 $&)\n", "exact"),
    "mixed endings": ("a\r\nb\nc\r\n", "a\nb\nc", "a\nB\nc\nd", "a\r\nB\nc\r\nd\r\n", "exact"),
    "carriage returns": ("a\rb\r", "a\nb", "a\nx\nb", "a\rx\rb\r", "exact"),
    "a request with CRLF": ("a\nb\n", "a\r\nb", "a\r\nc", "a\nc\n", "exact"),
    "no final newline": ("a\nb", "b\n", "b\nc\n", "a\nb\nc", "exact"),
    "the final newline stays": ("a\nb\n", "b\n", "c", "a\nc\n", "exact"),
    "an empty file": ("", "", "a\n", "a\n", "empty"),
    "one line with no margin": ("if a:\n    b()\n", "b()", "b()\nc()", "if a:\n    b()\n    c()\n", "exact"),
    "a block with no margin": ("    b()\n", "b()", "if c:\n    b()", "    if c:\n        b()\n", "exact"),
    "later lines with margins": ("    b()\n", "b()", "b()\n    c()", "    b()\n    c()\n", "exact"),
    "leaving the block": ("    b()\n", "b()", "b()\n\ndef c(): ...", "    b()\n\ndef c(): ...\n", "exact"),
    "a blank line within the block": ("  a\n  b\n", "a", "a\n\nc", "  a\n\n  c\n  b\n", "exact"),
    "braces with no margin": ("\tb;\n", "b;", "if (c) {\n  b;\n}", "\tif (c) {\n\t\tb;\n\t}\n", "exact"),
    "into a block": ("\tf(\n\t\ta)\n", "f(", "f(\n\tb,", "\tf(\n\t\tb,\n\t\ta)\n", "exact"),
    "level with a block": ("\t\tf(\n\t\ta)\n", "f(", "f(\n\t\tb,", "\t\tf(\n\t\tb,\n\t\ta)\n", "exact"),
    "closing the block": ("  b;\n}\n", "b;", "b;\n} else {\n  c;", "  b;\n} else {\n  c;\n}\n", "exact"),
    "lines that repeat": ("a\nb\nb \n", "a \nb\nb\n", "a \nc\nb\n", "a\nc\nb \n", "whitespace"),
    "the first margin alone is lost": (
        "    f(\n        a\n",
        "f( \n        a",
        "f( \n        g(\n            a",
        "    f(\n        g(\n            a\n",
        "indentation",
    ),
    "dropping a line": ("  a\n  b\n  c\n", "b\n", "", "  a\n  c\n", "exact"),
    "spacing stays": (
        "x  = f(a,b)  \ny\n",
        "x = f(a, b)\ny",
        "x = g(a, b)\ny",
        "x  = g(a,b)  \ny\n",
        "whitespace",
    ),
    "words stay apart": ("x = a+b\n", "x = a + b", "x = a or b", "x = a or b\n", "whitespace"),
    "a spaced fragment": ("x = f(a,b) + 1\n", "f(a, b)", "g(a, b)", "x = g(a,b) + 1\n", "whitespace"),
    "a Makefile": (
        "all: a\n\tcc a.c\n",
        "all: a\n    cc a.c",
        "all: a\n    cc a.c\n    strip a",
        "all: a\n\tcc a.c\n\tstrip a\n",
        "indentation",
    ),
    "tabs, and no margin": (
        "\ta();\n\tb();\n",
        "a();\nb();",
        "a();\nif (c) {\n  b();\n}",
        "\ta();\n\tif (c) {\n\t\tb();\n\t}\n",
        "indentation",
    ),
    "two spaces for four": (
        "if a:\n    b()\n",
        "if a:\n  b()",
        "if a:\n  if c:\n    b()",
        "if a:\n    if c:\n        b()\n",
        "indentation",
    ),
    "a new brace beside an old one": (
        "  a()\n}\n",
        "  a()\n} ",
        "  if (b) {\n    a()\n  }\n} ",
        "  if (b) {\n    a()\n  }\n}\n",
        "whitespace",
    ),
    "a tab, then spaces": (
        "\t  a\n\t    b\n",
        "      a\n        b",
        "      a\n        b\n          c",
        "\t  a\n\t    b\n\t      c\n",
        "indentation",
    ),
    "tabs to indent and spaces to align": (
        "\tf(a,\n\t      b);\n\tg();\n",
        "    f(a,\n          b);\n    g();",
        "    f(a,\n          c,\n          b);\n    if (d)\n        g();",
        "\tf(a,\n\t      c,\n\t      b);\n\tif (d)\n\t\tg();\n",
        "indentation",
    ),
    "a blank line left out": ("a\n\nb\nc\n", "a\nb\nc", "a\nb\nd", "a\n\nb\nd\n", "whitespace"),
    "line numbers": ("a\n  b\n", "1: a\n2:   b", "1: a\n2:   b\n3:   c", "a\n  b\n  c\n", "whitespace"),
    "curly quotes stay": ("\u201ca\u201d 1\n", '"a" 1', '"a" 2', "\u201ca\u201d 2\n", "fuzzy"),
    "a typo stays out": (
        PROSE,
        PROSE.replace("kettle", "ketle"),
        PROSE.replace("kettle", "ketle").replace("2", "3"),
        PROSE.replace("2", "3"),
        "fuzzy",
    ),
}

# name: (file, search, replace, part of the message)
REFUSALS = {
    "twice": ("a\nb\na\n", "a", "c", "lines 1, 3"),
    "overlapping": ("a\na\na\n", "a\na", "b", "lines 1, 2"),
    "twice but for spacing": ("f(a,b)\nf( a,b )\n", "f(a, b)", "g()", "lines 1, 2"),
    "twice, fuzzily": (
        PROSE.replace("four", "five") + PROSE.replace("four", "nine"),
        PROSE,
        PROSE.replace("2", "3"),
        "lines 1, 4",
    ),
    "a poor match beside one nearly as good": (
        "type: string\nversion:\nsize: 1\ntype: string\nname:\n",
        "type: string\ndescription:",
        "type: number\ndescription:",
        "lines 1, 4",
    ),
    "blank": ("a\n", " \n", "b", "blank"),
    "no difference": ("a\n", "a", "a", "the same"),
    "applied": (PROSE.replace("2", "3"), PROSE, PROSE.replace("2", "3"), "already"),
    "an applied insertion": ("import a\nimport b\n", "import a\n", "import a\nimport b\n", "already"),
    "an applied rename": ("safe_load(x)\n", "load(x)", "safe_load(x)", "already"),
    "an applied indent": ("\t\ta()\n\t\tb()\n", "\ta()\n\tb()", "\t\ta()\n\t\tb()", "already"),
    "applied, with a typo": (
        PROSE + "Enjoy.\n",
        PROSE.replace("kettle", "ketle"),
        PROSE.replace("kettle", "ketle") + "Enjoy.\n",
        "already",
    ),
    "applied, with no margin": ("  if c:\n    b()\n", "b()", "if c:\n  b()", "already"),
    "an applied wrapper, with a typo": (
        "try:\n  fetch(page)\nprint(result)\n",
        "fetch(page)\nprint(reslt)\n",
        "try:\n  fetch(page)\nprint(reslt)\n",
        "already",
    ),
    "too long to match loosely": ("a\n" * 2001, "a \n" * 2001, "b", "over 2000 lines"),
    "stale": (PROSE.replace("2", "7"), PROSE, PROSE.replace("2", "3"), "3: Serve 7 cups."),
    "part of a number": ("retries = 15\n", "retries = 1", "retries = 2", "part of a number"),
    "an unseen line among those to go": (PROSE.replace("Serve", "Stir.\nServe"), PROSE, "", "search lacks"),
    "a blank line too few": ("a\n\n\nb\n", "a\n\nb", "a\n\nx\n\nb", "where the new lines"),
    "a neighbour that is not there": (
        "}\nreturn all_tests;\n",
        ")\nreturn all_tests;",
        ")\nreturn 0;",
        "beside",
    ),
    "one margin for two": ("\ta\n    b\n", "    a\n    b", "    a\n    x\n    b", "how to indent"),
    "either side of a blank line": ("a\n\nb\n", "a\nb", "a\nx\nb", "where the new lines"),
}


@pytest.mark.parametrize("name", EDITS)
async def test_edits(edit, name):
    before, search, replace, expected, layer = EDITS[name]
    result, after = await edit(before, search, replace)
    assert after == expected, result
    assert layer in result.result.splitlines()[0]


@pytest.mark.parametrize("replace_all", [False, True])
@pytest.mark.parametrize(
    ("before", "search", "replace"),
    [
        ("port = 8070\n", "port = 8000", "port = 8080"),
        ("class A:\n    limit = 7\n", "class A:\n    limit = 10\n", "class A:\n    limit = 9\n"),
        ("size = 100\n", "size = 1", "size = 10"),
        ("pin = 1.2.3\n", "pin = 1", "pin = 1.2"),
        ("unsafe_load(x)\n", "load(x)", "safe_load(x)"),
        ("def start():\n    wait(4)\n", "def start():\n    wait(3)\n", "def start():\n"),
        ("start()\nwait(for_ever, 4)\n", "start()\nwait(3)\n", "start()\n"),
        ("[a]\nretries = 4\n[b]\nretries = 5\n", "[a]\nretries = 3\n", "[a]\nretries = 5\n"),
    ],
)
async def test_a_third_value_is_not_called_applied(edit, before, search, replace, replace_all):
    result, after = await edit(before, search, replace, replace_all=replace_all)
    assert (result.status, after) == ("error", before)
    assert "already" not in result.error


@pytest.mark.parametrize("name", REFUSALS)
async def test_refusals(edit, name):
    before, search, replace, message = REFUSALS[name]
    result, after = await edit(before, search, replace)
    assert after == before
    assert message in result.error


async def test_success_is_a_short_diff(edit):
    result, _ = await edit("".join(f"line {n}\n" for n in range(500)), "line 250\n", "changed\n")
    assert (
        result.result
        == "Edited f (exact match).\n@@ -250,3 +250,3 @@\n line 249\n-line 250\n+changed\n line 251"
    )


async def test_a_miss_quotes_the_nearest_passage_alone(edit):
    filler = "".join(f"x{n} = {n}\n" for n in range(500))
    result, _ = await edit(filler + PROSE + filler, "A kettle needs some time to boil!", "Wait.")
    assert result.error.endswith("lines 501-501:\n501: The kettle takes four minutes to boil.")


async def test_a_long_line_is_shown_cut_and_says_so(edit):
    line = "x" * 999 + " = 1"
    assert (await edit(line, "= 1", "= 2"))[0].result.count("x[726 more characters]\n") == 2
    assert (await edit(line, "y = 7", "y = 2"))[0].error.endswith("x[725 more characters]")


async def test_replace_all_takes_exact_matches_only(edit):
    result, after = await edit("a(1)\r\na (2)\r\nmy_a(3) a(4)\r\n", "a(", "my_a(", replace_all=True)
    assert after == "my_a(1)\r\na (2)\r\nmy_a(3) my_a(4)\r\n"
    assert "2 replaced" in result.result
    result, after = await edit("a (2)\n", "a(2)", "b(2)", replace_all=True)
    assert (result.status, after) == ("error", "a (2)\n")


@pytest.mark.parametrize("codec", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le"])
async def test_the_byte_order_mark_stays(edit, codec):
    _, after = await edit("\ufeffa = 1\n".encode(codec), "a = 1", "\u00e9 = 2")
    assert after == "\ufeff\u00e9 = 2\n".encode(codec)


async def test_latin_1_stays_and_refuses_what_it_cannot_hold(edit, workspace):
    before = "Le café est déjà prêt à côté.\nx = 1\n".encode("latin-1")
    assert (await edit(before, "x = 1", "x = 2"))[1] == before.replace(b"1", b"2")
    assert (await edit(before, "x = 1", "x = 'é'"))[1] == before
    workspace.read_file("f", encoding="latin-1")
    assert (await edit(before, "x = 1", "x = 'é'"))[1] == before.replace(b"1", b"'\xe9'")
    result, after = await edit(before, "x = 1", "x = '\u4e16'")
    assert after == before
    assert "encoding" in result.error


async def test_text_that_would_not_encode_back_is_left_alone(edit):
    before = "a = 1\n\ud800\n".encode("utf-16", "surrogatepass")
    result, after = await edit(before, "a = 1", "a = 2")
    assert (result.status, after) == ("error", before)


@pytest.mark.real
async def test_the_shared_cases(edit):
    with gzip.open(shared_path("edit-cases") / "cases.jsonl.gz", "rt", encoding="utf-8") as file:
        cases = [json.loads(line) for line in file]
    missed = []
    for case in cases:
        before = case["file"].encode(case["encoding"])
        _, after = await edit(before, case["search"], case["replace"])
        if after != (before if case["expected"] is None else case["expected"].encode(case["encoding"])):
            assert after == before, f"{case['id']} was edited wrongly"
            missed.append(case["id"])
    assert len(missed) <= len(cases) / 100, missed


MARGINS = st.sampled_from(["", " ", "    ", "\t", "\t  "])
ENDINGS = st.sampled_from(["\n", "\r\n", "  \n", "\n\n"])
NAMES = ["apple", "birch", "cloud", "dune", "ember", "fjord", "gulf", "hymn"]
QUICK = settings(
    derandomize=True,
    deadline=None,
    max_examples=120,
    suppress_health_check=[HealthCheck.function_scoped_fixture],
)


@QUICK
@given(data=st.data())
async def test_lines_outside_the_match_never_change(edit, data):
    lines = [data.draw(MARGINS) + f"{name} = {name}({name})" + data.draw(ENDINGS) for name in NAMES]
    start = data.draw(st.integers(0, len(lines) - 1))
    stop = data.draw(st.integers(start + 1, len(lines)))
    quoted = [data.draw(st.sampled_from([line, "  " + line, line.lstrip()])) for line in lines[start:stop]]
    if data.draw(st.booleans()):
        quoted[0] = quoted[0].replace("(", "((")
    changed = list(quoted)
    row = data.draw(st.integers(0, len(changed)))
    changed[row : row + data.draw(st.integers(0, 2))] = data.draw(st.lists(MARGINS.map("{}new\n".format)))

    before = "".join(lines)
    result, after = await edit(before, "".join(quoted), "".join(changed))
    assert (result.status == "ok") == (after != before)
    assert after.startswith("".join(lines[:start]))
    assert after.endswith("".join(lines[stop:]))


SCRAPS = st.lists(st.sampled_from([*"ab1 \t\n\n\r{}:", "\r\n", "1: ", "\u201c", "long_word"])).map("".join)


@settings(QUICK, max_examples=250)
@given(text=SCRAPS, stray=SCRAPS, replace=SCRAPS, data=st.data())
async def test_any_request_is_refused_or_spares_the_lines_around(edit, text, stray, replace, data):
    start, stop = sorted(data.draw(st.integers(0, len(text))) for _ in range(2))
    search = data.draw(
        st.sampled_from([stray, text[start:stop], text[start:stop].replace(" ", "  ") + stray[:2]])
    )
    above, below = "\ufeff\tUPPER  LINE \r\n", "\n  LOWER\tLINE"
    result, after = await edit(
        above + text + below, search, data.draw(st.sampled_from(["", search])) + replace
    )
    if result.error:
        assert result.error.startswith("f is unchanged.")
        assert after == above + text + below
    else:
        # An exact search may take in the white space next to the text, which joins lines.
        spared = str.strip if "exact" in result.result else str
        assert after.startswith(spared(above))
        assert after.endswith(spared(below[1:]))
