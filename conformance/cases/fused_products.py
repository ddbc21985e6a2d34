"""fused_product: products and convolutions with the programs that models put around them."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from xnpy.conformance import data
from xnpy.conformance.case import Call, Case, call, label, ordered
from xnpy.conformance.cases import formulas
from xnpy.conformance.cases.convolution import drawn_plan
from xnpy.conformance.cases.draws import Draws
from xnpy.conformance.cases.formulas import Formula
from xnpy.conformance.cases.gemm import drawn_gemm, gemm_plan
from xnpy.conformance.cases.programs import buffers_for, placed, planned
from xnpy.core.dtypes import FLOATS, DType, bfloat16, float16, float32, float64
from xnpy.core.layout import Layout, Shape
from xnpy.core.plans import Conv, ConvTranspose, Gemm
from xnpy.core.programs.plans import FusedProduct, ProgramPlan

# batch, m, n, k: mat-vecs, a few rows, and sizes on and past the usual tiles
_PRODUCTS = (
    (1, 1, 1, 1), (1, 1, 512, 576), (1, 1, 67, 4099), (1, 3, 193, 1024), (1, 8, 64, 256), (3, 5, 37, 50),
    (1, 128, 192, 256), (1, 257, 131, 261), (4, 40, 64, 72),
)  # fmt: skip
_CONVOLUTIONS: dict[str, dict[str, Any]] = {
    "1x1": {"channels": (64, 136, 1), "size": (14, 14), "kernel": (1, 1)},
    "1x1-strided": {"channels": (256, 72, 1), "size": (7, 9), "kernel": (1, 1), "stride": 2},
    "3x3": {"channels": (32, 64, 1), "size": (13, 14), "kernel": (3, 3), "padding": 1},
    "3x3-strided": {"channels": (8, 16, 1), "size": (19, 20), "kernel": (3, 3), "stride": 2, "padding": 1},
    "3x3-odd-channels": {"channels": (13, 21, 1), "size": (9, 11), "kernel": (3, 3), "padding": (1, 0)},
    "7x7-stem": {"channels": (3, 64, 1), "size": (32, 30), "kernel": (7, 7), "stride": 2, "padding": 3},
    "dilated": {"channels": (48, 40, 1), "size": (1, 300), "kernel": (1, 7), "dilation": (1, 3), "padding": (0, 9)},
    "line-to-one": {"channels": (24, 1, 1), "size": (1, 257), "kernel": (1, 7), "padding": (0, 3)},
    "grouped": {"channels": (32, 48, 2), "size": (8, 9), "kernel": (3, 3), "padding": 1},
    "depthwise": {"channels": (40, 40, 40), "size": (12, 11), "kernel": (3, 3), "padding": 1},
    "up": {"channels": (32, 16, 1), "size": (7, 9), "kernel": (4, 4), "stride": 2, "padding": 1, "output_padding": 0},
    "up-line": {
        "channels": (64, 24, 1), "size": (1, 70), "kernel": (1, 8), "stride": (1, 4), "padding": (0, 2),
        "output_padding": (0, 1),
    },
    "up-grouped": {"channels": (6, 10, 2), "size": (5, 6), "kernel": (2, 3), "stride": (3, 2), "output_padding": 1},
    "small-planes": {"channels": (8, 32, 1), "size": (7, 7), "kernel": (3, 3), "padding": 1, "batch": 7},
    "squeezed": {"channels": (264, 16, 1), "size": (1, 1), "kernel": (1, 1), "batch": 3},
}  # fmt: skip
_NANS = data.sprinkled(data.TYPICAL, 0.002, math.nan)


def conv_plan(
    src: str, weight: str, *, channels: Shape, size: Shape, kernel: Shape, batch: int = 2, **geometry: Any
) -> Conv | ConvTranspose:
    (inputs, outputs, groups), is_transposed = channels, "output_padding" in geometry
    filters = (inputs, outputs // groups) if is_transposed else (outputs, inputs // groups)
    layouts = placed((batch, inputs, *size), src), placed((*filters, *kernel), weight)
    return (ConvTranspose if is_transposed else Conv)(*layouts, groups=groups, **geometry)


def fused(
    name: str,
    product: Gemm | Conv | ConvTranspose,
    after: Formula,
    dst: str = "dense",
    residual: str = "dense",
    *,
    before: ProgramPlan | None = None,
    parameters: str | None = None,
    values: data.Data = data.TYPICAL,
    in_place: dict[int, int] | None = None,
    **options: Any,
) -> Call:
    """A residual is the program's last source, and may be "in-place". The others are parameters, such as a bias."""
    program, has_residual = after.program, "residual" in after.name
    parameters = parameters or ("row" if isinstance(product, Gemm) else "per-channel")
    views: list[str | Layout] = [*[dst] * len(program.destinations), product.dst]
    views += [parameters] * (len(program.sources) - 1 - has_residual)
    views += [dst if residual == "in-place" else residual] * has_residual
    plan = FusedProduct(product, planned(after, product.dst.shape, views), before)
    if has_residual and residual == "in-place":
        in_place = {len(plan.layouts) - 1: plan.writes - plan.after.writes}
    # Small weights keep the sums in the range where an activation bends.
    terms = product.k if isinstance(product, Gemm) else math.prod(product.weight.shape[1:])
    sources = [values] * (len(before.program.sources) if before else 1) + [data.normal(max(terms, 1) ** -0.5)]
    buffers = buffers_for(plan, [*sources, data.TYPICAL], in_place or {})
    return call("fused_product", after.dtype, label(after.name, name), *buffers, plan=plan, **options)


def _products(dtype: DType) -> Iterator[Case]:
    bias, residual = formulas.bias(dtype), formulas.bias_residual(dtype)
    activations = {kind: formulas.bias_activation(dtype, kind) for kind in ("relu", "gelu_tanh", "gelu_erf")}
    for turn, sizes in enumerate(_PRODUCTS):
        kind = list(activations)[turn % 3]
        yield fused(label(sizes), gemm_plan(sizes), bias)
        yield fused(label(kind, sizes), gemm_plan(sizes), activations[kind])
        yield fused(label(sizes, "in-place"), gemm_plan(sizes), residual, residual="in-place")
        yield fused(label(sizes, rhs="dense"), gemm_plan(sizes, rhs="dense"), residual)
        yield fused(label(sizes, rhs="dense"), gemm_plan(sizes, rhs="dense"), bias)
        yield fused(label(sizes, lhs="padded"), gemm_plan(sizes, lhs="padded"), bias)
    for sizes in ((1, 1, 72, 96), (2, 72, 80, 96)):
        for lhs, rhs, result, dst, added in (
            ("transposed", "repeat-first", "dense", "transposed", "dense"),
            ("offset", "offset", "dense", "offset", "offset"),
            ("padded", "transposed", "padded", "padded", "repeat-first"),
            ("stepped", "flipped", "transposed", "flipped", "transposed"),
            ("dense", "transposed", "flipped", "stepped", "in-place"),
        ):
            name = label(sizes, lhs, rhs, result, dst, added)
            yield fused(name, gemm_plan(sizes, lhs, rhs, result), residual, dst, added)
        for parameters in ("per-row", "one", "dense", "repeat-first"):
            yield fused(label(sizes, bias=parameters), gemm_plan(sizes), bias, parameters=parameters)
        yield fused(label(sizes), gemm_plan(sizes), formulas.bias_snake(dtype), parameters="row")
    for sizes in ((1, 1, 64, 1024), (1, 136, 64, 128)):
        yield fused(label("relu", "nan", sizes), gemm_plan(sizes), activations["relu"], values=_NANS)
    for sizes in ((0, 2, 3, 4), (2, 0, 3, 4), (2, 3, 0, 4), (2, 3, 4, 0)):
        yield fused(label(sizes), gemm_plan(sizes), residual, "padded", "in-place")


def before_plan(formula: Formula, shape: Shape, views: Sequence[str | Layout] = ()) -> ProgramPlan:
    usual = {"gated": ["dense"], "add-rms-norm": [*["dense"] * 4, "row"]}.get(formula.name, ["dense", "dense", "row"])
    return planned(formula, shape, views or usual)


def product_call(name: str, plan: FusedProduct) -> Call:
    return call("fused_product", plan.dtype, name, *buffers_for(plan, [data.TYPICAL], {}), plan=plan)


def following(before: ProgramPlan) -> FusedProduct:
    """A product of the first row of what `before` writes densely, with only a store after it."""
    product = gemm_plan((1, 1, 3, before.shape[-1]))
    return FusedProduct(product, planned(formulas.plain(before.dtypes[0]), product.dst.shape, ["dense"]), before)


def _with_a_program_before(dtype: DType) -> Iterator[Case]:
    plain, residual = formulas.plain(dtype), formulas.bias_residual(dtype)
    rms_norm, gated = formulas.rms_norm(dtype), formulas.gated(dtype)
    for first in (rms_norm, formulas.add_rms_norm(dtype), formulas.layer_norm(dtype), gated):
        for m, n, k in ((1, 200, 2048), (1, 37, 1001), (4, 96, 512), (70, 40, 64)):
            after, before = residual if first is gated else plain, before_plan(first, (m, k))
            yield fused(
                label(first.name, (m, n, k)), gemm_plan((1, m, n, k)), after, "dense", "in-place", before=before
            )
    one = gemm_plan((1, 1, 48, 512))
    halves = before_plan(gated, (1, 1, 512), ["dense", Layout((512,)), Layout((512,), None, 512)])
    yield fused("gated,halves", one, residual, before=halves)
    yield fused("gated,long", gemm_plan((1, 1, 9, 40_000)), residual, before=before_plan(gated, (40_000,)))
    for name, product, before in (
        ("rows-of-heads", one, before_plan(rms_norm, (8, 64))),
        ("strided", one, before_plan(rms_norm, (1, 512), ["dense", "stepped", "flipped"])),
        ("last-row", Gemm(Layout((1, 1, 512), None, 1024), one.rhs), before_plan(rms_norm, (3, 512))),
        ("no-columns", gemm_plan((1, 1, 0, 512)), before_plan(rms_norm, (1, 512))),
        ("convolution", conv_plan("dense", "dense", **_CONVOLUTIONS["grouped"]), before_plan(rms_norm, (64, 72))),
    ):
        yield fused(label("rms-norm", name), product, plain, before=before)


def _one_row(dtype: DType) -> Iterator[Case]:
    """Mat-vecs with aligned rows, from many short rows to the longest whose vector a kernel can keep on the chip."""
    residual, norm = formulas.bias_residual(dtype), formulas.add_rms_norm(dtype)
    for n, k in ((3001, 8), (1500, 136), (530, 1544), (270, 2056), (19, 7176), (5, 16384)):
        product = gemm_plan((1, 1, n, k))
        yield fused(
            label(norm.name, (1, n, k)), product, residual, "dense", "in-place", before=before_plan(norm, (1, k))
        )
    shifted = before_plan(norm, (1, 264), ["dense", "offset", "offset", "dense", "one"])
    yield fused(label(norm.name, "offset"), gemm_plan((1, 1, 70, 264)), residual, "stepped", "flipped", before=shifted)
    totals = before_plan(formulas.statistics(dtype), (1, 264), ["dense", "per-row", "per-row", "dense"])
    yield fused("statistics", gemm_plan((1, 1, 70, 264)), residual, before=totals)
    yield fused("column", gemm_plan((1, 300, 1, 264)), residual, parameters="dense")
    yield fused("stepped-row", gemm_plan((1, 1, 300, 264), "stepped"), residual)


def _convolutions(dtype: DType) -> Iterator[Case]:
    norm, snake = formulas.batch_norm_residual_relu(dtype), formulas.bias_snake(dtype)
    relu, first, last = formulas.bias_activation(dtype, "relu"), "dense", "channels-last"
    mixed = ((first, last, first), (last, first, last), (last, last, first), (first, first, last))
    for turn, (name, layer) in enumerate(_CONVOLUTIONS.items()):
        same = (last, first)[turn % 2]
        others = (norm, mixed[turn % 4]), (snake, mixed[(turn + 1) % 4]), (relu, (same, same, same))
        for after, (src, dst, residual) in (
            (norm, (first, first, first)), (norm, (last, last, "in-place" if turn % 2 else last)),
            # Backends have the most kernels for half types.
            *(others if dtype.is_half else [others[turn % 3]]),
        ):  # fmt: skip
            product = conv_plan(src, src if turn % 3 == 0 else first, **layer)
            yield fused(label(name, src, dst, residual), product, after, dst, residual)
    layer = _CONVOLUTIONS["3x3"]
    for kind in (first, last):
        yield fused(label("nan", kind), conv_plan(kind, first, **layer), norm, kind, kind, values=_NANS)
    for kind in ("offset", "padded", "flipped"):
        yield fused(label("3x3", kind), conv_plan(kind, kind, **layer), norm, kind, kind)
    for name, changed in (
        ("no-batch", {"batch": 0}), ("no-channels", {"channels": (0, 8, 1)}),
        ("far-flung", {"stride": 2**40, "padding": 2**40}),
    ):  # fmt: skip
        yield fused(name, conv_plan(first, first, **layer | changed), norm)


def _refusals() -> Iterator[Case]:
    square, residual = gemm_plan((1, 6, 6, 6), rhs="dense"), formulas.bias_residual(float32)
    norm = before_plan(formulas.rms_norm(float32), (6, 6), ["dense"])
    # With `norm` the buffers are lhs, dst, x, weight, rhs, bias and residual.
    for name, product, before, in_place in (
        ("dst-that-is-lhs", square, None, {1: 0}), ("dst-that-is-rhs", square, None, {2: 0}),
        ("program-before-in-place", square, norm, {2: 0}), ("dst-that-is-read-before", square, norm, {2: 1}),
        ("residual-that-is-written-before", square, norm, {6: 0}),
        ("lhs-past-what-is-written-before", Gemm(Layout((1, 6, 6), None, 1), square.rhs), norm, {}),
        ("result-that-overlaps-itself", gemm_plan((1, 6, 6, 6), dst="repeat-last"), None, {}),
    ):  # fmt: skip
        case = fused("", product, residual, before=before, in_place=in_place)
        yield call("fused_product", float32, f"refuses-{name}", *case.arguments, **case.options, raises=ValueError)


def _drawn() -> Iterator[Case]:
    for number in range(160):
        draws = Draws("fused product", number)
        product = drawn_plan(draws, is_transposed=number % 16 == 1) if number % 4 else drawn_gemm(draws)
        after, shape = draws.one_of(formulas.bias_residual, formulas.bias_snake)(float32), product.dst.shape
        views: list[str | Layout] = [
            draws.one_of("dense", "channels-last", "") or draws.layout(shape) for _ in after.program.destinations
        ]
        views += product.dst, "per-channel", draws.one_of("dense", "") or draws.layout(shape, may_repeat=True)
        plan = FusedProduct(product, planned(after, shape, views), None)
        buffers = buffers_for(plan, [data.TYPICAL, data.normal(0.1), data.TYPICAL], {})
        yield call("fused_product", float32, label(after.name, "drawn", number), *buffers, plan=plan)


def _with_strided_sources(name: str, product: Gemm | Conv | ConvTranspose, count: int, kind: str) -> Call:
    """Of the program's 14 further sources, `count` have this kind of view, and the others are one number each."""
    after = formulas.many_sources(float64, False)
    views: list[str | Layout] = ["dense", product.dst, *[kind] * count, *["one"] * (14 - count)]
    plan = FusedProduct(product, planned(after, product.dst.shape, views), None)
    return call("fused_product", float64, label(after.name, name), *buffers_for(plan, [data.TYPICAL], {}), plan=plan)


def _operands_of_planes() -> Iterator[Case]:
    """Each kind of convolution, with a residual that repeats along one axis, and with several strided operands."""
    for channels in ((3, 8, 1), (8, 8, 4), (6, 18, 6), (16, 16, 16)):
        product = conv_plan("dense", "dense", channels=channels, size=(7, 9), kernel=(3, 3), padding=1)
        shape, after = product.dst.shape, formulas.bias_residual(float32)
        for axis in range(4):
            repeated = Layout((*shape[:axis], 1, *shape[axis + 1 :]))
            plan = FusedProduct(product, planned(after, shape, ["dense", product.dst, "per-channel", repeated]), None)
            name = label(after.name, channels, repeats_along=axis)
            yield call("fused_product", float32, name, *buffers_for(plan, [data.TYPICAL], {}), plan=plan)
        yield _with_strided_sources(label("small", channels), product, 3, "channels-last")


def _corners() -> Iterator[Case]:
    # More strided operands than a backend may have room to gather beside its tile.
    product = gemm_plan((1, 40, 48, 16))
    for count, kind in ((4, "transposed"), (6, "transposed"), (14, "transposed"), (14, "flipped")):
        yield _with_strided_sources(label(count, kind), product, count, kind)
    # As many strided operands as just fit beside the largest tile of each kind of product.
    for name, largest in (
        ("gemm", gemm_plan((1, 384, 256, 9))),
        ("pointwise", conv_plan("dense", "dense", channels=(2, 192, 1), size=(16, 16), kernel=(1, 1))),
        ("depthwise", conv_plan("dense", "dense", channels=(16, 16, 16), size=(140, 20), kernel=(2, 1), batch=1)),
        ("few-outputs", conv_plan("dense", "dense", channels=(1, 3, 1), size=(2, 1024), kernel=(1, 1), batch=1)),
    ):
        kind = "transposed" if name == "gemm" else "channels-last"
        yield _with_strided_sources(label("largest", name), largest, 3, kind)
    yield fused("transposed", product, formulas.stores(float64), "transposed")
    for size in ((2, 4), (3, 3)):
        # There is one output for each filter, but the window is not the whole image.
        one_window = conv_plan("dense", "dense", channels=(40, 9, 1), size=size, kernel=(2, 3), stride=2, batch=9)
        yield fused(label("one-window", size), one_window, formulas.bias_residual(float32))
    # Planes whose lines follow each other, but each backwards.
    yield fused("flipped", conv_plan("dense", "dense", **_CONVOLUTIONS["grouped"]), formulas.plain(float32), "flipped")
    # Crops of images, which a backend may first copy to another layout.
    batch_last = Layout((16, 6, 9, 2)).permute((3, 0, 1, 2))
    for name, images in (("channels-last", placed(batch_last.shape, "channels-last")), ("batch-last", batch_last)):
        depthwise = Conv(images.narrow(3, 1, 7), Layout((16, 1, 3, 3)), groups=16)
        yield fused(label("depthwise", "cropped", name), depthwise, formulas.bias(float32))
    yield from _drawn()
    yield from _operands_of_planes()
    # The result is as large as the window, which the image is not.
    small = conv_plan("dense", "dense", channels=(40, 9, 1), size=(5, 5), kernel=(3, 3))
    yield fused("window-sized", small, formulas.bias_residual(float32))


def cases() -> Iterator[Case]:
    for dtype in (float32, bfloat16):
        yield from _products(dtype)
        yield from _with_a_program_before(dtype)
        yield from _one_row(dtype)
        yield from _convolutions(dtype)
    for dtype in ordered(FLOATS - {float32, bfloat16}):
        residual, last = formulas.bias_residual(dtype), "channels-last"
        for sizes in _PRODUCTS[1::2]:
            yield fused(label(sizes, "in-place"), gemm_plan(sizes), residual, residual="in-place")
        for name in ("3x3", "up"):
            yield fused(label(name, last), conv_plan(last, "dense", **_CONVOLUTIONS[name]), residual, last, last)
    norm = before_plan(formulas.layer_norm(float16), (1, 768))
    yield fused("layer-norm", gemm_plan((1, 1, 100, 768)), formulas.bias_residual(float16), before=norm)
    yield from _refusals()
    yield from _corners()
