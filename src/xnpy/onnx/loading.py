"""The steps from a file to a model."""

import os
from typing import Any

import onnx

import xnpy
from xnpy import Backend, DType, Tensor
from xnpy.onnx import operators  # noqa: F401
from xnpy.onnx.binding import Target
from xnpy.onnx.files import Source
from xnpy.onnx.folding import folded
from xnpy.onnx.fusion import fuse
from xnpy.onnx.hosting import kept_on_host
from xnpy.onnx.model import Model
from xnpy.onnx.plan import Plan
from xnpy.onnx.reading import read
from xnpy.onnx.values import FLOATS
from xnpy.onnx.weights import take_tensors


def load(
    path_or_proto: str | os.PathLike[str] | onnx.ModelProto,
    device: Backend[Any] | str | None = None,
    dtype: DType | None = None,
) -> Model:
    """The model in an ONNX file or a ModelProto, with its weights on `device`.

    With `dtype`, the floats are converted to it: the weights and the outputs. A finite weight that would become
    infinite is an error. One `UnsupportedError` lists all the operators and options that are lacking.
    """
    if dtype is not None and not (isinstance(dtype, DType) and dtype in FLOATS):
        raise xnpy.DTypeError(f"onnx.load: dtype must be float16, bfloat16, float32, float64 or None, got {dtype!r}")
    target, source = Target(xnpy.backend("cpu" if device is None else device), dtype), Source(path_or_proto)
    reading = read(source, target)
    graph, constants = folded(reading, source, target)
    graph = fuse(graph, constants, target)
    kept = kept_on_host(graph, constants)
    constants |= {value: x.numpy() for value, x in constants.items() if value in kept and isinstance(x, Tensor)}
    tensors = take_tensors(graph, constants, target)
    on_host = {value: constants[value] for value in graph.outer if value in constants}
    plan = Plan(graph, reading.inputs, reading.outputs, on_host, kept, tuple(tensors), *target)
    return Model(plan, tuple(tensors.values()))
