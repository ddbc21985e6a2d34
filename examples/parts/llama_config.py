"""The configuration of a Llama or one of its relatives, and how a transformers folder gives it."""

import math
from collections.abc import Container
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import numpy.typing as npt

from parts.program import ExampleError
from parts.settings import count, list_of, number, require, require_value, typed

Floats = npt.NDArray[np.floating[Any]]


@dataclass(frozen=True)
class Config:
    layers: int
    width: int
    hidden: int
    """The inner width of the MLP, or of each expert."""
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int
    eps: float
    frequencies: Floats
    """The angle that each rotary pair turns by in one step."""
    interleaved: bool
    """GGUF files of the llama architecture store q and k with each rotary pair adjacent."""
    tied: bool
    qkv_bias: bool = False
    out_bias: bool = False
    mlp_bias: bool = False
    window: int | None = None
    windowed_layers: Container[int] = ()
    head_norms: bool = False
    """Qwen3 normalises each head of q and k."""
    experts: int = 0
    experts_used: int = 0
    shares_sum_to_one: bool = True
    """Whether the router's probabilities are scaled up after the unused experts are dropped."""

    # The rest is where Gemma 2 differs.
    activation: Literal["silu", "gelu_tanh"] = "silu"
    output_norms: bool = False
    """The results of attention and of the MLP are normalised too."""
    gains_less_one: bool = False
    """Whether the file stores each norm's gain minus 1."""
    embedding_scale: float | None = None
    attention_scale: float | None = None
    attention_softcap: float | None = None
    logit_softcap: float | None = None

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads or self.head_dim % 2:
            raise ExampleError(f"{self.heads} heads of {self.head_dim} cannot share {self.kv_heads} rotary key heads")
        if self.experts_used > self.experts:
            raise ExampleError(f"a token cannot use {self.experts_used} of the model's {self.experts} experts")

    def as_gemma2(self, query_size: float, attention_softcap: float | None, logit_softcap: float | None) -> "Config":
        """With Gemma 2's layers. Scores are divided by the root of `query_size`, which may differ from head_dim."""
        return replace(
            self,
            activation="gelu_tanh",
            output_norms=True,
            embedding_scale=self.width**0.5,
            attention_scale=query_size**-0.5,
            attention_softcap=attention_softcap,
            logit_softcap=logit_softcap,
        )


def rotary_frequencies(theta: float, head_dim: int) -> Floats:
    # No weight's shape has confirmed head_dim yet, and a damaged file must not make a huge table.
    if head_dim > 2**16:
        raise ExampleError(f"the model's configuration gives heads an impossible size of {head_dim}")
    return np.asarray(theta ** -(np.arange(0, head_dim, 2) / head_dim))


def _scaled(frequencies: Floats, rope: dict[str, Any]) -> Floats:
    kind = rope.get("rope_type", rope.get("type", "default"))
    require_value("rope_type", kind, "default", "linear", "llama3")
    if kind == "default":
        return frequencies
    slowed: Floats = frequencies / number(rope, "factor")
    if kind == "linear":
        return slowed
    # Pairs that turn many times within the original context keep their speed, and those that turn little are slowed.
    turns = frequencies * number(rope, "original_max_position_embeddings") / (2 * math.pi)
    kept = np.interp(turns, [number(rope, "low_freq_factor"), number(rope, "high_freq_factor")], [0, 1])
    return np.asarray(kept * frequencies + (1 - kept) * slowed)


_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8}
_FAMILIES: dict[str, dict[str, Any]] = {
    "llama": {},
    "mistral": _MISTRAL | {"sliding_window": 4096},
    "mixtral": _MISTRAL | {"rope_theta": 1e6, "rms_norm_eps": 1e-5, "num_experts": 8, "num_experts_per_tok": 2},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "qwen3_moe": _QWEN | {"num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8},
    "gemma2": {
        "max_position_embeddings": 8192, "num_key_value_heads": 4, "head_dim": 256, "tie_word_embeddings": True,
        "sliding_window": 4096, "query_pre_attn_scalar": 256, "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
}  # fmt: skip
"""Each model_type, with what transformers assumes for the settings that a file leaves out."""


def _with_window(config: Config, settings: dict[str, Any], family: str) -> Config:
    is_on = typed(settings, "use_sliding_window", bool, False) or not family.startswith("qwen")
    window = count(settings, "sliding_window") if is_on and settings.get("sliding_window") is not None else None
    layers: Container[int] = range(0, config.layers, 2 if family == "gemma2" else 1)
    if kinds := list_of(settings, "layer_types", str):
        if len(kinds) != config.layers:
            raise ExampleError(f"the model has {len(kinds)} layer_types for {config.layers} layers")
        for kind in kinds:
            require_value("layer_types", kind, "full_attention", *["sliding_attention"] * bool(window))
        layers = {index for index, kind in enumerate(kinds) if kind == "sliding_attention"}
    elif window and family in ("qwen2", "qwen3"):
        layers = range(typed(settings, "max_window_layers", int, 0), config.layers)
    return replace(config, window=window, windowed_layers=layers)


def _with_experts(config: Config, settings: dict[str, Any], family: str) -> Config:
    require(settings, "decoder_sparse_step", 1)
    require(settings, "mlp_only_layers", [], None)
    return replace(
        config,
        hidden=count(settings, "intermediate_size" if family == "mixtral" else "moe_intermediate_size"),
        experts=count(settings, "num_local_experts" if "num_local_experts" in settings else "num_experts"),
        experts_used=count(settings, "num_experts_per_tok"),
        shares_sum_to_one=family == "mixtral" or typed(settings, "norm_topk_prob", bool, False),
    )


def _as_gemma2(config: Config, settings: dict[str, Any]) -> Config:
    keys = "attn_logit_softcapping", "final_logit_softcapping"
    caps = (None if settings[key] is None else number(settings, key) for key in keys)
    return replace(config.as_gemma2(number(settings, "query_pre_attn_scalar"), *caps), gains_less_one=True)


def from_transformers(settings: dict[str, Any]) -> Config:
    require_value("model_type", settings.get("model_type"), *_FAMILIES)
    family = settings["model_type"]
    settings = _FAMILIES[family] | settings
    for key, *supported in (
        ("hidden_activation", "gelu_pytorch_tanh") if family == "gemma2" else ("hidden_act", "silu"),
        ("quantization_config", None), ("rope_interleaved", False), ("partial_rotary_factor", 1, None),
        ("auto_map", None), ("use_bidirectional_attention", False, None), ("dual_chunk_attention_config", None),
    ):  # fmt: skip
        require(settings, key, *supported)
    if family == "llama":
        require(settings, "sliding_window", None)
    rope = typed(settings, "rope_scaling", dict, {}) or typed(settings, "rope_parameters", dict, {})
    require(rope, "partial_rotary_factor", 1, None)
    if rope.keys() & {"full_attention", "sliding_attention"}:
        raise ExampleError("the model has rope_parameters for each type of layer, and this program implements one set")
    width, heads = count(settings, "hidden_size"), count(settings, "num_attention_heads")
    head_dim, theta = count(settings, "head_dim", width // heads), number({**settings, **rope}, "rope_theta", 10_000.0)
    attention_bias = typed(settings, "attention_bias", bool, False)
    config = Config(
        layers=count(settings, "num_hidden_layers"),
        width=width,
        hidden=count(settings, "intermediate_size"),
        heads=heads,
        kv_heads=count(settings, "num_key_value_heads", heads),
        head_dim=head_dim,
        vocabulary=count(settings, "vocab_size"),
        context=count(settings, "max_position_embeddings", 2048),
        eps=number(settings, "rms_norm_eps", 1e-6),
        frequencies=_scaled(rotary_frequencies(theta, head_dim), rope),
        interleaved=False,
        tied=typed(settings, "tie_word_embeddings", bool, False),
        qkv_bias=attention_bias or family == "qwen2",
        out_bias=attention_bias and family != "qwen2",
        mlp_bias=typed(settings, "mlp_bias", bool, False),
        head_norms=family in ("qwen3", "qwen3_moe"),
    )
    config = _with_window(config, settings, family)
    if family in ("mixtral", "qwen3_moe"):
        return _with_experts(config, settings, family)
    return _as_gemma2(config, settings) if family == "gemma2" else config
