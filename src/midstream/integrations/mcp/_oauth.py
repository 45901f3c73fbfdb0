"""Logging in to a server. The SDK does the protocol; this says where tokens go, and who opens a browser."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import platformdirs
from mcp.client.oauth import (
    AuthorizationRequiredError,
    Challenge,
    FileOAuthStore,
    OAuthApp,
    OAuthError,
    RegisteredClient,
    ServerSettings,
    StoreKey,
    UserAuth,
    authorize_in_browser,
)

from midstream import MidstreamError, UsageError
from midstream.integrations.mcp._transports import call_back, url_label


class LoginRequired(MidstreamError):
    """A server wants a login, and its `OAuth` may not start one. Await `OAuth.login`, then try again."""


class OAuth:
    """Logs in to MCP servers in the browser, and keeps and renews the tokens, each server's apart.

    Args:
        folder: Where the tokens are stored, for this user alone. Unless given, midstream's data folder.
        interactive: If False, only `login` opens a browser, and a request that needs one raises
            `LoginRequired`.
        open_url: Shows a URL to the person, in place of this machine's browser. Sync or async.
        scopes: To ask for, in place of those that the server suggests.
        client_id: For a client that you have registered yourself, with `issuer`. Otherwise one is registered.
        client_secret: That client's secret, if it has one. It goes only to `issuer`, and is never stored.
        issuer: The URL of the authorization server.
        redirect_uri: The loopback URL that the client was registered with.
        client_metadata_url: The URL of your Client ID Metadata Document.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        interactive: bool = True,
        open_url: Callable[[str], object] | None = None,
        scopes: Sequence[str] | None = None,
        client_id: str | None = None,
        client_secret: str | None = None,
        issuer: str | None = None,
        redirect_uri: str | None = None,
        client_metadata_url: str | None = None,
    ) -> None:
        if (client_id and not issuer) or (client_secret and not client_id):
            raise UsageError(
                "A client_secret needs its client_id, and a client_id the issuer that it is from."
            )
        client = None
        if client_id and issuer:
            client = RegisteredClient(issuer=issuer, client_id=client_id, client_secret=client_secret)

        async def settings_for(context: object) -> ServerSettings:
            return settings

        self._open_url = partial(call_back, open_url) if open_url else None
        self._challenges: dict[str, Challenge | None] = {}  # they name the scopes that a login must ask for
        try:
            settings = ServerSettings(
                client=client,
                issuer=issuer,
                scopes=scopes,
                redirect_uri=redirect_uri,
                allow_fixed_redirect_uri=bool(issuer),  # no other authorization server can then be mixed up
            )
            self._app = OAuthApp(
                "midstream",
                store=_Tokens(Path(folder or platformdirs.user_data_path("midstream") / "mcp-oauth")),
                authorization_handler=self._authorize if interactive else self._decline,
                client_metadata_url=client_metadata_url,
                server_settings=settings_for,
            )
        except (TypeError, ValueError) as error:
            raise UsageError(f"These OAuth settings cannot work: {error}.") from None

    async def login(self, url: str) -> None:
        """Log in to the server at this URL now. The person has five minutes."""
        with _explained("log in to", url):
            await self._authorize(self._auth(url), self._challenges.get(url))

    async def logout(self, url: str) -> bool:
        """Revoke and delete this server's tokens. Says whether there were any."""
        with _explained("log out of", url):
            if had_tokens := await self._auth(url).get_tokens() is not None:
                await self._auth(url).delete_tokens()
            return had_tokens

    def _auth(self, url: str) -> UserAuth:
        try:
            return self._app.auth(url, user_id="local")
        except (OAuthError, ValueError):  # its text may quote the URL's secrets
            raise UsageError(f"OAuth cannot be used with the URL given for {url_label(url)}.") from None

    async def _authorize(self, auth: UserAuth, challenge: Challenge | None) -> None:
        await authorize_in_browser(auth, challenge, open_url=self._open_url)

    async def _decline(self, auth: UserAuth, challenge: Challenge | None) -> None:
        self._challenges[auth.server_url] = challenge
        raise AuthorizationRequiredError


class _Tokens(FileOAuthStore):
    """Makes no file until there is something to keep, since most servers need no login."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder.expanduser().absolute()
        super().__init__(self._folder, encryption_key=None)

    async def get(self, key: StoreKey) -> str | None:
        return await super().get(key) if self._folder.exists() else None


@contextmanager
def _explained(action: str, url: str) -> Iterator[None]:
    label = url_label(url)
    try:
        yield
    except OAuthError as error:
        raise MidstreamError(f"Cannot {action} the MCP server {label}: {str(error).rstrip('.')}.") from error
