"""A key and a client's headers reach only their own host. A provider's own host is never asked here."""

from contextlib import ExitStack

import pytest
from support.server import HttpError, Server

from midstream import Agent, AuthenticationError, Midstream, UsageError

SECRET = "made-up-secret-0123456789"


@pytest.fixture
def hosts(monkeypatch):
    """Each provider has a server and a key of its own. `own` is the user's. Anthropic's is down."""
    with ExitStack() as stack:
        names = ("openai", "vertex", "azure", "foundry", "own")
        servers = {name: stack.enter_context(Server(lambda _: "Hi")) for name in names}
        servers["anthropic"] = stack.enter_context(Server(lambda _: HttpError(529)))
        for variable, value in {
            "ANTHROPIC_BASE_URL": servers["anthropic"].root,
            "ANTHROPIC_API_KEY": "key-of-anthropic",
            "OPENAI_BASE_URL": servers["openai"].url,
            "OPENAI_API_KEY": "key-of-openai",
            "ANTHROPIC_VERTEX_BASE_URL": f"{servers['vertex'].url}/projects/p/locations/global",
            "AZURE_OPENAI_ENDPOINT": servers["azure"].root,
            "ANTHROPIC_FOUNDRY_BASE_URL": servers["foundry"].root,
        }.items():
            monkeypatch.setenv(variable, value)
        yield servers


def who_got(hosts, text=""):
    return sorted(name for name, host in hosts.items() if any(text in str(r.headers) for r in host.requests))


UNCLEAR = [
    {"api_key": SECRET},
    {"api_key": lambda: SECRET},
    {"headers": {"x-gateway": SECRET}},
    {"headers": lambda: {"x-gateway": SECRET}},
]


@pytest.mark.parametrize("given", UNCLEAR)
async def test_what_may_be_either_providers_is_refused_before_any_request(hosts, given):
    with pytest.raises(UsageError, match=r"anthropic and openai.*Midstream\(provider="):
        await Agent("sonnet", fallbacks=["gpt5"], client=Midstream(**given)).run("Hello")
    assert who_got(hosts) == []


@pytest.mark.parametrize("given", UNCLEAR)
async def test_a_client_that_has_served_one_provider_refuses_a_second(hosts, given):
    client = Midstream(**given)
    await Agent("gpt5", client=client).run("Hello")
    with pytest.raises(UsageError, match="not clear whose"):
        await Agent("sonnet", client=client).run("Hello")
    assert await Agent("openai-chat:gpt-4o", client=client).ask_and_collect("Hello") == "Hi"
    assert who_got(hosts) == who_got(hosts, SECRET) == ["openai"]


@pytest.mark.parametrize(
    "given",
    [
        *({**given, "provider": " OpenAI"} for given in UNCLEAR),
        {"api_key": f"sk-svcacct-{SECRET}", "headers": {"x-gateway": SECRET}},
    ],
)
async def test_once_it_is_clear_the_other_providers_use_their_own_variables(hosts, given):
    await Agent("sonnet", fallbacks=["gpt5"], client=Midstream(max_retries=0, **given)).run("Hello")
    assert (who_got(hosts, SECRET), who_got(hosts, "key-of-anthropic")) == (["openai"], ["anthropic"])


async def test_headers_that_are_no_secret_go_to_every_provider(hosts):
    client = Midstream(max_retries=0, headers={"User-Agent": "mine"})
    await Agent("sonnet", fallbacks=["gpt5"], client=client).run("Hello")
    assert who_got(hosts, "mine") == ["anthropic", "openai"]


async def test_a_functions_token_is_known_by_its_form(hosts):
    with pytest.raises(AuthenticationError, match="a key of vertex"):
        await Agent("sonnet", client=Midstream(api_key=lambda: f"ya29.{SECRET}")).run("Hello")
    assert who_got(hosts) == []


async def test_the_default_model_does_not_get_a_key_of_unknown_form(hosts):
    with pytest.raises(UsageError, match="Name a model"):
        await Agent(client=Midstream(api_key=SECRET)).run("Hello")
    await Agent(client=Midstream(api_key=SECRET, provider="openai")).run("Hello")
    assert who_got(hosts) == who_got(hosts, SECRET) == ["openai"]


@pytest.mark.parametrize("names", [("ollama:qwen3", "sonnet"), ("sonnet", "ollama:qwen3")])
async def test_a_base_url_does_not_get_the_keys_of_several_providers(hosts, names):
    with pytest.raises(UsageError, match="ANTHROPIC_API_KEY may go to the client's base_url"):
        await Agent(names[0], fallbacks=names[1:], client=Midstream(base_url=hosts["own"].url)).run("Hello")
    assert who_got(hosts) == []


@pytest.mark.parametrize(
    ("given", "asked", "keyed"),
    [({"provider": "ollama"}, ["anthropic", "own"], ["anthropic"]), ({"api_key": SECRET}, ["own"], [])],
)
async def test_a_base_url_is_one_providers_or_a_gateway_with_its_own_key(hosts, given, asked, keyed):
    client = Midstream(base_url=hosts["own"].url, max_retries=0, **given)
    await Agent("sonnet", fallbacks=["ollama:qwen3"], client=client).run("Hello")
    assert (who_got(hosts), who_got(hosts, "key-of-")) == (asked, keyed)


@pytest.mark.parametrize(("model", "keyed"), [("openai:qwen3", []), ("openai:gpt-4o", ["own"])])
async def test_a_makers_own_key_goes_to_a_base_url_only_for_its_own_models(hosts, model, keyed, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f"sk-proj-{SECRET}")
    await Agent(model, client=Midstream(base_url=hosts["own"].url)).run("Hello")
    assert who_got(hosts, SECRET) == keyed


@pytest.mark.parametrize("provider", [None, "openai"])
async def test_a_self_hosted_server_does_not_get_a_fall_back_of_the_same_prefix(hosts, provider):
    client = Midstream(base_url=hosts["own"].url, provider=provider)
    with pytest.raises(UsageError, match=r"OPENAI_API_KEY may go.*client\.model"):
        await Agent("gpt5", fallbacks=["openai:qwen3"], client=client).run("Hello")
    with pytest.raises(UsageError, match="has a base_url but no model"):
        await Agent(client=client).run("Hello")
    assert who_got(hosts) == []
    await Agent("sonnet", fallbacks=[client.model("openai:qwen3")], client=Midstream(max_retries=0)).run(
        "Hello"
    )
    assert who_got(hosts) == ["anthropic", "own"]


@pytest.mark.parametrize("reach", ["as_gadget", "as_handoff"])
async def test_another_agents_provider_counts_before_the_first_request(hosts, reach):
    client = Midstream(api_key=SECRET)
    other = getattr(Agent("gpt5", client=client), reach)(name="other")
    with pytest.raises(UsageError, match="not clear whose"):
        await Agent("sonnet", gadgets=[other], client=client).run("Hello")
    assert who_got(hosts) == []


def test_a_key_in_another_providers_variable_is_refused(monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", f"sk-ant-{SECRET}")
    with pytest.raises(AuthenticationError, match="OPENAI_API_KEY was issued by anthropic"):
        Midstream().model("gpt5")


@pytest.mark.parametrize(
    ("variable", "owner"),
    [
        ("AZURE_OPENAI_API_KEY", "azure"),
        ("AZURE_OPENAI_AD_TOKEN", "azure"),
        ("ANTHROPIC_FOUNDRY_API_KEY", "foundry"),
    ],
)
async def test_each_of_azures_keys_goes_to_its_own_endpoint(hosts, variable, owner, monkeypatch):
    monkeypatch.setenv(variable, SECRET)
    for name in ("azure:gpt-5.6-sol", "azure:claude-opus-5-5"):
        await Agent(name).run("Hello")
    monkeypatch.delenv("ANTHROPIC_FOUNDRY_BASE_URL")
    await Agent("azure:claude-opus-5-5").run("Hello")
    assert who_got(hosts, SECRET) == [owner]
    assert (SECRET in str(hosts["azure"].requests[-1].headers)) == (owner == "azure")


async def test_a_clients_key_is_for_one_azure_resource_and_a_token_for_all(hosts):
    names = {"model": "azure:gpt-5.6-sol", "fallbacks": ["azure:claude-opus-5-5"]}
    with pytest.raises(UsageError, match="two Azure resources"):
        await Agent(**names, client=Midstream(api_key=SECRET)).run("Hello")
    assert who_got(hosts) == []
    assert await Agent(**names, client=Midstream(api_key=lambda: SECRET)).ask_and_collect("Hello") == "Hi"


async def test_the_sdks_header_variables_go_to_their_own_provider(hosts, monkeypatch):
    monkeypatch.setenv("OPENAI_ORG_ID", "org-ours")
    monkeypatch.setenv("OPENAI_PROJECT_ID", " proj_ours\r\n")
    monkeypatch.setenv("ANTHROPIC_CUSTOM_HEADERS", f"X-Team: a:b\r\n\r\nX-Gateway: {SECRET}")
    await Agent("sonnet", fallbacks=["gpt5"], client=Midstream(max_retries=0)).run("Hello")
    await Agent("sonnet", client=Midstream(base_url=hosts["own"].url, api_key="none")).run("Hello")
    assert (who_got(hosts, "_ours"), who_got(hosts, SECRET)) == (["openai"], ["anthropic"])
    assert hosts["anthropic"].requests[0].headers["x-team"] == "a:b"
    sent = hosts["openai"].requests[0].headers
    assert (sent["openai-organization"], sent["openai-project"]) == ("org-ours", "proj_ours")


@pytest.mark.parametrize(
    ("model", "variable", "value"),
    [
        ("flash", "GOOGLE_GENAI_USE_VERTEXAI", "True"),
        ("gpt5", "OPENAI_API_TYPE", "azure"),
        ("sonnet", "ANTHROPIC_CUSTOM_HEADERS", SECRET),
    ],
)
def test_a_variable_that_cannot_be_obeyed_is_refused_by_name(model, variable, value, monkeypatch):
    monkeypatch.setenv(variable, value)
    with pytest.raises(UsageError, match=variable) as caught:
        Midstream(api_key="key").model(model)
    assert SECRET not in str(caught.value)


@pytest.mark.parametrize(
    ("model", "variable", "value", "url"),
    [
        ("ollama:m", "OLLAMA_HOST", "0.0.0.0", "http://localhost:11434/v1/chat/completions"),
        ("ollama:m", "OLLAMA_HOST", ":8000", "http://localhost:8000/v1/chat/completions"),
        ("ollama:m", "OLLAMA_HOST", "https://gpu.test/x/", "https://gpu.test/x/v1/chat/completions"),
        (
            "bedrock:claude-5",
            "ANTHROPIC_BEDROCK_BASE_URL",
            "http://a.test",
            "http://a.test/anthropic/v1/messages",
        ),
    ],
)
def test_the_sdks_variables_choose_the_host(model, variable, value, url, monkeypatch):
    monkeypatch.setenv(variable, value)
    assert Midstream()._access.model(model)._routes.current.url == url


def test_a_misspelt_provider_gets_a_hint():
    with pytest.raises(UsageError, match="Did you mean 'openai'"):
        Midstream(provider="opnai")
