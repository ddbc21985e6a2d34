"""Running a graph. A node runs on the host if it can and its inputs are there, so that no shape is read back."""

from collections.abc import Container, Mapping, Sequence
from typing import Any, Final, NamedTuple, NoReturn, TypeAlias

import numpy as np

import xnpy
from xnpy import Backend, DType, Tensor
from xnpy.onnx.graph import Graph, Node
from xnpy.onnx.values import FLOATS, MOST_ON_HOST, Host, Place, Value, dtype_of, narrowed, on_device

Values: TypeAlias = dict[int, Value]
Uploads: TypeAlias = Mapping[tuple[int, DType], Tensor[Any]]
"""Copies on the device of the host's constants."""
_OF_NUMPY: Final = np.ndarray, np.generic
_NO_SEQUENCE: Final = "an input must be a tensor, got a sequence"


def _raise_for(node: Node, values: Values, error: Exception) -> NoReturn:
    """The error as one of xnpy's, with the node's name."""
    if isinstance(error, xnpy.ArgumentError | xnpy.DTypeError | xnpy.IndexRangeError):
        raise type(error)(f"{node.label}: {error}") from None
    if isinstance(error, AttributeError) and list in map(type, map(values.get, node.inputs)):
        raise xnpy.DTypeError(f"{node.label}: {_NO_SEQUENCE}") from None
    if isinstance(error, xnpy.XnpyError | AttributeError):
        raise error
    # NumPy's and Python's own, from shapes that do not fit.
    kind = xnpy.IndexRangeError if isinstance(error, IndexError) else xnpy.ArgumentError
    raise kind(f"{node.label}: {error}") from error


class Run:
    """One call of a model."""

    def __init__(
        self, device: Backend[Any], dtype: DType | None, uploads: Uploads, kept_on_host: Container[int] = ()
    ) -> None:
        self._device, self._dtype, self._uploads, self._kept_on_host = device, dtype, uploads, kept_on_host
        self._moved: dict[int, tuple[Value, Tensor[Any]]] = {}
        """The latest upload or cast of a value that is still needed, such as a mask that every layer takes."""

    def graph(self, graph: Graph, outer: Mapping[int, Value], inputs: Sequence[Value] = ()) -> list[Value]:
        values: Values = {each: outer[each] for each in graph.outer}
        values.update(zip(graph.inputs, inputs, strict=True))
        value_of, moved, casts = values.get, self._moved, self._dtype is not None
        for node, function, given, movable, runs_on_host, host_inputs, output, last_uses in graph.steps:
            arguments = [*map(value_of, given)]
            try:
                if movable:
                    kind = type(arguments[movable[0]])
                    stays = (kind is Tensor and not casts) or (kind is np.ndarray and runs_on_host)
                    if not stays or (len(movable) > 1 and {type(arguments[i]) for i in movable} != {kind}):
                        self._move(node, arguments)
                for i, read in host_inputs:
                    arguments[i] = read(arguments[i])
                result = function(*arguments) if function else self._with_bodies(node, arguments, values)
            except (ValueError, IndexError, ArithmeticError, xnpy.DTypeError, AttributeError) as error:
                _raise_for(node, values, error)
            if output and (type(result) is Tensor or (type(result) is np.ndarray and result.size <= MOST_ON_HOST)):
                values[output] = result
            else:
                values.update(zip(node.outputs, self._results(node, result, values), strict=False))
            del arguments, result
            for each in last_uses:
                del values[each]
                if moved:
                    moved.pop(each, None)
        return [values[each] for each in graph.outputs]

    def _with_bodies(self, node: Node, arguments: list[Any], values: Values) -> Any:
        bodies = {name: _Body(self, graph, values) for name, graph in node.bodies.items()}
        return node.operator.function(*arguments, **node.options | bodies)

    def _results(self, node: Node, result: Any, values: Values) -> Sequence[Value]:
        if result is NotImplemented and node.unfused:
            return self.graph(node.unfused, values)
        results = result if type(result) is tuple else (result,)
        if len(results) < len(node.outputs):
            raise xnpy.ArgumentError(f"{node.label}: it must give {len(node.outputs)} outputs, got {len(results)}")
        return list(map(self._settled, node.outputs, results))

    def _settled(self, value: int, result: Value) -> Value:
        if not isinstance(result, _OF_NUMPY):
            return result
        stays = result.size <= MOST_ON_HOST or value in self._kept_on_host
        return np.asarray(result) if stays else on_device(result, self._device)

    def _move(self, node: Node, arguments: list[Any]) -> None:
        """With a `dtype`, a node that has a tensor of it takes all its floats so. Others follow their first tensor."""
        tensors = []
        for i, _ in node.movable:
            if type(x := arguments[i]) is Tensor:
                tensors.append(x)
            elif type(x) is list:
                raise xnpy.DTypeError(_NO_SEQUENCE)
        floats = [x.dtype for x in tensors if x.dtype in FLOATS] if self._dtype else []
        common = self._dtype if self._dtype in floats else floats[0] if floats else None
        for i, place in node.movable:
            x, dtype = arguments[i], dtype_of(arguments[i])
            if common and dtype in FLOATS and place is not Place.EXACT:
                dtype = common
            if type(x) is Tensor:
                arguments[i] = x if x.dtype is dtype else self._tensor(node.inputs[i], x, dtype)
            elif (place is Place.INDEX and not x.ndim) or (place is Place.OPERAND and _is_number(x, dtype, tensors)):
                arguments[i] = x.item()
            elif place is Place.CHOICE and _is_number(x, dtype, tensors):
                arguments[i] = narrowed(x, dtype).item()
            else:
                arguments[i] = self._tensor(node.inputs[i], x, dtype)

    def _tensor(self, value: int, x: Value, dtype: DType) -> Tensor[Any]:
        if (tensor := self._uploads.get((value, dtype))) is not None:
            return tensor
        moved = self._moved.get(value)
        if not moved or moved[0] is not x or moved[1].dtype is not dtype:
            moved = self._moved[value] = x, on_device(x, self._device, dtype)
        return moved[1]


def _is_number(x: Host, dtype: DType, tensors: list[Tensor[Any]]) -> bool:
    """Whether the result keeps its dtype and rank with a Python number in x's place."""
    kind = FLOATS if dtype in FLOATS else (dtype,)
    return x.size == 1 and any(each.dtype in kind and each.ndim >= x.ndim for each in tensors)


class _Body(NamedTuple):
    run: Run
    graph: Graph
    outer: Values

    def __call__(self, *inputs: Value) -> list[Value]:
        return self.run.graph(self.graph, self.outer, inputs)

    def no_results(self) -> list[Host]:
        shapes = ([n if isinstance(n, int) else 0 for n in (port and port.shape) or ()] for port in self.graph.ports)
        dtypes = (port.dtype if port else xnpy.float32 for port in self.graph.ports)
        return [np.empty((0, *shape), dtype.numpy) for shape, dtype in zip(shapes, dtypes, strict=True)]
