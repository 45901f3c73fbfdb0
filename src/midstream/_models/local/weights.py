"""From a model's name to the GGUF file that llama.cpp loads: found, downloaded or converted."""

from __future__ import annotations

import re
import shutil
from collections.abc import Callable, Collection
from contextlib import suppress
from pathlib import Path
from typing import TypeAlias

from midstream._core.errors import MidstreamError, ModelError, UsageError
from midstream._models.local.files import DEFAULT_MODEL, cache_folder, fingerprint

Report: TypeAlias = Callable[[str, int, int], None]  # a stage, how much of it is done, and its total

_SHARD = re.compile(r"-\d{5}-of-(\d{5})\.")
_FOLDER = ("config.json", "tokenizer.json", "tokenizer_config.json", "model*.safetensors")
_USUAL_QUANTS = ("Q4_K_M", "Q4_0", "Q8_0")


def locate(name: str, report: Report) -> Path:
    """The model's GGUF file. An empty name means the default model."""
    path = Path(name)
    if not path.is_absolute():
        sources = [name] if name else [f"{DEFAULT_MODEL}-GGUF", DEFAULT_MODEL]
        path = next(filter(None, map(_cached, sources)), None) or _download(sources, report)
    if path.is_file():
        if path.suffix.lower() != ".gguf":
            raise UsageError(f"{path} is not a .gguf file. For safetensors weights, name their folder.")
        return path
    if (path / "config.json").exists():
        _require_convertible(path / "config.json", name or DEFAULT_MODEL)
    if missing := [pattern for pattern in _FOLDER if not any(path.glob(pattern))]:
        raise UsageError(
            f"The folder {path} holds no model: it has no {' and no '.join(missing)}. "
            "Name a model's folder in the Hugging Face layout, or a GGUF file itself."
        )
    return _converted(path, Path(name or DEFAULT_MODEL).name, report)


def _chosen(source: str, files: Collection[str]) -> list[str]:
    """Which of a repository's files make the model, with the one that names it first."""
    repository, _, quant = source.partition(":")
    # Skip mmproj files, which are vision projectors.
    ggufs = sorted(file for file in files if file.lower().endswith(".gguf") and "mmproj" not in file.lower())
    plain = [file for file in files if "/" not in file and not file.startswith("consolidated")]
    if not (quant or ggufs) and (weights := [file for file in plain if file.endswith(".safetensors")]):
        return sorted(weights) + [file for file in plain if file.endswith((".json", ".jinja"))]
    models = sorted({_SHARD.sub(".", file) for file in ggufs}, key=lambda model: (len(model), model))
    for wanted in [quant] if quant else _USUAL_QUANTS:
        ending = re.compile(rf"(^|[-_./]){re.escape(wanted)}(\.gguf)?$", re.IGNORECASE)
        if model := next(filter(ending.search, models), models[0] if len(models) == 1 and not quant else ""):
            return [file for file in ggufs if _SHARD.sub(".", file) == model]
    if not models:
        raise UsageError(f"{repository} has no {'GGUF file' if quant else 'GGUF or safetensors weights'}.")
    raise UsageError(f"Write 'local:{repository}:QUANT' with the ending of one of: {', '.join(models)}.")


def _cached(source: str) -> Path | None:
    from huggingface_hub import snapshot_download

    with suppress(OSError, UsageError):
        folder = Path(snapshot_download(source.partition(":")[0], allow_patterns=[], local_files_only=True))
        present = [file.relative_to(folder).as_posix() for file in folder.rglob("*") if file.is_file()]
        files = _chosen(source, present)
        shards = [int(shard[1]) for file in files if (shard := _SHARD.search(file))]
        if len(shards) == max(shards, default=0):
            return folder if files[0].endswith(".safetensors") else folder / files[0]
    return None


def _download(sources: list[str], report: Report) -> Path:
    """The first of `sources` that the Hub serves."""
    from huggingface_hub import HfApi, constants, hf_hub_download
    from huggingface_hub.errors import RepositoryNotFoundError
    from huggingface_hub.utils.tqdm import tqdm

    source, *others = sources
    repository, done = source.partition(":")[0], 0
    stage = f"Downloading {repository}"

    class Bar(tqdm):
        def __init__(self, **_: object) -> None:
            super().__init__(disable=True)  # type: ignore[no-untyped-call]
            self.n = done

        def update(self, n: float | None = 1) -> None:
            nonlocal done
            self.n += int(n or 0)
            done = max(done, self.n)  # a file can have two bars at once
            report(stage, min(done, total), total)

    try:
        report(stage, 0, 0)
        files = _chosen(source, [file.rfilename for file in HfApi().model_info(repository).siblings or ()])
        if "config.json" in files:  # refuse before the weights are downloaded
            _require_convertible(Path(hf_hub_download(repository, "config.json")), repository)
        planned = [hf_hub_download(repository, file, dry_run=True) for file in files]
        others = []  # it is served, so a failure from here on is no reason to fetch a larger one
        total = sum(file.file_size or 0 for file in planned if file.will_download)
        stage += f" ({total / 1e9:.1f} GB)"
        report(stage, 0, total)
        _check_room(Path(constants.HF_HUB_CACHE), total, "HF_HOME")
        # The weights come last, so that a folder which has them all is whole.
        paths = [Path(hf_hub_download(repository, file, tqdm_class=Bar)) for file in reversed(files)]
        return paths[-1].parent if files[0].endswith(".safetensors") else paths[-1]
    except Exception as error:
        if others:
            return _download(others, report)
        if isinstance(error, MidstreamError):
            raise
        if isinstance(error, RepositoryNotFoundError):
            raise UsageError(
                f"Hugging Face has no model {repository!r} that you may read. Check its name; "
                "for a private or gated model, set HF_TOKEN."
            ) from None
        raise ModelError(
            f"Could not download {repository}: {error}\nCheck the name, the connection and the free disk "
            "space, and run again. Or name a copy that you have, as in 'local:./folder'."
        ) from None


def _require_convertible(config_file: Path, name: str) -> None:
    from midstream._models.local.convert import is_convertible

    if not is_convertible(config_file):
        raise UsageError(
            f"{name} has safetensors weights, and only SmolLM2's and SmolLM3's can be converted. Name a GGUF "
            "build of the model instead, as in 'local:OWNER/NAME-GGUF' or 'local:./model.gguf'."
        )


def _converted(folder: Path, label: str, report: Report) -> Path:
    from filelock import FileLock

    from midstream._models.local.convert import convert

    files = sorted(file for kind in ("safetensors", "json", "jinja") for file in folder.glob(f"*.{kind}"))
    place, stage = fingerprint(str(folder)), f"Converting {label}"
    path = cache_folder("models") / f"{place}-{fingerprint('', *files)}.gguf"
    if not path.exists():
        report(stage, 0, 0)
        with FileLock(path.with_name(f"{place}.lock")):
            if not path.exists():
                for stale in path.parent.glob(f"{place}-*"):
                    stale.unlink()
                _check_room(
                    path.parent, sum(file.stat().st_size for file in files) * 54 // 100, "XDG_CACHE_HOME"
                )
                partial = path.with_suffix(".partial")
                try:
                    convert(folder, partial, lambda done, total: report(stage, done, total))
                    partial.replace(path)
                finally:
                    partial.unlink(missing_ok=True)
    return path


def _check_room(folder: Path, size: int, variable: str) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if size > (free := shutil.disk_usage(folder).free):
        raise ModelError(
            f"The model needs {size / 1e6:,.0f} MB in {folder}, where {free / 1e6:,.0f} MB are free. "
            f"Make room on that disk, or set {variable} to a folder on another."
        )
