"""What the model should write instead, after an error that the interpreter's own words do not explain."""

from __future__ import annotations

import builtins
import re
import sys
from collections.abc import Collection

from midstream._core.errors import did_you_mean
from midstream._core.excerpts import shorten
from midstream._scripts import modules

_LONGEST_MESSAGE = 10_000
_PLAINER = "This subset of Python lacks that. Write it with plain functions, loops, lists and dicts."
# The first that matches is given.
_ADVICE = {
    r"coroutine": "A tool's function gives its value only when you `await` it.",
    r"yield": "Build a list and return it.",
    r"subclassing '\w*(Error|Exception)'": "Raise a built-in exception, such as ValueError, with a message.",
    r"subclassing|'(NamedTuple|TypedDict|enum|asdict)'": "Use a dict, or a class with no base.",
    r"method decorators|'(property|staticmethod|classmethod)'": "Write an ordinary method or function.",
    r"name 'super'": "Call Base.method(self, ...).",
    r"one string argument": "Give the exception one string.",
    r"async (for|comprehension)": "Use a plain `for`, with `await` in its body.",
    r"[Ww]ildcard": "Import each name.",
    r"'OrderedDict'": "Use a dict, which keeps its order.",
    r"'cmp_to_key'|order option": "Sort with a `key` that gives a tuple.",
    r"'heapq'": "Use sorted(), min() or max().",
    r"'(zoneinfo|pytz|dateutil|calendar)'": "Use datetime, with timezone(timedelta(hours=...)) for a zone.",
    r"'UTC'": "Write timezone.utc.",
    r"'object' instances": "Use None, or a new list, as the sentinel.",
    r"backtracking": "Match a line at a time, or with a simpler pattern.",
    r"'pprint'": "Use json.dumps(value, indent=2).",
    r"No module named": "Use plain Python, or json, re, math, statistics, decimal, datetime, collections, "
    "itertools, functools or csv. Only the tools reach outside.",
    r"'asyncio'": "Await each call, or use asyncio.gather, with return_exceptions or a Semaphore if need be.",
    r"cannot suspend": "A key, map or generator cannot wait or call an undefined name. Use a `for` loop.",
    r"timedelta' and 'float'|'float' and '\S*timedelta": "Write timedelta(seconds=d.total_seconds() * x).",
    r"Match\b|no such group|^TypeError: (search|match|fullmatch|findall|finditer)\(": "A match has group(), "
    "groups(), groupdict(), and start(), end() and span() by number. To search part of a string, slice it.",
    r"not yet support|^ImportError|^AttributeError: module": _PLAINER,
}


def explained(message: str, gadget_names: Collection[str]) -> str:
    message = re.sub(rf"(?<=['/]){modules.PREFIX}", "", shorten(message, _LONGEST_MESSAGE, keep_end=True))
    advice = _advice(message, gadget_names)
    return f"{message.rstrip('.')}. {advice}" if advice else message


def _advice(message: str, gadget_names: Collection[str]) -> str:
    if not re.match(
        r"(Attribute|Import|Index|ModuleNotFound|Name|NotImplemented|Type)Error|re\.|\w+: Internal", message
    ):
        return ""  # the words are the script's own, or a gadget's
    if message.startswith("NotImplementedError") and ". " in message:
        return ""  # the library's own refusals say what to write
    for pattern, advice in _ADVICE.items():
        if re.search(pattern, message):
            return advice
    if undefined := re.match(r"NameError: name '(\w+)'", message):
        name = undefined[1]
        if name in sys.stdlib_module_names:
            return f"Write `import {name}` first."
        nearest = did_you_mean(name, gadget_names).strip()
        return (
            _PLAINER if hasattr(builtins, name) else nearest or f"The tools are: {', '.join(gadget_names)}."
        )
    lack = re.search(r"(\w+)'.* has no attribute '(\w+)'", message)
    return _PLAINER if lack and lack[2] in modules.ATTRIBUTES.get(lack[1], ()) else ""
