// The functions that elementwise kernels apply, on compute types.
#pragma once
#include "types.cuh"

// clang-format off
enum class Op {
    fill, copy, cos, sin, sqr, sqrt, rsqrt, abs, neg, recip, sign, exp, log, erf, tanh, sigmoid, relu, silu, gelu_erf,
    gelu_tanh, floor, ceil, round, elu, pow, scale_add, add, sub, mul, div, maximum, minimum, eq, ne, lt, le, where,
};
// clang-format on

template <Op OP> constexpr int OPERANDS = OP == Op::fill ? 0 : OP < Op::add ? 1 : OP < Op::where ? 2 : 3;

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

// Signed overflow is undefined in C++, so integers compute unsigned.
template <typename C> using Wrapping = Either<is_float<C>, C, Word<C>>;

template <Op OP, typename C> INLINE C apply_unary(C x, C first, C second) {
    using W = Wrapping<C>;
    if constexpr (OP == Op::copy) return x;
    else if constexpr (OP == Op::scale_add) return C(W(x) * W(first) + W(second));
    else if constexpr (OP == Op::sqr) return C(W(x) * W(x));
    else if constexpr (OP == Op::neg) return C(-W(x));
    else if constexpr (OP == Op::abs && is_float<C>) return fabs(x);
    else if constexpr (OP == Op::abs) return x > 0 || !is_signed<C> ? x : C(-W(x));
    else if constexpr (OP == Op::sign) return x > 0 ? C(1) : x != 0 && x == x ? C(-1) : x;
    else if constexpr (OP == Op::cos) return cos(x);
    else if constexpr (OP == Op::sin) return sin(x);
    else if constexpr (OP == Op::sqrt) return sqrt(x);
    else if constexpr (OP == Op::rsqrt) return rsqrt(x);
    else if constexpr (OP == Op::recip) return 1 / x;
    else if constexpr (OP == Op::exp) return exp(x);
    else if constexpr (OP == Op::log) return log(x);
    else if constexpr (OP == Op::erf) return erf(x);
    else if constexpr (OP == Op::tanh) return tanh(x);
    else if constexpr (OP == Op::sigmoid) return times_sigmoid(C(1), x);
    else if constexpr (OP == Op::relu) return x < 0 ? C(0) : x;
    else if constexpr (OP == Op::silu) return times_sigmoid(x, x);
    else if constexpr (OP == Op::gelu_erf) return x * normal_cdf(x);
    else if constexpr (OP == Op::gelu_tanh)
        return times_sigmoid(x, x * (x * x * C(0.07135481627260025) + C(1.5957691216057308)));
    else if constexpr (OP == Op::floor) return floor(x);
    else if constexpr (OP == Op::ceil) return ceil(x);
    else if constexpr (OP == Op::round) return rint(x);
    else if constexpr (OP == Op::elu) return x > 0 ? x : first * expm1(x);
    else return first == 2 ? x * x : pow(x, first);
}

template <Op OP, typename C> INLINE auto apply_binary(C a, C b) {
    using W = Wrapping<C>;
    if constexpr (OP == Op::add) return C(W(a) + W(b));
    else if constexpr (OP == Op::sub) return C(W(a) - W(b));
    else if constexpr (OP == Op::mul) return C(W(a) * W(b));
    else if constexpr (OP == Op::div && is_float<C>) return a / b;
    else if constexpr (OP == Op::div) return b == 0 ? C(0) : is_signed<C> && b == C(-1) ? C(-W(a)) : C(a / b);
    else if constexpr (OP == Op::maximum) return maximum(a, b);
    else if constexpr (OP == Op::minimum) return minimum(a, b);
    else if constexpr (OP == Op::eq) return uint8(a == b);
    else if constexpr (OP == Op::ne) return uint8(a != b);
    else if constexpr (OP == Op::lt) return uint8(a < b);
    else return uint8(a <= b);
}
