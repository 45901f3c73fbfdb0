"""One conversation: each turn is a run, wired to the screen, the person and the disk."""

import re
import sys
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any

from midstream import Agent, Gadget, Hook, MidstreamError, RunResult
from midstream._cli.agent.changes import RecordingWorkspace
from midstream._cli.agent.system_prompt import system_prompt_here
from midstream._cli.approval.approver import Approver
from midstream._cli.approval.rules import Rule, Rules, is_secret, names_a_secret
from midstream._cli.chat.mentions import Part, mentioned
from midstream._cli.chat.saved import SavedChat
from midstream._cli.display.keyboard import Keyboard
from midstream._cli.display.pipes import EventLines, FinalAnswer, StreamedAnswer
from midstream._cli.display.run_view import RunView
from midstream._cli.display.screen import Screen
from midstream._cli.process.lifecycle import Code, on_signals, warn
from midstream._cli.settings import Settings, is_embedded
from midstream.gadgets import AskUser

# A message may begin with a path, such as /etc/hosts.
COMMAND = re.compile(r"(/\w+(?= |\Z)|!(?= *\S)) *(.*)", re.DOTALL)

_PAGE_CHARACTERS, _EMBEDDED_PAGE_CHARACTERS = 16_000, 6_000
_UNFINISHED = {
    "max_steps": "it used up its steps (--max-steps)",
    "max_cost": "it reached its budget (--max-cost)",
    "length": "the reply was cut off at the model's limit",
    "refusal": "the model refused",
}


class Session:
    agent: Agent

    def __init__(self, settings: Settings, schema: dict[str, Any] | None) -> None:
        self.settings, self._schema, self._stdout = settings, schema, sys.stdout
        self.saved, self.rules, self.keyboard = SavedChat(), Rules(), Keyboard()
        self.results: list[RunResult[Any]] = []
        self._gadgets: list[Gadget] = []
        self.screen = Screen(sys.stdout, live=not settings.as_json)
        if not self.screen.is_live:
            self.screen = Screen(sys.stderr, live=False)
        self.can_ask = sys.stdin is not None and sys.stdin.isatty() and self.screen.file.isatty()
        self._guards_secrets = self.can_ask and not settings.yes
        self.workspace = RecordingWorkspace(
            sandbox=settings.sandbox,
            network=settings.network,
            is_secret=is_secret if self._guards_secrets else None,
        )

    def equip(self, gadgets: Sequence[Gadget]) -> None:
        """Take these gadgets, with every call that a rule could stop sent for approval."""
        if self.can_ask and all(gadget.name != AskUser.name for gadget in gadgets):
            gadgets = [*gadgets, AskUser]
        self.rules = Rules.of(self.settings, gadgets)
        denied = {rule.gadget for rule in self.rules.denied}

        def guarded(gadget: Gadget) -> Gadget:
            if gadget.name in denied:
                return gadget.with_options(needs_approval=True)
            if self._guards_secrets and gadget in (self.workspace.ReadFile, self.workspace.SearchFiles):
                return gadget.with_options(needs_approval=names_a_secret)
            return gadget

        # The provider runs a search unasked, so the only way to deny one is not to offer it.
        self._gadgets = [guarded(gadget) for gadget in gadgets if gadget.name not in denied & {"WebSearch"}]

    async def agent_on(self, model: str | None) -> Agent:
        agent = await self.settings.connected_agent(model)
        if not self._gadgets:
            return agent
        system = system_prompt_here(self.settings.system, is_embedded=is_embedded(agent))
        # The default embedded model chooses worse among more gadgets, and reads each one slowly.
        gadgets = [g for g in self._gadgets if agent.model != "local" or g.name != "SearchFiles"]
        scripts = self.settings.scripts and Rule("RunScript") not in self.rules.denied
        return agent.with_options(gadgets=gadgets, system_prompt=system, scripts=scripts)

    async def turn(self, prompt: list[Part]) -> Code:
        """Run to the end. With no prompt, go on from where the history stops."""
        self.saved.model = str(self.agent.model)
        self.workspace.page_size = _EMBEDDED_PAGE_CHARACTERS if is_embedded(self.agent) else _PAGE_CHARACTERS
        view = RunView(self.screen, self.keyboard, verbose=self.settings.verbose)
        approver = Approver(view, self.workspace, self.rules, self.settings, is_there=self.can_ask)
        hooks: list[Hook] = [self.saved, approver, *self._outputs(view)]
        agent = self.agent.with_options(hooks=hooks, approve=approver.approve, ask_human=approver.answer)
        run = agent.run(prompt or None, history=self.saved.history, output=self._schema)

        def send(line: str) -> bool:
            if COMMAND.fullmatch(line):
                return False
            try:
                run.send([*mentioned(line).values(), line])
            except MidstreamError:  # the run has ended, or a file is bad: the chat takes the line up
                return False
            view.unread.append(line)
            return True

        try:
            async with self.attended(view, send, run.cancel):
                reason = (await run).stop_reason
        finally:
            self.results.append(run.result)
        if self.settings.fail_on_deny and approver.denied:
            warn(
                f"A call of {approver.denied.gadget_name} was denied, so the run has failed (--fail-on-deny)."
            )
            return Code.DENIED
        if reason == "done":
            return Code.DONE
        if reason == "cancelled":
            warn("Interrupted.")
            return Code.INTERRUPTED
        warn(f"The run is unfinished: {_UNFINISHED.get(reason, reason)}.")
        return Code.UNFINISHED

    @asynccontextmanager
    async def attended(
        self, view: RunView, send: Callable[[str], bool], stop: Callable[[], object]
    ) -> AsyncIterator[None]:
        """Show some work, and take keys meanwhile: a line goes to `send`, and Esc or Ctrl-C calls `stop`."""
        listens = self.can_ask and self.screen.is_live and bool(self._gadgets)
        async with view.showing(takes_keys=listens):
            with on_signals(lambda _: stop(), "SIGINT"), self.keyboard.serving(send, stop, listens=listens):
                yield

    def _outputs(self, view: RunView) -> list[Hook]:
        if self.settings.as_json:
            return [EventLines(self._stdout), *([view] if self.settings.verbose else [])]
        if self.screen.is_live:
            return [view]
        if self.agent.gadgets or self._schema is not None:
            return [FinalAnswer(self._stdout, is_object=self._schema is not None), view]
        return [StreamedAnswer(self._stdout), view]
