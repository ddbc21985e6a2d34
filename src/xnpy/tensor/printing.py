"""A tensor's repr, which reads back only the corners of a large one."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from xnpy.core import host
from xnpy.core.layout import dense
from xnpy.tensor.tensor import Tensor, allocate, write

_SHOWN_WHOLE = 200


def _corners(x: Tensor[Any], edge: int) -> Tensor[Any]:
    """x with each long axis cut to its two ends, and between them one entry that NumPy prints as an ellipsis."""
    small = allocate(x.device, x.dtype, dense(tuple(min(extent, 2 * edge + 1) for extent in x.shape)))
    ends = ([slice(edge + 1), slice(-edge, None)] if extent > 2 * edge + 1 else [slice(None)] for extent in x.shape)
    for corner in itertools.product(*ends):
        write(small[corner], x[corner])
    return small


def describe(x: Tensor[Any]) -> str:
    whole, edge = x.size <= _SHOWN_WHOLE, 3 if x.ndim <= 3 else 1
    values = host.widen((x if whole else _corners(x, edge)).numpy())
    text = np.array2string(values, separator=", ", prefix="Tensor(", threshold=_SHOWN_WHOLE * whole, edgeitems=edge)
    shape = "" if whole and x.size else f", shape={x.shape}"
    return f"Tensor({text}{shape}, dtype={x.dtype}, device={x.device.name})"
