"""All that a run is given. It never changes."""

from __future__ import annotations

import warnings
from collections.abc import Awaitable, Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from midstream._core.model import Markers, Model
from midstream._core.usage import Prices
from midstream._engine.calls.host import CallHost
from midstream._engine.calls.requests import Answerer, Approver
from midstream._engine.hooks import Hook
from midstream._engine.ledger import Budget
from midstream._engine.output.types import OutputType
from midstream._engine.retries import Retries
from midstream._engine.toolbox import Toolbox
from midstream._gadget import Gadget

# The model that answers every request in this context, whatever the agents name.
model_override: ContextVar[Model | None] = ContextVar("midstream model override", default=None)


class Recording(Protocol):
    """Stands between runs and their models, to record the replies or to replay them."""

    def model(self, named: str | Model | None, find: Callable[[], Model]) -> Model: ...
    def retries(self, usual: Retries) -> Retries: ...


recording_in_context: ContextVar[Recording | None] = ContextVar("midstream recording", default=None)
open_recordings: list[Recording] = []


def current_recording() -> Recording | None:
    """A thread does not inherit the context, and must not reach a provider during a replay."""
    if not (recordings := open_recordings[:]):
        return None
    own = recording_in_context.get()
    return own if own in recordings else recordings[-1]


@dataclass(eq=False, repr=False, kw_only=True)
class Profile:
    """One agent's settings. A hand-off passes the run from one profile to another."""

    models: tuple[str | Model | None, ...]  # its model, and then its fall-backs
    find_model: Callable[[str | None], Model]
    new_retries: Callable[[], Retries]
    system_prompt: str | Callable[..., Any] | None
    toolbox: Toolbox
    protocol: Literal["auto", "blocks", "native"]
    markers: Markers
    eager: bool
    temperature: float | None
    max_tokens: int | None
    reasoning: str | int | None
    provider_options: Mapping[str, Any]
    hooks: tuple[Hook, ...]
    approve: Approver | None
    ask_human: Answerer | None
    check: Callable[..., Any] | None
    max_repairs: int
    summarize: bool | str | Model
    prices: Mapping[str | None, Prices]  # by the name of a model, or None for the first
    context_window: int | None

    def warn_of_missing_deps(self) -> None:
        if names := [name for name, gadget in self.toolbox.gadgets.items() if gadget._wants_deps]:
            warnings.warn(
                f"The run has no deps, and the GadgetContext of {', '.join(names)} asks for them. "
                "Pass deps=... to the run.",
                stacklevel=4,
            )


class Plan(NamedTuple):
    """The first agent, and what holds for the whole run."""

    profile: Profile
    max_steps: int
    max_cost: float | Budget | None
    max_concurrency: int
    output: OutputType | None = None
    keep_elements: bool = True
    deps: Any = None
    outer: CallHost | None = None  # for a sub-agent, the call that it runs in
    override: Model | None = None
    hooks: tuple[Hook, ...] = ()  # the run's own, after those of any agent


class Handoff(Gadget):
    """A gadget whose success passes the conversation to the agent that `target` gives."""

    target: Callable[[], Awaitable[Profile]]
