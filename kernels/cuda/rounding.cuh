// Activations rounded to int8, laid out as the tensor cores take them.
#pragma once
#include "formats.cuh"
#include "grid.cuh"
#include "merges.cuh"
#include "packs.cuh"

// For one slab of one token: its codes, the steps of up to eight blocks, and the sum of each run as two bytes.
// That is 320 bytes, and 16 more put the slabs of one token in different banks.
constexpr int ROUNDED_BYTES = 336;

// One slab of some tokens. Each part has the same piece of all tokens together, so that lanes read different banks.
struct Rounded {
    uint8* start;
    int tokens;

    INLINE Rounded after(int64 slabs) const { return {start + slabs * (tokens * ROUNDED_BYTES), tokens}; }
    // For each of four lanes, a word of codes from each of four runs.
    INLINE uint4* codes(int token, int run) const {
        return reinterpret_cast<uint4*>(start) + (run / 4 * tokens + token) * 4;
    }
    // Those of two blocks.
    INLINE float32* steps(int token, int block) const {
        return reinterpret_cast<float32*>(start + tokens * SLAB) + (block / 2 * tokens + token) * 2;
    }
    // Each run's sum / 128, or its remainder.
    INLINE uint8* sums(int token, bool of_remainders) const {
        return start + tokens * (SLAB + 32) + (of_remainders * tokens + token) * 16;
    }
};

// A lane's eight values of a slab, which are zeros past the end of the row. Rows start at multiples of 16 bytes.
template <typename T> struct LaneValues {
    static constexpr int N = lanes_for<T>();
    Pack<T> packs[8 / N] = {};

    INLINE void load(const T* row, int slab, int k) {
        const int first = slab * SLAB + lane_number() * 8;
#pragma unroll
        for (int p = 0; p < 8 / N; ++p)
            if (first < k) packs[p] = load_aligned<N>(row + first + p * N);
    }

    // By a whole warp, in blocks of VALUES.
    template <int VALUES> INLINE void round_into(Rounded rounded, int token, bool is_wanted = true) const {
        const int lane = lane_number();
        const auto x = [&](int i) { return float32(packs[i / N][i % N]); };
        float32 magnitude = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) magnitude = maximum(magnitude, fabsf(x(i)));
        magnitude = largest_magnitude<VALUES / 8>(magnitude);
        // A block with an infinity gets a step of NaN: its codes mean nothing, so their product could have either sign.
        const float32 nan_if_infinite = magnitude - magnitude;
        const float32 step = fmaxf(magnitude * (1.0f / 127), 0x1p-126f) + nan_if_infinite;
        if (is_wanted && lane % (VALUES / 8) == 0) rounded.steps(token, lane / 4)[lane / 4 % 2] = step;

        // Adding 1.5 * 2^23 rounds to an integer, which is then the low byte.
        const float32 to_code = __fdividef(1, step);
        const auto codes =
            Pack<uint8, 8>::from_bits([&](int i) { return __float_as_uint(fmaf(x(i), to_code, 0x1.8p23f)); });
        uint32* words = &rounded.codes(token, lane / 2)[lane % 2 * 2].x + lane / 2 % 4;
        if (is_wanted) words[0] = codes.word[0], words[4] = codes.word[1];
        if constexpr (VALUES == SLAB) {
            int sum = __dp4a(int(codes.word[0]), 0x01010101, __dp4a(int(codes.word[1]), 0x01010101, 0));
            sum += from_lane_xor(sum, 1);
            if (is_wanted) rounded.sums(token, lane % 2)[lane / 2] = lane % 2 ? sum & 127 : sum >> 7;
        }
    }
};

// Round all of one, two or four tokens by `warps` warps. Each loads a few slabs before it rounds them, so that their
// loads overlap.
template <int VALUES, typename T>
INLINE void round_by_warps(Rounded rounded, const T* src, int m, int k, int warp, int warps) {
    constexpr int AT_ONCE = 8 / sizeof(T);
    const int shift = rounded.tokens / 2;
#pragma unroll 1
    for (int first = warp; first < slabs_in(k) << shift; first += AT_ONCE * warps) {
        const auto slab = [&](int i) { return first + i * warps >> shift; };
        const auto token = [&](int i) { return first + i * warps & rounded.tokens - 1; };
        LaneValues<T> x[AT_ONCE];
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i) x[i].load(src + min(token(i), m - 1) * k, slab(i), k);
#pragma unroll
        for (int i = 0; i < AT_ONCE; ++i)
            // With a branch only for each pair, the two slabs' long chains of instructions overlap.
            if (slab(i & -2) * SLAB < k)
                x[i].template round_into<VALUES>(rounded.after(slab(i)), token(i), slab(i) * SLAB < k);
    }
}
