"""The keywords of an agent and its runs: their types, and the checks on them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, TypedDict

from midstream._agent.client import Client
from midstream._agent.object_stream import StepHandler
from midstream._agent.settings import GadgetLike, PriceList
from midstream._core.checks import check_function, check_kind, check_names, check_number
from midstream._core.errors import UsageError, did_you_mean
from midstream._core.history import History
from midstream._core.model import Markers, Model
from midstream._engine.calls.requests import Answerer, Approver
from midstream._engine.hooks import Hook
from midstream._engine.ledger import Budget
from midstream._engine.plan import SystemPrompt

if TYPE_CHECKING:
    from midstream._agent.agent import Agent
    from midstream._agent.midstream import Midstream
    from midstream._store.conversation import Conversation

Answers = Mapping[str, Any]
Schema = dict[str, Any]  # a JSON Schema, or the field shorthand

_OTHER_LIBRARIES = {
    "tools": "gadgets=",
    "instructions": "system_prompt=",
    "system": "system_prompt=",
    "output_type": "agent.run(prompt, output=...)",
    "output": "agent.run(prompt, output=...)",
    "deps": "agent.run(prompt, deps=...)",
    "deps_type": "agent.run(prompt, deps=...)",
    "max_turns": "max_steps=",
    "handoffs": "gadgets=[other.as_handoff(name=...)]",
    "api_key": "client=Midstream(api_key=...)",
    "base_url": "client=Midstream(base_url=...)",
}


class RunOptions(TypedDict, total=False):
    history: History | None
    conversation: Conversation | None
    deps: Any
    answers: Answers | None


class ObjectOptions(RunOptions, total=False):
    on_step_finish: StepHandler | None
    max_steps: int


class StreamOptions(ObjectOptions, total=False):
    keep_elements: bool


class AgentOptions(TypedDict, total=False):
    model: str | Model | None
    gadgets: Iterable[GadgetLike | Iterable[GadgetLike]]
    system_prompt: SystemPrompt | None
    client: Midstream | None
    max_steps: int
    protocol: Literal["auto", "blocks", "native"]
    markers: Markers
    eager: bool
    max_concurrency: int
    temperature: float | None
    max_tokens: int | None
    reasoning: str | int | None
    provider_options: Mapping[str, Any] | None
    hooks: Sequence[Hook]
    approve: Approver | None
    ask_human: Answerer | None
    max_cost: float | Budget | None
    prices: PriceList | None
    context_window: int | None
    fallbacks: Sequence[str | Model]
    check: Callable[..., object] | None
    max_repairs: int
    summarize: bool | str | Model
    scripts: bool


class UnknownOption(UsageError, TypeError):
    """Python's own error for an unknown keyword is a TypeError, and programs may catch that."""


def check_options(given: Iterable[str]) -> None:
    known = AgentOptions.__annotations__
    for name in given:
        if name not in known:
            hint = (
                f" Use {_OTHER_LIBRARIES[name]}." if name in _OTHER_LIBRARIES else did_you_mean(name, known)
            )
            hint = hint or f" There are: {', '.join(known)}."
            raise UnknownOption(f"There is no agent option {name!r}.{hint}")


def _check_model(name: str, model: object) -> None:
    if not (isinstance(model, str) or (hasattr(model, "stream") and hasattr(model, "info"))):
        raise UsageError(f"{name} must be a name such as 'openai:gpt-4o', or a Model; got {model!r}.")


def refusing_unknown_options(initialise: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(initialise)
    def checked(self: Agent, *args: Any, **options: Any) -> None:
        check_options(options)
        initialise(self, *args, **options)

    return checked


def check_settings(agent: Agent) -> None:
    if agent.model is not None:
        _check_model("model", agent.model)
    check_kind("fallbacks", agent.fallbacks, list | tuple, "a list of models")
    for fallback in agent.fallbacks:
        _check_model("Each of fallbacks", fallback)
    if not isinstance(agent.summarize, bool):
        _check_model("summarize, unless it is True or False,", agent.summarize)
    if not callable(agent.system_prompt):
        check_kind("system_prompt", agent.system_prompt, str | None, "a string, or a function of deps")
    check_kind("client", agent.client, Client | None, "a Midstream")
    check_kind("markers", agent.markers, Markers, "Markers(start=..., argument=..., end=...)")
    for name in ("eager", "scripts"):
        check_kind(name, getattr(agent, name), bool, "True or False")
    if isinstance(agent.reasoning, bool) or not isinstance(agent.reasoning, str | int | None):
        raise UsageError(
            f"reasoning must be an effort such as 'low', or a number of tokens; got {agent.reasoning!r}."
        )
    check_kind("provider_options", agent.provider_options, Mapping | None, "a dict")
    check_kind("hooks", agent.hooks, Iterable, "a list of hooks")
    check_names([str(agent.protocol)], ("auto", "blocks", "native"), "protocol")
    for name in ("approve", "ask_human", "check"):
        check_function(name, getattr(agent, name))
    check_number("max_repairs", agent.max_repairs, whole=True, zero=True, optional=False)
    for name in ("max_steps", "max_concurrency", "max_tokens", "context_window"):
        check_number(
            name, getattr(agent, name), whole=True, optional=name in ("max_tokens", "context_window")
        )
    check_number("temperature", agent.temperature, zero=True)
    if not isinstance(agent.max_cost, Budget):
        check_number("max_cost", agent.max_cost, zero=True)
