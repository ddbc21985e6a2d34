"""Rules for softmax and the norms."""

import math

from xnpy.core.dtypes import FLOATS
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.rules.checks import AnyBackend, Method, Rule, are_plain, separate, separate_or_same, target
from xnpy.core.scalars import as_flag, as_float, as_size
from xnpy.core.storage import Storage


def _rows(op: str, backend: AnyBackend, dst: Storage, src: Storage, rows: int, cols: int) -> tuple[int, int]:
    if type(rows) is type(cols) is int and rows > 0 and are_plain(backend, dst, src, src, rows * cols):
        return rows, cols
    rows, cols = as_size(op, "rows", rows), as_size(op, "cols", cols)
    separate_or_same(op, "src", backend, src, (target(op, "dst", backend, dst, FLOATS, rows * cols),), rows * cols, dst)
    return rows, cols


def checked_eps(op: str, eps: float) -> float:
    eps = as_float(op, "eps", eps)
    if not 0 <= eps < math.inf:
        raise ArgumentError(needs(op, "eps", "finite and at least 0", eps))
    return eps


def softmax(run: Method) -> Method:
    def checked(backend: AnyBackend, dst: Storage, src: Storage, /, *, rows: int, cols: int) -> None:
        rows, cols = _rows("softmax", backend, dst, src, rows, cols)
        if rows and cols:
            run(backend, dst, src, rows=rows, cols=cols)

    return checked


def rms_norm(run: Method) -> Method:
    def checked(
        backend: AnyBackend, dst: Storage, src: Storage, weight: Storage, /, *, rows: int, cols: int, eps: float
    ) -> None:
        rows, cols = _rows("rms_norm", backend, dst, src, rows, cols)
        separate("rms_norm", "weight", backend, weight, (dst.dtype,), cols, dst, rows * cols)
        eps = checked_eps("rms_norm", eps)
        if rows and cols:
            run(backend, dst, src, weight, rows=rows, cols=cols, eps=eps)

    return checked


def layer_norm(run: Method) -> Method:
    def checked(
        backend: AnyBackend,
        dst: Storage,
        src: Storage,
        weight: Storage,
        bias: Storage,
        /,
        *,
        rows: int,
        cols: int,
        eps: float,
        remove_mean: bool = True,
    ) -> None:
        op = "layer_norm"
        rows, cols = _rows(op, backend, dst, src, rows, cols)
        separate(op, "weight", backend, weight, (dst.dtype,), cols, dst, rows * cols)
        separate(op, "bias", backend, bias, (dst.dtype,), cols, dst, rows * cols)
        eps, remove_mean = checked_eps(op, eps), as_flag(op, "remove_mean", remove_mean)
        if rows and cols:
            run(backend, dst, src, weight, bias, rows=rows, cols=cols, eps=eps, remove_mean=remove_mean)

    return checked


RULES: dict[str, Rule] = {"softmax": softmax, "rms_norm": rms_norm, "layer_norm": layer_norm}
