"""What a conversation has seen of a file, worked out from the memos on its results.

A memo names content by its digest, and not by its path. So it stays true after a resume, an undo or a move.
"""

import hashlib

from midstream._gadget.context import Host
from midstream.gadgets._changes import Change
from midstream.gadgets._text import with_line_feeds


def file_prompt(name: str, text: str) -> str:
    """A whole file as part of a user's message, in the form that counts as having seen it."""
    return f'<file path="{name}{_after_name(text)}\n\n'


def _after_name(text: str) -> str:
    return f'">\n{text}\n</file>'


def note_read(host: Host | None, data: bytes, first: int, last: int | None) -> None:
    """The call's result shows these lines. `last` is None if they reach the end."""
    if host and host.by_model:
        host.memo = {"content": _digest(data), "lines": [first, last]}


def note_written(host: Host | None, data: bytes) -> None:
    if host and host.by_model:
        host.memo = {"content": _digest(data), "lines": [1, None], "written": True}


def why_unseen(change: Change) -> str:
    if change.old is None:
        return "it exists, and holds data that you have not read. Use another name, or move it away first"
    return "it exists, and you have not read all that it holds now. Read it first, or use EditFile"


def has_seen(host: Host, change: Change) -> bool:
    """Whether the maker of this call knows all that the file holds before the change."""
    status, data = change.previous
    if not (status and status.st_size):
        return True
    if data is None:
        return False
    memos = [result.memo for message in host.messages for result in message.results if result.memo]
    # A model has yet to read the other results of its reply, but knows what it wrote. A script has them all.
    memos += [r.memo for r in host.sibling_results if r.memo and (host.in_script or "written" in r.memo)]
    digest, reached = _digest(data), 0
    ranges = [memo["lines"] for memo in memos if memo.get("content") == digest]
    for first, last in sorted(ranges, key=lambda lines: lines[0]):
        if first > reached + 1:
            break
        if last is None:
            return True
        reached = max(reached, last)
    if change.old is None or "\ufffd" in change.old:
        return False
    quoted = _after_name(with_line_feeds(change.old))
    return any(quoted in message.text for message in host.messages if message.role == "user")


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]
