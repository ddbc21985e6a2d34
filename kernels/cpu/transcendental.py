"""Transcendental functions on vectors, within 4 units in the last place.

float32 uses minimax polynomials, written highest power first. float64 calls the C library for each lane.
"""

import math
from collections.abc import Sequence

from xnpy.kernels.cpu.lanes import fma
from xnpy.kernels.cpu.language import Vec, any_lane, choose, libm, select, target

# (e**r - 1 - r) / r**2, for |r| up to log(2) / 2
_EXPM1 = (0.0013946424, 0.00836656988, 0.0416662842, 0.166665435, 0.5)
# 2**r, for |r| up to 1/2
_EXP2 = (0.00132647272, 0.00967151281, 0.0555073374, 0.240222421, 0.693146978, 1.0)
# erf(x) / x in powers of x**2, up to x = 0.875
_ERF = (-0.000620328938, 0.00503218872, -0.0267914683, 0.112824552, -0.376125515, 1.12837911)
# log(erfc(x)), from 0.875 to 4
_LOG_ERFC = (0.000182886695, -0.00293142023, 0.021839967, -0.103238963, -0.63785845, -1.12733424, -0.000265266543)
# The log of the normal distribution's tail, from 0 to 6.5
_LOG_TAIL = (
    2.25101303e-06, -6.65455536e-06, -0.000390041649, 0.00527013652, -0.036632169, -0.318224281, -0.797893584,
    -0.693147004,
)  # fmt: skip

# (atan(r) - r) / r**3 in powers of r**2, up to r = 1
_ATAN = (
    0.00292068603, -0.0163679048, 0.0432118252, -0.0755221173, 0.106660038, -0.142110556, 0.199937731, -0.333331525,
)  # fmt: skip

# log(2) in two parts, the first so short that its product with an exponent is exact.
_LOG2_HIGH = 0.693359375
_LOG2_LOW = math.log(2) - _LOG2_HIGH
# Pi as a sum of parts.
# Each part is rounded down, so that all are positive and taking them 0 times from -0.0 leaves -0.0.
_PI_IN_FLOAT32 = (3.141592502593994, 1.5099578831723193e-07, 1.078060505991553e-14)
_PI_HIGH = math.floor(math.pi * 2**30) / 2**30
_PI_IN_FLOAT64 = (_PI_HIGH, math.pi - _PI_HIGH + math.sin(math.pi))
# Adding this rounds a float32 to an integer, and leaves that integer in the low bits.
_ROUNDER = 1.5 * 2**23


def _polynomial(x: Vec, coefficients: Sequence[float]) -> Vec:
    result = fma(x, coefficients[0], coefficients[1])
    for coefficient in coefficients[2:]:
        result = fma(result, x, coefficient)
    return result


def _clamp(x: Vec, low: float, high: float) -> Vec:
    """NaN stays."""
    return select(x > high, high, select(x < low, low, x))


def _split_exp(x: Vec) -> tuple[Vec, Vec]:
    """n and e**r - 1, where x = n log(2) + r. n is an int32 whose bits above the ninth are junk."""
    shifted = fma(x, 1 / math.log(2), _ROUNDER)
    n = shifted - _ROUNDER
    r = fma(n, -_LOG2_LOW, fma(n, -_LOG2_HIGH, x))
    return shifted.bitcast("int32"), fma(r * r, _polynomial(r, _EXPM1), r)


def _power_of_two(n: Vec) -> Vec:
    return ((n + 127) << 23).bitcast("float32")


def exp(x: Vec) -> Vec:
    if x.bits == 64:
        return libm("exp", x)
    n, fraction = _split_exp(_clamp(x, -104.0, 89.0))
    # Two factors, so that results near overflow and subnormal ones come out right.
    n = (n << 23) >> 23
    return (fraction + 1.0) * _power_of_two(n >> 1) * _power_of_two(n - (n >> 1))


def exp_of_negative(x: Vec) -> Vec:
    """A cheaper `exp` for x <= 0, which flushes most subnormal results to 0."""
    if x.bits == 64:
        return libm("exp", x)
    # At the clamp n is -127, whose power of two comes out as 0.
    n, fraction = _split_exp(select(x < -88.0, -88.0, x))
    return fma(fraction, _power_of_two(n), _power_of_two(n))


def expm1(x: Vec) -> Vec:
    """For x up to 88."""
    if x.bits == 64:
        return libm("expm1", x)
    n, fraction = _split_exp(select(x < -20.0, -20.0, x))
    return fma(fraction, _power_of_two(n), _power_of_two(n) - 1.0)


def tanh(x: Vec) -> Vec:
    grown = expm1(select(abs(x) > 20.0, 20.0, abs(x)) * 2.0)
    return (grown / (grown + 2.0)).intrinsic("copysign", x)


def times_sigmoid(factor: Vec | float, x: Vec) -> Vec:
    """factor / (1 + e**-x), with no overflow on the way."""
    small = exp_of_negative(-abs(x))
    return select(x < 0, small, 1.0) * factor / (small + 1.0)


def log(x: Vec) -> Vec:
    if x.bits == 64:
        return libm("log", x)
    subnormal = x < 2.0**-126
    bits = select(subnormal, x * 2.0**23, x).bitcast("int32")
    # x = m 2**n with m from sqrt(1/2) to sqrt(2), and log(m) = 2 atanh(s).
    n = (bits - 0x3F3504F3) >> 23
    f = (bits - (n << 23)).bitcast("float32") - 1.0
    s = f / (f + 2.0)
    series = s * s * _polynomial(s * s, (2 / 9, 2 / 7, 2 / 5, 2 / 3))
    exponent = select(subnormal, n - 23, n).to("float32")
    result = fma(exponent, _LOG2_HIGH, fma(exponent, _LOG2_LOW, fma(s, series - f, f)))
    return select(x > 0, select(x < math.inf, result, x), select(x.equals(0), -math.inf, x * math.nan))


def erf(x: Vec) -> Vec:
    if x.bits == 64:
        return libm("erf", x)
    far = 1.0 - exp_of_negative(_polynomial(_clamp(abs(x), 0.875, 4.0), _LOG_ERFC))
    return select(abs(x) < 0.875, x * _polynomial(x * x, _ERF), far.intrinsic("copysign", x))


def _moderate_exp2(x: Vec) -> Vec:
    """2**x for |x| up to 125, in two thirds of the steps of `exp`."""
    shifted = x + _ROUNDER
    fraction = _polynomial(x - (shifted - _ROUNDER), _EXP2)
    return (fraction.bitcast("int32") + (shifted.bitcast("int32") << 23)).bitcast("float32")


def normal_cdf(x: Vec) -> Vec:
    """Accurate in absolute terms."""
    if x.bits == 64:
        return libm("erfc", x * -math.sqrt(0.5)) * 0.5
    exponent = _polynomial(abs(x), [each / math.log(2) for each in _LOG_TAIL])
    tail = select(abs(x) > 6.5, 0.0, _moderate_exp2(exponent))
    return select(x < 0, tail, 1.0 - tail)


def _less_half_turns(x: Vec, *, cosine: bool) -> tuple[Vec, Vec]:
    """x less the nearest zero of the function, and an int32 whose last bit says whether that flips the sign."""
    # With a fused product, float32 and three parts of pi lose nothing. Without one, it takes float64 and short parts.
    is_fused = target().has("fma") or target().architecture == "arm64"
    r, rounder, parts = (x, _ROUNDER, _PI_IN_FLOAT32) if is_fused else (x.to("float64"), 1.5 * 2**52, _PI_IN_FLOAT64)
    shifted = fma(r, 1 / math.pi, 0.5) + rounder if cosine else fma(r, 1 / math.pi, rounder)
    half_turns = shifted - rounder - (0.5 if cosine else 0.0)
    for part in parts:
        r = fma(half_turns, -part, r)
    return r.to("float32"), shifted.bitcast(f"int{shifted.bits}").to("int32")


def sine(x: Vec, *, cosine: bool) -> Vec:
    name = "cos" if cosine else "sin"
    if x.bits == 64:
        return libm(name, x)

    def by_series() -> Vec:
        r, turns = _less_half_turns(x, cosine=cosine)
        series = _polynomial(r * r, [(-1) ** k / math.factorial(2 * k + 1) for k in range(6, 0, -1)])
        # A cube of +0.0 times the negative series leaves either zero as it is.
        cube = fma(r * r, r, 0.0)
        return (fma(cube, series, r).bitcast("int32") ^ (turns << 31)).bitcast("float32")

    result: Vec = choose(any_lane(abs(x) > 2.0**20).equals(0), by_series, lambda: libm(name, x))
    return result


def atan2(y: Vec, x: Vec) -> Vec:
    if x.bits == 64:
        return libm("atan2", y, x)
    is_steep = abs(y) > abs(x)
    ratio = select(is_steep, abs(x), abs(y)) / select(is_steep, abs(y), abs(x))
    # Two zeros or two infinities have no quotient.
    ratio = select(abs(x).equals(abs(y)), select(x.equals(0), abs(x), 1.0), ratio)
    angle = fma(ratio * ratio * ratio, _polynomial(ratio * ratio, _ATAN), ratio)
    angle = select(is_steep, math.pi / 2 - angle, angle)
    return select(x.bitcast("int32") < 0, math.pi - angle, angle).intrinsic("copysign", y)


def _wide_log2(x: Vec) -> Vec:
    """Of float32 values from 0 on, as float64 with 12 good digits."""
    wide = x.to("float64")
    n = (wide.bitcast("int64") - 0x3FE6A09E667F3BCD) >> 52
    m = (wide.bitcast("int64") - (n << 52)).bitcast("float64")
    s = (m - 1.0) / (m + 1.0)
    result = fma(s, _polynomial(s * s, [2 / math.log(2) / k for k in range(13, 0, -2)]), n.to("int32").to("float64"))
    return select(wide > 0, select(wide < math.inf, result, wide), select(wide.equals(0), -math.inf, wide))


def _wide_exp2(x: Vec) -> Vec:
    """Of float64 values, as float32."""
    x, rounder = _clamp(x, -200.0, 200.0), 1.5 * 2**52
    shifted = x + rounder
    fraction = _polynomial(x - (shifted - rounder), [math.log(2) ** k / math.factorial(k) for k in range(8, -1, -1)])
    return (fraction * ((shifted.bitcast("int64") + 1023) << 52).bitcast("float64")).to("float32")


def power(x: Vec, y: Vec) -> Vec:
    """float32 goes through float64, so a result that it holds, such as 2**10, is exact."""
    if x.bits == 64:
        return libm("pow", x, y)
    size = _wide_exp2(_wide_log2(abs(x)) * y.to("float64"))
    size = select(y.equals(0) | x.equals(1) | (x.equals(-1) & y.equals(y)), 1.0, size)
    is_whole, half = y.intrinsic("floor").equals(y), y * 0.5
    signed = select(is_whole & half.intrinsic("floor").differs(half), size.intrinsic("copysign", x), size)
    return select(is_whole, signed, select((x < 0) & (x > -math.inf), math.nan, size))


def fmod(x: Vec, y: Vec) -> Vec:
    if x.bits == 64:
        return libm("fmod", x, y)
    wide, divisor = x.to("float64"), y.to("float64")
    times = (wide / divisor).intrinsic("trunc")
    # float64 holds the product of a float32 and a quotient of 28 bits.
    is_exact = (abs(times) < 2.0**28) & (abs(divisor) < math.inf)
    rest = (wide - times * divisor).to("float32").intrinsic("copysign", x)
    result: Vec = choose(any_lane(is_exact.equals(False)).equals(0), lambda: rest, lambda: libm("fmod", x, y))
    return result
