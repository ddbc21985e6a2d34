"""Weights and options, bundled with the function that uses them. Each layer is a frozen value: call it on a tensor."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, fields
from typing import Any, Generic, Self

from xnpy.core.dtypes import DType
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.storage import S
from xnpy.nn import convolution, norms, products
from xnpy.nn.products import Weight
from xnpy.tensor import Tensor
from xnpy.tensor.arguments import Ints


@dataclass(frozen=True, eq=False)
class _Layer(Generic[S]):
    @classmethod
    def load(cls, weights: Mapping[str, Weight[S]], prefix: str, **options: Any) -> Self:
        """The layer with the weight `prefix.weight`, and the bias `prefix.bias` if there is one."""
        if f"{prefix}.weight" not in weights:
            raise ArgumentError(
                needs(f"{cls.__name__}.load", "weights", f"a mapping with {prefix}.weight", "one without")
            )
        found = {name: weights[f"{prefix}.{name}"] for name in ("weight", "bias") if f"{prefix}.{name}" in weights}
        if not found.keys() <= {field.name for field in fields(cls)}:
            raise ArgumentError(
                needs(f"{cls.__name__}.load", "weights", f"without {prefix}.bias, which it cannot use", "one")
            )
        return cls(**found, **options)


@dataclass(frozen=True, eq=False)
class Linear(_Layer[S]):
    """`nn.linear`"""

    weight: Weight[S]
    bias: Tensor[S] | None = None

    def __call__(self, x: Tensor[S]) -> Tensor[S]:
        return products.linear(x, self.weight, self.bias)


@dataclass(frozen=True, eq=False)
class Embedding(_Layer[S]):
    """`nn.embedding`"""

    weight: Weight[S]
    _: KW_ONLY
    dtype: DType | None = None

    def __call__(self, ids: Tensor[S]) -> Tensor[S]:
        return products.embedding(ids, self.weight, dtype=self.dtype)


@dataclass(frozen=True, eq=False)
class RMSNorm(_Layer[S]):
    """`nn.rms_norm`"""

    weight: Tensor[S]
    _: KW_ONLY
    eps: float = 1e-5

    def __call__(self, x: Tensor[S]) -> Tensor[S]:
        return norms.rms_norm(x, self.weight, eps=self.eps)


@dataclass(frozen=True, eq=False)
class LayerNorm(_Layer[S]):
    """`nn.layer_norm`"""

    weight: Tensor[S]
    bias: Tensor[S] | None = None
    _: KW_ONLY
    eps: float = 1e-5
    remove_mean: bool = True

    def __call__(self, x: Tensor[S]) -> Tensor[S]:
        return norms.layer_norm(x, self.weight, self.bias, eps=self.eps, remove_mean=self.remove_mean)


@dataclass(frozen=True, eq=False)
class _Convolution(_Layer[S]):
    weight: Tensor[S]
    bias: Tensor[S] | None = None
    _: KW_ONLY
    stride: Ints = 1
    padding: Ints = 0
    dilation: Ints = 1
    groups: int = 1


@dataclass(frozen=True, eq=False)
class _TransposedConvolution(_Convolution[S]):
    _: KW_ONLY
    output_padding: Ints = 0


class Conv1d(_Convolution[S]):
    """`nn.conv1d`"""

    def __call__(self, x: Tensor[S]) -> Tensor[S]:
        return convolution.conv1d(x, **vars(self))


class Conv2d(_Convolution[S]):
    """`nn.conv2d`"""

    def __call__(self, x: Tensor[S]) -> Tensor[S]:
        return convolution.conv2d(x, **vars(self))


class ConvTranspose1d(_TransposedConvolution[S]):
    """`nn.conv_transpose1d`"""

    def __call__(self, x: Tensor[S]) -> Tensor[S]:
        return convolution.conv_transpose1d(x, **vars(self))


class ConvTranspose2d(_TransposedConvolution[S]):
    """`nn.conv_transpose2d`"""

    def __call__(self, x: Tensor[S]) -> Tensor[S]:
        return convolution.conv_transpose2d(x, **vars(self))
