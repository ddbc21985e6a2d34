"""The elementwise ops."""

import math
import operator
from collections.abc import Callable

import numpy as np

from xnpy.conformance.reference.arrays import places, read
from xnpy.conformance.tolerance import ROUNDINGS_PER_FUNCTION, Expected, round_to, smallest_normal, unit
from xnpy.core.dtypes import Array, DType
from xnpy.core.layout import Layout

__all__ = ["bin_assign", "binary", "broadcast_binary", "compare", "inplace_unary", "scale_add", "unary", "where"]


def _each(function: Callable[[float], float], x: Array) -> Array:
    return np.array([function(value) for value in x.tolist()], np.float64)


def _sigmoid(x: Array) -> Array:
    return np.asarray(np.where(x < 0, np.exp(x) / (1 + np.exp(x)), 1 / (1 + np.exp(-x))))


_EXACT: dict[str, Callable[[Array], Array]] = {
    "sqr": lambda x: x * x,
    "sign": np.sign,
    "relu": lambda x: np.where(x < 0, 0.0, x),
    "floor": np.floor,
    "ceil": np.ceil,
    "round": np.rint,
}
_INEXACT: dict[str, Callable[[Array, float], Array]] = {
    "cos": lambda x, _: np.cos(x),
    "sin": lambda x, _: np.sin(x),
    "sqrt": lambda x, _: np.sqrt(x),
    "rsqrt": lambda x, _: 1 / np.sqrt(x),
    "recip": lambda x, _: 1 / x,
    "exp": lambda x, _: np.exp(x),
    "log": lambda x, _: np.log(x),
    "erf": lambda x, _: _each(math.erf, x),
    "tanh": lambda x, _: np.tanh(x),
    "sigmoid": lambda x, _: _sigmoid(x),
    "silu": lambda x, _: x * _sigmoid(x),
    "gelu_erf": lambda x, _: x * (_each(math.erfc, -x / math.sqrt(2)) / 2),
    "gelu_tanh": lambda x, _: x * _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)),
    "elu": lambda x, alpha: np.where(x > 0, x, alpha * np.expm1(x)),
    "pow": lambda x, exponent: np.power(x, np.full_like(x, exponent)),
}


def unary(dtype: DType, dst: Array, src: Array, *, kind: str, count: int, parameter: float = 0.0) -> Expected:
    x = src[:count]
    if kind in ("abs", "neg"):
        return Expected(np.abs(x) if kind == "abs" else -x)
    if kind in _EXACT:
        return Expected(_EXACT[kind](x), 0.0)
    y = _INEXACT[kind](x, float(round_to(np.array(parameter), dtype.compute)))
    # gelu is x times a factor from 0 to 1, whose error is absolute until the factor is too small to be other than 0.
    scale = np.abs(np.maximum(x, -10)) if kind.startswith("gelu") else np.abs(y)
    roundings = 2 if kind in ("sqrt", "recip") else ROUNDINGS_PER_FUNCTION * (2 if kind in ("elu", "pow") else 1)
    # silu is 0 once exp(-x) overflows, where its true value is |x| times the smallest normal number.
    flushed = smallest_normal(dtype) * (1024 if kind == "silu" else 4)
    return Expected(y, unit(dtype) * roundings * scale + flushed)


def inplace_unary(dtype: DType, dst: Array, *, kind: str, count: int, parameter: float = 0.0) -> Expected:
    return unary(dtype, dst, dst, kind=kind, count=count, parameter=parameter)


def _truncated_quotient(lhs: int, rhs: int) -> int:
    quotient = abs(lhs) // abs(rhs) if rhs else 0
    return ((quotient if (lhs < 0) == (rhs < 0) else -quotient) + 2**63) % 2**64 - 2**63


def combine(dtype: DType, kind: str, lhs: Array, rhs: Array, at: Array | None = None) -> Expected:
    if kind in ("maximum", "minimum"):
        lhs_wins = lhs > rhs if kind == "maximum" else lhs < rhs
        return Expected(np.where(lhs_wins | (lhs != lhs), lhs, rhs), 0.0, at)
    if kind != "div":
        return Expected(np.asarray(getattr(operator, kind)(lhs, rhs)), 0.0, at)
    if dtype.is_float:
        return Expected(np.asarray(lhs / rhs), 0.0 if dtype.is_half else 2 * unit(dtype) * np.abs(lhs / rhs), at)
    return Expected(
        np.array(list(map(_truncated_quotient, lhs.ravel().tolist(), rhs.ravel().tolist())), np.int64), None, at
    )


def binary(dtype: DType, dst: Array, lhs: Array, rhs: Array, *, kind: str, count: int) -> Expected:
    return combine(dtype, kind, lhs[:count], rhs[:count])


def bin_assign(dtype: DType, dst: Array, src: Array, *, kind: str, count: int) -> Expected:
    return combine(dtype, kind, dst[:count], src[:count])


def broadcast_binary(
    dtype: DType,
    dst: Array,
    lhs: Array,
    rhs: Array,
    *,
    kind: str,
    dst_layout: Layout,
    lhs_layout: Layout,
    rhs_layout: Layout,
) -> Expected:
    return combine(dtype, kind, read(lhs, lhs_layout), read(rhs, rhs_layout), places(dst_layout))


def scale_add(dtype: DType, dst: Array, src: Array, *, scale: float, add: float, count: int) -> Expected:
    if not dtype.is_float:
        return Expected((src[:count].astype(np.uint64) * (scale % 2**64) + add % 2**64).astype(src.dtype))
    product = src[:count] * scale
    return Expected(product + add, unit(dtype) * (3 * np.abs(product) + 2 * abs(add)))


def compare(
    dtype: DType,
    dst: Array,
    lhs: Array,
    rhs: Array,
    *,
    kind: str,
    dst_layout: Layout,
    lhs_layout: Layout,
    rhs_layout: Layout,
) -> Expected:
    holds = getattr(operator, kind)(read(lhs, lhs_layout), read(rhs, rhs_layout))
    return Expected(np.asarray(holds, np.int64), None, places(dst_layout))


def where(
    dtype: DType,
    dst: Array,
    condition: Array,
    on_true: Array,
    on_false: Array,
    *,
    dst_layout: Layout,
    condition_layout: Layout,
    true_layout: Layout,
    false_layout: Layout,
) -> Expected:
    chosen = np.where(read(condition, condition_layout), read(on_true, true_layout), read(on_false, false_layout))
    return Expected(chosen, None, places(dst_layout))
