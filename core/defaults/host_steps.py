"""The steps of a program that no op has, run on the host. An exact form made of ops would take hundreds of calls."""

from collections.abc import Callable
from typing import Final

import numpy as np

from xnpy.core.defaults.through_host import fetch, send, warn_once
from xnpy.core.defaults.view import View
from xnpy.core.dtypes import Array
from xnpy.core.kinds import StepOnlyKind
from xnpy.core.layout import Layout
from xnpy.core.storage import AnyBackend, Storage


def _power(base: Array, exponent: Array) -> Array:
    if base.dtype.kind != "i":
        return np.asarray(np.power(base, exponent))
    # NumPy refuses a negative power of an integer.
    whole = np.power(base, np.where(exponent < 0, exponent & 1, exponent))
    return np.where((exponent < 0) & (np.abs(base) != 1), 0, whole)


_FUNCTIONS: Final[dict[StepOnlyKind, Callable[[Array, Array], Array]]] = {
    "atan2": np.arctan2, "copysign": np.copysign, "fmod": np.fmod, "power": _power, "bitwise_and": np.bitwise_and,
    "bitwise_or": np.bitwise_or, "bitwise_xor": np.bitwise_xor, "shift_left": np.left_shift,
    "shift_right": np.right_shift,
}  # fmt: skip


def run_on_host(
    backend: AnyBackend,
    dst: Storage,
    lhs: Storage,
    rhs: Storage,
    *,
    kind: StepOnlyKind,
    dst_layout: Layout,
    lhs_layout: Layout,
    rhs_layout: Layout,
) -> None:
    """As `broadcast_binary`, into a contiguous dst."""
    warn_once(backend, f"{kind} step")
    operands = (View(backend, *each).contiguous().storage for each in ((lhs, lhs_layout), (rhs, rhs_layout)))
    with np.errstate(all="ignore"):
        result = _FUNCTIONS[kind](*(fetch(backend, each, dst_layout.size) for each in operands))
    send(backend, View(backend, dst, dst_layout).contiguous().storage, result)
