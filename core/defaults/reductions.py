"""The mean, the product, and the ops along an axis that run on the host."""

import numpy as np

from xnpy.core.defaults.through_host import fetch, send, warn_once
from xnpy.core.defaults.view import View
from xnpy.core.storage import AnyBackend, Storage


def reduce_mean(backend: AnyBackend, dst: Storage, src: Storage, outer: int, dim: int, inner: int) -> None:
    total = View.dense(backend, src, outer, dim, inner).widened().reduce("sum", 1)
    View.dense(backend, dst, outer, 1, inner).assign(total / dim)


def reduce_prod(backend: AnyBackend, dst: Storage, src: Storage, outer: int, dim: int, inner: int) -> None:
    result = View.dense(backend, dst, outer, 1, inner)
    running = result.new((outer, dim, inner))
    backend.cumulative_prod(running.storage, src, outer=outer, dim=dim, inner=inner)
    result.assign(running.narrow(1, dim - 1, 1))


def cumulative(backend: AnyBackend, kind: str, dst: Storage, src: Storage, outer: int, dim: int, inner: int) -> None:
    warn_once(backend, f"cumulative_{kind}")
    x, scan = fetch(backend, src, outer, dim, inner), np.cumsum if kind == "sum" else np.cumprod
    with np.errstate(all="ignore"):
        send(backend, dst, scan(x, axis=1, dtype=np.float64 if src.dtype.is_float else np.int64))


def top_k(
    backend: AnyBackend, values: Storage, indices: Storage, src: Storage, outer: int, dim: int, inner: int, k: int
) -> None:
    warn_once(backend, "top_k")
    x = fetch(backend, src, outer, dim, inner)
    # A stable ascending sort of the reversed axis, read backward, puts NaN first and keeps ties in order.
    order = dim - 1 - np.argsort(x[:, ::-1], axis=1, kind="stable")[:, ::-1][:, :k]
    send(backend, values, np.take_along_axis(x, order, axis=1))
    send(backend, indices, order)


def sort(
    backend: AnyBackend, values: Storage, indices: Storage, src: Storage, outer: int, dim: int, inner: int
) -> None:
    """Reverses each line, ranks all of it with `top_k`, and reads that backward, which keeps ties in order."""

    def backward(x: View) -> View:
        return x.narrow(1, dim - 1, dim, -1)

    result, positions, x = (View.dense(backend, each, outer, dim, inner) for each in (values, indices, src))
    ranked, from_the_end = result.new(x.shape), positions.new(x.shape)
    lines = backward(x).copy().storage
    backend.top_k(ranked.storage, from_the_end.storage, lines, outer=outer, dim=dim, inner=inner, k=dim)
    result.assign(backward(ranked))
    positions.assign(backward(from_the_end))
    backend.scale_add(indices, indices, scale=-1, add=dim - 1, count=x.layout.size)
