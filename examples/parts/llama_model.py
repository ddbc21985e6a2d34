"""The Llama decoder."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

import xnpy
from parts import llama_config
from parts.checkpoint import Checkpoint
from parts.llama_config import Config
from parts.program import ExampleError, read_json
from xnpy import Backend, QuantFormat, QuantizedTensor, Tensor, nn


@dataclass(frozen=True)
class State:
    """What a batch of sequences keeps between steps. All of it is on the device, so one recording serves every step."""

    caches: list[Tensor]
    """Each layer's keys and values."""
    lengths: Tensor
    cos: Tensor
    sin: Tensor


def _joined(layers: list[nn.Linear]) -> nn.Linear:
    """One layer with the outputs of all. Their weights have one format."""
    if len(layers) == 1:
        return layers[0]
    weights, biases = [layer.weight for layer in layers], [layer.bias for layer in layers if layer.bias is not None]
    rows = xnpy.concat([each if isinstance(each, Tensor) else each.packed for each in weights])
    weight = rows if isinstance(weights[0], Tensor) else QuantizedTensor(rows, weights[0].format)
    return nn.Linear(weight, xnpy.concat(biases) if biases else None)


class Projections:
    """Layers with one input. Neighbours in one format become one product; a mix often gives v a finer one."""

    def __init__(self, *layers: nn.Linear) -> None:
        runs = [list(run) for _, run in itertools.groupby(layers, lambda layer: getattr(layer.weight, "format", None))]
        self.sizes, self.layers = [layer.weight.shape[0] for layer in layers], [_joined(run) for run in runs]
        self.edges = tuple((0, *itertools.accumulate(layer.weight.shape[0] for layer in run)) for run in runs)

    def __call__(self, x: Tensor) -> list[Tensor]:
        outputs = zip([layer(x) for layer in self.layers], self.edges, strict=True)
        return [output[..., a:b] for output, edges in outputs for a, b in itertools.pairwise(edges)]


class Layer:
    def __init__(self, config: Config, checkpoint: Checkpoint, name: str) -> None:
        self.config, width, head_dim, bias = config, config.width, config.head_dim, config.attention_bias
        self.attention_gain = checkpoint.tensor(f"{name}.input_layernorm.weight", width)
        self.qkv = Projections(
            *(
                checkpoint.linear(f"{name}.self_attn.{part}_proj", heads * head_dim, width, bias=bias)
                for part, heads in (("q", config.heads), ("k", config.kv_heads), ("v", config.kv_heads))
            )
        )
        self.out = checkpoint.linear(f"{name}.self_attn.o_proj", width, config.heads * head_dim, bias=bias)
        self.mlp_gain = checkpoint.tensor(f"{name}.post_attention_layernorm.weight", width)
        self.gate_and_up = Projections(
            *(
                checkpoint.linear(f"{name}.mlp.{part}_proj", config.hidden, width, bias=config.mlp_bias)
                for part in ("gate", "up")
            )
        )
        self.down = checkpoint.linear(f"{name}.mlp.down_proj", width, config.hidden, bias=config.mlp_bias)
        # The weights that were joined would stay in the cache of freed memory.
        self.mlp_gain.device.release_memory()

    def __call__(self, x: Tensor, cache: Tensor, state: State, ends: Tensor) -> Tensor:
        config, (batch, steps, _), (keys, values) = self.config, x.shape, cache
        q, k, v = (
            xnpy.permute_dims(xnpy.reshape(each, (batch, steps, -1, config.head_dim)), (0, 2, 1, 3))
            for each in self.qkv(nn.rms_norm(x, self.attention_gain, eps=config.eps))
        )
        q = nn.rope_and_cache(
            q, k, v, state.cos, state.sin, keys, values, pos=state.lengths, interleaved=config.interleaved
        )
        attended = nn.attention(q, keys, values, causal=True, kv_len=ends)
        x = x + self.out(xnpy.reshape(xnpy.permute_dims(attended, (0, 2, 1, 3)), (batch, steps, -1)))
        gate, up = self.gate_and_up(nn.rms_norm(x, self.mlp_gain, eps=config.eps))
        return x + self.down(nn.gated_activation(gate, up))


class Llama:
    def __init__(self, config: Config, checkpoint: Checkpoint) -> None:
        self.config, self.dtype, table = config, checkpoint.dtype, (config.vocabulary, config.width)
        embedding, head = "model.embed_tokens.weight", "lm_head.weight"
        # A tied table is stored under either name. A file that has both is not tied, whatever its settings say.
        if config.tied and head in checkpoint.left and embedding not in checkpoint.left:
            embedding = head
        self.embedding = nn.Embedding(checkpoint.matrix(embedding, *table), dtype=self.dtype)
        self.layers = [Layer(config, checkpoint, f"model.layers.{i}") for i in range(config.layers)]
        self.final_gain = checkpoint.tensor("model.norm.weight", config.width)
        shares_table = config.tied and head not in checkpoint.left
        self.head = nn.Linear(self.embedding.weight if shares_table else checkpoint.matrix(head, *table))
        self.device = self.final_gain.device
        checkpoint.finish("rotary_emb.inv_freq")

    def start(self, capacity: int, batch: int = 1) -> State:
        """The state for sequences of up to `capacity` tokens."""
        angles, head_dim = np.outer(np.arange(capacity), self.config.frequencies), self.config.head_dim
        cos, sin = (xnpy.asarray(wave(angles), dtype=self.dtype, device=self.device) for wave in (np.cos, np.sin))
        shapes = [(2, batch, layer.qkv.sizes[1] // head_dim, capacity, head_dim) for layer in self.layers]
        caches = [xnpy.empty(shape, dtype=self.dtype, device=self.device) for shape in shapes]
        return State(caches, xnpy.zeros(batch, dtype=xnpy.int64, device=self.device), cos, sin)

    def hidden(self, ids: Tensor, state: State) -> Tensor:
        """Take (batch, steps) more tokens into `state`."""
        x, ends = self.embedding(ids), state.lengths + ids.shape[1]
        for layer, cache in zip(self.layers, state.caches, strict=True):
            x = layer(x, cache, state, ends)
        state.lengths[...] = ends
        return nn.rms_norm(x, self.final_gain, eps=self.config.eps)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.head(hidden)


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
    config, renamed = llama_config.from_gguf(weights)
    checkpoint = Checkpoint(renamed, dtype, quantize)
    renamed.clear()
    return build(config, checkpoint), weights.metadata
