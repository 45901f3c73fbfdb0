"""Carry the difference between search and replace over to a passage that only resembles the search."""

from collections import defaultdict
from itertools import pairwise

from rapidfuzz.distance import Indel

from midstream._core.errors import GadgetError
from midstream.gadgets._edit.diff import clip, gaps
from midstream.gadgets._edit.indentation import Indentation
from midstream.gadgets._edit.lines import Lines, indent, key, pair, tokens
from midstream.gadgets._edit.locate import Passage


def merge(file: Lines, passage: Passage, search: Lines, replace: Lines) -> list[str]:
    """The file's lines after the edit. Only those that the request changes, drops or adds differ."""
    matched = pair(search.keys, file.keys[passage.start : passage.stop])
    places = {search.rows[step]: file.rows[passage.start + at] for step, at in matched.items()}
    fates = pair(search.all, replace.all)
    changed = {
        row for row, line in enumerate(search.all) if row not in fates or replace.all[fates[row]] != line
    }
    _check_targets(file, search, places, changed)
    margins = Indentation(file, search, replace, places)
    places = places | _blank_places(file, search, places)

    edited = [[line] for line in file.all]
    for row in changed & places.keys():
        edited[places[row]] = []
        if row in fates:
            own, old, new = file.all[places[row]], search.all[row], replace.all[fates[row]]
            moved = new.strip() and indent(old) != indent(new)
            margin = margins.translate(indent(new), row) if moved else indent(own)
            edited[places[row]] = [margin + _reword(own, old, new) if new.strip() else new]

    added = defaultdict[int, list[str]](list)
    for gone, fresh in gaps(fates, len(search.all), len(replace.all)):
        if lines := replace.all[fresh.start : fresh.stop]:
            added[_insertion_point(file, search, places, changed, gone.start)] += [
                margins.translate(indent(line), gone.start) + line.lstrip(" \t") if line.strip() else line
                for line in lines
            ]
    return [line for at, lines in enumerate([*edited, []]) for line in (*added.get(at, ()), *lines)]


def _check_targets(file: Lines, search: Lines, places: dict[int, int], changed: set[int]) -> None:
    """Context may be misquoted, but a line to be changed must say what the request believes."""
    for row in search.rows:
        if row in changed and (row not in places or _words(file.all[places[row]]) != _words(search.all[row])):
            raise GadgetError(
                f"The file does not have this line, which is to change: {clip(search.all[row].strip())}"
            )
    if not places:
        raise GadgetError("No line of the search is in the file.")
    for row, following in pairwise(search.rows):
        if {row, following} & changed and not {row, following} <= places.keys():
            raise GadgetError("The file differs from the search just beside a line to change.")
        if {row, following} <= changed and _has_text(file, places[row] + 1, places[following]):
            raise GadgetError("The file has lines that the search lacks, among those to change.")


def _words(line: str) -> list[str]:
    return [key(token) for token in tokens(line)[1::2]]


def _has_text(file: Lines, start: int, stop: int) -> bool:
    return any(line.strip() for line in file.all[start:stop])


def _blank_places(file: Lines, search: Lines, places: dict[int, int]) -> dict[int, int]:
    """Match the blank lines next to each matched line, as far as both sides have them."""
    blanks: dict[int, int] = {}
    taken = set()
    for step in (1, -1):
        for row, at in places.items():
            row, at = row + step, at + step
            while 0 <= row < len(search.all) and 0 <= at < len(file.all):
                if search.all[row].strip() or file.all[at].strip() or row in blanks or at in taken:
                    break
                blanks[row] = at
                taken.add(at)
                row, at = row + step, at + step
    return blanks


def _insertion_point(file: Lines, search: Lines, places: dict[int, int], changed: set[int], row: int) -> int:
    """Where in the file the lines go that the request puts just before its line `row`."""
    if row in changed and search.all[row].strip():
        return places[row]
    if row - 1 in changed and search.all[row - 1].strip():
        return places[row - 1] + 1

    above = next((other for other in range(row - 1, -1, -1) if search.all[other].strip()), None)
    below = next((other for other in range(row, len(search.all)) if search.all[other].strip()), None)
    unclear = GadgetError("The file differs from the search just where the new lines would go.")
    if not {above, below} <= {None, *places}:
        raise unclear
    if above is not None and below is not None:
        between = file.all[places[above] + 1 : places[below]]
        if between and (len(between) != below - above - 1 or any(map(key, between))):
            raise unclear
    if below == row or above is None:
        return min(at for other, at in places.items() if other >= row)
    return max(at for other, at in places.items() if other < row) + 1


def _reword(own: str, old: str, new: str) -> str:
    """Change `own` as `old` changes to `new`, keeping its spacing and typography elsewhere. No margin."""
    own, old, new = (line.lstrip(" \t") for line in (own, old, new))
    if own == old:
        return new
    kept, before, after = tokens(own), tokens(old), tokens(new)
    merged = "".join(
        "".join(kept[op.src_start : op.src_end] if op.tag == "equal" else after[op.dest_start : op.dest_end])
        for op in Indel.opcodes(before, after)
    )
    # Where the file has no gaps, as in `a+b`, they would run new words together.
    return merged if _words(merged) == _words(new) else new
