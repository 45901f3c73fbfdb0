"""The first layer: a search that the file holds character for character."""

import re
from itertools import pairwise

from midstream._core.errors import GadgetError
from midstream.gadgets._edit.lines import indent
from midstream.gadgets._edit.locate import occurrences

ALREADY_APPLIED = "The file already holds the replacement: this edit seems to be applied."
SOMETHING_ELSE = "The search was not found as quoted: the file has something else here."
_ONE_VALUE = re.compile(r"\w\w|\d\.\d")
_OPENS_BLOCK = re.compile(r"(?!#|//|/?\*).*[:{(\[]\s*$")
_CLOSES_BLOCK = re.compile(r"\s*((else|elif|except|finally|end)\b|[])}])")


def replace_every(text: str, search: str, replace: str) -> tuple[str, int]:
    """Replace from left to right, passing over the places that hold the replacement already."""
    insets = list(occurrences(search, replace))
    count = 0

    def substitute(match: re.Match[str]) -> str:
        nonlocal count
        if _is_applied(text, match.start(), insets, replace):
            return search
        count += 1
        return replace

    edited = re.sub(re.escape(search), substitute, text)
    if not count:
        for match in re.finditer(re.escape(replace), text):
            _check_is_whole(text, match.start(), match.end())
        raise GadgetError(ALREADY_APPLIED)
    return edited, count


def check(text: str, offset: int, search: str, replace: str) -> None:
    """Refuse a match that is only part of the replacement, or only part of a number that is to change."""
    for inset in occurrences(search, replace):
        if _is_applied(text, offset, [inset], replace):
            _check_is_whole(text, offset - inset, offset - inset + len(replace))
            raise GadgetError(ALREADY_APPLIED)
    # `x = 1` is found in `x = 15`, but a request to change that 1 was not written for this file.
    end = offset + len(search)
    before, after = text[max(offset - 2, 0) : offset], text[end : end + 2]
    for outside, old, new in ((after, search[::-1], replace[::-1]), (before[::-1], search, replace)):
        number = re.match(r"\d+", old)
        if number and re.match(r"\.?\d", outside) and not re.match(number[0] + r"(?!\d)", new):
            raise GadgetError("The search matches only part of a number: the file has another value there.")


def _check_is_whole(text: str, start: int, end: int) -> None:
    """`x = 10` is found in `x = 100`, but that is a third value."""
    if _ONE_VALUE.match(text, end - 1) or _ONE_VALUE.match(text[max(start - 2, 0) : start + 1][::-1]):
        raise GadgetError(SOMETHING_ELSE)


def _is_applied(text: str, offset: int, insets: list[int], replace: str) -> bool:
    """Whether the match at `offset` is just part of the replacement, which holds the search at `insets`."""
    return any(inset <= offset and text.startswith(replace, offset - inset) for inset in insets)


def lacks_margin(text: str, offset: int, search: str, replace: str) -> bool:
    """Whether one line was quoted without its margin, and the further lines of `replace` lack it too."""
    margin = text[text.rfind("\n", 0, offset) + 1 : offset]
    if not margin.isspace() or "\n" in search.rstrip("\n"):
        return False
    first, *rest = replace.split("\n")
    depths, base = [len(indent(line)) for line in rest if line.strip()], len(indent(search))
    if not depths:
        return not replace and search.endswith("\n")
    following = next(filter(str.strip, text[offset:].split("\n")[1:]), "")
    if _OPENS_BLOCK.match(first.strip()) and base < depths[0] <= base + len(margin):
        # A line at the file's own margin is meant as it stands, unless the block's body shows otherwise.
        as_it_stands = indent(rest[0]) == margin + indent(search) and _OPENS_BLOCK.match(search.strip())
        return not as_it_stands or indent(following) == margin + indent(rest[0])
    if min(depths) != base:
        return False
    # The further lines are level with the search. They may yet be meant to leave its block.
    block_ends = len(indent(following)) <= base and not _CLOSES_BLOCK.match(following)
    for previous, line in pairwise([first, *rest]):
        if _OPENS_BLOCK.match(previous.strip()):
            break
        if _CLOSES_BLOCK.match(line) or (block_ends and line and not previous):
            return False
    return True
