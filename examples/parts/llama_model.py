"""The decoder of Llama and its relatives: Mistral, Mixtral, Qwen2, Qwen3, Qwen3-MoE and Gemma 2."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import xnpy
from parts import llama_config, llama_gguf
from parts.checkpoint import Checkpoint
from parts.llama_config import Config
from parts.llama_mlp import Experts, Mlp
from parts.program import ExampleError
from parts.projections import Projections
from parts.settings import read_json
from xnpy import Backend, QuantFormat, Tensor, nn

Attend = Callable[["Layer", Tensor, Tensor, Tensor], Tensor]
"""Rotates a layer's q and k, caches k and v, and attends. These and the result are of shape (..., heads, head_dim)."""


@dataclass(frozen=True)
class State:
    """What a batch of sequences keeps between steps. All of it is on the device, so one recording serves every step."""

    caches: list[Tensor]
    """Each layer's keys and values."""
    lengths: Tensor
    cos: Tensor
    sin: Tensor


def _norm(config: Config, checkpoint: Checkpoint, name: str, size: int) -> nn.RMSNorm:
    if config.gains_less_one:
        # Add the 1 in the compute type, as a half type would round the sum.
        return nn.RMSNorm(checkpoint.tensor(f"{name}.weight", size, dtype=checkpoint.dtype.compute) + 1, eps=config.eps)
    return nn.RMSNorm(checkpoint.tensor(f"{name}.weight", size), eps=config.eps)


class Layer:
    def __init__(self, config: Config, checkpoint: Checkpoint, index: int) -> None:
        name, width, head_dim = f"model.layers.{index}", config.width, config.head_dim

        def norms(*parts: str, size: int = width) -> list[nn.RMSNorm]:
            return [_norm(config, checkpoint, f"{name}.{part}", size) for part in parts]

        before_mlp = "pre_feedforward_layernorm" if config.output_norms else "post_attention_layernorm"
        self.input_norms = norms("input_layernorm", before_mlp)
        self.output_norms = (
            norms("post_attention_layernorm", "post_feedforward_layernorm") if config.output_norms else []
        )
        self.head_norms = norms("self_attn.q_norm", "self_attn.k_norm", size=head_dim) if config.head_norms else []
        self.qkv = Projections(
            *(
                checkpoint.linear(f"{name}.self_attn.{part}_proj", heads * head_dim, width, bias=config.qkv_bias)
                for part, heads in (("q", config.heads), ("k", config.kv_heads), ("v", config.kv_heads))
            )
        )
        self.out = checkpoint.linear(f"{name}.self_attn.o_proj", width, config.heads * head_dim, bias=config.out_bias)
        self.mlp = (Experts if config.experts else Mlp)(config, checkpoint, name)
        self.index, self.head_dim = index, head_dim
        self.scoring: dict[str, Any] = {
            "scale": config.attention_scale,
            "softcap": config.attention_softcap,
            "window": config.window if index in config.windowed_layers else None,
        }
        # Joining q, k and v has freed their separate weights, which the backend would otherwise keep cached.
        self.out.weight.device.release_memory()

    def __call__(self, x: Tensor, attend: Attend) -> Tensor:
        tokens = x.shape[:-1]
        q, k, v = (xnpy.reshape(each, (*tokens, -1, self.head_dim)) for each in self.qkv(self.input_norms[0](x)))
        if self.head_norms:
            q, k = self.head_norms[0](q), self.head_norms[1](k)
        change = self.out(xnpy.reshape(attend(self, q, k, v), (*tokens, -1)))
        x = x + (self.output_norms[0](change) if self.output_norms else change)
        change = self.mlp(self.input_norms[1](x))
        return x + (self.output_norms[1](change) if self.output_norms else change)


class Llama:
    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        self.config, self.dtype, table = config, checkpoint.dtype, (config.vocabulary, config.width)
        embedding, head = "model.embed_tokens.weight", "lm_head.weight"
        # A tied table is stored under either name. A file that has both is not tied, whatever its settings say.
        if config.tied and head in checkpoint.left and embedding not in checkpoint.left:
            embedding = head
        self.embedding = nn.Embedding(checkpoint.matrix(embedding, *table), dtype=self.dtype)
        self.layers = [Layer(config, checkpoint, index) for index in range(config.layers)]
        self.final_norm = _norm(config, checkpoint, "model.norm", config.width)
        shares_table = config.tied and head not in checkpoint.left
        self.head = nn.Linear(self.embedding.weight if shares_table else checkpoint.matrix(head, *table))
        self.device = self.embedding.weight.device
        checkpoint.finish("rotary_emb.inv_freq")

    def rotary_tables(self, capacity: int) -> tuple[Tensor, Tensor]:
        angles = np.outer(np.arange(capacity), self.config.frequencies)
        cos, sin = (xnpy.asarray(wave(angles), dtype=self.dtype, device=self.device) for wave in (np.cos, np.sin))
        return cos, sin

    def start(self, capacity: int, batch: int = 1) -> State:
        """The state for sequences of up to `capacity` tokens."""
        head_dim = self.config.head_dim
        shapes = [(2, batch, layer.qkv.sizes[1] // head_dim, capacity, head_dim) for layer in self.layers]
        caches = [xnpy.empty(shape, dtype=self.dtype, device=self.device) for shape in shapes]
        return State(caches, xnpy.zeros(batch, dtype=xnpy.int64, device=self.device), *self.rotary_tables(capacity))

    def forward(self, ids: Tensor, attend: Attend) -> Tensor:
        """The hidden state of each token. Only `attend` knows which tokens belong together."""
        x = self.embedding(ids)
        if self.config.embedding_scale:
            x = x * self.config.embedding_scale
        for layer in self.layers:
            x = layer(x, attend)
        return self.final_norm(x)

    def hidden(self, ids: Tensor, state: State) -> Tensor:
        """Take (batch, steps) more tokens into `state`."""
        ends, interleaved = state.lengths + ids.shape[1], self.config.interleaved

        def attend(layer: Layer, *qkv: Tensor) -> Tensor:
            (q, k, v), (keys, values) = (xnpy.permute_dims(x, (0, 2, 1, 3)) for x in qkv), state.caches[layer.index]
            q = nn.rope_and_cache(
                q, k, v, state.cos, state.sin, keys, values, pos=state.lengths, interleaved=interleaved
            )
            attended = nn.attention(q, keys, values, causal=True, kv_len=ends, **layer.scoring)
            return xnpy.permute_dims(attended, (0, 2, 1, 3))

        hidden = self.forward(ids, attend)
        state.lengths[...] = ends
        return hidden

    def logits(self, hidden: Tensor) -> Tensor:
        logits, cap = self.head(hidden), self.config.logit_softcap
        return xnpy.tanh(logits / cap) * cap if cap else logits


def load(
    path: Path,
    device: Backend,
    dtype: xnpy.DType,
    quantize: QuantFormat | None = None,
    build: Callable[[Config, Checkpoint], Llama] = Llama,
) -> tuple[Llama, dict[str, Any] | None]:
    """The model in a transformers folder or a GGUF file, and the file's metadata if it is GGUF."""
    # A folder of GGUF files often has a config.json too.
    suffixes = {each.suffix.lower() for each in path.glob("*")}
    if path.is_dir() and (".gguf" not in suffixes or ".safetensors" in suffixes):
        config = llama_config.from_transformers(read_json(path / "config.json"))
        checkpoint = Checkpoint(xnpy.load(path, device=device, dtype=None if quantize else dtype), dtype, quantize)
        return build(config, checkpoint), None
    if path.suffix == ".safetensors":
        raise ExampleError(f"{path} holds only weights; give the folder that has config.json too")
    weights = xnpy.load(path, device=device)
    config, renamed = llama_gguf.read(weights)
    checkpoint = Checkpoint(renamed, dtype, quantize)
    renamed.clear()
    return build(config, checkpoint), weights.metadata
