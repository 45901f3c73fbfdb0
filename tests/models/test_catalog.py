"""Names, keys and base URLs. A model for a provider's own host is only built here, never asked."""

import pytest
from models.harness import attempt
from pydantic import SecretStr
from support.server import Server

from midstream import Agent, Midstream
from midstream._core.errors import AuthenticationError, UsageError
from midstream._models import catalog
from midstream._models.catalog import ALIASES, default_model, providers_with_keys


def model(name, base_url=None, api_key=None):
    return Midstream(base_url=base_url, api_key=api_key)._access.model(name)


@pytest.fixture
def server(monkeypatch):
    with Server(lambda request: "Hi") as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.mark.parametrize(
    ("name", "wire", "model_name", "provider"),
    [
        (" Haiku\n", "anthropic", "claude-haiku-5-5", "anthropic"),
        ("flash", "gemini", "gemini-flash-latest", "google"),
        ("openai:gpt-4o", "chat", "gpt-4o", "openai"),
        ("openai-responses:gpt-4o", "responses", "gpt-4o", "openai"),
        ("Ollama:qwen3:8B", "chat", "qwen3:8B", "ollama"),
        ("openrouter:a/b:free", "chat", "a/b:free", "openrouter"),
    ],
)
async def test_a_name_picks_the_wire_and_the_model(server, name, wire, model_name, provider):
    found = model(name)
    await attempt(found)
    assert (server.requests[0].wire, found.info.name, found.info.provider) == (wire, model_name, provider)


@pytest.mark.parametrize("alias", ALIASES)
async def test_every_alias_has_a_price(server, alias):
    assert (await Agent(alias, max_cost=1).run("Hi")).cost > 0


def test_openais_own_host_speaks_responses():
    assert model("gpt5", api_key="key")._routes.current.url == "https://api.openai.com/v1/responses"


@pytest.mark.parametrize(
    ("name", "hint"),
    [
        ("sonet", "Did you mean 'sonnet'?"),
        ("antropic:claude", "Did you mean 'anthropic'?"),
        ("gpt-4o", "Did you mean 'openai:gpt-4o'?"),
        ("openai:", "'openai:MODEL'"),
        ("", "provider:model"),
    ],
)
def test_an_unknown_name_gets_a_hint(name, hint):
    with pytest.raises(UsageError) as caught:
        model(name)
    assert hint in str(caught.value)


def test_a_missing_key_names_its_variable_and_ollama_needs_none():
    with pytest.raises(AuthenticationError, match="GROQ_API_KEY"):
        model("groq:llama")
    assert model("ollama:qwen3").info.protocol == "native"


async def test_each_provider_gets_its_own_key_without_padding(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "\ufeffopenai-key\r\n")
    monkeypatch.setenv("GOOGLE_API_KEY", "google-key")
    monkeypatch.setenv("ANTHROPIC_API_KEY", " ")
    monkeypatch.setenv("ANTHROPIC_AUTH_TOKEN", "token")
    for name in ("gpt4o", "flash", "haiku", "groq:llama"):
        await attempt(model(name))
    keys = [
        {name: value for name, value in request.headers.items() if "key" in name or name == "authorization"}
        for request in server.requests
    ]
    assert keys == [
        {"authorization": "Bearer openai-key"},
        {"x-goog-api-key": "google-key"},
        {"authorization": "Bearer token"},
        {},
    ]


@pytest.mark.parametrize("key", ["sk-secret\nmore", "sk-secret\u200b"])
def test_a_damaged_key_is_refused_and_not_shown(key):
    with pytest.raises(AuthenticationError, match="Copy it again") as caught:
        model("haiku", api_key=key)
    assert "secret" not in str(caught.value)


def test_a_key_that_is_no_string_is_refused():
    with pytest.raises(UsageError, match="plain strings"):
        model("haiku", api_key=SecretStr("key"))


@pytest.mark.parametrize("url", ["localhost:8000", "ftp://host", "http://", "http://host:port", "http://[x"])
def test_a_base_url_that_is_none_names_its_source(url, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", url)
    with pytest.raises(UsageError, match="OPENAI_BASE_URL is not an http"):
        model("gpt4o")


def test_the_default_model_follows_the_environment(monkeypatch):
    monkeypatch.setattr(catalog, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match="ANTHROPIC_API_KEY"):
        default_model()
    monkeypatch.setattr(catalog, "find_spec", lambda name: True)
    assert default_model() == "local"
    with pytest.raises(UsageError, match="has a base_url but no model"):
        model(None, base_url="http://127.0.0.1:1")
    for variable, alias in (("GEMINI", "flash"), ("OPENAI", "gpt5"), ("ANTHROPIC", "sonnet")):
        monkeypatch.setenv(f"{variable}_API_KEY", "key")
        assert default_model() == ALIASES[alias]
    assert [name for name, has_key in providers_with_keys().items() if has_key] == [
        "anthropic",
        "openai",
        "gemini",
    ]
    assert model(None, api_key="AIza-mine").info.provider == "google"
    monkeypatch.setenv("MIDSTREAM_MODEL", "ollama:qwen3")
    assert model(None).info.name == "qwen3"
