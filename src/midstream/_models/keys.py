"""Which key and headers a model gets. Each goes only to the host that it was given for."""

from contextlib import suppress
from functools import partial
from urllib.parse import SplitResult

from midstream._core.checks import check_names
from midstream._core.credentials import (
    AZURE_CLAUDE_VARIABLES,
    AZURE_OPENAI_VARIABLES,
    HEADER_VARIABLES,
    PROVIDER_KEY_VARIABLES,
)
from midstream._core.errors import AuthenticationError, UsageError
from midstream._models.authorization import (
    Credentials,
    Headers,
    Key,
    checked_headers,
    checked_key,
    is_public_header,
    issuer_of,
)
from midstream._models.hosts import HOSTS, Host, address, azure_endpoint, first_setting, parsed_url

_KEY_HEADERS = {"authorization", "api-key", "x-api-key", "x-goog-api-key"}
_BEARER_VARIABLES = ("ANTHROPIC_AUTH_TOKEN", "AZURE_OPENAI_AD_TOKEN")
_MAKERS = ("anthropic", "openai", "gemini")
_OWN_HOSTS = {host.base_url.split("/")[2]: host.name for host in HOSTS.values() if "https" in host.base_url}


class Keyring:
    """A client's base URL, key and headers, and the provider that they are for.

    `owner` is that provider, if the user or the key's form has told. Otherwise they are taken to be for
    the only provider that the client is used with, and a second one is refused.
    """

    def __init__(
        self, base_url: str | None, api_key: Key | None, headers: Headers | None, provider: str | None
    ) -> None:
        if not isinstance(base_url, str | None) or not (callable(api_key) or isinstance(api_key, str | None)):
            raise UsageError("base_url and api_key are plain strings. Unwrap a URL or secret object first.")
        if provider is not None:
            check_names([provider := str(provider).strip().lower()], HOSTS, "provider")
        self.base_url = parsed_url(base_url, "base_url") if base_url else None
        # `partial` makes any callable hashable, as the cache of models needs.
        self.key: Key = partial(api_key) if callable(api_key) else checked_key(api_key or "", "api_key")
        self._get_headers = partial(headers) if callable(headers) else None
        self._headers = {} if headers is None or callable(headers) else checked_headers(headers)
        self.owner = provider or (None if self.base_url or callable(self.key) else issuer_of(self.key))
        has_secrets = self.key or self._get_headers or not all(map(is_public_header, self._headers))
        # With a base URL and a key, nothing goes anywhere else, and no variable's key is needed.
        self.is_unclear = not self.owner and bool(not self.key if self.base_url else has_secrets)
        self._expected: set[str] = set()  # the providers that the client's agents name
        self._self_hosted: set[str] = set()  # the makers whose prefix it has had before another's model
        self._assumed: str | None = None
        self._azure_resource: str | None = None

    def expect(self, provider: str, maker: str) -> None:
        self._expected.add(provider)
        if provider in _MAKERS and maker != provider:
            self._self_hosted.add(provider)

    def is_for(self, provider: str) -> bool:
        """Whether the provider's models get what the client was given. Raises if nobody can tell."""
        if self.is_unclear:
            providers = {provider, self._assumed} if self._assumed else {provider, *self._expected}
            if len(providers) > 1:
                self._refuse_if_at_risk(sorted(providers))
            self._assumed = self._assumed or provider
        return self.owner in (None, provider)

    def credentials(self, host: Host, wire: str, url: SplitResult, maker: str, header: str) -> Credentials:
        """`maker` is that of the model, and `header` is where its wire takes a key."""
        is_ours = self.owner in (None, host.name)
        is_away = bool(is_ours and self.base_url and not is_home(host, wire, url))
        key, source = self.key if is_ours else "", "api_key"
        if not key:
            key, source = first_setting(*_key_variables(host, wire, url))
            key = checked_key(key, source)
            if is_away and host.name in _MAKERS:
                key = self._key_for_base_url(key, source, host.name, maker)
        if not callable(key):
            _refuse_foreign_key(key, source, url)
        headers = _headers_from_variables(host.name, with_secrets=not is_away)
        if is_ours:
            headers |= self._headers
            self._refuse_second_resource(host, url)
        return Credentials(
            key,
            _key_header(host, url, key, source) or header,
            tuple(headers.items()),
            self._get_headers if is_ours else None,
            host.name if self.is_unclear and callable(key) else None,
        )

    def require_key(self, found: Credentials, host: Host, wire: str, url: SplitResult, name: str) -> None:
        if not (found.key or found.get_headers or _KEY_HEADERS & dict(found.headers).keys()):
            variables = " or ".join(_key_variables(host, wire, url))
            taken = f" The client's api_key is for {self.owner}." if self.key else ""
            raise AuthenticationError(
                f"There is no key for {name}. {f'Set {variables}, or use' if variables else 'Use'} "
                f"Midstream(api_key=...).{taken}"
            )

    def _key_for_base_url(self, key: str, variable: str, provider: str, maker: str) -> str:
        """A base URL may be a proxy of the maker, or a server of open models that speaks its wire."""
        if maker != provider:
            self._self_hosted.add(provider)
            return "" if issuer_of(key) == provider else key
        if key and provider in self._self_hosted:
            raise UsageError(
                f"It is not clear whether {variable} may go to the client's base_url, which is asked both "
                f"for {provider}'s models and for others. If it serves only the others, give those as "
                "client.model(name) to an agent with no client. If it is a gateway, give its key as api_key."
            )
        return key

    def _refuse_if_at_risk(self, providers: list[str]) -> None:
        used = f"It is used with {' and '.join(providers)}"
        if not self.base_url:
            raise UsageError(
                f"It is not clear whose the client's {'api_key is' if self.key else 'headers are'}. {used}. "
                "Name the one with Midstream(provider=...). The others then use their variables."
            )
        for provider in providers:
            key, variable = first_setting(*PROVIDER_KEY_VARIABLES[provider])
            if key and not is_home(HOSTS[provider], HOSTS[provider].wire, self.base_url):
                raise UsageError(
                    f"It is not clear whether {variable} may go to the client's base_url. {used}. If the URL "
                    "is for one of them, name it with Midstream(provider=...). If it is a "
                    "gateway for all, give its key as api_key, or set each provider's base URL variable."
                )

    def _refuse_second_resource(self, host: Host, url: SplitResult) -> None:
        """An Azure key belongs to one resource. A token from Entra ID is good for them all."""
        if host.name == "azure" and (self.key or self._headers) and not _is_entra_token(self.key):
            self._azure_resource = self._azure_resource or _resource(url)
            if self._azure_resource != _resource(url):
                raise UsageError(
                    "The client's key or headers would go to two Azure resources. Give each resource a "
                    "client, and pass client.model(name) in place of the name."
                )


def _key_variables(host: Host, wire: str, url: SplitResult) -> tuple[str, ...]:
    """Each of Azure's keys goes with its own endpoint, or with a base URL if that endpoint is not set."""
    if host.name != "azure":
        return PROVIDER_KEY_VARIABLES[host.name]
    is_claude, found = wire == "anthropic", tuple[str, ...]()
    for for_claude in (is_claude, not is_claude):
        endpoint = azure_endpoint(for_claude=for_claude)
        if endpoint and _resource(endpoint) == _resource(url):
            found += AZURE_CLAUDE_VARIABLES if for_claude else AZURE_OPENAI_VARIABLES
    if found or azure_endpoint(for_claude=is_claude):
        return found
    return AZURE_CLAUDE_VARIABLES if is_claude else AZURE_OPENAI_VARIABLES


def _resource(url: SplitResult) -> str:
    """One resource has a host name for each of its services."""
    name = url.hostname or ""
    return name.partition(".")[0] if name.endswith(".azure.com") else url.netloc


def is_home(host: Host, wire: str, url: SplitResult) -> bool:
    """Whether `url` is at the host that the provider's variables are for."""
    with suppress(UsageError):
        return address(host, wire, None)[0][:2] == url[:2]
    return False


def _refuse_foreign_key(key: str, source: str, url: SplitResult) -> None:
    issuer, receiver = issuer_of(key), _OWN_HOSTS.get(url.netloc)
    if issuer and receiver and issuer != receiver:
        raise AuthenticationError(
            f"The key in {source} was issued by {issuer}, so it is not sent to {url.netloc}. "
            f"Give a key of {receiver}."
        )


def _headers_from_variables(provider: str, *, with_secrets: bool) -> dict[str, str]:
    headers: dict[str, str] = {}
    for variable, name in HEADER_VARIABLES.get(provider, {}).items():
        if (value := first_setting(variable)[0]) and (name or with_secrets):
            lines = (line.partition(":") for line in value.splitlines() if line.strip())
            given = (
                {name: value} if name else {one.strip(): rest if has else None for one, has, rest in lines}
            )
            try:
                headers |= checked_headers(given)
            except UsageError:
                form = "one line of text" if name else "lines such as 'x-team: billing'"
                raise UsageError(f"{variable} must hold {form}.") from None
    return headers


def _key_header(host: Host, url: SplitResult, key: Key, source: str) -> str | None:
    """Where the key goes, if not where its wire has it. A token goes as a bearer."""
    azure = host.name == "azure"
    if (azure and _is_entra_token(key)) or host.vertex or source in _BEARER_VARIABLES:
        return "authorization"
    return "api-key" if azure and "api-version=" in url.query else None


def _is_entra_token(key: Key) -> bool:
    return callable(key) or key.startswith("eyJ")
