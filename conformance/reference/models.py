"""The small whole models in float64. `w` holds their weights by name."""

import math
from collections.abc import Mapping
from typing import Final

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from xnpy.core.dtypes import Array

LAYERS: Final = 2
HEADS: Final = 4
KV_HEADS: Final = 2
HEAD_DIM: Final = 80
"""The width of a head in the decoder."""


def _sigmoid(x: Array) -> Array:
    return np.asarray(1 / (1 + np.exp(-x)))


def _rms_norm(x: Array) -> Array:
    return np.asarray(x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5))


def _standardised(x: Array) -> Array:
    return _rms_norm(x - x.mean(-1, keepdims=True))


def _heads(x: Array, count: int) -> Array:
    return x.reshape(*x.shape[:2], count, -1).swapaxes(1, 2)


def _attention(q: Array, k: Array, v: Array, keep: Array) -> Array:
    """The result is (batch, steps, heads * dim)."""
    k, v = (each.repeat(q.shape[1] // each.shape[1], axis=1) for each in (k, v))
    weights = np.exp(q @ k.mT / math.sqrt(q.shape[-1])) * keep
    attended: Array = weights / weights.sum(-1, keepdims=True) @ v
    return attended.swapaxes(1, 2).reshape(len(q), q.shape[2], -1)


def decoder(w: Mapping[str, Array], tokens: Array, pos: Array) -> Array:
    """The logits after the last token. The caches in `w` are written."""
    x, places = w["embed"][tokens], pos[:, None] + np.arange(tokens.shape[1])
    cos, sin, entries = w["cos"][places][:, None], w["sin"][places][:, None], np.arange(len(pos))[:, None]
    for layer in range(LAYERS):
        qkv = _heads(_rms_norm(x) * w[f"norm{layer}"] @ w[f"qkv{layer}"].T, HEADS + 2 * KV_HEADS)
        first, second = np.split(qkv[:, :-KV_HEADS], 2, axis=-1)
        turned = np.concatenate([first * cos - second * sin, first * sin + second * cos], axis=-1)
        keys, values = w[f"keys{layer}"], w[f"values{layer}"]
        keys[entries, :, places] = turned[:, HEADS:].swapaxes(1, 2)
        values[entries, :, places] = qkv[:, -KV_HEADS:].swapaxes(1, 2)
        is_past = np.arange(keys.shape[2]) <= places[:, None, :, None]
        x = x + _attention(turned[:, :HEADS], keys, values, is_past) @ w[f"out{layer}"].T
        gate, up = np.split(_rms_norm(x) * w[f"norm{layer}"] @ w[f"up{layer}"].T, 2, axis=-1)
        x = x + gate * _sigmoid(gate) * up @ w[f"down{layer}"].T
    return np.asarray(_rms_norm(x[:, -1]) @ w["embed"].T)


def encoder(w: Mapping[str, Array], tokens: Array, keep: Array) -> Array:
    x = w["embed"][tokens] + w["positions"]
    for layer in range(LAYERS):
        bias = w[f"bias{layer}"]
        q, k, v = (_heads(x @ w[f"{part}{layer}"].T + bias, HEADS) for part in "qkv")
        x = _standardised(x + _attention(q, k, v, keep[:, None, None]) @ w[f"out{layer}"].T) * w[f"norm{layer}"] + bias
        inner = x @ w[f"up{layer}"].T
        x = _standardised(
            x + inner * (1 + np.vectorize(math.erf)(inner / math.sqrt(2))) / 2 @ w[f"down{layer}"].T + bias
        )
    return np.asarray(x * keep[..., None])


def _windows(x: Array, stride: int = 1, padding: float = 0.0) -> Array:
    """The 3 by 3 around each position, as the last two axes."""
    padded = np.pad(x, ((0, 0), (0, 0), (1, 1), (1, 1)), constant_values=padding)
    return sliding_window_view(padded, (3, 3), axis=(2, 3))[:, :, ::stride, ::stride]


def convolution_block(w: Mapping[str, Array], image: Array) -> Array:
    mean, variance, norm, bias = (w[name][:, None, None] for name in ("mean", "variance", "norm", "bias"))
    x = np.einsum("bcijuv,ocuv->boij", _windows(image, 2), w["stem"], optimize=True)
    x = _windows(np.maximum((x - mean) / np.sqrt(variance + 1e-5) * norm + bias, 0), 2, -np.inf).max((4, 5))
    y = np.einsum("bcijuv,cuv->bcij", _windows(x), w["depthwise"][:, 0]) + bias
    y = _standardised(y.reshape(len(y), 4, -1)).reshape(y.shape) * norm + bias
    y *= _sigmoid(y)
    y = np.einsum("bcij,oc->boij", y * _sigmoid(y.mean((2, 3), keepdims=True)), w["pointwise"][..., 0, 0]) + bias
    x = np.maximum(x + np.einsum("bcijuv,ocuv->boij", _windows(y), w["embed"], optimize=True), 0)
    nearest = x[:, :8].repeat(2, axis=2).repeat(2, axis=3)
    return np.asarray(np.einsum("bcij,couv->boiujv", x, w["up"], optimize=True).reshape(nearest.shape) + nearest)
