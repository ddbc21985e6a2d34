"""What `xnpy bench` times: a typical call of each op, as data."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Final, Literal

import numpy as np

from xnpy.conformance import data
from xnpy.conformance.cases import formulas
from xnpy.core import host
from xnpy.core.dtypes import Array, DType, bool_, float8_e4m3fn, float32, int8, int64, uint8
from xnpy.core.formats import PACKABLE_FORMATS, QUANT_FORMATS, QuantFormat, packed_bytes
from xnpy.core.kinds import UNARY_KINDS
from xnpy.core.layout import Layout
from xnpy.core.plans import (
    Assembly,
    Attention,
    Conv,
    ConvTranspose,
    ExpertGemm,
    ExtendedAttention,
    Gemm,
    Indexing,
    Pool,
    Rope,
    RopeCache,
    ScaledGemm,
)
from xnpy.core.programs.plans import FusedProduct, ProgramPlan

_COLS: Final = 1024
_CHANNELS: Final = 32
_HEADS, _HEAD_DIM = 8, 64
_PATTERN_LENGTH: Final = 65521
"""Drawing every float would take longer than most ops, so the values repeat after this many, which is a prime."""

SIZE_STEP: Final = 4 * _COLS
"""Sizes are multiples of this, so that every shape below divides them."""


@dataclass(frozen=True)
class Operand:
    """A buffer of `count` elements, each of which the op must read or write `passes` times."""

    dtype: DType
    count: int
    contents: Literal["values", "ids", "rising", "unset"] | QuantFormat = "values"
    below: int = 0
    """The bound of "ids" and of "rising" values."""
    passes: int = 1
    on_host: bool = False

    def array(self) -> Array:
        generator = np.random.default_rng(0)
        if self.contents == "ids":
            return generator.integers(self.below, size=self.count).astype(self.dtype.numpy)
        if self.contents == "rising":
            return host.cast(np.linspace(0, self.below, self.count, endpoint=False), self.dtype)
        if self.contents == "values" or self.contents == "unset":
            # Near 1, where no op meets a NaN or a subnormal, which can be far slower.
            values = generator.uniform(0.5, 1.5, _PATTERN_LENGTH)
            return np.resize(host.cast(values, self.dtype), self.count)
        return data.blocks(self.contents, data.values(0.01)).draw(generator, self.dtype, self.count)


@dataclass(frozen=True)
class Workload:
    """One call. Its id is the op's name, then the variant if there are several."""

    id: str
    shape: str
    operands: tuple[Operand, ...]
    options: Mapping[str, object]
    flops: int

    @property
    def op(self) -> str:
        return self.id.partition("/")[0]

    @property
    def bytes(self) -> int:
        """The least traffic that does the job, whatever the backend really moves."""
        return sum(operand.count * operand.dtype.itemsize * operand.passes for operand in self.operands)


def _call(id: str, shape: tuple[int, ...], /, *operands: Operand, flops: int = 0, **options: object) -> Workload:
    return Workload(id, "x".join(map(str, shape)), operands, options, flops)


def _result(dtype: DType, count: int) -> Operand:
    return Operand(dtype, count, "unset")


def workloads(dtype: DType, size: int) -> list[Workload]:
    """Every op on floats of `dtype`, with about `size` elements in its main operand."""
    families = (_copies, _elementwise, _indexing, _products, _transformer, _serving, _reductions, _spatial, _programs)
    return [workload for family in families for workload in family(dtype, size)]


def _copies(dtype: DType, size: int) -> Iterator[Workload]:
    dst, src, rows = _result(dtype, size), Operand(dtype, size), size // _COLS
    flat, matrix = (size,), (rows, _COLS)
    yield _call("copy", flat, dst, src, count=size)
    yield _call("upload", flat, dst, replace(src, on_host=True))
    yield _call("to_numpy", flat, replace(src, passes=2))
    yield _call("fill", flat, dst, value=1.0, count=size)
    for other in (int64 if dtype is float32 else float32, int8, float8_e4m3fn):
        yield _call(f"to_dtype/{other}", flat, _result(other, size), src, count=size)
    for other in (int8, float8_e4m3fn):
        yield _call(f"to_dtype/from-{other}", flat, dst, Operand(other, size), count=size)
    heads = Layout((rows, _COLS // _HEAD_DIM, _HEAD_DIM)).permute((1, 0, 2))
    yield _call("copy_strided", heads.shape, dst, src, dst_layout=Layout(heads.shape), src_layout=heads)
    yield _call("transpose", matrix, dst, src, shape=matrix, first_axis=0, second_axis=1)
    spaced = _result(dtype, rows * (_COLS + 16))
    yield _call("copy2d", matrix, spaced, src, rows=rows, cols=_COLS, dst_stride=_COLS + 16, src_stride=_COLS)
    part = Layout((rows, _COLS // 4))
    joined = Assembly(Layout(matrix), [((0, left), part) for left in range(0, _COLS, _COLS // 4)])
    yield _call("assemble", matrix, dst, *[Operand(dtype, part.size)] * 4, plan=joined)
    yield _call("rand_uniform", flat, dst, count=size, lo=0.0, up=1.0, seed=0)
    yield _call("randn", flat, dst, count=size, mean=0.0, std=1.0, seed=0)


def _elementwise(dtype: DType, size: int) -> Iterator[Workload]:
    dst, src, updated = _result(dtype, size), Operand(dtype, size), Operand(dtype, size, passes=2)
    flat, matrix = (size,), (size // _COLS, _COLS)
    for kind in UNARY_KINDS:
        yield _call(f"unary/{kind}", flat, dst, src, kind=kind, count=size, parameter=1.5)
    yield _call("inplace_unary/tanh", flat, updated, kind="tanh", count=size)
    yield _call("binary/add", flat, dst, src, src, kind="add", count=size)
    yield _call("bin_assign/add", flat, updated, src, kind="add", count=size)
    yield _call("scale_add", flat, dst, src, scale=2.0, add=1.0, count=size)
    whole, row, mask = Layout(matrix), Operand(dtype, _COLS), Operand(bool_, size, "ids", below=2)
    for id, result in (("broadcast_binary/mul", dst), ("compare/lt", _result(bool_, size))):
        operands, kind_name, one_row = (result, src, row), id.partition("/")[2], Layout(matrix, (0, 1))
        yield _call(id, matrix, *operands, kind=kind_name, dst_layout=whole, lhs_layout=whole, rhs_layout=one_row)
    layouts = dict.fromkeys(("dst_layout", "condition_layout", "true_layout", "false_layout"), whole)
    yield _call("where", matrix, dst, mask, src, src, flops=0, **layouts)


def _indexing(dtype: DType, size: int) -> Iterator[Workload]:
    dst, src, updated = _result(dtype, size), Operand(dtype, size), Operand(dtype, size, passes=2)
    rows = size // _COLS
    for op, target in (("index_select", dst), ("index_add", updated)):
        ids = Operand(int64, rows, "ids", below=rows)
        yield _call(op, (rows, _COLS), target, src, ids, outer=1, dim=rows, inner=_COLS, id_count=rows)
    for op, target in (("gather", dst), ("scatter_set", dst), ("scatter_add", updated)):
        ids = Operand(int64, size, "ids", below=_COLS)
        yield _call(op, (rows, _COLS), target, src, ids, outer=rows, dim=_COLS, inner=1, id_count=_COLS)
    # Rows of a table that has gaps between them.
    table, ids = Layout((rows, _COLS), (_COLS + 16, 1)), Operand(int64, rows, "ids", below=rows)
    plan, spaced = Indexing(table, Layout(table.shape), Layout((rows, 1)), axis=0), Operand(dtype, table.stop)
    yield _call("gather_strided", table.shape, dst, spaced, ids, plan=plan)
    yield _call("scatter_strided", table.shape, _result(dtype, table.stop), src, ids, plan=plan)


def _products(dtype: DType, size: int) -> Iterator[Workload]:
    n, k = size // _COLS, _COLS
    row_counts = {"matrix": min(n, 512), "vector": 1}
    for variant, m in row_counts.items():
        plan = Gemm(Layout((1, m, k)), Layout((1, n, k)).permute((0, 2, 1)))
        operands = _result(dtype, m * n), Operand(dtype, m * k), Operand(dtype, size)
        yield _call(f"gemm/{variant}", (m, n, k), *operands, flops=2 * m * size, plan=plan)
        scaled = *operands[:2], Operand(int8, size), Operand(float32, n)
        yield _call(
            f"scaled_gemm/{variant}", (m, n, k), *scaled, flops=2 * m * size, plan=ScaledGemm(m, n, k, block=(1, k))
        )
    for format in QUANT_FORMATS:
        packed = Operand(uint8, packed_bytes(format, size), format)
        if format in PACKABLE_FORMATS:
            yield _call(f"quantize/{format}", (size,), packed, Operand(dtype, size), format=format, count=size)
        yield _call(f"dequantize/{format}", (size,), _result(dtype, size), packed, format=format, count=size)
        for variant, m in row_counts.items():
            id, operands = f"quantized_gemm/{format}/{variant}", (_result(dtype, m * n), Operand(dtype, m * k), packed)
            yield _call(id, (m, n, k), *operands, flops=2 * m * size, format=format, m=m, n=n, k=k)


def _transformer(dtype: DType, size: int) -> Iterator[Workload]:
    dst, src, row, rows = _result(dtype, size), Operand(dtype, size), Operand(dtype, _COLS), size // _COLS
    yield _call("softmax", (rows, _COLS), dst, src, rows=rows, cols=_COLS)
    yield _call("rms_norm", (rows, _COLS), dst, src, row, rows=rows, cols=_COLS, eps=1e-5)
    yield _call("layer_norm", (rows, _COLS), dst, src, row, row, rows=rows, cols=_COLS, eps=1e-5)
    steps = size // (_HEADS * _HEAD_DIM)
    rope = Rope((1, _HEADS, steps, _HEAD_DIM), table_rows=steps)
    table = Operand(dtype, rope.table_size)
    for op in ("rope", "rope_i"):
        yield _call(op, rope.shape, dst, src, table, table, plan=rope)
    yield _call("add_rms_norm", (rows, _COLS), dst, dst, src, src, row, rows=rows, cols=_COLS, eps=1e-5)
    sizes = {"rows": rows, "cols": _COLS, "gate_stride": _COLS, "up_stride": _COLS}
    yield _call("gated_activation/silu", (rows, _COLS), dst, src, src, kind="silu", flops=0, **sizes)
    cached = RopeCache(*[Layout(rope.shape)] * 3, capacity=steps, table_rows=steps)
    yield _call("rope_and_cache", rope.shape, dst, dst, dst, src, src, src, table, table, plan=cached)
    # `size` counts the scores of the prompt, and the elements of the keys that the one step attends to.
    prompt = math.isqrt(size // _HEADS)
    scores = Operand(dtype, _HEADS * prompt * prompt)
    yield _call("apply_causality_mask", (_HEADS, prompt, prompt), scores, batch=_HEADS, queries=prompt, keys=prompt)
    for variant, queries, keys in (("prompt", prompt, prompt), ("step", 1, steps)):
        q, kv = Layout((1, _HEADS, queries, _HEAD_DIM)), Layout((1, _HEADS, keys, _HEAD_DIM))
        operands = _result(dtype, q.size), Operand(dtype, q.size), Operand(dtype, kv.size), Operand(dtype, kv.size)
        shape, plan = (_HEADS, queries, keys, _HEAD_DIM), Attention(q, kv, kv, causal=True)
        yield _call(f"attention/{variant}", shape, *operands, flops=4 * math.prod(shape), plan=plan)


def _serving(dtype: DType, size: int) -> Iterator[Workload]:
    steps, src = size // (_HEADS * _HEAD_DIM), Operand(dtype, size)
    q, kv = Layout((1, _HEADS, 1, _HEAD_DIM)), Layout((1, _HEADS, steps, _HEAD_DIM))
    shape, capped = (_HEADS, 1, steps, _HEAD_DIM), ExtendedAttention(q, kv, kv, softcap=50.0)
    operands = _result(dtype, q.size), Operand(dtype, q.size), src, src
    yield _call("extended_attention/step", shape, *operands, flops=4 * size, plan=capped)
    # One token, which uses each expert once.
    experts, rows = 4, size // _COLS
    plan = ExpertGemm((1, _COLS), (1, experts), Layout((experts, rows // experts, _COLS)))
    operands = _result(dtype, rows), Operand(dtype, _COLS), src, Operand(int64, experts, "rising", experts)
    yield _call("expert_gemm/vector", plan.weight.shape, *operands, flops=2 * size, plan=plan)
    rows, cols = size // SIZE_STEP, SIZE_STEP
    yield _call("sample", (rows, cols), _result(int64, rows), src, rows=rows, cols=cols, seed=0, top_k=50, top_p=0.9)


def _reductions(dtype: DType, size: int) -> Iterator[Workload]:
    src, rows, k = Operand(dtype, size), size // _COLS, 8
    matrix, values, positions = (rows, _COLS), _result(dtype, rows), _result(int64, rows)
    yield _call("reduce/columns", matrix, _result(dtype, _COLS), src, kind="sum", outer=1, dim=rows, inner=_COLS)
    yield _call("arg_reduce/columns", matrix, _result(int64, _COLS), src, kind="max", outer=1, dim=rows, inner=_COLS)
    for op in (
        "reduce_sum",
        "reduce_max",
        "reduce_min",
        "reduce_mean",
        "reduce_prod",
        "reduce_argmax",
        "reduce_argmin",
    ):
        yield _call(op, matrix, positions if "arg" in op else values, src, outer=rows, dim=_COLS, inner=1)
    for op in ("cumulative_sum", "cumulative_prod"):
        yield _call(op, matrix, _result(dtype, size), src, outer=rows, dim=_COLS, inner=1)
    yield _call(
        "nonzero", matrix, _result(int64, size // 2), Operand(bool_, size, "ids", 2), count=size, found=size // 2
    )
    yield _call(
        "search_sorted", matrix, _result(int64, size), Operand(dtype, _COLS, "rising", 2), src, dim=_COLS, count=size
    )
    best = _result(dtype, rows * k), _result(int64, rows * k)
    yield _call("top_k", matrix, *best, src, outer=rows, dim=_COLS, inner=1, k=k)
    yield _call("sort", matrix, _result(dtype, size), _result(int64, size), src, outer=rows, dim=_COLS, inner=1)


def _spatial(dtype: DType, size: int) -> Iterator[Workload]:
    length = size // _CHANNELS
    side = math.isqrt(length)
    signal, image = Layout((1, _CHANNELS, length)), Layout((1, _CHANNELS, side, side))
    for rank, x in enumerate((signal, image), 1):
        weight = Layout((_CHANNELS, _CHANNELS, *[3] * rank))
        plans = {"conv": Conv(x, weight, padding=1), "conv_transpose": ConvTranspose(x, weight, padding=1)}
        for family, plan in plans.items():
            operands = _result(dtype, plan.dst.size), Operand(dtype, x.size), Operand(dtype, weight.size)
            yield _call(f"{family}{rank}d", x.shape, *operands, flops=2 * x.size * weight.size // _CHANNELS, plan=plan)
    pool = Pool(image.shape, 2)
    for op in ("avg_pool2d", "max_pool2d"):
        yield _call(op, image.shape, _result(dtype, pool.dst.size), Operand(dtype, image.size), plan=pool)
    buffers = _result(dtype, size), Operand(dtype, size // 2)
    yield _call("upsample_nearest1d", signal.shape, *buffers, rows=_CHANNELS, width=length // 2, dst_width=length)
    buffers, half = (_result(dtype, image.size), Operand(dtype, image.size // 4)), side // 2
    extents = {"planes": _CHANNELS, "height": half, "width": half, "dst_height": side, "dst_width": side}
    yield _call("upsample_nearest2d", image.shape, *buffers, flops=0, **extents)
    tables = Operand(int64, side, "rising", half), Operand(dtype.compute, 2 * side)
    buffers = _result(dtype, image.size), Operand(dtype, image.size // 2)
    extents = {"outer": _CHANNELS, "dim": half, "inner": side, "size": side, "taps": 2}
    yield _call("resample", image.shape, *buffers, *tables, flops=0, **extents)


def _programs(dtype: DType, size: int) -> Iterator[Workload]:
    dst, src, row, rows = _result(dtype, size), Operand(dtype, size), Operand(dtype, _COLS), size // _COLS
    whole, vector = Layout((rows, _COLS)), Layout((_COLS,))
    plan = ProgramPlan(formulas.gated(dtype).program, whole.shape, [whole] * 3)
    yield _call("run_program/elements", whole.shape, dst, src, src, plan=plan)
    plan = ProgramPlan(formulas.rms_norm(dtype).program, whole.shape, [whole, whole, vector], (_COLS, 1e-5), row_axes=1)
    yield _call("run_program/rows", whole.shape, dst, src, row, plan=plan)
    for variant, m in (("matrix", min(rows, 512)), ("vector", 1)):
        product = Gemm(Layout((1, m, _COLS)), Layout((1, rows, _COLS)).permute((0, 2, 1)))
        layouts = product.dst, product.dst, Layout((rows,))
        fused = FusedProduct(
            product, ProgramPlan(formulas.bias_activation(dtype, "relu").program, product.dst.shape, layouts)
        )
        operands = _result(dtype, m * rows), Operand(dtype, m * _COLS), src, Operand(dtype, rows)
        yield _call(f"fused_product/{variant}", (m, rows, _COLS), *operands, flops=2 * m * size, plan=fused)
