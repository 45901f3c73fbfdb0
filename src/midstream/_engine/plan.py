"""All that a run is given. It never changes."""

from __future__ import annotations

import warnings
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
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


SystemPrompt = str | Callable[..., str | Awaitable[str | None] | None]


class DefaultSteps(int):
    """The `max_steps` of an agent that was given none. Asking for an object lowers only this."""


@dataclass(frozen=True, eq=False, kw_only=True)
class Settings:
    """The options of `Agent` that a run uses as they were given. `Agent` describes them."""

    system_prompt: SystemPrompt | None = None
    max_steps: int = field(default=DefaultSteps(20))
    protocol: Literal["auto", "blocks", "native"] = "auto"
    markers: Markers = field(default=Markers(), repr=False)
    eager: bool = True
    max_concurrency: int = 256
    temperature: float | None = None
    max_tokens: int | None = None
    reasoning: str | int | None = None
    hooks: Sequence[Hook] = ()
    approve: Approver | None = None
    ask_human: Answerer | None = None
    max_cost: float | Budget | None = None
    context_window: int | None = None
    check: Callable[..., object] | None = None
    max_repairs: int = 2
    summarize: bool | str | Model = False


@dataclass(eq=False, repr=False, kw_only=True)
class Profile:
    """One agent, made ready to run. A hand-off passes the run from one profile to another."""

    settings: Settings
    models: tuple[str | Model | None, ...]  # its model, and then its fall-backs
    find_model: Callable[[str | None], Model]
    new_retries: Callable[[], Retries]
    toolbox: Toolbox
    provider_options: Mapping[str, Any]
    prices: Mapping[str | None, Prices]  # by the name of a model, or None for the first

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
    max_cost: float | Budget | None
    output: OutputType | None = None
    keep_elements: bool = True
    deps: Any = None
    outer: CallHost | None = None  # for a sub-agent, the call that it runs in
    override: Model | None = None
    hooks: tuple[Hook, ...] = ()  # the run's own, after those of any agent


class Handoff(Gadget):
    """A gadget whose success passes the conversation to the agent that `target` gives."""

    target: Callable[[], Awaitable[Profile]]
