"""Runs a script's statements in order, and decides when each of its calls starts.

Calls start in the order in which they were made, and their values come back in that order, however long each
takes. So a script that is given the same outcomes makes the same calls, which is what lets it be replayed.
"""

from __future__ import annotations

import ast
import asyncio
import time
from collections import OrderedDict, deque
from collections.abc import AsyncIterable, Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple, Protocol, TypeGuard

import pydantic_monty as monty

from midstream._gadget import Gadget
from midstream._parsing.json_values import parse_json
from midstream._scripts import functions, limits, processes, syntax
from midstream._scripts.advice import explained
from midstream._scripts.analysis import Analysis, Read, forgotten_await
from midstream._scripts.interpreter import Complete, Interpreter, ScriptError, State, advance
from midstream._scripts.rewriting import Rewriter
from midstream._scripts.splitter import Statement

# Monty passes a call of an undefined name to the host, but only from the script's own module.
_PRELUDE = """\
import _script_calls
_script_value = None
_script_calls.host.update(
    call=lambda name, text: _script_host(name, text),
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
# Monty lists all the waiting calls at each turn, so they are answered a fraction at a time.
_TURNS_TO_ANSWER_ALL = 32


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


class _Sleep(NamedTuple):
    future: int
    until: float


@dataclass(slots=True)
class _Deferred:
    """A read that the script has gone past. If it fails, the script ends as if it had stopped there."""

    id: str
    line: int
    printed: int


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
        self._stored: deque[str] = deque()  # values of the next calls, in a replay
        self._seconds_slept = 0.0
        self._argument_characters = 0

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
        text = await self._evaluate(f"{code.source}\n_script_value", code.line_in_script)
        self._inputs["_script_value"] = None
        try:
            id = self._start(self._gadgets[name], self._parameters(name, text))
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
                elif self._is_stored(state):
                    state = await self._replay(state)
                else:
                    state = await interpreter.resume(state.resume, await self._answer(state))
        except ScriptError as error:
            raise ScriptError(explained(str(error), self._gadgets), error.line) from None
        while self._awaited:  # what is left of a `gather` whose failure was caught
            await self._next_answer()
        self._waiting, self._woken = {}, []
        return state.value

    def _is_stored(self, state: State) -> bool:
        """Whether it is a call with a stored value, and nothing else could happen before that comes."""
        if not self._stored and self._calls.is_replaying:
            self._stored.extend(getattr(self._calls, "stored_values", tuple)())
        return (
            bool(self._stored)
            and not (self._awaited or self._woken or self._deferred)
            and _is_lone_call(state)
        )

    async def _replay(self, state: State) -> State:
        """Answer a row of such calls in the interpreter's thread, and then check them against the record."""
        made: list[tuple[Gadget, dict[str, Any]]] = []
        values = iter(self._stored)

        def answer_all(state: State) -> State:
            while _is_lone_call(state) and len(made) < len(self._stored):
                name, text = state.args
                try:
                    made.append((self._gadgets[name], self._parameters(name, text)))
                    answer: Exception = StopIteration(next(values))
                except TypeError as error:
                    answer = error
                state = advance(state.resume({"exception": answer}))
            return state

        failure = None
        try:
            state = await self._interpreter.turn(lambda: answer_all(state))
        except ScriptError as error:
            failure = error
        for gadget, parameters in made:
            await self._calls.value(self._start(gadget, parameters))
        if failure:
            raise failure
        return state

    async def _answer(self, request: monty.FunctionSnapshot) -> monty.ExternalResult:
        match request.function_name, request.args:
            case "_script_host", (str(name), text) if name in self._gadgets:
                try:
                    call = _Call(request.call_id, self._gadgets[name], self._parameters(name, text))
                except TypeError as error:
                    return {"exception": error}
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
            return oldest.future, {"return_value": await self._calls.value(self._ids.pop(oldest.future))}
        except CallFailed as error:
            return oldest.future, {"exception": RuntimeError(str(error))}

    def _start_reads(self) -> None:
        """Start the calls up to the next one that must run alone."""
        while self._unstarted and _overlaps(self._unstarted[0].gadget):
            self._start_next()

    def _start_next(self) -> None:
        future, gadget, parameters = self._unstarted.popleft()
        self._ids[future] = self._start(gadget, parameters)

    def _start(self, gadget: Gadget, parameters: dict[str, Any]) -> str:
        if self._stored:
            self._stored.popleft()
        return self._calls.start(gadget.name, parameters)

    async def _sleep(self, seconds: float) -> None:
        if seconds > 0 and not self._calls.is_replaying:
            self._seconds_slept += seconds
            if self._seconds_slept > limits.SECONDS_OF_SLEEP:
                raise ScriptError(f"A script may sleep for {limits.SECONDS_OF_SLEEP} s in all.")
            await asyncio.sleep(seconds)

    def _parameters(self, name: str, text: Any) -> dict[str, Any]:
        self._argument_characters += len(text)
        one, every = limits.MAX_ARGUMENT_CHARACTERS, limits.MAX_ARGUMENT_CHARACTERS_IN_ALL
        if len(text) > one or self._argument_characters > every:
            raise ScriptError(
                f"The arguments of a call may have {one:,} characters, and those of all calls {every:,}. "
                f"This call of {name} did not run."
            )
        try:
            if "<coroutine object _script_call" in text:
                raise ValueError("one has the text of a coroutine in it")
            arguments, keywords = parse_json(text)
            return functions.parameters(name, self._gadgets[name], arguments, dict(keywords))
        except (ValueError, TypeError) as error:
            raise TypeError(f"The arguments of {name} cannot be used: {error}.") from None


def _is_lone_call(state: State) -> TypeGuard[monty.FunctionSnapshot]:
    """Whether it is a call of a gadget, at a time when no other task of the script can run."""
    return (
        isinstance(state, monty.FunctionSnapshot)
        and state.function_name == "_script_host"
        and state.allow_eager_await
    )


def _overlaps(gadget: Gadget) -> bool:
    return gadget.read_only and not gadget.exclusive
