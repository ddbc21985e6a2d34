"""The structure of what a function returns, so that each replay can build the same around its own tensors."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from xnpy.core.dtypes import DType
from xnpy.core.errors import DTypeError, needs
from xnpy.core.graph.tracing import Tracer
from xnpy.tensor.quantized import QuantizedTensor
from xnpy.tensor.tensor import Tensor

Builder: TypeAlias = Callable[[Sequence[Tensor[Any]]], Any]
"""Takes a tensor for each of the graph's outputs."""


def builder_for(result: Any, tracer: Tracer) -> Builder:
    """Adds the tensors in `result` to the tracer's outputs."""
    if isinstance(result, Tensor):
        return operator.itemgetter(tracer.add_output(result.storage, result.layout))
    if isinstance(result, QuantizedTensor):
        packed, format = builder_for(result.packed, tracer), result.format
        return lambda outputs: QuantizedTensor(packed(outputs), format)
    if type(result) is dict:
        named = {name: builder_for(each, tracer) for name, each in result.items()}
        return lambda outputs: {name: build(outputs) for name, build in named.items()}
    if isinstance(result, tuple | list):
        parts, collect = [builder_for(each, tracer) for each in result], getattr(type(result), "_make", type(result))
        return lambda outputs: collect([build(outputs) for build in parts])
    if result is None or isinstance(result, int | float | str | DType):
        return lambda outputs: result
    needed = "tensors or plain values, alone or in tuples, lists and dicts"
    raise DTypeError(needs("capture", "the function's results", needed, type(result).__name__))
