"""Every elementwise function of the CPU backend, with what it costs. All kernels that apply one find it here."""

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Final

from xnpy.kernels.cpu import transcendental
from xnpy.kernels.cpu.lanes import fma, maximum, minimum
from xnpy.kernels.cpu.language import Vec, choose, constant, counting, on_stack, select

_CHEAP: Final = 0.3
_DIVISION: Final = 0.4
_POLYNOMIAL: Final = 2.0
_POWER: Final = 8.0


@dataclass(frozen=True)
class Function:
    apply: Callable[..., Vec]
    """Takes its vectors, then its scalars."""
    vectors: int = 1
    scalars: int = 0
    cycles: float = _CHEAP
    """What one element costs. It decides from which size on threads share the work."""
    is_one_chain: bool = False
    """Whether each step waits so long for the one before that several vectors take little more time than one."""

    @property
    def is_costly(self) -> bool:
        return self.cycles > _CHEAP


def _sign(x: Vec) -> Vec:
    return select(x > 0, 1, select(x < 0, -1, x) if x.is_float or x.is_signed else x)


def _divide(lhs: Vec, rhs: Vec) -> Vec:
    if lhs.is_float:
        return lhs / rhs
    # The processor traps on x / 0 and on MIN / -1.
    negates = rhs.equals(-1) if rhs.is_signed else constant(False, "mask", rhs.lanes)
    quotient = lhs / select(rhs.equals(0) | negates, 1, rhs)
    return select(rhs.equals(0), 0, select(negates, -lhs, quotient))


def _gelu_tanh(x: Vec) -> Vec:
    return transcendental.times_sigmoid(x, x * fma(x * x, 0.044715, 1.0) * math.sqrt(8 / math.pi))


def _elu(x: Vec, alpha: Vec) -> Vec:
    return select(x > 0, x, transcendental.expm1(x) * alpha)


def _power(x: Vec, exponent: Vec) -> Vec:
    if x.is_float:
        return transcendental.power(x, exponent)
    # A negative exponent counts as a huge one, which is right for the bases whose result is not 0.
    bits = exponent.bitcast(f"uint{x.bits}")
    result, square = on_stack(constant(1, x.dtype, x.lanes)), on_stack(x)
    in_use = bits.fold(operator.or_)
    with counting(
        0, select(in_use < 16, constant(4, "int64"), select(in_use > 127, constant(x.bits, "int64"), 7))
    ) as i:
        so_far, factor = result.read(x.lanes), square.read(x.lanes)
        result.write(select((bits >> i & 1).differs(0), so_far * factor, so_far))
        square.write(factor * factor)
    return select((exponent < 0) & abs(x).differs(1), 0, result.read(x.lanes))


def _shift_left(x: Vec, count: Vec) -> Vec:
    return select((count >= 0) & (count < x.bits), x << count, 0)


def _shift_right(x: Vec, count: Vec) -> Vec:
    return select((count >= 0) & (count < x.bits), x >> count, x >> x.bits - 1 if x.is_signed else 0)


def _scalar_power(x: Vec, exponent: Vec) -> Vec:
    """Squares and cubes are multiplied out, since models often write them as powers."""

    def otherwise() -> Vec:
        return choose(exponent.equals(3), lambda: x * x * x, lambda: _power(*x.aligned(exponent)), likely=False)

    return choose(exponent.equals(2), lambda: x * x, otherwise, likely=False)


FUNCTIONS: Final = {
    "copy": Function(lambda x: x),
    "abs": Function(abs),
    "neg": Function(operator.neg),
    "sign": Function(_sign),
    "sqr": Function(lambda x: x * x),
    "sqrt": Function(lambda x: x.intrinsic("sqrt"), cycles=_DIVISION),
    "rsqrt": Function(lambda x: 1.0 / x.intrinsic("sqrt"), cycles=_DIVISION),
    "recip": Function(lambda x: 1.0 / x, cycles=_DIVISION),
    "relu": Function(lambda x: select(x < 0, 0.0, x)),
    "floor": Function(lambda x: x.intrinsic("floor")),
    "ceil": Function(lambda x: x.intrinsic("ceil")),
    "round": Function(lambda x: x.intrinsic("rint")),
    "cos": Function(lambda x: transcendental.sine(x, cosine=True), cycles=_POLYNOMIAL),
    "sin": Function(lambda x: transcendental.sine(x, cosine=False), cycles=_POLYNOMIAL),
    "exp": Function(transcendental.exp, cycles=_POLYNOMIAL),
    "log": Function(transcendental.log, cycles=_POLYNOMIAL),
    "erf": Function(transcendental.erf, cycles=_POLYNOMIAL),
    "tanh": Function(transcendental.tanh, cycles=_POLYNOMIAL, is_one_chain=True),
    "sigmoid": Function(lambda x: transcendental.times_sigmoid(1.0, x), cycles=_POLYNOMIAL, is_one_chain=True),
    "silu": Function(lambda x: transcendental.times_sigmoid(x, x), cycles=_POLYNOMIAL, is_one_chain=True),
    "gelu_erf": Function(lambda x: x * transcendental.normal_cdf(x), cycles=_POLYNOMIAL, is_one_chain=True),
    "gelu_tanh": Function(_gelu_tanh, cycles=_POLYNOMIAL, is_one_chain=True),
    "elu": Function(_elu, scalars=1, cycles=_POLYNOMIAL),
    "pow": Function(_scalar_power, scalars=1, cycles=_POWER),
    "scale_add": Function(fma, scalars=2),
    "add": Function(operator.add, vectors=2),
    "sub": Function(operator.sub, vectors=2),
    "mul": Function(operator.mul, vectors=2),
    "div": Function(_divide, vectors=2, cycles=_DIVISION),
    "maximum": Function(maximum, vectors=2),
    "minimum": Function(minimum, vectors=2),
    "atan2": Function(transcendental.atan2, vectors=2, cycles=_POLYNOMIAL),
    "copysign": Function(lambda x, sign: x.intrinsic("copysign", sign), vectors=2),
    "fmod": Function(transcendental.fmod, vectors=2, cycles=_POLYNOMIAL),
    "power": Function(_power, vectors=2, cycles=_POWER),
    "bitwise_and": Function(operator.and_, vectors=2),
    "bitwise_or": Function(operator.or_, vectors=2),
    "bitwise_xor": Function(operator.xor, vectors=2),
    "shift_left": Function(_shift_left, vectors=2),
    "shift_right": Function(_shift_right, vectors=2),
    "eq": Function(Vec.equals, vectors=2),
    "ne": Function(Vec.differs, vectors=2),
    "lt": Function(operator.lt, vectors=2),
    "le": Function(operator.le, vectors=2),
    "gt": Function(operator.gt, vectors=2),
    "ge": Function(operator.ge, vectors=2),
    "where": Function(lambda condition, on_true, on_false: select(condition.differs(0), on_true, on_false), vectors=3),
}


def function_named(kind: str) -> Function:
    if kind not in FUNCTIONS:
        raise ValueError(f"the CPU backend has no elementwise function {kind!r}")
    return FUNCTIONS[kind]
