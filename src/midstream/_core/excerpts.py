"""The one way to shorten a string."""

from collections.abc import Callable

# Of a result that is too long to send, this much is kept for `ReadResult`.
MAX_KEPT_CHARACTERS = 10_000_000

_FEWEST_SHOWN = 40


def shorten(
    text: str, limit: int, marker: Callable[[int, int], str] = lambda *_: "…", *, keep_end: bool = False
) -> str:
    """The start of a text, or with `keep_end` its start and its end, in `limit` characters.

    `marker` is given where the cut starts and how many characters it takes, and writes what stands in their
    place. It counts toward the limit, unless that would leave next to nothing of the text.
    """
    if len(text) <= limit:
        return text
    shown = max(limit - len(marker(limit, len(text))), min(limit - 1, _FEWEST_SHOWN), 0)
    tail = shown // 2 if keep_end else 0
    head = shown - tail
    return text[:head] + marker(head, len(text) - shown) + text[len(text) - tail :]
