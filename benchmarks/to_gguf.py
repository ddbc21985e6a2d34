"""Write a transformers Llama as a GGUF file, with the `gguf` package."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import numpy.typing as npt

import xnpy

Named = tuple[str, npt.NDArray[np.float32]]


def convert(folder: Path, path: Path, kind: str) -> Path:
    """The model in `folder`, with its matrices stored as `kind`."""

    def weights() -> Iterator[Named]:
        for name, tensor in xnpy.load(folder, dtype=xnpy.float32).items():
            assert isinstance(tensor, xnpy.Tensor), f"{name} is not a float weight"
            yield name, tensor.numpy()

    return _write(folder, path, kind, json.loads((folder / "config.json").read_text()), weights())


def seeded(folder: Path, path: Path, kind: str, *, layers: int, width: int, hidden: int, kv_heads: int) -> Path:
    """Random weights of other sizes, in heads of 64, with the tokenizer of the model in `folder`."""
    config = json.loads((folder / "config.json").read_text()) | {
        "num_hidden_layers": layers, "hidden_size": width, "intermediate_size": hidden,
        "num_attention_heads": width // 64, "num_key_value_heads": kv_heads,
    }  # fmt: skip
    of_a_layer = {
        "input_layernorm": (width,), "post_attention_layernorm": (width,),
        "self_attn.q_proj": (width, width), "self_attn.o_proj": (width, width),
        "self_attn.k_proj": (64 * kv_heads, width), "self_attn.v_proj": (64 * kv_heads, width),
        "mlp.gate_proj": (hidden, width), "mlp.up_proj": (hidden, width), "mlp.down_proj": (width, hidden),
    }  # fmt: skip
    shapes = {"embed_tokens": (config["vocab_size"], width), "norm": (width,)}
    shapes |= {f"layers.{i}.{name}": shape for i in range(layers) for name, shape in of_a_layer.items()}
    random = np.random.default_rng(0)

    def weights() -> Iterator[Named]:
        for name, shape in shapes.items():
            yield f"model.{name}.weight", random.standard_normal(shape, np.float32) * 0.02 + (len(shape) == 1)

    return _write(folder, path, kind, config, weights())


def _write(folder: Path, path: Path, kind: str, config: dict[str, Any], weights: Iterable[Named]) -> Path:
    """The tokenizer is byte-level. q and k are stored with each rotary pair adjacent."""
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    writer, special = gguf.GGUFWriter(path, "llama"), {token["content"] for token in tokenizer["added_tokens"]}
    tokens = sorted(tokenizer["model"]["vocab"], key=tokenizer["model"]["vocab"].get)
    for setter, value in {
        "block_count": config["num_hidden_layers"], "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"], "feed_forward_length": config["intermediate_size"],
        "head_count": config["num_attention_heads"], "head_count_kv": config["num_key_value_heads"],
        "rope_freq_base": config["rope_theta"], "layer_norm_rms_eps": config["rms_norm_eps"], "tokenizer_model": "gpt2",
        "tokenizer_pre": "smollm", "token_list": tokens,
        "token_types": [3 if token in special else 1 for token in tokens],
        "token_merges": [pair if isinstance(pair, str) else " ".join(pair) for pair in tokenizer["model"]["merges"]],
        "bos_token_id": config["bos_token_id"], "eos_token_id": config["eos_token_id"], "add_bos_token": False,
        "chat_template": json.loads((folder / "tokenizer_config.json").read_text())["chat_template"],
    }.items():  # fmt: skip
        getattr(writer, f"add_{setter}")(value)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    half = config["hidden_size"] // config["num_attention_heads"] // 2
    for name, values in weights:
        renamed = names.get_name(name, [".weight"])
        assert renamed, f"{name} is not a weight of a Llama"
        stored = gguf.GGMLQuantizationType[kind if values.ndim == 2 else "F32"]
        if "q_proj" in name or "k_proj" in name:
            values = values.reshape(-1, 2, half, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        writer.add_tensor(renamed, gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
