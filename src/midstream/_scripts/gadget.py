"""`RunScript`. Only an agent that has scripts imports this.

A script is a call with children, which may begin before it has closed. It keeps its own calls in order.
"""

from __future__ import annotations

import asyncio
from collections.abc import Mapping, Sequence
from functools import partial

from midstream._core.errors import GadgetError, UsageError
from midstream._core.messages import GadgetResult
from midstream._engine.calls.job import Job
from midstream._engine.calls.scheduler import Scheduler
from midstream._engine.configure import StepConfig
from midstream._engine.plan import Handoff
from midstream._engine.reply import Reply
from midstream._engine.step import Submit
from midstream._gadget import Gadget
from midstream._gadget.gadget import WebSearch
from midstream._protocols.items import CallClosed, CallText
from midstream._scripts import functions, limits
from midstream._scripts.script import Script
from midstream._scripts.source import Source
from midstream._scripts.splitter import CodeReader


class RunScript(Gadget):
    def __init__(self, gadgets: Sequence[Gadget]) -> None:
        def run_script(code: str) -> str:
            raise GadgetError("A script runs only in a step of its agent.")

        self.functions = functions.by_python_name(
            g for g in gadgets if not isinstance(g, Handoff | WebSearch)
        )
        super().__init__(
            execute=run_script,
            name="RunScript",
            description=functions.description(self.functions),
            # It may come to call any of them, so its siblings are kept in order as if it had.
            exclusive=any(gadget.exclusive for gadget in self.functions.values()),
        )
        if any(gadget.name == self.name for gadget in gadgets):
            raise UsageError(f"scripts=True adds {self.name!r}. Rename your own: gadget(function, name=...).")

    def over(self, offered: Mapping[str, Gadget]) -> RunScript:
        """This gadget for a step that offers only some of the agent's."""
        kept = {name: gadget for name, gadget in self.functions.items() if gadget.name in offered}
        if len(kept) == len(self.functions):
            return self
        narrowed = self.with_options(description=functions.description(kept))
        narrowed.functions = kept
        return narrowed

    def signature(self, gadget: Gadget) -> str | None:
        name = next((name for name, own in self.functions.items() if own.name == gadget.name), None)
        return functions.signature(name, gadget) if name else None

    def in_step(self, config: StepConfig, scheduler: Scheduler, reply: Reply) -> Submit:
        offered = config.rules.gadgets
        if self.name not in offered:
            return scheduler.submit
        return _Scripts(self.over(offered), config, scheduler, reply).submit


class _Scripts:
    """The scripts of one reply."""

    def __init__(self, gadget: RunScript, config: StepConfig, scheduler: Scheduler, reply: Reply) -> None:
        self._gadget = gadget
        self._scheduler = scheduler
        self._reply = reply
        processes = asyncio.Semaphore(limits.SCRIPTS_AT_ONCE)
        self._new_script = partial(Script, gadget.name, gadget.functions, scheduler, processes)
        self._marker = config.profile.settings.markers.argument
        self._places: dict[str, int] = {}
        self._sources: dict[str, tuple[CodeReader, Source]] = {}
        self._early: dict[str, Script] = {}  # those that run while they are written
        if config.rules.eager and config.request.allow_calls and not config.rules.hooks.judges_scripts:
            reply.on_call_text = self._read

    def submit(self, job: Job, verdict: GadgetResult | None) -> None:
        """Take any closed call."""
        record = job.record
        self._sources.pop(record.call.invocation_id, None)
        if script := self._early.pop(record.call.invocation_id, None):
            script.close(record.call, verdict.text if verdict else "")
            return
        if record.call.gadget_name == self._gadget.name and not (record.result or record.refusal or verdict):
            job.body = self._new_script(record.call.invocation_id, Source(), job)
        self._scheduler.submit(job, verdict)

    def _read(self, id: str, piece: CallText) -> None:
        """Take a piece of any call, and start a script once it has a closed statement."""
        scheduler, place = self._scheduler, self._places.setdefault(id, len(self._places))
        if piece.call.name != self._gadget.name or piece.call.dependencies or scheduler.stopped_by:
            return
        reader, source = self._sources.get(id) or self._sources.setdefault(
            id, (CodeReader(self._marker), Source())
        )
        source.write(reader.feed(piece.text))
        if source.has_statement and place == len(scheduler.jobs):  # it is the next to be a job
            script = self._early[id] = self._new_script(id, source, None)
            self._reply.write_prose()
            script.cut_off = lambda: self._reply.take([CallClosed(piece.call, {"code": source.closed_code})])
            scheduler.submit(script.job)
