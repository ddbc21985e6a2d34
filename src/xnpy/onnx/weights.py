"""The tensors that a model keeps on its device."""

import collections
from typing import Any, TypeAlias

import xnpy
from xnpy import DType, Tensor
from xnpy.onnx.binding import Target
from xnpy.onnx.graph import Graph, Node
from xnpy.onnx.running import Values
from xnpy.onnx.values import FLOATS, Place, dtype_of, on_device

_Use: TypeAlias = tuple[Node, int, Place]


def _is_right_factor(node: Node, position: int) -> bool:
    multiplies = node.operator.name in ("MatMul", "MatMulInteger", "Gemm", "linear", "linear_of_codes")
    return multiplies and position == 1 and not node.options.get("transB")


def take_tensors(graph: Graph, constants: Values, target: Target) -> dict[tuple[int, DType], Tensor[Any]]:
    """The weights, which leave `constants`, and a copy of each small constant that a node may need on the device."""
    uses, tensors = collections.defaultdict[int, list[_Use]](list), {}
    for node in graph.all_nodes():
        for position, place in node.movable:
            uses[node.inputs[position]].append((node, position, place))
    for value in graph.outer:
        if isinstance(constants[value], Tensor):
            x = constants.pop(value)
        elif uses[value]:
            x = constants[value]
        else:
            continue
        is_cast = dtype_of(x) in FLOATS and all(place is not Place.EXACT for _, _, place in uses[value])
        x = on_device(x, target.device, target.dtype if is_cast else None)
        if x.ndim == 2 and uses[value] and all(_is_right_factor(node, position) for node, position, _ in uses[value]):
            # The products are tuned for a weight with a row for each output, as `nn.linear` has it.
            x = xnpy.contiguous(x.mT).mT
        tensors[value, x.dtype] = x
    return tensors
