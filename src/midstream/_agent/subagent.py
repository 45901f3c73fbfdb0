"""An agent as a gadget of another."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any

from midstream._agent.conversation import Conversation
from midstream._agent.loop import StepLoop
from midstream._agent.people import Answer
from midstream._agent.run import Run
from midstream._agent.scheduler import CallHost
from midstream._core.errors import GadgetError, MidstreamError
from midstream._core.events import Event, OpenRequest
from midstream._gadget import GadgetContext

if TYPE_CHECKING:
    from midstream._agent.agent import Agent


async def delegate(agent: Agent, task: str, context: GadgetContext) -> str:
    host = context._host
    ties = _ties(host) if isinstance(host, CallHost) else {}
    try:
        conversation = Conversation(None, task, None, ())
        result = await Run(StepLoop(agent, conversation, None, context.deps, **ties))
    except MidstreamError as error:
        raise GadgetError(f"The sub-agent failed: {error}") from error
    if result.stop_reason == "paused":
        waiting = ", ".join(request.call.gadget_name for request in result.pending)
        raise GadgetError(
            f"The sub-agent needed a person for {waiting}, and nobody answered, so that was not done. "
            "The parent agent needs an approve or ask_human callback."
        )
    if result.stop_reason != "done":
        raise GadgetError(
            f"The sub-agent stopped early ({result.stop_reason}). Its last words: {result.text}"
        )
    return result.text


def _ties(host: CallHost) -> dict[str, Any]:
    """What makes a run the child of a call: its events, its spending and its requests all go up."""

    def forward(event: Event) -> None:
        host.progress(event.content if event.type == "text" else "", event)

    async def relay(request: OpenRequest) -> Answer:
        call = replace(request.call, invocation_id=f"{host.call.invocation_id}/{request.invocation_id}")
        return await host.relay(replace(request, call=call))

    return {"observers": [forward], "parent_ledger": host.run.ledger, "parent_desk": relay}
