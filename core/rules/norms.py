"""softmax and the norms."""

import math

from xnpy.core.dtypes import FLOATS
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.layout import dense
from xnpy.core.op import Op
from xnpy.core.rules.checks import are_plain, separate, separate_or_same, target
from xnpy.core.rules.parameters import FLOAT32_PARAMETERS, PARAMETER_DTYPES
from xnpy.core.storage import AnyBackend, Storage


def check_eps(op: str, eps: float) -> None:
    if not 0 <= eps < math.inf:
        raise ArgumentError(needs(op, "eps", "finite and at least 0", eps))


def _rows(op: str, backend: AnyBackend, dst: Storage, src: Storage, rows: int, cols: int) -> bool:
    count = rows * cols
    if not are_plain(backend, dst, src, count):
        separate_or_same(op, "src", backend, src, (target(op, "dst", backend, dst, FLOATS, count),), count, dst)
    return count > 0


def _rms_norm(
    op: str, backend: AnyBackend, dst: Storage, src: Storage, weight: Storage, rows: int, cols: int, eps: float
) -> bool:
    has_work = _rows(op, backend, dst, src, rows, cols)
    separate(op, "weight", backend, weight, PARAMETER_DTYPES[dst.dtype], cols, dst, rows * cols)
    check_eps(op, eps)
    return has_work


def _layer_norm(
    op: str,
    backend: AnyBackend,
    dst: Storage,
    src: Storage,
    weight: Storage,
    bias: Storage,
    rows: int,
    cols: int,
    eps: float,
) -> bool:
    has_work = _rms_norm(op, backend, dst, src, weight, rows, cols, eps)
    separate(op, "bias", backend, bias, (weight.dtype,), cols, dst, rows * cols)
    return has_work


NORM_OPTIONS = {FLOAT32_PARAMETERS: lambda dst, weight: weight.dtype is not dst.dtype}

OPS = (
    Op("softmax", _rows, lambda rows, cols: [dense((rows, cols))] * 2),
    Op("rms_norm", _rms_norm, lambda rows, cols: [dense((rows, cols))] * 2 + [dense((cols,))], options=NORM_OPTIONS),
    Op(
        "layer_norm",
        _layer_norm,
        lambda rows, cols: [dense((rows, cols))] * 2 + [dense((cols,))] * 2,
        options=NORM_OPTIONS,
    ),
)
