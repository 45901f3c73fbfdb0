"""`DurableRun`: following, answering, steering and cancelling a run from any process."""

from __future__ import annotations

from collections.abc import AsyncGenerator, AsyncIterator, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import replace
from typing import Any, Generic

from temporalio.client import Client
from temporalio.service import RPCError, RPCStatusCode
from typing_extensions import TypeVar

from midstream._core.errors import UsageError
from midstream._core.events import WAIT_OF_REQUEST, Event, FinishEvent, OpenRequest
from midstream._core.messages import Prompt, prompt_message
from midstream._core.results import RunResult
from midstream._engine.output.judge import read_answer
from midstream._engine.output.types import output_type
from midstream._engine.state.answers import Answer, Approve
from midstream._engine.state.encoding import read_error
from midstream.integrations.temporal._posts import answer_post, message_post
from midstream.integrations.temporal._signals import Post, Reader
from midstream.integrations.temporal._view import RunView
from midstream.integrations.temporal._workflow import ANSWER, MESSAGE

Output = TypeVar("Output", default=Any)

_GO_ON = "Start a new run with its result's history."


class DurableRun(Generic[Output]):
    """A run on Temporal. `DurableAgent.start` and `attach` give one. Dropping it does not stop the run."""

    def __init__(self, client: Client, id: str, output: Any) -> None:
        self.id = id
        self._client = client
        self._output = output
        self._handle = client.get_workflow_handle(id)

    async def __aiter__(self) -> AsyncIterator[Event]:
        """The events from the start, and then as they come. A failure is raised after `finish`."""
        view = RunView(followed=True)
        with self._known():
            async with aclosing(self._events(view)) as events:
                async for event in events:
                    yield event
        reason, failure = view.stop_reason, view.error
        for event in [*view.withdrawal(), *view.timeline.stop(view.posts.messages().values())]:
            yield event
        result = await view.timeline.result()
        value = await self._object(view, result.text) if reason == "done" else None
        result = replace(
            result, stop_reason="cancelled" if reason in (None, "paused") else reason, object=value
        )
        yield FinishEvent(result)
        if failure:
            error = read_error(failure)
            error.result = result
            raise error

    async def result(self) -> RunResult[Output]:
        """Wait for the run's end, through any pauses."""
        async for event in self:
            last = event
        assert last.type == "finish"
        return last.result

    async def pending(self) -> list[OpenRequest]:
        """The requests that wait for an answer now."""
        waiting, _ = await self._waiting()
        return [*waiting.values()]

    async def send(self, prompt: Prompt) -> None:
        """Add a user's message before the next request. Raises `UsageError` once the run has ended."""
        post = message_post(prompt_message(prompt))
        with self._known():
            execution = (await self._handle.describe()).run_id
        await self._signal(execution, MESSAGE, post)

    async def answer(self, invocation_id: str, text: Any) -> None:
        """Answer a `human_input_required` event, or give a `result_required` one its value."""
        await self._settle(invocation_id, text, is_approval=False)

    async def approve(self, invocation_id: str, parameters: dict[str, Any] | None = None) -> None:
        """Let the call of an `approval_required` event run, with other `parameters` if they are given."""
        await self._settle(invocation_id, Approve(parameters), is_approval=True)

    async def deny(self, invocation_id: str, reason: str = "") -> None:
        """Refuse the call of an `approval_required` event. The model reads the reason."""
        await self._settle(invocation_id, str(reason or ""), is_approval=True)

    async def cancel(self) -> None:
        """Ask for the run to stop. `result()` waits until it has."""
        with self._known():
            await self._handle.cancel()

    async def _events(self, view: RunView) -> AsyncGenerator[Event, None]:
        latest = await self._handle.describe()
        async with aclosing(
            Reader(self._client, self.id).follow(latest.run_id, from_the_start=True)
        ) as items:
            async for item in items:
                for event in view.read(item):
                    yield event
        for event in view.catch_up():
            yield event

    async def _object(self, view: RunView, text: str) -> Any:
        if self._output is None:
            return None
        output = output_type(self._output)
        if view.checkpoint:
            return await output.validate(view.checkpoint.cells["object_json"], keep_elements=True)
        return await read_answer(output, text)

    async def _waiting(self) -> tuple[dict[str, OpenRequest], str]:
        """The requests by their keys, and the execution that they were read from."""
        with self._known():
            latest = await self._handle.describe()
            if latest.close_time:
                return {}, latest.run_id
            items = await Reader(self._client, self.id).load(latest.run_id)
        return RunView.of(items).unanswered(), latest.run_id

    async def _settle(self, invocation_id: str, given: object, *, is_approval: bool) -> None:
        waiting, execution = await self._waiting()
        keys = {request.invocation_id: key for key, request in waiting.items()}
        if invocation_id not in keys:
            raise UsageError(
                f"The run {self.id!r} has no open request with the id {invocation_id!r}: it is unknown, or "
                f"already answered. Open: {', '.join(map(repr, keys)) or 'none'}."
            )
        wait = WAIT_OF_REQUEST[waiting[keys[invocation_id]].type]
        if is_approval != (wait == "approval"):
            way = "answer" if is_approval else "approve or deny"
            raise UsageError(f"The request {invocation_id!r} is of another kind. Use {way}.")
        post = answer_post(keys[invocation_id], Answer.of(wait, invocation_id, given))
        # Two people can answer at once. The first in the journal counts, and the other must know.
        if await self._signal(execution, ANSWER, post) != post:
            raise UsageError(f"The request {invocation_id!r} had just been given another answer.")

    async def _signal(self, execution: str, name: str, post: Post) -> Post | None:
        """Gives the first post for that key, once a worker could read it."""
        with self._known(f"The run {self.id!r} has ended, so the {name} was not sent. {_GO_ON}"):
            await self._handle.signal(name, args=[*post])
        async with aclosing(Reader(self._client, self.id).follow(execution, from_the_start=False)) as items:
            async for item in items:
                if isinstance(item, Post) and item.key == post.key:
                    return item
        return None

    @contextmanager
    def _known(self, otherwise: str = "") -> Iterator[None]:
        try:
            yield
        except RPCError as error:
            if error.status != RPCStatusCode.NOT_FOUND:
                raise
            raise UsageError(
                otherwise or f"Temporal has no such run as {self.id!r}: {error.message}."
            ) from None
