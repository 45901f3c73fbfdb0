"""Views of a run's events: handlers, and collectors."""

from __future__ import annotations

from collections.abc import AsyncIterable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, TypedDict, Unpack

from midstream._agent.run import Run
from midstream._core.awaiting import awaited
from midstream._core.checks import check_function, check_kind, check_names
from midstream._core.events import (
    ApprovalRequiredEvent,
    Event,
    HumanInputRequiredEvent,
    OpenRequest,
    ResultRequiredEvent,
    RetryEvent,
)
from midstream._core.messages import GadgetCall, GadgetResult
from midstream._core.results import Output, RunResult, require_done
from midstream._gadget.invocation import call_unblocked


class EventHandlers(TypedDict, total=False):
    """What to call for each event, sync or async. `on_other` gets every event that has no handler.

    What the handler of a request returns is the answer, unless it is None.
    """

    on_text: Callable[[str], object] | None
    on_gadget_call: Callable[[GadgetCall], object] | None
    on_gadget_result: Callable[[GadgetResult], object] | None
    on_human_input_required: Callable[[HumanInputRequiredEvent], object] | None
    on_approval_required: Callable[[ApprovalRequiredEvent], object] | None
    on_result_required: Callable[[ResultRequiredEvent], object] | None
    on_retry: Callable[[RetryEvent], object] | None
    on_other: Callable[[Event], object] | None


_ARGUMENT = {"text": "content", "gadget_call": "call", "gadget_result": "result"}
_A_RUN = "what agent.run() returns"


async def run_with_handlers(
    run: Run[Output], handlers: EventHandlers | None = None, **more: Unpack[EventHandlers]
) -> RunResult[Output]:
    """Consume a run, calling a handler for each event. A handler's exception stops it and is raised."""
    check_kind("run", run, Run, _A_RUN)
    check_kind("handlers", handlers, Mapping | None, "EventHandlers(on_text=...)")
    given: dict[str, Any] = {**(handlers or {}), **more}
    check_names(given, EventHandlers.__annotations__, "handler")
    for name, handler in given.items():
        check_function(name, handler)
    by_type = {name.removeprefix("on_"): handler for name, handler in given.items() if handler}
    requests, events = run._driver.requests, aiter(run)
    async with run:
        async for event in events:
            handler = by_type.get(event.type)
            if handler is None:
                if "other" in by_type:
                    await awaited(by_type["other"](event))
            elif isinstance(event, OpenRequest):
                answer = await call_unblocked(handler, event)  # it may block, on input() say
                if answer is not None and requests.is_open(event):
                    requests.answer(
                        event.invocation_id, answer, is_approval=event.type == "approval_required"
                    )
            else:
                argument = getattr(event, _ARGUMENT[event.type]) if event.type in _ARGUMENT else event
                if (returned := handler(argument)) is not None:
                    await awaited(returned)
    return run.result


@dataclass(frozen=True)
class CollectedEvents:
    """What a run gave, less the text that was withdrawn. `text` is a list of chunks."""

    text: list[str] = field(default_factory=list)
    gadget_calls: list[GadgetCall] = field(default_factory=list)
    gadget_results: list[GadgetResult] = field(default_factory=list)


async def collect_events(
    run: Run[Any], *, text: bool = True, gadget_calls: bool = True, gadget_results: bool = True
) -> CollectedEvents:
    """Consume a run, and keep the kinds of event that are asked for."""
    check_kind("run", run, AsyncIterable, _A_RUN)
    collected = CollectedEvents()
    async for event in run:
        if event.type == "gadget_call" and gadget_calls:
            collected.gadget_calls.append(event.call)
        elif event.type == "gadget_result" and gadget_results:
            collected.gadget_results.append(event.result)
        elif text:
            _follow_text(collected.text, event)
    return collected


async def collect_text(run: Run[Any]) -> str:
    """A run's text, with a line break between steps. Raises `IncompleteRun` unless it ends `done`."""
    check_kind("run", run, AsyncIterable, _A_RUN)
    steps: list[list[str]] = [[]]
    async for event in run:
        if event.type == "step_finish":
            steps.append([])
        else:
            _follow_text(steps[-1], event)
    require_done(run.result)
    texts = [text for chunks in steps if (text := "".join(chunks))]
    return "".join([text.removesuffix("\n") + "\n" for text in texts[:-1]] + texts[-1:])


def _follow_text(chunks: list[str], event: Event) -> None:
    if event.type == "text":
        chunks.append(event.content)
    elif event.type == "object":
        chunks.append(event.delta)
    elif event.type == "retry":
        event.withdraw(chunks)
