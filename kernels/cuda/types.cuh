// The dtypes under their Python names, and the contract's conversions. No toolkit header is needed.
#pragma once

#define INLINE __device__ __forceinline__

using int8 = signed char;
using uint8 = unsigned char;
using int16 = short;
using uint16 = unsigned short;
using int32 = int;
using uint32 = unsigned int;
using int64 = long long;
using uint64 = unsigned long long;
using float32 = float;
using float64 = double;
struct float8_e4m3fn {
    uint8 bits;
};
struct float8_e5m2 {
    uint8 bits;
};
struct float16 {
    uint16 bits;
};
struct bfloat16 {
    uint16 bits;
};

template <typename A, typename B> constexpr bool is_same = false;
template <typename A> constexpr bool is_same<A, A> = true;
template <bool FIRST, typename A, typename B> struct Choice {
    using type = A;
};
template <typename A, typename B> struct Choice<false, A, B> {
    using type = B;
};
template <bool FIRST, typename A, typename B> using Either = typename Choice<FIRST, A, B>::type;

template <typename T> constexpr bool is_half = is_same<T, float16> || is_same<T, bfloat16>;
template <typename T> constexpr bool is_float8 = is_same<T, float8_e4m3fn> || is_same<T, float8_e5m2>;
template <typename T>
constexpr bool is_float = is_float8<T> || is_half<T> || is_same<T, float32> || is_same<T, float64>;
template <typename T>
constexpr bool is_signed = is_same<T, int8> || is_same<T, int16> || is_same<T, int32> || is_same<T, int64>;

// The type that arithmetic runs in, the type of a scalar argument, and the unsigned type of the same width.
template <typename T> using Compute = Either<is_half<T> || is_float8<T>, float32, Either<is_same<T, bool>, uint8, T>>;
template <typename T> using Scalar = Either<is_float<T>, float64, int64>;
template <typename T>
using Word = Either<sizeof(T) == 1, uint8, Either<sizeof(T) == 2, uint16, Either<sizeof(T) == 4, uint32, uint64>>>;

template <typename To, typename From> INLINE To bit_cast(From from) {
    static_assert(sizeof(To) == sizeof(From));
    union {
        From from;
        To to;
    } both{from};
    return both.to;
}

template <typename T> INLINE T highest() {
    if constexpr (is_float<T>) return T(__int_as_float(0x7F800000));
    else return T(Word<T>(~0ull) >> int(is_signed<T>));
}

template <typename T> INLINE T lowest() {
    if constexpr (is_float<T>) return -highest<T>();
    else return T(~highest<T>());
}

// Two float8 values as two of float16, which holds them exactly. The first is in the low bits of both.
template <typename T> INLINE uint32 float8_pair_as_float16(uint16 pair) {
    if constexpr (is_same<T, float8_e5m2>) {
        return __byte_perm(pair, 0, 0x1404);
    } else {
        uint32 halves;
#if __CUDA_ARCH__ >= 890
        asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
#else
        // Moved into a float16's fields, a value is too small by 2**8, subnormals included. Only NaN, whose seven bits
        // are all set, carries into the top bit of that exponent.
        const uint32 spread = __byte_perm(pair, 0, 0x1404), magnitudes = spread >> 1 & 0x3F803F80;
        halves = (spread & 0x80008000) | magnitudes | ((magnitudes + 0x00800080) & 0x40004000);
        asm("mul.rn.f16x2 %0, %0, %1;" : "+r"(halves) : "r"(0x5C005C00));
#endif
        return halves;
    }
}

template <typename T> INLINE Compute<T> widen(T x) {
    if constexpr (is_same<T, bfloat16>) {
        return __uint_as_float(uint32(x.bits) << 16);
    } else if constexpr (is_same<T, float16>) {
        float32 wide;
        asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
        return wide;
    } else if constexpr (is_float8<T>) {
        return widen(float16{uint16(float8_pair_as_float16<T>(x.bits))});
    } else {
        return x;
    }
}

// Inexact values go to their odd neighbour, so that rounding to fewer bits is as good as rounding once.
template <typename From> INLINE float32 to_odd_float32(From x) {
    if constexpr (is_same<From, float32> || sizeof(From) <= 2) {
        return x;
    } else if constexpr (is_same<From, float64>) {
        const float32 cut = __double2float_rz(x);
        return __uint_as_float(__float_as_uint(cut) | uint32(float64(cut) != x));
    } else if constexpr (is_same<From, uint64>) {
        const float32 cut = __ull2float_rz(x);
        return __uint_as_float(__float_as_uint(cut) | uint32(uint64(cut) != x));
    } else {
        const float32 cut = __ll2float_rz(int64(x));
        return __uint_as_float(__float_as_uint(cut) | uint32(int64(cut) != int64(x)));
    }
}

INLINE uint32 bfloat16_bits(float32 x) {
    const uint32 word = __float_as_uint(x);
    return x != x ? 0x7FC0 : (word + 0x7FFF + (word >> 16 & 1)) >> 16;
}

// Two values rounded to a half type, the first in the low bits.
template <typename T> INLINE uint32 half_pair(float32 low, float32 high) {
    uint32 pair;
#if __CUDA_ARCH__ >= 800
    if constexpr (is_same<T, float16>) asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    else asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
#else
    if constexpr (is_same<T, float16>)
        asm("{.reg .b16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
            : "=r"(pair)
            : "f"(low), "f"(high));
    else pair = bfloat16_bits(low) | bfloat16_bits(high) << 16;
#endif
    return pair;
}

template <typename T> INLINE uint32 float8_bits(float32 x) {
    constexpr bool IS_E5M2 = is_same<T, float8_e5m2>;
    constexpr int DROPPED = IS_E5M2 ? 21 : 20, BIAS = IS_E5M2 ? 15 : 7;
    const float32 magnitude = fminf(fabsf(x), IS_E5M2 ? 57344.0f : 448.0f);
    const uint32 word = __float_as_uint(magnitude), sign = __float_as_uint(x) >> 24 & 0x80;
    // Adding this power of two leaves a subnormal's rounded bits at the bottom of the significand.
    constexpr uint32 POWER = (128 - BIAS + DROPPED) << 23;
    const uint32 subnormal = __float_as_uint(magnitude + __uint_as_float(POWER)) - POWER;
    const uint32 normal = (word - ((127 - BIAS) << 23) + (1 << (DROPPED - 1)) - 1 + (word >> DROPPED & 1)) >> DROPPED;
    const uint32 finite = word < (128 - BIAS) << 23 ? subnormal : normal;
    return sign | (isfinite(x) ? finite : IS_E5M2 && x == x ? 0x7C : 0x7F);
}

// Two values rounded to a float8, the first in the low bits. A finite value saturates, and an infinite one stays so, or
// becomes NaN in float8_e4m3fn, which has no infinity.
template <typename T> INLINE uint16 float8_pair(float32 low, float32 high) {
#if __CUDA_ARCH__ >= 890
    // The instruction would saturate infinity too.
    uint16 pair;
    if constexpr (is_same<T, float8_e5m2>) {
        asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
        return pair + (isinf(low) ? 1 : 0) + (isinf(high) ? 0x100 : 0);
    } else {
        asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(fmaf(high, 0, high)), "f"(fmaf(low, 0, low)));
        return pair;
    }
#else
    return float8_bits<T>(low) | float8_bits<T>(high) << 8;
#endif
}

// From a compute type: rounded once to a float, saturated from a float to an integer, wrapped between integers.
template <typename To, typename From> INLINE To convert(From x) {
    if constexpr (is_same<To, bool>) {
        return x != From(0);
    } else if constexpr (is_half<To>) {
        return To{uint16(half_pair<To>(to_odd_float32(x), 0.0f))};
    } else if constexpr (is_float8<To>) {
        return To{uint8(float8_pair<To>(to_odd_float32(x), 0.0f))};
    } else if constexpr (is_float<From> && !is_float<To>) {
        return x != x                     ? To(0)
               : x >= From(highest<To>()) ? highest<To>()
               : x <= From(lowest<To>())  ? lowest<To>()
                                          : To(x);
    } else {
        return To(x);
    }
}

// Calls `use` with a pointer to the float type that has this many bits of precision. A kernel that touches only a few
// such floats chooses at run time, which saves an instance for each dtype.
template <typename F> INLINE void as_floats(const void* pointer, int precision, F use) {
    void* floats = const_cast<void*>(pointer);
    if (precision == 8) use(static_cast<bfloat16*>(floats));
    else if (precision == 11) use(static_cast<float16*>(floats));
    else if (precision == 24) use(static_cast<float32*>(floats));
    else use(static_cast<float64*>(floats));
}

template <typename T> INLINE void store_converted(T* to, float32 value) { *to = convert<T>(value); }

// Byte i of a word, less 128. The byte becomes the low bits of the float 2^23, which is several times faster than a
// conversion.
INLINE float32 byte_less_128(uint32 word, int i) {
    return __uint_as_float(__byte_perm(word, 0x4B000000, 0x7440 + i)) - (0x1p23f + 128);
}

// NaN wins in both.
template <typename C> INLINE C maximum(C a, C b) { return a > b || a != a ? a : b; }
template <typename C> INLINE C minimum(C a, C b) { return a < b || a != a ? a : b; }
#if __CUDA_ARCH__ >= 800
template <> INLINE float32 maximum(float32 a, float32 b) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
template <> INLINE float32 minimum(float32 a, float32 b) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
}
#endif

// exp for x <= 0 in two instructions. Its error grows with |x|, as that of its argument does.
INLINE float32 fast_exp2(float32 x) {
    float32 y;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}
INLINE float32 fast_exp(float32 x) { return fast_exp2(x * 1.4426950408889634f); }
INLINE float64 fast_exp(float64 x) { return exp(x); }

// What a softmax subtracts. A peak of -inf would give NaN.
template <typename C> INLINE C shift_for(C peak) { return peak == lowest<C>() ? C(0) : peak; }
