"""NumPy's BLAS, made safe beside a fork: OpenBLAS's own handler hangs if another thread is inside a product."""

import os
import threading
from typing import Final

import numpy as np

from xnpy.core.dtypes import Array


class _Gate:
    """Lets any number of products through, and holds a fork back until they have ended."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._door, self._changed, self._inside = threading.Lock(), threading.Condition(), 0

    def __enter__(self) -> None:
        with self._door, self._changed:
            self._inside += 1

    def __exit__(self, *error: object) -> None:
        with self._changed:
            self._inside -= 1
            self._changed.notify_all()

    def close(self) -> None:
        self._door.acquire()
        with self._changed:
            self._changed.wait_for(lambda: not self._inside)

    def open(self) -> None:
        self._door.release()


_gate: Final = _Gate()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_gate.close, after_in_parent=_gate.open, after_in_child=_gate.reset)


def multiply(dst: Array, lhs: Array, rhs: Array) -> None:
    with _gate, np.errstate(all="ignore"):
        np.matmul(lhs, rhs, out=dst)
