"""The operands of elementwise functions: tensors and Python scalars, brought to one dtype and one shape."""

from __future__ import annotations

from typing import Any, TypeAlias

import numpy as np

from xnpy.core.dtypes import DType
from xnpy.core.errors import DTypeError, needs, type_name
from xnpy.core.layout import dense
from xnpy.core.scalars import as_element, as_float, is_float_scalar
from xnpy.core.storage import S
from xnpy.tensor import arguments
from xnpy.tensor.promotion import promote
from xnpy.tensor.tensor import Tensor, wrap

Operand: TypeAlias = "Tensor[S] | float"


def is_numeric(value: object) -> bool:
    """Whether `x == value` is meant elementwise. For any other value, such as None, it is plain False."""
    return isinstance(value, Tensor | int | float | np.number | np.bool_ | np.ndarray | list) or is_float_scalar(value)


def number(op: str, value: Any, dtype: DType) -> float:
    """A scalar that is checked to suit a tensor of `dtype`, as a Python number. A float is not rounded to `dtype`."""
    if type(value) is float and dtype.is_float:
        return value
    if type(value) is int and dtype.is_float:
        return as_float(op, "the scalar", value)
    if not (isinstance(value, int | float | np.integer | np.bool_) or is_float_scalar(value)):
        raise DTypeError(needs(op, "an operand", "a Tensor (xnpy.asarray makes one) or a number", type_name(value)))
    if dtype.is_float:
        return as_float(op, "the scalar", value.item() if isinstance(value, np.bool_) else value)
    if is_float_scalar(value):
        raise DTypeError(needs(op, "the tensor", f"of floats to meet the scalar {value} (xnpy.astype converts)", dtype))
    return as_element(op, "the scalar", value, dtype)


def constant(op: str, value: Any, like: Tensor[S]) -> Tensor[S]:
    """A scalar as a tensor of rank 0, with the dtype and the device of `like`."""
    return wrap(like.device.cst(like.dtype, value=number(op, value, like.dtype), count=1), dense(()))


def the_tensor(op: str, x1: Operand[S], x2: Operand[S]) -> Tensor[S]:
    """The first operand that is a tensor, which gives a scalar its dtype and device."""
    if isinstance(x1, Tensor):
        return x1
    arguments.tensor(op, "one of the operands", x2)
    return x2  # type: ignore[return-value]


def pair(op: str, x1: Operand[S], x2: Operand[S]) -> tuple[Tensor[S], Tensor[S]]:
    """The operands as two tensors of one dtype. That rounds a scalar to a half type, which `with_number` does not."""
    if isinstance(x1, Tensor) and isinstance(x2, Tensor):
        if x1.storage.dtype is x2.storage.dtype:
            arguments.beside(op, "x2", x2, x1)
        else:
            x1, x2 = promote(op, "x2", (x1, x2))
        return x1, x2
    x = the_tensor(op, x1, x2)
    return (x, constant(op, x2, x)) if isinstance(x1, Tensor) else (constant(op, x1, x), x)


def for_formula(op: str, x1: Operand[S], x2: Operand[S], dtypes: frozenset[DType]) -> tuple[Operand[S], Operand[S]]:
    """Two tensors in one dtype, or a tensor and a checked number."""
    arguments.tensor(op, "x", the_tensor(op, x1, x2), dtypes)
    return pair(op, x1, x2) if type(x1) is type(x2) else with_number(op, x1, x2)


def with_number(op: str, x1: Operand[S], x2: Operand[S]) -> tuple[Operand[S], Operand[S]]:
    """A tensor and a scalar in either order, with the scalar as `number` makes it."""
    if isinstance(x1, Tensor):
        return x1, number(op, x2, x1.storage.dtype)
    return number(op, x1, the_tensor(op, x1, x2).storage.dtype), x2
