"""Rewrites a statement so that Monty gives it Python's meaning, with the help of `library`, or refuses it."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from typing import Any, NamedTuple

from midstream._scripts import modules, syntax
from midstream._scripts.analysis import bound_names
from midstream._scripts.interpreter import ScriptError

# What defines a name that a script may use without an import. It runs before the first statement that has it.
_DEFINITIONS = {
    "asyncio": "import _script_asyncio as asyncio",
    "json": "import json",
    "callable": "from _script_objects import is_callable as callable",
    "getattr": "from _script_objects import get_attribute as getattr",
    "hasattr": "from _script_objects import has_attribute as hasattr",
    "enumerate": "from _script_iterators import lazy_enumerate as enumerate",
    "reversed": "from _script_iterators import lazy_reversed as reversed",
    "zip": "from _script_iterators import lazy_zip as zip",
}
# These take all of a generator before they do anything, so Monty's list serves.
_TAKE_ALL = frozenset({"sum", "min", "max", "sorted", "list", "tuple", "set", "frozenset", "dict", "Counter"})
_MENDED_METHODS = frozenset(
    {"__contains__", "__getitem__", "isocalendar", "maketrans", "strptime", "toordinal", "translate"}
    | {"utcfromtimestamp", "utcnow"}
)
_CLOCKS = {"time.time", "time.monotonic", "time.perf_counter", "monotonic", "datetime.now", "datetime.utcnow"}
_SLEEPS = {"asyncio.sleep", "time.sleep", "sleep"}
# Monty would ignore others, such as `__bool__`.
_SPECIAL_METHODS = (
    "init post_init repr str eq hash call iter next contains getitem setitem enter exit index neg"
    " add sub mul truediv radd rmul"
)
_SUPPORTED = frozenset(f"__{name}__" for name in _SPECIAL_METHODS.split())


class Code(NamedTuple):
    """What Monty runs for a statement. Its value is True if the statement ends the script with `return`."""

    source: str
    lines: list[int]  # in the script, of each statement in it

    def line_in_script(self, line: int) -> int:
        starts = zip(_lines(syntax.parse(self.source), 1), self.lines, strict=True)
        return max((pair for pair in starts if pair[0] <= line), default=(0, self.lines[0]))[1]


class Rewriter(ast.NodeTransformer):
    """Takes a script's statements in order."""

    def __init__(self, gadget_names: Iterable[str]) -> None:
        self._rebound = set(gadget_names)  # names that may not be the built-ins
        self._undefined = {name: code for name, code in _DEFINITIONS.items() if name not in self._rebound}
        self._modules: dict[str, None] = {}  # that the statement needs
        self._first_line = 1
        self._in_function = False

    def rewrite(self, tree: ast.Module, first_line: int) -> Code:
        """The value of its last expression goes to `_script_value`. It uses the tree up."""
        self._first_line, self._modules = first_line, {}
        nodes = list(ast.walk(tree))
        bound = {name for node in nodes for name in bound_names(node)}
        self._rebound |= bound - {"Counter"}
        names = bound | {node.id for node in nodes if isinstance(node, ast.Name)}
        definitions = [self._undefined.pop(name) for name in list(self._undefined) if name in names]
        if tree.body and isinstance(last := tree.body[-1], ast.Expr):
            tree.body[-1] = _statements("_script_value = VALUE", last, VALUE=last.value)[0]
        try:
            self.visit(tree)
            # A module cannot be loaded from inside a callback, such as a `key`, so each is loaded first.
            imports = [f"import {modules.PREFIX}{name}" for name in self._modules]
            tree.body[:0] = ast.parse(";".join(imports + definitions)).body
            lines = _lines(tree, first_line)
            return Code(syntax.unparse(tree), lines)
        except (RecursionError, ValueError):
            raise ScriptError("SyntaxError: it is too long or deep. Split it into statements.") from None

    def visit_Import(self, node: ast.Import) -> ast.AST:
        for alias in node.names:
            if alias.name in modules.REPLACED:
                alias.name, alias.asname = self._module(alias.name), alias.asname or alias.name
        return node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        if node.module in modules.REPLACED:
            node.module = self._module(node.module)
        return node

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef) -> ast.AST:
        outer, self._in_function = self._in_function, True
        self.generic_visit(node)
        self._in_function = outer
        return node

    visit_AsyncFunctionDef = visit_FunctionDef

    def visit_ClassDef(self, node: ast.ClassDef) -> ast.AST:
        for member in node.body:
            name = member.name if isinstance(member, ast.FunctionDef | ast.AsyncFunctionDef) else ""
            if name.startswith("__") and name.endswith("__") and name not in _SUPPORTED:
                raise self._refusal(
                    member, f"A class cannot have {name}. Write an ordinary method, and call it."
                )
        return self.generic_visit(node)

    def visit_Return(self, node: ast.Return) -> Any:
        self.generic_visit(node)
        if self._in_function:
            return node
        return _statements("_script_value = VALUE; return True", node, VALUE=node.value or ast.Constant(None))

    def visit_While(self, node: ast.While) -> ast.AST:
        if _called(node.test) & _CLOCKS or (_called(node) & _CLOCKS and _called(node) & _SLEEPS):
            raise self._refusal(
                node, "A script's clock stands still. Count the tries: `for _ in range(10):`."
            )
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id in ("eval", "exec") and node.id not in self._rebound:  # their text would not be rewritten
            raise self._refusal(
                node, f"A script cannot use {node.id}. Write the code itself, or use json.loads."
            )
        return node

    def visit_Delete(self, node: ast.Delete) -> Any:
        statements = []
        for target in node.targets:
            if not isinstance(target, ast.Subscript):
                raise self._refusal(node, "`del` takes only items, as in `del d[key]`. Assign None instead.")
            self.generic_visit(target)
            if isinstance(key := target.slice, ast.Slice):
                ends = [end or ast.Constant(None) for end in (key.lower, key.upper, key.step)]
                key = self._call("objects.make_slice", *ends)
            statements.append(
                ast.copy_location(ast.Expr(self._call("objects.delete_item", target.value, key)), node)
            )
        return statements

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> ast.AST:
        self.generic_visit(node)
        node.type = node.type or ast.Name("BaseException")
        node.name = node.name or f"_script_error_{node.lineno}"
        check = self._call("objects.is_unsupported", ast.Name(node.name))
        node.body[:0] = _statements("if CHECK: raise", node, CHECK=check)
        return node

    def visit_AsyncWith(self, node: ast.AsyncWith) -> Any:
        self.generic_visit(node)
        body = node.body
        for place, item in reversed(list(enumerate(node.items))):
            lock = f"_script_lock_{self._first_line + node.lineno}_{place}"
            steps = f"{lock} = LOCK\nawait {self._module('asyncio')}.acquire({lock})\n"
            steps += f"try: pass\nfinally: {lock}.release()"
            *entry, guarded = _statements(steps, node, LOCK=item.context_expr)
            assert isinstance(guarded, ast.Try)
            guarded.body, body = body, [*entry, guarded]
        return body

    def visit_MatchValue(self, node: ast.MatchValue) -> ast.AST:
        return node  # a pattern can hold no call

    visit_MatchClass = visit_MatchValue  # type: ignore[assignment]

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        self.generic_visit(node)
        if isinstance(node.ctx, ast.Load) and node.attr in modules.METHODS and node.attr != "__class__":
            return self._call("objects.get_attribute", node.value, ast.Constant(node.attr))
        return node

    def visit_Starred(self, node: ast.Starred) -> ast.AST:
        node.value = self._whole(node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        function, takes_all = node.func, False
        match function, node.args:
            case ast.Name("any" | "all" | "next" as name), [ast.GeneratorExp() as generator, *rest] if (
                name not in self._rebound and not node.keywords
            ):
                arguments = [self._search(name, generator), *map(self.visit, rest)]
                return (
                    self._call("iterators.first", *arguments)
                    if name == "next"
                    else ast.Call(function, arguments, [])
                )
            case ((ast.Name("timedelta") | ast.Attribute(attr="timedelta")), _):
                self.generic_visit(node)
                return ast.Call(
                    self._function("objects.call_timedelta"), [node.func, *node.args], node.keywords
                )
            case ast.Attribute(owner, "extend" | "update" as name), [ast.GeneratorExp() as generator] if (
                not node.keywords
            ):
                arguments = [self.visit(owner), ast.Constant(name), self.visit(generator)]
                return self._call("iterators.add_each", *arguments)
            case ast.Name(name), _:
                self.visit(function)
                takes_all = name in _TAKE_ALL and name not in self._rebound
            case ast.Attribute(owner, name), _ if name not in _MENDED_METHODS and not _is_type(owner):
                takes_all = name in ("join", "Counter")
                self.generic_visit(function)  # Monty can call a method by itself
            case _:
                node.func = self.visit(function)
        node.args = [(self._whole if takes_all else self.visit)(argument) for argument in node.args]
        node.keywords = [self.visit(keyword) for keyword in node.keywords]
        return node

    def visit_GeneratorExp(self, node: ast.GeneratorExp) -> ast.AST:
        self.generic_visit(node)
        first = node.generators[0]
        later_parts = [node.elt, *first.ifs, *node.generators[1:]]
        if any(isinstance(n, ast.Await | ast.NamedExpr) for part in later_parts for n in ast.walk(part)):
            raise self._refusal(
                node, "This generator cannot have `await` or `:=`. Write a list or a `for` loop."
            )
        value = node.elt
        for clause in reversed(node.generators):
            items, clause.iter = clause.iter, ast.List([ast.Name("_script_item")])
            step = _expression("lambda _script_item: VALUES", VALUES=ast.ListComp(value, [clause]))
            value = self._call("iterators.generate", step, items)
            if clause is not node.generators[-1]:
                value = self._call("iterators.flatten", value)
        return value

    def _whole(self, node: ast.expr) -> Any:
        """An argument that is used up at once."""
        return self.generic_visit(node) if isinstance(node, ast.GeneratorExp) else self.visit(node)

    def _search(self, function: str, node: ast.GeneratorExp) -> ast.expr:
        """A list of the value that decides the function, if one does. A list may have `await` and `:=`."""
        self.generic_visit(node)
        start = self._call("iterators.Search", ast.Constant(function), node.generators[0].iter)
        node.generators[0].iter = _expression("_script_search.items")
        for clause in node.generators:
            clause.iter = _expression("_script_search.over(ITEMS)", ITEMS=clause.iter)
        node.generators[-1].ifs.append(_expression("_script_search.ends_at(VALUE)", VALUE=node.elt))
        once = ast.comprehension(ast.Name("_script_search"), ast.List([start]), [], 0)
        return ast.ListComp(_expression("_script_search.value"), [once, *node.generators])

    def _module(self, name: str) -> str:
        self._modules[name] = None
        return modules.PREFIX + name

    def _function(self, path: str) -> ast.expr:
        module, name = path.split(".")
        return ast.Attribute(ast.Name(self._module(module)), name)

    def _call(self, path: str, *arguments: ast.expr) -> ast.Call:
        return ast.Call(self._function(path), list(arguments), [])

    def _refusal(self, node: ast.stmt | ast.expr, words: str) -> ScriptError:
        return ScriptError(words, self._first_line + node.lineno - 1)


class _Template(ast.NodeTransformer):
    def __init__(self, parts: dict[str, ast.expr]) -> None:
        self._parts = parts

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return self._parts.get(node.id, node)


def _statements(template: str, origin: ast.AST, **parts: ast.expr) -> list[ast.stmt]:
    tree = ast.parse(template)
    for node in ast.walk(tree):
        ast.copy_location(node, origin)
    _Template(parts).visit(tree)
    return tree.body


def _expression(template: str, **parts: ast.expr) -> ast.expr:
    return _Template(parts).visit(ast.parse(template, mode="eval").body)  # type: ignore[no-any-return]


def _called(tree: ast.AST) -> set[str]:
    """The functions that it calls, each with the last name before its dot: `time.time`, `datetime.now`."""
    names = set()
    for node in ast.walk(tree):
        match node:
            case ast.Call(ast.Attribute(ast.Name(owner) | ast.Attribute(attr=owner), name)):
                names.add(f"{owner}.{name}")
            case ast.Call(ast.Name(name)):
                names.add(name)
    return names


def _is_type(node: ast.expr) -> bool:
    return isinstance(node, ast.Name) and node.id in ("str", "list", "dict", "set", "frozenset")


def _lines(tree: ast.Module, first_line: int) -> list[int]:
    return [first_line + node.lineno - 1 for node in ast.walk(tree) if isinstance(node, ast.stmt)]
