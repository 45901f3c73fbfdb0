"""Asking the person at the terminal: for an approval, or for the answer to a model's question."""

import asyncio
import re
from collections.abc import Callable
from contextlib import nullcontext, suppress
from typing import Any

from rich.text import Text

from midstream import Event, GadgetCall, GadgetError, GadgetResult, Hook, Request, Run
from midstream._cli.agent.changes import RecordingWorkspace
from midstream._cli.approval.rules import SECRET_WARNING, Rule, Rules, caution, offer, path_of
from midstream._cli.display.calls import indented, is_foldable, proposal, script_of
from midstream._cli.display.run_view import RunView
from midstream._cli.settings import Settings
from midstream._cli.text import visible

_NOBODY_TO_APPROVE = (
    "there is no terminal to ask on, and neither --yes nor --allow covers it. Go on without it."
)
_NOBODY_TO_ANSWER = "Nobody is there to answer. Go on with your best judgement."

_UNSEEN_CHANGE = "This file has changed since the model read it."
# The "no" of "no, use tabs" is the answer, and that of "no need for it" is part of the reason.
_ANSWER = re.compile(
    r"(?P<yes>y|yes)|(?P<always>a|always)|(?P<view>v|view)"
    r"|(?:no?(?:\s*[,:;.!]+\s*|\Z)|n\s+|(?=(?:no|not|nope)\b))(?P<reason>.*)",
    re.IGNORECASE | re.DOTALL,
)


class Approver(Hook):
    """Decides a run's calls by the rules, or else asks, one at a time."""

    def __init__(
        self,
        view: RunView,
        workspace: RecordingWorkspace,
        rules: Rules,
        settings: Settings,
        *,
        is_there: bool,
    ) -> None:
        self.denied: GadgetCall | None = None
        self._view, self._workspace, self._rules = view, workspace, rules
        self._settings, self._is_there = settings, is_there
        self._floor = asyncio.Lock()
        self._unsettled: dict[str, tuple[GadgetCall, asyncio.Event]] = {}
        self._bound_to_fail: dict[str, str] = {}

    def around(self, work: Run[Any] | Request | GadgetCall) -> nullcontext[None]:
        if isinstance(work, Run):
            self._stop: Callable[[], None] = work.cancel
            self._exclusive = {gadget.name for gadget in work.agent.gadgets if gadget.exclusive}
            own = [gadget.execute for gadget in (*self._workspace, self._workspace.SearchFiles)]
            self._built_in = {gadget.name for gadget in work.agent.gadgets if gadget.execute in own}
        return nullcontext()

    def on_event(self, event: Event) -> None:
        if event.type == "gadget_call":
            self._unsettled[event.call.invocation_id] = event.call, asyncio.Event()
        elif event.type == "gadget_result" and event.result.invocation_id in self._unsettled:
            self._unsettled.pop(event.result.invocation_id)[1].set()
            if self._settings.fail_on_deny and self.denied:
                self._stop()

    def after_call(self, result: GadgetResult) -> GadgetResult | None:
        if result.status == "ok" and result.gadget_name in ("ReadFile", "WriteFile"):
            self._workspace.note_known(path_of(result.parameters))
        # A change that could not even be previewed has failed. Nobody denied it.
        if problem := self._bound_to_fail.pop(result.invocation_id, None):
            call = GadgetCall(result.gadget_name, result.parameters, result.invocation_id)
            return call.outcome("error", problem)
        return None

    async def approve(self, call: GadgetCall) -> bool | str:
        try:
            verdict = await self._verdict(call)
        except GadgetError as error:
            self._bound_to_fail[call.invocation_id] = str(error)
            return False
        if verdict is not True:
            self.denied = self.denied or call
        return verdict

    async def answer(self, question: str) -> str:
        if not self._is_there:
            return _NOBODY_TO_ANSWER
        request = Text.assemble(("? ", "yellow"), (visible(question), "bold"))
        async with self._floor, self._view.paused(request):
            line = await self._view.keyboard.ask("  Answer: ", self._view.screen)
        return line.strip() or "(no answer)"

    async def _verdict(self, call: GadgetCall) -> bool | str:
        if rule := next((rule for rule in self._rules.denied if rule.denies(call)), None):
            return f"their rules forbid {rule}. Go on without it."
        if self._settings.yes:
            return True
        is_ours = call.invocation_id in self._unsettled  # and not a sub-agent's
        if is_ours:
            await self._turn_of(call)
        built_in = is_ours and call.gadget_name in self._built_in
        diff = None
        async with self._floor:
            warning = self._warning(call) if built_in else None
            is_confined = built_in and self._workspace.sandbox
            if not warning and (is_confined or self._rules.allow(call, is_built_in=built_in)):
                return True
            if not self._is_there:
                return _NOBODY_TO_APPROVE
            # The error of an edit quotes its file, so that of a secret one waits for approval.
            with suppress(GadgetError) if warning == SECRET_WARNING else nullcontext():
                diff = await asyncio.to_thread(self._workspace.preview, call) if built_in else None
            return await self._decide(call, diff, warning or offer(call, is_built_in=built_in))

    def _warning(self, call: GadgetCall) -> str | None:
        if call.gadget_name == "RunCommand" and self._workspace.sandbox:
            return None
        may_overwrite = self._is_there and call.gadget_name == "WriteFile"
        is_stale = may_overwrite and self._workspace.has_unseen_change(path_of(call.parameters))
        return caution(call, on_terminal=self._is_there) or (_UNSEEN_CHANGE if is_stale else None)

    async def _turn_of(self, call: GadgetCall) -> None:
        """Wait for the calls that must run first, or a diff could be of a file that is about to change."""
        script = script_of(call.invocation_id)
        for earlier, settled in list(self._unsettled.values()):
            if earlier.invocation_id == call.invocation_id:
                return
            # Calls outside its script may be waiting for the script, which waits for this call.
            is_peer = not script or script == script_of(earlier.invocation_id)
            if is_peer and self._exclusive & {earlier.gadget_name, call.gadget_name}:
                await settled.wait()

    async def _decide(self, call: GadgetCall, diff: str | None, always: Rule | str) -> bool | str:
        """`always` is the rule that the person may add, or the reason why there is none."""
        is_folded = is_foldable(diff) and not self._view.verbose
        while True:
            async with self._view.paused(proposal(call, diff, is_folded=is_folded)):
                choices = ["(y)es", "(n)o [reason]", *["(v)iew all"] * is_folded]
                if isinstance(always, Rule):
                    choices.append(f"(a)lways allow {visible(str(always))}".replace("\n", r"\n"))
                else:
                    self._view.screen.print(indented(Text(always, "yellow")))
                self._view.screen.print(indented(Text(" · ".join(choices), "dim")))
                answer = await self._answer()
            if answer["always"] and isinstance(always, Rule):
                self._rules.always.append(always)
            if not answer["view"]:
                return bool(answer["yes"] or answer["always"]) or answer["reason"] or False
            is_folded = False

    async def _answer(self) -> re.Match[str]:
        """A sentence that is no answer is a message: it may have been begun before the request was seen."""
        keyboard, screen = self._view.keyboard, self._view.screen
        while True:
            line = await keyboard.ask("  Allow? ", screen)
            if answer := _ANSWER.fullmatch(line.strip()):
                return answer
            if " " in line.strip():
                keyboard.submit(line)
                screen.print(indented(Text("That goes to the model as a message.", "dim")))
            screen.print(indented(Text("Type y, a, n, or n and a reason.", "dim")))
