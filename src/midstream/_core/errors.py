"""Every error that midstream raises.

MidstreamError
├── UsageError
├── HistoryError
├── GadgetError
├── LimitExceeded
├── IncompleteRun
├── InvalidOutput
├── ConversationBusy
├── StoreError
└── ModelError
    ├── AuthenticationError
    ├── QuotaError
    ├── BadRequestError
    │   └── ContextTooLongError
    ├── RateLimitError
    ├── OverloadedError
    ├── ConnectionFailed
    └── StreamInterrupted
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from midstream._core.results import RunResult


class MidstreamError(Exception):
    """The base of every error. When it ended a run, `result` holds the work done so far."""

    result: RunResult[Any] | None = None


class UsageError(MidstreamError):
    """A setting, an argument or an order of calls that cannot work."""


class HistoryError(MidstreamError):
    """A stored history is damaged, or newer than this release."""


class GadgetError(MidstreamError):
    """Raised by a gadget to fail with exactly this message, which the model reads."""


class LimitExceeded(MidstreamError):
    """Something is past a stated limit of size, nesting or count."""


class IncompleteRun(MidstreamError):
    """A call that promises an answer has none, because the run stopped short of `done`."""

    result: RunResult[Any]

    @property
    def text(self) -> str:
        """The last reply, as far as it got."""
        return self.result.text


class InvalidOutput(MidstreamError):
    """The model's answer does not fit the output type, or fails a check. `text` is what it wrote."""

    def __init__(self, message: str, *, text: str = "") -> None:
        super().__init__(message)
        self.text = text


class ConversationBusy(MidstreamError):
    """Another run has the conversation."""


class StoreError(MidstreamError):
    """A store cannot be reached or written, or is damaged or newer than this release."""


class ModelError(MidstreamError):
    """A request to a model failed. The run sends it again if it is `retryable`."""

    retryable = False

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        request_id: str | None = None,
        retry_after: float | None = None,
        retryable: bool | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        self.status = status
        self.request_id = request_id
        self.retry_after = retry_after
        if retryable is not None:
            self.retryable = retryable


class AuthenticationError(ModelError):
    """The key is missing, wrong, or not allowed to do this."""


class QuotaError(ModelError):
    """The account is out of credit or past its spending limit."""


class BadRequestError(ModelError):
    """The provider will not take this request as it is."""


class ContextTooLongError(BadRequestError):
    """The prompt does not fit the model's window."""


class RateLimitError(ModelError):
    """Too many requests or tokens in a short time."""

    retryable = True


class OverloadedError(ModelError):
    """The provider is overloaded or failed on its side."""

    retryable = True


class ConnectionFailed(ModelError):
    """The provider could not be reached."""

    retryable = True


class StreamInterrupted(ModelError):
    """A reply broke off or stalled, or what a stream had given was withdrawn."""

    retryable = True


def did_you_mean(name: str, known: Iterable[str]) -> str:
    """A sentence, with a leading space, that offers the nearest known name. Empty if none is near."""
    from difflib import get_close_matches

    spellings = {candidate.lower(): candidate for candidate in known}
    nearest = get_close_matches(name[:200].lower(), spellings, n=1)
    return f" Did you mean {spellings[nearest[0]]!r}?" if nearest else ""
