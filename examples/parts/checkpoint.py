"""Handing out a model's weights, so that one that is missing, misshapen, unused or out of range is an error."""

import math
from collections.abc import Mapping

import xnpy
from parts.program import ExampleError, on_failure
from xnpy import QuantFormat, Tensor, nn

LARGEST_QUANTIZED = {
    "q4_0": 8 * 65504, "q4_1": 65504, "q5_0": 16 * 65504, "q5_1": 65504, "q8_0": 127 * 65504, "mxfp4": 2.0**127,
}  # fmt: skip
"""The largest value in each format that xnpy writes. A block's scale and minimum are float16, except in MXFP4."""


def _cast(name: str, weight: nn.Weight, dtype: xnpy.DType) -> Tensor:
    cast = xnpy.astype(weight, dtype, copy=False) if isinstance(weight, Tensor) else weight.dequantize(dtype)
    # One NaN or infinity spoils the mean, which takes one pass and no memory.
    if cast.size and not math.isfinite(xnpy.mean(cast).item()):
        hint = "try --dtype float32" if dtype is xnpy.float16 else "the file may be damaged"
        raise ExampleError(f"{name} holds NaN, or values too large for {dtype}; {hint}")
    return cast


def _quantized(name: str, weight: Tensor, format: QuantFormat) -> nn.Weight:
    if not (largest := max(xnpy.max(weight).item(), -xnpy.min(weight).item())) <= LARGEST_QUANTIZED[format]:
        found = "NaN" if math.isnan(largest) else f"a value of magnitude {largest:g}"
        raise ExampleError(f"{name} holds {found}, which --quantize {format} cannot store")
    with on_failure(f"--quantize {format} cannot store {name}"):
        return xnpy.quantize(weight, format)


class Checkpoint:
    """The weights that are `left` to take. Each is converted as it is taken, and its stored form is then freed."""

    def __init__(
        self, weights: Mapping[str, nn.Weight], dtype: xnpy.DType, quantize: QuantFormat | None = None
    ) -> None:
        self.left, self.dtype, self.quantize = dict(weights), dtype, quantize

    def _take(self, name: str, shape: tuple[int, ...]) -> nn.Weight:
        if name not in self.left:
            raise ExampleError(f"the weights lack {name}")
        weight = self.left.pop(name)
        if shape and weight.shape != shape:
            raise ExampleError(f"the configuration gives {name} the shape {shape}, but it has {weight.shape}")
        # int8 and float8 hold codes, which mean nothing without their scales.
        if isinstance(weight, Tensor) and (not weight.dtype.is_float or weight.dtype.itemsize == 1):
            raise ExampleError(f"{name} is {weight.dtype}, and this program takes only floats of 16 bits or more")
        return weight

    def tensor(self, name: str, *shape: int, dtype: xnpy.DType | None = None) -> Tensor:
        return _cast(name, self._take(name, shape), dtype or self.dtype)

    def matrix(self, name: str, *shape: int) -> nn.Weight:
        """A weight that may stay, or become, quantized."""
        weight = self._take(name, shape)
        if isinstance(weight, Tensor):
            return _quantized(name, weight, self.quantize) if self.quantize else _cast(name, weight, self.dtype)
        if self.quantize and self.quantize != weight.format:
            return _quantized(name, weight.dequantize(), self.quantize)
        return weight

    def linear(self, name: str, outputs: int, inputs: int, *, bias: bool) -> nn.Linear:
        return nn.Linear(
            self.matrix(f"{name}.weight", outputs, inputs), self.tensor(f"{name}.bias", outputs) if bias else None
        )

    def finish(self, *harmless: str) -> None:
        """Refuse any weight that was not taken, unless its name ends in one of `harmless`."""
        if unused := sorted(name for name in self.left if not name.endswith(harmless)):
            raise ExampleError(
                f"the weights hold {len(unused)} tensors that this program would ignore, such as {unused[0]}"
            )
        self.left.clear()
