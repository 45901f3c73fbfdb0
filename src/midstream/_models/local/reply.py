"""One reply of the embedded engine, from its request to its deltas."""

from __future__ import annotations

from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import Any

from midstream._core.errors import ConnectionFailed, StreamInterrupted, UsageError, did_you_mean
from midstream._core.messages import derived
from midstream._core.model import Delta, Request, Stop, ThinkingDelta
from midstream._core.usage import Usage
from midstream._models.local import passes
from midstream._models.local.calls import CallReader
from midstream._models.local.engine import engine_for
from midstream._models.local.grammar import calls_grammar, for_llama_cpp, plan_grammar, reply_grammar
from midstream._models.local.lessons import block_turns
from midstream._models.local.server import Server
from midstream._models.local.turns import Turns, as_chat, without_media
from midstream._models.wire import effort

_MAX_TOKENS = 2048  # a reply that goes round in circles would otherwise fill the window
# Only sampling options. The server's others could replace the grammar or the chat template.
_OPTIONS = ("top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty")


class LocalReply:
    def __init__(self, name: str, request: Request) -> None:
        if request.web_search:
            raise UsageError("The embedded engine has no web search. Remove WebSearch, or use a provider.")
        for option in request.provider_options:
            if option not in _OPTIONS:
                raise UsageError(
                    f"The embedded engine has no option {option!r}.{did_you_mean(option, _OPTIONS)} "
                    f"Its provider_options are {', '.join(_OPTIONS)}."
                )
        self._name = name
        self._request = replace(
            request,
            messages=tuple(map(without_media, request.messages)),
            temperature=request.temperature or 0,
            max_tokens=request.max_tokens or _MAX_TOKENS,
        )
        self._usage, self._stop = Usage(), Stop()

    async def deltas(self) -> AsyncGenerator[Sequence[Delta], None]:
        engine = engine_for(self._name)
        server, request = await engine.server(), self._request
        is_plain = request.markers is None and (bool(request.gadgets) or request.output_schema is None)
        reply = _ask(server, request, 0) if server.writes_calls and is_plain else self._in_passes(server)
        try:
            async with aclosing(reply):
                async for batch in reply:
                    yield batch
        except (ConnectionFailed, StreamInterrupted) as error:
            raise await engine.failure() or error from None

    async def _in_passes(self, server: Server) -> AsyncGenerator[Sequence[Delta], None]:
        request, plan, calls = self._request, "", None
        in_blocks = request.markers if request.gadgets else None
        if request.gadgets and request.allow_calls and not in_blocks:
            # It has no sampling and sees no results, so a run's later steps would make the same plan.
            key = self._name, request.system, request.gadgets
            made: list[str] = derived(passes.latest_request(request), "plan", key, lambda _: [])
            if not made:
                exact = replace(request, temperature=0, max_tokens=256, provider_options={})
                planning = self._pass(server, exact, passes.plan_turns(request), plan_grammar(request))
                async with aclosing(planning):
                    async for text in planning:
                        plan += text
                        yield [ThinkingDelta(text)]
                made.append(plan)
            plan = made[0]
        if gadget := passes.next_gadget(request, plan):
            calls, turns = CallReader(gadget.name), passes.call_turns(request, gadget, plan)
            async with aclosing(self._pass(server, request, turns, calls_grammar(gadget))) as texts:
                async for text in texts:
                    yield calls.feed(text)
        if not (calls and calls.count):
            turns = block_turns(request, in_blocks) if in_blocks else passes.answer_turns(request)
            async with aclosing(self._pass(server, request, turns, reply_grammar(request))) as texts:
                async for text in texts:
                    yield [text]
        yield [self._usage, self._stop]

    async def _pass(
        self, server: Server, request: Request, turns: Turns, grammar: str | None
    ) -> AsyncGenerator[str, None]:
        async with aclosing(_ask(server, *as_chat(request, turns), grammar)) as batches:
            async for batch in batches:
                for delta in batch:
                    if isinstance(delta, str):
                        yield delta
                    elif isinstance(delta, Usage):
                        self._usage += delta
                    elif isinstance(delta, Stop):
                        self._stop = delta


def _ask(
    server: Server, request: Request, fixed: int, grammar: str | None = None
) -> AsyncGenerator[Sequence[Delta], None]:
    options: dict[str, Any] = dict(request.provider_options)
    options |= {
        "repeat_penalty": options.pop("repetition_penalty", None),
        "chat_template_kwargs": {"enable_thinking": effort(request.reasoning or "none") != "none"},
        "parallel_tool_calls": True if request.gadgets else None,
        "return_progress": True,
        "grammar": grammar and for_llama_cpp(grammar, server.end_token),
    }
    return server.stream(replace(request, reasoning=None, provider_options=options), fixed)
