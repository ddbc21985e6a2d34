"""Fitting a node's inputs and attributes to its operator's signature, and the file's types to a backend."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx

from xnpy import Backend, DType
from xnpy.onnx.files import shown
from xnpy.onnx.graph import ABSENT, Port
from xnpy.onnx.table import Operator, Parameter
from xnpy.onnx.values import FLOATS


class Lack(Exception):
    """Something that is not supported. Reading goes on, so that one error can list them all."""


class Target(NamedTuple):
    device: Backend[Any]
    dtype: DType | None
    """What floats are cast to."""

    def dtype_for(self, element_type: int, casts: frozenset[DType] = FLOATS) -> DType:
        """The dtype for one of ONNX's element types. Those in `casts` become the model's dtype, if it has one."""
        known = onnx.TensorProto.DataType
        name = known.Name(element_type).lower() if element_type in known.values() else str(element_type)
        stored = _DTYPES.get(element_type)
        if stored is None:
            raise Lack(f"the dtype {name}")
        if (dtype := self.dtype if self.dtype and stored in casts else stored) not in self.device.dtypes:
            raise Lack(f"the dtype {dtype}, on {self.device.name}")
        return dtype

    def port(self, declared: onnx.TypeProto) -> Port:
        if (kind := declared.WhichOneof("value")) != "tensor_type":
            raise Lack(
                f"an input or output that is {'a ' + kind.removesuffix('_type') if kind else 'of no known type'}"
            )
        tensor = declared.tensor_type
        # Some exporters write -1 for an axis that varies.
        axes = (
            x.dim_value if x.HasField("dim_value") and x.dim_value >= 0 else x.dim_param or None
            for x in tensor.shape.dim
        )
        return Port(self.dtype_for(tensor.elem_type), tuple(axes) if tensor.HasField("shape") else None)


_DTYPES: dict[int, DType] = {onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype.numpy)): dtype for dtype in DType}
_HALVES = frozenset(dtype for dtype in FLOATS if dtype.is_half)


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return [_plain(each) for each in value] if isinstance(value, list) else value


class Binder(NamedTuple):
    target: Target
    add_constant: Callable[[onnx.TensorProto], int]
    constant_of: Callable[[int], Any]
    """The value of a small constant as Python's numbers, or None."""

    def bind(
        self, operator: Operator, inputs: Sequence[int], attributes: Mapping[str, onnx.AttributeProto], outputs: int
    ) -> tuple[list[int], dict[str, Any]]:
        """The inputs, and a value for each keyword. A graph among those is still to be read."""
        parameters, lacks = operator.inputs(len(inputs)), list[str]()
        slots, options = [*inputs, *[ABSENT] * (len(parameters) - len(inputs))], dict[str, Any]()
        if any(slots[len(parameters) :]):
            lacks.append(f"more than {len(parameters)} inputs")
        if outputs > (operator.most_outputs or outputs):
            lacks.append(f"{outputs} outputs")
        positions = {each.name: i for i, each in enumerate(parameters)}
        for name, attribute in attributes.items():
            value = _plain(onnx.helper.get_attribute_value(attribute))
            if name in operator.attributes.keys() - {"device", "outputs"}:
                options[name] = self._option(operator.attributes[name], value, lacks)
            elif name in positions:
                slots[positions[name]] = self.add_constant(as_tensor(value))
            else:
                lacks.append(f"the attribute {shown(name)}")
        for parameter, value in zip(parameters, slots, strict=False):
            if value == ABSENT and parameter.is_required:
                lacks.append(f"no {parameter.name}")
            elif value != ABSENT and parameter.choices and self.constant_of(value) not in parameter.choices:
                lacks.append(f"a {parameter.name} that may be other than {' or '.join(map(str, parameter.choices))}")
        for name, parameter in operator.attributes.items():
            default = {"device": self.target.device, "outputs": outputs}.get(name, parameter.default)
            if options.setdefault(name, default) is parameter.default and parameter.is_required:
                lacks.append(f"no {name}")
        if operator.refuses and (together := operator.refuses(options)):
            lacks.append(together)
        if lacks:
            raise Lack(f"{operator.name} with {' and '.join(lacks)}")
        return slots[: len(parameters)], options

    def _option(self, parameter: Parameter, value: Any, lacks: list[str]) -> Any:
        if parameter.is_dtype:
            # A model that asks for float32 needs its precision there, as for positions.
            return self.target.dtype_for(value, _HALVES) if value or parameter.is_required else parameter.default
        for each in value if isinstance(value, list) else [value]:
            if parameter.choices and each not in parameter.choices:
                lacks.append(f"{parameter.name}={shown(repr(each))}")
        return value


def as_tensor(value: Any) -> onnx.TensorProto:
    if isinstance(value, onnx.TensorProto):
        return value
    array = np.asarray(value)
    is_float = array.dtype.kind == "f" and array.size
    return onnx.numpy_helper.from_array(array.astype(np.float32 if is_float else np.int64))
