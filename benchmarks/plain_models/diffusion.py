"""One denoising step of two kinds of diffusion model. Both take the embedding of the time as their condition."""

import functools
import math

from plain_models.layers import (
    HEAD_DIM,
    affine,
    conv2d,
    linear,
    merge_heads,
    mlp,
    rms_norm,
    rotation,
    sequence,
    split_qkv,
)
from plain_models.libraries import Array, Example, Layer, Library

CONDITION = 256


def normalise(lib: Library, x: Array) -> Array:
    centred = x - lib.mean(x, axis=-1, keepdims=True)
    return centred * lib.rsqrt(lib.mean(centred * centred, axis=-1, keepdims=True) + 1e-6)


def tanh_gelu(lib: Library, x: Array) -> Array:
    return 0.5 * x * (1 + lib.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


class TransformerBlock:
    def __init__(self, lib: Library, width: int, rotate: Layer) -> None:
        self.lib, self.rotate = lib, rotate
        self.modulation = linear(lib, CONDITION, 6 * width, gain=0.5)
        self.qkv, self.out = linear(lib, width, 3 * width), linear(lib, width, width)
        self.q_norm, self.k_norm = rms_norm(lib, HEAD_DIM), rms_norm(lib, HEAD_DIM)
        self.mlp = mlp(lib, width, functools.partial(tanh_gelu, lib))

    def __call__(self, x: Array, condition: Array) -> Array:
        lib, (batch, _, width) = self.lib, x.shape
        modulation = lib.reshape(self.modulation(lib.silu(condition)), (batch, 6, 1, width))
        shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = (modulation[:, i] for i in range(6))
        q, k, v = split_qkv(lib, self.qkv(normalise(lib, x) * (1 + scale) + shift))
        attended = lib.attention(self.rotate(self.q_norm(q)), self.rotate(self.k_norm(k)), v)
        x = x + gate * self.out(merge_heads(lib, attended))
        return x + mlp_gate * self.mlp(normalise(lib, x) * (1 + mlp_scale) + mlp_shift)


def transformer(lib: Library, batch: int, tokens: int, depth: int, width: int) -> Example:
    """A DiT with hand-written norms, modulation, norms of q and k, rotation and gelu."""
    embed, project, rotate = linear(lib, 64, width), linear(lib, width, 64), rotation(lib, tokens)
    blocks = sequence(*(TransformerBlock(lib, width, rotate) for _ in range(depth)))

    def forward(patches: Array, condition: Array) -> Array:
        return project(normalise(lib, blocks(embed(patches), condition)))

    return forward, (lib.normal(batch, tokens, 64), lib.normal(batch, CONDITION))


def norm_silu_conv(lib: Library, inputs: int, outputs: int) -> Layer:
    (weight, bias), conv = affine(lib, inputs), conv2d(lib, inputs, outputs, 3)
    return lambda x: conv(lib.silu(lib.group_norm(x, 32, weight, bias)))


class ResidualBlock:
    def __init__(self, lib: Library, inputs: int, outputs: int) -> None:
        self.lib, self.time = lib, linear(lib, CONDITION, outputs)
        self.first, self.second = norm_silu_conv(lib, inputs, outputs), norm_silu_conv(lib, outputs, outputs)
        self.shortcut = conv2d(lib, inputs, outputs, 1) if inputs != outputs else None

    def __call__(self, x: Array, condition: Array) -> Array:
        h = self.first(x) + self.time(self.lib.silu(condition))[:, :, None, None]
        return self.second(h) + (x if self.shortcut is None else self.shortcut(x))


class Level:
    """A U-Net's blocks at one resolution, around those at the lower ones."""

    def __init__(self, lib: Library, inputs: int, width: int, *lower_widths: int) -> None:
        self.lib = lib
        self.before = sequence(ResidualBlock(lib, inputs, width), ResidualBlock(lib, width, width))
        self.lower = Level(lib, width, *lower_widths) if lower_widths else None
        if lower_widths:
            self.down, self.up = conv2d(lib, width, width, 3, stride=2), conv2d(lib, lower_widths[0], width, 3)
            self.after = sequence(ResidualBlock(lib, 2 * width, width), ResidualBlock(lib, width, width))

    def __call__(self, x: Array, condition: Array) -> Array:
        x = self.before(x, condition)
        if self.lower is None:
            return x
        coarse = self.lib.upsample_nearest(self.lower(self.down(x), condition), x.shape[2:])
        return self.after(self.lib.concat([x, self.up(coarse)], axis=1), condition)


def unet(lib: Library, batch: int, side: int, width: int) -> Example:
    embed, project = conv2d(lib, 4, width, 3), norm_silu_conv(lib, width, 4)
    levels = Level(lib, width, width, 2 * width, 4 * width)

    def forward(latents: Array, condition: Array) -> Array:
        return project(levels(embed(latents), condition))

    return forward, (lib.normal(batch, 4, side, side), lib.normal(batch, CONDITION))
