"""Arithmetic and comparisons in kernels and helpers.

Two scalars are promoted much as in Python: integers become int64, `/` gives a float, `//` and `%` round down, and a mix
with a float becomes float64. A vector follows the vector language, where a scalar takes the vector's dtype. A constant
that does not fit its dtype is refused. But nothing is checked at run time, so unlike in Python:

- Overflow of int64 is undefined. That includes the step that ends a `range`, and `-2**63` with `//` or `%` by -1.
- So are `//` and `%` by 0, and a shift by a negative count or by the dtype's width or more.
- `<<` drops the bits that it shifts out, two uint64 wrap, and two float32 give a float32.
- An integer that meets a float, or `/`, is first rounded to float64, in a comparison too.
- `/` by 0 and the root of a negative number give infinity or NaN, and a `range` with a step of 0 is empty.
"""

import ast
import math
import operator
from collections.abc import Callable
from typing import Any, Final

from xnpy.kernels.cpu.frontend.values import Value, describe, is_constant, is_number
from xnpy.kernels.cpu.language import ir
from xnpy.kernels.cpu.language.pointers import Pointer
from xnpy.kernels.cpu.language.vectors import Operand, Vec, as_vec, operate, select

_OPERATORS: Final[dict[type[ast.AST], tuple[str, Callable[[Any, Any], Any]]]] = {
    ast.Add: ("+", operator.add), ast.Sub: ("-", operator.sub), ast.Mult: ("*", operator.mul),
    ast.Div: ("/", operator.truediv), ast.FloorDiv: ("//", operator.floordiv), ast.Mod: ("%", operator.mod),
    ast.Pow: ("**", operator.pow), ast.MatMult: ("@", operator.matmul),
    ast.BitAnd: ("&", operator.and_), ast.BitOr: ("|", operator.or_), ast.BitXor: ("^", operator.xor),
    ast.LShift: ("<<", operator.lshift), ast.RShift: (">>", operator.rshift),
    ast.Lt: ("<", operator.lt), ast.LtE: ("<=", operator.le), ast.Gt: (">", operator.gt), ast.GtE: (">=", operator.ge),
    ast.Eq: ("==", operator.eq), ast.NotEq: ("!=", operator.ne),
    ast.Is: ("is", operator.is_), ast.IsNot: ("is not", operator.is_not),
    ast.In: ("in", lambda item, items: item in items), ast.NotIn: ("not in", lambda item, items: item not in items),
}  # fmt: skip
_ONLY_ON_CONSTANTS: Final = {"**", "@", "is", "is not", "in", "not in"}
_KEEP_THEIR_DTYPE: Final = {"&", "|", "^", "<", "<=", ">", ">=", "==", "!="}
_INDEX_ARITHMETIC: Final = {"+": "add", "-": "sub", "*": "mul"}


def binary(node: ast.operator | ast.cmpop, lhs: Value, rhs: Value) -> Value:
    symbol, in_python = _OPERATORS[type(node)]
    if is_constant(lhs) and is_constant(rhs):
        return in_python(lhs, rhs)
    if symbol in ("is", "is not") and (lhs is None or rhs is None):
        return in_python(lhs, rhs)
    if symbol == "+" and isinstance(lhs, Pointer) and is_number(rhs):
        return lhs + rhs
    if symbol in _ONLY_ON_CONSTANTS or not (is_number(lhs) and is_number(rhs)):
        raise TypeError(f"`{symbol}` cannot take {describe(lhs)} and {describe(rhs)}")
    if symbol in ("//", "%"):
        quotient, remainder = floored_division(lhs, rhs)
        return quotient if symbol == "//" else remainder
    if _is_vector(lhs):
        return operate(symbol, *lhs.aligned(rhs))
    if _is_vector(rhs):
        right, left = rhs.aligned(lhs)
        return operate(symbol, left, right)
    return _on_scalars(symbol, as_vec(lhs), as_vec(rhs))


def _is_vector(value: Value) -> bool:
    return isinstance(value, Vec) and value.lanes > 1


def _on_scalars(symbol: str, lhs: Vec, rhs: Vec) -> Vec:
    dtype = common_dtype(lhs, rhs)
    if symbol == "/" and not (lhs.is_float or rhs.is_float):
        dtype = "float64"
    elif symbol not in _KEEP_THEIR_DTYPE and dtype not in ("float32", "float64", "uint64"):
        dtype = "int64"
    lhs, rhs = lhs.to(dtype), rhs.to(dtype)
    if dtype == "int64" and symbol in _INDEX_ARITHMETIC:
        # "nsw" promises that the result does not overflow, which LLVM needs to simplify loops and addresses.
        return lhs.like(ir.compute(f"{_INDEX_ARITHMETIC[symbol]} nsw {lhs.typed}, {rhs.name}"))
    return operate(symbol, lhs, rhs)


def common_dtype(first: Vec, second: Vec) -> str:
    """The dtype that holds both scalars."""
    if first.dtype == second.dtype:
        return first.dtype
    if first.is_float or second.is_float:
        return "float64"
    if "uint64" in (first.dtype, second.dtype):
        raise TypeError(f"no integer holds both {first} and {second}: convert one with .to")
    return "int64"


def as_index(value: Value, purpose: str) -> Vec:
    """An integer scalar as an int64."""
    if not is_number(value) or _is_vector(value) or as_vec(value).is_float or as_vec(value).dtype == "uint64":
        raise TypeError(f"{purpose} needs integers that fit in int64, got {describe(value)}")
    return as_vec(value).to("int64")


def floored_division(lhs: Value, rhs: Value) -> tuple[Vec, Vec]:
    """Python's `divmod`. The divisor must not be 0, on which the processor traps."""
    dividend, divisor = as_index(lhs, "division with a remainder"), as_index(rhs, "division with a remainder")
    if isinstance(rhs, int) and rhs == 0:
        raise ZeroDivisionError("division by zero")
    if isinstance(rhs, int) and rhs > 0 and rhs.bit_count() == 1:
        return dividend >> (rhs.bit_length() - 1), dividend & (rhs - 1)
    quotient = operate("/", dividend, divisor)
    remainder = dividend.like(ir.compute(f"srem {dividend.typed}, {divisor.name}"))
    # The processor rounds towards zero, which is up if the remainder's sign is not the divisor's.
    rounded_up = remainder.differs(0) & ((remainder ^ divisor) < 0)
    return quotient - rounded_up, remainder + select(rounded_up, divisor, 0)


def unary(node: ast.unaryop, operand: Value) -> Value:
    if isinstance(node, ast.Not):
        condition = truth(operand)
        return not condition if isinstance(condition, bool) else condition ^ True
    if not is_number(operand):
        raise TypeError(f"a sign or `~` cannot take {describe(operand)}")
    if isinstance(node, ast.UAdd):
        return operand
    if isinstance(node, ast.Invert):
        is_unsigned_vector = _is_vector(operand) and not operand.is_signed
        return binary(ast.BitXor(), operand, (1 << operand.bits) - 1 if is_unsigned_vector else -1)
    return -operand if is_constant(operand) or operand.is_float else binary(ast.Sub(), 0, operand)


def truth(value: Value) -> Vec | bool:
    """A condition: a bool if it is known while compiling, and otherwise a scalar mask."""
    if is_constant(value):
        return bool(value)
    if not isinstance(value, Vec) or value.lanes > 1:
        raise TypeError(f"a condition must be a scalar, got {describe(value)}")
    return value.to("mask")


def _best(symbol: str, first: Value, *others: Value) -> Vec:
    """As in Python, a later value wins only if it is strictly better."""
    if not others or not all(is_number(each) and not _is_vector(each) for each in (first, *others)):
        raise TypeError(f"min and max need two or more scalars, got {describe((first, *others))}")
    best = as_vec(first)
    for other in map(as_vec, others):
        dtype = common_dtype(best, other)
        best, other = best.to(dtype), other.to(dtype)
        best = select(operate(symbol, other, best), other, best)
    return best


def _magnitude(x: Operand) -> Vec:
    number = as_vec(x)
    return abs(number if number.is_float or number.lanes > 1 or number.bits == 64 else number.to("int64"))


def _square_root(x: Operand) -> Vec:
    number = as_vec(x)
    return (number if number.is_float else number.to("float64")).intrinsic("sqrt")


BUILTINS: Final[dict[object, Callable[..., Value]]] = {
    abs: _magnitude,
    divmod: floored_division,
    math.sqrt: _square_root,
    max: lambda *values: _best(">", *values),
    min: lambda *values: _best("<", *values),
}
"""What each built-in function that a kernel may call does with run-time values."""
