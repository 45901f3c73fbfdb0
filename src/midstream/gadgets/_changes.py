"""Work out what a write or an edit would do, without doing it."""

import os
from dataclasses import dataclass
from pathlib import Path

from midstream._core.errors import GadgetError
from midstream.gadgets._atomic import writable_status
from midstream.gadgets._sandbox import confine, explained
from midstream.gadgets._text import codec_of, read_bytes

_MOST_DIFF_LINES = 40


@dataclass(frozen=True)
class Change:
    path: Path
    previous: os.stat_result | None
    text: str
    data: bytes
    report: str


def plan_write(root: Path, file_path: str, content: str) -> Change:
    path = confine(root, file_path)
    with explained("write", file_path):
        if file_path.endswith("/"):
            raise OSError("it names a directory. Add the file's name")
        previous = writable_status(path)
    data = _encode(content, "utf-8")
    return Change(path, previous, content, data, f"Wrote {len(data)} bytes to {file_path}.")


def plan_edit(root: Path, file_path: str, search: str, replace: str, replace_all: bool = False) -> Change:
    from midstream.gadgets._edit.diff import clip, hunks
    from midstream.gadgets._edit.layers import edit

    path = confine(root, file_path)
    with explained("edit", file_path):
        previous = writable_status(path)
        data = read_bytes(path)
        codec = codec_of(data)
        text = data.decode(codec, "replace")
        if text.encode(codec, "replace") != data:
            raise OSError(f"it is not clean {codec} text, so saving it would change other bytes")
    old = text.removeprefix("\ufeff")
    try:
        new, how = edit(old, search, replace, replace_all=replace_all)
    except GadgetError as refusal:
        raise GadgetError(f"{file_path} is unchanged. {refusal}") from None

    diff = hunks(old, new, context=1)
    shown = [clip(line) for line in diff[:_MOST_DIFF_LINES]]
    if len(diff) > len(shown):
        shown.append(f"[{len(diff) - len(shown)} more lines of diff]")
    mark = text[: len(text) - len(old)]
    return Change(
        path, previous, new, _encode(mark + new, codec), "\n".join([f"Edited {file_path} ({how}).", *shown])
    )


def unified_diff(root: Path, change: Change) -> str:
    """The whole of a change, for a person to approve. It names the file that a link leads to."""
    from midstream.gadgets._edit.diff import hunks

    name = change.path.relative_to(root).as_posix()
    old, remarks = "", []
    if change.previous:
        try:
            old = _decode(read_bytes(change.path))
        except OSError:
            remarks = [f"The present content, {change.previous.st_size} bytes that cannot be shown, is lost."]
    header = [f"--- a/{name}" if change.previous else "--- /dev/null", f"+++ b/{name}"]
    return "\n".join([*remarks, *header, *hunks(old, change.text, context=3), ""])


def _decode(data: bytes) -> str:
    return data.decode(codec_of(data), "replace").removeprefix("\ufeff")


def _encode(text: str, codec: str) -> bytes:
    try:
        return text.encode(codec)
    except UnicodeEncodeError as error:
        raise GadgetError(
            f"Nothing was written: the file's encoding, {codec}, has no {text[error.start]!a}. "
            "Use another character or an escape."
        ) from None
