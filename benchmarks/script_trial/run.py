"""Scripts that a model wrote from the request alone, each run here and on CPython.

    python benchmarks/script_trial/run.py [FOLDER]      score NN.txt or NN.py, by default those in answers/
    python benchmarks/script_trial/run.py --requests    print what the model is given

The files in answers/ are model-written, and are kept as they were first written.
A script is right if it ends without an error, and has CPython's output, writes in order, and reads.
It is silently wrong if it ends without an error and differs.
"""

import argparse
import ast
import asyncio
import copy
import functools
import inspect
import io
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import NamedTuple

from worlds import READS, TASKS, Failed

from midstream import Agent, GadgetError, gadget
from midstream.testing import ScriptedModel

INSTRUCTIONS = """\
# Requests

You are an assistant with tools. Each numbered task below is a user's message in a conversation of its own,
with the tools that are listed above it. Answer each with one call of RunScript, as you would in that
conversation. Save only its `code` as {folder}/NN.py, where NN is the task's number. Write each once. Run
nothing, and read no other file.
"""


class Outcome(NamedTuple):
    output: str
    writes: list[str]
    reads: list[str]
    failed: bool


class Recorded:
    """A fresh world's gadgets as async functions, and the calls that they get."""

    def __init__(self, world, failure):
        self._calls = []
        methods = inspect.getmembers(world(), inspect.ismethod)
        self.functions = {
            name: self._recording(method, failure) for name, method in methods if name[0] != "_"
        }

    def _recording(self, method, failure):
        @functools.wraps(method)
        async def call(*arguments, **keywords):
            bound = inspect.signature(method).bind(*arguments, **keywords)
            bound.apply_defaults()
            self._calls.append(f"{method.__name__} {json.dumps(bound.arguments)}")
            await asyncio.sleep(0)
            try:
                return copy.deepcopy(method(*arguments, **keywords))
            except Failed as error:
                raise failure(method.__name__, error) from None

        return call

    def outcome(self, output, failed):
        reads = sorted(call for call in self._calls if call.startswith(READS))
        return Outcome(output.strip(), [call for call in self._calls if call not in reads], reads, failed)


def run_agent(world, *replies):
    recorded = Recorded(world, lambda name, error: GadgetError(str(error)))
    gadgets = [gadget(call, read_only=name.startswith(READS)) for name, call in recorded.functions.items()]
    model = ScriptedModel([*replies, "Done."])
    return recorded, model, Agent(model, gadgets=gadgets, scripts=True).run("Go").wait()


def here(world, code):
    recorded, _, result = run_agent(world, ScriptedModel.call("RunScript", {"code": code}))
    (outcome,) = result.gadget_results
    return recorded.outcome(outcome.text, outcome.status != "ok")


def on_cpython(world, code):
    recorded = Recorded(world, lambda name, error: RuntimeError(f"{name} failed: {error}"))
    scope = {**recorded.functions, "asyncio": asyncio, "json": json, "__name__": "__main__"}
    with redirect_stdout(io.StringIO()) as output:
        try:
            tree = ast.parse(code)
            if isinstance(last := tree.body[-1], ast.Expr):
                tree.body[-1] = ast.copy_location(ast.Assign([ast.Name("_", ast.Store())], last.value), last)
            program = compile(
                ast.fix_missing_locations(tree), "script", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
            )
            if running := eval(program, scope):
                asyncio.run(running)
        except Exception as error:
            return recorded.outcome(f"{output.getvalue()}{error!r}", True)
        if isinstance(last, ast.Expr) and scope["_"] is not None:
            print(scope["_"])
    return recorded.outcome(output.getvalue() or "It ended, and printed nothing.", False)


def print_requests(folder):
    print(INSTRUCTIONS.format(folder=folder))
    for number, (world, task) in enumerate(TASKS, 1):
        if task == world.TASKS[0]:
            print(f"\n## Tools for tasks {number:02} to {number + len(world.TASKS) - 1:02}\n")
            for spec in run_agent(world)[1].requests[0].gadgets:
                print(f"### {spec.name}\n{spec.description}\nParameters: {json.dumps(spec.schema)}\n")
            print("### Tasks")
        print(f"{number:02}. {task}")


def score(folder):
    verdicts = []
    for number, (world, _) in enumerate(TASKS, 1):
        (path,) = folder.glob(f"{number:02}.*")
        code = path.read_text("utf-8")
        ours, python = here(world, code), on_cpython(world, code)
        verdicts.append("failed" if ours.failed else "right" if ours == python else "silently wrong")
        if verdicts[-1] != "right":
            print(f"{number:02} {verdicts[-1]}")
            for field, one, other in zip(Outcome._fields, ours, python, strict=True):
                if one != other:
                    print(f"  {field} here:       {one!r}\n  {field} on CPython: {other!r}")
    counts = ", ".join(f"{verdicts.count(kind)} {kind}" for kind in ("right", "failed", "silently wrong"))
    print(f"Of {len(TASKS)} model-written scripts, beside CPython {sys.version.split()[0]}: {counts}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=Path(__file__).parent / "answers")
    parser.add_argument("--requests", action="store_true")
    options = parser.parse_args()
    (print_requests if options.requests else score)(options.folder)
