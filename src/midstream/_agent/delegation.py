"""An agent as a gadget of another: a sub-agent, or a hand-off."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from midstream._agent.run import Run
from midstream._core.awaiting import awaited
from midstream._core.errors import GadgetError, LimitExceeded, MidstreamError, UsageError
from midstream._core.limits import MAX_SUB_AGENT_DEPTH, MAX_SUB_AGENTS_AT_ONCE
from midstream._core.messages import prompt_message
from midstream._core.results import RunResult
from midstream._engine.calls.host import CallHost
from midstream._engine.driver import Start
from midstream._engine.output.types import OutputType
from midstream._engine.plan import Handoff, Profile
from midstream._engine.state.state import State
from midstream._gadget import Gadget, GadgetContext, gadget
from midstream._gadget.context import RelayedError
from midstream._gadget.gadget import GadgetOptions


class _TooManySubAgents(LimitExceeded):
    """Ends every sub-agent above it too. One that went on would only hand the task out again."""


def sub_agent_gadget(
    start_run: Callable[..., Run[Any]], output: OutputType | None, options: GadgetOptions
) -> Gadget:
    async def sub_agent(task: str, context: GadgetContext) -> Any:
        """Hand a task to another agent, and get its answer.

        Args:
            task: All that it needs to know. It sees nothing of this conversation.
        """
        host = context._host if isinstance(context._host, CallHost) else None
        # Called from inside another gadget, it cannot pause: that gadget would have to start again.
        is_own_call = bool(host and host.job.record.kind == "parent")
        family = host.run.family if host else None
        try:
            state = _child_state(host, is_own_call) if host else State()
            has_begun = bool(state.conversation.messages)
            start = Start(None if has_begun else prompt_message(task), state=state)
            run = start_run(start, output, context.deps, outer=host)
            with family.counting_sub_agent() if family else nullcontext():
                result = await run
        except _TooManySubAgents as error:
            if host and host.run.outer:
                host.run.fail(error)
            raise GadgetError(str(error)) from None
        except (SystemExit, KeyboardInterrupt, AssertionError) as error:  # from a callback, or from a test
            if host:
                host.run.fail(error)
            raise
        except MidstreamError as error:
            raise RelayedError(f"The sub-agent failed: {error}") from error
        if host and is_own_call and (result.stop_reason == "paused" or run._driver.is_suspended):
            host.is_held = True
            return None
        _require_answer(result)
        return result.object if output else result.text

    made = gadget(sub_agent, **options)
    vars(made).update(_return_schema=output.schema if output else {"type": "string"}, _makes_calls=True)
    return made


def handoff_gadget(target: object, options: GadgetOptions) -> Gadget:
    async def hand_off() -> str:
        """Pass the conversation to another agent, which answers the user from here on."""
        return "The conversation has been handed to you. Go on with the user's request."

    async def profile() -> Profile:
        agent = await awaited(target()) if callable(target) else target
        if not isinstance(found := getattr(agent, "_profile", None), Profile):
            raise UsageError(
                f"The hand-off {handoff.name!r} must lead to an Agent; got {type(agent).__name__}."
            )
        return found

    handoff = Handoff(execute=hand_off, read_only=True).with_options(**options)
    handoff.target = profile
    return handoff


def _child_state(host: CallHost, is_own_call: bool) -> State:
    depth, scope = 1, host.run
    while scope.outer:
        depth, scope = depth + 1, scope.outer
    if depth > MAX_SUB_AGENT_DEPTH or scope.family.sub_agents >= MAX_SUB_AGENTS_AT_ONCE:
        raise _TooManySubAgents(
            f"Sub-agents may nest {MAX_SUB_AGENT_DEPTH} deep, and {MAX_SUB_AGENTS_AT_ONCE:,} may run at "
            "once. These went further, and may be passing the task in a circle. Do not hand it out again."
        )
    if host.job.result:
        raise UsageError("The call that this context belongs to has ended.")
    record = host.job.record
    id = record.call.invocation_id
    return host.state.at(id if is_own_call else f"{id}#{len(record.children)}")


def _require_answer(result: RunResult[Any]) -> None:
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
