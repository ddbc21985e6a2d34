"""An audio codec: dilated, strided and transposed convolutions between snake activations."""

import math

from plain_models.layers import sequence
from plain_models.libraries import Example, Layer, Library

STRIDES = (2, 4, 8, 8)
GAIN = 0.7
"""A snake has slopes of up to 2, so with a gain of 1 the layers would magnify each other's rounding errors."""


def snake(lib: Library, channels: int) -> Layer:
    alpha = lib.normal(1, channels, 1, mean=1, std=0.1)
    return lambda x: x + lib.sin(alpha * x) ** 2 / (alpha + 1e-9)


def conv(
    lib: Library, inputs: int, outputs: int, size: int, *, stride: int = 1, dilation: int = 1, gain: float = GAIN
) -> Layer:
    weight, bias = lib.normal(outputs, inputs, size, std=gain / math.sqrt(inputs * size)), lib.normal(outputs, std=0.1)
    padding = (dilation * (size - 1) + 1 - stride) // 2
    return lambda x: lib.conv1d(x, weight, bias, stride=stride, padding=padding, dilation=dilation)


def upsampling(lib: Library, inputs: int, outputs: int, stride: int) -> Layer:
    weight = lib.normal(inputs, outputs, 2 * stride, std=GAIN / math.sqrt(2 * inputs))
    bias = lib.normal(outputs, std=0.1)
    return lambda x: lib.conv_transpose1d(x, weight, bias, stride=stride, padding=stride // 2)


def residual_unit(lib: Library, width: int, dilation: int) -> Layer:
    dilated, pointwise = conv(lib, width, width, 7, dilation=dilation), conv(lib, width, width, 1, gain=0.3)
    block = sequence(snake(lib, width), dilated, snake(lib, width), pointwise)
    return lambda x: x + block(x)


def codec(lib: Library, batch: int, samples: int, width: int) -> Example:
    """Sound is encoded, and decoded again."""
    layers = [conv(lib, 1, width, 7)]
    for stride in STRIDES:
        layers += [residual_unit(lib, width, dilation) for dilation in (1, 3, 9)]
        layers += [snake(lib, width), conv(lib, width, 2 * width, 2 * stride, stride=stride)]
        width *= 2
    for stride in reversed(STRIDES):
        layers += [snake(lib, width), upsampling(lib, width, width // 2, stride)]
        width //= 2
        layers += [residual_unit(lib, width, dilation) for dilation in (1, 3, 9)]
    return sequence(*layers, snake(lib, width), conv(lib, width, 1, 7), lib.tanh), (lib.normal(batch, 1, samples),)
