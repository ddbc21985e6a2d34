"""A compute layer for inference: tensors and array functions over one typed backend protocol."""

import importlib
from typing import TYPE_CHECKING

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
from xnpy.tensor import Tensor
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
from xnpy.tensor.elementwise import (
    abs,
    add,
    ceil,
    clip,
    cos,
    divide,
    equal,
    erf,
    exp,
    floor,
    floor_divide,
    greater,
    greater_equal,
    isfinite,
    isinf,
    isnan,
    less,
    less_equal,
    log,
    logical_and,
    logical_not,
    logical_or,
    logical_xor,
    maximum,
    minimum,
    multiply,
    negative,
    not_equal,
    positive,
    pow,
    reciprocal,
    remainder,
    round,
    rsqrt,
    sign,
    sin,
    sqrt,
    square,
    subtract,
    tanh,
    where,
)
from xnpy.tensor.exchange import from_dlpack
from xnpy.tensor.gemm import matmul
from xnpy.tensor.indexing import index_add, scatter_add, scatter_set, take, take_along_axis, tril, triu
from xnpy.tensor.manipulation import (
    as_strided,
    broadcast_arrays,
    broadcast_to,
    concat,
    contiguous,
    expand_dims,
    flip,
    matrix_transpose,
    moveaxis,
    permute_dims,
    repeat,
    reshape,
    squeeze,
    stack,
    tile,
    unstack,
)
from xnpy.tensor.quantized import QuantizedTensor, quantize
from xnpy.tensor.random import rand_uniform, randn
from xnpy.tensor.reductions import all, any, argmax, argmin, cumulative_sum, max, mean, min, std, sum, var
from xnpy.tensor.sorting import argsort, sort, top_k

if TYPE_CHECKING:
    from xnpy import nn
    from xnpy.core.watching import Profile, check_finite, profile
    from xnpy.tensor.capture import capture
    from xnpy.tensor.compile import compile
    from xnpy.weights import Weights, load, save
else:

    def __getattr__(name: str) -> object:
        # These load on first use, which keeps `import xnpy` light.
        if name == "nn":
            return importlib.import_module("xnpy.nn")
        if name in ("capture", "compile"):
            return getattr(importlib.import_module(f"xnpy.tensor.{name}"), name)
        if name in ("Profile", "check_finite", "profile"):
            return getattr(importlib.import_module("xnpy.core.watching"), name)
        if name in ("Weights", "load", "save"):
            return getattr(importlib.import_module("xnpy.weights"), name)
        raise AttributeError(f"module 'xnpy' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__version__ = "0.2.0.dev0"

__all__ = [
    "ArgumentError", "Backend", "BackendDefinitionError", "BackendUnavailableError", "CaptureError", "CompileWarning",
    "DType", "DTypeError", "DeviceMismatchError", "DriverError", "ExchangeError", "FileFormatError", "FileWriteError",
    "HostFallbackWarning", "IndexRangeError", "Layout", "MemoryStats", "MissingFileError", "NonFiniteError",
    "OutOfMemoryError", "Profile", "QuantFormat", "QuantizedTensor", "Storage", "Tensor", "UnsupportedError", "Weights",
    "XnpyError", "__version__", "abs", "add", "all", "any", "arange", "argmax", "argmin", "argsort", "as_strided",
    "asarray", "astype", "backend", "backend_names", "bfloat16", "bool", "broadcast_arrays", "broadcast_to", "capture",
    "ceil", "check_finite", "clip", "compile", "concat", "contiguous", "cos", "cumulative_sum", "divide", "empty",
    "empty_like", "equal", "erf", "exp", "expand_dims", "eye", "flip", "float8_e4m3fn", "float8_e5m2", "float16",
    "float32", "float64", "floor", "floor_divide", "from_dlpack", "full", "full_like", "greater", "greater_equal",
    "index_add", "int8", "int16", "int32", "int64", "isfinite", "isinf", "isnan", "less", "less_equal", "linspace",
    "load", "log", "logical_and", "logical_not", "logical_or", "logical_xor", "matmul", "matrix_transpose", "max",
    "maximum", "mean", "min", "minimum", "moveaxis", "multiply", "negative", "nn", "not_equal", "ones", "ones_like",
    "permute_dims", "positive", "pow", "profile", "quantize", "rand_uniform", "randn", "reciprocal", "remainder",
    "repeat", "reshape", "round", "rsqrt", "save", "scatter_add", "scatter_set", "sign", "sin", "sort", "sqrt",
    "square", "squeeze", "stack", "std", "subtract", "sum", "take", "take_along_axis", "tanh", "tile", "top_k", "tril",
    "triu", "uint8", "uint16", "uint32", "uint64", "unstack", "var", "where", "zeros", "zeros_like",
]  # fmt: skip
