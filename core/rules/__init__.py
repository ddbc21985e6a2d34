"""One argument rule for each op.

A rule is a decorator: given a backend's method `run`, it returns the method that callers get. That one checks owner,
dtype, sizes, bounds and overlap, turns NumPy scalars into Python's, settles empty work, and only then calls `run`.
A capture finds `run` by that name.
"""

from typing import Final

from xnpy.core.rules import (
    attention,
    convolution,
    copies,
    elementwise,
    fused,
    gemm,
    indexing,
    norms,
    quantized,
    random,
    reductions,
    resampling,
    rope,
    storage,
)
from xnpy.core.rules.checks import Rule

_FAMILIES: Final = (
    storage, random, elementwise, copies, indexing, gemm, quantized, norms, rope, attention, reductions, convolution,
    resampling, fused,
)  # fmt: skip

RULES: Final[dict[str, Rule]] = {op: rule for family in _FAMILIES for op, rule in family.RULES.items()}

DESTINATIONS: Final = {
    **dict.fromkeys(("slice", "to_numpy", "storage_len", "storage_is_empty"), 0),
    "top_k": 2,
    "add_rms_norm": 2,
    "rope_and_cache": 3,
}
"""How many of its first arguments an op writes, where that is not one."""
