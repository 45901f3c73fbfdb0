"""Try the layers of matching in order, and explain a refusal."""

import re
from collections import Counter
from collections.abc import Iterable
from itertools import islice

from midstream._core.errors import GadgetError
from midstream.gadgets._edit import exact
from midstream.gadgets._edit.diff import clip, line_break, split_lines, with_endings
from midstream.gadgets._edit.exact import ALREADY_APPLIED, SOMETHING_ELSE
from midstream.gadgets._edit.lines import Lines, indent, key, squeeze, tokens
from midstream.gadgets._edit.locate import (
    LEAST_SIMILARITY,
    Passage,
    equal_passages,
    misfit,
    occurrences,
    similar_passages,
)
from midstream.gadgets._edit.merge import merge

_MOST_PLACES = 10
_MOST_INEXACT_LINES = 2_000
_MOST_QUOTED_LINES = 30
_LONGEST_COMPLETED_LINE = 5_000
_LINE_NUMBER = r" *(\d+)(?:\t| ?[:|\u2192\u2502]|$)"


def edit(text: str, search: str, replace: str, *, replace_all: bool) -> tuple[str, str]:
    """The edited text, and words for how the search matched. Raises `GadgetError` to refuse."""
    breaks = line_break(text)
    search, replace = (breaks.sub("\n", part.removeprefix("\ufeff")) for part in (search, replace))
    if search == replace:
        raise GadgetError("The search and the replacement are the same.")
    if not search.strip():
        if text.strip() or replace == text:
            raise GadgetError(
                "The search is blank. Quote the lines to change, or those next to the new ones."
            )
        return replace, "empty file"

    # While it is edited, the text has plain line endings, and one after its last line too.
    lines, endings = split_lines(text)
    new_lines, how = _edit_lines(lines, search, replace, replace_all)
    if new_lines == lines:
        raise GadgetError(ALREADY_APPLIED)
    ended = with_endings(lines, endings, new_lines)
    if ended and not text.endswith(endings[-1]):
        ended[-1] = new_lines[-1]
    return "".join(ended), how


def _edit_lines(lines: list[str], search: str, replace: str, replace_all: bool) -> tuple[list[str], str]:
    text = "\n".join([*lines, ""])
    offsets = list(islice(occurrences(search, text), _MOST_PLACES + 1))
    if not offsets:
        return _edit_inexactly(Lines(lines), search, replace, replace_all)
    if replace_all:
        text, count = exact.replace_every(text, search, replace)
        return _split(text), f"exact match, {count} replaced"
    if len(offsets) > 1:
        raise _ambiguous((text.count("\n", 0, offset) for offset in offsets), ", or set replace_all")
    start, end = offsets[0], offsets[0] + len(search)
    exact.check(text, start, search, replace)
    if not exact.lacks_margin(text, start, search, replace):
        return _split(text[:start] + replace + text[end:]), "exact match"
    file, tail = Lines(lines), text[end : text.index("\n", end - 1)]
    old, new = _request(search + tail, replace + tail)
    place = file.rows.index(text.count("\n", 0, start))
    return _apply(file, Passage(place, place + 1), old, new), "exact match"


def _split(text: str) -> list[str]:
    return text.removesuffix("\n").split("\n") if text else []


def _request(search: str, replace: str) -> tuple[Lines, Lines]:
    # A line break that only the replacement ends with asks for a blank line, as it does in an exact match.
    return Lines(_split(search)), Lines(_split(replace + "\n" if replace and search[-1] != "\n" else replace))


def _edit_inexactly(file: Lines, search: str, replace: str, replace_all: bool) -> tuple[list[str], str]:
    old, new = _request(search, replace)
    if len(old.all) > _MOST_INEXACT_LINES:
        raise GadgetError(f"A search of over {_MOST_INEXACT_LINES} lines must match exactly. Quote fewer.")
    passages = equal_passages(file, old.keys)
    if not passages and (completed := _complete_lines(file, search, replace)):
        old, new = completed
        passages = equal_passages(file, old.keys)
    passages = passages or similar_passages(file, old.keys)
    if not (passages and passages[0].similarity == 1) and (bare := _without_line_numbers(old, new)):
        found = equal_passages(file, bare[0].keys) or similar_passages(file, bare[0].keys)
        if found and (not passages or found[0].similarity > passages[0].similarity):
            old, new = bare
            passages = [place for place in found if _is_verbatim(file, place, old)] or found
    if not passages:
        raise GadgetError("The search was not found. Read the file, and quote a few lines of it exactly.")

    best = passages[0]
    if best.similarity >= LEAST_SIMILARITY and len(passages) > 1 and not replace_all:
        raise _ambiguous(sorted(file.rows[passage.start] for passage in passages))
    try:
        if best.similarity < LEAST_SIMILARITY:
            applied = any(_covers(place, best) for place in equal_passages(file, new.keys))
            raise GadgetError(ALREADY_APPLIED if applied else "The search was not found.")
        if replace_all:
            raise GadgetError("The search was not found exactly, as replace_all requires.")
        return _apply(file, best, old, new), _layer(file, best, old)
    except GadgetError as refusal:
        raise GadgetError(f"{refusal}\n{_quote(file, best)}") from None


def _complete_lines(file: Lines, search: str, replace: str) -> tuple[Lines, Lines] | None:
    """Widen to whole lines a request that is spaced unlike the file and starts or ends inside a line."""
    keys = Lines(_split(search)).keys
    wanted, text = "\n".join(keys), "\n".join(file.keys)
    places = []
    for offset in islice(occurrences(wanted, text), 10 * _MOST_PLACES):
        start = text.count("\n", 0, offset)
        first, last = (file.all[file.rows[start + step]] for step in (0, len(keys) - 1))
        if max(len(first), len(last)) > _LONGEST_COMPLETED_LINE:
            return None
        skipped = offset - text.rfind("\n", 0, offset) - 1
        head = _cut(first, skipped)
        body = _cut(last, len(keys[-1]) + (skipped if len(keys) == 1 else 0))
        if head is None or body is None:
            continue
        head, tail = head + indent(first[len(head) :]), last[len(body) :]
        if not (head.strip() and search[0].isspace()) and not (tail.strip() and search[-1] == "\n"):
            places.append(
                (offset, file.rows[start], head if head.strip() else "", tail if tail.strip() else "")
            )
    if len(places) > 1:
        raise _ambiguous(row for _, row, _, _ in places)
    if not places:
        return None
    offset, _, head, tail = places[0]
    new = "\n".join(Lines(_split(replace)).keys)
    if new != wanted:
        exact.check(text, offset, wanted, new)
    return _request(head + search + tail, head + replace + tail)


def _cut(line: str, size: int) -> str | None:
    """The start of a line whose key has this size, unless that would split a word."""
    parts = tokens(line)
    for count, token in enumerate(parts):
        if size <= 0:
            return None if size else "".join(parts[:count])
        size -= len(key(token))
    return None


def _without_line_numbers(old: Lines, new: Lines) -> tuple[Lines, Lines] | None:
    """The request as it would be, had it not been copied from a numbered listing."""
    numbers = [int(match[1][:12]) for line in old.all if (match := re.match(_LINE_NUMBER, line))]
    if not numbers or numbers != list(range(numbers[0], numbers[0] + len(old.all))):
        return None
    # A space after the sign belongs to the listing if every line has one.
    padded = all(re.match(_LINE_NUMBER + r"(?<!\t)( |$)|\s*\d+\s*$", line) for line in old.all)
    prefix = re.compile("^" + _LINE_NUMBER + (" ?" if padded else ""))
    old, new = (Lines([prefix.sub("", line) for line in lines.all]) for lines in (old, new))
    return (old, new) if old.keys else None


def _own_lines(file: Lines, passage: Passage) -> list[str]:
    return file.all[file.rows[passage.start] : file.rows[passage.stop - 1] + 1]


def _is_verbatim(file: Lines, passage: Passage, lines: Lines) -> bool:
    return _own_lines(file, passage) == _own_lines(lines, Passage(0, len(lines.keys)))


def _apply(file: Lines, passage: Passage, old: Lines, new: Lines) -> list[str]:
    if _is_applied(file, passage, old, new):
        raise GadgetError(ALREADY_APPLIED)
    if _closer_to_replacement(file, passage, old, new):
        raise GadgetError(SOMETHING_ELSE)
    return merge(file, passage, old, new)


def _is_applied(file: Lines, best: Passage, old: Lines, new: Lines) -> bool:
    """Whether the searched place has each line that the edit brings in, and none that it takes out."""
    if new.keys == old.keys:
        return _is_verbatim(file, best, new) and not _is_verbatim(file, best, old)
    before, after = Counter(old.keys), Counter(new.keys)
    return any(
        _holds_change(
            Counter(file.keys[min(place.start, best.start) : max(place.stop, best.stop)]), before, after
        )
        or (_covers(place, best) and file.keys[place.start : place.stop] == new.keys)
        for place in _closer_to_replacement(file, best, old, new)
        if place.start <= best.stop and best.start <= place.stop
    )


def _covers(outer: Passage, inner: Passage) -> bool:
    return outer.start <= inner.start and inner.stop <= outer.stop


def _holds_change(present: Counter[str], before: Counter[str], after: Counter[str]) -> bool:
    """A removal alone is not taken on trust: the line may still be there, with another value."""
    added, removed = after - before, before - after
    return bool(added) and all(present[line] == after[line] for line in (*added, *removed))


def _closer_to_replacement(file: Lines, best: Passage, old: Lines, new: Lines) -> list[Passage]:
    """The passages that the replacement fits better than the search does, or as well and around it."""
    if new.keys == old.keys:
        return []
    holders = equal_passages(file, new.keys)
    if not holders and best.similarity < 1:
        holders = similar_passages(file, new.keys)
    to_beat = misfit(file, best, old.keys)
    return [
        place
        for place in holders
        if place.similarity >= LEAST_SIMILARITY
        and misfit(file, place, new.keys) < to_beat + _covers(place, best)
    ]


def _layer(file: Lines, passage: Passage, old: Lines) -> str:
    own = [file.all[row] for row in file.rows[passage.start : passage.stop]]
    quoted = [old.all[row] for row in old.rows]
    if list(map(squeeze, own)) != list(map(squeeze, quoted)):
        return f"fuzzy match, {min(int(passage.similarity * 100), 99)}% similar"
    if list(map(indent, own)) != list(map(indent, quoted)):
        return "matched ignoring indentation"
    return "matched ignoring whitespace"


def _ambiguous(rows: Iterable[int], alternative: str = "") -> GadgetError:
    numbers = [str(row + 1) for row in rows]
    shown = ", ".join(numbers[:_MOST_PLACES]) + (" and more" if len(numbers) > _MOST_PLACES else "")
    return GadgetError(
        f"The search matches more than one place, at lines {shown}. "
        f"Quote more of the lines around the one you mean{alternative}."
    )


def _quote(file: Lines, passage: Passage) -> str:
    if passage.start >= passage.stop:
        return "Read the file, and quote a few lines of it exactly."
    first = file.rows[passage.start] + 1
    lines = _own_lines(file, passage)
    shown = [f"{number}: {clip(line)}" for number, line in enumerate(lines[:_MOST_QUOTED_LINES], first)]
    return "\n".join([f"The nearest passage is at lines {first}-{first + len(lines) - 1}:", *shown])
