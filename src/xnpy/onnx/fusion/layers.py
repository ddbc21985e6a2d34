"""Linear layers, convolutions, norms and activations."""

import math
from typing import Any, Final

import xnpy
from xnpy import Tensor, nn
from xnpy.onnx.fusion.patterns import AnyOf, Constant, Named, OnHost, Op, Pattern, Zeros, fusion, optional
from xnpy.onnx.operators import convolutions, norms
from xnpy.onnx.values import FLOATS, Exact, Host, widened

_X: Final = Named("x")


@fusion(Op("Add", Op("MatMul", _X, Constant("weight")), Constant("bias")))
def linear(x: Tensor[Any], weight: Tensor[Any], bias: Tensor[Any]) -> Any:
    fits = weight.ndim == 2 and bias.shape == weight.shape[1:] and x.dtype in FLOATS
    return nn.linear(x, weight.mT, bias) if fits else NotImplemented


_CODES: Final = _X, Constant("weight"), Named("zero")
_SUMS: Final = AnyOf(Op("MatMulInteger", *_CODES), Op("MatMulInteger", *_CODES, Zeros()))


@fusion(Op("Mul", Op("Cast", _SUMS, to=xnpy.float32), Named("scale")))
def linear_of_codes(x: Tensor[Any], weight: Tensor[Any], zero: Tensor[Any], scale: Exact) -> Any:
    """The sums end as floats, so they need not be exact."""
    fits = weight.ndim == 2 and weight.dtype is xnpy.int8 and zero.size == 1 and zero.ndim <= x.ndim
    if not (fits and x.ndim > 1 and scale.shape in ((), (1,), weight.shape[1:])):
        return NotImplemented
    return nn.linear(widened(x) - widened(zero), weight.mT, scale=scale)


_PADDING: Final = _X, OnHost("amounts")
_PADDED: Final = AnyOf(*(Op("Pad", *_PADDING, *zero, mode="constant", value=0) for zero in ((), (0,))))
_SLIDING: Final = {name: Named(name) for name in ("dilations", "group", "pads", "strides")}
_CONVOLUTIONS: Final = [
    Op("Conv", _PADDED, Named("weight"), *bias, auto_pad="NOTSET", **_SLIDING) for bias in ((), (Named("bias"),))
]


@fusion(AnyOf(*_CONVOLUTIONS))
def padded_convolution(
    x: Tensor[Any],
    amounts: list[int],
    weight: Tensor[Any],
    bias: Tensor[Any] | None,
    *,
    dilations: list[int] | None,
    group: int,
    pads: list[int] | None,
    strides: list[int] | None,
) -> Any:
    befores, afters = amounts[: x.ndim], amounts[x.ndim :]
    if len(afters) != x.ndim or min(amounts) < 0 or any(befores[:2] + afters[:2]):
        return NotImplemented
    added = befores[2:] + afters[2:]
    totals = [a + b for a, b in zip(added, pads, strict=True)] if pads else added
    return convolutions.conv(x, weight, bias, dilations=dilations, group=group, pads=totals, strides=strides)


def _mean(x: Pattern) -> Pattern:
    return Op("ReduceMean", x, Constant("axes"), keepdims=1)


def _normed(x: Pattern) -> Pattern:
    root = Op("Sqrt", Op("Add", _mean(AnyOf(Op("Pow", x, 2), Op("Mul", x, x))), Constant("eps")))
    return AnyOf(Op("Div", x, root), Op("Mul", x, AnyOf(Op("Reciprocal", root), Op("Div", 1, root))))


def _is_along_rows(x: Tensor[Any], axes: list[int], eps: Host, *vectors: Tensor[Any] | None) -> bool:
    has_vectors = all(each is None or each.shape == x.shape[-1:] for each in vectors)
    return has_vectors and axes in ([-1], [x.ndim - 1]) and eps.shape in ((), (1,)) and eps.item() >= 0


_CENTRED: Final = _normed(Op("Sub", _X, _mean(_X)))


@fusion(AnyOf(optional("Add", Op("Mul", _CENTRED, Constant("weight")), Constant("bias")), _CENTRED))
def layer_norm(x: Tensor[Any], axes: list[int], eps: Host, weight: Tensor[Any] | None, bias: Tensor[Any] | None) -> Any:
    fits = _is_along_rows(x, axes, eps, weight, bias)
    return nn.layer_norm(x, weight, bias, eps=eps.item()) if fits else NotImplemented


@fusion(optional("Mul", _normed(_X), Constant("weight")))
def rms_norm(x: Tensor[Any], axes: list[int], eps: Host, weight: Tensor[Any] | None) -> Any:
    return nn.rms_norm(x, weight, eps=eps.item()) if _is_along_rows(x, axes, eps, weight) else NotImplemented


def _gelu(curve: Pattern) -> Pattern:
    """x / 2 * (1 + curve), with its factors in any order."""
    step = Op("Add", curve, 1)
    return AnyOf(*(Op("Mul", Op("Mul", a, b), c) for a, b, c in ((_X, step, 0.5), (_X, 0.5, step), (step, 0.5, _X))))


@fusion(_gelu(Op("Erf", AnyOf(Op("Div", _X, math.sqrt(2)), Op("Mul", _X, math.sqrt(0.5))))))
def gelu(x: Tensor[Any]) -> Any:
    return nn.gelu(x) if x.ndim else NotImplemented


_CUBE: Final = AnyOf(Op("Pow", _X, 3), Op("Mul", _X, Op("Mul", _X, _X)))


@fusion(_gelu(Op("Tanh", Op("Mul", math.sqrt(2 / math.pi), Op("Add", _X, Op("Mul", 0.044715, _CUBE))))))
def gelu_by_tanh(x: Tensor[Any]) -> Any:
    return nn.gelu(x, approximate="tanh") if x.ndim else NotImplemented


@fusion(Op("Mul", _X, Op("Sigmoid", _X)))
def silu(x: Tensor[Any]) -> Any:
    return nn.silu(x)


_SHIFTED: Final = Op("Sub", _X, Op("ReduceMax", _X, Constant("axes"), keepdims=1))


@fusion(Op("Sub", _SHIFTED, Op("Log", Op("ReduceSum", Op("Exp", _SHIFTED), Constant("axes"), keepdims=1))))
def log_softmax(x: Tensor[Any], axes: list[int]) -> Any:
    return norms.log_softmax(x, axis=axes[0]) if len(axes) == 1 else NotImplemented


FUSIONS: Final = (
    linear,
    linear_of_codes,
    padded_convolution,
    layer_norm,
    rms_norm,
    gelu,
    gelu_by_tanh,
    silu,
    log_softmax,
)
