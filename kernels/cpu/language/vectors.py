"""Vectors and scalars, whose operators emit instructions.

A vector is usually 16 lanes on every processor: two AVX2 registers, one AVX-512 register, four NEON ones. LLVM lowers
its operations to whatever the target has, so kernels are portable, vectorised even in place, and add in one fixed order
without fast-math flags.

In a plain function a scalar is a vector of one lane, so that the same code serves both: it keeps its dtype, and a
Python number takes that dtype. Only kernels and helpers promote scalars (`frontend/operators.py`). What makes sense
only with promotion is refused here: arithmetic on masks, `/` on integer scalars, and a scalar that would be narrowed.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Final, TypeAlias

from xnpy.kernels.cpu.language import dtypes, ir
from xnpy.kernels.cpu.target import LANES

Operand: TypeAlias = "Vec | float"

# For each operator, its instruction on floats, on signed integers and on unsigned ones.
_ARITHMETIC: Final = {
    "+": ("fadd", "add", "add"),
    "-": ("fsub", "sub", "sub"),
    "*": ("fmul", "mul", "mul"),
    "/": ("fdiv", "sdiv", "udiv"),
    "&": (None, "and", "and"),
    "|": (None, "or", "or"),
    "^": (None, "xor", "xor"),
    "<<": (None, "shl", "shl"),
    ">>": (None, "ashr", "lshr"),
}
_COMPARISONS: Final = {
    "<": ("fcmp olt", "icmp slt", "icmp ult"),
    "<=": ("fcmp ole", "icmp sle", "icmp ule"),
    ">": ("fcmp ogt", "icmp sgt", "icmp ugt"),
    ">=": ("fcmp oge", "icmp sge", "icmp uge"),
    "==": ("fcmp oeq", "icmp eq", "icmp eq"),
    "!=": ("fcmp une", "icmp ne", "icmp ne"),
}
_INSTRUCTIONS: Final = _ARITHMETIC | _COMPARISONS


def operate(symbol: str, lhs: Vec, rhs: Vec) -> Vec:
    """An operator on two values of one type. Integers wrap, and their `/` truncates."""
    on_floats, on_signed, on_unsigned = _INSTRUCTIONS[symbol]
    instruction = on_floats if lhs.is_float else on_signed if lhs.is_signed else on_unsigned
    if instruction is None:
        raise TypeError(f"`{symbol}` needs integers, got {lhs}")
    if lhs.dtype == "mask" and symbol in ("+", "-", "*", "/", "<<", ">>"):
        raise TypeError(f"`{symbol}` cannot take {lhs}: convert it with .to")
    if symbol in ("<<", ">>") and rhs.known is not None and not 0 <= rhs.known < lhs.bits:
        raise ValueError(f"{lhs} cannot be shifted by {rhs.known}")
    result = ir.compute(f"{instruction} {lhs.typed}, {rhs.name}")
    return Vec(result, "mask" if symbol in _COMPARISONS else lhs.dtype, lhs.lanes)


def _operator(symbol: str, *, reflected: bool = False) -> Callable[[Vec, Operand], Vec]:
    def method(self: Vec, other: Operand) -> Vec:
        mine, theirs = self.aligned(other)
        if symbol == "/" and mine.lanes == 1 and not mine.is_float:
            raise TypeError("a plain function cannot divide integer scalars: convert them with .to, or mark it @helper")
        return operate(symbol, theirs, mine) if reflected else operate(symbol, mine, theirs)

    return method


class Vec:
    """A vector, or with one lane a scalar. A scalar operand takes the dtype of the vector that it meets."""

    __slots__ = ("dtype", "known", "lanes", "name", "type")

    def __init__(self, name: str, dtype: str, lanes: int = 1, known: float | None = None) -> None:
        self.name, self.dtype, self.lanes = name, dtype, lanes
        self.known = known
        """The value of every lane, if this is a `constant`."""
        self.type = dtypes.llvm_type(dtype, lanes)

    def __str__(self) -> str:
        return self.dtype if self.lanes == 1 else f"{self.lanes} lanes of {self.dtype}"

    @property
    def typed(self) -> str:
        return f"{self.type} {self.name}"

    @property
    def bits(self) -> int:
        return dtypes.BITS[self.dtype]

    @property
    def is_float(self) -> bool:
        return dtypes.is_float(self.dtype)

    @property
    def is_signed(self) -> bool:
        return dtypes.is_signed(self.dtype)

    __add__ = __radd__ = _operator("+")
    __mul__ = __rmul__ = _operator("*")
    __sub__, __rsub__ = _operator("-"), _operator("-", reflected=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", reflected=True)
    __and__, __or__, __xor__ = _operator("&"), _operator("|"), _operator("^")
    __lshift__, __rshift__ = _operator("<<"), _operator(">>")
    __lt__, __le__, __gt__, __ge__ = _operator("<"), _operator("<="), _operator(">"), _operator(">=")
    equals, differs = _operator("=="), _operator("!=")

    def __eq__(self, other: object) -> bool:
        raise TypeError("a plain function compares run-time values with .equals and .differs")

    def __neg__(self) -> Vec:
        return self.like(ir.compute(f"fneg {self.typed}")) if self.is_float else 0 - self

    def __abs__(self) -> Vec:
        return self.intrinsic("fabs") if self.is_float else select(self < 0, -self, self)

    def __bool__(self) -> bool:
        raise TypeError("a plain function cannot branch on a run-time value: use select or choose, or mark it @helper")

    def like(self, name: str) -> Vec:
        return Vec(name, self.dtype, self.lanes)

    def aligned(self, other: Operand) -> tuple[Vec, Vec]:
        """Both operands in one type: that of the vector if only one is a vector, and otherwise this one's."""
        if not isinstance(other, Vec):
            return self, constant(other, self.dtype, self.lanes)
        if self.lanes == 1 < other.lanes:
            return self._converted_like(other), other
        return self, other._converted_like(self)

    def _converted_like(self, model: Vec) -> Vec:
        # Only a scalar that meets a vector may be narrowed.
        narrows = self.lanes == model.lanes and self.bits > model.bits
        if self.lanes not in (1, model.lanes) or narrows or (self.is_float and not model.is_float):
            raise TypeError(f"the operands do not match: {model} and {self}")
        return self.to(model.dtype).splat(model.lanes)

    def splat(self, lanes: int = LANES) -> Vec:
        """A scalar in every lane."""
        if self.lanes == lanes:
            return self
        if self.lanes > 1:
            raise TypeError(f"{self} cannot fill {lanes} lanes")
        vector = dtypes.llvm_type(self.dtype, lanes)
        first = ir.compute(f"insertelement {vector} poison, {self.typed}, i64 0")
        spread = ir.compute(f"shufflevector {vector} {first}, {vector} poison, <{lanes} x i32> zeroinitializer")
        return Vec(spread, self.dtype, lanes)

    def shuffle(self, picks: Sequence[int], other: Vec | None = None) -> Vec:
        """The lanes at `picks`, counting on into `other`."""
        if len(picks) == 1:
            return Vec(ir.compute(f"extractelement {self.typed}, i64 {picks[0]}"), self.dtype)
        second = f"{self.type} poison" if other is None else other.typed
        shuffled = ir.compute(f"shufflevector {self.typed}, {second}, {listed(picks, 'int32').typed}")
        return Vec(shuffled, self.dtype, len(picks))

    def halves(self) -> tuple[Vec, Vec]:
        return self.shuffle(range(self.lanes // 2)), self.shuffle(range(self.lanes // 2, self.lanes))

    def fold(self, combine: Callable[[Vec, Vec], Vec]) -> Vec:
        """All lanes combined into a scalar, as a tree."""
        return self if self.lanes == 1 else combine(*self.halves()).fold(combine)

    def intrinsic(self, name: str, *others: Operand) -> Vec:
        """One of LLVM's functions whose operands and result share a type."""
        operands = [self.aligned(other)[1] for other in others]
        suffix = dtypes.intrinsic_suffix(self.dtype, self.lanes)
        return self.like(ir.call_external(self.type, f"llvm.{name}.{suffix}", self, *operands))

    def _cast(self, instruction: str, dtype: str, lanes: int) -> Vec:
        type = dtypes.llvm_type(dtype, lanes)
        name = self.name if type == self.type else ir.compute(f"{instruction} {self.typed} to {type}")
        return Vec(name, dtype, lanes)

    def bitcast(self, dtype: str) -> Vec:
        """The same bits, as however many lanes of `dtype` they fill."""
        return self._cast("bitcast", dtype, self.lanes * self.bits // dtypes.BITS[dtype])

    def to(self, dtype: str) -> Vec:
        """Convert as C does. A float must be within an integer dtype's range."""
        if dtype == self.dtype:
            return self
        if dtype == "mask":
            return self.differs(0)
        widens = dtypes.BITS[dtype] > self.bits
        if self.is_float and dtypes.is_float(dtype):
            instruction = "fpext" if widens else "fptrunc"
        elif self.is_float:
            instruction = "fptosi" if dtypes.is_signed(dtype) else "fptoui"
        elif dtypes.is_float(dtype):
            instruction = "sitofp" if self.is_signed else "uitofp"
        elif widens:
            instruction = "sext" if self.is_signed else "zext"
        else:
            instruction = "trunc"
        return self._cast(instruction, dtype, self.lanes)

    def saturated(self, dtype: str) -> Vec:
        """A float truncated into an integer dtype's range, with NaN as 0."""
        # LLVM's saturating conversions go one lane at a time on x86.
        values = dtypes.integer_range(dtype)
        x = select(self.equals(self), self, 0.0)
        x = select(x > values.start, x, values.start)
        if dtypes.BITS[dtype] < 32:
            return select(x < values[-1], x, values[-1]).to("int32").to(dtype)
        # The largest value of a wide integer is no float, so it is put in afterwards.
        return select(x < values.stop, x.to(dtype), values[-1])


def constant(value: float, dtype: str, lanes: int = 1) -> Vec:
    if not isinstance(value, int | float):
        raise TypeError(f"expected a number, got {value}")
    lane = Vec(dtypes.literal(value, dtype), dtype, known=value)
    return lane if lanes == 1 else Vec(f"splat ({lane.typed})", dtype, lanes, value)


def listed(integers: Sequence[int], dtype: str) -> Vec:
    lane = dtypes.llvm_type(dtype)
    return Vec("<" + ", ".join(f"{lane} {each}" for each in integers) + ">", dtype, len(integers))


def joined(parts: Sequence[Vec]) -> Vec:
    """Vectors of one type, end to end. Their number is a power of two."""
    if len(parts) == 1:
        return parts[0]
    first, second = joined(parts[: len(parts) // 2]), joined(parts[len(parts) // 2 :])
    return first.shuffle(range(2 * first.lanes), second)


def lane_numbers(dtype: str, lanes: int = LANES) -> Vec:
    return listed(range(lanes), dtype)


def extreme(dtype: str, *, highest: bool) -> Vec:
    """The value of `dtype` that every other is below, or above."""
    if dtypes.is_float(dtype):
        return constant(math.inf if highest else -math.inf, dtype)
    return constant(dtypes.integer_range(dtype)[-1 if highest else 0], dtype)


def as_vec(value: Operand) -> Vec:
    """A Python number as a scalar: a mask, an int64 or a float64."""
    if isinstance(value, Vec):
        return value
    if isinstance(value, bool):
        return constant(value, "mask")
    return constant(value, "int64" if isinstance(value, int) else "float64")


def select(condition: Vec, on_true: Operand, on_false: Operand) -> Vec:
    """Lane by lane. At least one of the two values is a `Vec`."""
    if condition.dtype != "mask":
        raise TypeError(f"select needs the result of a comparison, got {condition}")
    if isinstance(on_true, Vec):
        first, second = on_true.aligned(on_false)
    else:
        second, first = as_vec(on_false).aligned(on_true)
    if condition.lanes > 1:
        first, second = first.splat(condition.lanes), second.splat(condition.lanes)
    return first.like(ir.compute(f"select {condition.typed}, {first.typed}, {second.typed}"))


def any_lane(mask: Vec) -> Vec:
    return mask.bitcast(f"uint{mask.lanes}").differs(0)
