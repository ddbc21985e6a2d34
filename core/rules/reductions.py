"""Rules for the ops that run along one axis."""

import functools
import math

from xnpy.core.dtypes import ALL, FLOATS, int64
from xnpy.core.errors import ArgumentError
from xnpy.core.kinds import ARG_REDUCE_KINDS, REDUCE_KINDS
from xnpy.core.rules.checks import AnyBackend, Method, Rule, not_empty, one_of, separate, source, target
from xnpy.core.scalars import as_int, as_size
from xnpy.core.storage import Storage, spans_meet


def _sizes(op: str, outer: int, dim: int, inner: int) -> tuple[int, int, int]:
    return as_size(op, "outer", outer), as_size(op, "dim", dim), as_size(op, "inner", inner)


def _has_terms(op: str, kind: str, backend: AnyBackend, dst: Storage, src: Storage, results: int, dim: int) -> bool:
    """Check a reduction, and settle it if there is nothing to reduce."""
    dtype = source(op, "src", backend, src, FLOATS if kind == "mean" else ALL, results * dim)
    result = int64 if kind.startswith("arg") else dtype.summed if kind == "sum" else dtype
    target(op, "dst", backend, dst, (result,), results)
    separate(op, "src", backend, src, ALL, results * dim, dst, results)
    if dim == 0:
        if kind not in ("sum", "mean"):
            not_empty(op, "dim", (dim,))
        backend.fill(dst, value=0 if kind == "sum" else math.nan, count=results)
    return results * dim > 0


def by_kind(op: str, run: Method) -> Method:
    kinds, prefix = (REDUCE_KINDS, "") if op == "reduce" else (ARG_REDUCE_KINDS, "arg")

    def checked(
        backend: AnyBackend, dst: Storage, src: Storage, /, *, kind: str, outer: int, dim: int, inner: int
    ) -> None:
        one_of(op, "kind", kind, kinds)
        outer, dim, inner = _sizes(op, outer, dim, inner)
        if _has_terms(op, prefix + kind, backend, dst, src, outer * inner, dim):
            run(backend, dst, src, kind=kind, outer=outer, dim=dim, inner=inner)

    return checked


def named(kind: str, run: Method) -> Method:
    op = f"reduce_{kind}"

    def checked(backend: AnyBackend, dst: Storage, src: Storage, /, *, outer: int, dim: int, inner: int) -> None:
        outer, dim, inner = _sizes(op, outer, dim, inner)
        if _has_terms(op, kind, backend, dst, src, outer * inner, dim):
            run(backend, dst, src, outer=outer, dim=dim, inner=inner)

    return checked


def cumulative_sum(run: Method) -> Method:
    def checked(backend: AnyBackend, dst: Storage, src: Storage, /, *, outer: int, dim: int, inner: int) -> None:
        op = "cumulative_sum"
        outer, dim, inner = _sizes(op, outer, dim, inner)
        count = outer * dim * inner
        target(op, "dst", backend, dst, (source(op, "src", backend, src, ALL, count).summed,), count)
        separate(op, "src", backend, src, ALL, count, dst, count)
        if count:
            run(backend, dst, src, outer=outer, dim=dim, inner=inner)

    return checked


def top_k(run: Method) -> Method:
    def checked(
        backend: AnyBackend,
        values: Storage,
        indices: Storage,
        src: Storage,
        /,
        *,
        outer: int,
        dim: int,
        inner: int,
        k: int,
    ) -> None:
        op = "top_k"
        outer, dim, inner = _sizes(op, outer, dim, inner)
        k = as_int(op, "k", k, 0, dim)
        results = outer * k * inner
        dtype = target(op, "values", backend, values, ALL, results)
        target(op, "indices", backend, indices, (int64,), results)
        for written in (values, indices):
            separate(op, "src", backend, src, (dtype,), outer * dim * inner, written, results)
        if spans_meet(values, 0, results, indices, 0, results):
            raise ArgumentError("top_k: indices must lie apart from values, got buffers that overlap")
        if results:
            run(backend, values, indices, src, outer=outer, dim=dim, inner=inner, k=k)

    return checked


RULES: dict[str, Rule] = {
    **{op: functools.partial(by_kind, op) for op in ("reduce", "arg_reduce")},
    **{f"reduce_{kind}": functools.partial(named, kind) for kind in ("sum", "max", "min", "argmax", "argmin", "mean")},
    "cumulative_sum": cumulative_sum,
    "top_k": top_k,
}
