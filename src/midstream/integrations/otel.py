"""OpenTelemetry spans for runs, requests and calls, by the GenAI semantic conventions."""

from __future__ import annotations

import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator
from contextlib import asynccontextmanager, contextmanager
from contextvars import ContextVar
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

from pydantic_core import to_json

from midstream import (
    Document,
    Event,
    GadgetCall,
    GadgetResult,
    Hook,
    HostedCall,
    Image,
    Request,
    Run,
    RunResult,
    Step,
    Text,
    Usage,
)
from midstream.integrations._extras import needs_extra

with needs_extra("otel"):
    from opentelemetry import trace

__all__ = ["Tracing"]

_Work = Run[Any] | Request | GadgetCall | HostedCall

_PROVIDER_NAMES = {
    "google": "gcp.gemini",
    "azure": "azure.ai.openai",
    "bedrock": "aws.bedrock",
    "vertex": "gcp.vertex_ai",
}
_FINISH_REASONS = {"done": "stop", "refusal": "content_filter", "interrupted": "error"}
_REPLY_EVENTS = frozenset({"text", "thinking", "gadget_arguments", "object", "hosted_call"})


@dataclass(slots=True)
class _Open:
    hook: Tracing
    work: _Work
    span: trace.Span
    waiting_since: float | None  # for a request, until its first chunk
    has_outcome: bool = False


# For each tracer provider. Hooks share it because, after a hand-off, those of both agents see the same work.
_innermost: ContextVar[dict[object, _Open]] = ContextVar("midstream spans")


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
        self._provider = tracer_provider

    @asynccontextmanager
    async def around(self, work: _Work) -> AsyncIterator[Callable[[Any], None] | None]:
        if (current := self._current()) and current.work is work:
            if self._agent_name:
                current.span.set_attribute("gen_ai.agent.name", self._agent_name)
            yield None
            return
        with self._span(work) as opened:
            yield partial(self._record, opened) if opened.span.is_recording() else None
            if isinstance(work, GadgetCall) and not opened.has_outcome:
                opened.span.set_attribute("midstream.call.status", "paused")

    def on_event(self, event: Event) -> None:
        current = self._current()
        if current is None or current.hook is not self:
            return
        if current.waiting_since is not None and event.type in _REPLY_EVENTS:
            waited, current.waiting_since = time.perf_counter() - current.waiting_since, None
            current.span.set_attribute("gen_ai.response.time_to_first_chunk", waited)
        if event.type == "handoff" or event.type == "compaction":
            current.span.add_event(f"midstream.{event.type}", asdict(event))
        elif event.type == "hosted_call":
            with self._span(event):
                pass
        elif event.type == "gadget_result":
            result = event.result
            if getattr(current.work, "invocation_id", None) != result.invocation_id:  # it never ran
                with self._span(
                    GadgetCall(result.gadget_name, result.parameters, result.invocation_id)
                ) as opened:
                    self._record(opened, result)

    def _current(self) -> _Open | None:
        return _innermost.get({}).get(self._provider)

    @contextmanager
    def _span(self, work: _Work) -> Iterator[_Open]:
        operation, subject, attributes = self._describe(work)
        is_request = isinstance(work, Request)
        if is_request and (run := self._current()) and isinstance(run.work, Run):  # its model is now known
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
            opened = _Open(self, work, span, time.perf_counter() if is_request else None)
            token = _innermost.set(_innermost.get({}) | {self._provider: opened})
            try:
                yield opened
            except Exception as error:
                self._fail(span, type(error).__name__, str(error))
                raise
            finally:
                _innermost.reset(token)

    def _describe(self, work: _Work) -> tuple[str, str | None, dict[str, Any]]:
        attributes: dict[str, Any]
        if isinstance(work, Request):
            attributes = {
                "gen_ai.provider.name": _PROVIDER_NAMES.get(work.model.provider, work.model.provider),
                "gen_ai.request.model": work.model.name,
                "gen_ai.request.stream": True,
                "gen_ai.request.temperature": work.temperature,
                "gen_ai.request.max_tokens": work.max_tokens,
                "gen_ai.request.reasoning.level": work.reasoning if isinstance(work.reasoning, str) else None,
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
        if isinstance(work, HostedCall):
            return "execute_tool", work.name, {"gen_ai.tool.name": work.name, "gen_ai.tool.type": "extension"}
        return "invoke_agent", self._agent_name, {"gen_ai.agent.name": self._agent_name}

    def _record(self, opened: _Open, outcome: RunResult[Any] | Step | GadgetResult) -> None:
        span, opened.has_outcome = opened.span, True
        if isinstance(outcome, GadgetResult):
            span.set_attribute("midstream.call.status", outcome.status)
            if outcome.status == "error":
                self._fail(span, "tool_error", outcome.text)
            if self._record_content:  # the arguments again, since a script starts before it is all written
                span.set_attribute("gen_ai.tool.call.arguments", _json(outcome.parameters))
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
        "gen_ai.usage.cache_write.input_tokens": usage.cache_write_tokens,
        "gen_ai.usage.reasoning.output_tokens": usage.reasoning_tokens,
    }
    return {key: count for key, count in counts.items() if count}


def _input_content(work: _Work) -> dict[str, str]:
    if isinstance(work, GadgetCall | HostedCall):
        arguments = work.input if isinstance(work, HostedCall) else work.parameters
        return {"gen_ai.tool.call.arguments": _json(arguments)}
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
    """Media are only named, since their data is large and their URL can hold a token."""
    described: list[dict[str, Any]] = []
    for part in parts:
        match part:
            case Text(text) if text:
                described.append({"type": "text", "content": text})
            case GadgetCall(name, parameters, id):
                described.append({"type": "tool_call", "id": id, "name": name, "arguments": parameters})
            case GadgetResult(invocation_id=id):
                described.append({"type": "tool_call_response", "id": id, "response": part.text})
                described += _parts(part.attachments)
            case Image():
                described.append({"type": "image"})
            case Document(name=name):
                described.append({"type": "document", "name": name})
    return described


def _json(value: object) -> str:
    return to_json(value, fallback=str).decode()
