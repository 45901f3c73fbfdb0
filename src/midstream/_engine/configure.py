"""The agent that has the conversation: its model, its fall-backs, and each step's configuration."""

from __future__ import annotations

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from midstream._core.checks import check_kind
from midstream._core.encoding import well_formed
from midstream._core.errors import AuthenticationError, ContextTooLongError, ModelError
from midstream._core.model import Model, Request
from midstream._core.usage import Prices
from midstream._engine.calls.host import CallRules
from midstream._engine.calls.people import Callbacks
from midstream._engine.context.compaction import Window
from midstream._engine.context.conversation import Conversation
from midstream._engine.fallback import Models
from midstream._engine.hooks import Hooks
from midstream._engine.ledger import Ledger
from midstream._engine.output.display import Retry
from midstream._engine.plan import Handoff, Plan, Profile, model_override
from midstream._gadget.invocation import awaited, given_deps, with_deps

logger = logging.getLogger("midstream.run")

# The window of a model that refuses a prompt is unknown, so the prompt is cut until it is taken.
_MOST_OVERFLOWS = 6
_SMALLEST_WINDOW = 3_000  # a prompt that was cut to this and is still refused has some other fault


class StepConfig(NamedTuple):
    """All that one step needs."""

    profile: Profile
    model: Model
    prices: Prices | None
    request: Request
    rules: CallRules
    checks: Sequence[Callable[..., Any]] = ()


class ActiveAgent:
    """The first agent's hooks and check go on applying after a hand-off, and its callbacks stand in."""

    def __init__(
        self, plan: Plan, profile: Profile, conversation: Conversation, ledger: Ledger, failed: int
    ) -> None:
        first, deps = plan.profile, plan.deps
        self.profile = profile
        own_hooks = (hook for hook in profile.hooks if not any(hook is h for h in first.hooks))
        self.hooks = Hooks([*first.hooks, *own_hooks, *plan.hooks], deps)
        self._plan = plan
        self._conversation = conversation
        self._checks = [*dict.fromkeys(filter(None, [profile.check, first.check]))]
        callbacks = profile.approve or first.approve, profile.ask_human or first.ask_human
        self._callbacks = Callbacks(*(callback and with_deps(callback, deps) for callback in callbacks))
        self.models = Models(profile, plan.override or model_override.get(), failed)
        for choice in self.models.choices:
            ledger.require_price(choice.model.info, choice.prices)
        if not isinstance(profile.summarize, bool):
            with suppress(AuthenticationError):  # compaction then does without a summary
                model, prices, _ = self.models.find(profile.summarize)
                ledger.require_price(model.info, prices)
        if plan.output and not plan.keep_elements:
            plan.output.require_forgettable(has_check=bool(self._checks))
        self._open_window()

    async def configure(self, *, allow_calls: bool = True) -> StepConfig:
        profile, output, choice = self.profile, self._plan.output, self.models.current
        messages = tuple(self._conversation.messages)
        offer = await profile.toolbox.offer(messages, self._plan.deps)
        prompt = profile.system_prompt
        if callable(prompt):
            prompt = await awaited(given_deps(prompt, self._plan.deps)())
            check_kind("What system_prompt returns", prompt, str | None, "a string")
        stored = [message.text for message in self._conversation.system]
        system = "\n\n".join(
            filter(None, [prompt, *stored, *offer.instructions, output.instruction if output else None])
        )
        self.window.fixed = len(system) + offer.characters
        info = choice.model.info
        protocol = info.protocol if profile.protocol == "auto" else profile.protocol
        request = Request(
            model=info,
            messages=messages,
            system=well_formed(system),
            gadgets=offer.specs,
            web_search=offer.web_search,
            markers=profile.markers if protocol == "blocks" else None,
            allow_calls=allow_calls,
            output_schema=output.schema if output else None,
            temperature=profile.temperature,
            max_tokens=profile.max_tokens,
            reasoning=profile.reasoning,
            provider_options=self.models.provider_options,
        )
        rules = CallRules(
            offer.gadgets,
            self.hooks,
            self._callbacks,
            profile.eager,
            self.window.result_limit,
            request.messages,
        )
        return StepConfig(profile, choice.model, choice.prices, request, rules, self._checks)

    def configure_summary(self, config: StepConfig, system: str, max_tokens: int) -> StepConfig:
        """A step with no gadgets, on the model that `summarize` names or else on this one."""
        named, model, prices = self.profile.summarize, config.model, config.prices
        if not isinstance(named, bool):
            model, prices, _ = self.models.find(named)
        request = Request(model=model.info, messages=(), system=system, max_tokens=max_tokens)
        return StepConfig(self.profile, model, prices, request, config.rules._replace(gadgets={}))

    def replied(self) -> None:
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
        tokens = profile.context_window if choice.is_first else None
        self.window = Window(self._conversation, choice.model.info, tokens, profile.max_tokens or 0)
        self._overflows = 0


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
