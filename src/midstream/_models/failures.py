"""What a provider says of a failure, as a typed error."""

import math
import re
import time
from collections.abc import Mapping
from typing import Any

from pydantic_core import from_json, to_json

from midstream._core.errors import (
    AuthenticationError,
    BadRequestError,
    ContextTooLongError,
    ModelError,
    OverloadedError,
    QuotaError,
    RateLimitError,
)
from midstream._models.families import retirement
from midstream._models.schemas import Json

# An error inside a stream has no HTTP status, so its type stands for one.
_CODES = {
    400: {"invalid_request_error", "invalid_prompt", "invalid_argument", "data_residency_mismatch"},
    401: {"authentication_error", "invalid_api_key", "permission_error"},
    413: {"request_too_large"},
    404: {"not_found_error", "model_not_found"},
    429: {"rate_limit_error", "rate_limit_exceeded", "too_many_requests", "resource_exhausted"},
}
_QUOTA_CODE = r"insufficient_quota|billing_|credit_balance|spend_limit|usage_limit|perday"
_CONTEXT_CODE = r"context_length_exceeded|exceed_context_size|context_window_exceeded"
_POLICY_CODE = r"content_filter|_policy\b|policy_violation|moderation|data_inspection_failed"

# Several providers tell these apart from any other bad request by their words alone.
_QUOTA_WORDS = r"credit balance|usage limits?\b|spend(ing)? limit"
_KEY_WORDS = r"(incorrect|invalid) api.key|api.key (not valid|expired)"
_POLICY_WORDS = (
    r"\bflagged\b|moderation|guardrail|prompt injection|safety system"
    r"|(content|usage|safety)( \w+)? (filter|polic|guideline)"
)
_RATE_WORDS = r"rate.?limit|throttl|too many requests|per.(minute|min|day)\b|\b[TR]PM\b|wait before trying"
_CONTEXT_WORDS = (
    r"context.?(length|window|size|limit|shift)"
    r"|max(imum)?.(prompt|model|input|sequence|seq|allowed input).len"
    r"|(prompt|input|request|conversation|messages?)( length)? (is |was |are )?too long"
    r"|(prompt|input) is too large (for this model|to process)"
    r"|(prompt|input|messages?|request)\b.{0,50}\b(exceed\w*|more than|longer than) .{0,40}(token|length)"
    r"|((prompt|input|total|message|sequence).(token|length)|token count).{0,50}\bexceed"
    r"|token limit exceeded|tokens.{0,20}over the limit|>= n_ctx|max_tokens must be at least 1, got -"
    r"|too many (input )?tokens|exceeded model token limit|reduce the length of the|range of input length"
    r"|`inputs`( tokens \+| must have less)|available context|context overflow|超长|上下文长度"
)
# A limit on the reply alone, which no shorter prompt would meet.
_OUTPUT_WORDS = r"max\w*_tokens`? must be less than|output token limit"
_NO_TOOLS_WORDS = (
    r"--jinja|--enable-auto-tool-choice|(not|n't|that) support (tool|function)"
    r"|(tools?|tool use|(tool|function).calling)\W{1,3}(is |are )?(not supported|unsupported|not enabled)"
)
_RETIRED_WORDS = (
    r"model\b.{0,80}(deprecated|retired|decommissioned|no longer (available|supported)|end of (its )?life)"
)
_UNKNOWN_MODEL_WORDS = (
    r"model\b.{0,80}(not.(exist|found)|identifier is invalid)|(invalid|unknown|not a valid) model\b"
)
_RETRY_HEADERS = {"retry-after-ms": 0.001, "retry-after": 1.0}
_MAX_SEARCHED_CHARACTERS = 10_000
_ABSENT_ADVICE = " (Check the model's name and the base URL.)"
_POLICY_ADVICE = " (The provider's content policy refused this. Change what is asked.)"


def refused(status: int, headers: Mapping[str, str], content: bytes) -> ModelError:
    """The error for a response that is not a stream of events."""
    if 300 <= status < 400:
        return BadRequestError(
            f"It redirects to {headers.get('location', 'another address').partition('?')[0]}. A key is "
            "never sent on by a redirect: if you trust that address, use it in the base URL.",
            status=status,
        )
    text = content.decode(errors="replace").strip()
    try:
        payload = from_json(text)
    except ValueError:
        payload = _page(text) if text.startswith("<") else text or "The response has no body."
    if isinstance(payload, list) and payload:
        payload = payload[0]
    if status >= 400:
        error = reported(payload, status)
        if status == 402 and any(
            name in headers for name in _RETRY_HEADERS
        ):  # The account has credit, or soon will.
            error = RateLimitError(error.message, status=status, request_id=error.request_id)
    elif isinstance(payload, dict) and payload.get("error"):
        error = reported(payload)
    else:
        found = payload if isinstance(payload, str) else f"It sent a plain JSON body: {text}"
        error = ModelError(
            f"A stream of events was asked for; check that the base URL is of an API that streams. {found}",
            status=status,
        )
    if (delay := _retry_after(headers)) is not None:
        error.retry_after = delay
    final = isinstance(error, QuotaError) or error.message.endswith(_POLICY_ADVICE)
    if (advice := headers.get("x-should-retry")) in ("true", "false") and not final:
        error.retryable = advice == "true"
    return error


def reported(payload: Any, status: int | None = None) -> ModelError:
    """The error that a response's body describes or, with no `status`, an event in a stream."""
    outer: Json = payload if isinstance(payload, dict) else {"message": payload}
    error: Json = outer["error"] if isinstance(outer.get("error"), dict) else outer
    message = _message(error)
    codes = [str(error.get(field)).lower() for field in ("code", "status_code", "type", "status")]
    details = to_json(error.get("details")).decode()
    stated = status or next((int(code) for code in codes if re.fullmatch(r"[45]\d\d", code)), None)
    usual = 400 if "image" in codes[0] else 500
    implied = stated or next((key for code in codes for key, known in _CODES.items() if code in known), usual)
    kind, advice = _kind(implied, " ".join([*codes, details.lower()]), message)
    if implied == 402 and b"in_flight" in to_json(error.get("metadata")):
        kind = RateLimitError  # OpenRouter has set the credit aside for requests that are still running.
    delay = re.search(r'"retryDelay":"(\d+(?:\.\d+)?)s"', details)
    return kind(
        message + advice,
        status=stated,
        request_id=str(outer["request_id"]) if outer.get("request_id") else None,
        retry_after=float(delay[1]) if delay else None,
        # In mid-stream this is the model's slip, not the request's, and another try may go well.
        retryable=True if status is None and "tool_use_failed" in codes else None,
    )


def is_gone(error: ModelError) -> bool:
    """Whether the model is retired, or for some other reason not to be had at this address."""
    if type(error) is not BadRequestError:
        return False
    absent = error.status in (404, 410) or _ABSENT_ADVICE in error.message
    return absent or says(f"{_RETIRED_WORDS}|{_UNKNOWN_MODEL_WORDS}", error.message)


def retirement_advice(error: ModelError, model: str) -> str:
    """What to add to an error that says that a model is not there."""
    announced = says(_RETIRED_WORDS, error.message)
    return retirement(model, announced=announced) if is_gone(error) and names_a_model(error) else ""


def says(pattern: str, text: str) -> bool:
    """Patterns are compiled when a request first fails, which keeps that time out of the import."""
    return re.search(pattern, text[:_MAX_SEARCHED_CHARACTERS], re.IGNORECASE) is not None


def names_a_model(error: ModelError) -> bool:
    """A path such as `/v1/models`, which a server may list when it lacks another, does not count."""
    return says(r"(?<!/)model", error.message.removesuffix(_ABSENT_ADVICE))


def no_answer(ending: str) -> ModelError:
    """The error for an ending that leaves a reply unusable, through no fault of the request."""
    return ModelError(f"The reply ended with {ending}, so it is no answer.", retryable=True)


def _kind(status: int, codes: str, message: str) -> tuple[type[ModelError], str]:
    if status == 402 or says(_QUOTA_CODE, codes) or (status in (400, 403) and says(_QUOTA_WORDS, message)):
        return QuotaError, ""
    if says(_POLICY_CODE, codes) or (status in (400, 403, 500) and says(_POLICY_WORDS, message)):
        return BadRequestError, _POLICY_ADVICE
    if status in (401, 403) or "api_key_invalid" in codes or (status == 400 and says(_KEY_WORDS, message)):
        return AuthenticationError, ""
    if status == 429:
        return RateLimitError, ""
    if says(_RATE_WORDS, f"{codes} {message}") and status in (400, 413, 500):
        # With 413, one request is larger than a whole minute's allowance, so waiting cannot help.
        return (BadRequestError if status == 413 else RateLimitError), ""
    if says(_NO_TOOLS_WORDS, message):
        return BadRequestError, ' (With protocol="blocks", gadgets need no support for tools.)'
    too_long = status <= 502 and says(_CONTEXT_WORDS, message) and not says(_OUTPUT_WORDS, message)
    if too_long or status == 413 or says(_CONTEXT_CODE, codes):
        return ContextTooLongError, ""
    if status in (404, 405) or (status == 400 and "model_not_found" in codes):
        return BadRequestError, _ABSENT_ADVICE
    return (OverloadedError if status in (408, 409) or status >= 500 else BadRequestError), ""


def _message(error: Json) -> str:
    said = error.get("message") or error.get("error") or error.get("detail") or error
    metadata = error.get("metadata")
    upstream = metadata.get("raw") if isinstance(metadata, dict) else None
    param = error.get("param")
    if isinstance(param, str) and isinstance(said, str) and param not in said:
        said += f" [{param}]"
    return ": ".join(
        words if isinstance(words, str) else to_json(words).decode() for words in (said, upstream) if words
    )


def _page(html: str) -> str:
    title = re.search(r"<(?:title|h1)[^<>]*>([^<]+)", html, re.IGNORECASE)
    named = f" ({' '.join(title[1].split())})" if title else ""
    return f"It sent an HTML page{named}, as a proxy or a web site would."


def _retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in _RETRY_HEADERS.items():
        try:
            delay = float(headers.get(name, "")) * unit
        except ValueError:
            continue
        if 0 < delay < math.inf:
            return delay
    from email.utils import mktime_tz, parsedate_tz

    try:
        date = parsedate_tz(headers.get("retry-after", ""))
        return max(0.0, mktime_tz(date) - time.time()) if date else None
    except (ValueError, OverflowError):
        return None
