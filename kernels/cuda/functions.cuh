// The elementwise functions, on compute types. Each is defined here once, for every kernel that applies it.
#pragma once
#include "types.cuh"

INLINE float64 normal_cdf(float64 x) { return normcdf(x); }

// The tail is exp of a minimax polynomial: accurate in absolute terms, at half the cost of erff.
INLINE float32 normal_cdf(float32 x) {
    const float32 t = fabsf(x);
    float32 log_tail = 2.25101303e-06f;
    log_tail = fmaf(log_tail, t, -6.65455536e-06f);
    log_tail = fmaf(log_tail, t, -0.000390041649f);
    log_tail = fmaf(log_tail, t, 0.00527013652f);
    log_tail = fmaf(log_tail, t, -0.036632169f);
    log_tail = fmaf(log_tail, t, -0.318224281f);
    log_tail = fmaf(log_tail, t, -0.797893584f);
    log_tail = fmaf(log_tail, t, -0.693147004f);
    const float32 tail = t > 6.5f ? 0.0f : fast_exp(log_tail);
    return x < 0 ? tail : 1 - tail;
}

// The divisor is from 1 to 2, where the fast division is good to 2 units in the last place.
template <typename C> INLINE C times_sigmoid(C factor, C x) {
    const C small = exp(-fabs(x)), numerator = x < 0 ? small * factor : factor;
    if constexpr (is_same<C, float32>) return __fdividef(numerator, 1 + small);
    else return numerator / (1 + small);
}

// Signed overflow is undefined in C++, so integers compute unsigned, and wide enough not to be promoted to int.
template <typename C> using Wrapping = Either<is_float<C>, C, Either<sizeof(C) == 8, uint64, uint32>>;

template <typename C> INLINE C negated(C x) { return C(-Wrapping<C>(x)); }

template <typename C> INLINE C magnitude_of(C x) {
    if constexpr (is_float<C>) return fabs(x);
    else return x > 0 || !is_signed<C> ? x : negated(x);
}

// Unlike `+`, these never fuse with a product before them. That would change the last bit, and x - x might not be 0.
INLINE float32 plus(float32 a, float32 b) { return __fadd_rn(a, b); }
INLINE float64 plus(float64 a, float64 b) { return __dadd_rn(a, b); }
template <typename C> INLINE C plus(C a, C b) { return Wrapping<C>(a) + Wrapping<C>(b); }

template <typename C> INLINE C quotient(C a, C b) {
    if constexpr (is_float<C>) return a / b;
    else return b == 0 ? C(0) : is_signed<C> && b == C(-1) ? negated(a) : C(a / b);
}

template <typename C> INLINE C raised(C base, C exponent) {
    if constexpr (is_float<C>) {
        // The library's result may be off by a rounding, where a whole power of a whole number should be exact.
        const C result = pow(base, exponent);
        return exponent >= 0 && rint(exponent) == exponent && rint(base) == base ? rint(result) : result;
    } else {
        if (is_signed<C> && int64(exponent) < 0) return magnitude_of(base) != 1 ? C(0) : exponent & 1 ? base : C(1);
        Wrapping<C> result = 1;
        for (Wrapping<C> square = base, bits = exponent; bits; square *= square, bits >>= 1)
            if (bits & 1) result *= square;
        return result;
    }
}

template <typename C> INLINE bool is_a_bit_of(C count) { return Word<C>(count) < 8 * sizeof(C); }

// A function is a struct that has the name of its kind, so a kind that is not defined here does not compile. `of` takes
// its OPERANDS, and then the op's two scalars, which most functions ignore.
#define FUNCTION(NAME, COUNT, RESULT, FORMULA, ...)                                                                    \
    struct NAME {                                                                                                      \
        static constexpr int OPERANDS = COUNT;                                                                         \
        template <typename C, typename W = Wrapping<C>>                                                                \
        static INLINE RESULT of(__VA_ARGS__, C first = 0, C second = 0) {                                              \
            return FORMULA;                                                                                            \
        }                                                                                                              \
    }
#define UNARY(NAME, FORMULA) FUNCTION(NAME, 1, C, FORMULA, C x)
#define BINARY(NAME, FORMULA) FUNCTION(NAME, 2, C, FORMULA, C a, C b)
#define COMPARISON(NAME, FORMULA) FUNCTION(NAME, 2, uint8, FORMULA, C a, C b)

// Within this namespace, `::` picks the library's function over the struct of the same name.
namespace Op {
struct fill {
    static constexpr int OPERANDS = 0;
    template <typename C> static INLINE C of(C first, C) { return first; }
};

UNARY(copy, x);
UNARY(scale_add, W(x) * W(first) + W(second));
UNARY(sqr, W(x) * W(x));
UNARY(neg, negated(x));
UNARY(abs, magnitude_of(x));
UNARY(sign, x > 0 ? C(1) : x != 0 && x == x ? C(-1) : x);
UNARY(cos, ::cos(x));
UNARY(sin, ::sin(x));
UNARY(sqrt, ::sqrt(x));
UNARY(rsqrt, ::rsqrt(x));
UNARY(recip, 1 / x);
UNARY(exp, ::exp(x));
UNARY(log, ::log(x));
UNARY(erf, ::erf(x));
UNARY(tanh, ::tanh(x));
UNARY(sigmoid, times_sigmoid(C(1), x));
UNARY(relu, x < 0 ? C(0) : x);
UNARY(silu, times_sigmoid(x, x));
UNARY(gelu_erf, normal_cdf(x) * x);
UNARY(gelu_tanh, times_sigmoid(x, (x * x * C(0.07135481627260025) + C(1.5957691216057308)) * x));
UNARY(floor, ::floor(x));
UNARY(ceil, ::ceil(x));
UNARY(round, rint(x));
UNARY(elu, x > 0 ? x : first * expm1(x));
UNARY(pow, first == 2 ? x * x : first == 3 ? x * x * x : ::pow(x, first));

BINARY(add, plus(a, b));
BINARY(sub, plus(a, negated(b)));
BINARY(mul, W(a) * W(b));
BINARY(div, quotient(a, b));
BINARY(maximum, ::maximum(a, b));
BINARY(minimum, ::minimum(a, b));
BINARY(atan2, ::atan2(a, b));
BINARY(copysign, ::copysign(a, b));
BINARY(fmod, ::fmod(a, b));
BINARY(power, raised(a, b));
BINARY(bitwise_and, W(a) & W(b));
BINARY(bitwise_or, W(a) | W(b));
BINARY(bitwise_xor, W(a) ^ W(b));
BINARY(shift_left, is_a_bit_of(b) ? W(a) << b : 0);
BINARY(shift_right, is_a_bit_of(b) ? C(a >> b) : is_signed<C> ? C(a >> 8 * sizeof(C) - 1) : C(0));

COMPARISON(eq, a == b);
COMPARISON(ne, a != b);
COMPARISON(lt, a < b);
COMPARISON(le, a <= b);

FUNCTION(where, 3, C, condition ? a : b, uint8 condition, C a, C b);
} // namespace Op

#undef FUNCTION
#undef UNARY
#undef BINARY
#undef COMPARISON
