"""Faults that users have met in other tensor libraries, each with its right answer written out."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from xnpy.conformance import data
from xnpy.conformance.case import Buffer, Case, Literal, call, label, out, require, require_error, scenario
from xnpy.conformance.cases.indexing import indexed
from xnpy.conformance.cases.norms import row_op
from xnpy.conformance.cases.reductions import along_axis
from xnpy.conformance.data import ARANGE, values
from xnpy.core.backend import Backend
from xnpy.core.dtypes import DType, bfloat16, float16, float32, int64, uint8
from xnpy.core.formats import PACKABLE_FORMATS, packed_bytes
from xnpy.core.layout import Layout
from xnpy.core.plans import Conv, ConvTranspose, Gemm, Rope

INF, NAN = math.inf, math.nan
ONES, ZEROS = values(1), values(0)


def _floats(*items: float) -> Buffer:
    return Buffer(float32, len(items), values(*items))


def _products() -> Iterator[Case]:
    def gemm(name: str, lhs: Buffer, rhs: Buffer, plan: Gemm, expected: list[float]) -> Case:
        return call(
            "gemm",
            float32,
            f"hazard-{name}",
            out(float32, len(expected)),
            lhs,
            rhs,
            plan=plan,
            literal=Literal(expected),
        )

    many = 70_000
    lhs = Buffer(float32, 2 * many, data.computed("[b, 1]", lambda i: np.where(i % 2, 1, i // 2)))
    plan = Gemm(Layout((many, 1, 2)), Layout((many, 2, 1)))
    yield gemm("many-batches", lhs, Buffer(float32, 2 * many, values(2, 3)), plan, [2 * b + 3 for b in range(many)])
    yield gemm("k-is-0", Buffer(float32, 0), Buffer(float32, 0), Gemm(Layout((2, 3, 0)), Layout((2, 0, 4))), [0] * 24)
    plan = Gemm(Layout((3, 2, 2), (0, 2, 1)), Layout((3, 2, 2)))
    yield gemm(
        "batch-stride-0",
        _floats(1, 2, 3, 4),
        Buffer(float32, 12, ARANGE),
        plan,
        [4, 7, 8, 15, 16, 19, 36, 43, 28, 31, 64, 71],
    )
    plan = Gemm(Layout((1, 64, 64)), Layout((1, 64, 64)))
    fine, ones = Buffer(float32, 4096, values(1 + 2**-12)), Buffer(float32, 4096, ONES)
    yield gemm("hidden-tf32", fine, ones, plan, [64.015625] * 4096)


def _convolutions() -> Iterator[Case]:
    def conv(op: str, name: str, x: Buffer, w: Buffer, plan: Conv | ConvTranspose, expected: list[float]) -> Case:
        return call(
            op, float32, f"hazard-{name}", out(float32, len(expected)), x, w, plan=plan, literal=Literal(expected)
        )

    x, plan = Buffer(float32, 70_001, values(*range(7))), Conv(Layout((1, 1, 70_001)), Layout((1, 1, 2)))
    yield conv("conv1d", "grid-limit", x, _floats(1, 2), plan, [2, 5, 8, 11, 14, 17, 6] * 10_000)
    plan = Conv(Layout((1, 2, 3)), Layout((2, 2, 3)).narrow(2, 1, 2))
    yield conv(
        "conv1d", "strided-weights", _floats(*range(1, 7)), Buffer(float32, 12, ARANGE), plan, [46, 58, 118, 154]
    )
    plan = Conv(Layout((1, 4, 1)), Layout((6, 2, 1)), groups=2)
    yield conv(
        "conv1d", "groups", _floats(1, 10, 100, 1000), _floats(*range(1, 13)), plan, [21, 43, 65, 8700, 10900, 13100]
    )
    back = ConvTranspose(Layout((1, 1, 3)), Layout((1, 1, 3)), stride=2, dilation=3, padding=1, output_padding=1)
    expected: list[float] = [0, 2, 10, 3, 20, 100, 30, 200, 0, 300]
    yield conv("conv_transpose1d", "stride-with-dilation", _floats(1, 2, 3), _floats(1, 10, 100), back, expected)
    for rank in (1, 2):
        image, filters = Layout((1, 64, *[8] * rank)), Layout((64, 64, *[1] * rank))
        fine, ones = Buffer(float32, image.size, values(1 + 2**-12)), Buffer(float32, 4096, ONES)
        yield conv(f"conv{rank}d", "hidden-tf32", fine, ones, Conv(image, filters), [64.015625] * image.size)
        yield conv(
            f"conv_transpose{rank}d", "hidden-tf32", fine, ones, ConvTranspose(image, filters), [64.015625] * image.size
        )


def _rows() -> Iterator[Case]:
    for cols in (1, 7, 33, 896, 3584):
        for shift in (0, 1):
            name, ones = label("hazard-vector-loads", cols, shift=shift), Literal([1.0] * 2 * cols, 2e-6)
            yield row_op(
                "rms_norm", float16, name, 2, cols, values(2), shifts=(shift, shift), weight=ONES, literal=ones
            )
    for name, row, expected in (
        ("all-masked", (-INF, -INF, -INF), [NAN] * 3), ("one-masked", (0, -INF, 0), [0.5, 0, 0.5]),
        ("very-negative", (-30000, -30000), [0.5, 0.5]),
    ):  # fmt: skip
        yield row_op("softmax", float32, f"hazard-{name}", 1, len(row), values(*row), literal=Literal(expected))
    literal = Literal([1.2, -1.6, 0, 0], 1e-6)
    yield row_op(
        "rms_norm", float16, "hazard-squares-overflow", 1, 4, values(300, -400, 0, 0), weight=ONES, literal=literal
    )
    literal, x = Literal([-1.341635, -0.447212, 0.447212, 1.341635], 1e-6), values(30000, 30001, 30002, 30003)
    yield row_op("layer_norm", float32, "hazard-variance-cancels", 1, 4, x, weight=ONES, bias=ZEROS, literal=literal)
    for op, turned in (("rope", [-3, 2, 1, 4, -7, 6, 5, 8]), ("rope_i", [-2, 1, 3, 4, -6, 5, 7, 8])):
        operands = out(float32, 8), _floats(*range(1, 9)), _floats(0, 1), _floats(1, 0)
        yield call(
            op,
            float32,
            "hazard-batch-of-one-step",
            *operands,
            plan=Rope((2, 1, 1, 4), table_rows=1),
            literal=Literal(turned),
        )
        # Row r of entry b holds cos = 10b + r.
        operands = out(float32, 4), _floats(1, 1, 1, 1), _floats(0, 1, 2, 10, 11, 12), _floats(*[0] * 6)
        plan = Rope((2, 1, 1, 2), table_rows=3, table_stride=3)
        yield call(op, float32, "hazard-per-batch-tables", *operands, plan=plan, pos=1, literal=Literal([1, 1, 11, 11]))


def _reductions() -> Iterator[Case]:
    def reduced(op: str, dtype: DType, name: str, sizes: tuple[int, ...], x: data.Data, *expected: float) -> Case:
        return along_axis(f"reduce_{op}", dtype, f"hazard-{name}", sizes, x, literal=Literal(expected))

    yield reduced("max", float32, "nan-dropped", (1, 2, 2), values(4, NAN, 7, 1), 7, NAN)
    yield reduced("argmax", float32, "nan-dropped", (1, 4, 1), values(2, NAN, 9, NAN), 1)
    peaks = data.computed("5 at 37, 1024 and 2999", lambda i: 5.0 * np.isin(i, (37, 1024, 2999)))
    yield reduced("argmax", float32, "ties", (1, 3000, 1), peaks, 37)
    yield reduced("argmax", float32, "all-minus-inf", (1, 2, 1), values(-INF), 0)
    for dtype, dim in ((float16, 3000), (bfloat16, 512)):
        yield reduced("sum", dtype, "half-accumulation,last-axis", (2, dim, 1), ONES, dim, dim)
        yield reduced("sum", dtype, "half-accumulation,first-axis", (1, dim, 2), ONES, dim, dim)
    yield reduced("mean", float16, "half-accumulation", (1, 3000, 1), values(100), 100)


def _indexing() -> Iterator[Case]:
    for bad in (3, -4, 2**32 + 1):
        name = label("hazard-bad-id", bad)
        yield indexed(
            "index_select",
            float32,
            name,
            (1, 3, 1, 1),
            int64,
            values(bad),
            values=values(10, 20, 30),
            raises=IndexError,
        )
    for op in ("scatter_add", "index_add"):
        for dtype in (float32, float16, bfloat16):
            yield indexed(
                op,
                dtype,
                "hazard-duplicate-ids",
                (1, 3, 1, 3000),
                int64,
                values(0, 2),
                values=ONES,
                start=ZEROS,
                literal=Literal([1500, 0, 1500]),
            )


def _hazard_tiny_block(backend: Backend[Any], dtype: DType, random: data.Random) -> None:
    """A block of zeros comes back as zeros, and one of 1e-39, whose 1/d overflows, comes back finite."""
    for format in PACKABLE_FORMATS:
        packed = backend.alloc_uninit(uint8, count=packed_bytes(format, 64))
        back = backend.alloc_uninit(dtype, count=64)
        backend.quantize(packed, backend.from_numpy(np.repeat(np.float32([0, 1e-39]), 32)), format=format, count=64)  # type: ignore[arg-type]
        backend.dequantize(back, packed, format=format, count=64)
        require(not backend.to_numpy(back).any(), f"{format} gave {backend.to_numpy(back)}")


def _hazard_empty_work(backend: Backend[Any], dtype: DType, random: data.Random) -> None:
    """add, a cast and softmax on (0, 5) do nothing, and the next op works."""
    empty, x = backend.alloc_uninit(dtype, count=0), backend.cst(dtype, value=2, count=5)
    layouts = dict.fromkeys(("dst_layout", "lhs_layout", "rhs_layout"), Layout((0, 5)))
    backend.broadcast_binary(empty, empty, empty, kind="add", **layouts)
    backend.to_dtype(backend.alloc_uninit(int64, count=0), empty, count=0)
    backend.softmax(empty, empty, rows=0, cols=5)
    backend.bin_assign(x, x, kind="add", count=5)
    require(backend.to_numpy(empty).shape == (0,), "the result is not empty")
    require(backend.to_numpy(x).tolist() == [4] * 5, "the next op went wrong")


def _hazard_empty_but_mismatched(backend: Backend[Any], dtype: DType, random: data.Random) -> None:
    """(0, 3) @ (4, 2) is an error, though there is nothing to compute."""
    empty, rhs = backend.alloc_uninit(dtype, count=0), backend.cst(dtype, value=1, count=8)
    with require_error(ValueError, "(0, 3) @ (4, 2)"):
        backend.gemm(empty, empty, rhs, plan=Gemm(Layout((1, 0, 3)), Layout((1, 4, 2))))


def _others() -> Iterator[Case]:
    yield scenario("softmax", float32, _hazard_empty_work)
    yield scenario("gemm", float32, _hazard_empty_but_mismatched)
    x, literal = _floats(-30, -12, 1, 12, 30), Literal([0, 0, 0.841192, 12, 30], 1e-6)
    yield call("unary", float32, "hazard-fast-tanh", out(float32, 5), x, kind="gelu_tanh", count=5, literal=literal)
    packed = Literal(list(bytes.fromhex("0040809191a2a2b3b3c4c4d5d5e6e6f7f7f8")))
    ramp = out(uint8, 18), _floats(*range(-16, 16))
    yield call("quantize", float32, "q4_0,known-answer", *ramp, format="q4_0", count=32, literal=packed)
    yield scenario("quantize", float32, _hazard_tiny_block)
    yield call(
        "copy_strided",
        float32,
        "hazard-overrun",
        Buffer(float32, 8, ARANGE),
        _floats(*range(10, 30)),
        dst_layout=Layout((2,), None, 3),
        src_layout=Layout((2,), None, 1),
        literal=Literal([0, 1, 2, 11, 12, 5, 6, 7]),
    )


def cases() -> Iterator[Case]:
    for group in (_products, _convolutions, _rows, _reductions, _indexing, _others):
        yield from group()
