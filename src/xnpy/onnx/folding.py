"""Doing at load what is the same in every call, and doing once what the file does several times."""

import collections
import contextlib
import dataclasses
import math
from collections.abc import Hashable, MutableMapping
from typing import Any

import numpy as np
import onnx

import xnpy
from xnpy import DType, Tensor
from xnpy.onnx.binding import Target
from xnpy.onnx.files import Source, shown
from xnpy.onnx.graph import Graph, Node
from xnpy.onnx.reading import Reading
from xnpy.onnx.running import Run, Values
from xnpy.onnx.values import FLOATS, MOST_ON_HOST, Host, Value, dtype_of


def _within_range(array: Host, dtype: DType, name: str) -> Host:
    """The array for a cast to `dtype`, or an error if a finite value would become infinite.

    Exporters write masks with the lowest float, so that becomes the lowest of `dtype`. A lone number passes, since
    arithmetic takes it as Python's number, without a cast.
    """
    largest, stored = float(xnpy.finfo(dtype).max), float(xnpy.finfo(dtype_of(array)).max)
    if stored <= largest or not array.size or -largest <= float(array.min()) <= float(array.max()) <= largest:
        return array
    array = np.where(np.abs(array) == stored, np.clip(array, -largest, largest), array).astype(array.dtype)
    with np.errstate(over="ignore"):
        lost = array[np.isfinite(array) & np.isinf(array.astype(dtype.numpy))]
    if lost.size and array.size > 1:
        raise xnpy.ArgumentError(
            f"onnx.load: tensor {name} holds {float(lost[0]):g}, which would be infinite as {dtype}: "
            "ask for a dtype with a wider range, or for none"
        )
    return array


class _Folder:
    def __init__(self, source: Source, target: Target, stored: dict[int, onnx.TensorProto]) -> None:
        self._source, self._target, self._stored = source, target, stored
        self.constants: Values = {}
        self._same_as: dict[int, int] = {}
        self._by_contents: dict[Hashable, int] = {}

    def _keep(self, value: int, constant: Value) -> None:
        if isinstance(constant, Tensor) and constant.size <= MOST_ON_HOST:
            constant = constant.numpy()
        if isinstance(constant, np.ndarray):
            key = constant.dtype, constant.shape, constant.tobytes()
            self._same_as[value] = self._by_contents.setdefault(key, value)
        self.constants[value] = constant

    def _loaded(self, tensor: onnx.TensorProto) -> Value:
        array, (device, dtype) = self._source.array(tensor), self._target
        is_small = math.prod(tensor.dims) <= MOST_ON_HOST
        if not dtype or dtype_of(array) not in FLOATS:
            return array.copy() if is_small else xnpy.asarray(array, device=device)
        array = _within_range(array, dtype, f"{shown(repr(tensor.name))} of {self._source}")
        # Small ones, such as a rotation's frequencies, stay exact until they meet a tensor of the model's dtype.
        return array.astype(dtype.compute.numpy) if is_small else xnpy.asarray(array, dtype=dtype, device=device)

    def _first(self, value: int) -> int:
        """The first value that is the same. A stored tensor is loaded when something uses it."""
        if (tensor := self._stored.pop(value, None)) is not None:
            self._keep(value, self._loaded(tensor))
        return self._same_as.get(value, value)

    def _try_to_fold(self, node: Node) -> bool:
        if node.operator.is_random or node.bodies or not node.reads <= self.constants.keys():
            return False
        # A node may be wrong in a branch that never runs. If it does run, it raises then.
        with contextlib.suppress(xnpy.ArgumentError, xnpy.IndexRangeError), np.errstate(all="ignore"):
            results = Run(*self._target, {}).graph(Graph((), (node,), node.outputs), self.constants)
            if any(isinstance(each, list) for each in results):
                return False
            self._target.device.synchronize()
            for value, result in zip(node.outputs, results, strict=True):
                self._keep(value, result)
            return True
        return False

    def folded(self, graph: Graph, outer: MutableMapping[Hashable, Node] | None = None) -> Graph:
        earlier, nodes = collections.ChainMap[Any, Node]({}, outer or {}), []
        for node in graph.with_nodes(graph.nodes).nodes:
            bodies = {name: self.folded(body, earlier) for name, body in node.bodies.items()}
            node = dataclasses.replace(node, inputs=tuple(map(self._first, node.inputs)), bodies=bodies)
            key = node.operator, node.inputs, len(node.outputs), repr(node.options)
            if not (node.operator.is_random or bodies) and (first := earlier.get(key)):
                self._same_as.update(zip(node.outputs, map(self._first, first.outputs), strict=True))
                continue
            earlier[key] = node
            if not self._try_to_fold(node):
                nodes.append(node)
        return graph.with_nodes(nodes, map(self._first, graph.outputs))


def folded(reading: Reading, source: Source, target: Target) -> tuple[Graph, Values]:
    """The nodes that are left to run, and the constants that they use. The small ones are on the host."""
    folder = _Folder(source, target, reading.constants)
    graph = folder.folded(reading.graph)
    return graph, {value: folder.constants[value] for value in graph.outer}
