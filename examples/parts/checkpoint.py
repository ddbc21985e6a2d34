"""Handing out a model's weights, so that a missing, misshapen or unused one is an error and never a wrong result."""

from collections.abc import Mapping

import xnpy
from parts.program import ExampleError
from xnpy import QuantFormat, Tensor, nn


class Checkpoint:
    """Each weight is converted as it is taken, and its stored form let go."""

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
        if isinstance(weight, Tensor) and not weight.dtype.is_float:
            raise ExampleError(f"{name} is {weight.dtype}, not floats")
        return weight

    def tensor(self, name: str, *shape: int, dtype: xnpy.DType | None = None) -> Tensor:
        weight, dtype = self._take(name, shape), dtype or self.dtype
        return xnpy.astype(weight, dtype, copy=False) if isinstance(weight, Tensor) else weight.dequantize(dtype)

    def matrix(self, name: str, *shape: int) -> nn.Weight:
        """A weight that may stay, or become, quantized."""
        weight = self._take(name, shape)
        if not isinstance(weight, Tensor):
            return (
                weight
                if self.quantize in (None, weight.format)
                else xnpy.quantize(weight.dequantize(), self.quantize or weight.format)
            )
        return xnpy.quantize(weight, self.quantize) if self.quantize else xnpy.astype(weight, self.dtype, copy=False)

    def linear(self, name: str, outputs: int, inputs: int, *, bias: bool) -> nn.Linear:
        return nn.Linear(
            self.matrix(f"{name}.weight", outputs, inputs), self.tensor(f"{name}.bias", outputs) if bias else None
        )

    def finish(self, *harmless: str) -> None:
        """Refuse leftovers, but for those whose names end in one of `harmless`."""
        if unused := sorted(name for name in self.left if not name.endswith(harmless)):
            raise ExampleError(
                f"the weights hold {len(unused)} tensors that this program would ignore, such as {unused[0]}"
            )
        self.left.clear()
