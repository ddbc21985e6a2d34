"""The ops that run along one axis."""

import math
from typing import Any, Final

from xnpy.core.dtypes import COMPUTABLE, FLOATS, UNSIGNED, DType, int64, uint64
from xnpy.core.errors import ArgumentError
from xnpy.core.layout import Layout, dense
from xnpy.core.op import Op
from xnpy.core.rules.checks import not_empty, separate, source, target
from xnpy.core.scalars import as_int
from xnpy.core.storage import AnyBackend, Storage, spans_meet

# A sum of integers wraps at 64 bits, so it has the same bits as int64 and as uint64.
_SUMS: Final = {dtype: (int64, uint64) if dtype in UNSIGNED else (dtype.summed,) for dtype in DType}
_OF_NOTHING: Final = {"sum": 0, "prod": 1, "mean": math.nan}


def _reduce(
    op: str, backend: AnyBackend, dst: Storage, src: Storage, kind: str, outer: int, dim: int, inner: int
) -> bool:
    results = outer * inner
    dtype = source(op, "src", backend, src, FLOATS if kind == "mean" else COMPUTABLE, results * dim)
    gives_positions = op in ("arg_reduce", "reduce_argmax", "reduce_argmin")
    written = (int64,) if gives_positions else _SUMS[dtype] if kind in ("sum", "prod") else (dtype,)
    target(op, "dst", backend, dst, written, results)
    separate(op, "src", backend, src, COMPUTABLE, results * dim, dst, results)
    if dim == 0:
        if kind not in _OF_NOTHING:
            not_empty(op, "dim", (dim,))
        backend.fill(dst, value=_OF_NOTHING[kind], count=results)
    return results * dim > 0


def _reduce_layouts(outer: int, dim: int, inner: int) -> list[Layout]:
    return [dense((outer, 1, inner)), dense((outer, dim, inner))]


def _of_kind(kind: str, **facts: Any) -> Op:
    def rule(op: str, backend: AnyBackend, dst: Storage, src: Storage, outer: int, dim: int, inner: int) -> bool:
        return _reduce(op, backend, dst, src, kind, outer, dim, inner)

    return Op(f"reduce_{kind}", rule, _reduce_layouts, **facts)


def _cumulative(op: str, backend: AnyBackend, dst: Storage, src: Storage, outer: int, dim: int, inner: int) -> bool:
    count = outer * dim * inner
    target(op, "dst", backend, dst, _SUMS[source(op, "src", backend, src, COMPUTABLE, count)], count)
    separate(op, "src", backend, src, COMPUTABLE, count, dst, count)
    return count > 0


def _top_k(
    op: str,
    backend: AnyBackend,
    values: Storage,
    indices: Storage,
    src: Storage,
    outer: int,
    dim: int,
    inner: int,
    k: int,
) -> bool:
    results = outer * as_int(op, "k", k, 0, dim) * inner
    dtype = target(op, "values", backend, values, COMPUTABLE, results)
    target(op, "indices", backend, indices, (int64,), results)
    for written in (values, indices):
        separate(op, "src", backend, src, (dtype,), outer * dim * inner, written, results)
    if spans_meet(values, 0, results, indices, 0, results):
        raise ArgumentError(f"{op}: indices must lie apart from values, got buffers that overlap")
    return results > 0


def _sort(
    op: str, backend: AnyBackend, values: Storage, indices: Storage, src: Storage, outer: int, dim: int, inner: int
) -> bool:
    return _top_k(op, backend, values, indices, src, outer, dim, inner, dim)


def _top_k_layouts(outer: int, dim: int, inner: int, k: int) -> list[Layout]:
    return [dense((outer, k, inner))] * 2 + [dense((outer, dim, inner))]


OPS = (
    Op("reduce", _reduce, _reduce_layouts),
    Op("arg_reduce", _reduce, _reduce_layouts),
    *(_of_kind(kind, hands_to="reduce") for kind in ("sum", "max", "min")),
    *(_of_kind(kind, hands_to="arg_reduce") for kind in ("argmax", "argmin")),
    _of_kind("mean"),
    _of_kind("prod", builds_on="cumulative_prod"),
    *(
        Op(name, _cumulative, lambda outer, dim, inner: [dense((outer, dim, inner))] * 2, runs_on_host=True)
        for name in ("cumulative_sum", "cumulative_prod")
    ),
    Op("top_k", _top_k, _top_k_layouts, writes=2, runs_on_host=True),
    Op("sort", _sort, lambda outer, dim, inner: [dense((outer, dim, inner))] * 3, writes=2, builds_on="top_k"),
)
