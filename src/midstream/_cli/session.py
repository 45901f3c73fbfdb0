"""One conversation: each turn is a run, wired to the screen, the person and the disk."""

import sys
from dataclasses import dataclass, field
from typing import Any, TextIO

from midstream import Agent, Hook, Image, RunResult
from midstream._cli.approvals import NOBODY_TO_ANSWER, NOBODY_TO_APPROVE, Person
from midstream._cli.pipes import EventLines, FinalAnswer, StreamedAnswer
from midstream._cli.process import Code, on_signals, warn
from midstream._cli.saved import SavedChat
from midstream._cli.screen import Screen
from midstream._cli.transcript import Transcript
from midstream.gadgets import Workspace

_UNFINISHED = {
    "max_steps": "it used up its steps (--max-steps)",
    "max_cost": "it reached its budget (--max-cost)",
    "length": "the reply was cut off at the model's limit",
    "refusal": "the model refused",
}


@dataclass
class Session:
    agent: Agent
    workspace: Workspace
    saved: SavedChat
    stdout: TextIO
    schema: dict[str, Any] | None
    yes: bool
    as_json: bool
    verbose: bool
    always: set[str] = field(default_factory=set)
    results: list[RunResult[Any]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.screen = Screen(self.stdout, live=not self.as_json)
        if not self.screen.is_live:
            self.screen = Screen(sys.stderr, live=False)
        self.can_ask = sys.stdin is not None and sys.stdin.isatty() and self.screen.file.isatty()

    async def turn(self, prompt: list[str | Image]) -> Code:
        """Run to the end. With no prompt, go on from where the history stops."""
        transcript = Transcript(self.screen, verbose=self.verbose)
        person = Person(transcript, self.workspace, self.always)
        hooks: list[Hook] = [self.saved, person, *self._outputs(transcript)]
        agent = self.agent.with_options(
            hooks=hooks,
            approve=person.approve if self.can_ask and not self.yes else self._decide_alone,
            ask_human=person.answer if self.can_ask else lambda _: NOBODY_TO_ANSWER,
        )
        run = agent.run(prompt or None, history=self.saved.history, output=self.schema)
        try:
            async with transcript.showing():
                with on_signals(lambda _: run.cancel(), "SIGINT"):
                    reason = (await run).stop_reason
        finally:
            self.results.append(run.result)
        if reason == "done":
            return Code.DONE
        if reason == "cancelled":
            warn("Interrupted.")
            return Code.INTERRUPTED
        warn(f"The run is unfinished: {_UNFINISHED.get(reason, reason)}.")
        return Code.UNFINISHED

    async def _decide_alone(self, call: object) -> bool | str:
        return self.yes or NOBODY_TO_APPROVE

    def _outputs(self, transcript: Transcript) -> list[Hook]:
        if self.as_json:
            return [EventLines(self.stdout), *([transcript] if self.verbose else [])]
        if self.screen.is_live:
            return [transcript]
        if self.agent.gadgets or self.schema is not None:
            return [FinalAnswer(self.stdout, is_object=self.schema is not None), transcript]
        return [StreamedAnswer(self.stdout), transcript]
