"""Moving, casting and quantizing a whole model."""

import dataclasses
from typing import Any, TypeVar, overload

from xnpy.core import registry
from xnpy.core.backend import Backend
from xnpy.core.dtypes import FLOATS, DType
from xnpy.core.errors import ArgumentError, needs, type_name
from xnpy.core.formats import BLOCK_FORMATS, QuantFormat
from xnpy.core.messages import shown
from xnpy.core.rules.checks import known_dtype
from xnpy.core.rules.quantized import check_packable
from xnpy.core.rules.scaled import SCALE_NAMES
from xnpy.core.scalars import largest
from xnpy.nn.holders import replaced
from xnpy.nn.layers import Embedding, Linear
from xnpy.tensor import Tensor, quantized, reductions
from xnpy.tensor.casts import astype
from xnpy.tensor.elementwise import isfinite, isinf
from xnpy.tensor.quantized import QuantizedTensor

Model = TypeVar("Model")


@dataclasses.dataclass
class _Conversion:
    device: Backend[Any] | None
    dtype: DType | None
    format: QuantFormat | None
    done: dict[tuple[int, str], Any] = dataclasses.field(default_factory=dict)
    """The converted tensors, by the old one's id and its use, so that tied weights stay tied."""

    def of(self, holder: Any, name: Any, value: Any, path: str) -> Any:
        if isinstance(value, Tensor | QuantizedTensor):
            if (key := (id(value), self._use(holder, name))) not in self.done:
                self.done[key] = self._of_tensor(value, path, key[1])
            return self.done[key]
        if isinstance(holder, Embedding) and name == "dtype":
            return self._result_dtype(holder)
        if self.dtype and name == "dtype" and type(value) is DType and value in FLOATS:
            return self.dtype
        return self.device if self.device and isinstance(value, Backend) else value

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
        """How a holder uses its part: as a "scale", as a "matrix" that is to be quantized, or in no special way."""
        if str(name).endswith(SCALE_NAMES) or (isinstance(holder, Linear) and name == "scale"):
            return "scale"
        if self.format and isinstance(holder, Linear | Embedding) and name == "weight":
            weight = holder.weight
            is_plain = isinstance(weight, Tensor) and weight.dtype in FLOATS
            if is_plain and not weight.shape[-1] % BLOCK_FORMATS[self.format].block_values:
                return "matrix"
        return ""

    def _result_dtype(self, layer: Embedding[Any]) -> DType | None:
        """The `dtype` field of a converted embedding. With a quantized weight, only that says what the result's is."""
        if not isinstance(layer.weight, Tensor):
            return self.dtype or layer.dtype
        if layer.dtype is None and self._use(layer, "weight") != "matrix":
            return None
        return self.dtype or layer.dtype or layer.weight.dtype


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
    """A copy of `model` with its tensors on `device`, its floats in `dtype`, and its matrices quantized.

    It looks through layers, plain objects, containers, and the methods, closures and compiled functions that they hold.
    Tied weights stay tied, and what needs no change is shared with the original. A backend that the model holds, and
    a float type that it holds as `dtype`, change with the tensors. A captured function, an ONNX model and a model
    without tensors are refused.

    float8 tensors and the scales of weights keep their dtype, and a finite value that would become infinite is an
    error. `quantize` names a format that `xnpy.quantize` writes, and packs the weight of each `Linear` and `Embedding`
    whose rows are whole blocks. It is an error if there is none.
    """
    if dtype is not None:
        known_dtype("convert", dtype, FLOATS)
    if quantize is not None:
        check_packable("convert", quantize)
    conversion = _Conversion(None if device is None else registry.backend(device), dtype, quantize)
    if (result := conversion.of(None, None, model, "model")) is model:
        result = replaced(model, conversion.of)
    if not conversion.done:
        raise ArgumentError(needs("convert", "model", "one with tensors of xnpy", f"a {type_name(model)} without any"))
    if quantize and not any(use == "matrix" for _, use in conversion.done):
        needed = f"one with a Linear or an Embedding whose float rows are whole blocks of {quantize}"
        raise ArgumentError(needs("convert", "model", needed, "none (xnpy.quantize packs a single tensor)"))
    return result
