"""One request, one run: who asks, what the run starts from, and how it ends."""

from __future__ import annotations

import inspect
import logging
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any

from ag_ui import core as ui
from ag_ui.encoder import EventEncoder
from pydantic_core import to_json, to_jsonable_python

from midstream import Agent, History, Run, RunResult, UsageError
from midstream.integrations.ag_ui._http import Receive, Refusal, Scope, Send, read_body, refuse, stream
from midstream.integrations.ag_ui._input import history_of, parse_input, user_content
from midstream.integrations.ag_ui._pauses import (
    MemoryStore,
    Pause,
    PauseStore,
    as_interrupt,
    pause_key,
    read_answers,
)
from midstream.integrations.ag_ui._transcript import Transcript, output_state

logger = logging.getLogger("midstream.ag_ui")

_STOPPED_SHORT = {
    "max_steps": "The agent used up its steps.",
    "max_cost": "The agent reached its budget.",
    "length": "The reply was cut off at the token limit.",
    "refusal": "The model refused to answer.",
}


@dataclass(frozen=True, slots=True)
class Caller:
    """Who made a request. Only the same `id` can resume what it pauses, and its gadgets get `deps`."""

    id: str
    deps: Any = None


class AgentApp:
    """An ASGI app that runs an agent for each POST of an AG-UI `RunAgentInput`, and streams its events.

    Args:
        output: The type of the answer, as for `Agent.run`.
        authenticate: Gets the request's ASGI scope. Returns a `Caller`, or None to refuse. Sync or async.
        store: Where paused runs wait. Unless given, this process's memory.
        max_request_bytes: A larger body is refused.
    """

    def __init__(
        self,
        agent: Agent,
        *,
        output: Any = None,
        authenticate: Callable[[Scope], Caller | Awaitable[Caller | None] | None] | None = None,
        store: PauseStore | None = None,
        max_request_bytes: int = 10_000_000,
    ) -> None:
        if not isinstance(agent, Agent):
            raise UsageError(f"AgentApp serves an Agent; got {type(agent).__name__}.")
        if not (isinstance(max_request_bytes, int) and max_request_bytes > 0):
            raise UsageError(f"max_request_bytes must be a whole number above 0; got {max_request_bytes!r}.")
        if not (authenticate is None or callable(authenticate)):
            raise UsageError(f"authenticate must be a function; got {type(authenticate).__name__}.")
        self._store = MemoryStore() if store is None else store
        if not all(inspect.iscoroutinefunction(getattr(self._store, name, None)) for name in ("put", "take")):
            raise UsageError("A store needs `async def put(key, value)` and `async def take(key)`.")
        agent.run("?", output=output)  # never started: an unusable output type fails now, not for a client
        self._agent = agent
        self._output = output
        self._authenticate = authenticate
        self._max_request_bytes = max_request_bytes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":  # a server takes this as: no lifespan, and no WebSocket
            return
        try:
            if scope["method"] != "POST":
                raise Refusal(405, "POST an AG-UI RunAgentInput.")
            caller = await self._identify(scope)
            request = parse_input(await read_body(scope, receive, self._max_request_bytes))
        except Refusal as refusal:
            await refuse(send, refusal)
        else:
            await stream(self._respond(request, caller), receive, send)

    async def _identify(self, scope: Scope) -> Caller:
        caller = self._authenticate(scope) if self._authenticate else Caller("")
        if inspect.isawaitable(caller):
            caller = await caller
        if caller is None:
            raise Refusal(401, "Sign in first.")
        if not isinstance(caller, Caller):
            raise UsageError(f"authenticate must return a Caller or None; got {type(caller).__name__}.")
        return caller

    async def _respond(self, request: ui.RunAgentInput, caller: Caller) -> AsyncGenerator[str, None]:
        encode = EventEncoder().encode
        yield encode(
            ui.RunStartedEvent(
                thread_id=request.thread_id, run_id=request.run_id, protocol_version=ui.PROTOCOL_VERSION
            )
        )
        try:
            async with aclosing(self._events(request, caller)) as events:
                async for event in events:
                    yield encode(event)
        except Exception as error:  # its text can tell of the server's hosts, files and accounts
            logger.exception("The run %r failed", request.run_id[:80])
            message = "The agent failed. The server's log has the cause."
            yield encode(ui.RunErrorEvent(message=message, code=type(error).__name__))

    async def _events(self, request: ui.RunAgentInput, caller: Caller) -> AsyncGenerator[ui.BaseEvent, None]:
        try:
            run, tool_call_ids = await self._prepare(request, caller)
        except UsageError as error:
            yield ui.RunErrorEvent(message=str(error), code="invalid_input")
            return
        transcript = Transcript(request.messages, tool_call_ids)
        async with run:
            async for event in run:
                for told in transcript.end_reply() if event.type == "finish" else transcript.translate(event):
                    yield told
        result, value = run.result, to_jsonable_python(run.result.object, fallback=str)
        if result.stop_reason in _STOPPED_SHORT:
            yield ui.RunErrorEvent(message=_STOPPED_SHORT[result.stop_reason], code=result.stop_reason)
            return
        outcome: ui.RunFinishedOutcome = ui.RunFinishedSuccessOutcome()
        if result.stop_reason == "paused":
            outcome = await self._keep(result, transcript.tool_call_ids, request, caller)
        elif result.stop_reason == "cancelled":
            outcome = ui.RunFinishedCancelledOutcome()
        elif self._output is not None:  # as a message too, for the model to see on the next turn
            text = to_json(value).decode()
            for told in (output_state(value), *transcript.say("assistant", text), *transcript.end_reply()):
                yield told
        yield ui.RunFinishedEvent(
            thread_id=request.thread_id, run_id=request.run_id, outcome=outcome, result=value
        )

    async def _prepare(self, request: ui.RunAgentInput, caller: Caller) -> tuple[Run[Any], dict[str, str]]:
        """The run, and the client's ids for the calls that it takes up."""
        entries = request.resume or []
        answers, history = read_answers(entries), history_of(request.messages)
        key = pause_key(caller.id, request.thread_id, answers)
        stored = await self._store.take(key) if answers else None
        if stored is None:
            # Cancelling needs no pause, or a client whose pause is gone could never go on.
            if any(entry.status != "cancelled" for entry in entries):
                raise UsageError(
                    "No paused run has exactly these interrupts: it was already resumed or has expired, "
                    "or an interrupt is missing. Answer them all, or cancel them to go on without it."
                )
            if not any(message.role == "user" for message in history.messages):
                raise UsageError("There is no message from the user to answer.")
            return self._agent.run(history=history, output=self._output, deps=caller.deps), {}
        try:
            pause = Pause.model_validate_json(stored)
            new = [m for m in request.messages if m.role == "user" and m.id not in pause.seen_messages]
            run = self._agent.run(
                [part for message in new for part in user_content(message)] or None,
                history=History.from_json(pause.history),
                answers={pause.invocation_ids[id]: answer for id, answer in answers.items()},
                output=self._output,
                deps=caller.deps,
            )
        except Exception:  # nothing has run, and a server with the right gadgets can still resume it
            await self._store.put(key, stored)
            raise
        return run, pause.tool_call_ids

    async def _keep(
        self, result: RunResult[Any], tool_call_ids: dict[str, str], request: ui.RunAgentInput, caller: Caller
    ) -> ui.RunFinishedInterruptOutcome:
        interrupts = {asked.invocation_id: as_interrupt(asked, tool_call_ids) for asked in result.pending}
        pause = Pause(
            history=result.history.to_json(),
            invocation_ids={interrupt.id: id for id, interrupt in interrupts.items()},
            tool_call_ids=tool_call_ids,
            seen_messages={message.id for message in request.messages if message.role == "user"},
        )
        await self._store.put(
            pause_key(caller.id, request.thread_id, pause.invocation_ids), pause.model_dump_json()
        )
        return ui.RunFinishedInterruptOutcome(interrupts=list(interrupts.values()))
