"""Runs a script's statements in order, and decides when each of its calls starts.

Calls start in the order in which they were made, and their values come back in that order, however long each
takes. So a script that is given the same outcomes makes the same calls, which is what lets it be replayed.
"""

from __future__ import annotations

import ast
import asyncio
import re
import time
from collections import OrderedDict, deque
from collections.abc import AsyncIterable, Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from itertools import islice
from typing import Any, NamedTuple, Protocol

import pydantic_monty as monty

from midstream._gadget import Gadget
from midstream._parsing.json_values import parse_json
from midstream._scripts import functions, limits, processes, syntax
from midstream._scripts.advice import explained
from midstream._scripts.analysis import Analysis, Read, forgotten_await
from midstream._scripts.interpreter import Complete, Interpreter, ScriptError
from midstream._scripts.rewriting import Rewriter
from midstream._scripts.splitter import Statement

# Monty passes a call of an undefined name to the host, but only from the script's own module.
_PRELUDE = """\
import _script_calls
_script_value = None
async def _script_ask(name, text, answered):
    return await _script_host(name, text, answered)
_script_calls.host.update(
    call=_script_ask,
    wait=lambda ticket: _script_wait(ticket),
    wake=lambda ticket: _script_wake(ticket),
    line=lambda: _script_line,
    longest_arguments={longest_arguments},
)
"""
_ENDING = """\
_script_value is None or _script_calls.show(_script_value)
[*_script_calls.unawaited.values()][:1]
"""
_JSON_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"')
# Monty lists all the waiting calls at each turn, so they are answered a fraction at a time.
_TURNS_TO_ANSWER_ALL = 32
_FEWEST_SENT_AHEAD, _MOST_CHARACTERS_SENT_AHEAD = 64, 1_000_000


class CallFailed(Exception):
    """A call's outcome was not `ok`. The script may catch that."""


class Calls(Protocol):
    """Where a script's calls run. Any exception but `CallFailed` ends the script."""

    @property
    def is_replaying(self) -> bool: ...
    def start(self, gadget_name: str, parameters: dict[str, Any]) -> str: ...
    def has_ended(self, id: str, /) -> bool: ...
    async def value(self, id: str, /) -> Any: ...
    def stored_values(self) -> Iterable[str]:
        """The JSON of the next calls to be replayed, up to the first that has no `ok` outcome."""


class _Call(NamedTuple):
    future: int
    gadget: Gadget
    parameters: dict[str, Any]
    is_alone: bool  # no other task of the script could run when it was made


class _Sleep(NamedTuple):
    future: int
    until: float


@dataclass(slots=True)
class _Deferred:
    """A read that the script has gone past. If it fails, the script ends as if it had stopped there."""

    id: str
    line: int
    printed: int


@dataclass(slots=True)
class _ArgumentSize:
    """Of all a script's calls, which the run keeps."""

    characters: int = 0
    items: int = 0

    def count(self, name: str, text: str) -> None:
        self.characters += len(text)
        one, every = limits.MAX_ARGUMENT_CHARACTERS, limits.MAX_ARGUMENT_CHARACTERS_IN_ALL
        if len(text) <= one and self.characters <= every:
            self.items += sum(map(_JSON_STRING.sub("", text).count, ",[{"))
            if self.items <= limits.MAX_ARGUMENT_ITEMS_IN_ALL:
                return
        raise ScriptError(
            f"The arguments of a call may have {one:,} characters, and those of all calls {every:,} "
            f"and {limits.MAX_ARGUMENT_ITEMS_IN_ALL:,} items. This call of {name} did not run."
        )


class Execution:
    def __init__(self, gadgets: Mapping[str, Gadget], calls: Calls, clock: datetime, seed: int) -> None:
        """`gadgets` go by their Python names."""
        self.line = 1  # of the latest statement to begin
        self._gadgets = gadgets
        self._calls = calls
        self._interpreter = Interpreter(clock, seed)
        self._analysis = Analysis({name: _overlaps(gadget) for name, gadget in gadgets.items()})
        self._rewriter = Rewriter(gadgets)
        self._deferred: OrderedDict[str, _Deferred] = OrderedDict()
        self._inputs: dict[str, Any] = {}
        self._awaited: deque[_Call | _Sleep] = deque()  # by the statement that is running
        self._unstarted: deque[_Call] = deque()
        self._ids: dict[int, str] = {}
        self._waiting: dict[int, int] = {}  # the futures of tasks that wait for a semaphore, by ticket
        self._woken: list[int] = []
        self._sent_ahead = _FEWEST_SENT_AHEAD  # how many stored values the sandbox gets at once, in a replay
        self._seconds_slept = 0.0
        self._arguments = _ArgumentSize()

    @property
    def output(self) -> str:
        return "".join(self._interpreter.output)

    async def run(self, statements: AsyncIterable[Statement]) -> None:
        """Raises `ScriptError`, or what `calls` or `statements` raise. No process is left."""
        async with processes.place():
            try:
                await self._interpreter.open()
                await self._run(statements)
            except Exception:
                await self._settle(None)  # in Python, an earlier line would have failed first
                raise
            finally:
                await asyncio.shield(asyncio.wrap_future(self._interpreter.close()))

    async def _run(self, statements: AsyncIterable[Statement]) -> None:
        prelude = _PRELUDE.format(longest_arguments=limits.MAX_ARGUMENT_CHARACTERS)
        definitions = "".join(f"{name} = _script_calls.function({name!r})\n" for name in self._gadgets)
        await self._evaluate(prelude + definitions)
        async for statement in statements:
            if await self._returns(statement):
                break
        await self._settle(None)
        match await self._evaluate(_ENDING):
            case [(str(name), int(line))]:
                raise forgotten_await(name, line)

    async def _returns(self, statement: Statement) -> bool:
        """Run a statement. Monty allows a `return` in it, which must end the whole script."""
        self.line, source = statement
        while self._deferred and self._calls.has_ended(next(iter(self._deferred.values())).id):
            await self._bind(next(iter(self._deferred)))
        tree = syntax.parse(source, self.line)
        facts = self._analysis.facts(tree, self.line)
        await self._settle(facts.needs)
        self._inputs["_script_value"] = None
        if facts.read:
            await self._defer(facts.read)
            return False
        code = self._rewriter.rewrite(tree, self.line)
        return await self._evaluate(code.source, code.line_in_script) is True

    async def _defer(self, read: Read) -> None:
        name, read.call.func = ast.unparse(read.call.func), ast.Name("_script_calls.encode", ast.Load())
        arguments = ast.copy_location(ast.Expr(read.call), read.call)
        code = self._rewriter.rewrite(ast.Module([arguments], []), self.line)
        source = f"{code.source}\n_script_value, _script_calls.take_answered()"
        text, answered = await self._evaluate(source, code.line_in_script)
        await self._check(answered)
        self._inputs["_script_value"] = None
        try:
            id = self._calls.start(self._gadgets[name].name, self._parameters(name, text))
        except TypeError as error:
            raise ScriptError(f"TypeError: {error}") from None
        self._deferred[read.name] = _Deferred(id, self.line, len(self._interpreter.output))

    async def _settle(self, names: Collection[str] | None) -> None:
        """Wait for the reads that these names stand for, or else for all."""
        for name in [name for name in (self._deferred if names is None else names) if name in self._deferred]:
            await self._bind(name)

    async def _bind(self, name: str) -> None:
        read = self._deferred[name]
        try:
            self._inputs[name] = await self._calls.value(read.id)
        except CallFailed as error:
            while self._deferred.popitem()[1] is not read:
                pass  # Python would not have reached the later ones
            del self._interpreter.output[read.printed :]
            raise ScriptError(f"RuntimeError: {error}", read.line) from None
        del self._deferred[name]

    async def _evaluate(self, source: str, line_map: Callable[[int], int] | None = None) -> Any:
        interpreter = self._interpreter
        inputs, self._inputs = {**self._inputs, "_script_line": self.line}, {}
        try:
            state = await interpreter.feed(source, line_map, inputs)
            while not isinstance(state, Complete):
                if isinstance(state, monty.FutureSnapshot):
                    state = await interpreter.resume(
                        state.resume, await self._answers(state.pending_call_ids)
                    )
                else:
                    state = await interpreter.resume(state.resume, await self._answer(state))
        except ScriptError as error:
            raise ScriptError(explained(str(error), self._gadgets), error.line) from None
        while self._awaited:  # what is left of a `gather` whose failure was caught
            await self._next_answer()
        self._waiting, self._woken = {}, []
        return state.value

    def _values_ahead(self) -> list[str]:
        """In a replay, the values of the next calls, with which the sandbox answers them by itself."""
        if not self._calls.is_replaying or self._awaited or self._waiting or self._woken or self._deferred:
            return []
        values, characters = [], 0
        for value in islice(self._calls.stored_values(), self._sent_ahead):
            values.append(value)
            if (characters := characters + len(value)) > _MOST_CHARACTERS_SENT_AHEAD:
                break
        return values[:-1]  # so that the sandbox must report back while this is still a replay

    async def _check(self, answered: Any) -> None:
        """Go through the calls that the sandbox has answered by itself, as if it had asked."""
        try:
            self._sent_ahead = max(2 * len(answered), _FEWEST_SENT_AHEAD)
            calls = [(self._gadgets[name].name, self._parameters(name, text)) for name, text in answered]
        except (TypeError, ValueError, KeyError):
            raise ScriptError("After its pause, the script did not make the same calls as before.") from None
        for name, parameters in calls:
            await self._calls.value(self._calls.start(name, parameters))

    async def _answer(self, request: monty.FunctionSnapshot) -> monty.ExternalResult:
        match request.function_name, request.args:
            case "_script_host", (str(name), str(text), answered) if name in self._gadgets:
                await self._check(answered)
                try:
                    parameters = self._parameters(name, text)
                except TypeError as error:
                    return {"exception": error}
                call = _Call(request.call_id, self._gadgets[name], parameters, request.allow_eager_await)
                self._awaited.append(call)
                self._unstarted.append(call)
                self._start_reads()
                return {"future": ...}
            case "asyncio.sleep", (float(seconds),):
                self._awaited.append(_Sleep(request.call_id, time.monotonic() + seconds))
                return {"future": ...}
            case "_script_wait", (int(ticket),):
                self._waiting[ticket] = request.call_id
                return {"future": ...}
            case "_script_wake", (int(ticket),):
                if ticket in self._waiting:
                    self._woken.append(self._waiting.pop(ticket))
                return {"return_value": None}
            case "time.sleep", (float(seconds),):
                await self._sleep(seconds)
                return {"return_value": None}
            case name, _ if request.is_os_function:
                refusal = f"{name} is not allowed. A script has no files or environment, only its tools."
                return {"exception": PermissionError(refusal)}
        return {"exception": NameError(f"name {request.function_name!r} is not defined")}

    async def _answers(self, futures: list[int]) -> dict[int, monty.ExternalSettledResult]:
        """The oldest outcomes. A failure goes back at once, since it may end the script."""
        if self._woken:
            woken, self._woken = self._woken, []
            return {future: {"return_value": None} for future in woken}
        if not self._awaited:
            raise ScriptError("It would wait for ever, for a semaphore or a lock that nothing releases.")
        wanted, answers = set(futures), dict[int, monty.ExternalSettledResult]()
        while self._awaited and len(answers) <= len(futures) // _TURNS_TO_ANSWER_ALL:
            future, answer = await self._next_answer()
            if future in wanted:
                answers[future] = answer
                if "exception" in answer:
                    break
        return answers

    async def _next_answer(self) -> tuple[int, monty.ExternalSettledResult]:
        oldest = self._awaited.popleft()
        if isinstance(oldest, _Sleep):
            await self._sleep(oldest.until - time.monotonic())
            return oldest.future, {"return_value": None}
        if _overlaps(oldest.gadget):
            self._start_reads()
        else:
            await self._settle(None)
            self._start_next()
        try:
            value = await self._calls.value(self._ids.pop(oldest.future))
        except CallFailed as error:
            return oldest.future, {"exception": RuntimeError(str(error))}
        return oldest.future, {"return_value": (value, self._values_ahead() if oldest.is_alone else [])}

    def _start_reads(self) -> None:
        """Start the calls up to the next one that must run alone."""
        while self._unstarted and _overlaps(self._unstarted[0].gadget):
            self._start_next()

    def _start_next(self) -> None:
        call = self._unstarted.popleft()
        self._ids[call.future] = self._calls.start(call.gadget.name, call.parameters)

    async def _sleep(self, seconds: float) -> None:
        if seconds > 0 and not self._calls.is_replaying:
            self._seconds_slept += seconds
            if self._seconds_slept > limits.SECONDS_OF_SLEEP:
                raise ScriptError(f"A script may sleep for {limits.SECONDS_OF_SLEEP} s in all.")
            await asyncio.sleep(seconds)

    def _parameters(self, name: str, text: Any) -> dict[str, Any]:
        self._arguments.count(name, text)
        try:
            if "<coroutine object _script_call" in text:
                raise ValueError("one has the text of a coroutine in it")
            arguments, keywords = parse_json(text)
            return functions.parameters(name, self._gadgets[name], arguments, dict(keywords))
        except (ValueError, TypeError) as error:
            raise TypeError(f"The arguments of {name} cannot be used: {error}.") from None


def _overlaps(gadget: Gadget) -> bool:
    return gadget.read_only and not gadget.exclusive
