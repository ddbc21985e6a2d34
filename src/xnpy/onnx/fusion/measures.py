"""Shape arithmetic in fewer nodes."""

from typing import Any, Final

import numpy as np

from xnpy.onnx.fusion.patterns import Constant, Named, OnHost, Op, fusion
from xnpy.onnx.operators.shapes import shape_for
from xnpy.onnx.values import Host, Value


@fusion(Op("Unsqueeze", Op("Gather", OnHost("shape"), Constant("position"), axis=0), 0))
def extent(shape: Value, position: Host) -> Any:
    is_one_extent = type(shape) is np.ndarray and not position.ndim
    return shape[position[None]] if is_one_extent else NotImplemented


@fusion(
    Op(
        "Shape",
        Op("Reshape", Named("x"), OnHost("shape"), allowzero=Named("allowzero")),
        start=Named("start"),
        end=Named("end"),
    )
)
def shape_of_reshaped(x: Value, shape: list[int], *, allowzero: int, start: int, end: int | None) -> Any:
    """Fused attention repeats no heads, so the Reshape that did can go if only its shape is still needed."""
    return NotImplemented if allowzero and 0 in shape else np.array(shape_for(x.shape, shape)[start:end], np.int64)


FUSIONS: Final = extent, shape_of_reshaped
