"""Which files of a repository make a model, and what a conversion writes."""

import json

import pytest
from models.hub import saved, tiny_model

from midstream import Midstream, UsageError
from midstream._models.local.weights import _chosen

SHARDS = ["Q6_K/m-Q6_K-00001-of-00002.gguf", "Q6_K/m-Q6_K-00002-of-00002.gguf"]
QUANTS = ["m-BF16.gguf", "m-F16.gguf", "mmproj-F16.gguf", "m.Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", *SHARDS]


@pytest.mark.parametrize(
    ("quant", "files", "chosen"),
    [
        ("", QUANTS, ["m.Q4_K_M.gguf"]),
        (":f16", QUANTS, ["m-F16.gguf"]),
        (":UD-Q4_K_M", QUANTS, ["m-UD-Q4_K_M.gguf"]),
        (":m-BF16.gguf", QUANTS, ["m-BF16.gguf"]),
        (":Q6_K", QUANTS, SHARDS),
        ("", ["README.md", "only.GGUF"], ["only.GGUF"]),
        (
            "",
            ["config.json", "model.safetensors", "onnx/a.json"],
            ["model.safetensors", "config.json"],
        ),
        ("", ["config.json", "model.safetensors", *QUANTS], ["m.Q4_K_M.gguf"]),
        (":F16", ["config.json", "model.safetensors", *QUANTS], ["m-F16.gguf"]),
    ],
)
def test_a_name_picks_its_files(quant, files, chosen):
    assert _chosen(f"acme/m{quant}", files) == chosen


@pytest.mark.parametrize(
    ("quant", "files", "words"),
    [
        (":Q4", QUANTS, "m-F16.gguf"),
        ("", QUANTS[:3], "acme/m:QUANT"),
        ("", ["a.bin"], "no GGUF or safetensors"),
    ],
)
def test_a_name_that_picks_none_says_what_there_is(quant, files, words):
    with pytest.raises(UsageError, match=words):
        _chosen(f"acme/m{quant}", files)


@pytest.mark.parametrize(
    ("name", "protocol"),
    [("", "native"), ("acme/m-GGUF", "native"), ("acme/m:Q8_0", "native"), ("acme/m", "blocks")],
)
def test_a_repository_has_a_protocol_before_its_download(name, protocol):
    assert Midstream().model(f"local:{name}").info.protocol == protocol


@pytest.mark.parametrize(
    ("dtype", "template", "protocol"), [("f2", "{{ tool_calls }}", "native"), ("f4", "", "blocks")]
)
def test_a_conversion_keeps_the_weights_to_8_bits_with_the_window_and_template(
    tmp_path, dtype, template, protocol
):
    import gguf
    import numpy as np

    from midstream._models.local.convert import convert

    weights = np.random.default_rng(0).normal(size=(2100, 32)).astype(dtype)
    about = {"dtype": f"F{weights.itemsize * 8}", "shape": weights.shape, "data_offsets": [0, weights.nbytes]}
    header = json.dumps({"model.embed_tokens.weight": about}).encode()
    files = tiny_model(window=4096) | {
        "model.safetensors": len(header).to_bytes(8, "little") + header + weights.tobytes(),
        "tokenizer.json": b'{"model": {"vocab": {"a": 0}, "merges": ["a a"]}, "added_tokens": []}',
        "tokenizer_config.json": json.dumps({"chat_template": template}).encode(),
    }
    convert(saved(files, tmp_path / "model"), tmp_path / "m.gguf", lambda *_: None)
    (tensor,) = gguf.GGUFReader(tmp_path / "m.gguf").tensors
    assert np.abs(gguf.dequantize(tensor.data, tensor.tensor_type) - weights).max() < 0.025
    info = Midstream().model(f"local:{tmp_path / 'm.gguf'}").info
    assert (info.protocol, info.context_window) == (protocol, 4096)
