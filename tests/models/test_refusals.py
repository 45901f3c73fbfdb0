"""What servers say when they refuse, in their own words, and what is done about it."""

import pytest
from models.harness import ADD, answer, attempt, connect
from support.server import HttpError, RawReply, Server, Tokens
from support.wires import sse

from midstream import Agent, Document, History, Image, Midstream
from midstream._core import errors
from midstream._core.messages import Message, Text, prompt_message
from midstream._core.model import GadgetSpec
from midstream._models.catalog import ALIASES
from midstream._models.failures import reported

OVERFLOWS = {
    "vLLM": "The decoder prompt (length 9000) is longer than the maximum model length of 8192.",
    "vLLM, with a reply": "'max_tokens' is too large: 2000. This model's maximum context length is 4096",
    "SGLang": "The input (516368 tokens) is longer than the model's context length (262144 tokens).",
    "llama.cpp": "the request exceeds the available context size, try increasing it",
    "LM Studio": "The number of tokens to keep from the initial prompt is greater than the context length",
    "LM Studio, newer": "Cannot truncate prompt with n_keep (5000) >= n_ctx (4096)",
    "vLLM, with no limit": "max_tokens must be at least 1, got -53.",
    "TGI": "Input validation error: `inputs` tokens + `max_new_tokens` must be <= 4096. Given: 5000",
    "TGI, input alone": "Input validation error: `inputs` must have less than 1024 tokens. Given: 2000",
    "Ollama": "prompt too long; exceeded max context length by 12 tokens",
    "DashScope": "Range of input length should be [1, 8000]",
    "Bedrock": "Input is too long for requested model.",
    "Bedrock, other models": "Too many input tokens. Max input tokens: 8192, request input token count: 9000",
    "xAI": "This model's maximum prompt length is 131072 but the request contains 537812 tokens.",
    "Groq": "Please reduce the length of the messages or completion.",
    "Moonshot": "Invalid request: Your request exceeded model token limit: 262144",
    "MiniMax": "invalid params, context window exceeds limit",
    "Mistral": "Prompt contains 40000 tokens, too large for model with 32768 maximum context length",
    "Z.ai": "tokens in request more than max tokens allowed",
    "Z.ai, newer": "Prompt exceeds max length",
    "OpenRouter": "Input length 9000 exceeds the maximum allowed input length of 8000 tokens.",
    "Copilot": "prompt token count of 140000 exceeds the limit of 128000",
    "OpenAI": "Input tokens exceed the configured limit of 272000 tokens.",
}


@pytest.mark.parametrize("server", OVERFLOWS)
def test_an_overflow_is_known_by_its_words(server):
    for status in (400, 422, 500, None):
        assert type(reported({"error": {"message": OVERFLOWS[server]}}, status)) is errors.ContextTooLongError


@pytest.mark.parametrize(
    ("status", "words", "kind"),
    [
        (429, "Too many tokens, please wait before trying again.", errors.RateLimitError),
        (
            400,
            "ThrottlingException: Too many tokens, please wait before trying again.",
            errors.RateLimitError,
        ),
        (429, "Token limit exceeded. Reduce the prompt length or try later.", errors.RateLimitError),
        (
            413,
            "Request too large on tokens per minute (TPM): Limit 6000, Requested 9000",
            errors.BadRequestError,
        ),
        (413, "Request exceeds the maximum size", errors.ContextTooLongError),
        (
            400,
            "`max_tokens` must be less than or equal to `8192`, less than `context_window`",
            errors.BadRequestError,
        ),
        (
            400,
            "max_tokens: 64001 > 64000, which is the maximum allowed number of output tokens",
            errors.BadRequestError,
        ),
        (
            400,
            "Invalid 'messages[1].tool_calls[0].id': string too long. Expected maximum length 40",
            errors.BadRequestError,
        ),
        (400, "messages.0.content.1.image.source: image exceeds 5 MB maximum", errors.BadRequestError),
        (
            403,
            "User is not authorized because no identity-based policy allows it",
            errors.AuthenticationError,
        ),
    ],
)
def test_what_only_resembles_an_overflow_or_a_policy_is_not_taken_for_one(status, words, kind):
    assert type(reported({"error": {"message": words}}, status)) is kind


@pytest.mark.parametrize(
    "scripted",
    [
        HttpError(
            403, {"error": {"code": 403, "message": 'It requires moderation. Your input was flagged for "x"'}}
        ),
        HttpError(
            400, {"error": {"code": "content_filter", "message": "Filtered."}}, {"x-should-retry": "true"}
        ),
        HttpError(403, {"error": "Content violates usage guidelines."}),
        HttpError(403, {"error": {"type": "permission_error", "message": "This violates our Usage Policy."}}),
        RawReply(sse({"type": "error", "code": "bio_policy", "message": "No."})),
        RawReply(
            sse({"type": "response.failed", "response": {"error": {"code": "misalignment_policy_violation"}}})
        ),
        RawReply(
            sse({"error": {"type": "api_error", "message": "Output blocked by content filtering policy"}})
        ),
    ],
)
async def test_a_policy_refusal_is_neither_retried_nor_blamed_on_the_key(scripted):
    error = (await answer("responses", scripted)).error
    assert (type(error), error.retryable) == (errors.BadRequestError, False)
    assert "content policy" in str(error)


@pytest.mark.parametrize(
    ("model", "words", "advice"),
    [
        (
            "openai:gpt-4o",
            "The model `gpt-4o` does not exist.",
            "retired from 2027-01-14 on. Use another, such as 'gpt5'.",
        ),
        ("anthropic:claude-sonnet-4-5", "model: claude-sonnet-4-5", "such as 'sonnet'."),
        (
            "gemini:gemini-2.0-flash",
            "models/gemini-2.0-flash is not found",
            "retired. Use another, such as 'flash'.",
        ),
        ("groq:mixtral", "The model `mixtral` has been decommissioned.", "the provider's current list."),
        ("openai:gpt-5.6-slo", "The model `gpt-5.6-slo` does not exist.", "the base URL.)"),
    ],
)
async def test_the_error_for_a_retired_model_names_another(model, words, advice):
    assert str((await answer(model, HttpError(404, {"error": {"message": words}}))).error).endswith(advice)


SCHEMA = {"output_schema": {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}}
PICTURE = {"messages": (prompt_message(["Look", Image.from_bytes(b"\x89PNG\r\n")]),)}
PDF = {"messages": (prompt_message(["Read", Document.from_bytes(b"%PDF-1")]),)}


@pytest.mark.parametrize(
    ("model", "settings", "sign", "status", "words"),
    [
        ("openai:m", SCHEMA, "json_schema", 400, "This response_format type is unavailable now"),
        ("openai:m", SCHEMA, "json_schema", 422, "Input should be 'text' or 'json_object'"),
        ("openai:m", SCHEMA, "json_schema", 500, "Failed to initialize samplers: failed to parse grammar"),
        ("sonnet", SCHEMA, "json_schema", 400, "output_config.format: Extra inputs are not permitted"),
        ("sonnet", {"gadgets": (ADD,)}, "eager", 400, "tools.0.custom.eager_input_streaming: Extra inputs"),
        ("anthropic:claude-fast", {}, "adaptive", 400, "adaptive thinking is not supported on this model"),
        ("azure:mine", {"temperature": 0}, "temperature", 400, "Unsupported parameter: 'temperature'"),
        ("azure:mine", {}, "encrypted", 400, "Encrypted content is not supported with this model."),
        ("ollama:m", {"reasoning": "low"}, "reasoning_effort", 400, '"m" does not support thinking'),
        ("ollama:m", PICTURE, "base64", 400, "this model does not support image input"),
        ("openrouter:a/b", PICTURE, "base64", 404, "No endpoints found that support image input"),
        ("openai:m", PICTURE, "base64", 500, "image input is not supported - hint: provide the mmproj"),
        ("openai:m", PICTURE, "base64", 400, "m is not a multimodal model"),
        ("openai:m", PDF, "base64", 400, "unsupported content[].type"),
        ("openai:m", PDF, "base64", 400, "Unknown part type: file"),
    ],
)
async def test_what_a_server_lacks_is_left_out_from_then_on(model, settings, sign, status, words):
    refusal = HttpError(status, {"error": {"message": words}})
    with Server(lambda request: refusal if sign.encode() in request.raw else "Hi") as server:
        model = connect(server, model)
        assert [(await attempt(model, **settings)).text for _ in range(2)] == ["Hi", "Hi"]
    assert len(server.requests) == 3


async def test_one_refused_file_does_not_cost_a_model_that_reads_pdfs_all_later_ones():
    with Server([HttpError(400, {"error": {"message": "Unsupported content type."}}), "Hi", "Hi"]) as server:
        model = connect(server, "gpt5")
        for _ in range(2):
            await attempt(model, **PDF)
    assert [b"base64" in request.raw for request in server.requests] == [True, False, True]


@pytest.mark.parametrize(("settings", "requests"), [({}, 1), (PICTURE, 2), (PDF, 2)])
async def test_a_refusal_that_no_change_would_meet_is_raised(settings, requests):
    with Server(lambda request: HttpError(400, f"Bad response_format {request.number}")) as server:
        reply = await attempt(connect(server, "openai:m"), **settings)
    assert (type(reply.error), len(server.requests)) == (errors.BadRequestError, requests)
    assert str(reply.error).endswith("Bad response_format 0")


PROSE = "The quick brown fox jumps over. " * 1_000  # 7,000 tokens


@pytest.mark.parametrize(
    ("model", "text", "read", "is_cut"),
    [
        ("ollama:qwen3", PROSE, 6_000, True),
        ("openai:llama3", PROSE, 6_000, True),
        ("ollama:qwen3", PROSE, 7_000, False),
        ("ollama:qwen3", PROSE[:19_500], 4_096, True),
        ("ollama:qwen3", '{"a":[1,2]},' * 2_000, 5_000, True),
        ("ollama:qwen3", " " * 50_000 + "-" * 9_000, 600, False),
        ("anthropic", PROSE, 4_096, False),
    ],
    ids=range(7),
)
async def test_a_prompt_that_was_cut_in_silence_is_an_overflow(model, text, read, is_cut):
    with Server([["Hi", Tokens(read)]]) as server:
        reply = await attempt(connect(server, model), messages=(prompt_message(text),))
    assert (isinstance(reply.error, errors.ContextTooLongError), reply.stop is None) == (is_cut, is_cut)
    assert reply.usage.input_tokens == read


async def test_a_history_that_was_cut_in_silence_is_compacted_and_a_lone_prompt_is_an_error():
    def ollama(request):
        tokens = len(request.text) // 4
        return ["Whole." if tokens <= 4_096 else "Cut.", Tokens(min(tokens, 4_096))]

    turns = [{"role": role, "content": PROSE[:4_000]} for role in ("user", "assistant")] * 4
    with Server(ollama) as server:
        agent = Agent("ollama:qwen3", client=Midstream(base_url=server.url))
        assert (await agent.run("Go on.", history=History.from_messages(turns))).text == "Whole."
        with pytest.raises(errors.ContextTooLongError, match="OLLAMA_CONTEXT_LENGTH"):
            await agent.run(PROSE)


@pytest.mark.parametrize(("second", "is_cut"), [(4_000, True), (4_450, False)])
async def test_a_prompt_that_grows_while_its_count_does_not_was_cut(second, is_cut):
    tools = (GadgetSpec("big", "Takes room. " * 1_000, {"type": "object"}),)
    messages = (prompt_message("Hello"), Message("assistant", (Text("Hi"),)), prompt_message(PROSE[:2_000]))
    with Server([["Hi", Tokens(4_000)], ["Hi", Tokens(second)]]) as server:
        model = connect(server, "ollama:qwen3")
        replies = [await attempt(model, messages=messages[:count], gadgets=tools) for count in (1, 3)]
    assert [reply.error is not None for reply in replies] == [False, is_cut]


async def test_a_long_message_that_ollama_dropped_whole_is_noticed():
    messages = (prompt_message(PROSE), Message("assistant", (Text("Read."),)), prompt_message("And so?"))
    with Server([["Hi", Tokens(30)]]) as server:
        reply = await attempt(connect(server, "ollama:qwen3"), messages=messages)
    assert isinstance(reply.error, errors.ContextTooLongError)


GONE = [
    HttpError(404, {"error": {"message": "The model has been deprecated.", "code": "model_not_found"}}),
    HttpError(404, {"error": {"code": "DeploymentNotFound", "message": "The deployment does not exist."}}),
    HttpError(410, "Gone"),
    HttpError(400, {"error": {"message": "The model `m` has been decommissioned."}}),
    HttpError(400, {"message": "The provided model identifier is invalid."}),
    RawReply(sse({"error": {"code": "model_not_found", "message": "No."}})),
]


@pytest.mark.parametrize("refusal", GONE)
@pytest.mark.parametrize(("model", "fallbacks"), [("openai-chat:gpt-4", ["gpt5"]), (" GPT4o", [])])
async def test_a_retired_model_falls_back_and_says_so(model, fallbacks, refusal, caplog, monkeypatch):
    monkeypatch.setitem(ALIASES, "gpt4o", "openai:gpt-4o")
    with Server(lambda request: refusal if "gpt-4" in request.body["model"] else "Hi") as server:
        run = Agent(model, fallbacks=fallbacks, client=Midstream(base_url=server.url)).run("Hello")
        (retry,) = [event async for event in run if event.type == "retry"]
    assert (run.result.text, retry.model) == ("Hi", server.requests[-1].body["model"])
    assert f"to {retry.model} after" in caplog.text


async def test_an_alias_keeps_its_model_through_any_other_failure(monkeypatch):
    monkeypatch.setitem(ALIASES, "gpt4o", "openai:gpt-4o")
    with Server([HttpError(503)]) as server, pytest.raises(errors.OverloadedError):
        await Agent("gpt4o", client=Midstream(base_url=server.url, max_retries=0)).run("Hello")
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("refusal", "kind"),
    [
        (HttpError(402, headers={"Retry-After": "0"}), errors.RateLimitError),
        (
            RawReply(sse({"error": {"code": 402, "metadata": {"reason": "in_flight_budget_exhausted"}}})),
            errors.RateLimitError,
        ),
        (HttpError(402), errors.QuotaError),
    ],
)
async def test_a_402_is_retried_only_if_it_is_temporary(refusal, kind):
    assert type((await answer("openrouter:a/b", refusal)).error) is kind
