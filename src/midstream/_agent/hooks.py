"""Hooks: watch a run, or change what goes in and out of it."""

from __future__ import annotations

import inspect
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from typing import TYPE_CHECKING, Any, TypeAlias

from midstream._core.errors import UsageError
from midstream._core.events import Event
from midstream._core.messages import GadgetCall, GadgetResult
from midstream._core.model import Request
from midstream._gadget.invocation import awaited

if TYPE_CHECKING:
    from midstream._agent.run import Run

Report: TypeAlias = Callable[[Any], object]


class Hook:
    """Override the methods that you need. A method that raises ends the run with that error.

    The three that can change something may be sync or async, and return None to leave it as it is.
    """

    def on_event(self, event: Event) -> None:
        """See every event as it happens, whether or not anyone reads the run. It must not block."""

    def before_request(self, request: Request) -> Request | Awaitable[Request | None] | None:
        """Change a request, with `dataclasses.replace`. The history stays as it is."""
        return None

    def before_call(
        self, call: GadgetCall
    ) -> GadgetCall | GadgetResult | Awaitable[GadgetCall | GadgetResult | None] | None:
        """Change a call's parameters before validation and approval, or settle it with `call.outcome`."""
        return None

    def after_call(self, result: GadgetResult) -> GadgetResult | Awaitable[GadgetResult | None] | None:
        """Change any outcome before it is announced, stored or read by the model."""
        return None

    def around(self, work: Run[Any] | Request | GadgetCall) -> AbstractAsyncContextManager[Report | None]:
        """Enclose a run, one attempt at a request, or a gadget's execution, in the task that does it.

        If the context manager gives a function, that gets the outcome just before the exit: the
        `RunResult`, the reply as a `Step` with no results yet, or the `GadgetResult`.
        """
        return nullcontext()


class Hooks:
    """An agent's hooks, applied in order. A method that nobody overrides costs nothing."""

    def __init__(self, hooks: Iterable[Hook]) -> None:
        hooks = tuple(hooks)
        for hook in hooks:
            if not isinstance(hook, Hook):
                raise UsageError(f"{hook!r} is not a hook. Pass an instance of a subclass of midstream.Hook.")
            if inspect.iscoroutinefunction(hook.on_event):
                raise UsageError(f"{type(hook).__name__}.on_event must be a plain def: it cannot wait.")

        def overridden(name: str) -> list[Any]:
            methods = [getattr(hook, name) for hook in hooks]
            return [
                method for method in methods if getattr(method, "__func__", None) is not getattr(Hook, name)
            ]

        self.observers: list[Callable[[Event], None]] = overridden("on_event")
        self._before_request = overridden("before_request")
        self._before_call = overridden("before_call")
        self._after_call = overridden("after_call")
        self._around = overridden("around")

    async def before_request(self, request: Request) -> Request:
        for method in self._before_request:
            request = await _applied(method, request, Request)
        return request

    async def before_call(self, call: GadgetCall) -> GadgetCall | GadgetResult:
        for method in self._before_call:
            changed = await _applied(method, call, GadgetCall, GadgetResult)
            if isinstance(changed, GadgetResult):  # perhaps a cached one, of another call
                return call.outcome(changed.status, changed.text)
            if changed.gadget_name != call.gadget_name:
                raise UsageError(f"{method.__qualname__} may change a call's parameters, but not its gadget.")
            call = GadgetCall(call.gadget_name, changed.parameters, call.invocation_id, call.dependencies)
        return call

    async def after_call(self, result: GadgetResult) -> GadgetResult:
        for method in self._after_call:
            result = await _applied(method, result, GadgetResult)
        return result

    def around(self, work: Run[Any] | Request | GadgetCall) -> AbstractAsyncContextManager[Report | None]:
        return self._enclose(work) if self._around else nullcontext()

    @asynccontextmanager
    async def _enclose(self, work: object) -> AsyncIterator[Report]:
        async with AsyncExitStack() as stack:
            reports = [await stack.enter_async_context(method(work)) for method in self._around]
            yield lambda outcome: [report(outcome) for report in reports if callable(report)]


async def _applied(method: Callable[[Any], Any], value: Any, *kinds: type) -> Any:
    changed = await awaited(method(value))
    if changed is not None and not isinstance(changed, kinds):
        wanted = ", a ".join(kind.__name__ for kind in kinds)
        raise UsageError(
            f"{method.__qualname__} must return a {wanted} or None; got {type(changed).__name__}."
        )
    return value if changed is None else changed
