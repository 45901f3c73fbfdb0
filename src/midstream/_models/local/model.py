"""The embedded engine as a `Model`."""

from __future__ import annotations

import os
import re
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path

from midstream._core.errors import UsageError
from midstream._core.model import Delta, Model, ModelInfo, Request
from midstream._models.local.reply import LocalReply

_DEFAULT = ModelInfo("HuggingFaceTB/SmolLM2-1.7B-Instruct", "local", "native", context_window=8192)
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(?<!\.gguf)", re.ASCII | re.IGNORECASE)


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
    # Native passes suit the default model. A smaller one cannot plan, and a larger one need not.
    is_a_copy = "smollm2-1.7b" in name.lower()
    return _LocalModel(ModelInfo(name, "local", "native" if is_a_copy else "blocks"))


@dataclass(frozen=True, slots=True)
class _LocalModel:
    info: ModelInfo

    def stream(self, request: Request) -> AsyncGenerator[Sequence[Delta], None]:
        return LocalReply(self.info.name, request).deltas()
