"""Asking the person at the terminal: for an approval, or for the answer to a model's question."""

import asyncio
import re
import sys
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

from rich.text import Text

from midstream import Event, GadgetCall, GadgetError, GadgetResult, Hook, Request, Run
from midstream._cli.calls import proposal
from midstream._cli.text import visible
from midstream._cli.transcript import Transcript
from midstream.gadgets import Workspace

NOBODY_TO_APPROVE = "there is no terminal to ask on, and --yes was not given. Go on without it."
NOBODY_TO_ANSWER = "Nobody is there to answer. Go on with your best judgement."

_HOW_TO_ANSWER = "Type y, a, n, or n and a reason."
_ANSWER = re.compile(
    r"\s*(?:(?P<yes>y|yes)|(?P<always>a|always)|no?(?:[\s,:]+(?P<reason>.*))?)\s*", re.I | re.S
)


class _Stop(Exception):
    """Ctrl-C or Ctrl-D at a prompt."""


class Person(Hook):
    """Asks one thing at a time, for one run. `always` holds what has been allowed for the whole chat."""

    def __init__(self, transcript: Transcript, workspace: Workspace, always: set[str]) -> None:
        self._transcript = transcript
        self._workspace = workspace
        self._always = always
        self._floor = asyncio.Lock()
        self._unsettled: dict[str, tuple[GadgetCall, asyncio.Event]] = {}
        self._bound_to_fail: dict[str, str] = {}

    def around(self, work: Run[Any] | Request | GadgetCall) -> nullcontext[None]:
        if isinstance(work, Run):
            self._stop: Callable[[], None] = work.cancel
            self._exclusive = {gadget.name for gadget in work.agent.gadgets if gadget.exclusive}
            own = [gadget.execute for gadget in self._workspace]
            self._built_in = {gadget.name for gadget in work.agent.gadgets if gadget.execute in own}
        return nullcontext()

    def on_event(self, event: Event) -> None:
        if event.type == "gadget_call":
            self._unsettled[event.call.invocation_id] = event.call, asyncio.Event()
        elif event.type == "gadget_result" and event.result.invocation_id in self._unsettled:
            self._unsettled.pop(event.result.invocation_id)[1].set()

    def after_call(self, result: GadgetResult) -> GadgetResult | None:
        """A change that could not even be previewed has failed. Nobody denied it."""
        if problem := self._bound_to_fail.pop(result.invocation_id, None):
            call = GadgetCall(result.gadget_name, result.parameters, result.invocation_id)
            return call.outcome("error", problem)
        return None

    async def approve(self, call: GadgetCall) -> bool | str:
        is_ours = call.invocation_id in self._unsettled  # and not a sub-agent's
        if is_ours:
            await self._turn_of(call)
        built_in = is_ours and call.gadget_name in self._built_in
        scope = call.gadget_name
        if built_in and "argv" in call.parameters:
            scope += f" {call.parameters['argv'][0]}"
        async with self._floor:
            if scope in self._always:
                return True
            try:
                diff = await asyncio.to_thread(self._workspace.preview, call) if built_in else None
            except GadgetError as error:
                self._bound_to_fail[call.invocation_id] = str(error)
                return False
            with self._transcript.paused(proposal(call, diff)):
                return await self._decide(scope)

    async def answer(self, question: str) -> str:
        async with self._floor:
            with self._transcript.paused(Text.assemble(("? ", "yellow"), (visible(question), "bold"))):
                return await self._read("  Answer: ") or "(no answer)"

    async def _turn_of(self, call: GadgetCall) -> None:
        """Wait for the calls that must run first, or a diff could be of a file that is about to change."""
        for earlier, settled in list(self._unsettled.values()):
            if earlier.invocation_id == call.invocation_id:
                return
            if self._exclusive & {earlier.gadget_name, call.gadget_name}:
                await settled.wait()

    async def _decide(self, scope: str) -> bool | str:
        choices = f"  (y)es · (n)o [reason] · (a)lways allow {visible(scope)}"
        self._transcript.screen.print(Text(choices.replace("\n", r"\n"), "dim"))
        answer = _ANSWER.fullmatch(await self._read("  Allow? ", accepts=_ANSWER.fullmatch))
        assert answer
        if answer["always"]:
            self._always.add(scope)
        return bool(answer["yes"] or answer["always"]) or answer["reason"] or False

    async def _read(self, label: str, accepts: Callable[[str], object] = lambda _: True) -> str:
        from prompt_toolkit import PromptSession
        from prompt_toolkit.input.typeahead import clear_typeahead
        from prompt_toolkit.output import create_output
        from prompt_toolkit.validation import Validator

        session: PromptSession[str] = PromptSession(
            label,
            output=create_output(self._transcript.screen.file),
            validator=Validator.from_callable(lambda text: bool(accepts(text)), _HOW_TO_ANSWER, True),
            validate_while_typing=False,
            interrupt_exception=_Stop,
            eof_exception=_Stop,
        )
        # Keys that were typed before the request could be seen are no answer to it.
        clear_typeahead(session.input)
        if sys.platform != "win32":
            import termios

            termios.tcflush(sys.stdin, termios.TCIFLUSH)
        try:
            return await session.prompt_async(handle_sigint=False, set_exception_handler=False)
        except _Stop:
            self._stop()
            raise asyncio.CancelledError from None
