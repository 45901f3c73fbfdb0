"""Streaming LLM agents whose gadgets start while the model is still talking."""

from importlib import import_module
from typing import TYPE_CHECKING

from midstream._agent.agent import Agent
from midstream._agent.client import ModelCatalog, model_catalog
from midstream._agent.handlers import (
    CollectedEvents,
    EventHandlers,
    collect_events,
    collect_text,
    run_with_handlers,
)
from midstream._agent.midstream import Midstream
from midstream._agent.object_stream import ObjectStream, SyncObjectStream
from midstream._agent.run import Run
from midstream._core.errors import (
    AuthenticationError,
    BadRequestError,
    ConnectionFailed,
    ContextTooLongError,
    ConversationBusy,
    GadgetError,
    HistoryError,
    IncompleteRun,
    InvalidOutput,
    LimitExceeded,
    MidstreamError,
    ModelError,
    OverloadedError,
    QuotaError,
    RateLimitError,
    StoreError,
    StreamInterrupted,
    UsageError,
)
from midstream._core.events import (
    ApprovalRequiredEvent,
    CompactionEvent,
    Event,
    FinishEvent,
    GadgetArgumentsEvent,
    GadgetCallEvent,
    GadgetProgressEvent,
    GadgetResultEvent,
    HandoffEvent,
    HumanInputRequiredEvent,
    ObjectEvent,
    ResultRequiredEvent,
    RetryEvent,
    StepFinishEvent,
    TextEvent,
    ThinkingEvent,
    UserMessageEvent,
)
from midstream._core.history import HeldCall, History, PausedRun
from midstream._core.media import Document, Image
from midstream._core.messages import Citation, GadgetCall, GadgetResult, Message, ProviderData, Text
from midstream._core.model import (
    CallDelta,
    Delta,
    GadgetSpec,
    HostedCall,
    Markers,
    Model,
    ModelInfo,
    Request,
    Stop,
    ThinkingDelta,
)
from midstream._core.results import RunResult, Step
from midstream._core.usage import Prices, Usage
from midstream._engine.hooks import Hook
from midstream._engine.ledger import Budget
from midstream._engine.state.answers import Approve
from midstream._gadget import Gadget, GadgetContext, gadget

if TYPE_CHECKING:
    from midstream._store.conversation import Conversation
    from midstream._store.store import Store
else:

    def __getattr__(name: str) -> type:
        """A program with no store does not import one."""
        if name not in ("Conversation", "Store"):
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"midstream._store.{name.lower()}"), name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


AgentBuilder = Agent

__all__ = [
    "Agent",
    "AgentBuilder",
    "ApprovalRequiredEvent",
    "Approve",
    "AuthenticationError",
    "BadRequestError",
    "Budget",
    "CallDelta",
    "Citation",
    "CollectedEvents",
    "CompactionEvent",
    "ConnectionFailed",
    "ContextTooLongError",
    "Conversation",
    "ConversationBusy",
    "Delta",
    "Document",
    "Event",
    "EventHandlers",
    "FinishEvent",
    "Gadget",
    "GadgetArgumentsEvent",
    "GadgetCall",
    "GadgetCallEvent",
    "GadgetContext",
    "GadgetError",
    "GadgetProgressEvent",
    "GadgetResult",
    "GadgetResultEvent",
    "GadgetSpec",
    "HandoffEvent",
    "HeldCall",
    "History",
    "HistoryError",
    "Hook",
    "HostedCall",
    "HumanInputRequiredEvent",
    "Image",
    "IncompleteRun",
    "InvalidOutput",
    "LimitExceeded",
    "Markers",
    "Message",
    "Midstream",
    "MidstreamError",
    "Model",
    "ModelCatalog",
    "ModelError",
    "ModelInfo",
    "ObjectEvent",
    "ObjectStream",
    "OverloadedError",
    "PausedRun",
    "Prices",
    "ProviderData",
    "QuotaError",
    "RateLimitError",
    "Request",
    "ResultRequiredEvent",
    "RetryEvent",
    "Run",
    "RunResult",
    "Step",
    "StepFinishEvent",
    "Stop",
    "Store",
    "StoreError",
    "StreamInterrupted",
    "SyncObjectStream",
    "Text",
    "TextEvent",
    "ThinkingDelta",
    "ThinkingEvent",
    "Usage",
    "UsageError",
    "UserMessageEvent",
    "collect_events",
    "collect_text",
    "gadget",
    "model_catalog",
    "run_with_handlers",
]
