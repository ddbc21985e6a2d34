"""The structure of what a function returns, so that each replay can build the same around its own tensors."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from xnpy.tensor.quantized import QuantizedTensor

Builder: TypeAlias = Callable[[Sequence[Any]], Any]
"""Takes the parts that differ from replay to replay, such as a tensor for each of the graph's outputs."""


def container_builder(result: Any, builder_for: Callable[[Any], Builder]) -> Builder | None:
    """A builder for a tuple, list, dict or quantized tensor, given one for what it holds."""
    if isinstance(result, QuantizedTensor):
        packed, format = builder_for(result.packed), result.format
        return lambda parts: QuantizedTensor(packed(parts), format)
    if type(result) is dict:
        named = {name: builder_for(each) for name, each in result.items()}
        return lambda parts: {name: build(parts) for name, build in named.items()}
    if isinstance(result, tuple | list):
        items, collect = [builder_for(each) for each in result], getattr(type(result), "_make", type(result))
        return lambda parts: collect([build(parts) for build in items])
    return None
