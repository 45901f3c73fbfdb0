"""Hooks: watch a run, or change what goes in and out of it."""

from __future__ import annotations

import inspect
import re
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import replace
from functools import lru_cache
from typing import Any, TypeAlias

from midstream._core.awaiting import awaited
from midstream._core.errors import UsageError
from midstream._core.events import Event
from midstream._core.messages import GadgetCall, GadgetResult, copied
from midstream._core.model import Request
from midstream._gadget.invocation import with_deps

Report: TypeAlias = Callable[[Any], object]

_NO_HOOK = nullcontext()
_METHODS = ("on_event", "before_request", "before_call", "after_call", "around")


class Hook:
    """Override the methods that you need. A method that raises ends the run with that error.

    The three that can change something may be sync or async, and return None to leave it as it is.
    A method that has a parameter named `deps` gets the run's. `before_call` and `after_call` also cover the
    calls of sub-agents.
    """

    _judges_scripts = True  # False for our own hooks that look only at the calls which a script makes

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

    def around(self, work: Any) -> AbstractAsyncContextManager[Report | None]:
        """Enclose a `Run`, an attempt at a `Request`, or a `GadgetCall`, in the task that does the work.

        If the context manager gives a function, that gets the outcome just before the exit: the
        `RunResult`, the reply as a `Step` with no results yet, or the `GadgetResult`.
        """
        return nullcontext()


def check_hook(hook: object) -> None:
    if not isinstance(hook, Hook):
        raise UsageError(f"{hook!r} is not a hook. Pass an instance of a subclass of midstream.Hook.")
    if inspect.iscoroutinefunction(hook.on_event):
        raise UsageError(f"{type(hook).__name__}.on_event must be a plain def: it cannot wait.")
    kind: type = type(hook)
    _check_spelling(kind)


@lru_cache(maxsize=256)
def _check_spelling(kind: type) -> None:
    """A misspelt method would never be called, and a guard in it would be passed in silence."""
    from difflib import get_close_matches

    unused = [name for name in _METHODS if getattr(kind, name) is getattr(Hook, name)]
    for name in dir(kind):
        if name in _METHODS or name.startswith("_") or not inspect.isfunction(getattr(kind, name, None)):
            continue
        spelt = re.sub(r"_(tool|gadget|function)(_call)?$", "_call", name.lower()).replace("_model_", "_")
        nearest = get_close_matches(spelt, unused, n=1, cutoff=0.87)
        if nearest or (len(unused) == len(_METHODS) and name.startswith(("on_", "before_", "after_"))):
            fix = f"Did you mean {nearest[0]!r}?" if nearest else f"There are: {', '.join(_METHODS)}."
            raise UsageError(
                f"{kind.__name__}.{name} is no hook method, so it would never be called. {fix} "
                "If it is a helper, start its name with an underscore."
            )


class Hooks:
    """A run's hooks, applied in order. A method that nobody overrides costs nothing.

    `guards` are the hooks of the runs above a sub-agent, each with what that run puts before the ids here.
    """

    def __init__(self, hooks: Sequence[Hook], deps: Any, guards: Sequence[tuple[Hook, str]] = ()) -> None:
        def overridden(name: str, among: Sequence[tuple[Hook, str]]) -> list[tuple[Any, str]]:
            return [(with_deps(getattr(h, name), deps), prefix) for h, prefix in among if _overrides(h, name)]

        own = [(hook, "") for hook in hooks]
        self.guards = [*own, *(guard for guard in guards if not any(guard[0] is hook for hook in hooks))]
        self.observers: list[Callable[[Event], None]] = [method for method, _ in overridden("on_event", own)]
        self._before_request = [method for method, _ in overridden("before_request", own)]
        self._before_call = overridden("before_call", self.guards)
        self._after_call = overridden("after_call", self.guards)
        self._around = [method for method, _ in overridden("around", own)]

    @property
    def sees_calls_first(self) -> bool:
        return bool(self._before_call)

    @property
    def judges_scripts(self) -> bool:
        """Whether a `before_call` hook must see the whole of a script before any of it runs."""
        return any(h._judges_scripts and _overrides(h, "before_call") for h, _ in self.guards)

    async def before_request(self, request: Request) -> Request:
        for method in self._before_request:
            model, request = request.model, await _applied(method, request, Request)
            if request.model != model:
                raise UsageError(
                    f"{_name(method)} changed request.model, which only describes the model that is asked. "
                    "To ask another, use agent.with_model(...), fallbacks=[...] or a hand-off."
                )
        return request

    async def before_call(self, call: GadgetCall) -> GadgetCall | GadgetResult:
        for method, prefix in self._before_call:
            changed = await _applied(method, copied(call, prefix), GadgetCall, GadgetResult)
            if isinstance(changed, GadgetResult):  # perhaps a cached one, of another call
                return replace(call.outcome(changed.status, changed.text), attachments=changed.attachments)
            if changed.gadget_name != call.gadget_name:
                raise UsageError(f"{_name(method)} may change a call's parameters, but not its gadget.")
            call = replace(call, parameters=changed.parameters)
        return call

    async def after_call(self, result: GadgetResult) -> GadgetResult:
        for method, prefix in self._after_call:
            changed = await _applied(method, shown := copied(result, prefix), GadgetResult)
            if changed is not shown:
                same = result if changed.text == result.text else result.with_text(changed.text)
                identity = {"gadget_name": result.gadget_name, "invocation_id": result.invocation_id}
                result = replace(changed, **identity, memo=same.memo, whole=same.whole).with_text(
                    changed.text
                )
        return result

    def around(self, work: Any) -> AbstractAsyncContextManager[Report | None]:
        if not self._around:
            return _NO_HOOK
        return self._enclose(copied(work) if isinstance(work, GadgetCall) else work)

    @asynccontextmanager
    async def _enclose(self, work: object) -> AsyncIterator[Report]:
        async with AsyncExitStack() as stack:
            reports = [await stack.enter_async_context(method(work)) for method in self._around]
            yield lambda outcome: [report(outcome) for report in reports if callable(report)]


def _overrides(hook: Hook, name: str) -> bool:
    return getattr(getattr(hook, name), "__func__", None) is not getattr(Hook, name)


def _name(method: Any) -> str:
    return str(getattr(method, "func", method).__qualname__)


async def _applied(method: Callable[[Any], Any], value: Any, *kinds: type) -> Any:
    changed = await awaited(method(value))
    if changed is not None and not isinstance(changed, kinds):
        wanted = ", a ".join(kind.__name__ for kind in kinds)
        raise UsageError(f"{_name(method)} must return a {wanted} or None; got {type(changed).__name__}.")
    return value if changed is None else changed
