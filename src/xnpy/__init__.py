"""A compute layer for inference: tensors and array functions over one typed backend protocol."""

import importlib
import math
from typing import TYPE_CHECKING

from xnpy import thread_limits
from xnpy.core.backend import Backend
from xnpy.core.dtypes import (
    DType,
    bfloat16,
    float8_e4m3fn,
    float8_e5m2,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
    uint16,
    uint32,
    uint64,
)
from xnpy.core.dtypes import bool_ as bool
from xnpy.core.errors import (
    ArgumentError,
    BackendDefinitionError,
    BackendUnavailableError,
    CaptureError,
    CompileWarning,
    DeviceMismatchError,
    DriverError,
    DTypeError,
    ExchangeError,
    FileFormatError,
    FileWriteError,
    HostFallbackWarning,
    IndexRangeError,
    MissingFileError,
    MissingWeightError,
    NonFiniteError,
    OutOfMemoryError,
    UnsupportedError,
    XnpyError,
)
from xnpy.core.formats import QuantFormat
from xnpy.core.layout import Layout
from xnpy.core.memory import MemoryStats
from xnpy.core.registry import backend, backend_names
from xnpy.core.storage import Storage
from xnpy.tensor import Tensor, inspection
from xnpy.tensor.casts import astype
from xnpy.tensor.creation import (
    arange,
    asarray,
    empty,
    empty_like,
    eye,
    full,
    full_like,
    linspace,
    ones,
    ones_like,
    zeros,
    zeros_like,
)
from xnpy.tensor.elementary import (
    acos,
    acosh,
    asin,
    asinh,
    atan,
    atan2,
    atanh,
    ceil,
    conj,
    copysign,
    cos,
    cosh,
    erf,
    exp,
    expm1,
    floor,
    hypot,
    imag,
    log,
    log1p,
    log2,
    log10,
    logaddexp,
    nextafter,
    real,
    reciprocal,
    round,
    rsqrt,
    signbit,
    sin,
    sinh,
    sqrt,
    tan,
    tanh,
    trunc,
)
from xnpy.tensor.elementwise import (
    abs,
    add,
    clip,
    divide,
    equal,
    floor_divide,
    greater,
    greater_equal,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    positive,
    pow,
    remainder,
    sign,
    square,
    subtract,
    where,
)
from xnpy.tensor.exchange import from_dlpack
from xnpy.tensor.gemm import matmul
from xnpy.tensor.indexing import index_add, scatter_add, scatter_set, take, take_along_axis, tril, triu
from xnpy.tensor.inspection import can_cast, finfo, iinfo, isdtype, result_type
from xnpy.tensor.logic import (
    bitwise_and,
    bitwise_invert,
    bitwise_left_shift,
    bitwise_or,
    bitwise_right_shift,
    bitwise_xor,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
)
from xnpy.tensor.manipulation import (
    as_strided,
    broadcast_arrays,
    broadcast_to,
    concat,
    contiguous,
    expand_dims,
    flip,
    matrix_transpose,
    meshgrid,
    moveaxis,
    permute_dims,
    reshape,
    split,
    squeeze,
    stack,
    unstack,
)
from xnpy.tensor.quantized import QuantizedTensor, quantize
from xnpy.tensor.random import rand_uniform, randn
from xnpy.tensor.reductions import (
    all,
    any,
    argmax,
    argmin,
    count_nonzero,
    cumulative_prod,
    cumulative_sum,
    diff,
    max,
    mean,
    min,
    prod,
    std,
    sum,
    var,
)
from xnpy.tensor.repeating import repeat, tile
from xnpy.tensor.searching import nonzero, searchsorted, unique_all, unique_counts, unique_inverse, unique_values
from xnpy.tensor.sorting import argsort, sort, top_k

if TYPE_CHECKING:
    from xnpy import nn
    from xnpy.core.watching import Profile, check_finite, profile
    from xnpy.tensor.capture import capture
    from xnpy.tensor.compile import Compiled, compile
    from xnpy.tensor.contractions import einsum, tensordot, vecdot
    from xnpy.tensor.padding import pad, roll
    from xnpy.weights import Weights, load, save
else:
    # These load on first use, which keeps `import xnpy` light.
    _LATER = {
        "core.watching": ("Profile", "check_finite", "profile"),
        "tensor.capture": ("capture",),
        "tensor.compile": ("Compiled", "compile"),
        "tensor.contractions": ("einsum", "tensordot", "vecdot"),
        "tensor.padding": ("pad", "roll"),
        "weights": ("Weights", "load", "save"),
    }

    def __getattr__(name: str) -> object:
        if name == "nn":
            return importlib.import_module("xnpy.nn")
        for module, names in _LATER.items():
            if name in names:
                return globals().setdefault(name, getattr(importlib.import_module(f"xnpy.{module}"), name))
        raise AttributeError(f"module 'xnpy' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = "0.2.0"
"""The release of xnpy."""
__array_api_version__ = inspection.VERSIONS[-1]
"""The revision of the array API standard that xnpy follows."""
__array_namespace_info__ = inspection.NamespaceInfo
"""Call it for the array API standard's facts about xnpy: its capabilities, devices and dtypes."""

e = math.e
"""The base of the natural logarithm, as a Python float."""
inf = math.inf
"""Positive infinity, as a Python float."""
nan = math.nan
"""NaN, as a Python float."""
newaxis = None
"""Another name for `None`, which in an index adds an axis of length 1."""
pi = math.pi
"""The ratio of a circle's circumference to its diameter, as a Python float."""

thread_limits.register(__version__)

__all__ = [
    "ArgumentError", "Backend", "BackendDefinitionError", "BackendUnavailableError", "CaptureError", "CompileWarning",
    "Compiled", "DType", "DTypeError", "DeviceMismatchError", "DriverError", "ExchangeError", "FileFormatError",
    "FileWriteError", "HostFallbackWarning", "IndexRangeError", "Layout", "MemoryStats", "MissingFileError",
    "MissingWeightError", "NonFiniteError", "OutOfMemoryError", "Profile", "QuantFormat", "QuantizedTensor", "Storage",
    "Tensor", "UnsupportedError", "Weights", "XnpyError", "__array_api_version__", "__array_namespace_info__",
    "__version__",
    "abs", "acos", "acosh", "add", "all", "any", "arange", "argmax", "argmin", "argsort", "as_strided", "asarray",
    "asin", "asinh", "astype", "atan", "atan2", "atanh", "backend", "backend_names", "bfloat16", "bitwise_and",
    "bitwise_invert", "bitwise_left_shift", "bitwise_or", "bitwise_right_shift", "bitwise_xor", "bool",
    "broadcast_arrays", "broadcast_to", "can_cast", "capture", "ceil", "check_finite", "clip", "compile", "concat",
    "conj", "contiguous", "copysign", "cos", "cosh", "count_nonzero", "cumulative_prod", "cumulative_sum", "diff",
    "divide", "e", "einsum", "empty", "empty_like", "equal", "erf", "exp", "expand_dims", "expm1", "eye", "finfo",
    "flip", "float8_e4m3fn", "float8_e5m2", "float16", "float32", "float64", "floor", "floor_divide", "from_dlpack",
    "full", "full_like", "greater", "greater_equal", "hypot", "iinfo", "imag", "index_add", "inf", "int8", "int16",
    "int32", "int64", "isdtype", "isfinite", "isinf", "isnan", "less", "less_equal", "linspace", "load", "log", "log1p",
    "log2", "log10", "logaddexp", "logical_and", "logical_not", "logical_or", "logical_xor", "matmul",
    "matrix_transpose", "max", "maximum", "mean", "meshgrid", "min", "minimum", "moveaxis", "multiply", "nan",
    "negative", "newaxis", "nextafter", "nn", "nonzero", "not_equal", "ones", "ones_like", "pad", "permute_dims", "pi",
    "positive", "pow", "prod", "profile", "quantize", "rand_uniform", "randn", "real", "reciprocal", "remainder",
    "repeat", "reshape", "result_type", "roll", "round", "rsqrt", "save", "scatter_add", "scatter_set", "searchsorted",
    "sign", "signbit", "sin", "sinh", "sort", "split", "sqrt", "square", "squeeze", "stack", "std", "subtract", "sum",
    "take", "take_along_axis", "tan", "tanh", "tensordot", "tile", "top_k", "tril", "triu", "trunc", "uint8", "uint16",
    "uint32", "uint64", "unique_all", "unique_counts", "unique_inverse", "unique_values", "unstack", "var", "vecdot",
    "where", "zeros", "zeros_like",
]  # fmt: skip
