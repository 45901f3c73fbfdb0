"""An agent's models in one run: which is asked now, and what follows a failed request."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from midstream._core.errors import AuthenticationError, ModelError, QuotaError
from midstream._core.model import Model, ModelInfo
from midstream._core.usage import Prices
from midstream._engine.output.display import Retry
from midstream._engine.plan import Profile, current_recording
from midstream._models.catalog import successor_of
from midstream._models.failures import is_gone
from midstream._models.families import family_of

logger = logging.getLogger("midstream.run")


class Choice(NamedTuple):
    model: Model
    prices: Prices | None
    is_first: bool = False


class Models:
    """`override` answers in place of them all. The first `failed` models were given up earlier in the run."""

    def __init__(self, profile: Profile, override: Model | None, failed: int) -> None:
        self._profile = profile
        self._override = override
        self._recording = current_recording()
        self._successor: Choice | None = None  # asked only if the model behind the last alias is gone
        self.choices = self._find_all()
        self._own_provider = _provider(self.choices[0].model.info) if self.choices[0].is_first else None
        self._use(min(failed, len(self.choices) - 1))

    def find(self, named: str | Model | None) -> Choice:
        prices = self._profile.prices
        recording = self._recording
        model = recording.model(named, lambda: self._model(named)) if recording else self._model(named)
        if self._override:
            return Choice(model, next(iter(prices.values()), None))
        by_given_name = prices.get(named) if isinstance(named, str) else None
        return Choice(model, by_given_name or prices.get(model.info.name))

    def after_failure(self, error: ModelError) -> Retry | None:
        """Try the same model again, or else the next. None gives up."""
        delay = self.retries.next_delay(error)
        attempt = self.retries.used
        if delay is None:
            if not self._next_may_help(error):
                return None
            names = (choice.model.info.name for choice in self.choices[self.failed : self.failed + 2])
            logger.warning("Falling back from %s to %s after %s: %s", *names, type(error).__name__, error)
            self._use(self.failed + 1)
            delay, attempt = 0.0, attempt + 1
        logger.info("Retrying in %.2f s after %s: %s", delay, type(error).__name__, error)
        return Retry(attempt, delay, self.current.model.info.name)

    def _model(self, named: str | Model | None) -> Model:
        return self._override or (self._profile.find_model(named) if isinstance(named, str | None) else named)

    def _next_may_help(self, error: ModelError) -> bool:
        if self.failed + 1 == len(self.choices):
            return False
        if self.choices[self.failed + 1] is self._successor:
            return is_gone(error)
        return error.retryable or isinstance(error, AuthenticationError | QuotaError) or is_gone(error)

    def _use(self, place: int) -> None:
        self.failed, self.current = place, self.choices[place]
        self.retries = self._profile.new_retries()
        if self._recording:
            self.retries = self._recording.retries(self.retries)
        is_own = _provider(self.current.model.info) == self._own_provider
        self.provider_options: Mapping[str, Any] = self._profile.provider_options if is_own else {}

    def _find_all(self) -> list[Choice]:
        """All at once, so that a misspelt fall-back is not found out in an outage."""
        choices, keyless = [], []
        for place, named in enumerate(self._profile.models[: 1 if self._override else None]):
            try:
                model, prices, _ = self.find(named)
            except AuthenticationError as error:
                keyless.append(error)
            else:
                prices = prices or (None if place else self._profile.prices.get(None))
                choices.append(Choice(model, prices, place == 0))
                last = named
        if not choices:
            raise keyless[0]
        if not self._override and (successor := successor_of(last)):
            self._successor = self.find(successor)
            choices.append(self._successor)
        for missing in keyless:
            logger.warning("Going on without one of the agent's models: %s", missing)
        return choices


def _provider(model: ModelInfo) -> tuple[str, str | None]:
    """Whom `provider_options` are written for. A cloud has a wire for each maker of models."""
    family = family_of(model.like or model.name) if model.provider in ("azure", "bedrock", "vertex") else None
    return model.provider, family.maker if family else None
