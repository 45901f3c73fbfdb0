"""SmolLM2's and SmolLM3's published safetensors as a GGUF file, which is all that llama.cpp reads."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np

# By a model's type and the size of its vocabulary: llama.cpp's name for the way that it splits text.
_PRE_TOKENIZERS = {("llama", 49152): "smollm", ("smollm3", 128256): "smaug-bpe"}
_WEIGHTS = "model*.safetensors"
_Q8_BLOCK = np.dtype([("scale", "f2"), ("steps", "i1", 32)])
_PIECE = 1 << 17  # weights that are worked on at a time, which is as many as stay in the processor's cache


class _Tensor(NamedTuple):
    name: str
    dtype: str
    shape: list[int]
    file: Path
    offset: int


def is_convertible(config_file: Path) -> bool:
    config = json.loads(config_file.read_bytes())
    altered = ("rope_scaling", "quantization_config", "quantization", "attention_bias", "mlp_bias")
    known = (config.get("model_type"), config.get("vocab_size")) in _PRE_TOKENIZERS and "rope_theta" in config
    return known and not any(map(config.get, altered))


def convert(folder: Path, path: Path, report: Callable[[int, int], None]) -> None:
    """Write the weights at 8 bits, one tensor at a time."""
    config = json.loads((folder / "config.json").read_bytes())
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    writer = gguf.GGUFWriter(path, config["model_type"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_tokenizer_pre(_PRE_TOKENIZERS[config["model_type"], config["vocab_size"]])
    _add_tokenizer(writer, folder)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    tensors = list(_tensors(folder))
    for tensor in tensors:
        kind = gguf.GGMLQuantizationType["Q8_0" if len(tensor.shape) == 2 else "F32"]
        size = math.prod(gguf.quant_shape_to_byte_shape(tensor.shape, kind))
        name = names.get_name(tensor.name, (".weight",)) or tensor.name
        writer.add_tensor_info(name, tensor.shape, np.dtype("f4"), size, kind)
    pool = ThreadPoolExecutor(2)  # numpy works outside the GIL
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for done, tensor in enumerate(tensors):
            report(done, len(tensors))
            starts = range(0, math.prod(tensor.shape), _PIECE)
            data = np.concatenate([*pool.map(partial(_piece, tensor), starts)])
            if count := heads.get(tensor.name.split(".")[-2]):
                # llama.cpp rotates neighbouring rows, where the published weights pair the halves of a head.
                data = data.reshape(count, 2, tensor.shape[0] // count // 2, -1).swapaxes(1, 2).ravel()
            writer.write_tensor_data(data)
    finally:
        pool.shutdown(cancel_futures=True)
        writer.close()


def _add_tokenizer(writer: gguf.GGUFWriter, folder: Path) -> None:
    tokenizer = json.loads((folder / "tokenizer.json").read_bytes())
    added = {token["content"]: token for token in tokenizer["added_tokens"]}
    ids = tokenizer["model"]["vocab"] | {text: token["id"] for text, token in added.items()}
    kinds = {text: "CONTROL" if token["special"] else "USER_DEFINED" for text, token in added.items()}
    tokens = sorted(ids, key=ids.get)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(tokens)
    writer.add_token_types([gguf.TokenType[kinds.get(token, "NORMAL")] for token in tokens])
    special = gguf.SpecialVocab(folder, load_merges=True)
    special.add_special_token["bos"] = False
    special.add_to_gguf(writer, quiet=True)


def _tensors(folder: Path) -> Iterator[_Tensor]:
    for path in sorted(folder.glob(_WEIGHTS)):
        with path.open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            header = json.loads(file.read(min(size, 1 << 24)))
        header.pop("__metadata__", None)
        for name, about in header.items():
            yield _Tensor(name, about["dtype"], about["shape"], path, 8 + size + about["data_offsets"][0])


def _piece(tensor: _Tensor, start: int) -> Any:
    """Up to `_PIECE` weights from `start`, in the form that the GGUF file holds."""
    stored = np.dtype({"BF16": "u2", "F16": "f2", "F32": "f4"}[tensor.dtype])
    count = min(math.prod(tensor.shape) - start, _PIECE)
    with tensor.file.open("rb") as file:
        file.seek(tensor.offset + start * stored.itemsize)
        piece = np.frombuffer(file.read(count * stored.itemsize), stored, count)
    # numpy has no bfloat16, whose bits are the upper half of a float32.
    weights = (piece.astype("u4") << 16).view("f4") if tensor.dtype == "BF16" else piece.astype("f4")
    return _quantized(weights) if len(tensor.shape) == 2 else weights


def _quantized(weights: Any) -> Any:
    """Q8_0. `gguf.quantize` takes three times as long, and the first command waits for it."""
    groups = weights.reshape(-1, 32)
    scales = np.abs(groups.T.copy()).max(axis=0) / 127
    blocks = np.empty(len(groups), _Q8_BLOCK)
    blocks["scale"], blocks["steps"] = scales, np.rint(groups / np.maximum(scales, 1e-30)[:, None])
    return blocks.view("u1")
