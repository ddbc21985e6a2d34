"""A plugin for xnpy 0.1.0. It must never be edited, as it shows that such plugins keep working.

It is what `xnpy new-backend` wrote then, with overrides that rely on what that release promised them.
"""

import math
from collections.abc import Callable
from typing import Final, final

import numpy as np
from typing_extensions import override

from xnpy.plugin import (
    ArgReduceKind,
    Array,
    Attention,
    Backend,
    BinaryKind,
    CompareKind,
    DType,
    Gemm,
    Layout,
    QuantFormat,
    ReduceKind,
    Scalar,
    Storage,
    UnaryKind,
    cast,
    checked_ids,
    strided,
    widen,
)

__all__ = ["FirstReleaseBackend", "FirstReleaseStorage"]


@final
class FirstReleaseStorage(Storage):
    """A contiguous 1-D array."""

    __slots__ = ("array",)

    def __init__(self, owner: "FirstReleaseBackend", dtype: DType, array: Array) -> None:
        super().__init__(owner, dtype, array.size, space="host", byte_offset=array.ctypes.data)
        self.array = array

    def dense(self, *shape: int) -> Array:
        return self.array[: math.prod(shape)].reshape(shape)

    def strided(self, layout: Layout) -> Array:
        return strided(self.array, layout)


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, x.tolist()), np.float64, x.size)


def _divide(lhs: Array, rhs: Array) -> Array:
    if lhs.dtype.kind == "f":
        return np.asarray(lhs / rhs)
    # NumPy's // rounds down, and gives 0 for x // 0. Without the remainder it truncates.
    return np.asarray((lhs - np.fmod(lhs, rhs)) // rhs)


_UNARY: Final[dict[UnaryKind, Callable[[Array], Array]]] = {
    "cos": np.cos, "sin": np.sin, "sqrt": np.sqrt, "exp": np.exp, "log": np.log, "erf": _erf, "tanh": np.tanh,
    "floor": np.floor,
}  # fmt: skip
_BINARY: Final[dict[BinaryKind | CompareKind, Callable[[Array, Array], Array]]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": _divide, "maximum": np.maximum, "minimum": np.minimum,
    "eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "gt": np.greater, "ge": np.greater_equal,
}  # fmt: skip

# Overflow and NaN are results here, not accidents.
_quiet: Final = np.errstate(all="ignore")


@final
class FirstReleaseBackend(Backend[FirstReleaseStorage]):
    """A slow, plain backend on the host."""

    dtypes = frozenset(
        {
            DType.bool,
            DType.uint8,
            DType.int32,
            DType.uint32,
            DType.int64,
            DType.float16,
            DType.bfloat16,
            DType.float32,
            DType.float64,
        }
    )

    quantized_formats = frozenset({"q4_0", "q8_0"})

    @property
    @override
    def name(self) -> str:
        return "first-release"

    @override
    def synchronize(self) -> None:
        """Nothing is ever queued."""

    @override
    def alloc_uninit(self, dtype: DType, /, *, count: int) -> FirstReleaseStorage:
        return FirstReleaseStorage(self, dtype, np.empty(count, dtype.numpy))

    @override
    def slice(self, storage: FirstReleaseStorage, /, *, offset: int, count: int) -> FirstReleaseStorage:
        return FirstReleaseStorage(self, storage.dtype, storage.array[offset : offset + count])

    @override
    def upload(self, dst: FirstReleaseStorage, array: Array, /) -> None:
        dst.array[: array.size] = array

    @override
    def to_numpy(self, src: FirstReleaseStorage, /) -> Array:
        return src.array.copy()

    @override
    def fill(self, dst: FirstReleaseStorage, /, *, value: Scalar, count: int) -> None:
        dst.array[:count] = value

    @override
    def to_dtype(self, dst: FirstReleaseStorage, src: FirstReleaseStorage, /, *, count: int) -> None:
        dst.array[:count] = cast(src.array[:count], dst.dtype)

    @override
    def copy_strided(
        self, dst: FirstReleaseStorage, src: FirstReleaseStorage, /, *, dst_layout: Layout, src_layout: Layout
    ) -> None:
        dst.strided(dst_layout)[...] = src.strided(src_layout)

    @override
    @_quiet
    def unary(
        self,
        dst: FirstReleaseStorage,
        src: FirstReleaseStorage,
        /,
        *,
        kind: UnaryKind,
        count: int,
        parameter: float = 0.0,
    ) -> None:
        x = widen(src.array[:count])
        # An array of exponents keeps NumPy from turning x ** 0.5 into sqrt, which differs at -inf.
        result = np.power(x, np.full_like(x, parameter)) if kind == "pow" else _UNARY[kind](x)
        dst.array[:count] = cast(result, dst.dtype)

    @override
    @_quiet
    def broadcast_binary(
        self,
        dst: FirstReleaseStorage,
        lhs: FirstReleaseStorage,
        rhs: FirstReleaseStorage,
        /,
        *,
        kind: BinaryKind,
        dst_layout: Layout,
        lhs_layout: Layout,
        rhs_layout: Layout,
    ) -> None:
        result = _BINARY[kind](widen(lhs.strided(lhs_layout)), widen(rhs.strided(rhs_layout)))
        dst.strided(dst_layout)[...] = cast(np.asarray(result), dst.dtype)

    @override
    @_quiet
    def compare(
        self,
        dst: FirstReleaseStorage,
        lhs: FirstReleaseStorage,
        rhs: FirstReleaseStorage,
        /,
        *,
        kind: CompareKind,
        dst_layout: Layout,
        lhs_layout: Layout,
        rhs_layout: Layout,
    ) -> None:
        dst.strided(dst_layout)[...] = _BINARY[kind](widen(lhs.strided(lhs_layout)), widen(rhs.strided(rhs_layout)))

    @override
    def where(
        self,
        dst: FirstReleaseStorage,
        condition: FirstReleaseStorage,
        on_true: FirstReleaseStorage,
        on_false: FirstReleaseStorage,
        /,
        *,
        dst_layout: Layout,
        condition_layout: Layout,
        true_layout: Layout,
        false_layout: Layout,
    ) -> None:
        chosen = np.where(
            condition.strided(condition_layout), on_true.strided(true_layout), on_false.strided(false_layout)
        )
        dst.strided(dst_layout)[...] = chosen

    @override
    def gather(
        self,
        dst: FirstReleaseStorage,
        src: FirstReleaseStorage,
        ids: FirstReleaseStorage,
        /,
        *,
        outer: int,
        dim: int,
        inner: int,
        id_count: int,
    ) -> None:
        rows = checked_ids("gather", ids.dense(outer, id_count, inner), dim)
        dst.dense(outer, id_count, inner)[...] = np.take_along_axis(src.dense(outer, dim, inner), rows, axis=1)

    @override
    def scatter_set(
        self,
        dst: FirstReleaseStorage,
        src: FirstReleaseStorage,
        ids: FirstReleaseStorage,
        /,
        *,
        outer: int,
        dim: int,
        inner: int,
        id_count: int,
    ) -> None:
        rows = checked_ids("scatter_set", ids.dense(outer, id_count, inner), dim)
        np.put_along_axis(dst.dense(outer, dim, inner), rows, src.dense(outer, id_count, inner), axis=1)

    @override
    @_quiet
    def gemm(
        self, dst: FirstReleaseStorage, lhs: FirstReleaseStorage, rhs: FirstReleaseStorage, /, *, plan: Gemm
    ) -> None:
        product = widen(lhs.strided(plan.lhs)) @ widen(rhs.strided(plan.rhs))
        dst.strided(plan.dst)[...] = cast(product, dst.dtype)

    @override
    @_quiet
    def reduce(
        self,
        dst: FirstReleaseStorage,
        src: FirstReleaseStorage,
        /,
        *,
        kind: ReduceKind,
        outer: int,
        dim: int,
        inner: int,
    ) -> None:
        x = widen(src.dense(outer, dim, inner))
        if kind == "sum":
            # NumPy sums pairwise only along a contiguous last axis.
            result = np.ascontiguousarray(x.swapaxes(1, 2)).sum(axis=2, dtype=dst.dtype.compute.numpy)
        else:
            result = x.max(axis=1) if kind == "max" else x.min(axis=1)
        dst.dense(outer, inner)[...] = cast(result, dst.dtype)

    @override
    def arg_reduce(
        self,
        dst: FirstReleaseStorage,
        src: FirstReleaseStorage,
        /,
        *,
        kind: ArgReduceKind,
        outer: int,
        dim: int,
        inner: int,
    ) -> None:
        x = widen(src.dense(outer, dim, inner))
        dst.dense(outer, inner)[...] = x.argmax(axis=1) if kind == "max" else x.argmin(axis=1)

    @override
    @_quiet
    def softmax(self, dst: FirstReleaseStorage, src: FirstReleaseStorage, /, *, rows: int, cols: int) -> None:
        if dst.dtype is not DType.float32:
            return super().softmax(dst, src, rows=rows, cols=cols)
        x = src.dense(rows, cols)
        weights = np.exp(x - x.max(axis=1, keepdims=True))
        np.divide(weights, weights.sum(axis=1, keepdims=True), out=dst.dense(rows, cols))

    @override
    @_quiet
    def rms_norm(
        self,
        dst: FirstReleaseStorage,
        src: FirstReleaseStorage,
        weight: FirstReleaseStorage,
        /,
        *,
        rows: int,
        cols: int,
        eps: float,
    ) -> None:
        # Like a kernel, this reads every operand as dst's dtype.
        x, gain = widen(src.dense(rows, cols)), widen(weight.array.view(dst.dtype.numpy)[:cols])
        dst.dense(rows, cols)[...] = cast(x / np.sqrt((x * x).mean(axis=1, keepdims=True) + eps) * gain, dst.dtype)

    @override
    @_quiet
    def attention(
        self,
        dst: FirstReleaseStorage,
        q: FirstReleaseStorage,
        k: FirstReleaseStorage,
        v: FirstReleaseStorage,
        mask: FirstReleaseStorage | None = None,
        kv_len: FirstReleaseStorage | None = None,
        /,
        *,
        plan: Attention,
    ) -> None:
        if (
            mask is not None
            or kv_len is not None
            or plan.k.shape[1] != plan.q.shape[1]
            or plan.q.shape[2] > plan.k.shape[2]
        ):
            return super().attention(dst, q, k, v, mask, kv_len, plan=plan)
        scores = widen(q.strided(plan.q)) @ widen(k.strided(plan.k)).swapaxes(2, 3) * plan.scale
        if plan.causal:
            queries, keys = scores.shape[2:]
            scores = np.where(np.tri(queries, keys, keys - queries, dtype=bool), scores, -np.inf)
        weights = np.exp(scores - scores.max(axis=3, keepdims=True))
        result = weights / weights.sum(axis=3, keepdims=True) @ widen(v.strided(plan.v))
        # The result is dense.
        dst.dense(*result.shape)[...] = cast(result, dst.dtype)

    @override
    @_quiet
    def dequantize(
        self, dst: FirstReleaseStorage, src: FirstReleaseStorage, /, *, format: QuantFormat, count: int
    ) -> None:
        blocks = src.dense(count // 32, 18 if format == "q4_0" else 34)
        scales, body = blocks[:, :2].copy().view("<f2").astype(np.float32), blocks[:, 2:]
        codes = np.hstack([body & 15, body >> 4]).astype(np.int8) - 8 if format == "q4_0" else body.view(np.int8)
        dst.array[:count] = cast((scales * codes).ravel(), dst.dtype)
