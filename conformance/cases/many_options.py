"""Three options at once, in each dtype and range of sizes. A fault often lies in the one branch that they lead to."""

from collections.abc import Iterator
from typing import Any

from xnpy.conformance import data
from xnpy.conformance.case import Buffer, Call, Case, Within, call, label, out
from xnpy.conformance.cases.attention import attend
from xnpy.conformance.cases.choices import MODEL_DTYPES, fours
from xnpy.conformance.cases.convolution import convolve
from xnpy.conformance.cases.fused import add_rms_norm, gated, rope_and_cache
from xnpy.conformance.cases.gemm import product
from xnpy.conformance.cases.layouts import binary_layouts, holding, view, where_layouts
from xnpy.conformance.cases.norms import row_op
from xnpy.conformance.cases.rope import rotation
from xnpy.conformance.cases.scaled import scaled_product
from xnpy.conformance.cases.strided_indexing import indexing_plan, strided_call
from xnpy.core.dtypes import bfloat16, bool_, float8_e4m3fn, float32, int8, int32, int64
from xnpy.core.plans import Pool


def _attention() -> Iterator[Call]:
    for each in fours(
        dtype=MODEL_DTYPES,
        queries=(1, 4, 37),
        mask=("none", "bool", "additive", "bool-keys"),
        causal=(False, True),
        kv_len=(None, int64),
        kv_heads=(4, 2, 1),
        dims=((64, 64), (80, 80), (24, 40)),
        views=("dense", "cache", "by-step"),
        scale=(None, 0.3),
        merge_heads=(False, True),
        batch=(1, 3),
    ):
        sizes = each.pop("batch"), 4, each.pop("kv_heads"), each.pop("queries"), 70, *each.pop("dims")
        yield attend(sizes=sizes, **each)


def _convolutions() -> Iterator[Call]:
    for op in ("conv1d", "conv2d", "conv_transpose1d", "conv_transpose2d"):
        rank = int(op[-2])
        for each in fours(
            channels=((16, 24, 1), (8, 12, 2), (16, 16, 16)),
            kernel=(1, 3, 4),
            stride=(1, 2),
            padding=(0, 2),
            dilation=(1, 2),
            bias=(False, True),
            batch=(1, 2),
            src=("dense", "transposed"),
            dtype=(float32, bfloat16),
            **{"output_padding": (0, 1)} if "transpose" in op else {},
        ):
            dtype, name = each.pop("dtype"), label(**each)
            each["kernel"] = (each["kernel"],) * rank
            if each.get("output_padding") and each["stride"] == each["dilation"] == 1:
                each["output_padding"] = 0
            yield convolve(op, dtype, name, size=(37,) if rank == 1 else (9, 12), **each)
    for op in ("avg_pool2d", "max_pool2d"):
        for each in fours(
            window=(2, 3, (3, 5)), stride=(1, 2, 3), padding=(0, 1), side=(8, 21), dtype=MODEL_DTYPES[:2]
        ):
            dtype, name, side = each.pop("dtype"), label(**each), each.pop("side")
            plan = Pool((2, 3, side, side), **each)
            src = Buffer(dtype, plan.src.size, data.normal(2.0, -3.0))
            yield call(op, dtype, name, out(dtype, plan.dst.size), src, plan=plan)


def _products() -> Iterator[Call]:
    views = ("dense", "transposed", "padded")
    for each in fours(
        lhs=(*views, "repeat-first"),
        rhs=(*views, "repeat-first"),
        dst=views,
        m=(1, 5, 40),
        batch=(1, 3),
        dtype=MODEL_DTYPES,
    ):
        yield product(sizes=(each.pop("batch"), each.pop("m"), 48, 72), **each)
    for each in fours(
        m=(1, 5, 40),
        block=("one", "rows", "squares"),
        weight=(int8, float8_e4m3fn),
        round_input=(False, True),
        shift=(0, 1),
        dtype=(float32, bfloat16),
    ):
        yield scaled_product(sizes=(each.pop("m"), 136, 256), **each)


def _rotations() -> Iterator[Call]:
    shared: dict[str, Any] = {
        "dtype": MODEL_DTYPES,
        "tables": ("shared", "per-batch"),
        "steps": (1, 5),
        "batch": (1, 3),
    }
    for op in ("rope", "rope_i"):
        for each in fours(pos=("zero", "five", "int64"), place=("aligned", "misaligned", "in-place"), **shared):
            yield rotation(op, each.pop("dtype"), (each.pop("batch"), 2, each.pop("steps"), 48), **each)
    for each in fours(
        start=(0, 5, int64),
        views=("dense", "projected", "offset"),
        interleaved=(False, True),
        kv_heads=(4, 2),
        **shared,
    ):
        dtype, name = each.pop("dtype"), label(**each)
        yield rope_and_cache(
            dtype, name, (each.pop("batch"), 4, each.pop("kv_heads"), each.pop("steps"), 48, 48), **each
        )


def _rows() -> Iterator[Call]:
    shared: dict[str, Any] = {"dtype": MODEL_DTYPES, "rows": (1, 9), "cols": (40, 768, 4099)}
    for op, more in (
        ("softmax", {}),
        ("rms_norm", {"eps": (1e-6, 0.5)}),
        ("layer_norm", {"remove_mean": (True, False)}),
    ):
        for each in fours(in_place=(False, True), shifts=((0, 0), (1, 1)), **shared, **more):
            yield row_op(op, each.pop("dtype"), label(**each), values=data.normal(2.0, 1.5), **each)
    for each in fours(total=("apart", "lhs", "rhs"), shifts=((0, 0, 0), (1, 1, 1)), **shared):
        yield add_rms_norm(shape=(each.pop("rows"), each.pop("cols")), **each)
    for each in fours(kind=("silu", "gelu_erf", "gelu_tanh"), lie=("dense", "halves", "odd"), **shared):
        yield gated(shape=(each.pop("rows"), each.pop("cols")), **each)


def _layouts() -> Iterator[Call]:
    views = ("dense", "transposed", "repeat-first", "repeat-last")
    for each in fours(lhs=views, rhs=views, dst=("dense", "transposed", "padded", "lhs"), dtype=MODEL_DTYPES[:2]):
        dtype, name, is_in_place = each.pop("dtype"), label(**each), each["dst"] == "lhs"
        if is_in_place:
            each["dst"] = each["lhs"] = "padded" if "repeat" in each["lhs"] else each["lhs"]
        lhs, rhs, dst = (view((3, 9, 40), kind) for kind in each.values())
        first = (holding(dtype, dst), Within(0)) if is_in_place else (holding(dtype, dst, None), holding(dtype, lhs))
        layouts, other = binary_layouts(dst, lhs, rhs), holding(dtype, rhs)
        yield call("broadcast_binary", dtype, name, *first, other, kind="sub", **layouts)
        yield call("compare", dtype, name, holding(bool_, dst, None), holding(dtype, lhs), other, kind="lt", **layouts)
        layouts = where_layouts(dst, rhs, lhs, rhs)
        yield call("where", dtype, name, first[0], holding(bool_, rhs), first[1], other, **layouts)
    for kind in ("gather", "set", "add"):
        two = ("dense", "transposed")
        for each in fours(
            axis=(0, 1, 2),
            table=two,
            picked=two,
            ids=("shared", "dense"),
            id_dtype=(int64, int32),
            dtype=MODEL_DTYPES[:2],
        ):
            dtype, name, id_dtype = each.pop("dtype"), label(**each), each.pop("id_dtype")
            yield strided_call(kind, dtype, name, indexing_plan((5, 19, 24), count=7, **each), id_dtype)


def cases() -> Iterator[Case]:
    for family in (_attention, _convolutions, _products, _rotations, _rows, _layouts):
        yield from (case.prefixed("many-options") for case in family())
