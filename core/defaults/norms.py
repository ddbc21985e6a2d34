"""softmax and the norms, from reductions and elementwise ops."""

import functools

from xnpy.core.defaults.view import View
from xnpy.core.defaults.widening import in_float32
from xnpy.core.storage import AnyBackend, Storage


def _row_mean(x: View) -> View:
    return x.reduce("sum", 1) / x.shape[1]


def _centred(x: View) -> View:
    """x less its mean, in two steps, as the first mean's rounding can be large beside the differences."""
    rough = _row_mean(x)
    is_finite = (rough - rough).compare("eq", 0.0)
    near = x - rough.keep(is_finite, x.narrow(1, 0, 1))
    return near.binary("sub", _row_mean(near), into=near)


def softmax(backend: AnyBackend, dst: Storage, src: Storage, rows: int, cols: int) -> None:
    x = View.dense(backend, src, rows, cols).widened()
    weights = (x - x.reduce("max", 1)).unary("exp")
    View.dense(backend, dst, rows, cols).assign(weights / weights.reduce("sum", 1))


def rms_norm(
    backend: AnyBackend, dst: Storage, src: Storage, weight: Storage, rows: int, cols: int, eps: float
) -> None:
    if weight.dtype is not dst.dtype:
        norm = functools.partial(backend.rms_norm, rows=rows, cols=cols, eps=eps)
        in_float32(backend, dst, src, rows * cols, lambda x: norm(x, x, weight))
        return
    x = View.dense(backend, src, rows, cols).widened()
    normed = x / (_row_mean(x * x) + eps).unary("sqrt")
    View.dense(backend, dst, rows, cols).assign(normed * View.dense(backend, weight, cols).widened())


def layer_norm(
    backend: AnyBackend,
    dst: Storage,
    src: Storage,
    weight: Storage,
    bias: Storage,
    rows: int,
    cols: int,
    eps: float,
    remove_mean: bool,
) -> None:
    if weight.dtype is not dst.dtype:
        norm = functools.partial(backend.layer_norm, rows=rows, cols=cols, eps=eps, remove_mean=remove_mean)
        in_float32(backend, dst, src, rows * cols, lambda x: norm(x, x, weight, bias))
        return
    x = View.dense(backend, src, rows, cols).widened()
    centred = _centred(x)
    normed = (centred if remove_mean else x) / (_row_mean(centred * centred) + eps).unary("sqrt")
    gain, shift = View.dense(backend, weight, cols).widened(), View.dense(backend, bias, cols).widened()
    View.dense(backend, dst, rows, cols).assign(normed.binary("mul", gain, normed).binary("add", shift, normed))
