"""The client: credentials, retries and pace."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

from midstream._core.checks import check_number
from midstream._core.errors import UsageError
from midstream._engine.retries import Pacer, Retries
from midstream._models import catalog
from midstream._models.authorization import Headers, Key
from midstream._models.keys import Keyring
from midstream._models.transport import Timeouts


class Client:
    """What an agent needs of a `Midstream`, which also makes agents and so cannot be imported by them."""

    def __init__(
        self,
        *,
        base_url: str | None = None,
        api_key: Key | None = None,
        max_retries: int = 3,
        idle_timeout: float | None = 300.0,
        rate_limit: float | None = None,
        headers: Headers | None = None,
        request_timeout: float | None = None,
        provider: str | None = None,
    ) -> None:
        check_number("max_retries", max_retries, whole=True, zero=True, optional=False)
        check_number("idle_timeout", idle_timeout)
        check_number("rate_limit", rate_limit)
        check_number("request_timeout", request_timeout)
        self.max_retries = max_retries
        self._access = catalog.Access(
            Keyring(base_url, api_key, headers, provider), Timeouts(idle_timeout, request_timeout)
        )
        self._pacer = Pacer(rate_limit)

    def _expect(self, *models: object) -> None:
        """An agent was made with these models. Only the names among them count."""
        self._access.expect(models)

    def _retries(self) -> Retries:
        """The state of one run's attempts on one model."""
        return Retries(self.max_retries, self._pacer)

    def __repr__(self) -> str:
        return "<Midstream client>"


@cache
def default_client() -> Client:
    return Client()


@dataclass(frozen=True)
class ModelCatalog:
    """What this environment can reach. `default` is None when a model must be named."""

    aliases: dict[str, str]
    default: str | None
    providers_with_keys: dict[str, bool]


def model_catalog() -> ModelCatalog:
    """The aliases, the default model, and for each provider whether its key is set."""
    try:
        default = catalog.default_model()
    except UsageError:
        default = None
    return ModelCatalog(dict(catalog.ALIASES), default, catalog.providers_with_keys())
