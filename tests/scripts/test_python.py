"""What Monty lacks or does in another way: it has CPython's meaning, or is refused with what to write."""

import ast
import asyncio
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.runs import Probe
from support.scripts import outcome_of

IMPORTS = """\
import asyncio, csv, io, itertools, re
from collections import Counter, defaultdict, deque
from datetime import date, datetime, timedelta
from operator import attrgetter, itemgetter
"""
GENERATORS = """
print(next(x for x in [1, 2] if x > 1), next((x for x in [] if x), "none"))
print(any(print(x) or x for x in [0, 1, 2]), all(print(x) or x for row in [[1], [0, 3]] for x in row))
print(any((hit := x) > 1 for x in [1, 2, 3]), hit)
once = (print(a, b) or a + b for a, _ in ["ax", "by"] if a for b in "cd")
print("made", next(once), "ad" in once, list(once), list(once))
shared = iter([1, 2, 3, 4])
print(any(x == 2 for x in shared), list(shared), next(n for n in itertools.count() if n * n > 50))
x = [[1, 2], [3]]
print(next(x for x in x), list(iter(x for x in x for x in x)))
unique = []
unique.extend(x for x in [1, 2, 1] if x not in unique)
firsts = {}
firsts.update((k, v) for k, v in ["a1", "a2"] if k not in firsts)
print(unique, firsts)
def deep(n): return n == 0 or any(deep(k) for k in [n - 1]) and sum(1 for _ in [0])
print(deep(100))
"""
ITERATORS = """
queue = [1, 2]
for place, x in enumerate(queue, start=1):
    if x < 3:
        queue.append(x + 2)
pairs = zip("ab", itertools.count())
print(queue, place, next(pairs), list(pairs), list(pairs), list(zip()), list(zip(*[[1, 2], [3, 4]])))
for x in reversed(queue):
    queue[0] = 9
print(x, next(reversed("ab")), list(reversed({1: 2}.items())), list(zip([1], [2], strict=True)))
list = map = next = iter = id = type = None
print([*enumerate("a")], [*(x for x in zip("a", "b"))], re.sub("a", lambda m: "b", "a"))
"""
METHODS = """
d = {"a": 2, "B": 3, "c": 1}
print(max(d, key=d.get), sorted(d, key=str.lower), min(d, key=d.__getitem__), str.upper("a"))
print(list(map(date.fromisoformat, ["2030-01-02"])), list(map("-".join, ["ab"])), dict.fromkeys("a"))
print(hasattr(d, "items"), hasattr("a", "items"), hasattr([], "__iter__"), getattr("a", "upper", None)())
print(callable(len), callable(d.get), callable(d), sorted(d.items(), key=itemgetter(1, 0)))
class Row:
    def __init__(self): self.items, self.count = [1], 2
    def get(self): return 3
print(Row().items, attrgetter("count")(Row()), [f() for f in [Row().get]], getattr(Row(), "no", 4))
print("a-b.c".translate(str.maketrans("a", "A", "-.")))
"""
DELETING = """
d, rows, counts, queue = {1: [1, 2], 2: 0}, list(range(9)), Counter("ab"), deque("abc")
del d[2], d[1][0], rows[-1], rows[1::3], counts["a"], counts["z"], queue[1]
print(d, rows, counts, queue)
try:
    del d[7]
except KeyError:
    print("no key")
"""
DATES = """
for form in ("%m/%d/%Y", "%m/%d/%y"):
    try:
        print(datetime.strptime("3/5/24", form))
    except ValueError:
        print("not", form)
day = date(2021, 1, 3)
print(tuple(day.isocalendar()), day.isocalendar().week, day.toordinal())
print(timedelta(hours=-7.5), timedelta(0.1))
"""
TEXT = r"""
print(re.sub(r"\d+", lambda m: str(int(m[0]) * 2), "a1 b22"), re.subn("(?i)a", r"<\g<0>>\n", "aA", count=1))
print(re.sub(r"(?P<n>a)(b)?", r"\1x\2_\g<n>\\", "a"), re.search("a$", "a\n").span())
print(next(re.finditer("a", "a"))[0])
print(re.findall(r"a  # a [ or $" "\n$", "a\n", re.X), re.split("(?<=[a-z])(?=[A-Z])|_", "oneTwo_x"))
text = io.StringIO()
csv.writer(text).writerows([["a", "b"], [1, "x\ny"]])
print(list(csv.DictReader(io.StringIO(text.getvalue()))))
"""
TASKS = """
async def half(n, gate):
    async with gate:
        print("in", n)
        await asyncio.sleep(0)
        print("out", n)
        return 2 // n
gate = asyncio.Lock()
print(await asyncio.gather(*(half(n, gate) for n in (1, 0, 2)), return_exceptions=True) == [2, 0, 1])
values = await asyncio.gather(half(0, gate), return_exceptions=True)
print(type(values[0]).__name__, gate.locked())
"""


async def printed_by_cpython(code):
    lines = []
    scope = {"print": lambda *values: lines.append(" ".join(map(str, values)))}
    if running := eval(compile(code, "script", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), scope):
        await running
    return "\n".join(lines).splitlines()


@pytest.mark.parametrize(
    "code", [GENERATORS, ITERATORS, METHODS, DELETING, DATES, TEXT, TASKS], ids=lambda code: code[1:20]
)
async def test_it_prints_what_cpython_prints(code):
    assert (await outcome_of(IMPORTS + code)).text.splitlines() == await printed_by_cpython(IMPORTS + code)


async def test_random_patterns_match_as_in_cpython():
    draw = random.Random(0)
    atoms = ["a", r"\w", r"\W", r"\d", r"\s", ".", r"[^\w\s]", r"[\w-]", "(a|b)", r"(\w)"]
    texts = ["", "aab a", "a,b,,c\n", "x_1 y-2\r\n", "École", "\u2764\ufe0f e\u0301a\u00b2"]
    lines = ["import re"]
    for _ in range(150):
        middle = [
            draw.choice(atoms) + draw.choice(["", "*", "+", "?", "+?"]) for _ in range(draw.randint(1, 2))
        ]
        pattern = "".join([draw.choice(["", "^", r"\b"]), *middle, draw.choice(["", "$", r"\b", "(?=,)"])])
        call = draw.choice(["findall({}", "split({}", r"sub({}, r'<\g<0>>'"]).format(repr(pattern))
        lines.append(f"print([re.{call}, {draw.choice(texts)!r}, flags={draw.choice([0, re.M.value])})])")
    code = "\n".join(lines)
    assert (await outcome_of(code)).text.splitlines() == await printed_by_cpython(code)


@pytest.mark.parametrize(
    ("code", "ran"),
    [
        ("any(await work(t) == 'did b' for t in 'abc')", "ab"),
        ("all(await work(t + u) == 'did ax' for t in 'ab' for u in 'xy')", ["ax", "ay"]),
        ("next(t for t in 'abc' if await work(t))", "a"),
        ("sum(len(await work(t)) for t in 'abc')", "abc"),
        ("calls = (work(t) for t in 'abc')\nawait next(calls)", "a"),
        ("for call, _ in zip((work(t) for t in 'ab'), 'xyz'):\n    await call\n    break", "a"),
        ("await asyncio.gather(work('fail'), work('b'), return_exceptions=True)", ["fail", "b"]),
    ],
)
async def test_a_generator_makes_only_the_calls_that_are_asked_of_it(code, ran):
    work = Probe()
    assert (await outcome_of(code, work.gadget)).status == "ok"
    assert work.ran == list(ran)


async def test_a_semaphore_bounds_the_reads_of_a_gather():
    read = Probe("read", held="ab", read_only=True)
    code = """\
gate = asyncio.Semaphore(2)
async def one(tag):
    async with gate:
        return await read(tag)
await asyncio.gather(*map(one, "abc"))"""
    running = asyncio.ensure_future(outcome_of(code, read.gadget))
    await read.started("b").wait()
    read.release("a").set()
    await read.ended("c").wait()
    read.release("b").set()
    assert (await running).result == "['did a', 'did b', 'did c']"
    assert read.log == ["+a", "+b", "-a", "+c", "-c", "-b"]


@pytest.mark.parametrize(
    ("code", "output"),
    [
        (
            'd = {"a": 1}\nf"{d["a"]=} {"\\n".join(f"{k:>{d["a"]+1}}" for k in d)} {{}} {max(d,key=d.get)}"',
            'd["a"]=1  a {} a',
        ),
        ("async def one():\n    return 1\ntask = asyncio.create_task(one())\nawait task + 1", "2"),
        ("await zip(x for x in enumerate('a'))", "[[0, 'a']]"),
    ],
)
async def test_newer_syntax_and_lazy_arguments_work(code, output):
    def zip(rows: list) -> list:
        return rows

    assert (await outcome_of(code, zip)).text == output


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("for r in (await work(t) for t in 'ab'): break", "Write a list or a `for` loop"),
        ("def f(): yield 1", "Build a list"),
        ("class Empty(Exception): pass", "Raise a built-in exception"),
        ("class A:\n    def __bool__(self): return False", "Write an ordinary method"),
        ("x = 1; del x", "Assign None"),
        ("eval('any(print(n) or n for n in (1, 2))')", "Write the code itself"),
        ("import time\nwhile time.time() < 10**10: await work('a')", "Count the tries"),
        ("import heapq", "Use sorted()"),
        ("import requests", "Only the tools reach outside"),
        ("from collections import OrderedDict", "Use a dict"),
        ("math.floor(1)", "Write `import math` first"),
        ("await asyncio.wait_for(work('a'), 1)", "use asyncio.gather"),
        ("await asyncio.wait([], timeout=1)", "Use asyncio.gather"),
        ("import re; re.findall(r'(?a)\\w', 'é')", "[A-Za-z0-9_]"),
        ("import re; re.findall('a*?', 'a')", "Write +? for *?"),
        ("await asyncio.Semaphore(0).acquire()", "would wait for ever"),
        ("try: 'a'.format_map({})\nexcept Exception: await work('a')", "This subset of Python lacks that"),
        ("try: ascii('a')\nexcept: await work('a')", "This subset of Python lacks that"),
        ("try: raise ValueError(1)\nexcept Exception: await work('a')", "Give the exception one string"),
    ],
)
async def test_the_rest_is_refused_with_what_to_write_and_cannot_be_caught(code, words):
    work = Probe()
    outcome = await outcome_of(f"{code}\nawait work('b')", work.gadget)
    assert words in outcome.error
    assert work.ran == []


async def test_an_error_in_a_rewritten_statement_has_the_scripts_line():
    code = "x = 1\n\nfor d in [{1: 2}]:\n  # why\n  del d[1]\n\n  if any(\n    x for x in d): pass\n  d[1]"
    assert (await outcome_of(code)).error.startswith("Line 9: KeyError")


@pytest.mark.real
def test_the_model_written_scripts_are_right():
    trial = Path(__file__).parents[2] / "benchmarks" / "script_trial" / "run.py"
    done = subprocess.run([sys.executable, trial], capture_output=True, text=True)
    assert done.stdout.endswith(": 40 right, 0 failed, 0 silently wrong\n"), done.stdout + done.stderr
