"""Markdown with a YAML header, as skills and slash commands are written."""

import re
import textwrap
from pathlib import Path
from typing import Any

from midstream.gadgets._text import decode_or_warn, open_regular

MAX_MARKDOWN_BYTES = 1_000_000

_OPENING = re.compile(r"\s*---[ \t]*\n")
_CLOSING = re.compile(r"^(?:---|\.\.\.)[ \t]*$", re.MULTILINE)
# A key, with the indented lines that go on from it.
_FIELD = re.compile(r"^([\w-]+):[ \t]+(\S.*(?:\n[ \t]+\S.*)*)", re.MULTILINE)
_MAX_HEADER_CHARACTERS = 20_000


def read_markdown(path: Path) -> str:
    with open_regular(path) as file:
        data = file.read(MAX_MARKDOWN_BYTES + 1)
    if len(data) > MAX_MARKDOWN_BYTES:
        raise OSError(f"it is over the limit of {MAX_MARKDOWN_BYTES // 10**6} MB. Split it")
    return decode_or_warn(data, path)


def split_header(text: str) -> tuple[dict[str, Any], str]:
    """The fields, with lower-case keys and every scalar as text, and the body. `OSError` if it is broken."""
    if not (opening := _OPENING.match(text)):
        return {}, text.strip()
    if not (closing := _CLOSING.search(text, opening.end())):
        raise OSError("its header has no end. Add a line of --- after it")
    header = text[opening.end() : closing.start()].replace("\xa0", " ")  # as pasted from a web page
    if len(header) > _MAX_HEADER_CHARACTERS:
        raise OSError(f"its header is over the limit of {_MAX_HEADER_CHARACTERS:,} characters. Shorten it")
    header = "\n" * opening[0].count("\n") + textwrap.dedent(header)  # so that errors give the file's line
    try:
        fields = _parsed(header)
    except OSError:
        fields = _parsed(_FIELD.sub(_quoted, header).expandtabs(2))
    if not isinstance(fields, dict | None):
        raise OSError("its header is not a list of fields. Write lines such as `description: ...`")
    return {key.lower(): value for key, value in (fields or {}).items()}, text[closing.end() :].strip()


def text_of(value: object) -> str:
    """On one line. To YAML, a value such as `[file]` is a list."""
    if isinstance(value, list):
        return f"[{', '.join(item for item in value if isinstance(item, str))}]"
    return " ".join(value.split()) if isinstance(value, str) else ""


def _parsed(header: str) -> object:
    import yaml

    try:
        return yaml.load(header, yaml.BaseLoader)  # builds only strings, lists and dicts
    except yaml.MarkedYAMLError as error:
        mark = error.context_mark or error.problem_mark
        where = f" at line {mark.line + 1}" if mark else ""
        raise OSError(f"its header is not valid YAML{where}: {error.problem}") from None
    except (yaml.YAMLError, RecursionError):
        raise OSError("its header is not valid YAML: it has a control character, or nests too deep") from None


def _quoted(field: re.Match[str]) -> str:
    """Other agents accept `description: Use when: ...` and `argument-hint: [a] [b]`, so people write them."""
    key, value = field.groups()
    try:
        _parsed(field[0])
    except OSError:
        closer = {"[": "]", "{": "}", '"': '"', "'": "'"}.get(value[0])
        if not closer or closer in value[1:]:
            if value[0] in "\"'" and value.rstrip().endswith(value[0]):
                value = value.rstrip()[1:-1]
            return "{}: '{}'".format(key, value.replace("'", "''"))
    return field[0]
