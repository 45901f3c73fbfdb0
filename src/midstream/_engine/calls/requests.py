"""Questions, approvals and calls that someone else runs: who is asked, and how an answer finds its asker."""

from __future__ import annotations

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from typing import NamedTuple, Protocol, TypeAlias

from midstream._core.errors import UsageError
from midstream._core.events import WAIT_OF_REQUEST, OpenRequest
from midstream._core.messages import GadgetCall, copied
from midstream._engine.feed import Feed
from midstream._engine.state.answers import Answer, Approve
from midstream._gadget.invocation import call_unblocked

Approver: TypeAlias = Callable[..., bool | str | Approve | Awaitable[bool | str | Approve | None] | None]
Answerer: TypeAlias = Callable[..., str | Awaitable[str | None] | None]


class Callbacks(NamedTuple):
    approve: Approver | None
    ask_human: Answerer | None


class OuterCall(Protocol):
    """The call of which a run is the sub-agent."""

    call: GadgetCall

    async def relay(self, request: OpenRequest) -> Answer | None: ...
    def clock_stopped(self) -> AbstractContextManager[None]: ...


class Requests:
    """Sends a request to the agent's callback, else to the run above, else to the reader of the events."""

    def __init__(self, feed: Feed, outer: OuterCall | None) -> None:
        # What the reader has yet to answer or pass over, by invocation id and oldest first. A request stays
        # when its asker gives up, since the reader cannot know that before it takes the next event.
        self.open: dict[str, list[tuple[OpenRequest, asyncio.Future[Answer | None]]]] = {}
        self._feed = feed
        self._outer = outer

    def outer_clocks_stopped(self) -> AbstractContextManager[None]:
        return self._outer.clock_stopped() if self._outer else nullcontext()

    async def ask(self, request: OpenRequest, callbacks: Callbacks) -> Answer | None:
        """None if nobody answers."""
        id, wait = request.invocation_id, WAIT_OF_REQUEST[request.type]
        callback = {"approval": callbacks.approve, "question": callbacks.ask_human}.get(wait)
        if callback:
            shown = request.question if request.type == "human_input_required" else copied(request.call)
            self._feed.put(request)
            with self.outer_clocks_stopped():
                given = await call_unblocked(callback, shown)
            return None if given is None else Answer.of(wait, id, given)
        if outer := self._outer:
            nested = replace(request, call=copied(request.call, f"{outer.call.invocation_id}/"))
            self._feed.put(request)
            return await outer.relay(nested)
        answer: asyncio.Future[Answer | None] = asyncio.get_running_loop().create_future()
        self.open.setdefault(id, []).append((request, answer))
        self._feed.put(request)
        if not self._feed.wanted:
            self.pass_over(request)
        return await answer

    def answer(self, invocation_id: str, given: object, *, is_approval: bool) -> None:
        """May be called from any thread."""
        kind = "approval" if is_approval else "question"
        request = next((request for request, _ in self.open.get(invocation_id, ())), None)
        if request is None:
            raise UsageError(
                f"No {kind} with the id {invocation_id!r} is open to the reader. Answer each once, before "
                "taking the next event, and only if the agent has no callback for it. Answer a paused run "
                "with agent.run(answers=...), and its history or conversation."
            )
        if is_approval != (request.type == "approval_required"):
            way = "run.answer" if is_approval else "run.approve or run.deny"
            raise UsageError(f"The request {invocation_id!r} is no {kind}. Use {way}.")
        self._resolve(request, Answer.of(WAIT_OF_REQUEST[request.type], invocation_id, given))

    def is_open(self, request: OpenRequest) -> bool:
        return any(request is other for other, _ in self.open.get(request.invocation_id, ()))

    def pass_over(self, event: object) -> None:
        """The reader has moved on from `event`. If that is an open request, nobody will answer it."""
        if isinstance(event, OpenRequest):
            self._resolve(event, None)

    def pass_over_all(self) -> None:
        for request, _ in [asked for same_id in list(self.open.values()) for asked in same_id]:
            self._resolve(request, None)

    def _resolve(self, request: OpenRequest, answer: Answer | None) -> None:
        same_id = self.open.get(request.invocation_id, [])
        for place, (other, future) in enumerate(same_id):
            if other is request:
                del same_id[place]
                if not future.done():
                    future.get_loop().call_soon_threadsafe(_give, future, answer)
                break
        if not same_id:
            self.open.pop(request.invocation_id, None)


def _give(future: asyncio.Future[Answer | None], answer: Answer | None) -> None:
    if not future.done():
        future.set_result(answer)
