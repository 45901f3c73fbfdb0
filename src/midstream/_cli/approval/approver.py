"""Asking the person at the terminal: for an approval, or for the answer to a model's question."""

import asyncio
import re
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from rich.text import Text

from midstream import Event, GadgetCall, GadgetError, GadgetResult, Hook, Request, Run
from midstream._cli.approval.policy import Policy, Question
from midstream._cli.display.calls import indented, is_foldable, proposal, script_of
from midstream._cli.display.run_view import RunView
from midstream._cli.text import visible
from midstream.gadgets import AskUser

_NOBODY_TO_APPROVE = "there is no terminal to ask on, and {}. Go on without it."
_NOBODY_TO_ANSWER = "Nobody is there to answer. Go on with your best judgement."

# The "no" of "no, use tabs" is the answer, and that of "no need for it" is part of the reason.
_ANSWER = re.compile(
    r"(?P<yes>y|yes)|(?P<always>a|always)|(?P<view>v|view)"
    r"|(?:no?(?:\s*[,:;.!]+\s*|\Z)|n\s+|(?=(?:no|not|nope)\b))(?P<reason>.*)",
    re.IGNORECASE | re.DOTALL,
)


class Approver(Hook):
    """Asks about the calls that the policy leaves to a person, one at a time."""

    _judges_scripts = False

    def __init__(self, view: RunView, policy: Policy, *, is_there: bool, fail_on_deny: bool) -> None:
        self.denied: str | None = None  # the gadget of the first call that was
        self._view, self._policy = view, policy
        self._is_there, self._fail_on_deny = is_there, fail_on_deny
        self._floor = asyncio.Lock()
        self._unsettled: dict[str, tuple[GadgetCall, asyncio.Event]] = {}
        self._bound_to_fail: dict[str, str] = {}
        self._askers: dict[str, str] = {}  # the gadget of each question

    def around(self, work: Run[Any] | Request | GadgetCall) -> nullcontext[None]:
        if isinstance(work, Run):
            self._stop: Callable[[], None] = work.cancel
            self._exclusive = {gadget.name for gadget in work.agent.gadgets if gadget.exclusive}
        return nullcontext()

    def on_event(self, event: Event) -> None:
        if event.type == "gadget_call":
            self._unsettled[event.call.invocation_id] = event.call, asyncio.Event()
        elif event.type == "human_input_required":
            self._askers[event.question] = event.call.gadget_name
        elif event.type == "gadget_result" and event.result.invocation_id in self._unsettled:
            self._unsettled.pop(event.result.invocation_id)[1].set()
            if self._fail_on_deny and self.denied:
                self._stop()

    def before_call(self, call: GadgetCall) -> GadgetResult | None:
        is_in_vain = call.gadget_name == AskUser.name and not self._is_there
        return call.outcome("ok", _NOBODY_TO_ANSWER) if is_in_vain else None

    def after_call(self, result: GadgetResult) -> GadgetResult | None:
        # A change that could not even be previewed has failed. Nobody denied it.
        if problem := self._bound_to_fail.pop(result.invocation_id, None):
            call = GadgetCall(result.gadget_name, result.parameters, result.invocation_id)
            return call.outcome("error", problem)
        if result.status == "denied":
            self.denied = self.denied or result.gadget_name
        return (
            result.with_text("(no answer)")
            if result.gadget_name == AskUser.name and not result.text
            else None
        )

    async def approve(self, call: GadgetCall) -> bool | str:
        try:
            return await self._verdict(call)
        except GadgetError as error:
            self._bound_to_fail[call.invocation_id] = str(error)
            return False

    async def answer(self, question: str) -> str | None:
        """The asker is named, since an MCP server's form must not pass for the model's question."""
        if not self._is_there:
            return None
        asker = "" if (name := self._askers.get(question)) in (None, AskUser.name) else f"{name} asks: "
        request = Text.assemble(("? ", "yellow"), visible(asker), (visible(question), "bold"))
        async with self._floor, self._view.paused(request):
            return (await self._view.keyboard.ask("  Answer: ", self._view.screen)).strip()

    async def _verdict(self, call: GadgetCall) -> bool | str:
        policy = self._policy
        is_ours = call.invocation_id in self._unsettled  # and not a sub-agent's
        if is_ours:
            await self._turn_of(call)
        is_built_in = is_ours and policy.is_built_in(call)
        async with self._floor:  # an "always" for an earlier call may cover this one
            question = policy.question(call, is_built_in=is_built_in)
            if question is None:
                return True
            if not self._is_there:
                return _NOBODY_TO_APPROVE.format(question.instead)
            diff = await asyncio.to_thread(policy.workspace.preview, call) if is_built_in else None
            return await self._decide(call, diff, question)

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

    async def _decide(self, call: GadgetCall, diff: str | None, question: Question) -> bool | str:
        always = question.always
        is_folded = is_foldable(diff) and not self._view.verbose
        while True:
            async with self._view.paused(proposal(call, diff, is_folded=is_folded)):
                choices = ["(y)es", "(n)o [reason]", *["(v)iew all"] * is_folded]
                if always:
                    choices.append(f"(a)lways allow {visible(str(always))}".replace("\n", r"\n"))
                if question.warning:
                    self._view.screen.print(indented(Text(visible(question.warning), "yellow")))
                self._view.screen.print(indented(Text(" · ".join(choices), "dim")))
                answer = await self._answer()
            if answer["always"] and always:
                self._policy.always.add(always)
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
