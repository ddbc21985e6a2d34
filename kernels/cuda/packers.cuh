// Packing the formats that have a packer, with the bytes of the `gguf` package. Each lane of a warp brings one value
// of the block.
#pragma once
#include "formats.cuh"
#include "merges.cuh"

// A NaN is the largest, so that it reaches every value of the block through the scale.
INLINE float32 largest_in_warp(float32 x) { return merge_lanes(x, 32, LargestOrNan{}); }

INLINE float32 in_steps(float32 x, float32 scale) { return __fmul_rn(x, scale == 0 ? 0.0f : 1 / scale); }

// In a block so small that 1 / scale overflows, the codes are 0.
INLINE int truncated(float32 steps) { return isfinite(steps) ? int(steps) : 0; }

INLINE void write_float16(uint8* to, int lane, float32 x) {
    if (lane < 2) to[lane] = convert<float16>(x).bits >> 8 * lane;
}

// The fifth bits, if there are any, and then codes j and j + 16 in the nibbles of byte j.
template <int BITS> INLINE void write_codes(uint8* to, int lane, int unclipped) {
    const int code = min(max(unclipped, 0), (1 << BITS) - 1), high = __shfl_down_sync(WHOLE_WARP, code, 16);
    if constexpr (BITS == 5) {
        const uint32 fifths = __ballot_sync(WHOLE_WARP, code & 16);
        if (lane < 4) to[lane] = fifths >> 8 * lane;
        to += 4;
    }
    if (lane < 16) to[lane] = code & 15 | high << 4;
}

// The first value of largest magnitude gets the code 0.
template <int BITS> INLINE void pack_around_zero(uint8* block, int lane, float32 x) {
    constexpr float32 ZERO = 1 << BITS - 1;
    const uint32 peaks = __ballot_sync(WHOLE_WARP, fabsf(x) == largest_magnitude<32>(x) || x != x);
    const float32 scale = __shfl_sync(WHOLE_WARP, x, __ffs(peaks) - 1) / -ZERO;
    write_float16(block, lane, scale);
    write_codes<BITS>(block + 2, lane, truncated(__fadd_rn(in_steps(x, scale), ZERO + 0.5f)));
}

template <int BITS> INLINE void pack_from_minimum(uint8* block, int lane, float32 x) {
    const float32 least = -largest_in_warp(-x), scale = (largest_in_warp(x) - least) / ((1 << BITS) - 1);
    write_float16(block, lane, scale), write_float16(block + 2, lane, least);
    write_codes<BITS>(block + 4, lane, truncated(__fadd_rn(in_steps(x - least, scale), 0.5f)));
}

INLINE void pack(Format::q4_0, uint8* block, int lane, float32 x) { pack_around_zero<4>(block, lane, x); }
INLINE void pack(Format::q5_0, uint8* block, int lane, float32 x) { pack_around_zero<5>(block, lane, x); }
INLINE void pack(Format::q4_1, uint8* block, int lane, float32 x) { pack_from_minimum<4>(block, lane, x); }
INLINE void pack(Format::q5_1, uint8* block, int lane, float32 x) { pack_from_minimum<5>(block, lane, x); }

INLINE void pack(Format::q8_0, uint8* block, int lane, float32 x) {
    const float32 scale = largest_magnitude<32>(x) / 127;
    write_float16(block, lane, scale);
    block[2 + lane] = truncated(roundf(in_steps(x, scale)));
}

INLINE void pack(Format::mxfp4, uint8* block, int lane, float32 x) {
    const float32 peak = largest_magnitude<32>(x);
    // The logarithm is rounded to float32 first, so just below a power of two it counts as whole.
    const uint8 exponent = !isfinite(peak) ? 255 : peak > 0 ? int(floorf(log2(float64(peak)))) + 125 : 0;
    const float32 scale = Format::mxfp4::scale_for(exponent);
    const auto error = [&](int code) {
        return fabsf(__fmul_rn(signed_byte_of(Format::mxfp4::Entries::codes(code, false), 0), scale) - x);
    };
    int nearest = 0;
#pragma unroll
    for (int code = 1; code < 16; ++code) nearest = error(code) < error(nearest) ? code : nearest;
    if (lane == 0) block[0] = exponent;
    // The format has no NaN, so a block that is not finite becomes infinities: the largest code and exponent.
    write_codes<4>(block + 1, lane, isfinite(peak) ? nearest : 7);
}
