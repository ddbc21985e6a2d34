"""Layers with random weights. With a `gain` of 1 a layer keeps the size of its input's values."""

import math

from plain_models.libraries import Array, Layer, Library

HEAD_DIM = 64


def linear(lib: Library, inputs: int, outputs: int, *, gain: float = 1, has_bias: bool = True) -> Layer:
    weight = lib.normal(outputs, inputs, std=gain / math.sqrt(inputs))
    bias = lib.normal(outputs, std=0.1) if has_bias else None
    return lambda x: lib.linear(x, weight, bias)


def conv2d(
    lib: Library, inputs: int, outputs: int, size: int, *, stride: int = 1, groups: int = 1, has_bias: bool = True
) -> Layer:
    """An odd kernel is padded to keep the size. An even one cuts the image into patches."""
    weight = lib.normal(outputs, inputs // groups, size, size, std=1 / math.sqrt(inputs // groups) / size)
    bias = lib.normal(outputs, std=0.1) if has_bias else None
    padding = size // 2 if size % 2 else 0
    return lambda x: lib.conv2d(x, weight, bias, stride=stride, padding=padding, groups=groups)


def affine(lib: Library, width: int, gain: float = 1) -> tuple[Array, Array]:
    """A norm's weight and bias."""
    return lib.normal(width, mean=gain, std=0.1 * gain), lib.normal(width, std=0.1)


def layer_norm(lib: Library, width: int) -> Layer:
    weight, bias = affine(lib, width)
    return lambda x: lib.layer_norm(x, weight, bias)


def rms_norm(lib: Library, width: int) -> Layer:
    weight = lib.normal(width, mean=1, std=0.1)

    def forward(x: Array) -> Array:
        wide = lib.astype(x, lib.float32)
        normed = wide * lib.rsqrt(lib.mean(wide * wide, axis=-1, keepdims=True) + 1e-6)
        return weight * lib.astype(normed, x.dtype)

    return forward


def mlp(lib: Library, width: int, activation: Layer) -> Layer:
    up, down = linear(lib, width, 4 * width), linear(lib, 4 * width, width, gain=0.5)
    return lambda x: down(activation(up(x)))


def sequence(*layers: Layer) -> Layer:
    """Each layer gets the result of the one before, and any further arguments as they are."""

    def forward(x: Array, *context: Array) -> Array:
        for layer in layers:
            x = layer(x, *context)
        return x

    return forward


def split_heads(lib: Library, x: Array, head_dim: int = HEAD_DIM) -> Array:
    batch, tokens, width = x.shape
    return lib.permute_dims(lib.reshape(x, (batch, tokens, width // head_dim, head_dim)), (0, 2, 1, 3))


def merge_heads(lib: Library, x: Array) -> Array:
    batch, heads, tokens, head_dim = x.shape
    return lib.reshape(lib.permute_dims(x, (0, 2, 1, 3)), (batch, tokens, heads * head_dim))


def split_qkv(lib: Library, qkv: Array) -> tuple[Array, Array, Array]:
    """The heads of a projection that makes all three."""
    heads = split_heads(lib, qkv)
    count = heads.shape[1] // 3
    return heads[:, :count], heads[:, count : 2 * count], heads[:, 2 * count :]


def rotation(lib: Library, tokens: int) -> Layer:
    """Rotary positions by `rotate_half`."""
    angles = lib.normal(tokens, HEAD_DIM // 2, std=3)
    angles = lib.concat([angles, angles], axis=-1)
    cos, sin = lib.cos(angles), lib.sin(angles)

    def forward(x: Array) -> Array:
        first, second = x[..., : HEAD_DIM // 2], x[..., HEAD_DIM // 2 :]
        return x * cos + lib.concat([-second, first], axis=-1) * sin

    return forward
