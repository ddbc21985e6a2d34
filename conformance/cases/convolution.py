"""The four convolutions."""

import math
from collections.abc import Iterator
from typing import Any

from xnpy.conformance import data
from xnpy.conformance.case import Buffer, Call, Case, call, label, ordered, out
from xnpy.conformance.cases.choices import pairs
from xnpy.conformance.cases.draws import Draws
from xnpy.conformance.cases.layouts import holding, view
from xnpy.core.dtypes import FLOATS, DType, bfloat16, float32, float64
from xnpy.core.layout import Layout, Shape
from xnpy.core.plans import Conv, ConvTranspose

# in, out, groups: plain, grouped, depthwise, and depthwise with two filters for each channel
_CHANNELS = ((1, 1, 1), (3, 5, 1), (16, 24, 1), (6, 9, 3), (5, 5, 5), (3, 6, 3))
_AXES: dict[int, dict[str, tuple[Any, ...]]] = {
    1: {"size": ((19,), (70,)), "kernel": ((1,), (2,), (7,)), "stride": (1, 2, 3), "padding": (0, 1, 4),
        "dilation": (1, 3)},
    2: {
        "size": ((9, 11), (12, 35)), "kernel": ((1, 1), (3, 3), (2, 5)), "stride": (1, 2, (3, 1)),
        "padding": (0, 1, (0, 3)), "dilation": (1, (2, 1), (1, 2)),
    },
}  # fmt: skip
# Layers of Whisper, Mimi and ResNet, then empty work.
_LAYERS: dict[str, list[dict[str, Any]]] = {
    "conv1d": [
        {"channels": (80, 384, 1), "size": (300,), "kernel": (3,), "padding": 1},
        {"channels": (64, 64, 64), "size": (1030,), "kernel": (7,), "padding": 3},
        {"channels": (3, 3, 3), "size": (1001,), "kernel": (31,), "padding": 30},
        {"channels": (128, 64, 1), "size": (130,), "kernel": (8,), "stride": 4},
        {"channels": (2, 3, 1), "size": (2,), "kernel": (2,), "batch": 70_001},
        {"channels": (2, 3, 1), "size": (0,), "kernel": (2,), "padding": 2},
        # Windows that are about as long as a tile, or longer.
        {"channels": (2, 5, 1), "size": (900,), "kernel": (321,), "padding": 9},
        {"channels": (2, 5, 1), "size": (900,), "kernel": (322,)},
        {"channels": (130, 5, 1), "size": (2000,), "kernel": (3,), "stride": 2, "dilation": 319},
        {"channels": (90, 5, 1), "size": (900,), "kernel": (3,), "dilation": 160, "padding": 100},
        # The few frames of a stream, which a backend may multiply without tiles.
        {"channels": (90, 21, 1), "size": (8,), "kernel": (7,), "padding": 3, "batch": 1},
        {"channels": (90, 21, 1), "size": (9,), "kernel": (7,), "padding": 3, "batch": 1},
        {"channels": (4, 10, 2), "size": (302,), "kernel": (300,)},
        {"channels": (37, 37, 37), "size": (50,), "kernel": (25,), "dilation": 2, "padding": 24},
    ],
    "conv2d": [
        {"channels": (3, 64, 1), "size": (64, 64), "kernel": (7, 7), "stride": 2, "padding": 3},
        {"channels": (64, 128, 1), "size": (14, 14), "kernel": (3, 3), "padding": 1},
        {"channels": (256, 512, 1), "size": (7, 7), "kernel": (1, 1), "stride": 2},
        {"channels": (1, 2, 1), "size": (70_001, 1), "kernel": (2, 1)},
        # Lines that tiles cut anywhere, short enough or too long for one tile to see the next.
        {"channels": (31, 7, 1), "size": (19, 45), "kernel": (3, 3), "padding": 1},
        {"channels": (11, 7, 1), "size": (21, 130), "kernel": (5, 5), "stride": 2, "dilation": (3, 1), "padding": 2},
        {"channels": (31, 7, 1), "size": (4, 300), "kernel": (3, 3), "padding": 1},
        # Small planes, which may share a tile with those of other images.
        {"channels": (290, 13, 1), "size": (1, 1), "kernel": (1, 1), "batch": 3},
        {"channels": (40, 64, 2), "size": (7, 9), "kernel": (3, 3), "padding": 1, "batch": 7},
        {"channels": (40, 64, 2), "size": (8, 8), "kernel": (3, 3), "padding": 1, "batch": 7},
        {"channels": (40, 62, 2), "size": (5, 5), "kernel": (3, 3), "stride": 2, "padding": 1, "batch": 30},
        # Depthwise ones, whose channels may go side by side if the planes are small or the lines short.
        {"channels": (35, 35, 35), "size": (7, 5), "kernel": (7, 7), "padding": 3},
        {"channels": (8, 8, 8), "size": (14, 15), "kernel": (3, 2), "stride": (2, 3), "dilation": (2, 1)},
        {"channels": (17, 17, 17), "size": (9, 24), "kernel": (3, 3), "padding": 1},
        {"channels": (17, 17, 17), "size": (9, 25), "kernel": (3, 3), "padding": 1},
        {"channels": (16, 16, 16), "size": (40, 60), "kernel": (5, 5), "padding": 2},
        {"channels": (16, 16, 16), "size": (41, 60), "kernel": (5, 5), "padding": 2},
        # Larger planes may go in bands of lines, unless the lines are too long or the channels too few.
        {"channels": (13, 13, 13), "size": (47, 90), "kernel": (5, 5), "padding": 2, "batch": 1},
        {"channels": (14, 14, 14), "size": (47, 90), "kernel": (5, 5), "stride": (2, 1), "padding": (7, 2), "batch": 1},
        {"channels": (16, 16, 16), "size": (12, 308), "kernel": (5, 5), "padding": 2, "batch": 1},
        {"channels": (16, 16, 16), "size": (12, 309), "kernel": (5, 5), "padding": 2, "batch": 1},
    ],
    "conv_transpose1d": [
        {"channels": (128, 64, 1), "size": (70,), "kernel": (16,), "stride": 8},
        {"channels": (64, 64, 64), "size": (300,), "kernel": (4,), "stride": 2},
        {"channels": (6, 40, 2), "size": (700,), "kernel": (9,), "stride": 3, "padding": 4, "output_padding": 2},
        {"channels": (1, 2, 1), "size": (70_001,), "kernel": (3,), "stride": 2},
        {"channels": (2, 3, 1), "size": (2,), "kernel": (2,), "batch": 70_001},
    ],
    "conv_transpose2d": [
        # Windows that do not overlap.
        {"channels": (8, 64, 1), "size": (64, 32), "kernel": (4, 4), "stride": 4},
        {"channels": (8, 64, 1), "size": (64, 33), "kernel": (4, 4), "stride": 4},
        {"channels": (64, 32, 1), "size": (16, 17), "kernel": (4, 4), "stride": 2, "padding": 1},
        {"channels": (70, 10, 2), "size": (9, 40), "kernel": (5, 7), "stride": (2, 3), "dilation": (1, 2)},
        {"channels": (4, 18, 2), "size": (23, 9), "kernel": (6, 4), "stride": (2, 3), "output_padding": (1, 2)},
    ],
}


# A backend may do a small convolution in a single launch, with tiles that suit the size of its groups, and leave a
# large one to a library.
_BY_SIZE: list[dict[str, Any]] = [
    {"channels": (64, 70, 1), "size": (8, 9), "kernel": (1, 1), "src": "offset", "weight": "offset"},
    {"channels": (64, 130, 1), "size": (56, 56), "kernel": (1, 1), "batch": 3, "src": "offset", "weight": "offset"},
    {"channels": (256, 130, 1), "size": (28, 28), "kernel": (1, 1), "batch": 6},
    {"channels": (256, 260, 1), "size": (29, 29), "kernel": (1, 1), "batch": 6},
    {"channels": (96, 100, 1), "size": (29, 31), "kernel": (3, 3), "padding": 1},
    {"channels": (96, 100, 1), "size": (29, 31), "kernel": (3, 3), "padding": 1, "src": "transposed"},
    {"channels": (1600, 8, 1), "size": (3, 3), "kernel": (3, 3), "padding": 1},
    {"channels": (64, 64, 16), "size": (60, 61), "kernel": (3, 3), "padding": 1},
    {"channels": (3200, 96, 2), "size": (3, 3), "kernel": (3, 3), "padding": 1},
    {"channels": (3200, 98, 2), "size": (3, 3), "kernel": (3, 3), "padding": 1},
    {"channels": (40, 40, 40), "size": (70, 71), "kernel": (3, 3), "stride": 2, "padding": 1},
    # A backend may keep a bit for each tap that can read padding.
    {"channels": (2, 5, 1), "size": (17, 18), "kernel": (15, 16), "padding": 7},
    {"channels": (2, 5, 1), "size": (17, 18), "kernel": (16, 16), "padding": 7},
    {"channels": (2, 3, 1), "size": (17, 40), "kernel": (3, 33), "padding": (1, 0)},
    {"channels": (2, 3, 1), "size": (17, 40), "kernel": (3, 33), "padding": 1},
]

# More taps, or longer lines, than a backend's tables and working memory may hold. float64 needs the most room.
_PAST_A_LIMIT: list[dict[str, Any]] = [
    {"channels": (8, 8, 8), "size": (17, 18), "kernel": (16, 16)},
    {"channels": (8, 8, 8), "size": (1, 260), "kernel": (1, 257)},
    {"channels": (8, 8, 8), "size": (23, 24), "kernel": (22, 23)},
    {"channels": (2, 3, 1), "size": (1, 400), "kernel": (1, 257)},
    {"channels": (2, 3, 1), "size": (24, 30), "kernel": (22, 23)},
    {"channels": (1, 1, 1), "size": (1, 500_000), "kernel": (1, 250), "stride": (1, 250)},
    {"channels": (1, 3, 1), "size": (13, 4400), "kernel": (1, 2)},
    {"channels": (16, 16, 16), "size": (6, 700), "kernel": (5, 5)},
    {"channels": (16, 16, 16), "size": (300, 20), "kernel": (9, 3)},
    {"channels": (16, 16, 16), "size": (130, 20), "kernel": (3, 1), "stride": (9, 1)},
    {"channels": (4, 4, 2), "size": (7, 450), "kernel": (2, 2)},
    {"channels": (4, 6, 2), "size": (1, 2700), "kernel": (1, 1)},
    {"channels": (16, 16, 16), "size": (141, 20), "kernel": (9, 3)},
    {"channels": (16, 16, 16), "size": (313, 9), "kernel": (3, 3)},
    {"channels": (16, 16, 16), "size": (1, 2900), "kernel": (1, 25)},
    {"channels": (1, 1, 1), "size": (250, 2000), "kernel": (250, 1)},
    {"channels": (1, 1, 1), "size": (3, 250_000), "kernel": (2, 125), "stride": (1, 125)},
    {"channels": (1, 1, 1), "size": (1, 750_000), "kernel": (1, 250), "stride": (1, 125), "dilation": (1, 2001)},
    {"channels": (8, 8, 8), "size": (62, 9), "kernel": (61, 7)},
    {"channels": (8, 8, 8), "size": (16, 72), "kernel": (15, 71)},
    {"channels": (8, 8, 8), "size": (72, 16), "kernel": (71, 15)},
    {"channels": (2, 1, 1), "size": (1, 122_880), "kernel": (1, 60), "stride": (1, 60)},
    {"channels": (2, 5, 1), "size": (1, 600), "kernel": (1, 257)},
]

# Transposed convolutions that look pointwise, at least in some phase of the output, but for one detail.
_NEARLY_POINTWISE: list[dict[str, Any]] = [
    {"kernel": (1, 1), "padding": (1, 0), "dilation": 2, "output_padding": (1, 0)},
    {"kernel": (1, 1), "padding": (0, 1), "dilation": 2, "output_padding": (0, 1)},
    {"kernel": (1, 2), "padding": (0, 1), "dilation": (1, 3), "stride": (1, 2)},
    {"kernel": (1, 4), "padding": (0, 1), "stride": (1, 2)},
    {"kernel": (1, 1), "dilation": 2, "output_padding": (1, 0)},
    {"kernel": (1, 1), "padding": 1, "dilation": 3, "output_padding": 2},
]


def convolve(
    op: str,
    dtype: DType,
    name: str,
    *,
    channels: Shape,
    size: Shape,
    kernel: Shape,
    batch: int = 2,
    bias: bool = True,
    src: str = "dense",
    weight: str = "dense",
    values: data.Data = data.TYPICAL,
    **geometry: Any,
) -> Call:
    inputs, outputs, groups = channels
    x, transposed = view((batch, inputs, *size), src), "transpose" in op
    w = view((inputs, outputs // groups, *kernel) if transposed else (outputs, inputs // groups, *kernel), weight)
    plan = (ConvTranspose if transposed else Conv)(x, w, groups=groups, **geometry)
    operands = holding(dtype, x, values), holding(dtype, w, data.normal(0.5)), Buffer(dtype, outputs) if bias else None
    return call(op, dtype, name, out(dtype, plan.dst.size), *operands, plan=plan)


def _most_output_padding(rank: int, *steps: int | Shape) -> Shape:
    stride, dilation = (step if isinstance(step, tuple) else (step,) * rank for step in steps)
    return tuple(max(pair) - 1 for pair in zip(stride, dilation, strict=True))


def drawn_plan(draws: Draws, *, is_transposed: bool) -> Conv | ConvTranspose:
    """A 2-D convolution. Each axis has its own size, window and steps, and may be as short as 1."""
    one_of = draws.one_of
    groups, inputs, outputs = one_of(
        (1, 2, 3), (2, 3, 1), (1, 3, 4), (2, 2, 4), (1, 17, 5), (1, 3, 33), (3, 1, 1), (9, 1, 1), (17, 1, 1)
    )
    is_pointwise, axes = draws.one_in(4), []
    for _ in range(2):
        size, taps = one_of(1, 1, 2, 2, 3, 5, 8, 27), 1 if is_pointwise else one_of(1, 2, 3, 5)
        stride, padding, dilation = one_of(1, 1, 1, 2, 3), one_of(0, 0, 0, 1, 3), one_of(1, 1, 2)
        span = (taps - 1) * dilation + 1
        if is_transposed:
            padding = min(padding, ((size - 1) * stride + span - 1) // 2)
        else:
            size = max(size, span - 2 * padding)
        axes.append((size, taps, stride, padding, dilation))
    image, window, strides, paddings, dilations = zip(*axes, strict=True)
    filters = (groups * inputs, outputs, *window) if is_transposed else (groups * outputs, inputs, *window)
    # If both operands repeated, the terms of a sum would be equal, and their rounding errors would add up.
    src_repeats = draws.one_in(2)
    src = draws.layout((one_of(1, 2, 9), groups * inputs, *image), may_repeat=src_repeats)
    weight = Layout(filters) if draws.one_in(3) else draws.layout(filters, may_repeat=not src_repeats)
    kind = ConvTranspose if is_transposed else Conv
    return kind(src, weight, groups=groups, stride=strides, padding=paddings, dilation=dilations)


def _planned(dtype: DType, name: str, plan: Conv | ConvTranspose, *, bias: bool = True) -> Call:
    operands = holding(dtype, plan.src), holding(dtype, plan.weight), Buffer(dtype, plan.dst.shape[1]) if bias else None
    op = "conv2d" if isinstance(plan, Conv) else "conv_transpose2d"
    return call(op, dtype, name, out(dtype, plan.dst.size), *operands, plan=plan)


def _drawn() -> Iterator[Case]:
    for number in range(300):
        draws = Draws("convolution", number)
        plan = drawn_plan(draws, is_transposed=number % 3 == 0)
        yield _planned(draws.one_of(float32, bfloat16), label("drawn", number), plan, bias=draws.one_in(2))


def _drawn_depthwise(draws: Draws) -> Conv:
    """Enough channels to fill a vector's lanes. Half the draws keep the image's size; others may not read its end."""
    one_of, keeps_size, axes = draws.one_of, draws.one_in(2), []
    for _ in range(2):
        taps, dilation = one_of(1, 3, 3, 5, 7), one_of(1, 1, 2)
        reach = (taps - 1) * dilation
        stride, padding = (1, reach // 2) if keeps_size else (one_of(1, 2, 3, 4, 7), one_of(0, 1, 1, 2))
        axes.append((max(one_of(*range(1, 30)), reach + 1 - 2 * padding), taps, stride, padding, dilation))
    (height, width), window, strides, paddings, dilations = zip(*axes, strict=True)
    channels = one_of(8, 16, 19, 32)
    src = draws.layout((one_of(1, 2), channels, height, width + one_of(0, 0, 3))).narrow(3, 0, width)
    return Conv(
        src, Layout((channels, 1, *window)), groups=channels, stride=strides, padding=paddings, dilation=dilations
    )


def _pointwise_on_views() -> Iterator[Case]:
    """A backend may treat a plane as one line, but only if its lines are adjacent in the input and the output."""
    for strides in ((1, 1), (6, 2), (12, 2), (12, 1), (1, 5)):
        src = Layout((2, 3, 5, 6), (210, 70, *strides))
        yield _planned(float32, label("pointwise", strides), Conv(src, Layout((5, 3, 1, 1))))
        for step in ((2, 1), (1, 2), (2, 2)):
            plan = ConvTranspose(src, Layout((3, 5, *step)), stride=step)
            yield _planned(float32, label("pointwise", strides, step), plan)


def _one_window() -> Iterator[Case]:
    """One output for each filter makes a matrix product, if the window is the whole image and both are dense."""
    whole: dict[str, Any] = {"channels": (40, 5, 1), "size": (2, 3), "kernel": (2, 3), "stride": 9}
    changes: tuple[dict[str, Any], ...] = (
        {"src": "padded"}, {"weight": "padded"}, {"src": "transposed", "weight": "transposed"}, {"padding": (1, 0)},
        {"padding": (0, 1)}, {"size": (2, 4)}, {"size": (3, 3)}, {"channels": (40, 6, 2)},
    )  # fmt: skip
    for changed in changes:
        yield convolve("conv2d", float32, label("one-window", **changed), **whole | changed)


def _corners() -> Iterator[Case]:
    yield from _one_window()
    for layer in _PAST_A_LIMIT:
        yield convolve("conv2d", float64, label("past-a-limit", **layer), **layer, batch=1)
    for channels in ((16, 8, 8), (8, 16, 8)):
        # As many groups as a depthwise one has, but two inputs or two outputs in each.
        yield convolve("conv2d", float32, label("many-groups", channels), channels=channels, size=(5, 6), kernel=(3, 3))
    for layer in _NEARLY_POINTWISE:
        name = label("nearly-pointwise", **layer)
        yield convolve("conv_transpose2d", float32, name, **layer, channels=(9, 9, 9), size=(5, 6))
    sliding = Layout((1, 9, 5, 6), (90, 10, 1, 1))
    yield _planned(float32, "overlapping-lines", Conv(sliding, Layout((9, 1, 3, 3)), groups=9))
    yield from _drawn()
    yield from _pointwise_on_views()
    for number in range(80):
        draws = Draws("depthwise", number)
        yield _planned(draws.one_of(float32, bfloat16), label("drawn-depthwise", number), _drawn_depthwise(draws))


def cases() -> Iterator[Case]:
    for width in (64, 65):
        # Just few enough terms to hold at once, and too many.
        wide: dict[str, Any] = {"channels": (8, 64, 1), "size": (64, width), "kernel": (4, 4), "stride": 4}
        yield convolve("conv_transpose2d", DType.bfloat16, label(**wide), **wide)
    for op, layers in _LAYERS.items():
        rank = int(op[-2])
        extra = {"output_padding": (False, True)} if "transpose" in op else {}
        for dtype in ordered(FLOATS):
            for each in pairs(
                channels=_CHANNELS,
                **_AXES[rank],
                **extra,
                bias=(False, True),
                src=("dense", "offset", "transposed", "flipped", "repeat-first"),
                weight=("dense", "offset", "stepped"),
            ):
                name = label(*each.values())
                if extra:
                    wanted = each["output_padding"]
                    each["output_padding"] = (
                        _most_output_padding(rank, each["stride"], each["dilation"]) if wanted else 0
                    )
                yield convolve(op, dtype, name, **each)
            small: dict[str, Any] = {"size": (9,) * rank, "kernel": (2,) * rank}
            empty: list[dict[str, Any]] = [
                {"channels": (2, 3, 1), "batch": 0, **small},
                {"channels": (0, 3, 1), **small},
            ]
            for layer in (*layers, *empty, *(_BY_SIZE if op == "conv2d" and dtype.itemsize < 8 else ())):
                yield convolve(op, dtype, label(**layer), **layer)
            # A NaN must reach only the outputs whose window holds it, which rules out FFT and Winograd.
            specials = data.sprinkled(data.TYPICAL, 0.01, math.nan)
            for channels in ((4, 6, 1), (4, 4, 4)):
                shape: dict[str, Any] = {"size": (40,) if rank == 1 else (9, 9), "kernel": (3,) * rank}
                yield convolve(
                    op, dtype, label("nan", channels), channels=channels, **shape, padding=1, values=specials
                )
    yield from _corners()
