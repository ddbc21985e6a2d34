"""The Llama decoder."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import xnpy
from parts import llama_config
from parts.checkpoint import Checkpoint
from parts.llama_config import Config
from parts.program import read_json
from xnpy import Backend, Tensor, nn
from xnpy.plugin import QuantFormat


@dataclass(frozen=True)
class State:
    """What one sequence keeps between steps."""

    caches: list[nn.KVCache]
    cos: Tensor
    sin: Tensor


class Layer:
    def __init__(self, config: Config, checkpoint: Checkpoint, name: str) -> None:
        self.config, width, head_dim, bias = config, config.width, config.head_dim, config.attention_bias
        self.attention_norm = nn.RMSNorm(checkpoint.tensor(f"{name}.input_layernorm.weight", width), eps=config.eps)
        self.q = checkpoint.linear(f"{name}.self_attn.q_proj", config.heads * head_dim, width, bias=bias)
        self.k = checkpoint.linear(f"{name}.self_attn.k_proj", config.kv_heads * head_dim, width, bias=bias)
        self.v = checkpoint.linear(f"{name}.self_attn.v_proj", config.kv_heads * head_dim, width, bias=bias)
        self.out = checkpoint.linear(f"{name}.self_attn.o_proj", width, config.heads * head_dim, bias=bias)
        self.mlp_norm = nn.RMSNorm(checkpoint.tensor(f"{name}.post_attention_layernorm.weight", width), eps=config.eps)
        self.gate = checkpoint.linear(f"{name}.mlp.gate_proj", config.hidden, width, bias=config.mlp_bias)
        self.up = checkpoint.linear(f"{name}.mlp.up_proj", config.hidden, width, bias=config.mlp_bias)
        self.down = checkpoint.linear(f"{name}.mlp.down_proj", width, config.hidden, bias=config.mlp_bias)

    def __call__(self, x: Tensor, cache: nn.KVCache, state: State) -> Tensor:
        (batch, steps, _), normed = x.shape, self.attention_norm(x)
        q, k, v = (
            xnpy.permute_dims(xnpy.reshape(project(normed), (batch, steps, -1, self.config.head_dim)), (0, 2, 1, 3))
            for project in (self.q, self.k, self.v)
        )
        q, k = (
            nn.rope(each, state.cos, state.sin, pos=cache.length, interleaved=self.config.interleaved)
            for each in (q, k)
        )
        attended = nn.attention(q, *cache.append(k, v), causal=True)
        x = x + self.out(xnpy.reshape(xnpy.permute_dims(attended, (0, 2, 1, 3)), (batch, steps, -1)))
        normed = self.mlp_norm(x)
        return x + self.down(nn.silu(self.gate(normed)) * self.up(normed))


class Llama:
    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        self.config, self.dtype, table = config, checkpoint.dtype, (config.vocabulary, config.width)
        self.embedding = nn.Embedding(checkpoint.matrix("model.embed_tokens.weight", *table), dtype=self.dtype)
        self.layers = [Layer(config, checkpoint, f"model.layers.{i}") for i in range(config.layers)]
        self.norm = nn.RMSNorm(checkpoint.tensor("model.norm.weight", config.width), eps=config.eps)
        shares_table = config.tied and "lm_head.weight" not in checkpoint.left
        self.head = nn.Linear(self.embedding.weight if shares_table else checkpoint.matrix("lm_head.weight", *table))
        self.device = self.norm.weight.device
        checkpoint.finish("rotary_emb.inv_freq")

    def start(self, capacity: int) -> State:
        """The state for a sequence of up to `capacity` tokens."""
        angles = np.outer(np.arange(capacity), self.config.frequencies)
        cos, sin = (xnpy.asarray(wave(angles), dtype=self.dtype, device=self.device) for wave in (np.cos, np.sin))
        return State([nn.KVCache(capacity) for _ in self.layers], cos, sin)

    def hidden(self, ids: Tensor, state: State) -> Tensor:
        """Take (batch, steps) more tokens into `state`."""
        x = self.embedding(ids)
        for layer, cache in zip(self.layers, state.caches, strict=True):
            x = layer(x, cache, state)
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(self.norm(hidden))


def load(
    path: Path,
    device: Backend,
    dtype: xnpy.DType,
    quantize: QuantFormat | None = None,
    build: Callable[[Config, Checkpoint], Llama] = Llama,
) -> tuple[Llama, dict[str, Any] | None]:
    """The model in a transformers folder or a GGUF file, and the file's metadata if it is GGUF."""
    if path.is_dir() and ((path / "config.json").exists() or not any(path.glob("*.gguf"))):
        config = llama_config.from_transformers(read_json(path / "config.json"))
        checkpoint = Checkpoint(xnpy.load(path, device=device, dtype=None if quantize else dtype), dtype, quantize)
        return build(config, checkpoint), None
    weights = xnpy.load(path, device=device)
    config, renamed = llama_config.from_gguf(weights)
    checkpoint = Checkpoint(renamed, dtype, quantize)
    renamed.clear()
    return build(config, checkpoint), weights.metadata
