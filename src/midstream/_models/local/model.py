"""The embedded engine as a `Model`."""

from __future__ import annotations

import os
import re
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from midstream._core import errors
from midstream._core.errors import UsageError, did_you_mean
from midstream._core.model import Delta, Model, ModelInfo, Request, Stop
from midstream._core.usage import Usage
from midstream._models.local.engine import generation
from midstream._models.local.grammar import reply_grammar
from midstream._models.local.turns import chat_turns

_DEFAULT = ModelInfo("HuggingFaceTB/SmolLM2-1.7B-Instruct", "local", context_window=8192)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.gguf)", re.ASCII | re.IGNORECASE)
_MAX_TOKENS = 2048  # a reply that goes round in circles would otherwise fill the window
# The engine's other options include a shell and code execution, which no approval would guard.
_OPTIONS = ("top_p", "top_k", "min_p", "frequency_penalty", "presence_penalty", "repetition_penalty")


def local_model(name: str | None) -> Model:
    """The model in a folder, in a GGUF file or on Hugging Face. It is loaded by its first request."""
    if not (find_spec("mistralrs") and find_spec("huggingface_hub")):
        raise UsageError(
            'The embedded engine is not installed. Run pip install ".[local]" in a checkout, '
            "or name a provider's model."
        )
    if name is None or name == _DEFAULT.name:
        return _LocalModel(_DEFAULT)
    path = os.path.expanduser(name)  # noqa: PTH111 (these two never raise, whatever the name)
    if os.path.exists(path):  # noqa: PTH110
        name = str(Path(path).absolute())
    elif not _HUB_ID.fullmatch(name):
        raise UsageError(
            f"There is no folder or file {name!r}. After 'local:', write a model's folder, a GGUF file, "
            f"or a Hugging Face id such as {_DEFAULT.name}."
        )
    return _LocalModel(ModelInfo(name, "local"))


@dataclass(frozen=True, slots=True)
class _LocalModel:
    info: ModelInfo

    async def stream(self, request: Request) -> AsyncGenerator[Sequence[Delta], None]:
        with generation(self.info.name, _settings(request)) as reports:
            kind, value = await reports.get()
            while kind == "text":
                yield [value]
                kind, value = await reports.get()
        if kind == "error":
            error_name, message = value
            raise getattr(errors, error_name)(message)
        ending, *tokens = value
        yield [Usage(*tokens), Stop("done" if ending == "stop" else "length", ending)]


def _settings(request: Request) -> dict[str, Any]:
    if request.gadgets and request.markers is None:
        raise UsageError("The embedded engine has no native calls. Use the protocol 'auto' or 'blocks'.")
    for option in request.provider_options:
        if option not in _OPTIONS:
            raise UsageError(
                f"The embedded engine has no option {option!r}.{did_you_mean(option, _OPTIONS)} "
                f"Its provider_options are {', '.join(_OPTIONS)}."
            )
    settings = {
        "messages": chat_turns(request),
        "temperature": request.temperature or 0,
        "max_tokens": request.max_tokens or _MAX_TOKENS,
        **request.provider_options,
    }
    if grammar := reply_grammar(request):
        settings |= {"grammar": grammar, "grammar_type": "lark"}
    return settings
