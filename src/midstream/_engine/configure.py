"""The agent that has the conversation: its model, its fall-backs, and each step's configuration."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from midstream._core.awaiting import awaited
from midstream._core.checks import check_kind
from midstream._core.encoding import well_formed
from midstream._core.errors import AuthenticationError, ContextTooLongError, ModelError, UsageError
from midstream._core.messages import Message
from midstream._core.model import Model, Request
from midstream._core.usage import Prices, Usage
from midstream._engine.calls.requests import Callbacks
from midstream._engine.calls.scope import CallRules, RunScope
from midstream._engine.context.compaction import Window
from midstream._engine.fallback import Models
from midstream._engine.hooks import Hooks
from midstream._engine.output.display import Retry
from midstream._engine.output.types import OutputType
from midstream._engine.plan import Handoff, Plan, Profile, model_override
from midstream._engine.state.records import OpenStep
from midstream._engine.state.state import State
from midstream._engine.toolbox import Offer
from midstream._gadget.invocation import given_deps, with_deps
from midstream._models.prices import Charge

logger = logging.getLogger("midstream.run")

# The window of a model that refuses a prompt is unknown, so the prompt is cut until it is taken.
_MOST_OVERFLOWS = 6
_SMALLEST_WINDOW = 3_000  # a prompt that was cut to this and is still refused has some other fault

# What a request is taken to cost at most, where no setting says.
ASSUMED_WINDOW = 200_000
_ASSUMED_MAX_TOKENS = 32_000


class StepConfig(NamedTuple):
    """All that one step needs."""

    profile: Profile
    model: Model
    prices: Prices | None
    request: Request
    rules: CallRules
    handoffs: tuple[str, ...] = ()  # the gadgets that would hand the conversation off
    checks: Sequence[Callable[..., Any]] = ()
    output: OutputType | None = None
    keep_elements: bool = True

    async def for_messages(self, messages: tuple[Message, ...]) -> StepConfig:
        """With the request as it is sent, after the hooks. A gadget that they leave out does not run."""
        request, rules = self.request, self.rules
        if request.messages != messages:
            request = replace(request, messages=messages)
        request = await rules.hooks.before_request(request)
        if request is self.request:
            return self
        if request.gadgets is not self.request.gadgets:
            offered = {spec.name for spec in request.gadgets}
            rules = rules._replace(gadgets={name: g for name, g in rules.gadgets.items() if name in offered})
        return self._replace(request=request, rules=rules._replace(messages=request.messages))


class ActiveAgent:
    """The first agent's hooks and check go on applying after a hand-off, and its callbacks stand in."""

    def __init__(self, plan: Plan, profile: Profile, way: tuple[str, ...], scope: RunScope) -> None:
        first, deps, state, ledger = plan.profile, plan.deps, scope.log.state, scope.ledger
        if deps is None and profile is not first:
            profile.warn_of_missing_deps()
        self.profile = profile
        self.handoffs = way
        own_hooks = (
            hook for hook in profile.settings.hooks if not any(hook is h for h in first.settings.hooks)
        )
        outer = plan.outer
        guards = (
            [(h, f"{p}{outer.call.invocation_id}/") for h, p in outer.rules.hooks.guards] if outer else ()
        )
        self.hooks = Hooks([*first.settings.hooks, *own_hooks, *plan.hooks], deps, guards)
        self._plan = plan
        self._scope = scope
        self._conversation = state.conversation
        self._checks = [*dict.fromkeys(filter(None, [profile.settings.check, first.settings.check]))]
        callbacks = (
            profile.settings.approve or first.settings.approve,
            profile.settings.ask_human or first.settings.ask_human,
        )
        self._callbacks = Callbacks(*(callback and with_deps(callback, deps) for callback in callbacks))
        self.models = Models(profile, plan.override or model_override.get(), state.models_failed)
        for choice in self.models.choices:
            ledger.require_price(choice.model.info, choice.prices)
        if not isinstance(profile.settings.summarize, bool):
            with suppress(AuthenticationError):  # compaction then does without a summary
                model, prices, _ = self.models.find(profile.settings.summarize)
                ledger.require_price(model.info, prices)
        if plan.output and not plan.keep_elements:
            plan.output.require_forgettable(has_check=bool(self._checks))
        self._offer: Offer | None = None  # of the last step, which the next usually shares
        self._prompt: str | None = None
        self._open_window()

    async def configure(self, *, allow_calls: bool = True) -> StepConfig:
        profile, output, choice = self.profile, self._plan.output, self.models.current
        settings = profile.settings
        messages = tuple(self._conversation.messages)
        offer = await profile.toolbox.offer(messages, self._plan.deps)
        prompt = settings.system_prompt
        if callable(prompt):
            prompt = await awaited(given_deps(prompt, self._plan.deps)())
            check_kind("What system_prompt returns", prompt, str | None, "a string")
        if offer is not self._offer or prompt != self._prompt:
            self._offer, self._prompt = offer, prompt
            stored = [message.text for message in self._conversation.system]
            texts = [prompt, *stored, *offer.instructions, output.instruction if output else None]
            self._system = well_formed("\n\n".join(filter(None, texts)))
            self._handoffs = tuple(name for name, g in offer.gadgets.items() if isinstance(g, Handoff))
        self.window.fixed = len(self._system) + offer.characters
        info = choice.model.info
        protocol = info.protocol if settings.protocol == "auto" else settings.protocol
        request = Request(
            model=info,
            messages=messages,
            system=self._system,
            gadgets=offer.specs,
            web_search=offer.web_search,
            markers=settings.markers if protocol == "blocks" else None,
            allow_calls=allow_calls,
            output_schema=output.schema if output else None,
            temperature=settings.temperature,
            max_tokens=settings.max_tokens,
            reasoning=settings.reasoning,
            provider_options=self.models.provider_options,
        )
        rules = CallRules(
            offer.gadgets,
            self.hooks,
            self._callbacks,
            settings.eager,
            self.window.result_limit,
            request.messages,
        )
        return StepConfig(
            profile,
            choice.model,
            choice.prices,
            request,
            rules,
            self._handoffs,
            self._checks,
            output,
            self._plan.keep_elements,
        )

    async def configure_resumption(self, state: State) -> StepConfig:
        """For the step that is open. Raises `UsageError` if this agent cannot take it up as asked."""
        assert state.step
        config, gadgets = await self.configure(), self.profile.toolbox.gadgets
        require_gadgets(state.step, gadgets)
        for record in state.step.unfinished():
            gadget = gadgets.get(record.call.gadget_name)
            if gadget and record.answer and record.answer.parameters is not None:
                try:
                    await gadget._validated(gadget._respell(record.answer.parameters))
                except ValueError as error:
                    raise UsageError(
                        f"The request {record.call.invocation_id!r} stays open. {error}"
                    ) from None
        handoffs = tuple(name for name, gadget in gadgets.items() if isinstance(gadget, Handoff))
        return config._replace(
            rules=config.rules._replace(may_pause=not state.step.moved_on), handoffs=handoffs
        )

    def configure_summary(self, config: StepConfig, system: str, max_tokens: int) -> StepConfig:
        """A step with no gadgets, on the model that `summarize` names or else on this one."""
        named, model, prices = self.profile.settings.summarize, config.model, config.prices
        if not isinstance(named, bool):
            model, prices, _ = self.models.find(named)
        self._scope.ledger.require_price(model.info, prices)
        request = Request(model=model.info, messages=(), system=system, max_tokens=max_tokens)
        return StepConfig(self.profile, model, prices, request, config.rules._replace(gadgets={}))

    async def reserve(self, config: StepConfig) -> bool:
        """Wait until the budgets allow this request. False once one is spent."""
        ledger = self._scope.ledger
        if not ledger.budgets:
            return True
        # Until one of a sub-agent's requests has been priced, each is taken to fill the window.
        dearest = ledger.dearest(config.profile)
        unknown = dearest is None and self._plan.outer is not None
        prompt = (self.window.tokens or ASSUMED_WINDOW) if unknown else 2 * self.window.estimate()
        usage = Usage(prompt, config.request.max_tokens or _ASSUMED_MAX_TOKENS)
        at_most = max(dearest or 0.0, Charge(config.model.info, config.prices, usage).dollars() or 0.0)
        with self._scope.requests.outer_clocks_stopped():  # waiting for a budget is no part of a timeout
            return await ledger.reserve(at_most)

    def replied(self, usage: Usage) -> None:
        self.window.report(usage.input_tokens)
        self.models.retries.reset()
        self._overflows = 0

    def after_failure(self, error: ModelError) -> Retry | None:
        """Try the same model again, with a shorter prompt if need be, or else the next model."""
        models = self.models
        if isinstance(error, ContextTooLongError) and self._overflows < _MOST_OVERFLOWS:
            self._overflows += 1
            worth_cutting = self._overflows == 1 or self.window.estimate() > _SMALLEST_WINDOW
            if worth_cutting and self.window.overflowed():
                logger.info("Retrying with a shorter prompt after: %s", error)
                return Retry(models.retries.used + self._overflows, 0.0, models.current.model.info.name)
        before, retry = models.current, models.after_failure(error)
        if models.current is not before:
            self._open_window()
        return retry

    def _open_window(self) -> None:
        profile, choice = self.profile, self.models.current
        tokens = profile.settings.context_window if choice.is_first else None
        self.window = Window(self._conversation, choice.model.info, tokens, profile.settings.max_tokens or 0)
        self._overflows = 0


def require_gadgets(step: OpenStep, names: Collection[str]) -> None:
    """A call that is refused, or that a new prompt turns down, needs no gadget."""
    for record in step.unfinished() if step.has_answers or not step.moved_on else ():
        if record.call.gadget_name not in names and not record.refusal:
            raise UsageError(
                f"The history has a waiting call of {record.call.gadget_name!r}, and this agent has no such "
                "gadget. Resume with an agent that has it."
            )


async def follow_handoffs(first: Profile, names: Sequence[str]) -> tuple[Profile, tuple[str, ...]]:
    """The agent that these hand-off gadgets lead to, and the way there with any circles taken out."""
    way, profiles = list[str](), [first]
    for name in names:
        gadget = profiles[-1].toolbox.gadgets.get(name)
        if not isinstance(gadget, Handoff):
            logger.warning(
                "The history was handed off by %r, which is gone. The agent before it goes on.", name
            )
            break
        way.append(name)
        profiles.append(await gadget.target())
        place = profiles.index(profiles[-1])
        del way[place:], profiles[place + 1 :]
    return profiles[-1], tuple(way)
