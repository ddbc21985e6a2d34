"""Elementwise arithmetic and comparisons.

Operands broadcast and promote. With a Python scalar the result has the tensor's dtype, but the scalar is not rounded to
a half type first. Throughout, `op` is the function's name for error messages, and `kind` selects the backend's variant.
"""

from __future__ import annotations

from typing import Any, Final

import numpy as np

from xnpy.core.dtypes import COMPUTABLE, FLOATS, NUMBERS, DType, bool_, int64, uint64
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.graph.current import current_tracer
from xnpy.core.kinds import INTEGER_UNARY_KINDS, BinaryKind, CompareKind, UnaryKind
from xnpy.core.layout import broadcast_argument, dense
from xnpy.core.programs import elementary, formulas
from xnpy.core.programs.program import WITH_PARAMETER, StepKind
from xnpy.core.rules.checks import clashes
from xnpy.core.scalars import nearest
from xnpy.core.storage import S, is_host, spans_meet
from xnpy.tensor import arguments
from xnpy.tensor.composed import evaluate
from xnpy.tensor.creation import full, natural_dtype
from xnpy.tensor.memory_order import broadcast, lone_operand, unchanged
from xnpy.tensor.operands import Operand, constant, for_formula, number, pair, the_tensor, with_number
from xnpy.tensor.promotion import fitted
from xnpy.tensor.tensor import Tensor, allocate, wrap, write

BOOL = frozenset({bool_})

_WORTH_A_CALL: Final = 1 << 15
"""On a host, widening so many elements takes as long as one more call."""
_SHORTEST_ROW: Final = 32
"""On a host, shorter rows leave a program's lanes idle, which a dense copy of them fills."""
_STEPS_OF_WHERE: Final = frozenset({"load", "scalar", "where", "store"})


def _suits_a_program(op: str, x: Tensor[S], *kinds: StepKind) -> bool:
    """Whether a program should read x's rows where they lie. A dense op needs a copy, which only a recording fuses."""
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


def assignable(x: Tensor[S], value: Operand[S], rank: int) -> Tensor[S]:
    """The value in x's dtype, without the leading axes of length 1 that it has beyond `rank`."""
    op = "assignment"
    src = fitted(op, "the value", value, x) if isinstance(value, Tensor) else constant(op, value, x)
    while src.ndim > rank and src.shape[0] == 1:
        src = src[0]
    return src


def assign(x: Tensor[S], value: Operand[S]) -> Tensor[S]:
    """x[...] = value"""
    op, src = "assignment", assignable(x, value, x.ndim)
    # Python runs `x[key] += y` as an update of the view, and then assigns that view to itself. That needs no copy.
    if src.storage is x.storage and src.layout == x.layout and not x.storage.readonly:
        return x
    layout = broadcast_argument(op, "the value", src.layout, x.layout.shape)
    if spans_meet(x.storage, x.layout.start, x.layout.stop, src.storage, layout.start, layout.stop):
        return assign(x, src.copy())
    write(x, wrap(src.storage, layout))
    return x


def _compare(op: str, kind: CompareKind, x1: Operand[S], x2: Operand[S]) -> Tensor[S]:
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


def _chooses_by_program(condition: Tensor[S], x: Tensor[S]) -> bool:
    """For `where` with a scalar, which a program takes as an argument, and the op from memory that one more call fills.

    But a program widens a half type, and on a host that costs a large x more than the call.
    """
    backend, dtype = x.storage.owner, x.storage.dtype
    if dtype not in FLOATS or not backend.step_kinds >= _STEPS_OF_WHERE:
        return False
    return not (dtype.is_half and is_host(backend) and max(x.layout.size, condition.layout.size) >= _WORTH_A_CALL)


def where(condition: Tensor[S], x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """The elements of `x1` where the bool `condition` is true, and of `x2` elsewhere. All three broadcast.

    `x1` and `x2` may be scalars. If both are, the result has the dtype that `asarray` gives them together.
    """
    if not (isinstance(x1, Tensor) or isinstance(x2, Tensor)):
        arguments.tensor("where", "condition", condition, BOOL)
        x1 = full((), x1, dtype=natural_dtype(x1, x2), device=condition.device)
    x = the_tensor("where", x1, x2)
    arguments.beside("where", "condition", condition, x, BOOL)
    backend, dtype = x.storage.owner, x.storage.dtype
    if type(x1) is not type(x2) and _chooses_by_program(condition, x):
        formula, scalar = (formulas.kept_where, x2) if x is x1 else (formulas.replaced_where, x1)
        return evaluate("where", formula, x, condition, nearest(number("where", scalar, dtype), dtype))
    first, second = pair("where", x1, x2)
    layout, written, chooser, left, right = broadcast("where", condition.layout, first.layout, second.layout)
    result = allocate(backend, first.storage.dtype, layout)
    backend.where(
        result.storage,
        condition.storage,
        first.storage,
        second.storage,
        dst_layout=written,
        condition_layout=chooser,
        true_layout=left,
        false_layout=right,
    )
    return result


def _bound(name: str, value: Operand[S], x: Tensor[S]) -> Operand[S]:
    return fitted("clip", name, value, x) if isinstance(value, Tensor) else number("clip", value, x.storage.dtype)


def clip(x: Tensor[S], /, min: Operand[S] | None = None, max: Operand[S] | None = None) -> Tensor[S]:
    """`x` with each element raised to at least `min` and lowered to at most `max`. NaN stays.

    Each bound is a number, a tensor that broadcasts with `x`, or `None`. The result has the dtype of `x`.
    """
    arguments.tensor("clip", "x", x, NUMBERS)
    if min is None:
        return unchanged("clip", x) if max is None else combine("clip", "minimum", x, _bound("max", max, x))
    if max is None:
        return combine("clip", "maximum", x, _bound("min", min, x))
    return evaluate("clip", formulas.clip, x, _bound("min", min, x), _bound("max", max, x))


def pow(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """`x1 ** x2` for each pair of elements.

    Integers wrap. A negative power of integers is an error if `x2` is a scalar, and is truncated if it is a tensor.
    """
    if isinstance(x2, Tensor) or not isinstance(x1, Tensor):
        return evaluate("pow", formulas.applied, *for_formula("pow", x1, x2, NUMBERS), "power")
    arguments.tensor("pow", "x1", x1, NUMBERS)
    if x1.dtype.is_float:
        return apply("pow", "pow", x1, number("pow", x2, x1.dtype))
    exponent = int(number("pow", x2, uint64 if x1.dtype is uint64 and x2 > 0 else int64))
    if exponent < 0:
        raise ArgumentError(needs("pow", "x2", "at least 0 for integers", x2))
    if exponent == 0:
        return wrap(x1.device.cst(x1.dtype, value=1, count=x1.size), broadcast("pow", x1.layout)[0])
    if exponent == 1:
        return unchanged("pow", x1)
    result = x1
    for bit in f"{exponent:b}"[1:]:
        result = evaluate("pow", formulas.square_times, result, x1) if bit == "1" else square(result)
    return result


def floor_divide(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """`x1

    x2` for each pair of elements, rounded down as in Python. For integers, `x

    0` is 0.
    """
    op = "floor_divide"
    family = elementary if the_tensor(op, x1, x2).dtype.is_float else formulas
    return evaluate(op, family.floor_divide, *for_formula(op, x1, x2, NUMBERS))


def remainder(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """`x1 % x2` for each pair of elements, with the sign of `x2` as in Python. For integers, `x % 0` is 0."""
    op = "remainder"
    family = elementary if the_tensor(op, x1, x2).dtype.is_float else formulas
    return evaluate(op, family.remainder, *for_formula(op, x1, x2, NUMBERS))


def isnan(x: Tensor[S], /) -> Tensor[S]:
    """Whether each element is NaN."""
    return _compare("isnan", "ne", x, x)


def isinf(x: Tensor[S], /) -> Tensor[S]:
    """Whether each element is infinite."""
    arguments.tensor("isinf", "x", x, COMPUTABLE)
    return evaluate("isinf", formulas.isinf, x) if x.dtype.is_float else x != x


def isfinite(x: Tensor[S], /) -> Tensor[S]:
    """Whether each element is neither infinite nor NaN."""
    arguments.tensor("isfinite", "x", x, COMPUTABLE)
    return evaluate("isfinite", formulas.isfinite, x) if x.dtype.is_float else x == x


def positive(x: Tensor[S], /) -> Tensor[S]:
    """`+x`, which is a copy of `x`."""
    arguments.tensor("positive", "x", x, NUMBERS)
    return unchanged("positive", x)


def add(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """`x1 + x2` for each pair of elements. Integers wrap."""
    return combine("add", "add", x1, x2)


def subtract(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """`x1 - x2` for each pair of elements. Integers wrap."""
    return combine("subtract", "sub", x1, x2)


def multiply(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """`x1 * x2` for each pair of elements. Integers wrap."""
    return combine("multiply", "mul", x1, x2)


def divide(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """`x1 / x2` for each pair of floats. For integers, use `floor_divide`."""
    return combine("divide", "div", x1, x2)


def maximum(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """The larger of each pair of elements, or NaN if either is NaN."""
    return combine("maximum", "maximum", x1, x2)


def minimum(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """The smaller of each pair of elements, or NaN if either is NaN."""
    return combine("minimum", "minimum", x1, x2)


def equal(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """`x1 == x2` for each pair of elements, as bool."""
    return _compare("equal", "eq", x1, x2)


def not_equal(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """`x1 != x2` for each pair of elements, as bool."""
    return _compare("not_equal", "ne", x1, x2)


def less(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """`x1 < x2` for each pair of elements, as bool."""
    return _compare("less", "lt", x1, x2)


def less_equal(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """`x1 <= x2` for each pair of elements, as bool."""
    return _compare("less_equal", "le", x1, x2)


def greater(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """`x1 > x2` for each pair of elements, as bool."""
    return _compare("greater", "gt", x1, x2)


def greater_equal(x1: Operand[S], x2: Operand[S], /) -> Tensor[S]:
    """`x1 >= x2` for each pair of elements, as bool."""
    return _compare("greater_equal", "ge", x1, x2)


def abs(x: Tensor[S], /) -> Tensor[S]:
    """The absolute value of each element. The least value of a signed integer dtype wraps to itself."""
    return apply("abs", "abs", x)


def negative(x: Tensor[S], /) -> Tensor[S]:
    """`-x` for each element. Integers wrap."""
    return apply("negative", "neg", x)


def sign(x: Tensor[S], /) -> Tensor[S]:
    """-1, 0 or 1 for each element that is negative, zero or positive, in the dtype of `x`. NaN and -0.0 stay."""
    return apply("sign", "sign", x)


def square(x: Tensor[S], /) -> Tensor[S]:
    """`x * x` for each element. Integers wrap."""
    return apply("square", "sqr", x)
