"""Whose code serves an op on a backend."""

import inspect
from typing import Any, Final, Literal

from xnpy.core.backend import Backend

Origin = Literal["own", "composed", "host"]

_HOST_DEFAULTS: Final = ("rand_uniform", "randn", "quantize", "scatter_add", "top_k", "cumulative_sum")
_BY_FORMAT: Final = ("quantize", "dequantize", "quantized_gemm")

# These defaults only hand the call on, so the other op's code is what runs.
_HANDS_TO: Final = {
    "inplace_unary": "unary", "bin_assign": "binary", "conv1d": "conv2d", "conv_transpose1d": "conv_transpose2d",
    "upsample_nearest1d": "upsample_nearest2d", "reduce_sum": "reduce", "reduce_max": "reduce", "reduce_min": "reduce",
    "reduce_argmax": "arg_reduce", "reduce_argmin": "arg_reduce", "transpose": "copy_strided", "copy2d": "copy_strided",
    "copy": "copy_strided", "binary": "broadcast_binary",
}  # fmt: skip


def origin(backend: Backend[Any], op: str) -> Origin:
    """Whether `op` runs the backend's own code, a default composed on the device, or a default on the host."""
    overridden = inspect.getattr_static(type(backend), op) is not inspect.getattr_static(Backend, op)
    if overridden and (op not in _BY_FORMAT or backend.quantized_formats):
        return "own"
    if op in _HANDS_TO:
        return origin(backend, _HANDS_TO[op])
    if op in _HOST_DEFAULTS or (op == "index_add" and origin(backend, "scatter_add") == "host"):
        return "host"
    return "composed"
