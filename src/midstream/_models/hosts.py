"""The providers, as rows of one table."""

from typing import NamedTuple


class Host(NamedTuple):
    """A provider. `name` is its prefix, and `key_prefix` shows that a key is one of its own."""

    name: str
    wire: str
    base_url: str
    key_prefix: str | None = None
    enforces_schemas: bool = True


_ROWS = (
    Host("anthropic", "anthropic", "https://api.anthropic.com", "sk-ant-"),
    Host("openai", "responses", "https://api.openai.com/v1", "sk-proj-"),
    Host("gemini", "gemini", "https://generativelanguage.googleapis.com", "AIza"),
    Host("openrouter", "chat", "https://openrouter.ai/api/v1", "sk-or-"),
    Host("groq", "chat", "https://api.groq.com/openai/v1", "gsk_", enforces_schemas=False),
    Host("deepseek", "chat", "https://api.deepseek.com", enforces_schemas=False),
    Host("mistral", "chat", "https://api.mistral.ai/v1"),
    Host("huggingface", "chat", "https://router.huggingface.co/v1", "hf_", enforces_schemas=False),
    Host("ollama", "chat", "http://localhost:11434/v1"),
)

HOSTS = {host.name: host for host in _ROWS}
