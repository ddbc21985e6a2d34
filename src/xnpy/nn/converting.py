"""Moving, casting and quantizing a whole model."""

import copy
import dataclasses
from types import SimpleNamespace
from typing import Any, TypeVar, overload

from xnpy.core import registry
from xnpy.core.backend import Backend
from xnpy.core.dtypes import FLOATS, DType, describe
from xnpy.core.errors import ArgumentError, DTypeError, needs
from xnpy.core.formats import BLOCK_FORMATS, QuantFormat
from xnpy.core.messages import shown
from xnpy.core.rules.quantized import check_packable
from xnpy.core.rules.scaled import SCALE_NAMES
from xnpy.core.scalars import largest
from xnpy.nn.layers import Embedding, Linear
from xnpy.tensor import Tensor, quantized, reductions
from xnpy.tensor.casts import astype
from xnpy.tensor.elementwise import isfinite, isinf
from xnpy.tensor.quantized import QuantizedTensor
from xnpy.tensor.reflection import is_model_class, slots_of

Model = TypeVar("Model")


def _parts(holder: Any) -> tuple[dict[Any, Any], dict[str, Any]]:
    """Its items and its attributes."""
    cls, items, attributes = type(holder), {}, {}
    if isinstance(holder, dict | list | tuple):
        items = dict(holder.items() if isinstance(holder, dict) else enumerate(holder))
    if (is_model_class(cls) or cls is SimpleNamespace) and not isinstance(holder, type | Backend):
        attributes = {name: getattr(holder, name) for name, _ in slots_of(cls) if hasattr(holder, name)}
        attributes |= getattr(holder, "__dict__", {})
    return items, attributes


def _rebuilt(holder: Any, items: dict[Any, Any], attributes: dict[str, Any]) -> Any:
    """A shallow copy with these parts. Its `__init__` does not run again."""
    if isinstance(holder, tuple):
        return tuple.__new__(type(holder), [items.get(i, each) for i, each in enumerate(holder)])
    result = copy.copy(holder)
    for key, value in items.items():
        result[key] = value
    for name, value in attributes.items():
        object.__setattr__(result, name, value)
    return result


@dataclasses.dataclass
class _Conversion:
    device: Backend[Any] | None
    dtype: DType | None
    format: QuantFormat | None
    done: dict[tuple[int, str], Any] = dataclasses.field(default_factory=dict)
    """By an object's id and how it is used, so that tied weights stay tied."""
    within: dict[int, bool] = dataclasses.field(default_factory=dict)
    """The objects that are being converted, and whether a part of each leads back to it."""
    has_packed: bool = False

    def of(self, value: Any, path: str, use: str = "") -> Any:
        if id(value) in self.within:
            self.within[id(value)] = True
            return value
        if (key := (id(value), use)) not in self.done:
            is_tensor = isinstance(value, Tensor | QuantizedTensor)
            # The original is kept, so that no other object gets its id.
            self.done[key] = value, self._of_tensor(value, path, use) if is_tensor else self._of_holder(value, path)
        return self.done[key][1]

    def _of_tensor(self, x: Tensor[Any] | QuantizedTensor[Any], path: str, use: str) -> Any:
        if isinstance(x, Tensor) and x.dtype in FLOATS:
            if use == "matrix" and self.format:
                x = quantized.quantize(x, self.format)
            elif self.dtype and use != "scale":
                x = self._cast(x, self.dtype, path)
        return x.to_device(self.device) if self.device else x

    def _cast(self, x: Tensor[Any], dtype: DType, path: str) -> Tensor[Any]:
        result = astype(x, dtype, copy=False)
        if largest(dtype) < largest(x.dtype) and reductions.any(isinf(result) & isfinite(x)):
            raise ArgumentError(f"convert: {shown(path)} holds a value that would be infinite as {dtype}")
        return result

    def _use(self, holder: Any, name: object) -> str:
        if str(name).endswith(SCALE_NAMES) or (isinstance(holder, Linear) and name == "scale"):
            return "scale"
        if self.format and isinstance(holder, Linear | Embedding) and name == "weight":
            weight = holder.weight
            is_plain = isinstance(weight, Tensor) and weight.dtype in FLOATS
            if is_plain and not weight.shape[-1] % BLOCK_FORMATS[self.format].block_values:
                self.has_packed = True
                return "matrix"
        return ""

    def _of_holder(self, holder: Any, path: str) -> Any:
        if self.device and isinstance(holder, Backend):
            return self.device

        def changed(parts: dict[Any, Any], spelt: str) -> dict[Any, Any]:
            new = {key: self.of(x, path + spelt.format(key), self._use(holder, key)) for key, x in parts.items()}
            return {key: x for key, x in new.items() if x is not parts[key]}

        self.within[id(holder)] = False
        items, attributes = map(changed, _parts(holder), ("[{!r}]", ".{}"))
        if isinstance(holder, Embedding):
            attributes |= self._result_dtype(holder, attributes.get("weight", holder.weight))
        if self.within.pop(id(holder)) and (items or attributes):
            raise ArgumentError(needs("convert", shown(path), "without a part that refers back to it", "a cycle"))
        return _rebuilt(holder, items, attributes) if items or attributes else holder

    def _result_dtype(self, layer: Embedding[Any], weight: object) -> dict[str, DType]:
        """Blocks have no dtype, so an embedding of them has to be told its result's."""
        old = layer.dtype or (layer.weight.dtype if isinstance(layer.weight, Tensor) else DType.float32)
        new = self.dtype or old
        follows_weight = layer.dtype is None and isinstance(weight, Tensor)
        return {} if follows_weight or (new is old and weight is layer.weight) else {"dtype": new}


@overload
def convert(
    model: Model, /, *, device: None = None, dtype: DType | None = None, quantize: QuantFormat | None = None
) -> Model: ...
@overload
def convert(
    model: object, /, *, device: Backend[Any] | str, dtype: DType | None = None, quantize: QuantFormat | None = None
) -> Any: ...
def convert(
    model: Any,
    /,
    *,
    device: Backend[Any] | str | None = None,
    dtype: DType | None = None,
    quantize: QuantFormat | None = None,
) -> Any:
    """A copy of a model with its tensors on `device`, its floats in `dtype`, and its matrices quantized.

    It looks through layers, dataclasses, plain objects, tuples, lists and dicts. Tied weights stay tied, and what needs
    no change is shared with the original. As in `load`, float8 tensors and scales keep their dtype, and a finite value
    that would become infinite is an error. `quantize` packs the weight of each `Linear` and `Embedding` whose rows are
    whole blocks.
    """
    if dtype is not None and dtype not in FLOATS:
        raise DTypeError(needs("convert", "dtype", describe(FLOATS), dtype))
    if quantize is not None:
        check_packable("convert", quantize)
    conversion = _Conversion(None if device is None else registry.backend(device), dtype, quantize)
    result = conversion.of(model, "model")
    if quantize and not conversion.has_packed:
        needed = f"one with a Linear or an Embedding whose float rows are whole blocks of {quantize}"
        raise ArgumentError(needs("convert", "model", needed, "none (xnpy.quantize packs a single tensor)"))
    return result
