"""From a model's name to its files on this machine."""

from __future__ import annotations

import sys
from contextlib import suppress
from pathlib import Path

from midstream._core.errors import ModelError, UsageError

_WANTED = ["*.safetensors", "*.json", "*.jinja"]
_UNWANTED = ["*/*", "consolidated*"]  # other formats of the same weights


def locate(name: str) -> Path:
    """The folder or GGUF file that `name` stands for. A Hugging Face id is downloaded, once."""
    path = Path(name)
    if not path.is_absolute():
        return _from_hub(name)
    if path.is_dir():
        if missing := _missing(path):
            raise UsageError(
                f"The folder {path} holds no model: it has no {missing}. "
                "Name a model's folder in the Hugging Face layout, or a GGUF file itself."
            )
    elif path.suffix.lower() != ".gguf":
        raise UsageError(f"{path} is not a .gguf file. For safetensors weights, name their folder.")
    return path


def _missing(folder: Path) -> str:
    needed = ("config.json", "tokenizer.json", "tokenizer_config.json", "*.safetensors")
    return " and no ".join(pattern for pattern in needed if not any(folder.glob(pattern)))


def _from_hub(repository: str) -> Path:
    from huggingface_hub import snapshot_download
    from huggingface_hub.errors import LocalEntryNotFoundError, RepositoryNotFoundError

    with suppress(LocalEntryNotFoundError):
        folder = Path(
            snapshot_download(
                repository, allow_patterns=_WANTED, ignore_patterns=_UNWANTED, local_files_only=True
            )
        )
        if not _missing(folder):
            return folder
    try:
        return _download(repository)
    except UsageError:
        raise
    except RepositoryNotFoundError:
        raise UsageError(
            f"Hugging Face has no model {repository!r} that you may read. Check its name; "
            "for a private or gated model, set HF_TOKEN."
        ) from None
    except Exception as error:
        raise ModelError(
            f"Could not download {repository}: {error}\nCheck the name, the connection and the free disk "
            "space, and run again. Or name a copy that you have, as in 'local:./folder'."
        ) from None


def _download(repository: str) -> Path:
    from huggingface_hub import constants, snapshot_download
    from huggingface_hub.utils.tqdm import disable_progress_bars

    with disable_progress_bars():
        files = snapshot_download(repository, allow_patterns=_WANTED, ignore_patterns=_UNWANTED, dry_run=True)
    if not any(file.filename.endswith(".safetensors") for file in files):
        raise UsageError(
            f"{repository} has no safetensors weights. If it has GGUF files, download one and "
            "name that, as in 'local:./model.gguf'."
        )
    size = sum(file.file_size or 0 for file in files if file.will_download)
    print(f"Downloading {repository} ({size / 1e9:.1f} GB) to {constants.HF_HUB_CACHE}", file=sys.stderr)
    return Path(snapshot_download(repository, allow_patterns=_WANTED, ignore_patterns=_UNWANTED))
