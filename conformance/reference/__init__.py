"""The oracle: each op's formula in float64, int64 and uint64. It shares no code with a backend or a default.

A function takes the destination's dtype, then the op's own arguments with each buffer as a flat wide array.
"""

from collections.abc import Callable
from typing import Final

from xnpy.conformance.reference import (
    attention,
    convolution,
    copies,
    elementwise,
    experts,
    fused,
    gemm,
    indexing,
    norms,
    programs,
    quantized,
    random,
    reductions,
    resampling,
    rope,
    sampling,
    scaled,
    searching,
    storage,
)
from xnpy.conformance.tolerance import Expected

_FAMILIES: Final = (
    storage, random, elementwise, copies, indexing, gemm, scaled, quantized, experts, norms, rope, attention,
    reductions, searching, sampling, convolution, resampling, fused, programs,
)  # fmt: skip

REFERENCE: Final[dict[str, Callable[..., Expected | tuple[Expected, ...]]]] = {
    op: getattr(family, op) for family in _FAMILIES for op in family.__all__
}

DTYPES_WANTED: Final = {"scaled_gemm": {"codes": 2}}
"""The functions that need a source's dtype too: the keyword that takes it, and that source's position."""
