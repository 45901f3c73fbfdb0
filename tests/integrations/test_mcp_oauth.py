"""Logging in to an MCP server, with a small authorization server beside it."""

import itertools
import stat
from urllib.parse import parse_qsl, urlencode

import httpx2
import pytest
from integrations.hosting import hosted
from starlette.requests import Request
from starlette.responses import JSONResponse, RedirectResponse

from midstream import MidstreamError, UsageError
from midstream.integrations.mcp import Caller, LoginRequired, OAuth, connect, http_app


class Site:
    def __init__(self):
        self.valid, self.grants, self.refuses = set(), [], False
        self._tokens = (f"made-up-{number}" for number in itertools.count())
        self._tools = http_app([self.ping], authenticate=self._authenticate)

    def ping(self) -> str:
        return "pong"

    def _authenticate(self, scope):
        token = Request(scope).headers.get("authorization", "").removeprefix("Bearer ")
        return Caller("ada") if token in self.valid else None

    async def __call__(self, scope, receive, send):
        is_ours = scope["type"] == "http" and scope["path"] != "/mcp"
        await (await self._respond(Request(scope, receive)) if is_ours else self._tools)(scope, receive, send)

    async def _respond(self, request):
        root, query = str(request.base_url).rstrip("/"), request.query_params
        match request.url.path:
            case "/.well-known/oauth-protected-resource/mcp":
                return JSONResponse({"resource": f"{root}/mcp", "authorization_servers": [root]})
            case "/.well-known/oauth-authorization-server":
                paths = {
                    f"{name}_endpoint": f"{root}/{name}"
                    for name in ("authorization", "token", "registration")
                }
                supported = {
                    "response_types_supported": ["code"],
                    "code_challenge_methods_supported": ["S256"],
                }
                return JSONResponse({"issuer": root, **paths, **supported})
            case "/registration":
                return JSONResponse({**await request.json(), "client_id": "ours"}, 201)
            case "/authorization":
                outcome = {"error": "access_denied"} if self.refuses else {"code": "1"}
                return RedirectResponse(
                    f"{query['redirect_uri']}?{urlencode({**outcome, 'state': query['state']})}"
                )
            case "/token":
                self.grants.append(dict(parse_qsl((await request.body()).decode()))["grant_type"])
                self.valid.add(token := next(self._tokens))
                return JSONResponse(
                    {"access_token": token, "token_type": "Bearer", "refresh_token": f"re-{token}"}
                )
        return JSONResponse({}, 404)


async def browse(url):
    async with httpx2.AsyncClient(follow_redirects=True, trust_env=False) as browser:
        await browser.get(url)


async def test_a_login_is_stored_privately_renewed_and_ended(tmp_path):
    folder = tmp_path / "tokens"
    oauth = OAuth(folder, interactive=False, open_url=browse)
    async with hosted(site := Site()) as root:
        url = f"{root}/mcp"
        with pytest.raises(LoginRequired, match="needs a login"):
            async with connect(url, auth=oauth):
                pass
        assert not folder.exists()
        await oauth.login(url)
        assert [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.iterdir())] == [0o700, 0o600]

        async with connect(url, auth=OAuth(folder, interactive=False)) as (ping,):
            site.valid.clear()
            assert (await ping.invoke()).result == "pong"
            assert site.grants == ["authorization_code", "refresh_token"]
            assert (await oauth.logout(url), await oauth.logout(url)) == (True, False)
            assert (await ping.invoke()).error == f"Not run. The MCP server {url} needs a login."
            await oauth.login(url)
            assert (await ping.invoke()).result == "pong"


@pytest.mark.real
async def test_connecting_logs_in_by_itself_and_a_refusal_is_explained(tmp_path):
    oauth = OAuth(tmp_path, open_url=browse)
    async with hosted(site := Site()) as root:
        async with connect(f"{root}/mcp", auth=oauth) as (ping,):
            assert (await ping.invoke()).result == "pong"
        site.refuses = True
        with pytest.raises(MidstreamError, match=r"Cannot log in to the MCP server .*denied"):
            await oauth.login(f"{root}/mcp")


def test_settings_that_cannot_work_are_refused():
    for options in ({"client_id": "ours"}, {"client_secret": "made-up"}, {"client_metadata_url": "ours"}):
        with pytest.raises(UsageError, match="client_"):
            OAuth(**options)
