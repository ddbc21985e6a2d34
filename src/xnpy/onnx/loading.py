"""The steps from a file to a model."""

import os
from typing import Any

import onnx

import xnpy
from xnpy import Backend, DType, Tensor
from xnpy.onnx import operators  # noqa: F401
from xnpy.onnx.binding import Target
from xnpy.onnx.files import Source
from xnpy.onnx.folding import Folder
from xnpy.onnx.fusion import fuse
from xnpy.onnx.graph import Graph
from xnpy.onnx.model import Model
from xnpy.onnx.plan import Plan
from xnpy.onnx.reading import read
from xnpy.onnx.running import Values
from xnpy.onnx.values import FLOATS, Place, dtype_of, on_device


def _tensors(graph: Graph, constants: Values, target: Target) -> dict[tuple[int, DType], Tensor[Any]]:
    """The weights, and a copy of each small constant that a node may need on the device."""
    large = [(value, Place.DEVICE) for value in graph.outer if isinstance(constants[value], Tensor)]
    small = [(node.inputs[i], place) for node in graph.all_nodes() for i, place in node.movable]
    exact, tensors = {value for value, place in small if place is Place.EXACT}, {}
    for value in {value for value, _ in large + small} & graph.outer:
        dtype = dtype_of(constants[value])
        if target.dtype and dtype in FLOATS and value not in exact:
            dtype = target.dtype
        tensors[value, dtype] = on_device(constants[value], target.device, dtype)
    return tensors


def load(
    path_or_proto: str | os.PathLike[str] | onnx.ModelProto,
    device: Backend[Any] | str | None = None,
    dtype: DType | None = None,
) -> Model:
    """The model in an ONNX file or a ModelProto, with its weights on `device`.

    With `dtype`, the floats are converted to it: weights, inputs and outputs. A finite weight that would become
    infinite is an error. One `UnsupportedError` lists all the operators and options that are lacking.
    """
    if dtype is not None and not (isinstance(dtype, DType) and dtype in FLOATS):
        raise xnpy.DTypeError(f"onnx.load: dtype must be float16, bfloat16, float32, float64 or None, got {dtype!r}")
    target, source = Target(xnpy.backend("cpu" if device is None else device), dtype), Source(path_or_proto)
    reading = read(source, target)
    folder = Folder(source, target, reading.constants)
    graph = fuse(folder.folded(reading.graph), folder.constants)
    on_host = {value: x for value in graph.outer if not isinstance(x := folder.constants[value], Tensor)}
    tensors = _tensors(graph, folder.constants, target)
    plan = Plan(graph, reading.inputs, reading.outputs, on_host, tuple(tensors), *target)
    return Model(plan, tuple(tensors.values()))
