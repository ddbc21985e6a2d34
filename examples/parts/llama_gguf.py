"""A model's configuration and weights from a GGUF file, read as llama.cpp reads them."""

import re
from dataclasses import replace
from typing import Any

from parts.llama_config import Config, Floats, rotary_frequencies
from parts.program import ExampleError
from parts.settings import count, number, require, require_value
from xnpy import Tensor, Weights, nn

_ARCHITECTURES = "llama", "qwen2", "qwen3", "qwen3moe", "gemma2"
"""Mistral and Mixtral are stored as llama."""
_NAMES = {
    "token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head", "blk": "model.layers",
    "attn_norm": "input_layernorm", "attn_q": "self_attn.q_proj", "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj", "attn_output": "self_attn.o_proj", "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm", "ffn_norm": "post_attention_layernorm", "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj", "ffn_down": "mlp.down_proj", "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.gate_proj", "ffn_up_exps": "mlp.experts.up_proj",
    "ffn_gate_up_exps": "mlp.experts.gate_up_proj", "ffn_down_exps": "mlp.experts.down_proj",
}  # fmt: skip
_GEMMA_NAMES = _NAMES | {
    "post_attention_norm": "post_attention_layernorm", "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}  # fmt: skip


def _frequencies(settings: dict[str, Any], weights: Weights, head_dim: int) -> Floats:
    theta = number(settings, "rope.freq_base", 10_000.0)
    require(settings, "rope.freq_base_swa", theta)
    frequencies = rotary_frequencies(theta, head_dim)
    if settings.get("rope.scaling.type") != "none":
        frequencies = frequencies / number(settings, "rope.scaling.factor", number(settings, "rope.scale_linear", 1.0))
    factors = weights.get("rope_freqs.weight")
    if isinstance(factors, Tensor) and factors.shape == frequencies.shape:
        frequencies = frequencies / factors.numpy()
        del weights["rope_freqs.weight"]
    return frequencies


def _with_experts(config: Config, settings: dict[str, Any]) -> Config:
    for key, *supported in (("expert_weights_scale", 0, 1), ("expert_weights_norm", True), ("expert_gating_func", 1)):
        require(settings, key, *supported)
    return replace(
        config,
        hidden=count(settings, "expert_feed_forward_length", config.hidden),
        experts=count(settings, "expert_count"),
        experts_used=count(settings, "expert_used_count"),
    )


def _as_gemma2(config: Config, settings: dict[str, Any]) -> Config:
    """`gains_less_one` stays off, since the converter to GGUF has already added 1 to the norms' gains."""
    require(settings, "attention.sliding_window_pattern", 2)
    # The file lacks the scale of the scores. llama.cpp knows the one model where it is unusual, 27B, by its depth.
    query_size = config.width // config.heads if config.layers == 46 else config.head_dim
    caps = number(settings, "attn_logit_softcapping", 50.0), number(settings, "final_logit_softcapping", 30.0)
    window = count(settings, "attention.sliding_window", 4096)
    return replace(config.as_gemma2(query_size, *caps), window=window, windowed_layers=range(0, config.layers, 2))


def _config(weights: Weights, architecture: str) -> Config:
    settings = {key.removeprefix(f"{architecture}."): value for key, value in weights.metadata.items()}
    width, heads = count(settings, "embedding_length"), count(settings, "attention.head_count")
    head_dim = count(settings, "attention.key_length", width // heads)
    for key, *supported in (
        ("rope.scaling.type", "linear", "none"), ("rope.dimension_count", head_dim), ("rope.scaling.attn_factor", 1),
        ("attention.value_length", head_dim), ("attention.causal", True), ("attention.scale", 0), ("pooling_type", 0),
    ):  # fmt: skip
        require(settings, key, *supported)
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
        frequencies=_frequencies(settings, weights, head_dim),
        interleaved=architecture == "llama",
        tied="output.weight" not in weights,
        qkv_bias="blk.0.attn_q.bias" in weights,
        out_bias="blk.0.attn_output.bias" in weights,
        mlp_bias="blk.0.ffn_up.bias" in weights,
        head_norms=architecture in ("qwen3", "qwen3moe"),
    )
    if settings.get("expert_count") or architecture == "qwen3moe":
        config = _with_experts(config, settings)
    if architecture == "gemma2":
        return _as_gemma2(config, settings)
    require(settings, "attention.sliding_window_pattern", 0)
    if architecture == "llama" and settings.get("attention.sliding_window"):
        return replace(config, window=count(settings, "attention.sliding_window"), windowed_layers=range(config.layers))
    # A Qwen's window is for some of its layers, and the file would not say which.
    require(settings, "attention.sliding_window", 0)
    return config


def read(weights: Weights) -> tuple[Config, dict[str, nn.Weight]]:
    """The configuration, and the weights under transformers' names. `weights` is emptied."""
    architecture = weights.metadata.get("general.architecture")
    require_value("general.architecture", architecture, *_ARCHITECTURES)
    config, names = _config(weights, str(architecture)), _GEMMA_NAMES if architecture == "gemma2" else _NAMES
    return config, {
        re.sub(r"\w+", lambda part: names.get(part[0], part[0]), name): weights.pop(name) for name in list(weights)
    }
