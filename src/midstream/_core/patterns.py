"""Compiling a regular expression that a model wrote."""

import math
import re

import regex

from midstream._core.errors import GadgetError

# `regex` writes counted repeats out as it compiles, which no timeout covers.
_MOST_STEPS = 1_000_000
_MOST_CHARACTERS = 5_000


def compile_pattern(pattern: str) -> "regex.Pattern[str]":
    """`^` and `$` match at each line. Search with a `timeout`, since the engine backtracks."""
    if len(pattern) > _MOST_CHARACTERS or steps_of(pattern) > _MOST_STEPS:
        raise GadgetError("The pattern is too large. Shorten it, or use + in place of a large count.")
    try:
        return regex.compile(pattern, regex.MULTILINE)
    except (regex.error, RecursionError) as error:
        raise GadgetError(f"The pattern is not valid: {error}. Put \\ before a literal ( or [.") from None


def steps_of(pattern: str) -> int:
    """No less than the pattern's length with its counts written out. Only counts of groups can nest."""
    counts = re.findall(r"(?<=(.))\{(?:\d*,)?(\d+),?\}", "".join(pattern.split()))
    nested = math.prod(int(count) + 1 for before, count in counts if before in ")}")
    return len(pattern) * nested * max([1, *(int(count) for before, count in counts if before not in ")}")])
