"""Translate a request's indentation into the file's."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

from midstream._core.errors import GadgetError
from midstream.gadgets._edit.lines import Lines, indent

_TAB_WIDTHS = (4, 2, 8, 3, 1, 5, 6)
_RESCALINGS = ((2, 4), (4, 2), (4, 8), (8, 4))

_Rule = Callable[[str], str | None]


class Indentation:
    """Learns from the matched lines how the request's margins relate to the file's."""

    def __init__(self, file: Lines, search: Lines, replace: Lines, places: dict[int, int]) -> None:
        self._seen = {row: (indent(search.all[row]), indent(file.all[at])) for row, at in places.items()}
        (asked, found), *others = self._seen.values()
        # A quote often starts at its first word, so that one line alone loses its margin.
        lost = found and not asked and others and all(a == b for a, b in others)
        self._lost_margin = found if lost else None
        self._pairs = sorted(set(self._seen.values()))
        self._asked = [indent(lines.all[row]) for lines in (search, replace) for row in lines.rows]
        self._used = set("".join(found for _, found in self._pairs))
        self._used = self._used or {line[0] for line in file.all if indent(line) and line.strip()}
        # A margin of the request that stands for two of the file's follows no rule.
        self._rules = list(self._fitting_rules()) if len(dict(self._pairs)) == len(self._pairs) else []

    def translate(self, margin: str, row: int) -> str:
        """The file's margin for a line that the request puts at `margin`, just before its line `row`."""
        if self._lost_margin is None:
            # A margin that the search has too needs no rule.
            same = {found for asked, found in self._pairs if asked == margin}
            choices = [same.pop() if len(same) == 1 else None, *(rule(margin) for rule in self._rules)]
        elif row <= min(self._seen):
            choices = [None if margin else self._lost_margin]
        else:
            choices = [margin if margin or row > min(self._seen) + 1 else None]
        for choice in choices:
            if choice is not None:
                return choice
        raise GadgetError(
            "The search is indented unlike the file, so it is unclear how to indent the new lines. "
            "Send it again with the file's own indentation."
        )

    def _fitting_rules(self) -> Iterator[_Rule]:
        """The ways in which a request's margins go wrong that explain every line, the likeliest first."""
        shift = partial(_shift, *self._pairs[0])
        shifts = [shift] if all(shift(asked) == found for asked, found in self._pairs) else []
        # A margin that comes through whole shows that the request is in the file's style.
        faithful = any(all(margins) and _is_shift(*margins) for margins in self._pairs)
        written = set("".join(filter(None, map(shift, self._asked))))
        tabs_on_both_sides = "\t" in self._used & set("".join(self._asked))
        if _is_shift(*self._pairs[0]) and (
            faithful or written <= self._used or tabs_on_both_sides or not self._used
        ):
            yield from shifts
        steps = [len(b) - len(a) for a, b in pairwise(self._asked) if len(b) > len(a) and "\t" not in b]
        widths = sorted(_TAB_WIDTHS, key=lambda width: width not in steps or width == 1)
        tabs = "\t" in self._used
        offsets = {}
        for scale in [*((width, width) for width in widths), *(() if tabs else _RESCALINGS)]:
            # Columns are compared, since a file that indents with tabs may align with spaces.
            apart = {
                len(found.expandtabs(scale[1])) - _columns(asked, *scale) for asked, found in self._pairs
            }
            if len(apart) == 1:
                offsets[scale] = apart.pop()
        for scale in sorted(offsets, key=lambda scale: (scale[0] != scale[1], offsets[scale] != 0)):
            yield self._short_of_alignment(partial(_restyle, scale, offsets[scale], tabs))
        yield from shifts

    def _short_of_alignment(self, rule: _Rule) -> _Rule:
        """Where the file has spaces and the rule gives tabs, it says nothing about deeper lines either."""
        aligned = tuple(asked for asked, found in self._pairs if rule(asked) != found)
        return lambda margin: None if margin.startswith(aligned) else rule(margin)


def _is_shift(asked: str, found: str) -> bool:
    return asked.endswith(found) or found.endswith(asked)


def _shift(asked: str, found: str, margin: str) -> str | None:
    """Exchange the prefix by which `asked` differs from `found`."""
    while asked and asked[-1:] == found[-1:]:
        asked, found = asked[:-1], found[:-1]
    return found + margin.removeprefix(asked) if margin.startswith(asked) else None


def _columns(margin: str, level: int, new_level: int) -> int:
    levels, rest = divmod(len(margin.expandtabs(level)), level)
    return levels * new_level + rest


def _restyle(scale: tuple[int, int], offset: int, tabs: bool, margin: str) -> str | None:
    columns = _columns(margin, *scale) + offset
    if columns < 0:
        return None
    return "\t" * (columns // scale[1]) + " " * (columns % scale[1]) if tabs else " " * columns
