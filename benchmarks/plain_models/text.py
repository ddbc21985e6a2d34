"""An encoder and a decoder of text."""

import numpy as np

from plain_models.layers import (
    HEAD_DIM,
    layer_norm,
    linear,
    merge_heads,
    mlp,
    rms_norm,
    rotation,
    sequence,
    split_heads,
)
from plain_models.libraries import Array, Example, Layer, Library

VOCABULARY = 30_522


def random_ids(lib: Library, *shape: int) -> Array:
    return lib.asarray(np.random.default_rng(0).integers(VOCABULARY, size=shape))


class BertLayer:
    def __init__(self, lib: Library, width: int, head_dim: int) -> None:
        self.lib, self.head_dim = lib, head_dim
        self.query, self.key, self.value = (linear(lib, width, width) for _ in range(3))
        self.out, self.attention_norm = linear(lib, width, width, gain=0.5), layer_norm(lib, width)
        self.mlp, self.mlp_norm = mlp(lib, width, lib.gelu), layer_norm(lib, width)

    def __call__(self, x: Array, mask: Array) -> Array:
        lib = self.lib
        q, k, v = (split_heads(lib, project(x), self.head_dim) for project in (self.query, self.key, self.value))
        x = self.attention_norm(x + self.out(merge_heads(lib, lib.attention(q, k, v, mask))))
        return self.mlp_norm(x + self.mlp(x))


def bert(lib: Library, batch: int, tokens: int, depth: int = 12, width: int = 768, head_dim: int = HEAD_DIM) -> Example:
    """BERT-base, on sentences that are padded to the longest."""
    words, positions, norm = lib.normal(VOCABULARY, width), lib.normal(512, width), layer_norm(lib, width)
    layers = sequence(*(BertLayer(lib, width, head_dim) for _ in range(depth)))

    def forward(ids: Array, is_word: Array) -> Array:
        x = norm(lib.embedding(ids, words) + positions[: ids.shape[1]])
        return layers(x, is_word[:, None, None, :])

    lengths = np.linspace(tokens, tokens // 2, batch)
    return forward, (random_ids(lib, batch, tokens), lib.asarray(np.arange(tokens) < lengths[:, None]))


class LlamaLayer:
    def __init__(self, lib: Library, width: int, inner: int, kv_heads: int, rotate: Layer) -> None:
        self.lib, self.rotate = lib, rotate
        self.attention_norm, self.mlp_norm = rms_norm(lib, width), rms_norm(lib, width)
        self.query, self.out = (linear(lib, width, width, gain=gain, has_bias=False) for gain in (1, 0.3))
        self.key, self.value = (linear(lib, width, kv_heads * HEAD_DIM, has_bias=False) for _ in range(2))
        self.gate, self.up = (linear(lib, width, inner, has_bias=False) for _ in range(2))
        self.down = linear(lib, inner, width, gain=0.3, has_bias=False)

    def __call__(self, x: Array) -> Array:
        lib, h = self.lib, self.attention_norm(x)
        q, k, v = split_heads(lib, self.query(h)), split_heads(lib, self.key(h)), split_heads(lib, self.value(h))
        x = x + self.out(merge_heads(lib, lib.attention(self.rotate(q), self.rotate(k), v, causal=True)))
        h = self.mlp_norm(x)
        return x + self.down(lib.silu(self.gate(h)) * self.up(h))


def llama(lib: Library, tokens: int, depth: int, width: int, inner: int, kv_heads: int) -> Example:
    """The logits after a prompt, with hand-written norms and rotation."""
    words, norm, rotate = lib.normal(VOCABULARY, width), rms_norm(lib, width), rotation(lib, tokens)
    layers = sequence(*(LlamaLayer(lib, width, inner, kv_heads, rotate) for _ in range(depth)))

    def forward(ids: Array) -> Array:
        return lib.linear(norm(layers(lib.embedding(ids, words))[:, -1]), words)

    return forward, (random_ids(lib, 1, tokens),)
