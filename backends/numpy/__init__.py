"""The abstract members in plain NumPy and nothing else: the whole job of a backend, and the proof of the defaults."""

import math
from collections.abc import Callable
from typing import Final, final

import numpy as np
from typing_extensions import override

from xnpy.core import dtypes, host
from xnpy.core.backend import Backend
from xnpy.core.dtypes import Array, DType, Scalar
from xnpy.core.kinds import ArgReduceKind, BinaryKind, CompareKind, ReduceKind, UnaryKind
from xnpy.core.layout import Layout
from xnpy.core.plans import Gemm
from xnpy.core.storage import Storage

__all__ = ["NumpyBackend", "NumpyStorage"]


@final
class NumpyStorage(Storage):
    """A contiguous 1-D array."""

    __slots__ = ("array",)

    def __init__(self, owner: "NumpyBackend", dtype: DType, array: Array) -> None:
        super().__init__(owner, dtype, array.size, space="host", byte_offset=array.ctypes.data)
        self.array = array

    def dense(self, *shape: int) -> Array:
        return self.array[: math.prod(shape)].reshape(shape)

    def strided(self, layout: Layout) -> Array:
        return host.strided(self.array, layout)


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
class NumpyBackend(Backend[NumpyStorage]):
    """A slow, plain backend on the host."""

    dtypes = dtypes.ALL

    @property
    @override
    def name(self) -> str:
        return "numpy"

    @override
    def synchronize(self) -> None:
        """Nothing is ever queued."""

    @override
    def alloc_uninit(self, dtype: DType, /, *, count: int) -> NumpyStorage:
        return NumpyStorage(self, dtype, np.empty(count, dtype.numpy))

    @override
    def slice(self, storage: NumpyStorage, /, *, offset: int, count: int) -> NumpyStorage:
        return NumpyStorage(self, storage.dtype, storage.array[offset : offset + count])

    @override
    def upload(self, dst: NumpyStorage, array: Array, /) -> None:
        dst.array[: array.size] = array

    @override
    def to_numpy(self, src: NumpyStorage, /) -> Array:
        return src.array.copy()

    @override
    def fill(self, dst: NumpyStorage, /, *, value: Scalar, count: int) -> None:
        dst.array[:count] = value

    @override
    def to_dtype(self, dst: NumpyStorage, src: NumpyStorage, /, *, count: int) -> None:
        dst.array[:count] = host.cast(src.array[:count], dst.dtype)

    @override
    def copy_strided(self, dst: NumpyStorage, src: NumpyStorage, /, *, dst_layout: Layout, src_layout: Layout) -> None:
        dst.strided(dst_layout)[...] = src.strided(src_layout)

    @override
    @_quiet
    def unary(
        self, dst: NumpyStorage, src: NumpyStorage, /, *, kind: UnaryKind, count: int, parameter: float = 0.0
    ) -> None:
        x = host.widen(src.array[:count])
        # An array of exponents keeps NumPy from turning x ** 0.5 into sqrt, which differs at -inf.
        result = np.power(x, np.full_like(x, parameter)) if kind == "pow" else _UNARY[kind](x)
        dst.array[:count] = host.cast(result, dst.dtype)

    @override
    @_quiet
    def broadcast_binary(
        self,
        dst: NumpyStorage,
        lhs: NumpyStorage,
        rhs: NumpyStorage,
        /,
        *,
        kind: BinaryKind,
        dst_layout: Layout,
        lhs_layout: Layout,
        rhs_layout: Layout,
    ) -> None:
        result = _BINARY[kind](host.widen(lhs.strided(lhs_layout)), host.widen(rhs.strided(rhs_layout)))
        dst.strided(dst_layout)[...] = host.cast(np.asarray(result), dst.dtype)

    @override
    @_quiet
    def compare(
        self,
        dst: NumpyStorage,
        lhs: NumpyStorage,
        rhs: NumpyStorage,
        /,
        *,
        kind: CompareKind,
        dst_layout: Layout,
        lhs_layout: Layout,
        rhs_layout: Layout,
    ) -> None:
        dst.strided(dst_layout)[...] = _BINARY[kind](
            host.widen(lhs.strided(lhs_layout)), host.widen(rhs.strided(rhs_layout))
        )

    @override
    def where(
        self,
        dst: NumpyStorage,
        condition: NumpyStorage,
        on_true: NumpyStorage,
        on_false: NumpyStorage,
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
        dst: NumpyStorage,
        src: NumpyStorage,
        ids: NumpyStorage,
        /,
        *,
        outer: int,
        dim: int,
        inner: int,
        id_count: int,
    ) -> None:
        rows = host.checked_ids("gather", ids.dense(outer, id_count, inner), dim)
        dst.dense(outer, id_count, inner)[...] = np.take_along_axis(src.dense(outer, dim, inner), rows, axis=1)

    @override
    def scatter_set(
        self,
        dst: NumpyStorage,
        src: NumpyStorage,
        ids: NumpyStorage,
        /,
        *,
        outer: int,
        dim: int,
        inner: int,
        id_count: int,
    ) -> None:
        rows = host.checked_ids("scatter_set", ids.dense(outer, id_count, inner), dim)
        np.put_along_axis(dst.dense(outer, dim, inner), rows, src.dense(outer, id_count, inner), axis=1)

    @override
    @_quiet
    def gemm(self, dst: NumpyStorage, lhs: NumpyStorage, rhs: NumpyStorage, /, *, plan: Gemm) -> None:
        product = host.widen(lhs.strided(plan.lhs)) @ host.widen(rhs.strided(plan.rhs))
        dst.strided(plan.dst)[...] = host.cast(product, dst.dtype)

    @override
    @_quiet
    def reduce(
        self, dst: NumpyStorage, src: NumpyStorage, /, *, kind: ReduceKind, outer: int, dim: int, inner: int
    ) -> None:
        x = host.widen(src.dense(outer, dim, inner))
        if kind == "sum":
            # NumPy sums pairwise only along a contiguous last axis.
            result = np.ascontiguousarray(x.swapaxes(1, 2)).sum(axis=2, dtype=dst.dtype.compute.numpy)
        else:
            result = x.max(axis=1) if kind == "max" else x.min(axis=1)
        dst.dense(outer, inner)[...] = host.cast(result, dst.dtype)

    @override
    def arg_reduce(
        self, dst: NumpyStorage, src: NumpyStorage, /, *, kind: ArgReduceKind, outer: int, dim: int, inner: int
    ) -> None:
        x = host.widen(src.dense(outer, dim, inner))
        dst.dense(outer, inner)[...] = x.argmax(axis=1) if kind == "max" else x.argmin(axis=1)
