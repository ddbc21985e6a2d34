"""For each op, a few calls as a model makes them. The cases for state, aliasing and leaks are built on these."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Final, NamedTuple

import numpy as np

from xnpy.conformance import data
from xnpy.conformance.case import Buffer, Call, Within, call, out
from xnpy.conformance.cases import experts, extended_attention, formulas, indexing, sampling, searching
from xnpy.conformance.cases.attention import attend, with_lengths
from xnpy.conformance.cases.convolution import convolve
from xnpy.conformance.cases.fused import add_rms_norm, gated, rope_and_cache
from xnpy.conformance.cases.fused_products import before_plan, conv_plan, fused
from xnpy.conformance.cases.gemm import gemm_plan, product
from xnpy.conformance.cases.layouts import binary_layouts, holding, view, where_layouts
from xnpy.conformance.cases.norms import row_op
from xnpy.conformance.cases.programs import program_call
from xnpy.conformance.cases.quantized import packed_blocks, packed_product
from xnpy.conformance.cases.reductions import NEAR_ONE, along_axis
from xnpy.conformance.cases.resampling import resample
from xnpy.conformance.cases.scaled import rounded_product, scaled_product
from xnpy.conformance.cases.strided_indexing import indexing_plan, strided_call
from xnpy.core.dtypes import DType, bfloat16, bool_, float8_e4m3fn, float16, float32, int8, int64, uint8
from xnpy.core.formats import QuantFormat, packed_bytes
from xnpy.core.layout import Layout, Shape
from xnpy.core.plans import Assembly, Gemm, Pool, Rope

_SIDE: Final = 72
_COUNT: Final = _SIDE * _SIDE
_SQUARE: Final = Layout((_SIDE, _SIDE))
_TURNED: Final = view(_SQUARE.shape, "transposed")


class Typical(NamedTuple):
    call: Call
    variants: list[Mapping[str, Any]]
    """Other options for the same buffers. Each differs in something that the key of a cache could leave out."""


def _typical(name: str, first: Call, *others: Call | dict[str, Any]) -> Typical:
    """Each of `others` is a variant: a call with the same kinds of buffer, or just the options that change."""
    arguments = list(first.arguments)
    for other in others:
        for index, theirs in enumerate(other.arguments if isinstance(other, Call) else ()):
            if isinstance(ours := arguments[index], Buffer) and isinstance(theirs, Buffer):
                arguments[index] = dataclasses.replace(ours, count=max(ours.count, theirs.count))
    id = f"{first.op}/{first.dtype}/typical{f'-{name}' * bool(name)}"
    variants: list[Mapping[str, Any]] = [
        {**first.options, **(each.options if isinstance(each, Call) else each)} for each in others
    ]
    return Typical(dataclasses.replace(first, id=id, arguments=tuple(arguments)), variants)


def _stacked(first: Call) -> tuple[Call, Call]:
    """The call, and one whose weight lies further on in the same storage, as that of another layer or expert may."""
    plan, (dst, src, _, *others) = first.options["plan"], first.arguments
    if isinstance(plan, Gemm):
        plan = Gemm(plan.lhs, weight := plan.rhs._shifted(plan.rhs.size))
    else:
        weight = plan.weight._shifted(plan.weight.size)
        plan = plan._with_layouts(plan.src, weight, plan.dst)
    return first, call(first.op, first.dtype, "", dst, src, holding(first.dtype, weight), *others, plan=plan)


def _moves(dtype: DType) -> Iterator[Typical]:
    dst, x = out(dtype, _COUNT), Buffer(dtype, _COUNT)
    yield _typical("", call("fill", dtype, "", dst, value=3, count=_COUNT), {"value": -0.5}, {"count": 65})
    yield _typical("", call("copy", dtype, "", dst, x, count=_COUNT - 9), {"count": _COUNT})
    source = Buffer(int64 if dtype is float32 else float32, _COUNT)
    yield _typical("", call("to_dtype", dtype, "", dst, source, count=_COUNT - 9), {"count": _COUNT})
    if dtype is not float32:
        yield _typical(f"from-{dtype}", call("to_dtype", float32, "", out(float32, _COUNT), x, count=_COUNT))
    strided = call("copy_strided", dtype, "", dst, x, dst_layout=_SQUARE, src_layout=_TURNED)
    yield _typical("", strided, {"src_layout": view(_SQUARE.shape, "flipped")}, {"dst_layout": _TURNED})
    turned = call("transpose", dtype, "", dst, x, shape=(8, 9, _SIDE), first_axis=0, second_axis=1)
    yield _typical("", turned, {"second_axis": 2}, {"shape": (9, 8, _SIDE)})
    rows = call("copy2d", dtype, "", dst, x, rows=_SIDE, cols=64, dst_stride=_SIDE, src_stride=64)
    yield _typical("", rows, {"src_offset": 40}, {"dst_offset": 8}, {"src_stride": _SIDE})
    half = Layout((_SIDE, _SIDE // 2))
    joins = [Assembly(_SQUARE, [((0, a), half), ((0, b), half)]) for a, b in ((0, _SIDE // 2), (_SIDE // 2, 0))]
    joins.append(Assembly(_SQUARE, [((0, 0), half), ((0, _SIDE // 2), view(half.shape, "transposed"))]))
    yield _typical("", *(call("assemble", dtype, "", dst, x, x, plan=each) for each in joins))
    stretched = call("upsample_nearest1d", dtype, "", dst, x, rows=_SIDE, width=36, dst_width=_SIDE)
    yield _typical("", stretched, {"width": 24})
    sizes = {"planes": 9, "height": 12, "width": 12, "dst_height": 24, "dst_width": 24}
    yield _typical("", call("upsample_nearest2d", dtype, "", dst, x, **sizes), {"height": 8, "width": 18})


def _draws(dtype: DType) -> Iterator[Typical]:
    on_device = Buffer(int64, 1, data.integers(0, 2**40))
    for op, first, second in (("rand_uniform", "lo", "up"), ("randn", "mean", "std")):
        options = {first: 0.0, second: 1.0, "count": 1025, "seed": 7, "offset": on_device}
        yield _typical("", call(op, dtype, "", out(dtype, 1025), **options), {"seed": 8}, {second: 3.0}, {"offset": 5})


def _elementwise(dtype: DType) -> Iterator[Typical]:
    dst, x, flags = out(dtype, _COUNT), Buffer(dtype, _COUNT), out(bool_, _COUNT)
    kinds = {"kind": "tanh"}, {"kind": "elu", "parameter": 1.0}, {"kind": "elu", "parameter": 0.25}
    yield _typical("", call("unary", dtype, "", dst, x, kind="exp", count=_COUNT), *kinds)
    yield _typical("", call("inplace_unary", dtype, "", x, kind="sin", count=_COUNT), *kinds)
    yield _typical("", call("binary", dtype, "", dst, x, x, kind="sub", count=_COUNT), {"kind": "mul"})
    yield _typical("", call("bin_assign", dtype, "", x, x, kind="add", count=_COUNT), {"kind": "sub"})
    yield _typical(
        "", call("scale_add", dtype, "", dst, x, scale=0.5, add=1.0, count=_COUNT), {"scale": 3.0}, {"add": 0.0}
    )
    row, column = view(_SQUARE.shape, "repeat-first"), view(_SQUARE.shape, "repeat-last")
    layouts = binary_layouts(_SQUARE, _SQUARE, row)
    others = {"rhs_layout": column}, {"rhs_layout": _SQUARE}, {"lhs_layout": _TURNED}
    yield _typical("", call("broadcast_binary", dtype, "", dst, x, x, kind="add", **layouts), {"kind": "mul"}, *others)
    yield _typical("", call("compare", dtype, "", flags, x, x, kind="lt", **layouts), {"kind": "ge"}, *others)
    layouts = where_layouts(_SQUARE, _SQUARE, _SQUARE, _TURNED)
    chosen = call("where", dtype, "", dst, Buffer(bool_, _COUNT), x, x, **layouts)
    yield _typical("", chosen, {"condition_layout": row}, {"false_layout": _SQUARE})


def _indexing(dtype: DType) -> Iterator[Typical]:
    ids = data.integers(-64, 63)
    for op in indexing.OPS:
        yield _typical("", *(indexing.indexed(op, dtype, "", (1, dim, 64, 20), int64, ids) for dim in (300, 64)))
    for kind in ("gather", "set", "add"):
        plans = [indexing_plan((300, 64), 0, 20, table, "dense", "shared") for table in ("dense", "transposed")]
        yield _typical(kind, *(strided_call(kind, dtype, "", plan, int64, ids) for plan in plans))


def _products(dtype: DType) -> Iterator[Typical]:
    for name, m in (("token", 1), ("few", 4), ("prompt", 40)):
        sides = (256, 256, "transposed"), (256, 256, "dense"), (128, 512, "transposed"), (200, 256, "transposed")
        yield _typical(name, *(product(dtype, (1, m, n, k), "dense", rhs) for n, k, rhs in sides))
        sizes = (m, 256, 256), (m, 128, 512)
        codes = (scaled_product(dtype, int8, each, block) for each in sizes for block in ("rows", "squares"))
        yield _typical(name, *codes)
        # Blocks of these two formats have one size, and their scale in one place.
        twins: tuple[QuantFormat, ...] = "q4_0", "iq4_nl"
        yield _typical(name, *(packed_product(format, dtype, "", each) for each in sizes for format in twins))
        yield _typical(f"q4_k-{name}", *(packed_product("q4_k", dtype, "", each) for each in sizes))
    yield _typical("q8_0", packed_product("q8_0", dtype, "", (2, 128, 256)))
    yield _typical("float8", rounded_product(dtype, float8_e4m3fn, (40, 128, 256), "rows", float32))
    views = ("dense", "dense"), ("dense", "transposed"), ("transposed", "dense"), ("dense", "repeat-first")
    yield _typical("heads", *(product(dtype, (3, 32, 32, 32), *each) for each in views))
    yield _typical("in-out", *(product(dtype, (1, 9, 192, 128), "dense", rhs) for rhs in ("dense", "transposed")))
    yield _typical("ragged", product(dtype, (1, 3, 67, 131), "dense", "transposed"))
    yield _typical("stacked", *_stacked(product(dtype, (1, 9, 96, 96), "dense", "transposed")))
    yield _typical("one-scale", scaled_product(dtype, float8_e4m3fn, (4, 128, 256), "one"))
    if dtype is float32:
        yield _typical("megabytes", product(dtype, (1, 2, 1024, 1024), "dense", "transposed"))
    packed, values = out(uint8, packed_bytes("q8_0", 2048)), Buffer(dtype, 2048)
    yield _typical("", call("quantize", dtype, "", packed, values, format="q4_0", count=2048), {"format": "q8_0"})
    blocks = packed_blocks("q4_0", 8192, data.normal(0.01))
    unpacked = call("dequantize", dtype, "", out(dtype, 8192), blocks, format="q4_0", count=8192)
    yield _typical("", unpacked, {"format": "iq4_nl"})


def _rows(dtype: DType) -> Iterator[Typical]:
    norm_changes: list[dict[str, Any]] = [{"eps": 0.5}, {"remove_mean": False}]
    for op, count in (("softmax", 0), ("rms_norm", 1), ("layer_norm", 2)):
        first, second = (row_op(op, dtype, "", *shape, data.normal(2.0, 0.5)) for shape in ((9, 576), (18, 288)))
        yield _typical("", first, second, *norm_changes[:count])
        yield _typical("in-place", row_op(op, dtype, "", 3, 1000, data.normal(2.0, 0.5), in_place=True))
    yield _typical("", add_rms_norm(dtype, (9, 576), "apart", (0, 0, 0)), {"eps": 0.5}, {"rows": 18, "cols": 288})
    yield _typical("", gated(dtype, "silu", (9, 512), "halves"), {"kind": "gelu_tanh"}, {"up_stride": 512})
    others: dict[str, dict[str, Any]] = {"reduce": {"kind": "max"}, "arg_reduce": {"kind": "max"}, "top_k": {"k": 5}}
    named = [f"reduce_{kind}" for kind in ("sum", "max", "min", "argmax", "argmin", "mean")]
    for op in (*named, "cumulative_sum", "sort", *others):
        options = others.get(op, {})
        calls = [along_axis(op, dtype, "", sizes, data.TYPICAL, **options) for sizes in ((8, 500, 1), (1, 500, 8))]
        changes = [{"kind": "min"}] * ("kind" in options) + [{"k": 3}] * ("k" in options)
        yield _typical("", *calls, *changes)
    for op in ("reduce_prod", "cumulative_prod"):
        yield _typical("", *(along_axis(op, dtype, "", sizes, NEAR_ONE) for sizes in ((8, 500, 1), (1, 500, 8))))
    yield _typical("", searching.search_sorted(dtype, "", 500, 1000, data.MIXED, False), {"right": True}, {"dim": 300})
    if dtype is float32:
        yield _typical("", searching.nonzero(_COUNT, 1000, 0.3), {"count": 2000}, {"found": 500})


def _attention(dtype: DType) -> Iterator[Typical]:
    def ways(sizes: Shape, **options: Any) -> list[Call]:
        others: list[dict[str, Any]] = [{}, {"causal": False}, {"scale": 0.3}, {"views": "by-step"}]
        return [attend(dtype, sizes, **{"causal": True, **options, **other}) for other in others]

    # Lengths on both sides of where a kernel starts to split the keys.
    spread = data.Data("short or long", lambda random, _, count: 1100 >> random.integers(0, 10, count))
    first, *others = ways((2, 4, 1, 1, 1100, 32, 32))
    yield _typical("token", with_lengths(first, spread), *others)
    first, *others = ways((2, 2, 1, 20, 150, 64, 64), mask="bool-keys")
    yield _typical("prompt", with_lengths(first, data.integers(1, 150)), *others)
    yield _typical("self", *ways((1, 2, 2, 48, 48, 64, 64)))
    yield _typical("ragged", attend(dtype, (1, 3, 1, 5, 37, 20, 12), causal=True))
    yield _typical("biased", attend(dtype, (1, 2, 2, 32, 32, 32, 32), mask="additive"))
    masked = call("apply_causality_mask", dtype, "", Buffer(dtype, _COUNT), batch=4, queries=18, keys=_SIDE, offset=54)
    yield _typical("", masked, {"offset": 3})


def _serving(dtype: DType) -> Iterator[Typical]:
    def starts(end: int) -> data.Data:
        """Each start is drawn from its own range, so that they still rise if a story rewrites only some of them."""
        return data.Data("rising", lambda random, _, n: (np.arange(n) * end + random.integers(0, end, n)) // n)

    sizes, heads = (2, 2, 1, 20, 70, 32, 32), (4, 2, 32, 32)
    yield _typical(
        "", *(extended_attention.batched(dtype, sizes, window, cap, "own") for window, cap in ((9, None), (30, 2.0)))
    )
    first, second = (extended_attention.packed(dtype, "drafts", heads, causal=each) for each in (True, False))
    yield _typical(
        "packed", extended_attention.with_integers(first, q_starts=starts(12), kv_starts=starts(174)), second
    )
    first, second = (extended_attention.paged(dtype, "mixed", heads, window=each) for each in (None, 20))
    drawn = {"q_starts": starts(50), "kv_len": data.integers(0, 96), "block_table": data.integers(0, 13)}
    yield _typical("paged", extended_attention.with_integers(first, **drawn), second)
    for name, tokens in (("token", 1), ("prompt", 30)):
        yield _typical(name, *(experts.routed(dtype, (tokens, 2, 4, 48, 64), shared=each) for each in (False, True)))
    twins: tuple[QuantFormat, ...] = "q4_0", "iq4_nl"
    yield _typical("quantized", *(experts.routed(dtype, (9, 2, 4, 32, 256), format=each) for each in twins))
    options = {"top_k": 20, "top_p": 0.9, **sampling.for_each_row(16, "offset", "temperature")}
    first = sampling.draw(dtype, "", (16, 200), data.normal(), 0, **options)
    yield _typical("", first, {"seed": 8}, {"top_k": 3}, {"top_p": 0.3}, {"min_p": 0.5})


def _rotations(dtype: DType) -> Iterator[Typical]:
    on_device = Buffer(int64, 2, data.integers(0, 5))
    for name, steps in (("token", 1), ("prompt", 9)):
        plan = Rope((2, 4, steps, 64), table_rows=steps + 7)
        table, x = Buffer(dtype, plan.table_size, data.uniform(-1, 1)), Buffer(dtype, plan.size)
        for op in ("rope", "rope_i"):
            buffers = (x, Within(0)) if steps > 1 else (out(dtype, plan.size), x)
            yield _typical(
                name, call(op, dtype, "", *buffers, table, table, plan=plan, pos=on_device), {"pos": 3}, {"pos": 6}
            )
        sizes = 2, 4, 2, steps, 64, 64
        calls = [rope_and_cache(dtype, "", sizes, on_device, "projected", pairs, "shared") for pairs in (False, True)]
        yield _typical(name, *calls, {"pos": 1}, {"pos": 4})


def _images(dtype: DType) -> Iterator[Typical]:
    for op in ("conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d"):
        size, kernel = ((100,), (9,)) if "1d" in op else ((10, 10), (3, 3))
        layer: dict[str, Any] = {"channels": (32, 32, 1), "size": size, "kernel": kernel, "batch": 1, "padding": 1}
        changes: list[dict[str, Any]] = [{}, {"padding": 0}, {"stride": 2}, {"dilation": 2}, {"channels": (32, 32, 2)}]
        changes += [{"src": "transposed"}, {"weight": "transposed"}]
        yield _typical("", *(convolve(op, dtype, "", **layer | change) for change in changes))
        yield _typical("stacked", *_stacked(convolve(op, dtype, "", **layer)))
        layer |= {"channels": (32, 32, 32), "bias": False}
        yield _typical("depthwise", convolve(op, dtype, "", **layer))
    yield _typical("1x1", convolve("conv2d", dtype, "", channels=(256, 256, 1), size=(4, 4), kernel=(1, 1), batch=1))
    pools = [Pool((1, 9, 24, 24), window, stride=2, padding=padding) for window, padding in ((3, 1), (2, 0), (3, 0))]
    for op in ("avg_pool2d", "max_pool2d"):
        yield _typical(
            "", *(call(op, dtype, "", out(dtype, each.dst.size), Buffer(dtype, _COUNT), plan=each) for each in pools)
        )
    yield _typical(
        "", *(resample(dtype, dtype, each) for each in ((4, 24, 24, 36, 2), (96, 24, 1, 36, 2), (4, 24, 24, 18, 4)))
    )


def _programs(dtype: DType) -> Iterator[Typical]:
    chain = formulas.chain(dtype)
    scaled = chain._replace(scalars=tuple(3 * each for each in chain.scalars))
    shape, views = _SQUARE.shape, ("dense", "dense", "transposed", "row", "dense")
    yield _typical(
        "", program_call(chain, "", shape), program_call(scaled, "", shape), program_call(chain, "", shape, *views)
    )
    norm = formulas.layer_norm(float32) if dtype is float32 else formulas.rms_norm(dtype)
    yield _typical("norm", *(program_call(norm, "", each, "dense", "dense", "row") for each in ((9, 576), (18, 288))))
    residual, rms_norm = formulas.bias_residual(dtype), before_plan(formulas.rms_norm(dtype), (1, 256))
    for name, m, before in (("token", 1, rms_norm), ("prompt", 40, None)):
        plans = [gemm_plan((1, m, 256, 256), rhs=rhs) for rhs in ("transposed", "dense")]
        yield _typical(name, *(fused("", plan, residual, before=before) for plan in plans))
    layer: dict[str, Any] = {"channels": (32, 32, 1), "size": (10, 10), "kernel": (3, 3), "padding": 1}
    block, kinds = formulas.batch_norm_residual_relu(dtype), ("channels-last", "dense")
    yield _typical("convolution", *(fused("", conv_plan(kind, "dense", **layer), block, kind, kind) for kind in kinds))


def _in_place(dtype: DType) -> Iterator[Typical]:
    """Calls that update their input, which a backend gets wrong if it runs them twice to tune a kernel."""
    x, layouts = Buffer(dtype, _COUNT), binary_layouts(_SQUARE, _SQUARE, _SQUARE)
    for case in (
        call("unary", dtype, "", x, Within(0), kind="sin", count=_COUNT),
        call("binary", dtype, "", x, Within(0), x, kind="add", count=_COUNT),
        call("scale_add", dtype, "", x, Within(0), scale=0.5, add=1.0, count=_COUNT),
        call("broadcast_binary", dtype, "", x, Within(0), x, kind="add", **layouts),
        add_rms_norm(dtype, (9, 576), "lhs", (0, 0, 0)),
        program_call(formulas.bias(dtype), "", _SQUARE.shape, in_place={1: 0}),
        fused("", gemm_plan((1, 9, 64, 64)), formulas.bias_residual(dtype), residual="in-place"),
    ):
        yield _typical("in-place", case)


def calls() -> Iterator[Typical]:
    families: tuple[Callable[[DType], Iterator[Typical]], ...] = (
        _moves, _draws, _elementwise, _indexing, _products, _rows, _attention, _rotations, _images, _programs,
        _in_place, _serving,
    )  # fmt: skip
    for family in families:
        for dtype in (float32, bfloat16, *[float16] * (family in (_products, _attention))):
            yield from family(dtype)
