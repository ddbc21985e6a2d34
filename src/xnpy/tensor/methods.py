"""Binds each method that `Tensor` only declares to the array function that does its work.

Where the two have the same parameters, the method is the function itself, which saves a call. mypy checks that they do.
"""

# mypy: disable-error-code="method-assign"

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeAlias

from xnpy.core.errors import ArgumentError, needs
from xnpy.core.kinds import BinaryKind
from xnpy.tensor import (
    elementwise,
    exchange,
    gemm,
    inspection,
    logic,
    manipulation,
    numpy_methods,
    pickling,
    printing,
    reductions,
    selection,
)
from xnpy.tensor.dispatch import combine, update
from xnpy.tensor.operands import is_numeric
from xnpy.tensor.promotion import fitted
from xnpy.tensor.selection import assign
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
    Tensor.__contains__ = lambda x, value: is_numeric(value) and bool(reductions.any(elementwise.equal(x, value)))
    Tensor.__array_function__ = exchange.numpy_function
    Tensor.__array_namespace__ = inspection.namespace
    Tensor.__getitem__, Tensor.__setitem__ = selection.get_item, selection.set_item

    Tensor.__matmul__, Tensor.__imatmul__ = _operator(gemm.matmul), _matmul_in_place
    Tensor.__neg__ = elementwise.negative
    Tensor.__pos__ = elementwise.positive
    Tensor.__abs__ = elementwise.abs
    Tensor.__invert__ = logic.bitwise_invert
    Tensor.__add__, Tensor.__radd__, Tensor.__iadd__ = _arithmetic("add", "add")
    Tensor.__sub__, Tensor.__rsub__, Tensor.__isub__ = _arithmetic("subtract", "sub")
    Tensor.__mul__, Tensor.__rmul__, Tensor.__imul__ = _arithmetic("multiply", "mul")
    Tensor.__truediv__, Tensor.__rtruediv__, Tensor.__itruediv__ = _arithmetic("divide", "div")
    Tensor.__floordiv__, Tensor.__rfloordiv__, Tensor.__ifloordiv__ = _three_forms(elementwise.floor_divide)
    Tensor.__mod__, Tensor.__rmod__, Tensor.__imod__ = _three_forms(elementwise.remainder)
    Tensor.__and__, Tensor.__rand__, Tensor.__iand__ = _three_forms(logic.bitwise_and)
    Tensor.__or__, Tensor.__ror__, Tensor.__ior__ = _three_forms(logic.bitwise_or)
    Tensor.__xor__, Tensor.__rxor__, Tensor.__ixor__ = _three_forms(logic.bitwise_xor)
    Tensor.__lshift__, Tensor.__rlshift__, Tensor.__ilshift__ = _three_forms(logic.bitwise_left_shift)
    Tensor.__rshift__, Tensor.__rrshift__, Tensor.__irshift__ = _three_forms(logic.bitwise_right_shift)
    Tensor.__pow__, Tensor.__rpow__, Tensor.__ipow__ = _three_forms(elementwise.pow)
    Tensor.__lt__, Tensor.__le__ = _operator(elementwise.less), _operator(elementwise.less_equal)
    Tensor.__gt__, Tensor.__ge__ = _operator(elementwise.greater), _operator(elementwise.greater_equal)
    Tensor.__eq__, Tensor.__ne__ = _equality(elementwise.equal), _equality(elementwise.not_equal)

    Tensor.astype, Tensor.clip = numpy_methods.astype, elementwise.clip
    Tensor.reshape, Tensor.flatten, Tensor.ravel = numpy_methods.reshape, numpy_methods.flatten, numpy_methods.ravel
    Tensor.transpose, Tensor.swapaxes = numpy_methods.transpose, numpy_methods.swapaxes
    Tensor.squeeze = numpy_methods.squeeze
    Tensor.sum, Tensor.prod = map(numpy_methods.with_dtype, (reductions.sum, reductions.prod))
    Tensor.var, Tensor.std = map(numpy_methods.with_ddof, (reductions.var, reductions.std))
    Tensor.cumsum, Tensor.cumprod = map(numpy_methods.running, (reductions.cumulative_sum, reductions.cumulative_prod))
    for name in ("mean", "max", "min", "any", "all", "argmax", "argmin"):
        setattr(Tensor, name, numpy_methods.along_axes(getattr(reductions, name)))
    for name, method in vars(Tensor).items():
        # Python's own errors, as for `x.mean(dim=0)`, name the function.
        if getattr(method, "__name__", None) == "<lambda>":
            method.__name__, method.__qualname__ = name, f"Tensor.{name}"


def _operator(function: Operator) -> Operator:
    """The function with its second parameter named `other`, as `Tensor` declares it."""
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


def _matmul_in_place(x: Tensor, other: Tensor) -> Tensor:
    product = x @ fitted("matmul", "x2", other, x)
    if product.shape != x.shape:
        raise ArgumentError(needs("matmul", "the product for @=", f"of shape {x.shape}", product.shape))
    write(x, product)
    return x
