"""A script means what Python means, wherever its text is cut and however long its calls take."""

import ast
import asyncio
import json
from contextlib import suppress

from hypothesis import assume, example, given, settings
from hypothesis import strategies as st
from support.runs import scripted

from midstream import CallDelta, GadgetError, History, gadget

names = st.sampled_from("abc")
numbers = st.one_of(names, st.integers(0, 7).map(str), st.builds("{} + {}".format, names, names))
conditions = st.builds("({}) % 2".format, numbers)
simple = st.one_of(
    st.builds("{} = await read(n={})".format, names, numbers),
    st.builds("{} = await read({})".format, names, numbers),
    st.builds("{} = await write(n={})".format, names, numbers),
    st.builds("{} = await read(await write({}))".format, names, numbers),
    st.builds("await write(\n{})".format, numbers),
    st.builds("{} = {}".format, names, numbers),
    st.builds("{} += 12 // ({})".format, names, numbers),
    st.builds("print({}, '#:')".format, numbers),
    st.builds("print(helper())".format),
    st.builds("{} = sum(await asyncio.gather(read({}), read({})))".format, names, numbers, numbers),
    st.builds("print([await write(i) for i in range(({}) % 3)])".format, numbers),
    st.builds("later = write({})\nprint(a)\nawait later".format, numbers),
)


def indented(statements):
    return "\n".join(f"    {line}" for statement in statements for line in statement.splitlines())


def compound(inner):
    body = st.lists(inner, min_size=1, max_size=2).map(indented)
    return st.one_of(
        st.builds("if {}:\n{}\nelse:\n{}".format, conditions, body, body),
        st.builds("for i in range(2):\n{}".format, body),
        st.builds("try:\n{}\nexcept RuntimeError:\n{}".format, body, body),
    )


top_level = st.one_of(
    simple,
    simple,
    st.recursive(simple, compound, max_leaves=4),
    st.builds("def helper():\n    return {}".format, numbers),
    st.builds("helper = lambda: {}".format, names),
    st.just("read = write"),
)
scripts = st.lists(top_level, min_size=1, max_size=8).map(
    lambda statements: "\n".join(["a, b, c = 1, 2, 3", "helper = int", *statements])
)


class World:
    """What a read gives depends on the writes so far, so a read that is out of order shows."""

    def __init__(self, failure):
        self.writes = []
        self._failure = failure

    async def read(self, n: int) -> int:
        await asyncio.sleep(0.002 * (n % 3) if self._failure is GadgetError else 0)
        return self._unless_unlucky(n, n + len(self.writes))

    async def write(self, n: int) -> int:
        self.writes.append(n)
        return self._unless_unlucky(n, (n * 2 + 1) % 11)

    def _unless_unlucky(self, n, value):
        if n == 7:
            raise self._failure("unlucky")
        return value


async def in_cpython(code):
    """The writes, the output, and the line of the error."""
    world, lines, failed_line = World(RuntimeError), [], None
    scope = {"read": world.read, "write": world.write, "asyncio": asyncio}
    scope["print"] = lambda *values: lines.append(" ".join(map(str, values)))
    *first, last = ast.parse(code).body
    if isinstance(last, ast.Expr):
        last = ast.copy_location(ast.Assign([ast.Name("last", ast.Store())], last.value), last)
    for statement in (*first, last):
        module = ast.fix_missing_locations(ast.Module([statement], []))
        try:
            if running := eval(compile(module, "script", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT), scope):
                await running
        except (RuntimeError, ZeroDivisionError):
            failed_line = range(statement.lineno, statement.end_lineno + 1)
            break
    with suppress(KeyError):
        scope["later"].close()
    return world.writes, lines + [str(scope.get("last"))] * (scope.get("last") is not None), failed_line


def written(code, native, cuts):
    text = json.dumps({"code": code}) if native else f"!!!GADGET_START:RunScript\n!!!ARG:code\n{code}\n"
    ends = sorted({cut % len(text) for cut in cuts} - {0})
    pieces = [text[start:end] for start, end in zip([0, *ends], [*ends, len(text)], strict=True)]
    return [CallDelta(0, piece, "RunScript") for piece in pieces] if native else pieces


@settings(max_examples=60)
@given(scripts, st.booleans(), st.lists(st.integers(0, 999), max_size=20), st.booleans())
@example("a = await read(7)\nprint(1)\nb = await read(0)\nawait write(b)", True, [], False)
@example("a = await read(2)\nb = await read(7)\nprint(a)\n1 // 0", False, [], False)
@example("a = await read(2)\nawait write(1)\nb = await read(2)\nprint(a, b)", True, [], True)
@example("def helper():\n    return a\na = await read(2)\nprint(helper())", True, [], False)
@example("a = await read(2)\na = 5\nawait write(1)\na", True, [], False)
def test_writes_and_output_are_those_of_cpython(code, native, cuts, pausing):
    # Of two writes in one gather, Python would start the second even if the first failed.
    assume("read = write" not in code or "gather" not in code)
    asyncio.run(compare(code, native, cuts, pausing))


async def compare(code, native, cuts, pausing):
    writes, lines, failed_line = await in_cpython(code)
    world = World(GadgetError)
    first_writes = pausing and (lambda _: len(world.writes) < 2)
    gadgets = [gadget(world.read, read_only=True), gadget(world.write, needs_approval=first_writes)]
    agent = scripted(written(code, native, cuts), "Done.", native=native, gadgets=gadgets, scripts=True)
    result = await agent.run("Go")
    while result.pending:
        answers = {request.invocation_id: True for request in result.pending}
        result = await agent.run(history=History.from_json(result.history.to_json()), answers=answers)

    (outcome,) = result.gadget_results
    assert world.writes == writes
    if failed_line:
        output, _, ending = outcome.error.partition("Line ")
        assert output.splitlines() == lines
        assert int(ending.partition(":")[0]) in failed_line
    elif lines:
        assert outcome.result.splitlines() == lines
    else:
        assert "printed nothing" in outcome.result
