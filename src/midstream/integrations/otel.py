"""OpenTelemetry spans for runs, requests and calls, by the GenAI semantic conventions."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from pydantic_core import to_json

from midstream import Event, GadgetCall, GadgetResult, Hook, Request, Run, RunResult, Step, Text, Usage
from midstream.integrations._extras import needs_extra

with needs_extra("otel"):
    from opentelemetry import trace

__all__ = ["Tracing"]

_Work = Run[Any] | Request | GadgetCall

_PROVIDER_NAMES = {"google": "gcp.gemini", "mistral": "mistral_ai"}
_FINISH_REASONS = {"done": "stop", "refusal": "content_filter"}
_REPLY_EVENTS = frozenset({"text", "thinking", "gadget_arguments", "object"})


@dataclass(slots=True)
class _Open:
    work: _Work
    span: trace.Span
    waiting_since: float | None  # for a request, until its first chunk


class Tracing(Hook):
    """A hook that makes a span for a run, each attempt at a request, and each call.

    Args:
        agent_name: Names the run's span.
        record_content: Also record prompts, replies, parameters, results and the text of errors.
        tracer_provider: The global one unless given.
    """

    def __init__(
        self,
        agent_name: str | None = None,
        *,
        record_content: bool = False,
        tracer_provider: trace.TracerProvider | None = None,
    ) -> None:
        self._agent_name = agent_name
        self._record_content = record_content
        self._tracer = trace.get_tracer("midstream", tracer_provider=tracer_provider)
        self._innermost: ContextVar[_Open | None] = ContextVar("midstream span", default=None)

    @asynccontextmanager
    async def around(self, work: _Work) -> AsyncIterator[Callable[[Any], None] | None]:
        with self._span(work) as span:
            yield (lambda outcome: self._record(span, outcome)) if span.is_recording() else None

    def on_event(self, event: Event) -> None:
        current = self._innermost.get()
        if current is None:
            return
        if current.waiting_since is not None and event.type in _REPLY_EVENTS:
            waited, current.waiting_since = time.perf_counter() - current.waiting_since, None
            current.span.set_attribute("gen_ai.response.time_to_first_chunk", waited)
        elif event.type == "gadget_result" and not isinstance(current.work, GadgetCall):
            result = event.result  # of a call that was never executed, so `around` did not see it
            with self._span(GadgetCall(result.gadget_name, result.parameters, result.invocation_id)) as span:
                self._record(span, result)

    @contextmanager
    def _span(self, work: _Work) -> Iterator[trace.Span]:
        operation, subject, attributes = self._describe(work)
        is_request = isinstance(work, Request)
        if is_request and (run := self._innermost.get()):  # only now is the run's model known
            run.span.set_attributes(
                {key: attributes[key] for key in ("gen_ai.provider.name", "gen_ai.request.model")}
            )
        with self._tracer.start_as_current_span(
            f"{operation} {subject}" if subject else operation,
            kind=trace.SpanKind.CLIENT if is_request else trace.SpanKind.INTERNAL,
            attributes={"gen_ai.operation.name": operation}
            | {key: value for key, value in attributes.items() if value is not None},
            record_exception=self._record_content,
            set_status_on_exception=False,
        ) as span:
            if self._record_content and span.is_recording():
                span.set_attributes(_input_content(work))
            token = self._innermost.set(_Open(work, span, time.perf_counter() if is_request else None))
            try:
                yield span
            except Exception as error:
                self._fail(span, type(error).__name__, str(error))
                raise
            finally:
                self._innermost.reset(token)

    def _describe(self, work: _Work) -> tuple[str, str | None, dict[str, Any]]:
        attributes: dict[str, Any]
        if isinstance(work, Request):
            attributes = {
                "gen_ai.provider.name": _PROVIDER_NAMES.get(work.model.provider, work.model.provider),
                "gen_ai.request.model": work.model.name,
                "gen_ai.request.stream": True,
                "gen_ai.request.temperature": work.temperature,
                "gen_ai.request.max_tokens": work.max_tokens,
                "gen_ai.output.type": None if work.output_schema is None else "json",
            }
            return "chat", work.model.name, attributes
        if isinstance(work, GadgetCall):
            attributes = {
                "gen_ai.tool.name": work.gadget_name,
                "gen_ai.tool.call.id": work.invocation_id,
                "gen_ai.tool.type": "function",
            }
            return "execute_tool", work.gadget_name, attributes
        return "invoke_agent", self._agent_name, {"gen_ai.agent.name": self._agent_name}

    def _record(self, span: trace.Span, outcome: RunResult[Any] | Step | GadgetResult) -> None:
        if isinstance(outcome, GadgetResult):
            span.set_attribute("midstream.call.status", outcome.status)
            if outcome.status == "error":
                self._fail(span, "tool_error", outcome.text)
            if self._record_content:
                span.set_attribute("gen_ai.tool.call.result", outcome.text)
            return
        span.set_attributes(_usage(outcome.usage))
        if isinstance(outcome, RunResult):
            span.set_attribute("midstream.stop_reason", outcome.stop_reason)
            return
        reason = _FINISH_REASONS.get(outcome.finish_reason, outcome.finish_reason)
        reason = "tool_call" if reason == "stop" and outcome.calls else reason
        span.set_attribute("gen_ai.response.finish_reasons", [reason])
        if self._record_content:
            parts = _parts([Text(outcome.text), *outcome.calls])
            reply = {"role": "assistant", "parts": parts, "finish_reason": reason}
            span.set_attribute("gen_ai.output.messages", _json([reply]))

    def _fail(self, span: trace.Span, kind: str, text: str) -> None:
        span.set_attribute("error.type", kind)
        span.set_status(trace.StatusCode.ERROR, text if self._record_content else None)


def _usage(usage: Usage) -> dict[str, int]:
    """A count of 0 is left out, since the provider may not have reported it."""
    counts = {
        "gen_ai.usage.input_tokens": usage.input_tokens,
        "gen_ai.usage.output_tokens": usage.output_tokens,
        "gen_ai.usage.cache_read.input_tokens": usage.cached_input_tokens,
        "gen_ai.usage.cache_creation.input_tokens": usage.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
    }
    return {key: count for key, count in counts.items() if count}


def _input_content(work: _Work) -> dict[str, str]:
    if isinstance(work, GadgetCall):
        return {"gen_ai.tool.call.arguments": _json(work.parameters)}
    if not isinstance(work, Request):
        return {}
    content = {
        "gen_ai.system_instructions": _parts([Text(work.system)]),
        "gen_ai.input.messages": [
            {"role": "tool" if message.role == "gadget" else message.role, "parts": _parts(message.parts)}
            for message in work.messages
        ],
        "gen_ai.tool.definitions": [
            {
                "type": "function",
                "name": spec.name,
                "description": spec.description,
                "parameters": spec.schema,
            }
            for spec in work.gadgets
        ],
    }
    return {key: _json(value) for key, value in content.items() if value}


def _parts(parts: Iterable[object]) -> list[dict[str, Any]]:
    """Images and signed reasoning are left out: they are large, and nobody can read them in a trace."""
    described: list[dict[str, Any]] = []
    for part in parts:
        match part:
            case Text(text) if text:
                described.append({"type": "text", "content": text})
            case GadgetCall(name, parameters, id):
                described.append({"type": "tool_call", "id": id, "name": name, "arguments": parameters})
            case GadgetResult(invocation_id=id):
                described.append({"type": "tool_call_response", "id": id, "response": part.text})
    return described


def _json(value: object) -> str:
    return to_json(value, fallback=str).decode()
