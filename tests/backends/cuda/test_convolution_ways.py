"""Which convolutions go to the one-launch kernel, and that the suite meets both sides of each limit."""

import pytest
from dry_cuda import DryDevice

from xnpy import bfloat16, conformance, float16, float32
from xnpy.backends.cuda.convolution_ways import ways_of
from xnpy.plugin import Conv, ConvTranspose, Layout

DEVICE = DryDevice()


def way(plan, dtype, has_bias):
    ways = ways_of(DEVICE, plan, dtype, False, has_bias)
    return "cudnn" if not ways.beat_cudnn else "gathered" if ways.in_one_launch else "own"


@pytest.mark.parametrize(
    ("image", "weight", "groups", "has_bias", "expected"),
    [
        ((1, 64, 56, 56), (128, 64, 1, 1), 1, False, "own"),
        ((1, 64, 56, 56), (128, 64, 1, 1), 1, True, "gathered"),
        ((1, 80, 14, 14), (480, 80, 1, 1), 1, False, "gathered"),
        ((8, 1024, 7, 7), (2048, 1024, 1, 1), 1, False, "cudnn"),
        ((1, 128, 16, 16), (128, 128, 3, 3), 1, True, "gathered"),
        ((1, 256, 64, 64), (128, 256, 3, 3), 1, True, "cudnn"),
        ((1, 1536, 1, 22), (1536, 1536, 1, 3), 1, True, "gathered"),
        ((64, 256, 56, 56), (256, 8, 3, 3), 32, False, "gathered"),
    ],
)
def test_a_library_keeps_the_layers_that_it_does_in_less_of_the_gpus_time(image, weight, groups, has_bias, expected):
    assert way(Conv(Layout(image), Layout(weight), groups=groups), bfloat16, has_bias) == expected


def test_without_cudnn_larger_layers_are_gathered():
    ways = ways_of(DEVICE, Conv(Layout((1, 256, 64, 64)), Layout((128, 256, 3, 3))), bfloat16, False, True)
    assert ways.in_one_launch and not ways.beat_cudnn


@pytest.mark.parametrize(("capability", "for_cudnn"), [((7, 5), {float16}), ((8, 0), {float16, bfloat16, float32})])
def test_cudnn_gets_a_large_transposed_layer_only_where_it_has_tensor_cores(capability, for_cudnn):
    device, plan = DryDevice(), ConvTranspose(Layout((32, 256, 28, 28)), Layout((256, 128, 4, 4)), stride=2)
    device.capability = capability
    ways = {dtype: ways_of(device, plan, dtype, True, False) for dtype in (float16, bfloat16, float32)}
    assert {dtype for dtype, each in ways.items() if not each.beat_cudnn} == for_cudnn


@pytest.mark.parametrize("dtype", [bfloat16, float32])
@pytest.mark.parametrize("is_pointwise", [False, True])
def test_the_suite_has_cases_on_both_sides(dtype, is_pointwise):
    cases = [each for each in conformance.select_cases() if each.id.startswith(f"conv2d/{dtype}/")]
    calls = [(each.options["plan"], any(each.arguments[3:])) for each in cases if not getattr(each, "raises", True)]
    found = {
        way(plan, dtype, has_bias)
        for plan, has_bias in calls
        if plan.src.size and (plan.weight.shape[2:] == (1, 1)) == is_pointwise
    }
    assert found >= {"gathered", "cudnn"}
