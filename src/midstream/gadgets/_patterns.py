"""Regular expressions and globs that cannot hang."""

import re
import time
from collections.abc import Callable

from pydantic_core import SchemaError, SchemaValidator, core_schema

from midstream._core.errors import GadgetError

Test = Callable[[str], bool]

# The linear engine holds the interpreter's lock, for a time that is at worst the product of these two.
_MOST_LINEAR_STEPS = 500
_MOST_LINEAR_CHARACTERS = 100_000
_MOST_BACKTRACKING_SECONDS = 2
_READ_DIFFERENTLY = re.compile(r"\\[<>]|\(\?\w*[Rx]|\[[^\]]*(\[|&&|--|~~)")
_GLOB_PART = re.compile(
    r"(?<![^/])(?:(?P<folders>\*\*+/)|(?P<rest>\*\*+$)|(?P<name>\*$))|(?P<any>\*+)|(?P<one>\?)"
    r"|(?P<set>\[[!^]?+\]?+(?:\[:\w+:\]|\\.|[^\]])*+\])|\\?."
)
_WILDCARDS = {"folders": "(?:.*/)?", "rest": ".+", "name": "[^/]+", "any": "[^/]*", "one": "[^/]"}


def linear(pattern: str) -> Test | None:
    """A test by ripgrep's engine, which pydantic ships; None if that cannot take the pattern."""
    try:
        schema = core_schema.str_schema(pattern=pattern, regex_engine="rust-regex")
        return SchemaValidator(schema).isinstance_python
    except (SchemaError, UnicodeError):
        return None


def compile_search(pattern: str, deadline: float) -> tuple[Test, Test]:
    """Tests of whether a block of lines may hold a match, and a line does. They may raise `TimeoutError`."""
    from midstream._core.patterns import compile_pattern, steps_of

    if "\n" in pattern:
        raise GadgetError("Each line is searched on its own, so the pattern cannot hold a line break.")
    compiled = compile_pattern(pattern)
    plain = steps_of(pattern) <= _MOST_LINEAR_STEPS and not _READ_DIFFERENTLY.search(pattern)
    quick = linear(f"(?m){pattern}") if plain else None

    def test(text: str) -> bool:
        if quick and len(text) <= _MOST_LINEAR_CHARACTERS:
            return quick(text)
        seconds = min(max(deadline - time.monotonic(), 0), _MOST_BACKTRACKING_SECONDS)
        return bool(compiled.search(text, concurrent=True, timeout=seconds))

    has_text = linear(_required_text(pattern)) or bool
    # In a block, these would see the lines next door.
    is_per_line = re.search(r"\\[AZz]|\(\?<?!", pattern)
    return has_text if is_per_line else lambda block: has_text(block) and test(block), test


def _required_text(pattern: str) -> str:
    """Plain text that every match holds. Looking for that first is many times quicker."""
    if re.search(r"\||\(\?[^:=!<]|\(\*", pattern):
        return ""
    plain = re.sub(r"\\[bdswBDSW\W]|\\\w+|[\[({].*[\])}]|.(?=[*?{])", "\n", pattern)
    return re.escape(max(re.split(r"[^\w :=,'/-]", plain), key=len))


def glob_regex(glob: str) -> str:
    """A glob as git reads it, as an expression for `linear`."""
    return _GLOB_PART.sub(_glob_part, glob)


def braced_glob_regex(glob: str) -> str:
    """`glob_regex` for a glob that may also hold `{a,b}`."""
    parts = re.split(r"\{([^{}]*)\}", glob)
    parts[::2] = map(glob_regex, parts[::2])
    parts[1::2] = (f"(?:{'|'.join(map(glob_regex, part.split(',')))})" for part in parts[1::2])
    return "".join(parts)


def _glob_part(part: re.Match[str]) -> str:
    if part.lastgroup == "set":
        members = re.sub(r"(\[:\w+:\])|\\.|[\[\]&~]", lambda m: m[1] or re.escape(m[0][-1]), part[0][1:-1])
        return f"[[{'^' + members[1:] if part[0][1] == '!' else members}]--/]"
    return _WILDCARDS[part.lastgroup] if part.lastgroup else re.escape(part[0][-1])
