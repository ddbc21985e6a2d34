"""The BERT encoder, on texts that lie end to end without padding."""

from typing import Any

import xnpy
from parts.checkpoint import Checkpoint
from parts.program import ExampleError
from parts.projections import Projections
from parts.settings import count, number, require, require_value
from xnpy import Tensor, nn


def _norm(settings: dict[str, Any], checkpoint: Checkpoint, name: str) -> nn.LayerNorm:
    width = count(settings, "hidden_size")
    gain, bias = (checkpoint.tensor(f"{name}.LayerNorm.{part}", width) for part in ("weight", "bias"))
    return nn.LayerNorm(gain, bias, eps=number(settings, "layer_norm_eps", 1e-12))


class Layer:
    def __init__(self, settings: dict[str, Any], checkpoint: Checkpoint, name: str) -> None:
        width, hidden = count(settings, "hidden_size"), count(settings, "intermediate_size")
        self.heads = count(settings, "num_attention_heads")
        if width % self.heads:
            raise ExampleError(f"a hidden_size of {width} cannot be split into {self.heads} heads")
        self.qkv = Projections(
            *(
                checkpoint.linear(f"{name}.attention.self.{part}", width, width, bias=True)
                for part in ("query", "key", "value")
            )
        )
        self.out = checkpoint.linear(f"{name}.attention.output.dense", width, width, bias=True)
        self.attention_norm = _norm(settings, checkpoint, f"{name}.attention.output")
        self.up = checkpoint.linear(f"{name}.intermediate.dense", hidden, width, bias=True)
        self.down = checkpoint.linear(f"{name}.output.dense", width, hidden, bias=True)
        self.mlp_norm = _norm(settings, checkpoint, f"{name}.output")

    def __call__(self, x: Tensor, starts: Tensor) -> Tensor:
        q, k, v = (xnpy.reshape(each, (len(x), self.heads, -1)) for each in self.qkv(x))
        x = self.attention_norm(x + self.out(xnpy.reshape(nn.packed_attention(q, k, v, starts), x.shape)))
        return self.mlp_norm(x + self.down(nn.gelu(self.up(x))))


class Bert:
    def __init__(self, settings: dict[str, Any], checkpoint: Checkpoint) -> None:
        require_value("model_type", settings.get("model_type"), "bert")
        for key, *supported in (
            ("hidden_act", "gelu"), ("position_embedding_type", "absolute"), ("is_decoder", False),
            ("quantization_config", None), ("auto_map", None),
        ):  # fmt: skip
            require(settings, key, *supported)
        width, self.vocabulary = count(settings, "hidden_size"), count(settings, "vocab_size")
        self.context, kinds = count(settings, "max_position_embeddings", 512), count(settings, "type_vocab_size", 2)
        self.words = checkpoint.tensor("embeddings.word_embeddings.weight", self.vocabulary, width)
        # All the tokens of a single text are of the first type.
        self.places = (
            checkpoint.tensor("embeddings.position_embeddings.weight", self.context, width)
            + checkpoint.tensor("embeddings.token_type_embeddings.weight", kinds, width)[0]
        )
        self.norm = _norm(settings, checkpoint, "embeddings")
        self.layers = [
            Layer(settings, checkpoint, f"encoder.layer.{index}")
            for index in range(count(settings, "num_hidden_layers"))
        ]
        # The pooler serves BERT's own classifier, and has no part in an embedding.
        checkpoint.finish("position_ids", "pooler.dense.weight", "pooler.dense.bias")

    def __call__(self, ids: Tensor, positions: Tensor, starts: Tensor) -> Tensor:
        """Each token's hidden state. Text i has the tokens from starts[i] to starts[i + 1]."""
        x = self.norm(nn.embedding(ids, self.words) + nn.embedding(positions, self.places))
        for layer in self.layers:
            x = layer(x, starts)
        return x
