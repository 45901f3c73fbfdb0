"""The first layer: a search that the file holds character for character."""

import re

from midstream._core.errors import GadgetError
from midstream.gadgets._edit.lines import indent
from midstream.gadgets._edit.locate import occurrences
from midstream.gadgets._edit.merge import ALREADY_APPLIED

_OPENS_BLOCK = re.compile(r"(?!#|//|/?\*).*[:{]\s*$")
_LEAVES_BLOCK = re.compile(r"\n(\n|\s*(else|elif|except|finally|end)\b|\s*[])}])")


def replace_once(text: str, offset: int, search: str, replace: str) -> str:
    end = offset + len(search)
    if is_applied(text, offset, list(occurrences(search, replace)), replace):
        raise GadgetError(ALREADY_APPLIED)
    check_numbers_are_whole(text[:offset], search, replace, text[end:])
    margin = text[text.rfind("\n", 0, offset) + 1 : offset]
    if margin.isspace() and "\n" not in search.rstrip("\n"):
        if not replace and search.endswith("\n"):
            offset -= len(margin)
        elif _lacks_margin(margin + indent(search), search, replace):
            replace = re.sub(r"\n(?=.*\S)", "\n" + margin, replace)
    return text[:offset] + replace + text[end:]


def replace_every(text: str, search: str, replace: str) -> tuple[str, int]:
    """Replace from left to right, passing over the places that hold the replacement already."""
    insets = list(occurrences(search, replace))
    count = 0

    def substitute(match: re.Match[str]) -> str:
        nonlocal count
        if is_applied(text, match.start(), insets, replace):
            return search
        count += 1
        return replace

    edited = re.sub(re.escape(search), substitute, text)
    if not count:
        raise GadgetError(ALREADY_APPLIED)
    return edited, count


def is_applied(text: str, offset: int, insets: list[int], replace: str) -> bool:
    """Whether the match at `offset` is just part of the replacement, which holds the search at `insets`."""
    return any(inset <= offset and text.startswith(replace, offset - inset) for inset in insets)


def check_numbers_are_whole(before: str, search: str, replace: str, after: str) -> None:
    """`x = 1` is found in `x = 15`, but a request to change that 1 was not written for this file."""
    for outside, old, new in ((after[:2], search[::-1], replace[::-1]), (before[:-3:-1], search, replace)):
        number = re.match(r"\d+", old)
        if number and re.match(r"\.?\d", outside) and not re.match(number[0] + r"(?!\d)", new):
            raise GadgetError("The search matches only part of a number: the file has another value there.")


def _lacks_margin(margin: str, search: str, replace: str) -> bool:
    """One line was quoted without its margin. Were the further lines of `replace` written without it too?"""
    first, *rest = replace.split("\n")
    depths = [len(indent(line)) for line in rest if line.strip()]
    if not depths:
        return False
    if _OPENS_BLOCK.match(first.strip()) and len(indent(search)) < depths[0] <= len(margin):
        return True
    return len(indent(search)) == min(depths) and not _LEAVES_BLOCK.search(replace)
