"""The messages that the model reads, and the ids of their calls."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterable, Sequence
from itertools import islice

from midstream._core.messages import GadgetResult, Message, Status, note
from midstream._engine.context.excerpts import size_of

# What a block's header can carry. The ids of a sub-agent or a script are told from ours by a "/".
_USABLE_ID = re.compile(r"[A-Za-z0-9_.-]{1,128}")
_NUMBERED_ID = re.compile(r"_(\d{1,9})\Z")
_RANDOM_ID_LENGTH = 20
_REMOVAL = "Earlier steps were removed here, to fit the context window. Their effects stand."


def removal_note(counter: int) -> Message:
    """It carries the counter of ids, so that no later run gives a removed call's id to a new one."""
    return note(f"{_REMOVAL} What the user asked before was answered then. Call ids go on from {counter}.")


class Ids:
    """Gives each call an id that no other call of the conversation has had, even in a withdrawn reply."""

    def __init__(self, taken: set[str], counter: int | None) -> None:
        """`counter` is the one that compaction left, if it has removed calls."""
        numbers = (int(found[1]) for found in map(_NUMBERED_ID.search, taken) if found)
        self.counter = max(len(taken), counter or 0, *numbers)
        self._taken = taken
        self._knows_all = counter is None

    def reserve(self, label: str) -> str:
        """The model's own label, if that is usable and free."""
        usable = _USABLE_ID.fullmatch(label)
        if not usable or label in self._taken or not (self._knows_all or len(label) >= _RANDOM_ID_LENGTH):
            self.counter += 1
            label = f"{label if usable else 'call'}_{self.counter}"
        self.take(label)
        return label

    def take(self, id: str) -> None:
        if id not in self._taken:
            self._taken.add(id)
            if number := _NUMBERED_ID.search(id):
                self.counter = max(self.counter, int(number[1]))


class MessageList:
    def __init__(self, messages: Sequence[Message], open_ids: Iterable[str] = ()) -> None:
        self.system = tuple([message for message in messages if message.role == "system"])
        self.messages: list[Message] = []
        self.characters = 0
        self.statuses: dict[str, Status] = {}
        self.labels: dict[str, str] = {}  # for each label, the id of the latest call that had it
        self.current: dict[int, Message] = {}  # what the run is to answer. Compaction leaves these whole
        self._uncompacted: list[Message] | None = None
        self.extend([message for message in messages if message.role != "system"])
        counters = [int(n) for m in messages if _is_removal(m) for n in re.findall(r"\d+", m.text)[:1]]
        self.ids = Ids({*self.statuses, *open_ids}, max(counters, default=None))

    @property
    def last_removal(self) -> int:
        return max((index for index, message in enumerate(self.messages) if _is_removal(message)), default=-1)

    def answer_latest(self, queued: Sequence[Message]) -> None:
        asked = (m for m in reversed([*self.messages, *queued]) if m.role == "user" and not m.by_library)
        self.current = {id(message): message for message in islice(asked, 1)}

    def extend(self, messages: Sequence[Message]) -> None:
        self.messages += messages
        if self._uncompacted is not None:
            self._uncompacted += messages
        for message in messages:
            self.characters += size_of(message)
            if message.role == "gadget":
                for result in message.parts:
                    if isinstance(result, GadgetResult):
                        self.statuses[result.invocation_id] = result.status

    def as_pieces(self, shorter: Sequence[Message]) -> list[tuple[int, int] | Message]:
        """`shorter`, with a slice in place of each stretch of messages that this conversation has."""
        places = {id(message): place for place, message in enumerate(self.messages)}
        pieces: list[tuple[int, int] | Message] = []
        for message in shorter:
            if (place := places.get(id(message))) is None:
                pieces.append(message)
            elif pieces and isinstance(last := pieces[-1], tuple) and last[1] == place:
                pieces[-1] = last[0], place + 1
            else:
                pieces.append((place, place + 1))
        return pieces

    def compact(self, pieces: Iterable[tuple[int, int] | Message], *, on_trial: bool) -> None:
        old = self.messages
        self._uncompacted = (self._uncompacted or old) if on_trial else None
        self._use(
            [m for piece in pieces for m in (old[slice(*piece)] if isinstance(piece, tuple) else [piece])]
        )

    def keep_compaction(self) -> None:
        self._uncompacted = None

    def undo_compaction(self) -> None:
        """Take back a compaction that led to no reply."""
        if self._uncompacted:
            self._use(self._uncompacted)
            self._uncompacted = None

    def copy(self) -> MessageList:
        other = copy.copy(self)
        other.messages, other._uncompacted = list(self.messages), copy.copy(self._uncompacted)
        other.statuses, other.labels, other.current = {}, {}, {}  # only a run reads these
        return other

    def _use(self, messages: list[Message]) -> None:
        self.messages, self.characters = messages, sum(map(size_of, messages))


def _is_removal(message: Message) -> bool:
    return message.by_library and _REMOVAL in message.text[: 2 * len(_REMOVAL)]


def with_results_joined(messages: Iterable[Message]) -> list[Message]:
    """The `new_messages` of a paused run and of its resumption each hold some results of one reply."""
    joined: list[Message] = []
    for message in messages:
        if message.role == "gadget" and len(joined) > 1 and joined[-1].role == "gadget":
            results = {result.invocation_id: result for result in (*joined.pop().results, *message.results)}
            ids = (call.invocation_id for call in joined[-1].calls)
            message = Message("gadget", tuple(results[id] for id in ids if id in results))
        joined.append(message)
    return joined
