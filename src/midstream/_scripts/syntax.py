"""Between a statement's text and its tree, with the f-strings of Python 3.12 on any Python."""

from __future__ import annotations

import ast
import re
import warnings

from midstream._scripts.interpreter import ScriptError

_OPENING = r"""(?P<prefix>\b[rRbBfFuU]{1,2})?(?P<quote>'''|\"\"\"|['"])"""
_IN_CODE = re.compile(rf"#.*|{_OPENING}")
_IN_FIELD = re.compile(rf"[{{}}]|{_OPENING}")
_IN_STRING = re.compile(r"""\\[^{}]|\{\{|['"{]""")
_HOLE = re.compile(r"_script_hole_(\d+)_")


def parse(source: str, first_line: int = 1) -> ast.Module:
    """Raises `ScriptError`."""
    try:
        with warnings.catch_warnings(action="ignore"):  # such as for "\d" in a string
            return _parse(source)
    except SyntaxError as error:
        raise ScriptError(f"SyntaxError: {error.msg}", first_line + (error.lineno or 1) - 1) from None
    except (ValueError, RecursionError, MemoryError, SystemError):
        raise ScriptError(
            "SyntaxError: it is too deeply nested, or has a null character", first_line
        ) from None


def unparse(tree: ast.AST) -> str:
    """It uses the tree up. Fields of f-strings are written apart, as Python 3.11 cannot quote them all."""
    texts: list[str] = []
    for node in ast.walk(tree):
        if isinstance(node, ast.FormattedValue) and not isinstance(node.value, ast.Name):
            value, node.value = node.value, ast.Name(_hole(len(texts)))
            texts.append(f"({unparse(value)})")
    text = ast.unparse(tree)
    return _HOLE.sub(lambda hole: texts[int(hole[1])], text) if texts else text


def _parse(source: str) -> ast.Module:
    try:
        return ast.parse(source)
    except SyntaxError:
        nested: list[str] = []
        simpler = _without_nested_strings(source, nested)
        if not nested:
            raise
    return _Filler(nested).visit(ast.parse(simpler))  # type: ignore[no-any-return]


def _hole(number: int) -> str:
    return f"_script_hole_{number}_"


def _without_nested_strings(source: str, nested: list[str]) -> str:
    """The source with a name in place of each string that is inside an f-string, as in f"{row["id"]}"."""
    spans: list[tuple[int, int]] = []
    position = 0
    while token := _IN_CODE.search(source, position):
        position = _end_of_string(token, spans) if token["quote"] else token.end()
    pieces, position = [], 0
    for start, end in spans:
        pieces += [source[position:start], f"({_hole(len(nested))})"]
        nested.append(source[start:end])
        position = end
    return "".join([*pieces, source[position:]])


def _end_of_string(opening: re.Match[str], spans: list[tuple[int, int]]) -> int:
    """It adds to `spans` the strings that this one's fields hold."""
    source, position, depth = opening.string, opening.end(), 0
    has_fields = "f" in (opening["prefix"] or "").lower()
    while token := (_IN_FIELD if depth else _IN_STRING).search(source, position):
        position = token.end()
        if depth and token["quote"]:
            position = _end_of_string(token, [])
            spans.append((token.start(), position))
        elif source.startswith(opening["quote"], token.start()):
            return token.start() + len(opening["quote"])
        elif has_fields:
            depth += {"{": 1, "}": -1}.get(token[0], 0)
    return len(source)


class _Filler(ast.NodeTransformer):
    def __init__(self, nested: list[str]) -> None:
        self._nested = nested

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if not (hole := _HOLE.fullmatch(node.id)):
            return node
        (statement,) = _parse(self._nested[int(hole[1])]).body
        assert isinstance(statement, ast.Expr)
        return statement.value

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        if isinstance(node.value, str):  # the label of f"{row["id"]=}"
            node.value = re.sub(rf"\({_HOLE.pattern}\)", lambda hole: self._nested[int(hole[1])], node.value)
        return node
