"""The default ops, composed from the abstract members. Their arguments have already passed the op's rule."""

from xnpy.core.defaults import (
    attention,
    convolution,
    copies,
    elementwise,
    fused,
    indexing,
    norms,
    programs,
    quantized,
    random,
    reductions,
    resampling,
    rope,
    scaled,
    searching,
)

__all__ = [
    "attention", "convolution", "copies", "elementwise", "fused", "indexing", "norms", "programs", "quantized",
    "random", "reductions", "resampling", "rope", "scaled", "searching",
]  # fmt: skip
