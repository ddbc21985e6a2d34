"""Elementwise arithmetic and casts."""

import functools
from typing import Any, Literal

import numpy as np

import xnpy
from xnpy import DType, Tensor
from xnpy.onnx.table import operator
from xnpy.onnx.values import FLOATS, Array, Choice, Operand, Value, cast, dtype_of, namespace, widened


def unary(name: str, function: str) -> None:
    """For a function that NumPy and xnpy both have."""

    @operator(name)
    def apply(x: Array) -> Array:
        return getattr(namespace(x), function)(x)


def binary(name: str, function: str) -> None:
    @operator(name)
    def apply(a: Operand, b: Operand) -> Array:
        return getattr(namespace(a, b), function)(a, b)


def _variadic(name: str, function: str) -> None:
    @operator(name)
    def apply(*inputs: Array) -> Array:
        return functools.reduce(getattr(namespace(*inputs), function), inputs)


for _name in (
    "Abs", "Acos", "Acosh", "Asin", "Asinh", "Atan", "Atanh", "Ceil", "Cos", "Cosh", "Exp", "Expm1", "Floor", "Log",
    "Log1p", "Reciprocal", "Round", "Sign", "Sin", "Sinh", "Sqrt", "Tan", "Tanh",
):  # fmt: skip
    unary(_name, _name.lower())
unary("Neg", "negative")
binary("Add", "add")
binary("Sub", "subtract")
binary("Mul", "multiply")
_variadic("Sum", "add")
_variadic("Max", "maximum")
_variadic("Min", "minimum")


@operator("Erf")
def erf(x: Tensor[Any]) -> Tensor[Any]:
    return xnpy.erf(x) if x.dtype.is_float else cast(xnpy.erf(widened(x)), x.dtype)


@operator("Div")
def divide(a: Operand, b: Operand) -> Array:
    if dtype_of(b if isinstance(a, int | float) else a).is_float:
        return a / b
    floor = a // b
    return floor + cast((floor < 0) & (floor * b != a), dtype_of(floor))


@operator("Mod")
def modulo(a: Array, b: Array, *, fmod: Literal[0, 1] = 0) -> Array:
    xp = namespace(a)
    if not fmod:
        return xp.remainder(a, b)
    return xp.copysign(xp.remainder(abs(a), abs(b)), a) if dtype_of(a).is_float else a - divide(a, b) * b


@operator("Pow")
def power(base: Array, exponent: Operand) -> Array:
    dtype, xp = dtype_of(base), namespace(base)
    if isinstance(exponent, int | float) or dtype_of(exponent) is dtype:
        return xp.pow(base, exponent)
    if not dtype.is_float and not dtype_of(exponent).is_float:
        return xp.pow(base, cast(exponent, dtype))
    has_float64 = xp is np or xnpy.float64 in base.device.dtypes
    wide = dtype.compute if dtype.is_float else xnpy.float64 if has_float64 else xnpy.float32
    return cast(xp.pow(cast(base, wide), cast(exponent, wide)), dtype)


@operator("Mean")
def mean(*inputs: Array) -> Array:
    return cast(functools.reduce(namespace(*inputs).add, map(widened, inputs)) / len(inputs), dtype_of(inputs[0]))


@operator("Clip")
def clip(x: Array, min: Choice | None = None, max: Choice | None = None) -> Array:
    if isinstance(x, Tensor) and isinstance(min, int | float) and isinstance(max, int | float) and min <= max:
        return xnpy.clip(x, min, max)
    xp = namespace(x)
    raised = x if min is None else xp.maximum(x, min)
    return cast(raised if max is None else xp.minimum(raised, max), dtype_of(x))


@operator("Cast", since=6)
def convert(x: Array, *, to: DType, saturate: Literal[1] = 1, round_mode: str = "up") -> Array:
    """`round_mode` concerns only a dtype that is refused."""
    if to.is_float and to not in FLOATS:
        x = clip(widened(x), xnpy.finfo(to).min, xnpy.finfo(to).max)
    return cast(x, to)


@operator("CastLike")
def convert_like(x: Array, other: Value, *, saturate: Literal[1] = 1, round_mode: str = "up") -> Array:
    return convert(x, to=dtype_of(other))


@operator("Identity")
def identity(x: Value) -> Value:
    return x


@operator("Dropout", since=10, most_outputs=2)
def dropout(
    x: Array, ratio: Value = None, training_mode: Literal[False] = False, *, seed: int = 0
) -> tuple[Array, Array]:
    return x, np.broadcast_to(np.True_, x.shape)


@operator("Dropout", since=7)
def dropout_without_mask(x: Value, *, ratio: float = 0.5) -> Value:
    return x
