"""One argument rule for each op.

A rule is a decorator: given a backend's method `run`, it returns the method that callers get. That one checks owner,
dtype, sizes, bounds and overlap, turns NumPy scalars into Python's, settles empty work, and only then calls `run`.
"""

from typing import Final

from xnpy.core.rules import (
    attention,
    convolution,
    copies,
    elementwise,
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
    resampling,
)  # fmt: skip

RULES: Final[dict[str, Rule]] = {op: rule for family in _FAMILIES for op, rule in family.RULES.items()}
