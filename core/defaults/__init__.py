"""The default ops, composed from the abstract members. Their arguments have already passed the op's rule."""

from xnpy.core.defaults import (
    attention,
    convolution,
    copies,
    elementwise,
    experts,
    fused,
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
    sequences,
)

__all__ = [
    "attention", "convolution", "copies", "elementwise", "experts", "fused", "indexing", "norms", "programs",
    "quantized", "random", "reductions", "resampling", "rope", "sampling", "scaled", "searching", "sequences",
]  # fmt: skip
