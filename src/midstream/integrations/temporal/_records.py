"""The records of a run's journal: a batch of its log, and what Temporal needs to know beside it."""

from __future__ import annotations

import json
import zlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from midstream._core.errors import LimitExceeded
from midstream._core.messages import GadgetResult
from midstream._engine.context.excerpts import excerpt, whole_text
from midstream._engine.state.encoding import Json
from midstream._store.batches import Batch, encode

MOST_PAYLOAD_BYTES = 1_900_000
_BY_URL = "Give images by URL, documents too, or have a gadget return them."


class Snapshot(NamedTuple):
    """The header of a record whose batch starts the log afresh, so that nothing before it need be read.

    The loaded history is the run's own from its message `first_new` on. If the run `began_in_step`, the first
    of those is the caller's reply, to which the run added results.
    """

    deps: Any
    first_new: int
    began_in_step: bool = False
    chars_to_withdraw: int = 0
    asked: Sequence[str] = ()  # the keys of the open step's requests that have been announced
    posts: Json | None = None  # the answers to them, and the messages that no turn has taken


class Record(NamedTuple):
    """`taken` has the keys of the messages that the batch queues."""

    batch: bytes
    snapshot: Snapshot | None = None
    taken: Sequence[str] = ()

    def packed(self) -> bytes:
        header = {"snapshot": self.snapshot and self.snapshot._asdict(), "taken": self.taken}
        return zlib.compress(encode(header) + b"\n" + self.batch, level=3)


def unpacked(data: bytes) -> Record | Json:
    """A record of an earlier release is one line, which is given as it is."""
    line, _, batch = zlib.decompress(data).partition(b"\n")
    header: Json = json.loads(line)
    if not batch:
        return header
    return Record(batch, header["snapshot"] and Snapshot(**header["snapshot"]), header["taken"])


def check_payload(what: str, size: int, instead: str = _BY_URL) -> None:
    if size > MOST_PAYLOAD_BYTES:
        raise LimitExceeded(
            f"{what} came to {size:,} bytes, and Temporal takes at most {MOST_PAYLOAD_BYTES:,} at once. "
            f"{instead}"
        )


def fit_long_results(batch: Batch, room: int) -> int:
    """Keep the whole of the newest cut results in `room` compressed bytes. Gives how many that takes.

    The others keep their head and tail, and no longer offer the rest to `ReadResult`.
    """
    used = 0
    for record in reversed(batch.records):
        for result in reversed([*_cut_results(record)]):
            if "entry" not in record:  # a sub-agent's event, whose entry has the same result
                del result["whole"]
            elif (size := len(zlib.compress(encode(result["whole"]), level=3))) <= room - used:
                used += size
            else:
                field = "result" if result["status"] == "ok" else "error"
                cut = GadgetResult("", {}, "", "ok", result.get(field), whole=result.pop("whole"))
                result[field] = excerpt(whole_text(cut), len(cut.text))
    return used


def _cut_results(data: Any) -> Iterator[Json]:
    if isinstance(data, list):
        for item in data:
            yield from _cut_results(item)
    elif isinstance(data, dict):
        if "whole" in data:
            yield data
        # Other fields can hold a user's data, with any keys.
        for name in ("result", "history", "held", "messages", "pieces", "parts", "event"):
            if name in data:
                yield from _cut_results(data[name])
