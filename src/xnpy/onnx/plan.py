"""A loaded model apart from its tensors, and the checks on what goes into it and comes out."""

import collections
import contextlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

import xnpy
from xnpy import Backend, DType, Tensor
from xnpy.onnx.files import shown
from xnpy.onnx.graph import Graph, Port
from xnpy.onnx.running import Run, Values
from xnpy.onnx.values import FLOATS, Value, on_device


def _dtype_for(x: Any, wanted: DType) -> DType | None:
    """Python's numbers take the wanted one, unless that would drop fractions. An array keeps its own."""
    if isinstance(x, np.ndarray | np.generic):
        return None
    # `asarray` has the better words for what NumPy cannot take.
    with contextlib.suppress(ValueError, TypeError):
        if not wanted.is_float and (array := np.asarray(x)).size and array.dtype.kind == "f":
            return None
    return wanted


@dataclass(frozen=True, eq=False)
class Plan:
    graph: Graph
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    on_host: Values
    """The small constants, and those that a shape is made of."""
    kept_on_host: frozenset[int]
    tensor_keys: tuple[tuple[int, DType], ...]
    device: Backend[Any]
    dtype: DType | None

    def run(self, tensors: tuple[Tensor[Any], ...], given: Mapping[str, Any]) -> dict[str, Tensor[Any]]:
        if not isinstance(given, Mapping):
            raise xnpy.DTypeError(f"the model takes a dict of its inputs {self._names}, got {type(given).__name__}")
        if given.keys() != self.inputs.keys():
            raise xnpy.ArgumentError(f"the model's inputs must be {self._names}, got {shown(list(given))}")
        inputs = [self._input(name, port, given[name]) for name, port in self.inputs.items()]
        uploads = dict(zip(self.tensor_keys, tensors, strict=True))
        constants = {value: tensor for (value, _), tensor in uploads.items()} | self.on_host
        try:
            with np.errstate(all="ignore"):
                results = Run(self.device, self.dtype, uploads, self.kept_on_host).graph(self.graph, constants, inputs)
        except (xnpy.ArgumentError, xnpy.IndexRangeError) as error:
            self._check_named_axes(inputs, error)
            raise
        taken = {id(x.storage) for x in (*tensors, *inputs)}
        return {
            name: self._output(x, port, taken) for (name, port), x in zip(self.outputs.items(), results, strict=True)
        }

    @property
    def _names(self) -> str:
        return str(list(self.inputs))

    def _input(self, name: str, port: Port, x: Any) -> Tensor[Any]:
        if not isinstance(x, Tensor):
            wanted = port.dtype.compute if self.dtype and port.dtype in FLOATS else port.dtype
            try:
                x = xnpy.asarray(x, dtype=_dtype_for(x, wanted), device=self.device)
            except (xnpy.ArgumentError, xnpy.DTypeError) as error:
                raise type(error)(f"the input {name!r} must be {port}; {error}") from None
        if x.device != self.device:
            raise xnpy.DeviceMismatchError(f"the input {name!r} must be on {self.device.name}, got {x.device.name}")
        is_cast = self.dtype and {x.dtype, port.dtype} <= FLOATS
        if x.dtype is not port.dtype and not is_cast:
            raise xnpy.DTypeError(f"the input {name!r} must be {port}, got {Port(x.dtype, x.shape)}")
        if port.shape is not None and not (
            len(port.shape) == x.ndim
            and all(a == b or not isinstance(a, int) for a, b in zip(port.shape, x.shape, strict=True))
        ):
            raise xnpy.ArgumentError(f"the input {name!r} must be {port}, got {Port(x.dtype, x.shape)}")
        # A float32 input, such as a diffusion model's time, keeps its digits until it meets a weight.
        return x if x.dtype in (port.dtype, port.dtype.compute) else xnpy.astype(x, port.dtype.compute)

    def _check_named_axes(self, inputs: list[Tensor[Any]], error: Exception) -> None:
        """Only once a node has failed, since exporters also give one name to axes that may differ."""
        lengths = collections.defaultdict[str, dict[int, str]](dict)
        for (name, port), x in zip(self.inputs.items(), inputs, strict=True):
            for axis, length in zip(port.shape or (), x.shape, strict=False):
                if isinstance(axis, str):
                    lengths[axis].setdefault(length, name)
        for axis, seen in lengths.items():
            if len(seen) > 1:
                got = " and ".join(f"{length} in {name!r}" for length, name in seen.items())
                raise xnpy.ArgumentError(f"the axis {axis!r} must have one length, got {got}; {error}") from None

    def _output(self, result: Value, port: Port, taken: set[int]) -> Tensor[Any]:
        """The caller may write to it, so it shares no memory with a weight, an input or another output."""
        if isinstance(result, list):
            raise xnpy.DTypeError(f"an output of the model must be {port}, got a sequence")
        x = on_device(result, self.device, port.dtype if self.dtype else None)
        x = x.copy() if id(x.storage) in taken or not x.layout.is_contiguous else x
        taken.add(id(x.storage))
        return x
