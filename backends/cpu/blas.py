"""NumPy's BLAS, made safe beside a fork or the exit: at both, OpenBLAS hangs if another thread is inside a product."""

from typing import Final

import numpy as np

from xnpy.backends.gate import Gate
from xnpy.core.dtypes import Array

_gate: Final = Gate()


def multiply(dst: Array, lhs: Array, rhs: Array) -> None:
    with _gate.passage(), np.errstate(all="ignore"):
        np.matmul(lhs, rhs, out=dst)
