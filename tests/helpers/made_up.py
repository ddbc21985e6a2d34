"""Small Llamas and tokenizers whose every detail a test chooses."""

import itertools
import json

import numpy as np
import safetensors.numpy
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors

SIZE = 288
"""The width, and the number of rows in the embedding."""

SENTENCEPIECE = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "h", "i", "hi", "▁hi", "<x>"]


def spelled(data):
    """The ids in SENTENCEPIECE of these bytes."""
    return [3 + byte for byte in data]


def sentencepiece_tokenizer():
    ids = {token: id for id, token in enumerate(SENTENCEPIECE)}
    tokenizer = Tokenizer(models.BPE(ids, [("h", "i"), ("▁", "hi")], byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)]
    tokenizer.decoder = decoders.Sequence(steps)
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.add_special_tokens(SENTENCEPIECE[:3])
    return tokenizer


def byte_level_tokenizer():
    tokens = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "hi", "Ġhi", "©Ã"]
    tokenizer = Tokenizer(models.BPE({token: id for id, token in enumerate(tokens)}, [("h", "i"), ("Ġ", "hi")]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_special_tokens(tokens[:1])
    return tokenizer


def write_settings(folder, tokenizer=sentencepiece_tokenizer, **files):
    """Each keyword is the name of a JSON file. `config` is laid over that of `reciter`."""
    config = {
        "model_type": "llama", "vocab_size": SIZE, "hidden_size": SIZE, "intermediate_size": 64, "num_hidden_layers": 1,
        "num_attention_heads": 2, "head_dim": 32, "eos_token_id": 2,
    }  # fmt: skip
    tokenizer().save(str(folder / "tokenizer.json"))
    for name, content in (files | {"config": config | files.get("config", {})}).items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def reciter(recited):
    """Weights that answer each token of `recited` with the next: the layer adds nothing, and the head is a table."""
    head, layer = np.zeros((SIZE, SIZE)), "model.layers.0"
    for token, following in itertools.pairwise(recited):
        head[following, token] = 2
    weights = {"model.embed_tokens": np.eye(SIZE), "lm_head": head}
    for name in "model.norm", f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm":
        weights[name] = np.ones(SIZE)
    for name in "self_attn.q", "self_attn.k", "self_attn.v", "mlp.gate", "mlp.up":
        weights[f"{layer}.{name}_proj"] = np.zeros((64, SIZE))
    for name in "self_attn.o", "mlp.down":
        weights[f"{layer}.{name}_proj"] = np.zeros((SIZE, 64))
    return {f"{name}.weight": values.astype(np.float32) for name, values in weights.items()}


def overflowing_at(token, recited):
    """Weights that float16 holds, but whose products it does not once `token` comes in."""
    weights = reciter(recited)
    for name in "gate", "up":
        weights[f"model.layers.0.mlp.{name}_proj.weight"][:, token] = 1000
    return weights


def write_model(folder, weights, **files):
    safetensors.numpy.save_file(weights, folder / "model.safetensors")
    return write_settings(folder, **files)


def gguf_metadata(extra=(), **settings):
    """SENTENCEPIECE and then `extra`, which holds pairs of a token and its type. A setting of None is left out."""
    tokens = [*SENTENCEPIECE, *(token for token, _ in extra)]
    kinds = [2, 3, 3, *[6] * 256, *[1] * (len(SENTENCEPIECE) - 259), *(kind for _, kind in extra)]
    settings = {"model": "llama", "tokens": tokens, "token_type": kinds, "scores": [0.0] * len(tokens)} | settings
    return {
        "tokenizer.chat_template" if key == "chat_template" else f"tokenizer.ggml.{key}": value
        for key, value in settings.items()
        if value is not None
    }
