"""What can be told of a statement before it runs: the names that it needs, and a forgotten `await`."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from midstream._scripts.interpreter import ScriptError

_REACH_ANY_NAME = frozenset({"locals", "globals", "vars"})
_RUN_LATER = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda, ast.ClassDef, ast.GeneratorExp)
# Where a call that is not awaited may be on its way to an `await`, such as that of a `gather`.
_PASS_ON = (
    *(ast.Await, ast.Assign, ast.AnnAssign, ast.NamedExpr, ast.Return, ast.Lambda, ast.Call, ast.keyword),
    *(ast.List, ast.Tuple, ast.Set, ast.Dict, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp),
)


class Read(NamedTuple):
    """A statement `name = await function(...)`, which need not hold up the next ones."""

    name: str
    call: ast.Call


class Facts(NamedTuple):
    needs: Collection[str] | None  # None: any name
    read: Read | None = None


class Analysis:
    """Takes a script's statements in order. `functions` says of each gadget whether calls of it overlap."""

    def __init__(self, functions: Mapping[str, bool]) -> None:
        self._functions = dict(functions)  # less the names that the script has given another meaning
        self._captured: set[str] = set()  # by code that could run at any later time
        self._coroutines: dict[str, str] = {}  # names that hold a call which was not awaited
        self._is_opaque = False

    def facts(self, tree: ast.Module, first_line: int) -> Facts:
        nodes = list(ast.walk(tree))
        bound = {name for node in nodes for name in bound_names(node)}
        needs = bound | {node.id for node in nodes if isinstance(node, ast.Name)}
        self._is_opaque |= bool(needs & _REACH_ANY_NAME) or "*" in bound
        if any(isinstance(node, _RUN_LATER) for node in nodes):
            self._captured |= _captured(tree)
        read = self._read(tree)
        self._forget(bound)
        self._require_awaits(nodes, first_line)
        match tree.body:
            case [ast.Assign([ast.Name(name)], ast.Call(ast.Name(function)))] if function in self._functions:
                self._coroutines[name] = function
            case [ast.AsyncFunctionDef(name, decorator_list=[])]:
                self._functions[name] = False
        return Facts(None) if self._is_opaque else Facts(needs, read)

    def _read(self, tree: ast.Module) -> Read | None:
        match tree.body:
            case [
                ast.Assign([ast.Name(name)], ast.Await(ast.Call(ast.Name(function)) as call))
                | ast.AnnAssign(ast.Name(name), _, ast.Await(ast.Call(ast.Name(function)) as call))
            ] if self._functions.get(function) and name not in self._captured:
                return Read(name, call)
        return None

    def _forget(self, names: set[str]) -> None:
        for name in names:
            self._functions.pop(name, None)
            self._coroutines.pop(name, None)

    def _require_awaits(self, nodes: list[ast.AST], first_line: int) -> None:
        """Python would go on, and take a call that never ran for true."""
        for parent in nodes:
            children = [parent.test] if isinstance(parent, ast.IfExp) else ast.iter_child_nodes(parent)
            for child in () if isinstance(parent, _PASS_ON) else children:
                match child:
                    case ast.Call(ast.Name(function)) if function in self._functions:
                        pass
                    case ast.Name(name) if name in self._coroutines:
                        function = self._coroutines[name]
                    case _:
                        continue
                raise forgotten_await(function, first_line + child.lineno - 1)


def forgotten_await(function: str, line: int) -> ScriptError:
    return ScriptError(
        f"{function}(...) was not awaited, so it did not run. Write `await {function}(...)`, "
        "in parentheses if you take a part of its value.",
        line,
    )


def bound_names(node: ast.AST) -> Iterator[str]:
    """The names that a node may bind, in any scope."""
    if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
        yield node.id
    elif isinstance(node, ast.arg):
        yield node.arg
    for field in ("name", "asname", "rest"):
        if isinstance(name := getattr(node, field, None), str):
            yield name.partition(".")[0]


def _captured(tree: ast.Module) -> set[str]:
    names: set[str] = set()
    stack: list[tuple[ast.AST, bool]] = [(tree, False)]
    while stack:
        node, runs_later = stack.pop()
        if runs_later:
            names.update([node.id] if isinstance(node, ast.Name) else bound_names(node))
        runs_later |= isinstance(node, _RUN_LATER)
        stack += ((child, runs_later) for child in ast.iter_child_nodes(node))
    return names
