"""Binds each method that `Tensor` only declares to the array function that does its work.

Where the two have the same parameters, the method is the function itself, which saves a call. mypy checks that they do.
"""

# mypy: disable-error-code="method-assign"

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from xnpy.core.errors import ArgumentError, needs
from xnpy.core.kinds import BinaryKind
from xnpy.tensor import elementwise, exchange, gemm, manipulation, pickling, printing
from xnpy.tensor.elementwise import assign, combine, update
from xnpy.tensor.operands import is_numeric
from xnpy.tensor.promotion import fitted
from xnpy.tensor.tensor import Tensor, write

Operator: TypeAlias = Callable[[Tensor, Any], Tensor]


def bind() -> None:
    Tensor.mT = property(manipulation.matrix_transpose)  # type: ignore[assignment]
    Tensor.__cuda_array_interface__ = property(exchange.cuda_array_interface)  # type: ignore[assignment]
    Tensor.__array__ = exchange.to_array
    Tensor.__dlpack__ = exchange.to_dlpack
    Tensor.__dlpack_device__ = exchange.dlpack_device
    Tensor.__reduce_ex__ = pickling.reduce
    Tensor.__repr__ = printing.describe
    Tensor.__setitem__ = _set_item

    Tensor.__matmul__, Tensor.__imatmul__ = _operator(gemm.matmul), _matmul_in_place
    Tensor.__neg__ = elementwise.negative
    Tensor.__pos__ = elementwise.positive
    Tensor.__abs__ = elementwise.abs
    Tensor.__invert__ = elementwise.logical_not
    Tensor.__add__, Tensor.__radd__, Tensor.__iadd__ = _arithmetic("add", "add")
    Tensor.__sub__, Tensor.__rsub__, Tensor.__isub__ = _arithmetic("subtract", "sub")
    Tensor.__mul__, Tensor.__rmul__, Tensor.__imul__ = _arithmetic("multiply", "mul")
    Tensor.__truediv__, Tensor.__rtruediv__, Tensor.__itruediv__ = _arithmetic("divide", "div")
    Tensor.__floordiv__, Tensor.__rfloordiv__, Tensor.__ifloordiv__ = _three_forms(elementwise.floor_divide)
    Tensor.__mod__, Tensor.__rmod__, Tensor.__imod__ = _three_forms(elementwise.remainder)
    Tensor.__and__, Tensor.__rand__, Tensor.__iand__ = _three_forms(elementwise.logical_and)
    Tensor.__or__, Tensor.__ror__, Tensor.__ior__ = _three_forms(elementwise.logical_or)
    Tensor.__xor__, Tensor.__rxor__, Tensor.__ixor__ = _three_forms(elementwise.logical_xor)
    Tensor.__pow__, Tensor.__ipow__ = _power, _power_in_place
    Tensor.__lt__, Tensor.__le__ = _operator(elementwise.less), _operator(elementwise.less_equal)
    Tensor.__gt__, Tensor.__ge__ = _operator(elementwise.greater), _operator(elementwise.greater_equal)
    Tensor.__eq__, Tensor.__ne__ = _equality(elementwise.equal), _equality(elementwise.not_equal)
    # `==` is elementwise, so a tensor cannot be a key. Python sees to that only for an `__eq__` in a class's body.
    Tensor.__hash__ = None  # type: ignore[assignment]


def _operator(function: Operator) -> Operator:
    return lambda x, other: function(x, other)


def _equality(function: Operator) -> Operator:
    return lambda x, other: function(x, other) if is_numeric(other) else NotImplemented


def _three_forms(function: Callable[[Any, Any], Tensor]) -> tuple[Operator, Operator, Operator]:
    """An operator, its reflected form, and an in-place form that computes the result and then copies it."""
    return _operator(function), lambda x, other: function(other, x), lambda x, other: assign(x, function(x, other))


def _arithmetic(op: str, kind: BinaryKind) -> tuple[Operator, Operator, Operator]:
    """`_three_forms` for a backend's binary kind, which can write in place without a copy."""
    return (
        lambda x, other: combine(op, kind, x, other),
        lambda x, other: combine(op, kind, other, x),
        lambda x, other: update(op, kind, x, other),
    )


def _set_item(x: Tensor, key: Any, value: Tensor | float) -> None:
    assign(x[key], value)


def _matmul_in_place(x: Tensor, other: Tensor) -> Tensor:
    product = x @ fitted("matmul", "x2", other, x)
    if product.shape != x.shape:
        raise ArgumentError(needs("matmul", "the product for @=", f"of shape {x.shape}", product.shape))
    write(x, product)
    return x


def _power(x: Tensor, exponent: float) -> Tensor:
    return elementwise.pow(x, exponent)


def _power_in_place(x: Tensor, exponent: float) -> Tensor:
    return assign(x, elementwise.pow(x, exponent))
