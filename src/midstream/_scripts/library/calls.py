"""Gadgets as the script's functions. Arguments become JSON in here, where the sandbox's limits hold."""

import json
from typing import Any

show = print  # a script may give the name another meaning
host: dict[str, Any] = {}  # what only the script's own module can reach, by name
unawaited: dict[int, tuple[str, int]] = {}
_made = 0

# In a replay, the host sends the values of the next calls ahead, which saves a round trip for each.
ahead: list[str] = []  # the next is last. They hold only while no other task can run
_answered: list[tuple[str, str]] = []  # with those values, and not yet checked by the host
_accepted: set[Any] = set()  # forms of call that the host has taken. One that it refuses has no value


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
    text, form = encode(*arguments, **keywords), (name, len(arguments), *keywords)
    if ahead and form in _accepted and "NaN" not in text and "Infinity" not in text:
        _answered.append((name, text))
        return json.loads(ahead.pop())
    value, values = await host["call"](name, text, take_answered())
    _accepted.add(form)
    ahead.extend(values[::-1])
    return value


def take_answered() -> list[tuple[str, str]]:
    answered = _answered[:]
    _answered.clear()
    ahead.clear()
    return answered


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
