// The block formats. Each is a struct that has the format's name, so a format that is not defined here does not
// compile. VALUES and BYTES come from its record in Python, through a header that the backend writes.
//
// The unpacker serves every kernel that reads the format. Value i of a block is (its code - ZERO) * scale(block, i),
// and `codes(block, i)` gives the int8 codes of values i to i + 3, for an i that divides by 4. Where the block lies is
// the kernel's affair: `block.word(at)` and `block.half(at)` read the four bytes and the float16 at a byte offset.
//
// In `pack`, each lane of a warp brings one value of the block.
#pragma once
#include "block_sizes.cuh"
#include "merges.cuh"

INLINE float32 largest_magnitude(float32 x) {
    return merge_lanes(fabsf(x), 32, [](float32 a, float32 b) { return maximum(a, b); });
}

INLINE float32 in_steps(float32 x, float32 scale) { return __fmul_rn(x, scale == 0 ? 0.0f : 1 / scale); }

INLINE void write_scale(uint8* block, int lane, float32 scale) {
    if (lane < 2) block[lane] = convert<float16>(scale).bits >> 8 * lane;
}

namespace Format {
// A float16 scale, then 16 bytes. Byte j holds code j in its low nibble and code j + 16 in its high one.
struct q4_0 : q4_0_sizes {
    static constexpr int ZERO = 8;
    template <typename Block> static INLINE float32 scale(const Block& block, int) { return block.half(0); }
    template <typename Block> static INLINE uint32 codes(const Block& block, int i) {
        return block.word(2 + i % 16) >> i / 16 * 4 & 0x0F0F0F0F;
    }

    static INLINE void pack(uint8* block, int lane, float32 x) {
        // A NaN is the largest, so that it reaches every value of the block through the scale.
        const float32 magnitude = largest_magnitude(x);
        const uint32 largest = __ballot_sync(WHOLE_WARP, fabsf(x) == magnitude || x != x);
        const float32 scale = __shfl_sync(WHOLE_WARP, x, __ffs(largest) - 1) / -8;
        const int code = min(max(int(__fadd_rn(in_steps(x, scale), 8.5f)), 0), 15);
        const int high = __shfl_down_sync(WHOLE_WARP, code, 16);
        if (lane < 16) block[2 + lane] = code | high << 4;
        write_scale(block, lane, scale);
    }
};

// A float16 scale, then an int8 for each code.
struct q8_0 : q8_0_sizes {
    static constexpr int ZERO = 0;
    template <typename Block> static INLINE float32 scale(const Block& block, int) { return block.half(0); }
    template <typename Block> static INLINE uint32 codes(const Block& block, int i) { return block.word(2 + i); }

    static INLINE void pack(uint8* block, int lane, float32 x) {
        const float32 scale = largest_magnitude(x) / 127;
        block[2 + lane] = int(roundf(in_steps(x, scale)));
        write_scale(block, lane, scale);
    }
};
} // namespace Format
