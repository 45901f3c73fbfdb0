"""Where keys come from: read by the models, and withheld from commands."""

AZURE_OPENAI_VARIABLES = ("AZURE_OPENAI_AD_TOKEN", "AZURE_OPENAI_API_KEY")
AZURE_CLAUDE_VARIABLES = ("ANTHROPIC_FOUNDRY_API_KEY",)

# For each provider, in order of precedence.
PROVIDER_KEY_VARIABLES: dict[str, tuple[str, ...]] = {
    "anthropic": ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
    "openai": ("OPENAI_API_KEY",),
    "gemini": ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
    "openrouter": ("OPENROUTER_API_KEY",),
    "groq": ("GROQ_API_KEY",),
    "deepseek": ("DEEPSEEK_API_KEY",),
    "mistral": ("MISTRAL_API_KEY",),
    "huggingface": ("HF_TOKEN",),
    "ollama": ("OLLAMA_API_KEY",),
    "azure": (*AZURE_OPENAI_VARIABLES, *AZURE_CLAUDE_VARIABLES),
    "bedrock": ("AWS_BEARER_TOKEN_BEDROCK",),
    "vertex": ("CLOUDSDK_AUTH_ACCESS_TOKEN", "GOOGLE_OAUTH_ACCESS_TOKEN"),
}

# The variables that the providers' SDKs send as a header. One with no header's name holds whole headers.
HEADER_VARIABLES: dict[str, dict[str, str | None]] = {
    "anthropic": {"ANTHROPIC_CUSTOM_HEADERS": None},
    "openai": {
        "OPENAI_ORG_ID": "openai-organization",
        "OPENAI_PROJECT_ID": "openai-project",
        "OPENAI_CUSTOM_HEADERS": None,
    },
    "vertex": {"GOOGLE_CLOUD_QUOTA_PROJECT": "x-goog-user-project"},
}

KEY_VARIABLES = frozenset(
    [name for names in PROVIDER_KEY_VARIABLES.values() for name in names]
    + [name for names in HEADER_VARIABLES.values() for name, header in names.items() if header is None]
)
