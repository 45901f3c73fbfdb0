"""Differences between texts. `difflib` would take minutes over a long file whose lines repeat."""

import re
from collections.abc import Sequence
from itertools import pairwise

from rapidfuzz.distance import Indel, Levenshtein, Postfix, Prefix

from midstream._core.excerpts import shorten

_MOST_CELLS = 400_000_000
_LONGEST_SHOWN_LINE = 300


def clip(line: str) -> str:
    """A line to show. A cut is marked, or a model would quote the part as the whole."""
    return shorten(line, _LONGEST_SHOWN_LINE, lambda _, lost: f"[{lost} more characters]")


def line_break(text: str) -> re.Pattern[str]:
    """A lone carriage return ends a line only in a text that has no line feeds."""
    return re.compile("(\r\n|\n)" if "\n" in text else "(\r\n|\n|\r)")


def split_lines(text: str) -> tuple[list[str], list[str]]:
    """The lines and their endings. A last line that has none is lent one."""
    *parts, unended = line_break(text).split(text)
    lines, endings = parts[::2], parts[1::2]
    return ([*lines, unended], [*endings, endings[-1] if endings else "\n"]) if unended else (lines, endings)


def with_endings(lines: list[str], endings: list[str], new_lines: list[str]) -> list[str]:
    """Each line keeps its own ending; a new one takes that of the line it replaces or precedes."""
    if len(set(endings)) == 1:
        return [line + endings[0] for line in new_lines]
    pairs = pair_equal(lines, new_lines)
    origins = {new: old for old, new in pairs.items()}
    for old_rows, new_rows in gaps(pairs, len(lines), len(new_lines)):
        origins.update(dict.fromkeys(new_rows, min(old_rows.start, len(lines) - 1)))
        origins.update(zip(new_rows, old_rows, strict=False))
    return [line + endings[origins[row]] for row, line in enumerate(new_lines)]


def pair_equal(old: Sequence[str], new: Sequence[str]) -> dict[int, int]:
    """The places of the lines that stay, in order."""
    # Pairing from both ends first keeps a change in its place among lines that repeat.
    head = Prefix.similarity(old, new)
    tail = Postfix.similarity(old[head:], new[head:])
    # Lines that one side alone has cannot pair, and without them a sweeping change is quick to compare.
    shared = set(old) & set(new)
    old_rows, new_rows = (
        [row for row in range(head, len(side) - tail) if side[row] in shared] for side in (old, new)
    )
    left, right = [old[row] for row in old_rows], [new[row] for row in new_rows]
    # Indel pairs as many lines as can be paired, but takes a bit of memory for every two of them.
    if len(left) * len(right) <= _MOST_CELLS:
        steps = Indel.opcodes(left, right)
    else:
        steps = Levenshtein.opcodes(left, right, score_hint=64)
    middle = [
        (old_rows[block.a + step], new_rows[block.b + step])
        for block in steps.as_matching_blocks()
        for step in range(block.size)
    ]
    ending = [(len(old) - step, len(new) - step) for step in range(tail, 0, -1)]
    return dict([*enumerate(range(head)), *middle, *ending])


def gaps(pairs: dict[int, int], old_size: int, new_size: int) -> list[tuple[range, range]]:
    """The runs of unpaired lines, on each side."""
    fences = pairwise([(-1, -1), *pairs.items(), (old_size, new_size)])
    return [
        (range(before[0] + 1, after[0]), range(before[1] + 1, after[1]))
        for before, after in fences
        if after != (before[0] + 1, before[1] + 1)
    ]


def hunks(before: str, after: str, context: int) -> list[str]:
    """The lines of a unified diff, without its header."""
    old, new = _lines(before), _lines(after)
    groups: list[list[tuple[range, range]]] = []
    for removed, added in gaps(pair_equal(old, new), len(old), len(new)):
        if not groups or removed.start - groups[-1][-1][0].stop > 2 * context:
            groups.append([])
        groups[-1].append((removed, added))

    diff = []
    for group in groups:
        (old_first, new_first), (old_last, new_last) = group[0], group[-1]
        lead, trail = min(context, old_first.start), min(context, len(old) - old_last.stop)
        row, stop = old_first.start - lead, old_last.stop + trail
        diff.append(f"@@ -{_range(row, stop)} +{_range(new_first.start - lead, new_last.stop + trail)} @@")
        for removed, added in group:
            diff += _marked(" ", old[row : removed.start])
            diff += _marked("-", old[removed.start : removed.stop])
            diff += _marked("+", new[added.start : added.stop])
            row = removed.stop
        diff += _marked(" ", old[row:stop])
    return diff


def _lines(text: str) -> list[str]:
    *parts, unended = line_break(text).split(text)
    lines = [line + ending for line, ending in zip(parts[::2], parts[1::2], strict=True)]
    return [*lines, unended] if unended else lines


def _marked(sign: str, lines: list[str]) -> list[str]:
    marked = [sign + line.rstrip("\r\n") for line in lines]
    return [*marked, "\\ No newline at end of file"] if lines and lines[-1][-1] not in "\r\n" else marked


def _range(start: int, stop: int) -> str:
    return f"{start + 1 if stop > start else start},{stop - start}"
