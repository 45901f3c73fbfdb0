"""One script as it runs: its calls go to a scheduler of its own, and a replay reads them from the log."""

from __future__ import annotations

import asyncio
import json
import secrets
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from datetime import UTC, datetime
from typing import Any

from pydantic_core import to_json

from midstream._core.messages import GadgetCall, GadgetResult, Status
from midstream._engine.calls.job import Job
from midstream._engine.calls.scheduler import Scheduler
from midstream._engine.context.excerpts import excerpt
from midstream._engine.state.accounts import account_of
from midstream._engine.state.entries import Grew, Refused, Wrote
from midstream._engine.state.stops import RUN_STOPPED, interrupted
from midstream._gadget import Gadget
from midstream._scripts import limits
from midstream._scripts.execution import CallFailed, Execution
from midstream._scripts.interpreter import ScriptError
from midstream._scripts.source import Source

_LONGEST_ERROR = 2_000


class _Halted(Exception):
    """The script can get no further: it was stopped, or a call of it must wait."""


class Script:
    """Without a `job`, it is still being written. Its calls go by their numbers, "1" and on."""

    def __init__(
        self,
        name: str,
        functions: Mapping[str, Gadget],
        outer: Scheduler,
        processes: asyncio.Semaphore,
        id: str,
        source: Source,
        job: Job | None,
    ) -> None:
        self.cut_off: Callable[[], None] | None = None  # while it is being written: makes a call of it
        self._id = id
        self._source = source
        self._processes = processes
        self._log = outer.run.log
        if not (job and job.record.own_child):
            beginning = name, datetime.now(UTC), secrets.randbits(48)
            self._log.write(Grew(id, code=source.newly_closed(), beginning=beginning))
        self._state = state = outer.state.at(id)
        assert state.script
        assert state.step
        assert outer.state.step
        self._record, self._calls = state.script, state.step.calls
        self.job = job or Job(outer.state.step.record(id), self)
        self._scheduler = outer.within(self.job, state)
        self._scheduler.on_result = self._count
        self._execution = Execution(functions, self, self._record.clock, self._record.seed)
        self._stopped_by = None if self._record.is_whole else "the reply broke off"
        self._is_whole = self._record.is_whole
        self._made = 0
        self._result_characters = sum(len(r.result.text) for r in self._calls.values() if r.result)

    def close(self, call: GadgetCall, problem: str = "") -> None:
        code = call.parameters.get("code")
        if problem or not self._source.is_start_of(code):
            why = f"its call turned out to be malformed. {problem}".strip(". ")
            self._stopped_by = self._stopped_by or why
            self._log.write(Refused(self._id, "error", f"Not run to its end: {why}."))
        if self.cut_off and self._stopped_by:
            code, self._is_whole = None, False
        self.cut_off = None
        self._source.end(code)

    def stop(self, why: str, *, running_too: bool) -> None:
        """It starts no more calls, and what has not closed of it never runs."""
        self._stopped_by = self._stopped_by or why
        self._scheduler.interrupt(why, running_too=running_too)
        if self.cut_off:
            self.cut_off()

    async def run(self, call: GadgetCall) -> GadgetResult | None:
        if not (self.cut_off or self._source.ended.is_set()):
            self.close(call)
        for record in [record for record in self._calls.values() if not record.result]:
            self._scheduler.submit(Job(record))  # an earlier run left it open, and its turn had come then
        started, ending = time.perf_counter(), None
        try:
            ending = await self._execute()
            if isinstance(ending, _Halted) and await self._is_held():
                return None
            self._scheduler.interrupt(self._stopped_by or "the script failed", running_too=False)
            await self._scheduler.drain()
            await self._source.ended.wait()
        except asyncio.CancelledError:
            ending = _Halted()
            self._scheduler.interrupt(self._stopped_by or RUN_STOPPED, running_too=False)
            with suppress(asyncio.CancelledError):
                await self._scheduler.drain()
        finally:
            self._log_progress()
        return replace(self._outcome(ending), seconds=time.perf_counter() - started)

    # The next five are `Calls`, as the execution sees them.

    @property
    def is_replaying(self) -> bool:
        return self._made < len(self._calls)

    def start(self, gadget_name: str, parameters: dict[str, Any]) -> str:
        call = GadgetCall(gadget_name, parameters, number := str(self._made + 1))
        if self.is_replaying:
            if number not in self._calls or self._calls[number].call != call:
                raise ScriptError("After its pause, the script did not make the same calls as before.")
        elif self._stopped_by:
            raise _Halted
        elif self._made >= limits.MAX_CALLS:
            raise ScriptError(f"A script may make {limits.MAX_CALLS:,} calls.")
        else:
            self._check_results()
            self._log_progress()
            self._log.write(Wrote((call,)), self._state)
            self._scheduler.submit(Job(self._calls[number]))
        self._made += 1
        return number

    def has_ended(self, number: str) -> bool:
        return self._calls[number].result is not None

    async def value(self, number: str) -> Any:
        if job := self._scheduler.jobs.get(number):
            await job.decided()
        self._check_results()
        record = self._calls[number]
        if not (result := record.result):
            raise _Halted
        if result.status == "interrupted":  # not to be caught and tried again, since it may have been done
            self._stopped_by = self._stopped_by or f"a call of {result.gadget_name} was interrupted"
            raise _Halted
        if result.status != "ok":
            raise CallFailed(f"{result.gadget_name} failed: {result.text}")
        return json.loads(result.text) if record.is_json else result.text

    def stored_values(self) -> Iterator[str]:
        for number in range(self._made + 1, len(self._calls) + 1):
            result = self._calls[str(number)].json_result if str(number) in self._calls else None
            if not (result and result.status == "ok"):
                break
            yield result.text

    async def _execute(self) -> Exception | None:
        try:
            async with self._processes:
                await self._execution.run(self._source)
        except (ScriptError, _Halted) as ending:
            return ending
        return None

    async def _is_held(self) -> bool:
        """Once it is whole and none of its calls is running, unless it has been stopped by then."""
        if not self._stopped_by:
            await self._source.ended.wait()
        for job in list(self._scheduler.jobs.values()):
            if not self._stopped_by:
                await job.decided()
        return not self._stopped_by

    def _log_progress(self) -> None:
        """Code is in the log before a call that it makes, so that a crash cannot hide it."""
        code, line = self._source.newly_closed() if self.cut_off else "", self._execution.line
        if code or line > self._record.line:
            self._log.write(Grew(self._id, line, code))

    def _count(self, result: GadgetResult) -> None:
        """As each result comes, since the reads of a `gather` all run before the script takes one."""
        self._result_characters += len(result.text)
        if self._result_characters > limits.MAX_RESULT_CHARACTERS and not self._scheduler.stopped_by:
            self._scheduler.interrupt("the script's results were too large", running_too=False)

    def _check_results(self) -> None:
        if self._result_characters > limits.MAX_RESULT_CHARACTERS:
            raise ScriptError(f"Its calls gave more than {limits.MAX_RESULT_CHARACTERS:,} characters in all.")

    def _outcome(self, ending: Exception | None) -> GadgetResult:
        """What it printed, how it ended, and the pictures and documents that its calls gave."""
        record, lines = self.job.record, [self._execution.output.removesuffix("\n")]
        status: Status = "ok"
        if isinstance(ending, ScriptError):
            status = "error"
            lines.append(
                f"Line {ending.line or self._execution.line}: {excerpt(str(ending), _LONGEST_ERROR)}"
            )
        elif ending or not self._is_whole:
            status = "interrupted"
            lines.append(interrupted(replace(record, refusal=None), self._stopped_by or RUN_STOPPED).text)
        else:
            self.job.closing_words = self._state.closing_words
            if not self._execution.output:
                lines += ["It ended, and printed nothing.", account_of(record) or "It made no calls."]
        edited = (inner.prepared for inner in self._calls.values() if inner.edited and inner.prepared)
        lines += (
            f"[The user changed a call to {c.gadget_name} {to_json(c.parameters).decode()}]" for c in edited
        )
        media = [item for inner in self._calls.values() if inner.result for item in inner.result.attachments]
        if len(media) > limits.MAX_ATTACHMENTS:
            lines.append(f"[Only the first {limits.MAX_ATTACHMENTS} of {len(media)} are attached.]")
        outcome = (record.prepared or record.call).outcome(status, "\n".join(filter(None, lines)))
        attachments = tuple(media[: limits.MAX_ATTACHMENTS])
        return replace(outcome, attachments=attachments, unexpected=self._record.unexpected)
