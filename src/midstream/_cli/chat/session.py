"""One conversation: each turn is a run, wired to the screen, the person and the disk."""

import asyncio
import shlex
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, TypeVar

from rich.text import Text

from midstream import Agent, Hook, RunResult, UsageError
from midstream._cli.agent.coding_agent import CodingAgent, open_coding_agent
from midstream._cli.approval.approver import Approver
from midstream._cli.chat.mentions import Part
from midstream._cli.chat.saved import Chats
from midstream._cli.chat.steering import Steering
from midstream._cli.display.calls import indented
from midstream._cli.display.keyboard import Keyboard
from midstream._cli.display.pipes import EventLines, FinalAnswer, StreamedAnswer
from midstream._cli.display.run_view import RunView
from midstream._cli.display.screen import Screen
from midstream._cli.process.lifecycle import Code, on_signals, warn
from midstream._cli.settings import Settings
from midstream._cli.setup import McpFile
from midstream._cli.text import one_line, visible

T = TypeVar("T")

_UNFINISHED = {
    "max_steps": "it used up its steps (--max-steps)",
    "max_cost": "it reached its budget (--max-cost)",
    "length": "the reply was cut off at the model's limit",
    "refusal": "the model refused",
}


class Session:
    """With no `coding` agent, it is that of `midstream complete`."""

    agent: Agent

    def __init__(self, settings: Settings, schema: dict[str, Any] | None, stack: AsyncExitStack) -> None:
        self._settings, self._schema, self._stack, self._stdout = settings, schema, stack, sys.stdout
        self.coding: CodingAgent | None = None
        self.chats = Chats()
        stack.push_async_callback(self.chats.aclose)
        self.saved, self.keyboard = self.chats.new(), Keyboard()
        self.results: list[RunResult[Any]] = []
        self.enclosed: list[Part] = []  # goes before the next message
        self.screen = Screen(sys.stdout, live=not settings.as_json)
        if not self.screen.is_live:
            self.screen = Screen(sys.stderr, live=False)

    @property
    def is_planning(self) -> bool:
        return bool(self.coding and self.coding.is_planning)

    async def equip(self, *, is_chat: bool) -> None:
        """Make it a session of the coding agent."""
        from midstream._cli.chat.undo import checkpoints_here

        self.checkpoints, can_ask = checkpoints_here(), self.screen.can_ask
        self._stack.push_async_callback(self.checkpoints.aclose)
        self.coding = await self._stack.enter_async_context(
            open_coding_agent(
                self._settings, can_ask=can_ask, trusts=self._trusts if can_ask else None, is_chat=is_chat
            )
        )

    async def use(self, model: str | None) -> None:
        self.agent = await (self.coding.on(model) if self.coding else self._settings.connected_agent(model))

    def background_line(self) -> str:
        running = self.coding.background.running if self.coding else []
        commands = ", ".join(one_line(shlex.join(command.argv)) for command in running)
        return f"● In the background: {commands}" if running else ""

    async def turn(self, prompt: list[Part], typed: str) -> Code:
        """Run to the end. With no prompt, go on from where the history stops."""
        await self.saved.claim()
        view = RunView(
            self.screen, self.keyboard, verbose=self._settings.verbose, footer=self.background_line
        )
        steering = Steering(self.keyboard, view)
        agent = self.agent.with_options(hooks=[*self.agent.hooks, steering, *self._outputs(view)])
        approver = self.coding and Approver(
            view, self.coding.policy, is_there=self.screen.can_ask, fail_on_deny=self._settings.fail_on_deny
        )
        if approver:
            hooks = [approver, self.checkpoints.turn(self.saved.id, typed), *agent.hooks]
            agent = agent.with_options(hooks=hooks, approve=approver.approve, ask_human=approver.answer)
        enclosed, self.enclosed = self.enclosed, []
        run = await self.saved.run(
            agent, [*enclosed, *prompt], typed, self._schema, is_completion=not self.coding
        )
        try:
            async with self._attended(view, lambda: steering.stop(run)):
                reason = (await run).stop_reason
        finally:
            self.results.append(run.result)
        if approver and approver.denied and self._settings.fail_on_deny:
            warn(f"A call of {approver.denied} was denied, so the run has failed (--fail-on-deny).")
            return Code.DENIED
        if reason == "done":
            return Code.DONE
        if reason == "cancelled":
            warn("Interrupted.")
            return Code.INTERRUPTED
        warn(f"The run is unfinished: {_UNFINISHED.get(reason, reason)}.")
        return Code.UNFINISHED

    async def wait(self, status: str, work: Awaitable[T]) -> T:
        """Show that something other than a run is going on, and let Esc stop it."""
        task = asyncio.ensure_future(work)
        try:
            async with self._attended(RunView(self.screen, self.keyboard, status=status), task.cancel):
                return await task
        except asyncio.CancelledError:
            if (chat := asyncio.current_task()) and chat.cancelling():
                raise
            raise UsageError("Interrupted.") from None

    @asynccontextmanager
    async def _attended(self, view: RunView, stop: Callable[[], object]) -> AsyncIterator[None]:
        """Show some work, and take keys meanwhile: Esc or Ctrl-C calls `stop`."""
        listens = self.screen.can_ask and self.screen.is_live and self.coding is not None
        async with view.showing(takes_keys=listens):
            with on_signals(lambda _: stop(), "SIGINT"), self.keyboard.serving(stop, listens=listens):
                yield

    async def _trusts(self, file: McpFile) -> bool:
        self.screen.say(
            f"This project's {file.path.name} has MCP servers, which can do whatever you can:", "yellow"
        )
        for line in file.describe():
            self.screen.print(indented(Text(visible(line))))
        return await self.keyboard.confirm("Trust this file, and start them?", self.screen)

    def _outputs(self, view: RunView) -> list[Hook]:
        if self._settings.as_json:
            return [
                EventLines(self._stdout, self.saved.id),
                *([view] if self._settings.verbose else []),
            ]
        if self.screen.is_live:
            return [view]
        if self.coding or self._schema is not None:
            return [FinalAnswer(self._stdout, is_object=self._schema is not None), view]
        return [StreamedAnswer(self._stdout), view]
