"""Making a call ready to run: the hooks, its parameters, and a person's decision."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

from pydantic_core import to_jsonable_python

from midstream._core.awaiting import awaited
from midstream._core.events import request_for
from midstream._core.history import Wait
from midstream._core.messages import GadgetCall, GadgetResult
from midstream._engine.calls.scope import CallRules, RunScope
from midstream._engine.state.accounts import with_edit_noted
from midstream._engine.state.answers import Answer
from midstream._engine.state.entries import Held
from midstream._engine.state.records import CallRecord
from midstream._engine.state.state import State
from midstream._gadget import Gadget
from midstream._gadget.invocation import error_text, logger, with_deps


class Ready(NamedTuple):
    call: GadgetCall
    gadget: Gadget
    keywords: dict[str, Any]


class MustWait(Exception):
    """Ends the task of a call that cannot go on in this run."""


class Settled(Exception):
    """Ends the preparing of a call that will not run."""

    def __init__(self, result: GadgetResult) -> None:
        self.result = result


class Approvals:
    """For the calls that `state` has."""

    def __init__(self, run: RunScope, rules: CallRules, state: State) -> None:
        self._run = run
        self._rules = rules
        self._state = state

    async def validated(self, call: GadgetCall, gadget: Gadget, *, hooks: bool) -> Ready:
        if hooks and self._rules.hooks.sees_calls_first:
            changed = await self._rules.hooks.before_call(call)
            if isinstance(changed, GadgetResult):
                raise Settled(changed)
            call = changed
        try:
            return Ready(call, gadget, await gadget._validated(call.parameters))
        except ValueError as error:
            raise Settled(call.outcome("error", str(error))) from None

    async def approved(self, record: CallRecord, ready: Ready, *, early: bool) -> Ready:
        """The call as it may run. If this is `early`, a predicate that fails is asked again at its turn."""
        call, gadget = ready.call, ready.gadget
        needed = record.wait == "approval" if record.prepared else gadget.needs_approval
        if callable(needed):
            try:
                # A predicate sees the parameters as they will be used: converted, and with their defaults.
                parameters = to_jsonable_python(ready.keywords, fallback=str)
                needed = bool(await awaited(with_deps(needed, self._run.deps)(parameters)))
            except Exception as error:
                if early:
                    return ready
                logger.exception("The needs_approval predicate of %s raised", call.gadget_name)
                text = f"Not run: the check for whether it needs approval failed ({error_text(error)})."
                raise Settled(replace(call.outcome("error", text), unexpected=True)) from None
        if not needed:
            return ready
        answer = await self._answer(record, "approval", call)
        if not answer.ok:
            raise Settled(_denied(call, answer))
        if edited := answer.parameters is not None and answer.parameters != call.parameters:
            changed = replace(call, parameters=gadget._respell(answer.parameters or {}))
            try:
                ready = await self.validated(changed, gadget, hooks=True)
            except Settled as settled:
                raise Settled(with_edit_noted(settled.result)) from None
        self._hold(record, "approved", ready.call, edited=edited)
        return ready

    async def outcome_from_outside(self, record: CallRecord, wait: Wait, call: GadgetCall) -> Answer:
        """The answer to a question, or the result of a call that someone else runs."""
        answer = await self._answer(record, wait, call)
        if answer.to != wait:  # nobody answered, and the run may not pause
            raise Settled(_denied(call, answer))
        return answer

    async def _answer(self, record: CallRecord, wait: Wait, call: GadgetCall) -> Answer:
        if record.answer and record.answer.to == wait:
            return record.answer
        if answer := await self._run.ask(request_for(wait, call), self._rules):
            return answer
        if record.wait != wait or record.kind:
            self._hold(record, wait, call)
        raise MustWait

    def _hold(self, record: CallRecord, wait: Wait, call: GadgetCall, *, edited: bool = False) -> None:
        self._run.log.write(
            Held(record.call.invocation_id, wait, record.changes_in(call), edited), self._state
        )


def _denied(call: GadgetCall, answer: Answer) -> GadgetResult:
    return call.outcome("denied", f"The user denied this call{f': {answer.text}' if answer.text else '.'}")
