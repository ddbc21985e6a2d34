"""From an elementwise function to the op or program that computes it, by its operands' dtypes and strides.

Operands broadcast and promote. With a Python scalar the result has the tensor's dtype, but the scalar is not rounded to
a half type first. Throughout, `op` is the function's name for error messages, and `kind` selects the backend's variant.
"""

from __future__ import annotations

from typing import Any, Final

import numpy as np

from xnpy.core.dtypes import COMPUTABLE, FLOATS, NUMBERS, DType, bool_
from xnpy.core.graph.current import current_tracer
from xnpy.core.kinds import INTEGER_UNARY_KINDS, BinaryKind, CompareKind, UnaryKind
from xnpy.core.layout import broadcast_argument, dense
from xnpy.core.programs import formulas
from xnpy.core.programs.program import WITH_PARAMETER, StepKind
from xnpy.core.rules.checks import clashes
from xnpy.core.storage import S, is_host
from xnpy.tensor import arguments
from xnpy.tensor.composed import evaluate
from xnpy.tensor.memory_order import broadcast, lone_operand
from xnpy.tensor.operands import Operand, number, pair, the_tensor, with_number
from xnpy.tensor.promotion import fitted
from xnpy.tensor.tensor import Tensor, allocate, wrap, write

_SHORTEST_ROW: Final = 32
"""On a host, shorter rows leave a program's lanes idle, which a dense copy of them fills."""


def _suits_a_program(op: str, x: Tensor[S], *kinds: StepKind) -> bool:
    """Whether a program should read a strided x, whose rows are adjacent elements, where it lies.

    A dense op needs a copy of x first. In a recording that costs nothing, as the copy is fused.
    """
    layout = x.layout
    if layout.is_contiguous or layout.strides[-1] != 1 or current_tracer():
        return False
    if layout.shape[-1] < _SHORTEST_ROW and is_host(x.storage.owner):
        return False
    if broadcast(op, layout)[-1].is_contiguous:
        return False
    return x.storage.dtype in FLOATS and x.storage.owner.step_kinds >= {"load", "scalar", "store", *kinds}


def apply(op: str, kind: UnaryKind, x: Tensor[S], parameter: float = 0.0) -> Tensor[S]:
    """A unary function of x, as a new tensor."""
    arguments.tensor(op, "x", x, NUMBERS if kind in INTEGER_UNARY_KINDS else FLOATS)
    src, layout = x.storage, x.layout
    if layout is not dense(layout.shape):
        if _suits_a_program(op, x, kind):
            return evaluate(op, formulas.function, x, kind, parameter if kind in WITH_PARAMETER else None)
        src, layout = lone_operand(op, x)
    dst = src.owner.alloc_uninit(src.dtype, count=layout.size)
    src.owner.unary(dst, src, kind=kind, count=layout.size, parameter=parameter)
    return wrap(dst, layout)


def _as_scale_add(op: str, kind: BinaryKind, scalar: Any, scalar_first: bool, dtype: DType) -> tuple[float, float]:
    """The scale and the addend for which `x * scale + addend` is this sum, difference or product with a scalar."""
    value = number(op, scalar, dtype)
    if kind == "mul":
        # The addend is -0.0, because adding 0.0 would turn a product of -0.0 into 0.0.
        return value, -0.0 if dtype.is_float else 0
    one = 1.0 if dtype.is_float else 1
    return (one, value) if kind == "add" else (-one, value) if scalar_first else (one, -value)


def _check_kind(op: str, kind: BinaryKind, x: Tensor[S]) -> None:
    """Check x's dtype: `divide` takes floats, maximum and minimum take bool too, and the rest take numbers."""
    if kind not in ("maximum", "minimum") or x.storage.dtype not in COMPUTABLE:
        arguments.tensor(op, "x", x, FLOATS if op == "divide" else NUMBERS)


def _of_tensors(op: str, kind: BinaryKind, x1: Tensor[S], x2: Tensor[S]) -> Tensor[S]:
    """A binary function of two tensors that have one dtype and one device."""
    lhs, rhs, layout = x1.storage, x2.storage, x1.layout
    # `dense` caches its layouts, so `is` finds most dense tensors of one shape.
    if not (is_dense := layout is x2.layout and layout is dense(layout.shape)):
        layout, written, left, right = broadcast(op, layout, x2.layout)
        is_dense = left.is_contiguous and right.is_contiguous and not (left.start or right.start)
    backend = lhs.owner
    dst = backend.alloc_uninit(lhs.dtype, count=layout.size)
    if is_dense:
        backend.binary(dst, lhs, rhs, kind=kind, count=layout.size)
    else:
        backend.broadcast_binary(dst, lhs, rhs, kind=kind, dst_layout=written, lhs_layout=left, rhs_layout=right)
    return wrap(dst, layout)


def combine(op: str, kind: BinaryKind, x1: Operand[S], x2: Operand[S]) -> Tensor[S]:
    """A binary function of x1 and x2, as a new tensor."""
    if type(x1) is Tensor and type(x2) is Tensor:
        # A short cut for two float tensors that need no more checks.
        first, second = x1.storage, x2.storage
        if second.owner is first.owner and second.dtype is first.dtype and first.dtype in FLOATS:
            return _of_tensors(op, kind, x1, x2)
    x = the_tensor(op, x1, x2)
    backend, dtype = x.storage.owner, x.storage.dtype
    if dtype not in FLOATS:
        _check_kind(op, kind, x)
    if type(x1) is not type(x2) and kind in ("add", "sub", "mul"):
        scale, add = _as_scale_add(op, kind, x2 if x is x1 else x1, x is not x1, dtype)
        if not x.layout.is_contiguous and _suits_a_program(op, x, "mul", "add"):
            return evaluate(op, formulas.scale_add, x, scale, add)
        src, layout = lone_operand(op, x)
        dst = backend.alloc_uninit(dtype, count=layout.size)
        backend.scale_add(dst, src, scale=scale, add=add, count=layout.size)
        return wrap(dst, layout)
    if type(x1) is not type(x2) and dtype.is_half:
        return evaluate(op, formulas.applied, *with_number(op, x1, x2), kind)
    return _of_tensors(op, kind, *pair(op, x1, x2))


def update(op: str, kind: BinaryKind, x: Tensor[S], other: Operand[S]) -> Tensor[S]:
    """A binary function of x and `other`, written into x, as in `x += other`."""
    _check_kind(op, kind, x)
    if isinstance(other, Tensor):
        if other.storage.dtype is x.storage.dtype:
            arguments.beside(op, "x2", other, x)
        else:
            other = fitted(op, "x2", other, x)
        layout = broadcast_argument(op, "x2", other.layout, x.layout.shape)
        if clashes(x.storage, x.layout, other.storage, layout):
            return update(op, kind, x, other.copy())
        buffers = x.storage, x.storage, other.storage
        x.storage.owner.broadcast_binary(
            *buffers, kind=kind, dst_layout=x.layout, lhs_layout=x.layout, rhs_layout=layout
        )
    elif kind != "div" and broadcast(op, x.layout)[-1].is_contiguous:
        (scale, add), (storage, _) = _as_scale_add(op, kind, other, False, x.dtype), lone_operand(op, x)
        x.storage.owner.scale_add(storage, storage, scale=scale, add=add, count=x.layout.size)
    else:
        write(x, combine(op, kind, x, other))
    return x


def compare(op: str, kind: CompareKind, x1: Operand[S], x2: Operand[S]) -> Tensor[S]:
    """A comparison of x1 and x2, as a new tensor of bool."""
    x = the_tensor(op, x1, x2)
    if x.storage.dtype not in COMPUTABLE:
        arguments.tensor(op, "x", x, COMPUTABLE)
    scalar = x2 if x is x1 else x1
    if isinstance(scalar, int | np.integer) and not x.dtype.is_float and int(scalar) not in x.dtype.integer_range:
        # The scalar lies outside the dtype's range, so the comparison comes out the same for every element.
        holds = kind == "ne" or (kind != "eq" and (kind in ("lt", "le")) == ((scalar > 0) == (x is x1)))
        return wrap(x.device.cst(bool_, value=holds, count=x.size), broadcast(op, x.layout)[0])
    if type(x1) is not type(x2) and x.storage.dtype.is_half:
        return evaluate(op, formulas.applied, *with_number(op, x1, x2), kind)
    lhs, rhs = pair(op, x1, x2)
    layout, written, left, right = broadcast(op, lhs.layout, rhs.layout)
    result = allocate(x.device, bool_, layout)
    x.device.compare(
        result.storage, lhs.storage, rhs.storage, kind=kind, dst_layout=written, lhs_layout=left, rhs_layout=right
    )
    return result
