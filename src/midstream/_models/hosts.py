"""The providers, as rows of one table."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Host:
    """A provider. `name` is its prefix, and `price_id` its name in the price library, if that differs."""

    name: str
    wire: str
    base_url: str
    url_variable: str
    key_prefix: str | None = None
    needs_key: bool = True
    price_id: str | None = None
    enforces_schemas: bool = True


_ROWS = (
    Host("anthropic", "anthropic", "https://api.anthropic.com", "ANTHROPIC_BASE_URL", key_prefix="sk-ant-"),
    Host("openai", "responses", "https://api.openai.com/v1", "OPENAI_BASE_URL", key_prefix="sk-proj-"),
    Host(
        "gemini",
        "gemini",
        "https://generativelanguage.googleapis.com",
        "GOOGLE_GEMINI_BASE_URL",
        key_prefix="AIza",
        price_id="google",
    ),
    Host("openrouter", "chat", "https://openrouter.ai/api/v1", "OPENROUTER_BASE_URL", key_prefix="sk-or-"),
    Host(
        "groq",
        "chat",
        "https://api.groq.com/openai/v1",
        "GROQ_BASE_URL",
        key_prefix="gsk_",
        enforces_schemas=False,
    ),
    Host("deepseek", "chat", "https://api.deepseek.com", "DEEPSEEK_BASE_URL", enforces_schemas=False),
    Host("mistral", "chat", "https://api.mistral.ai/v1", "MISTRAL_BASE_URL"),
    Host(
        "huggingface",
        "chat",
        "https://router.huggingface.co/v1",
        "HUGGINGFACE_BASE_URL",
        key_prefix="hf_",
        enforces_schemas=False,
    ),
    Host("ollama", "chat", "http://localhost:11434/v1", "OLLAMA_BASE_URL", needs_key=False),
)

HOSTS = {host.name: host for host in _ROWS}
