"""Which gadgets a conversation has loaded on demand.

That is read from its messages alone, so it goes through a pause, a store and a fork with them.
"""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TypeAlias

from midstream._core.messages import GadgetResult, Message, Text
from midstream._engine.context.excerpts import whole_text

FIND_GADGETS = "FindGadgets"
READ_RESULT = "ReadResult"
PAGE_CHARACTERS = 20_000  # that `ReadResult` gives at a time

# Names in the order of their loading, each with the id of the result that loaded it, if that is still there.
Loaded: TypeAlias = Mapping[str, str | None]

_CARRIED = "\nGadgets that were found in those steps: "
_ENTRY = re.compile(r"^- ([\w-]+):", re.MULTILINE)


def loaded_by(messages: Sequence[Message]) -> Loaded:
    """Each gadget that was found or called, and `ReadResult` once a result is cut.

    The answer is left on the last message, so that the next step reads only the messages after it.
    """
    for length in range(len(messages), 0, -1):
        known = messages[length - 1]._derived.get("loaded")
        if known and known[0] == length:
            return read_loaded(messages, length, known[1])
    return read_loaded(messages)


def read_loaded(messages: Sequence[Message], start: int = 0, before: Loaded | None = None) -> Loaded:
    """`loaded_by`, for messages whose earlier ones may have changed."""
    loaded, new = before or {}, dict[str, str | None]()
    for message in messages[start:]:
        if message.role == "gadget" or message.by_library:
            for name, id in _loads(message):
                if name not in loaded:
                    new.setdefault(name, id)
    if new:
        loaded = {**loaded, **new}  # a copy, since an earlier message holds the old one
    if messages:
        messages[-1]._derived["loaded"] = len(messages), loaded
    return loaded


def entry(name: str, words: str) -> str:
    """A gadget's line in the result of `FindGadgets`."""
    return f"- {name}: {' '.join(words.split())}".rstrip()


def carried(removed: Iterable[Message], most: int | None) -> list[Text]:
    """For compaction's note: the gadgets found in what it removes, or the `most` that were last in use."""
    found: dict[str, None] = {}
    for message in removed:
        called = [result.gadget_name for result in message.results if result.gadget_name in found]
        listed = [name for result in message.results for name in reversed(_found(result))]
        for name in (*_carried_by(message), *listed, *called):
            found.pop(name, None)
            found[name] = None
    names = list(found)[-most:] if most else list(found)
    return [Text(_CARRIED + ", ".join(names))] if names else []


def _loads(message: Message) -> Iterator[tuple[str, str | None]]:
    for name in _carried_by(message):
        yield name, None
    for result in message.results:
        # A call loads its gadget too: the model knows the name, and needs the description.
        for name in (result.gadget_name, *_found(result)):
            yield name, result.invocation_id
        if result.whole is not None:
            yield READ_RESULT, result.invocation_id


def _found(result: GadgetResult) -> list[str]:
    is_search = result.gadget_name == FIND_GADGETS and result.status == "ok"
    return _ENTRY.findall(whole_text(result)) if is_search else []


def _carried_by(message: Message) -> list[str]:
    texts = (part.text for part in message.parts if isinstance(part, Text) and message.by_library)
    listed = next((text.removeprefix(_CARRIED) for text in texts if text.startswith(_CARRIED)), "")
    return listed.split(", ") if listed else []
