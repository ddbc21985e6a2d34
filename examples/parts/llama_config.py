"""A Llama's configuration, from a transformers folder or from GGUF metadata."""

import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from parts.program import ExampleError, count, number, require, typed
from xnpy import Tensor, Weights, nn

Floats = npt.NDArray[np.floating[Any]]


@dataclass(frozen=True)
class Config:
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int
    eps: float
    frequencies: Floats
    """The angle that each rotary pair turns by in one step."""
    interleaved: bool
    """GGUF files store q and k with each rotary pair adjacent."""
    tied: bool
    attention_bias: bool
    mlp_bias: bool

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads or self.head_dim % 2:
            raise ExampleError(f"{self.heads} heads of {self.head_dim} cannot share {self.kv_heads} rotary key heads")


def _frequencies(theta: float, head_dim: int) -> Floats:
    # This table is made before any weight's shape has confirmed the size.
    if head_dim > 2**16:
        raise ExampleError(f"the model's configuration gives heads an impossible size of {head_dim}")
    return np.asarray(theta ** -(np.arange(0, head_dim, 2) / head_dim))


def _scaled(frequencies: Floats, rope: dict[str, Any]) -> Floats:
    kind = {"rope_type": rope.get("rope_type", rope.get("type", "default"))}
    require(kind, "rope_type", "default", "linear", "llama3")
    if kind["rope_type"] == "default":
        return frequencies
    slowed: Floats = frequencies / number(rope, "factor")
    if kind["rope_type"] == "linear":
        return slowed
    # Pairs that turn many times within the original context keep their speed, and those that turn little are slowed.
    turns = frequencies * number(rope, "original_max_position_embeddings") / (2 * math.pi)
    kept = np.interp(turns, [number(rope, "low_freq_factor"), number(rope, "high_freq_factor")], [0, 1])
    return np.asarray(kept * frequencies + (1 - kept) * slowed)


def from_transformers(settings: dict[str, Any]) -> Config:
    require({"model_type": settings.get("model_type")}, "model_type", "llama")
    for key, *supported in (
        ("hidden_act", "silu"), ("quantization_config", None), ("sliding_window", None), ("rope_interleaved", False),
        ("partial_rotary_factor", 1, None), ("auto_map", None),
    ):  # fmt: skip
        require(settings, key, *supported)
    rope = typed(settings, "rope_scaling", dict, {}) or typed(settings, "rope_parameters", dict, {})
    require(rope, "partial_rotary_factor", 1, None)
    width, heads = count(settings, "hidden_size"), count(settings, "num_attention_heads")
    head_dim, theta = count(settings, "head_dim", width // heads), number({**settings, **rope}, "rope_theta", 10_000.0)
    return Config(
        layers=count(settings, "num_hidden_layers"),
        width=width,
        hidden=count(settings, "intermediate_size"),
        heads=heads,
        kv_heads=count(settings, "num_key_value_heads", heads),
        head_dim=head_dim,
        vocabulary=count(settings, "vocab_size"),
        context=count(settings, "max_position_embeddings", 2048),
        eps=number(settings, "rms_norm_eps", 1e-6),
        frequencies=_scaled(_frequencies(theta, head_dim), rope),
        interleaved=False,
        tied=typed(settings, "tie_word_embeddings", bool, False),
        attention_bias=typed(settings, "attention_bias", bool, False),
        mlp_bias=typed(settings, "mlp_bias", bool, False),
    )


_GGUF_NAMES = {
    "token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj", "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj", "ffn_norm": "post_attention_layernorm", "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj", "blk": "model.layers",
}  # fmt: skip


def from_gguf(weights: Weights) -> tuple[Config, dict[str, nn.Weight]]:
    """The configuration, and the weights under transformers' names. `weights` is emptied."""
    require({"general.architecture": weights.metadata.get("general.architecture")}, "general.architecture", "llama")
    settings = {key.removeprefix("llama."): value for key, value in weights.metadata.items()}
    width, heads = count(settings, "embedding_length"), count(settings, "attention.head_count")
    head_dim = count(settings, "attention.key_length", width // heads)
    for key, *supported in (
        ("rope.scaling.type", "linear", "none"), ("rope.dimension_count", head_dim),
        ("attention.value_length", head_dim),
        ("expert_count", 0), ("attention.sliding_window", 0), ("rope.scaling.attn_factor", 1),
    ):  # fmt: skip
        require(settings, key, *supported)
    frequencies = _frequencies(number(settings, "rope.freq_base", 10_000.0), head_dim)
    if settings.get("rope.scaling.type") != "none":
        frequencies = frequencies / number(settings, "rope.scaling.factor", number(settings, "rope.scale_linear", 1.0))
    factors = weights.get("rope_freqs.weight")
    if isinstance(factors, Tensor) and factors.shape == frequencies.shape:
        frequencies = frequencies / factors.numpy()
        del weights["rope_freqs.weight"]
    if "token_embd.weight" not in weights or weights["token_embd.weight"].ndim != 2:
        raise ExampleError("the weights lack the matrix token_embd.weight")
    config = Config(
        layers=count(settings, "block_count"),
        width=width,
        hidden=count(settings, "feed_forward_length"),
        heads=heads,
        kv_heads=count(settings, "attention.head_count_kv", heads),
        head_dim=head_dim,
        vocabulary=weights["token_embd.weight"].shape[0],
        context=count(settings, "context_length"),
        eps=number(settings, "attention.layer_norm_rms_epsilon"),
        frequencies=frequencies,
        interleaved=True,
        tied="output.weight" not in weights,
        attention_bias="blk.0.attn_q.bias" in weights,
        mlp_bias="blk.0.ffn_up.bias" in weights,
    )
    return config, {
        re.sub(r"\w+", lambda part: _GGUF_NAMES.get(part[0], part[0]), name): weights.pop(name)
        for name in list(weights)
    }
