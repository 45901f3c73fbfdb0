"""Running users' code: a sync function never blocks the loop, and a gadget always gives an outcome."""

from __future__ import annotations

import asyncio
import contextvars
import inspect
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from midstream._core.awaiting import awaited
from midstream._core.errors import GadgetError
from midstream._core.media import Media
from midstream._core.messages import GadgetResult, Status
from midstream._gadget.context import GadgetContext, Host, RelayedError
from midstream._gadget.values import Rendered, render

if TYPE_CHECKING:
    from midstream._gadget.gadget import Gadget

logger = logging.getLogger("midstream.gadget")

_CAUSES_SHOWN = 10


def with_deps(function: Callable[..., Any], deps: Any) -> Callable[..., Any]:
    """A callback, given the run's `deps` if it has a parameter of that name."""
    try:
        wanted = "deps" in inspect.signature(function).parameters
    except (TypeError, ValueError, NameError):  # some built-ins have no signature
        wanted = False
    return partial(function, deps=deps) if wanted else function


def given_deps(function: Callable[..., Any], deps: Any, *first: Any) -> Callable[[], Any]:
    """A callable whose last argument is `deps`, bound. A parameter with a default is not taken for that."""
    named = with_deps(function, deps)
    if named is function:
        with suppress(TypeError, ValueError, NameError):
            signature = inspect.signature(function)
            *_, last = signature.bind(*first, deps).arguments
            if signature.parameters[last].default is inspect.Parameter.empty:
                return partial(function, *first, deps)
    return partial(named, *first)


async def call_unblocked(function: Callable[..., Any], /, *args: Any, **keywords: Any) -> Any:
    """Await an async function. Give a sync one a thread, so that it may block."""
    if inspect.iscoroutinefunction(function):
        return await function(*args, **keywords)
    return await awaited(await in_thread(partial(function, *args, **keywords), Future()))


async def execute(gadget: Gadget[..., Any], keywords: dict[str, Any], host: Host) -> GadgetResult:
    """Run a gadget on validated keywords. Cancelling gives an `interrupted` result, and does not raise."""
    if gadget._context_parameter:
        keywords = {**keywords, gadget._context_parameter: GadgetContext(host)}

    unexpected = False
    started = time.perf_counter()
    status: Status = "error"
    attachments: tuple[Media, ...] = ()
    try:
        if gadget.timeout is None:
            rendered = await _rendered(gadget, keywords, host)
        else:
            async with asyncio.timeout(gadget.timeout) as host.deadline:
                rendered = await _rendered(gadget, keywords, host)
        text, attachments, host.gave_json = rendered
        status = "ok"
    except asyncio.CancelledError as error:
        status, text = "interrupted", _cut_short("was interrupted while it ran", error, host.thread)
    except (KeyboardInterrupt, GeneratorExit):
        raise
    except BaseException as error:  # SystemExit too: a gadget cannot end the program
        if host.deadline and host.deadline.expired():
            text = _cut_short(f"timed out after {gadget.timeout:g} s", error.__cause__ or error, host.thread)
        else:
            text = error_text(error)
            unexpected = isinstance(error, RelayedError) or not isinstance(error, GadgetError)
            level = logging.ERROR if unexpected else logging.DEBUG
            logger.log(level, "Gadget %s raised", gadget.name, exc_info=True)
    result = host.call.outcome(status, text, seconds=time.perf_counter() - started)
    memo = host.memo if status == "ok" else None
    if attachments or unexpected or memo:
        return replace(result, attachments=attachments, unexpected=unexpected, memo=memo)
    return result


async def _rendered(gadget: Gadget[..., Any], keywords: dict[str, Any], host: Host) -> Rendered:
    if inspect.iscoroutinefunction(gadget.execute):
        return render(await gadget.execute(**keywords))

    def run_sync_body() -> Any:
        # A lazy result, such as a generator, does its work only as it is written out.
        value = gadget.execute(**keywords)
        return value if inspect.isawaitable(value) else render(value)

    host.thread = Future()
    value = await in_thread(run_sync_body, host.thread)
    host.thread = None
    return value if isinstance(value, Rendered) else render(await value)


def error_text(error: BaseException) -> str:
    if isinstance(error, BaseExceptionGroup):
        causes = [*dict.fromkeys(map(error_text, error.exceptions))]
        more = [f"and {len(causes) - _CAUSES_SHOWN} more"] if len(causes) > _CAUSES_SHOWN else []
        return "; ".join(causes[:_CAUSES_SHOWN] + more)
    if isinstance(error, GadgetError) and str(error):
        return str(error)
    return f"{type(error).__name__}: {error}".removesuffix(": ")


def _cut_short(how: str, error: BaseException, thread: Future[Any] | None) -> str:
    if thread and (thread.running() or (thread.done() and not thread.cancelled())):
        return f"The call {how}. Its thread could not be stopped, so its outcome is unknown."
    return "\n".join(
        [f"The call {how}, and may have done part of its work.", *getattr(error, "__notes__", ())]
    )


async def in_thread(function: Callable[[], Any], outcome: Future[Any]) -> Any:
    # A pool would cap the overlap at its size, and its threads keep a program from exiting.
    def work() -> None:
        if outcome.set_running_or_notify_cancel():
            try:
                outcome.set_result((function(), None))
            except BaseException as error:  # passed as a value, since a future refuses StopIteration
                outcome.set_result((None, error))

    # Wrapped first, so that the outcome queues up behind whatever else the thread sends to the loop.
    ending, run = asyncio.wrap_future(outcome), contextvars.copy_context().run
    threading.Thread(target=run, args=(work,), name="midstream-gadget", daemon=True).start()
    value, error = await ending
    if error is not None:
        raise error
    return value
