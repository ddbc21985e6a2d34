"""Seeded convolutions that span several tiles, alone and with a program after them, against the numpy backend."""

import numpy as np
import pytest

import xnpy
from xnpy import nn
from xnpy.backends.cpu.convolution import as_product
from xnpy.plugin import Conv

# Each is the input's plane and the kernel: small planes, lines longer than a tile, and more taps than a tile is deep.
PLANES = [
    ((7, 7), (3, 3)), ((40, 1), (3, 1)), ((23, 37), (1, 1)), ((50, 61), (3, 3)), ((30, 41), (7, 7)), ((5, 300), (2, 5)),
    ((1, 5000), (1, 7)), ((40, 40), (17, 17)), ((1, 2500), (1, 600)),
]  # fmt: skip
CHANNELS = [(1, 5, 13), (2, 40, 28), (70, 1, 1), (31, 1, 1), (3, 9, 2)]
"""The groups, and the inputs and outputs of each."""


def whole_numbers(rng, shape):
    """Their sums are exact in any order. Half of the arrays have their second axis innermost."""
    array = rng.integers(-3, 4, shape).astype(np.float32)
    return array if rng.random() < 0.5 else np.ascontiguousarray(array.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


def on(device, array):
    order = np.argsort(array.strides, kind="stable")[::-1]
    stored = xnpy.asarray(np.ascontiguousarray(array.transpose(order)), device=device)
    return xnpy.permute_dims(stored, tuple(np.argsort(order).tolist()))


def check(plane, kernel, groups, inputs, outputs, seed):
    rng = np.random.default_rng([*plane, groups, seed])
    inputs = min(inputs, 2) if kernel[0] * kernel[1] > 100 else inputs
    stride, dilation = rng.choice([1, 1, 2, 3], 2).tolist(), rng.choice([1, 1, 2], 2).tolist()
    options = {"stride": stride, "dilation": dilation, "padding": rng.integers(kernel).tolist(), "groups": groups}
    x, scale = whole_numbers(rng, (2, groups * inputs, *plane)), whole_numbers(rng, (1, groups * outputs, 1, 1))
    weight = whole_numbers(rng, (groups * outputs, inputs, *kernel))
    back = whole_numbers(rng, (groups * inputs, outputs, *(min(each, 7) for each in kernel)))

    def scaled(x, weight, scale):
        return nn.relu(nn.conv2d(x, weight, **options) * scale + 1)

    def transposed(x, weight, scale):
        return nn.conv_transpose2d(x, weight, scale[0, :, 0, 0], **options | {"padding": 0})

    for function, arrays in ((scaled, (x, weight, scale)), (transposed, (x, back, scale))):
        expected, compiled = function(*(on("numpy", each) for each in arrays)).numpy(), xnpy.compile(function)
        tensors = [on("cpu", each) for each in arrays]
        for _ in range(3):
            np.testing.assert_array_equal(compiled(*tensors).numpy(), expected, err_msg=f"{function} {options}")


@pytest.mark.parametrize("channels", CHANNELS, ids=str)
@pytest.mark.parametrize(("plane", "kernel"), PLANES, ids=str)
def test_tiles_cover_the_result(plane, kernel, channels):
    check(plane, kernel, *channels, seed=0)


@pytest.mark.parametrize(
    ("image", "is_product"),
    [
        ((1, 115, 1, 1), False),
        ((1, 116, 1, 1), True),
        ((3, 20, 2, 3), True),
        ((8, 40, 1, 1), True),
        ((9, 40, 1, 1), True),
    ],
)
def test_a_window_that_covers_its_image_is_a_product(image, is_product):
    x, weight, bias = (xnpy.randn(shape, seed=i) for i, shape in enumerate((image, (12, *image[1:]), (12,))))
    assert bool(as_product(Conv(x.layout, weight.layout))) == is_product
    sums = np.einsum("bchw,ochw->bo", x.numpy().astype(np.float64), weight.numpy())[:, :, None, None]
    compiled = xnpy.compile(lambda x: nn.relu(nn.conv2d(x, weight, bias)))
    for _ in range(3):
        np.testing.assert_allclose(compiled(x).numpy(), np.maximum(sums + bias.numpy()[:, None, None], 0), atol=1e-4)
    np.testing.assert_allclose(nn.conv2d(x, weight).numpy(), sums, atol=1e-4)
