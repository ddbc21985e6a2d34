"""Weights and options, bundled with the function that uses them. Each layer is a frozen value: call it on a tensor."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, Generic, Self, cast

from xnpy.core.dtypes import DType
from xnpy.core.errors import ArgumentError, DTypeError, needs, type_name
from xnpy.core.messages import missing_weight
from xnpy.core.rules.scaled import CODES, SCALE_NAMES
from xnpy.core.storage import S
from xnpy.nn import convolution, norms, products
from xnpy.nn.convolution import Padding
from xnpy.nn.products import Weight
from xnpy.nn.scales import check_scale
from xnpy.tensor import Tensor, arguments
from xnpy.tensor.arguments import Ints
from xnpy.tensor.quantized import QuantizedTensor


class _Layer:
    """The base of the layers that have one weight. It checks the ranks of that and of the bias."""

    _RANK: ClassVar[int]

    @classmethod
    def _check_ranks(cls, op: str, prefix: str, weight: object, bias: object) -> None:
        for name, value, rank in (("weight", weight, cls._RANK), ("bias", bias, 1)):
            if value is None:
                continue
            if not isinstance(value, Tensor | QuantizedTensor):
                needed = f"a Tensor (a layer takes weights, not sizes; {cls.__name__}.load finds them by name)"
                raise DTypeError(needs(op, prefix + name, needed, type_name(value)))
            if value.ndim != rank:
                raise ArgumentError(needs(op, prefix + name, f"of rank {rank}", f"shape {value.shape}"))

    def __post_init__(self) -> None:
        self._check_ranks(type(self).__name__, "", vars(self)["weight"], vars(self).get("bias"))


def _parameters(
    layer: type[_Layer],
    weights: Mapping[str, Weight[S]],
    prefix: str,
    *,
    has_bias: bool = True,
    may_be_quantized: bool = False,
) -> list[Any]:
    """The weight `prefix.weight`, and the bias `prefix.bias` if there is one."""
    op, weight, bias = f"{layer.__name__}.load", f"{prefix}.weight", f"{prefix}.bias"
    if weight not in weights:
        raise missing_weight(op, weight, weights)
    if bias in weights and not has_bias:
        raise ArgumentError(needs(op, "weights", f"without {bias}, which it cannot use", "one"))
    found = {name: weights[name] for name in (weight, bias) if name in weights}
    for name, value in found.items():
        if not (name == weight and may_be_quantized and isinstance(value, QuantizedTensor)):
            arguments.tensor(op, name, value)
    layer._check_ranks(op, f"{prefix}.", found[weight], found.get(bias))
    return list(found.values())


def _scale_names(weights: Mapping[str, Weight[S]], prefix: str) -> list[str]:
    return [name for each in SCALE_NAMES if (name := f"{prefix}.{each}") in weights]


def _scale(weights: Mapping[str, Weight[S]], prefix: str) -> Tensor[S] | None:
    op, name = "Linear.load", f"{prefix}.weight"
    weight, found = weights[name], _scale_names(weights, prefix)
    if len(found) > 1:
        raise ArgumentError(needs(op, "weights", f"a mapping with one scale for {name}", " and ".join(found)))
    if not found:
        if isinstance(weight, Tensor) and weight.dtype in CODES:
            needed = f"a mapping with {name}_scale or {name}_scale_inv, since {name} is {weight.dtype}"
            raise ArgumentError(needs(op, "weights", needed, "one without"))
        return None
    zeros = weights.get(f"{name}_zero_point")
    if isinstance(zeros, Tensor) and zeros.numpy().any():
        raise ArgumentError(needs(op, f"{name}_zero_point", "all 0, as a weight is only code * scale", "other values"))
    scale = cast(Tensor[S], weights[found[0]])
    check_scale(op, found[0], scale, weight)
    return scale


@dataclass(frozen=True, eq=False)
class Linear(_Layer, Generic[S]):
    """A frozen layer with a `weight` of shape `(out, in)`. `layer(x)` calls `linear` with the layer's fields."""

    _RANK = 2

    weight: Weight[S]
    bias: Tensor[S] | None = None
    _: KW_ONLY
    scale: Tensor[S] | None = None
    round_input: bool = False

    @classmethod
    def load(cls, weights: Mapping[str, Weight[S]], prefix: str, *, round_input: bool = False) -> Self:
        """The layer with the tensor `<prefix>.weight` of `weights`, and `<prefix>.bias` if that is there.

        Its scale is `<prefix>.weight_scale` or `<prefix>.weight_scale_inv`. An int8 or float8 weight needs one.
        """
        parameters = _parameters(cls, weights, prefix, may_be_quantized=True)
        return cls(*parameters, scale=_scale(weights, prefix), round_input=round_input)

    def __call__(self, x: Tensor[S]) -> Tensor[S]:
        return products.linear(x, self.weight, self.bias, scale=self.scale, round_input=self.round_input)


@dataclass(frozen=True, eq=False)
class Embedding(_Layer, Generic[S]):
    """A frozen layer with a `weight` of shape `(rows, dim)`. `layer(ids)` calls `embedding` with the layer's fields."""

    _RANK = 2

    weight: Weight[S]
    _: KW_ONLY
    dtype: DType | None = None

    @classmethod
    def load(cls, weights: Mapping[str, Weight[S]], prefix: str, *, dtype: DType | None = None) -> Self:
        """The layer with the tensor `<prefix>.weight` of `weights`. A bias or a scale beside it is an error."""
        (weight,) = _parameters(cls, weights, prefix, has_bias=False, may_be_quantized=True)
        if scales := _scale_names(weights, prefix):
            raise ArgumentError(needs("Embedding.load", "weights", f"without {scales[0]}, which it cannot use", "one"))
        return cls(weight, dtype=dtype)

    def __call__(self, ids: Tensor[S]) -> Tensor[S]:
        return products.embedding(ids, self.weight, dtype=self.dtype)


@dataclass(frozen=True, eq=False)
class RMSNorm(_Layer, Generic[S]):
    """A frozen layer with a vector for its `weight`. `layer(x)` calls `rms_norm` with the layer's fields."""

    _RANK = 1

    weight: Tensor[S]
    _: KW_ONLY
    eps: float = 1e-5

    @classmethod
    def load(cls, weights: Mapping[str, Weight[S]], prefix: str, *, eps: float = 1e-5) -> Self:
        """The layer with the tensor `<prefix>.weight` of `weights`. A bias beside it is an error."""
        return cls(*_parameters(cls, weights, prefix, has_bias=False), eps=eps)

    def __call__(self, x: Tensor[S]) -> Tensor[S]:
        return norms.rms_norm(x, self.weight, eps=self.eps)


@dataclass(frozen=True, eq=False)
class LayerNorm(_Layer, Generic[S]):
    """A frozen layer with a vector for its `weight`. `layer(x)` calls `layer_norm` with the layer's fields."""

    _RANK = 1

    weight: Tensor[S]
    bias: Tensor[S] | None = None
    _: KW_ONLY
    eps: float = 1e-5
    remove_mean: bool = True

    @classmethod
    def load(
        cls, weights: Mapping[str, Weight[S]], prefix: str, *, eps: float = 1e-5, remove_mean: bool = True
    ) -> Self:
        """The layer with the tensor `<prefix>.weight` of `weights`, and `<prefix>.bias` if that is there."""
        return cls(*_parameters(cls, weights, prefix), eps=eps, remove_mean=remove_mean)

    def __call__(self, x: Tensor[S]) -> Tensor[S]:
        return norms.layer_norm(x, self.weight, self.bias, eps=self.eps, remove_mean=self.remove_mean)


@dataclass(frozen=True, eq=False)
class _Convolution(_Layer, Generic[S]):
    weight: Tensor[S]
    bias: Tensor[S] | None = None
    _: KW_ONLY
    stride: Ints = 1
    padding: Padding = 0
    dilation: Ints = 1
    groups: int = 1

    @classmethod
    def load(
        cls,
        weights: Mapping[str, Weight[S]],
        prefix: str,
        *,
        stride: Ints = 1,
        padding: Padding = 0,
        dilation: Ints = 1,
        groups: int = 1,
    ) -> Self:
        """The layer with the tensor `<prefix>.weight` of `weights`, and `<prefix>.bias` if that is there."""
        return cls(*_parameters(cls, weights, prefix), stride=stride, padding=padding, dilation=dilation, groups=groups)


@dataclass(frozen=True, eq=False)
class _TransposedConvolution(_Convolution[S]):
    _: KW_ONLY
    output_padding: Ints = 0

    @classmethod
    def load(
        cls,
        weights: Mapping[str, Weight[S]],
        prefix: str,
        *,
        stride: Ints = 1,
        padding: Padding = 0,
        dilation: Ints = 1,
        groups: int = 1,
        output_padding: Ints = 0,
    ) -> Self:
        """The layer with the tensor `<prefix>.weight` of `weights`, and `<prefix>.bias` if that is there."""
        return cls(
            *_parameters(cls, weights, prefix),
            stride=stride,
            padding=padding,
            dilation=dilation,
            groups=groups,
            output_padding=output_padding,
        )


class Conv1d(_Convolution[S]):
    """A frozen layer with a `weight` of rank 3. `layer(x)` calls `conv1d` with the layer's fields."""

    _RANK = 3

    def __call__(self, x: Tensor[S]) -> Tensor[S]:
        return convolution.conv1d(x, **vars(self))


class Conv2d(_Convolution[S]):
    """A frozen layer with a `weight` of rank 4. `layer(x)` calls `conv2d` with the layer's fields."""

    _RANK = 4

    def __call__(self, x: Tensor[S]) -> Tensor[S]:
        return convolution.conv2d(x, **vars(self))


class ConvTranspose1d(_TransposedConvolution[S]):
    """A frozen layer with a `weight` of rank 3. `layer(x)` calls `conv_transpose1d` with the layer's fields."""

    _RANK = 3

    def __call__(self, x: Tensor[S]) -> Tensor[S]:
        return convolution.conv_transpose1d(x, **vars(self))


class ConvTranspose2d(_TransposedConvolution[S]):
    """A frozen layer with a `weight` of rank 4. `layer(x)` calls `conv_transpose2d` with the layer's fields."""

    _RANK = 4

    def __call__(self, x: Tensor[S]) -> Tensor[S]:
        return convolution.conv_transpose2d(x, **vars(self))
