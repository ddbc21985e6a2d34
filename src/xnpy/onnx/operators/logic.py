"""Comparisons, conditions and bits."""

from typing import Literal

from xnpy.onnx.operators.arithmetic import binary, unary
from xnpy.onnx.table import operator
from xnpy.onnx.values import FLOATS, Array, Choice, dtype_of, namespace, widened

binary("Equal", "equal")
binary("Less", "less")
binary("LessOrEqual", "less_equal")
binary("Greater", "greater")
binary("GreaterOrEqual", "greater_equal")
for _name in "And", "Or", "Xor":
    binary(_name, f"logical_{_name.lower()}")
    binary(f"Bitwise{_name}", f"bitwise_{_name.lower()}")
unary("Not", "logical_not")
unary("BitwiseNot", "bitwise_invert")


def _comparable(x: Array) -> Array:
    return x if dtype_of(x) in FLOATS else widened(x)


@operator("IsNaN")
def is_nan(x: Array) -> Array:
    return namespace(x).isnan(_comparable(x))


@operator("IsInf")
def is_infinite(x: Array, *, detect_negative: int = 1, detect_positive: int = 1) -> Array:
    x = _comparable(x)
    found = namespace(x).isinf(x)
    found = found if detect_negative else found & (x > 0)
    return found if detect_positive else found & (x < 0)


@operator("Where")
def where(condition: Array, a: Choice, b: Choice) -> Array:
    return namespace(condition).where(condition, a, b)


@operator("BitShift")
def shift(a: Array, b: Array, *, direction: Literal["LEFT", "RIGHT"]) -> Array:
    return a << b if direction == "LEFT" else a >> b
