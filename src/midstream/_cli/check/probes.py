"""The small requests of `midstream check`, and what their replies show."""

import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from midstream import (
    Agent,
    ContextTooLongError,
    Image,
    MidstreamError,
    RunResult,
    StreamInterrupted,
    UsageError,
)

# Events that are closer than this came in one piece.
_AT_ONCE_SECONDS = 0.005
_CLEAR_LEAD_SECONDS = 0.1
_CODES = {"red": "4817", "green": "2953", "blue": "7260"}
_CALLS_PROMPT = "Call door_code for red, green and blue, all three in one reply. Then tell me the codes."
_CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
_GREEN_SQUARE = Image(
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAEAAAABAAQMAAACQp+OdAAAAA1BMVEUAoA"
    "AJfYEzAAAAD0lEQVR42mNgGAWjgHwAAAJAAAHgTR1EAAAAAElFTkSuQmCC"
)
# Some providers cache nothing under 4,096 tokens.
_LONG_PROMPT = " ".join(f"Shelf {number} holds jars." for number in range(100, 950))
_BLOCKS = 'protocol="blocks" (--protocol blocks)'


class Finding(NamedTuple):
    """`warn` is a feature that agents can do without. `skip` is one that could not be tried."""

    name: str
    status: Literal["pass", "warn", "fail", "skip"]
    detail: str
    fix: str | None = None


@dataclass
class _Trial:
    """One run: how it ended, and how many seconds after its start each kind of event came."""

    result: RunResult[Any] | None = None
    error: MidstreamError | None = None
    times: dict[str, list[float]] = field(default_factory=dict)
    started: float = field(default_factory=time.perf_counter)

    def note(self, kind: str) -> None:
        self.times.setdefault(kind, []).append(time.perf_counter() - self.started)

    @property
    def text(self) -> str:
        return self.result.text if self.result else ""

    @property
    def outcome(self) -> str:
        if self.error:
            return str(self.error)
        why = self.result.stop_reason if self.result else "error"
        return f"It answered {self.text[:80]!r}" + ("." if why == "done" else f", and stopped: {why}.")

    @property
    def cached_tokens(self) -> int:
        return self.result.usage.cached_input_tokens if self.result else 0


async def door_code(colour: Literal["red", "green", "blue"]) -> str:
    """The code of the door of one colour."""
    return _CODES[colour]


class Probes:
    def __init__(self, agent: Agent) -> None:
        self._agent = agent.with_options(max_tokens=1024, max_steps=3)
        self._trials: list[_Trial] = []

    async def findings(self) -> AsyncIterator[Finding]:
        """If no plain reply comes, nothing more is tried."""
        counting = await self._try("Count from 1 to 30, with commas. Write nothing else.")
        if isinstance(counting.error, UsageError):
            raise counting.error
        if counting.error or not counting.text:
            fix = "Check the model's name, its key and its base URL, with `midstream models`."
            if isinstance(counting.error, StreamInterrupted):
                fix = "The server, and any proxy, must send server-sent events up to a finish reason."
            yield Finding("text streams", "fail", counting.outcome, fix)
            return
        yield _streaming(counting)
        for finding in await self._calls():
            yield finding
        for probe in (self._typed_answer, self._image, self._reasoning, self._cache):
            yield await probe()
        yield self._cost()

    async def _try(self, prompt: Any, output: Any = None, **options: Any) -> _Trial:
        self._trials.append(trial := _Trial())
        try:
            async with self._agent.with_options(**options).run(prompt, output=output) as run:
                async for event in run:
                    trial.note(event.type)
            trial.result = run.result
        except MidstreamError as error:
            trial.error, trial.result = error, error.result
        return trial

    async def _calls(self) -> list[Finding]:
        trial = await self._try(_CALLS_PROMPT, gadgets=[door_code])
        if trial.result and (codes := _codes(trial)):
            count = max(len(step.calls) for step in trial.result.steps)
            called = Finding("a call", "pass", "The model called a gadget.")
            return [called, _early_start(trial, count), _parallel(count), _second_turn(trial, codes)]
        fix = "Use a model that is trained to call tools."
        if self._agent.protocol != "blocks":
            if _codes(await self._try(_CALLS_PROMPT, gadgets=[door_code], protocol="blocks")):
                fix = f"Use {_BLOCKS}, which worked just now."
            else:
                fix = (
                    f"Turn on the server's tool calling (--jinja for llama.cpp). {_BLOCKS} failed too. {fix}"
                )
        rest = (
            Finding(name, "skip", "It needs a call.")
            for name in ("early start", "parallel calls", "second turn")
        )
        return [Finding("a call", "fail", f"No call ran. {trial.outcome}", fix), *rest]

    async def _typed_answer(self) -> Finding:
        trial = await self._try("What is the capital of France?", output=_CITY)
        if trial.result and trial.result.object:
            return Finding("typed answer", "pass", "The answer fits its schema.")
        fix = "Use a server that enforces JSON Schemas, or a larger model."
        return Finding("typed answer", "fail", trial.outcome, fix)

    async def _image(self) -> Finding:
        trial = await self._try([_GREEN_SQUARE, "What colour is this picture? Answer in one word."])
        if "green" in trial.text.lower():
            return Finding("image", "pass", "The model saw a green square.")
        fix = "To send pictures, use a model with vision (and --mmproj for llama.cpp)."
        return Finding("image", "warn", f"The model did not see a green square. {trial.outcome}", fix)

    async def _reasoning(self) -> Finding:
        trial = await self._try("Is 221 a prime? Answer yes or no.", reasoning="low", max_tokens=4096)
        if trial.error:
            return Finding("reasoning", "warn", trial.outcome, "Leave reasoning= unset for this model.")
        if "thinking" in trial.times or (trial.result and trial.result.usage.reasoning_tokens):
            shown = "shown" if "thinking" in trial.times else "counted, but not shown"
            return Finding("reasoning", "pass", f"Reasoning is {shown}.")
        fix = "For reasoning= to have an effect, use a model that reasons."
        return Finding("reasoning", "warn", "No reasoning was shown or counted.", fix)

    async def _cache(self) -> Finding:
        for _ in range(2):
            if not any(trial.cached_tokens for trial in self._trials):
                trial = await self._try("Say OK.", system_prompt=_LONG_PROMPT)
                if trial.error:
                    small = isinstance(trial.error, ContextTooLongError)
                    fix = "Give the server a context of 8,192 tokens or more." if small else "Check again."
                    return Finding("cache hit", "warn", trial.outcome, fix)
        if tokens := max(trial.cached_tokens for trial in self._trials):
            return Finding("cache hit", "pass", f"{tokens:,} tokens were read from the cache.")
        fix = "Turn on the server's prompt cache. A provider's may need another check to warm up."
        return Finding("cache hit", "warn", "No cached tokens were reported for a repeated prompt.", fix)

    def _cost(self) -> Finding:
        results = [trial.result for trial in self._trials if trial.result and trial.result.steps]
        tokens = sum(result.usage.input_tokens + result.usage.output_tokens for result in results)
        if not tokens:
            fix = "Have the server send usage in its streams: max_cost and result.cost need it."
            return Finding("cost", "warn", "The server reports no token counts.", fix)
        costs = [result.cost for result in results if result.usage.input_tokens]
        if None in costs:
            fix = "Give the agent prices=Prices(input=..., output=...), or use client.model(name, like=...)."
            return Finding("cost", "warn", f"This check took {tokens:,} tokens, at an unknown price.", fix)
        return Finding("cost", "pass", f"This check took {tokens:,} tokens: ${sum(filter(None, costs)):.4f}.")


def _codes(trial: _Trial) -> list[str]:
    return [one.text for one in trial.result.gadget_results if one.status == "ok"] if trial.result else []


def _streaming(trial: _Trial) -> Finding:
    first, last = trial.times["text"][0], trial.times["text"][-1]
    if last - first > _AT_ONCE_SECONDS:
        return Finding("text streams", "pass", f"From {first:.2f} s to {last:.2f} s.")
    fix = "Turn off buffering in the server or its proxy (proxy_buffering off for nginx)."
    return Finding("text streams", "fail", f"The whole reply came at once, after {first:.2f} s.", fix)


def _early_start(trial: _Trial, count: int) -> Finding:
    if count < 2:
        return Finding("early start", "skip", "It needs two calls in one reply.")
    ended, first_result = trial.times["step_finish"][0], trial.times["gadget_result"][0]
    lead = ended - trial.times["gadget_call"][0]
    # Calls that come in one piece are all announced before any has run.
    if any(first_result < at < ended for at in trial.times["gadget_call"]) or lead > _CLEAR_LEAD_SECONDS:
        return Finding("early start", "pass", f"A call started {lead:.2f} s before its reply ended.")
    fix = f"With {_BLOCKS}, calls start as the text streams."
    return Finding("early start", "warn", "The calls came only as the reply ended.", fix)


def _parallel(count: int) -> Finding:
    if count > 1:
        return Finding("parallel calls", "pass", f"{count} calls came in one reply.")
    fix = f'Try provider_options={{"parallel_tool_calls": True}}, or {_BLOCKS}.'
    return Finding("parallel calls", "warn", "Each reply had one call.", fix)


def _second_turn(trial: _Trial, codes: list[str]) -> Finding:
    if not trial.error and any(code in trial.text.replace(",", "") for code in codes):
        return Finding("second turn", "pass", "The model answered from the calls' results.")
    fix = f"Try {_BLOCKS}, which sends results as plain text, or a larger model."
    return Finding("second turn", "fail", f"The results were not used. {trial.outcome}", fix)
