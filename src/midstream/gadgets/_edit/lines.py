"""How lines are compared and paired."""

import re
from collections.abc import Sequence

from rapidfuzz import fuzz

from midstream.gadgets._edit.diff import gaps, pair_equal

# Curly quotes, long dashes and the minus sign, each mapped to one ASCII character.
_PLAIN = str.maketrans("\u2018\u2019\u201c\u201d\u2013\u2014\u2212", "''\"\"---")
_LEAST_LIKENESS = 50
_MOST_COMPARISONS = 2_500


def squeeze(line: str) -> str:
    return "".join(line.split())


def key(line: str) -> str:
    """What a line says, whatever its spacing and typography. A blank line says nothing."""
    return squeeze(line if line.isascii() else line.translate(_PLAIN))


def indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip(" \t"))]


def tokens(line: str) -> list[str]:
    """Gaps (which may be empty) at the even places; words and signs at the odd ones."""
    return re.split(r"(\w+|\S)", line)


class Lines:
    """Lines without their endings, and an index of those that are not blank."""

    def __init__(self, lines: list[str]) -> None:
        self.all = lines
        keys = list(map(key, lines))
        self.rows = [row for row, said in enumerate(keys) if said]
        self.keys = [said for said in keys if said]


def pair(old: Sequence[str], new: Sequence[str]) -> dict[int, int]:
    """Pair lines in order: first the equal ones, then the most alike of those between them."""
    pairs = pair_equal(old, new)
    unpaired = gaps(pairs, len(old), len(new))
    while unpaired:
        rows, choices = unpaired.pop()
        if not 0 < len(rows) * len(choices) <= _MOST_COMPARISONS:
            continue
        likeness, row, choice = max(
            (fuzz.ratio(old[row].strip(), new[choice].strip()), row, choice)
            for row in rows
            for choice in choices
        )
        if likeness >= _LEAST_LIKENESS:
            pairs[row] = choice
            unpaired.append((range(rows.start, row), range(choices.start, choice)))
            unpaired.append((range(row + 1, rows.stop), range(choice + 1, choices.stop)))
    return dict(sorted(pairs.items()))
