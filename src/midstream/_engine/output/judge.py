"""Holding an answer to the output type and the checks."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from midstream._core.errors import InvalidOutput
from midstream._engine.feed import Feed
from midstream._engine.output.display import Display
from midstream._engine.output.finder import AnswerFinder
from midstream._engine.output.types import OutputType
from midstream._gadget.invocation import call_unblocked, given_deps


async def check_answer(answer: Any, checks: Sequence[Callable[..., Any]], deps: Any) -> None:
    for check in checks:
        if await call_unblocked(given_deps(check, deps, answer)) is False:
            raise InvalidOutput("The answer did not pass its check.")


async def show_again(text: str, output: OutputType | None, display: Display) -> Any:
    """Give the reader an answer that an earlier run accepted. Gives its object."""
    if output is None:
        return display.text(text, (text,))
    finder = AnswerFinder(output, display, calls_possible=False, keep_elements=True)
    finder.feed(text)
    return await finder.finish(text)


async def read_answer(output: OutputType, text: str) -> Any:
    return await show_again(text, output, Display(Feed.unread(), 0))
