"""Write a transformers Llama as a GGUF file, with the `gguf` package."""

import json
from pathlib import Path

import gguf

import xnpy


def convert(folder: Path, path: Path, kind: str) -> Path:
    """The tokenizer is byte-level. Matrices are stored as `kind`, and q and k with each rotary pair adjacent."""
    config, tokenizer = (json.loads((folder / name).read_text()) for name in ("config.json", "tokenizer.json"))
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
    for name, tensor in xnpy.load(folder, dtype=xnpy.float32).items():
        renamed = names.get_name(name, [".weight"])
        assert isinstance(tensor, xnpy.Tensor) and renamed, f"{name} is not a float weight of a Llama"
        values, stored = tensor.numpy(), gguf.GGMLQuantizationType[kind if tensor.ndim == 2 else "F32"]
        if "q_proj" in name or "k_proj" in name:
            values = values.reshape(-1, 2, half, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
        writer.add_tensor(renamed, gguf.quantize(values, stored), raw_dtype=stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
