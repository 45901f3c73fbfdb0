"""A run's journal is its workflow's event history, which can be read with no worker.

A turn sends each record as signals, in chunks far below Temporal's payload limit, and it counts once its last
chunk is there. Clients post answers and messages as signals too.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, NamedTuple, TypeAlias

from temporalio import activity
from temporalio.api.history.v1 import HistoryEvent
from temporalio.api.workflowservice.v1 import GetWorkflowExecutionHistoryReverseRequest
from temporalio.client import Client
from temporalio.converter import WorkflowSerializationContext
from temporalio.service import RPCError, RPCStatusCode

from midstream._core.errors import LimitExceeded
from midstream._store.batches import Batch
from midstream.integrations.temporal._records import Record, Snapshot, fit_long_results
from midstream.integrations.temporal._workflow import ANSWER, ENTRY, MESSAGE

_CHUNK_BYTES = 250_000
# Temporal suggests a new execution at 4 MB or 4,096 events, and ends one at 50 MB or 51,200.
_FULL_BYTES = 4_500_000
_FULL_SIGNALS = 1_000
_MOST_BYTES = 40_000_000
_LONG_RESULT_BYTES = 5_000_000  # on top of those, so that they never make a run fail
_PAGE_WHEN_LOOKING_BACK = 20


class Post(NamedTuple):
    """An answer, or a message with the time when it was sent. The first for a key counts."""

    key: str
    value: Any


class Failure(NamedTuple):
    """What the workflow failed with."""

    type: str
    message: str


Item: TypeAlias = bytes | Post | Failure


class Reader:
    def __init__(self, client: Client, workflow_id: str) -> None:
        self.has_snapshot = False  # in the execution that was loaded
        self._client = client
        self._id = workflow_id
        self._last_event = 0
        self._converter = client.data_converter.with_context(
            WorkflowSerializationContext(namespace=client.namespace, workflow_id=workflow_id)
        )

    async def load(self, execution: str | None) -> list[Item]:
        """What is there now. An execution's first record is a snapshot, so this goes back no further."""
        items = [item async for item in self._read(execution)]
        self.has_snapshot, last_event = _has_record(items), self._last_event
        while not _has_record(items) and (execution := await self._before(execution)):
            items[:0] = [item async for item in self._read(execution)]
        self._last_event = last_event
        return items

    async def follow(self, execution: str, *, from_the_start: bool) -> AsyncGenerator[Item, None]:
        """Until the workflow closes."""
        while from_the_start and (earlier := await self._before(execution)):
            execution = earlier
        upcoming = [execution]
        while upcoming:
            async with aclosing(self._read(upcoming.pop(), upcoming)) as items:
                async for item in items:
                    yield item

    async def new_messages(self, execution: str | None) -> list[Post]:
        """Those that have come since the last look. This reads from the end, and decodes nothing else."""
        request = GetWorkflowExecutionHistoryReverseRequest(
            namespace=self._client.namespace, maximum_page_size=_PAGE_WHEN_LOOKING_BACK
        )
        request.execution.workflow_id, request.execution.run_id = self._id, execution or ""
        newest, posts = self._last_event, list[Post]()
        while True:
            page = await self._client.workflow_service.get_workflow_execution_history_reverse(request)
            new = [event for event in page.history.events if event.event_id > self._last_event]
            for event in new:
                newest = max(newest, event.event_id)
                if event.workflow_execution_signaled_event_attributes.signal_name == MESSAGE:
                    posts.insert(0, await self._post(event))
            if len(new) < len(page.history.events) or not page.next_page_token:
                self._last_event = newest
                return posts
            request.next_page_token = page.next_page_token

    async def _before(self, execution: str | None) -> str | None:
        """The execution that this one continues, if Temporal still has it."""
        handle = self._client.get_workflow_handle(self._id, run_id=execution)
        first = await anext(handle.fetch_history_events(page_size=1))
        earlier = first.workflow_execution_started_event_attributes.continued_execution_run_id
        try:
            if earlier:
                await self._client.get_workflow_handle(self._id, run_id=earlier).describe()
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            return None
        return earlier

    async def _read(
        self, execution: str | None, upcoming: list[str] | None = None
    ) -> AsyncGenerator[Item, None]:
        """With `upcoming`, wait for the execution to close, and put its successor there."""
        handle = self._client.get_workflow_handle(self._id, run_id=execution)
        turn, chunks = "", list[bytes]()
        async for event in handle.fetch_history_events(wait_new_event=upcoming is not None):
            kind, self._last_event = event.WhichOneof("attributes") or "", event.event_id
            details = getattr(event, kind)
            match kind.removeprefix("workflow_execution_").removesuffix("_event_attributes"):
                case "started":
                    if record := (await self._converter.decode(details.input.payloads))[0]:
                        yield record
                case "activity_task_scheduled":
                    turn, chunks = details.activity_id, []
                case "signaled" if details.signal_name in (ANSWER, MESSAGE):
                    yield await self._post(event)
                case "signaled" if details.signal_name == ENTRY:
                    writer, is_last, chunk = await self._converter.decode(details.input.payloads)
                    if writer == turn:  # else it is from a worker that was taken for dead
                        chunks.append(chunk)
                        if is_last:
                            record, chunks = b"".join(chunks), []
                            yield record
                case "failed":
                    failure: Any = await self._converter.decode_failure(details.failure)
                    yield Failure(failure.type, failure.message)
                case "continued_as_new" if upcoming is not None:
                    upcoming.append(details.new_execution_run_id)

    async def _post(self, event: HistoryEvent) -> Post:
        signal = event.workflow_execution_signaled_event_attributes
        key, value = await self._converter.decode(signal.input.payloads)
        return Post(
            key, [event.event_time.ToNanoseconds(), value] if signal.signal_name == MESSAGE else value
        )


class Writer:
    """Adds the records of the activity that it is made in, one at a time."""

    def __init__(self) -> None:
        self._client, self._info = activity.client(), activity.info()
        self._bytes = self._long_result_bytes = self._new_bytes = self._new_signals = 0

    @property
    def is_full(self) -> bool:
        """Whether the workflow should get its chance to continue as new."""
        return self._new_bytes > _FULL_BYTES or self._new_signals > _FULL_SIGNALS

    async def write(self, batch: Batch, taken: list[str], snapshot: Snapshot | None = None) -> None:
        room = _LONG_RESULT_BYTES // 2 if snapshot else _LONG_RESULT_BYTES - self._long_result_bytes
        self._long_result_bytes += fit_long_results(batch, room)
        record = Record(batch.encoded(), snapshot, taken).packed()
        self._bytes += len(record)
        if self._bytes - self._long_result_bytes > _MOST_BYTES:
            raise LimitExceeded(
                f"One step and its conversation came to more than {_MOST_BYTES:,} bytes, compressed, which "
                "Temporal cannot hold. Let gadgets store large data elsewhere, and return its address."
            )
        info, starts = self._info, range(0, len(record), _CHUNK_BYTES)
        if not snapshot:
            self._new_bytes += len(record)
            self._new_signals += len(starts)
        handle = self._client.get_workflow_handle(info.workflow_id or "", run_id=info.workflow_run_id)
        for start in starts:
            end = start + _CHUNK_BYTES
            await handle.signal(ENTRY, args=[info.activity_id, end >= len(record), record[start:end]])

    async def confirm(self) -> None:
        """Raises unless this turn is still on. If it is, every later turn will read what it has written."""
        await self._client.get_async_activity_handle(task_token=self._info.task_token).heartbeat()


def _has_record(items: list[Item]) -> bool:
    return any(isinstance(item, bytes) for item in items)
