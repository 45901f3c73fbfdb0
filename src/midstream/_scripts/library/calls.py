"""Gadgets as the script's functions. Arguments become JSON in here, where the sandbox's limits hold."""

import json
from typing import Any

show = print  # a script may give the name another meaning
host: dict[str, Any] = {}  # what only the script's own module can reach, by name
unawaited: dict[int, tuple[str, int]] = {}
_made = 0


def function(name: str) -> Any:
    # Monty starts a call of the host as soon as it is made, and forgets it when the statement ends. Behind a
    # coroutine, a call starts when it is awaited, as in Python.
    def call(*arguments: Any, **keywords: Any) -> Any:
        global _made
        _made += 1
        unawaited[_made] = name, host["line"]()
        return _script_call(_made, name, arguments, keywords)

    return call


def encode(*arguments: Any, **keywords: Any) -> str:
    """Text that is too long is cut just past the limit, so that the host refuses it without holding it."""
    text = json.dumps([arguments, keywords], default=_plain, ensure_ascii=False)
    return text[: host["longest_arguments"] + 1]


async def _script_call(key: int, name: str, arguments: Any, keywords: Any) -> Any:
    unawaited.pop(key)
    try:
        return await host["call"](name, encode(*arguments, **keywords))
    except StopIteration as stored:  # only an exception can answer an `await` without a second round trip
        return json.loads(str(stored))


def _plain(value: Any) -> Any:
    try:
        return value.isoformat()
    except AttributeError:
        pass
    try:
        items = None if isinstance(value, bytes) else iter(value)
    except TypeError:
        items = None
    if items is None:
        kind = type(value).__name__
        raise TypeError(
            f"an argument must be JSON data, not a {kind}. Make a str, number, list or dict of it"
        )
    return list(items)
