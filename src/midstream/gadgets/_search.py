"""Find files by their names, and lines by what they say."""

import os
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from midstream._core.encoding import well_formed
from midstream._core.errors import GadgetError
from midstream.gadgets._ignore import inherited_rules, is_ignored, scan
from midstream.gadgets._listing import MAX_WHOLE_LINES, printable, some_of
from midstream.gadgets._patterns import Test, braced_glob_regex, compile_search, linear
from midstream.gadgets._text import (
    MAX_FILE_BYTES,
    NotText,
    check_regular,
    codec_of,
    decode,
    open_unblocked,
    with_line_feeds,
)

MAX_RESULTS = 100
MAX_SECONDS = 10
_LINE_CHARACTERS = 300
_BLOCK = 90_000
_FIRST_READ = 262_144
_WITHHELD = "Not searched, as they may hold secrets (give one as path)"


def search(
    root: Path,
    top: Path,
    pattern: str | None,
    glob: str | None,
    *,
    room: int | None,
    withholds: Callable[[str], bool],
    named: Mapping[str, Callable[[bytes], str | None]],
) -> str:
    """With no limit of `room`, it gives every matching line whole and no notes, or else it raises.

    `named` gives the codec of each file that was read with one.
    """
    whole = room is None
    room, most = (MAX_FILE_BYTES, MAX_WHOLE_LINES) if room is None else (room, MAX_RESULTS)
    deadline = time.monotonic() + MAX_SECONDS
    tests = compile_search(pattern, deadline) if pattern else None
    wanted = _glob_test(glob) if glob else bool
    shown: list[str] = []
    left_out: dict[str, list[str]] = defaultdict(list)
    if not (is_folder := top.is_dir()):
        check_regular(top.stat().st_mode)
    is_inside = top.is_relative_to(root)
    start, searched, notes = len(str(root).rstrip(os.sep)) + 1 if is_inside else 0, 0, []
    try:
        for path in _files(root if is_inside else top, top, deadline) if is_folder else [str(top)]:
            name = printable(relative := path[start:].replace(os.sep, "/"))
            if not wanted(well_formed(relative)):
                continue
            if tests and is_folder and withholds(path):
                left_out[_WITHHELD].append(name)
                continue
            searched += 1
            try:
                text = _text_of(path, named.get(path)) if tests else ""
            except NotText:
                continue
            except OSError:
                left_out["Not searched, as they are unreadable or too large"].append(name)
                continue
            if pattern and not pattern.isascii() and "\ufffd" in text:
                left_out["Not all UTF-8, so a match may be missed; read them with their encoding"].append(
                    name
                )
            for number, line in _matches(text, *tests, deadline, exact=room > 0) if tests else [(0, "")]:
                if room <= 0:
                    left_out["Stopped at the limit; narrow the search. More may be in"].append(name)
                    break
                shown.append(
                    f"{name}:{number}:{line if whole else _excerpt(line, tests[1])}" if tests else name
                )
                room = room - len(shown[-1]) if len(shown) < most else 0
    except (TimeoutError, MemoryError):
        notes = [f"[Stopped early, at file {searched}. Use a simpler pattern, or a narrower path or glob.]"]
    if whole:  # Like what git ignores, secrets are no part of what is searched.
        left_out.pop(_WITHHELD, None)
    notes += [f"[{reason}: {some_of(names)}]" for reason, names in left_out.items()]
    if whole:
        if notes:
            raise GadgetError(" ".join(["The search cannot give every match.", *notes]))
        return "\n".join(shown)
    nothing = f"[No match{f' in {searched} files' if tests else ''}. What git ignores is left out.]"
    return "\n".join([*(shown or [nothing]), *notes])


def _glob_test(glob: str) -> Test:
    """A glob matches the end of a path. It may hold `{a,b}`, and `!` turns it round."""
    regex = braced_glob_regex(glob.removeprefix("!").removeprefix("./").removeprefix("/"))
    if not (test := linear(f"(?s)(?:^|/){regex}$")):
        raise GadgetError("The glob is not valid. Write one like *.py or src/**/*.{js,ts}.")
    return lambda path: test(path) != glob.startswith("!")


def _files(root: Path, top: Path, deadline: float) -> Iterator[str]:
    """The regular files that git would not ignore, each folder's own first. No link is followed."""
    folders = [(str(top), inherited_rules(root, top))]
    while folders:
        folder, rules = folders.pop()
        try:
            entries, rules = scan(folder, rules)
        except OSError:
            yield folder  # Reading it fails too, and is reported.
            continue
        below = []
        for entry in entries:
            _check(deadline)
            if entry.is_dir(follow_symlinks=False) and not is_ignored(entry.path, True, rules):
                below.append((entry.path, rules))
            elif entry.is_file(follow_symlinks=False) and not is_ignored(entry.path, False, rules):
                yield entry.path
        folders += reversed(below)


def _text_of(path: str, named: Callable[[bytes], str | None] | None) -> str:
    """A file's text as ReadFile shows it."""
    descriptor = open_unblocked(path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
    try:  # With no file object, which would take as long to make as a file takes to read.
        size = os.fstat(descriptor).st_size
        data = os.read(descriptor, min(size, _FIRST_READ))
        if size > len(data):
            codec_of(data)  # Raises for a binary file, before the rest of it is read.
            if size > MAX_FILE_BYTES:
                raise OSError
            data += os.read(descriptor, size - len(data))
    finally:
        os.close(descriptor)
    if not named and 0 not in data:
        with suppress(UnicodeDecodeError):  # Asking for the codec takes six times as long as the search.
            return with_line_feeds(data.decode()).removeprefix("\ufeff")
    return decode(data, named and named(data))


def _matches(
    text: str, may_match: Test, test: Test, deadline: float, exact: bool
) -> Iterator[tuple[int, str]]:
    """Each matching line, after its number. Only a likely block is split into lines, and only if `exact`."""
    start, counted, first = 0, 0, 1
    while start < len(text):
        _check(deadline)
        end = text.find("\n", start + _BLOCK) + 1 or len(text)
        if may_match(block := text[start:end]):
            if not exact:
                yield 0, ""
            first, counted = first + text.count("\n", counted, start), start
            for number, line in enumerate(block.removesuffix("\n").split("\n"), first):
                if test(line):
                    yield number, line
        start = end


def _excerpt(line: str, test: Test) -> str:
    """A long line is cut to a stretch that holds a match, or else to its start."""
    if len(line) <= _LINE_CHARACTERS:
        return line
    starts = range(0, len(line), _LINE_CHARACTERS // 2)
    start = next((at for at in starts if test(line[at : at + _LINE_CHARACTERS])), 0)
    return f"{line[start : start + _LINE_CHARACTERS]} [from column {start + 1} of {len(line)}]"


def _check(deadline: float) -> None:
    if time.monotonic() > deadline:
        raise TimeoutError
