"""A run as people watch it: prose as it comes, a line for each call, and what it all cost."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Any

from rich.console import RenderableType
from rich.text import Text

from midstream import (
    Agent,
    Event,
    GadgetCall,
    GadgetResult,
    Hook,
    Midstream,
    MidstreamError,
    ModelInfo,
    Request,
    RetryEvent,
    Run,
    RunResult,
    Step,
)
from midstream._cli.display.calls import OpenCall, hosted, indented, outcome, script_of, spinner
from midstream._cli.display.keyboard import Keyboard
from midstream._cli.display.markdown import StreamedMarkdown, highlighted
from midstream._cli.display.screen import Screen
from midstream._cli.process.lifecycle import warn
from midstream._cli.process.logs import Log
from midstream._cli.process.streams import drained
from midstream._cli.text import counted, visible
from midstream.gadgets import AskUser

_BAR_CELLS = 12
_TYPED_CHARACTERS = 300
_FRAME_SECONDS = 0.05
_OPEN_CALLS_SHOWN = 8
_GLIMPSE_CHARACTERS = 1_000


class RunView(Hook):
    """On a live screen it shows all. Elsewhere the answer has its own stream, and this shows the rest."""

    def __init__(
        self,
        screen: Screen,
        keyboard: Keyboard,
        *,
        verbose: bool = False,
        status: str = "",
        footer: Callable[[], str] = str,
    ) -> None:
        self.screen, self.keyboard, self.verbose = screen, keyboard, verbose
        self.unread: list[str] = []  # messages that were sent, and that the model has yet to get
        self._script = ""  # the one under which the last call was shown
        self._began = time.monotonic()
        self._prose = StreamedMarkdown(screen)
        self._calls: dict[str, OpenCall] = {}
        self._lasting: list[str] = []
        self._thoughts: list[str] = []
        self._object = ""
        self._status, self._footer = status, footer
        self._latest: str | None = None  # the kind of the last lasting lines
        self._paused = False
        self._log = Log(self._warn if screen.is_live else warn, verbose=verbose, is_drawn=screen.is_live)
        self._loop = asyncio.get_running_loop()

    @asynccontextmanager
    async def showing(self, *, takes_keys: bool) -> AsyncIterator[None]:
        async def animate() -> None:
            while True:
                self._draw()
                await asyncio.sleep(_FRAME_SECONDS)
                await drained()

        with self.screen.animated(takes_keys=takes_keys), self._log.attached():
            animation = asyncio.create_task(animate())
            try:
                yield
            finally:
                animation.cancel()
                await asyncio.gather(animation, return_exceptions=True)
                self.screen.draw(self._lasting)

    @asynccontextmanager
    async def paused(self, request: RenderableType) -> AsyncIterator[None]:
        """Show a request, and leave the screen to whoever takes its answer. The run goes on meanwhile."""
        await self.keyboard.paused()
        self._keep("request", self.screen.lines(request))
        lasting, self._lasting, self._paused = self._lasting, [], True
        self.screen.draw(lasting)
        try:
            yield
        finally:
            self._paused = False
            self.screen.file.write(self.screen.takeover)

    def around(self, work: Run[Any] | Request | GadgetCall) -> nullcontext[Callable[[Step], None] | None]:
        if isinstance(work, Run):
            self._agent = work.agent
        if isinstance(work, Request):
            self._status, self._model = "waiting for the model", work.model
            return nullcontext(self._on_reply)
        if isinstance(work, GadgetCall) and work.invocation_id in self._calls:
            self._calls[work.invocation_id].started = time.monotonic()
        return nullcontext(None)

    def _on_reply(self, reply: Step) -> None:
        if reply.finish_reason != "interrupted":
            self._end_reply(is_answer=not reply.calls)

    def on_event(self, event: Event) -> None:
        self._take(event)
        if self._lasting and not self.screen.is_live:
            self._draw()

    def _take(self, event: Event) -> None:
        if event.type == "thinking":
            self._status = "thinking"
            self._thoughts += [event.content] if self.verbose else []
            return
        if event.type in ("text", "object", "gadget_arguments", "retry", "step_finish", "finish"):
            self._status = ""
            if self._thoughts:
                self._note("".join(self._thoughts).strip(), "dim italic")
                self._thoughts.clear()
        if event.type == "text":
            self._prose.add(event.content)
        elif event.type == "object":
            self._object = (self._object + event.delta)[-_GLIMPSE_CHARACTERS:]
        elif event.type == "gadget_arguments":
            self._open(event.invocation_id, event.gadget_name).written += len(event.delta)
        elif event.type == "gadget_call":
            self._open(event.call.invocation_id, event.call.gadget_name).call = event.call
        elif event.type == "gadget_progress" and (running := self._calls.get(event.invocation_id)):
            running.progress = event.message[-_GLIMPSE_CHARACTERS:] or running.progress
        elif event.type == "gadget_result":
            self._settle(event.result)
        elif event.type == "hosted_call":
            self._keep_prose(self._prose.end())
            self._keep("call", self.screen.lines(hosted(event.name, event.input)))
        elif event.type == "user_message" and self.unread:
            self._note(f"> {self.unread.pop(0)}", "bold")
        elif event.type == "retry":
            self._retry(event)
        elif event.type == "compaction":
            self._note(
                f"Shortened the history, from {event.tokens_before:,} to {event.tokens_after:,} tokens."
            )
        elif event.type == "step_finish":
            self._end_reply(is_answer=not event.step.calls)
        elif event.type == "finish":
            self._finish(event.result)

    def _open(self, invocation_id: str, name: str) -> OpenCall:
        if invocation_id not in self._calls:
            self._keep_prose(self._prose.end())
            self._calls[invocation_id] = OpenCall(name)
        return self._calls[invocation_id]

    def _settle(self, result: GadgetResult) -> None:
        self._calls.pop(result.invocation_id, None)
        if (result.gadget_name, result.status) == (AskUser.name, "ok"):  # it is on the screen
            return
        shown, script = outcome(result, in_full=self.verbose), script_of(result.invocation_id)
        if script and script != self._script:
            self._keep("call", self.screen.lines(Text.assemble(("▸ ", "cyan"), ("RunScript", "bold"))))
        self._script = script
        self._keep("call", self.screen.lines(indented(shown) if script else shown))

    def _end_reply(self, *, is_answer: bool) -> None:
        if self.screen.is_live or not is_answer:
            self._keep_prose(self._prose.end())
        self._prose.drop()
        self._calls = {id: open for id, open in self._calls.items() if open.call}

    def _retry(self, event: RetryEvent) -> None:
        self._prose.drop()
        self._object = ""
        self._end_reply(is_answer=False)
        shown = event.discarded and self.screen.is_live and self._latest == "prose"
        withdrawn = " Its unfinished text is withdrawn." if shown else ""
        when = f" in {event.delay:.1f}s" if event.delay >= 0.1 else ""
        when += f" with {event.model}" if event.model not in (None, self._model.name) else ""
        if event.attempt:
            self._note(f"↻ {event.error}{withdrawn} Trying again{when}.", "yellow", kind="call")
            self._status = "waiting to try again"
        elif shown:
            self._note(f"↻ {event.error}", "yellow", kind="call")

    def _finish(self, result: RunResult[Any]) -> None:
        self._end_reply(is_answer=True)
        if self._object and result.stop_reason == "done" and self.screen.is_live:
            self._keep("object", self.screen.lines(highlighted(visible(as_json(result.object)), "json")))
        if sources := {citation.url: citation.title for citation in result.citations}:
            rows = (
                " ".join(f"[{n}] {title or ''} {url}".split())
                for n, (url, title) in enumerate(sources.items(), 1)
            )
            # Left for the terminal to wrap, so that an address can be followed.
            self._keep("note", ["Sources:", *map(visible, rows)])
        while self.unread:
            self._note(f"> {self.unread.pop(0)}", "bold")
        if result.steps and (self.screen.file.isatty() or self.verbose):
            context = _fullness(self._agent, self._model, result)
            parts = totals([result]), context, f"{time.monotonic() - self._began:.1f}s"
            self._note(" · ".join(filter(None, parts)))

    def _warn(self, text: str) -> None:
        """From any thread."""
        self._loop.call_soon_threadsafe(self._note, text, "yellow")

    def _note(self, text: str, style: str = "dim", *, kind: str = "note") -> None:
        self._keep(kind, self.screen.lines(Text(visible(text), style)))

    def _keep(self, kind: str, lines: list[str]) -> None:
        self._lasting += self._spaced(kind, lines)
        self._latest = kind

    def _keep_prose(self, lines: list[str]) -> None:
        if lines:
            self._keep("prose", lines)

    def _spaced(self, kind: str, lines: list[str]) -> list[str]:
        """An empty line sets unlike things apart. Prose brings its own."""
        if not lines or kind == "prose":
            return lines if self._latest or not lines or lines[0] else lines[1:]
        joined = self._latest is None or (kind == "call" and self._latest in ("call", "request"))
        return lines if joined else ["", *lines]

    def _draw(self) -> None:
        if not self._paused:
            area = self._area() if self.screen.is_live else []
            lasting, self._lasting = self._lasting, []
            self.screen.draw(lasting, area)

    def _area(self) -> list[str]:
        finished, tail = self._prose.advance()
        self._keep_prose(finished)
        busy: list[RenderableType] = [Text(visible(self._object), "dim")] if self._object else []
        # Running calls come first, and a script's calls stay under it.
        running = {script_of(id) or id for id, call in self._calls.items() if call.started}
        calls = sorted(self._calls, key=lambda id: (script_of(id) or id) not in running)
        for id in calls[:_OPEN_CALLS_SHOWN]:
            busy.append(indented(self._calls[id].line()) if script_of(id) else self._calls[id].line())
        if len(calls) > _OPEN_CALLS_SHOWN:
            busy.append(Text(f"  and {len(calls) - _OPEN_CALLS_SHOWN:,} more", "dim"))
        if status := _progress(record) if (record := self._log.progress) else self._status:
            busy.append(Text(f"{spinner()} {visible(status)}", "dim"))
        if footer := self._footer():
            busy.append(Text(visible(footer), "dim", no_wrap=True, overflow="ellipsis"))
        busy += [_typed(line, " (waiting)", "dim") for line in (*self.unread, *self.keyboard.waiting)]
        busy += [_typed(self.keyboard.draft, "▏", "")] if self.keyboard.draft else []
        below = [line for item in busy for line in self.screen.lines(item)]
        if tail:
            return self._spaced("prose", tail) + (["", *below] if below else [])
        return self._spaced("call", below)


def _typed(line: str, ending: str, style: str) -> Text:
    return Text(f"> {visible(line[-_TYPED_CHARACTERS:])}{ending}".replace("\n", "↵"), style)


def _fullness(agent: Agent, model: ModelInfo, result: RunResult[Any]) -> str:
    used = [
        step.usage.input_tokens + step.usage.output_tokens for step in result.steps if step.usage.input_tokens
    ]
    window = agent.context_window or model.context_window
    with suppress(MidstreamError):
        window = (
            window or (agent.client or Midstream).model(f"{model.provider}:{model.name}").info.context_window
        )
    if not used or used[-1] > (window or used[-1]):  # what does not fit shows that the window is another
        return ""
    return f"context {used[-1] / window:.0%}" if window else f"context {counted(used[-1], 'token')}"


def _progress(record: logging.LogRecord) -> str:
    done, total = vars(record)["done"], vars(record)["total"]
    bar = ("█" * int(_BAR_CELLS * min(done / total, 1))).ljust(_BAR_CELLS, "░") if total else ""
    return f"{bar} {record.getMessage()}".lstrip()


def as_json(value: Any) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


def totals(results: list[RunResult[Any]]) -> str:
    parts = [
        counted(sum(len(result.steps) for result in results), "step"),
        f"{sum(result.usage.input_tokens for result in results):,} tokens in, "
        f"{sum(result.usage.output_tokens for result in results):,} out",
    ]
    costs = [result.cost for result in results]
    dollars = sum(cost or 0 for cost in costs)
    price = "under $0.0001" if 0 < dollars < 0.0001 else f"${dollars:.{4 if 0 < dollars < 1 else 2}f}"
    parts.append("cost unknown" if None in costs else price)
    return " · ".join(parts)
