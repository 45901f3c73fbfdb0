"""Work out what a write or an edit would do, without doing it."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from midstream._core.encoding import well_formed
from midstream._core.errors import GadgetError
from midstream.gadgets._atomic import Snapshot, snapshot
from midstream.gadgets._paths import explained
from midstream.gadgets._text import (
    ENCODING_NOTE,
    PAGE_FOOTER,
    codec_of,
    encoding_note,
    read_bytes,
    undecodable,
    with_line_feeds,
)

_MOST_DIFF_LINES = 40
_STRAY_BYTES = re.compile("[\udc80-\udcff\ufffd]")
_LINE_BEYOND_ASCII = re.compile(r"(?m)^[\0-\t\v-\x7f]*+[^\0-\x7f].*")

NamedCodec = Callable[[Path, bytes], str | None]  # The encoding with which a file was last read, if any.


@dataclass(frozen=True)
class Change:
    path: Path
    previous: Snapshot
    old: str | None  # None if the file holds something that is not text.
    new: str
    data: bytes
    report: str


def plan_write(path: Path, named: NamedCodec, file_path: str, content: str) -> Change:
    with explained("write", file_path):
        if file_path.endswith("/"):
            raise OSError("it names a directory. Add the file's name")
        previous = _replaceable(path)
        if previous.status and PAGE_FOOTER.search(content):
            raise OSError("the content is one page of a file, and the rest would be lost. Use EditFile")
    codec, text = "utf-8", None if previous.status else ""
    if previous.data is not None:
        with suppress(OSError):
            codec = named(path, previous.data) or codec_of(previous.data)
            text = previous.data.decode(codec, "replace")
    old = text and text.removeprefix("\ufeff")
    if previous.data and (encoding_note(codec) or undecodable(previous.data, codec)):
        content = ENCODING_NOTE.sub("", content)
    if previous.data and old is not None and content == with_line_feeds(old):
        new, data = old, previous.data
    elif text and "\ufffd" in content and text.encode(codec, "replace") != previous.data:
        raise GadgetError(
            f"Nothing was written: bytes that are not {codec} would be lost. Check the encoding."
        )
    else:
        new = _with_endings_of(old or "", content)
        data = _encode(new if old == text else "\ufeff" + new.removeprefix("\ufeff"), codec)
    return Change(path, previous, old, new, data, f"Wrote {len(data)} bytes to {file_path}.")


def _replaceable(path: Path) -> Snapshot:
    """Writing in place would keep the links, but could change a package manager's shared store."""
    previous = snapshot(path)
    if previous.status and previous.status.st_nlink > 1:
        raise OSError(
            f"it has {previous.status.st_nlink} hard links, and the others would keep the old text. "
            "Write the new text to another file. Then `cp` it over this one to change them all, "
            "or `mv` it to change only this one"
        )
    return previous


def _with_endings_of(old: str, content: str) -> str:
    """`content` with the file's line endings, unless it has its own."""
    if "\r" not in old or "\r\n" in content:
        return content
    from midstream.gadgets._edit.diff import split_lines, with_endings

    *lines, unended = content.split("\n")
    return "".join(with_endings(*split_lines(old), lines)) + unended


def plan_edit(
    path: Path, named: NamedCodec, file_path: str, search: str, replace: str, replace_all: bool = False
) -> Change:
    from midstream.gadgets._edit.diff import clip, hunks
    from midstream.gadgets._edit.layers import edit

    with explained("edit", file_path):
        previous = _replaceable(path)
        data = read_bytes(path) if previous.data is None else previous.data  # Reading again gives the reason.
        codec = (chosen := named(path, data)) or codec_of(data)
        errors = "surrogateescape" if codec == "utf-8" else "replace"
        text = data.decode(codec, errors)
        if text.encode(codec, errors) != data:
            raise OSError(f"it is not clean {codec} text, so saving it would change other bytes")
    problem = undecodable(data, codec)
    old = text.removeprefix("\ufeff")
    try:
        new, how = edit(old, search, replace, replace_all=replace_all)
    except GadgetError as refusal:
        cause = f"\nAlso, {problem}." if problem and not chosen else ""
        raise GadgetError(well_formed(f"{file_path} is unchanged. {refusal}{cause}")) from None
    # While the encoding is unknown, only lines of plain ASCII are sure to mean what they seem to.
    kept = _STRAY_BYTES if chosen else _LINE_BEYOND_ASCII
    if problem and kept.findall(old) != kept.findall(new):
        cause = "the edit would lose bytes that are not utf-8" if chosen else problem
        raise GadgetError(f"{file_path} is unchanged: {cause}.")

    diff = hunks(old, new, context=1)
    shown = [clip(line) for line in diff[:_MOST_DIFF_LINES]]
    if len(diff) > len(shown):
        shown.append(f"[{len(diff) - len(shown)} more lines of diff]")
    mark = text[: len(text) - len(old)]
    report = well_formed("\n".join([f"Edited {file_path} ({how}).", *shown]))
    return Change(
        path, previous, old, new, _encode(mark + new, codec, errors if problem else "strict"), report
    )


def unified_diff(root: Path, change: Change) -> str:
    """The whole of a change, for a person to approve. It names the file that a link leads to."""
    from midstream.gadgets._edit.diff import hunks

    name, status = change.path.relative_to(root).as_posix(), change.previous.status
    header = [f"--- a/{name}" if status else "--- /dev/null", f"+++ b/{name}"]
    if status and change.old is None:
        header.insert(0, f"The present content, {status.st_size} bytes that cannot be shown, is lost.")
    return "\n".join([*header, *hunks(change.old or "", change.new, context=3), ""])


def _encode(text: str, codec: str, errors: str = "strict") -> bytes:
    try:
        return text.encode(codec, errors)
    except UnicodeEncodeError as error:
        raise GadgetError(
            f"Nothing was written: the file's encoding, {codec}, has no {text[error.start]!a}. "
            "Use another character or an escape."
        ) from None
