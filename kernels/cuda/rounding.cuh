// Activations rounded to int8, laid out as the tensor cores take them.
#pragma once
#include "merges.cuh"
#include "packs.cuh"
#include "slabs.cuh"

// Calls `use` with a pointer of the float type that has this precision. Kernels that touch their floats only at the
// start and the end choose so at run time, which saves an instance for each dtype.
template <typename F> INLINE void as_floats(const void* pointer, int precision, F use) {
    void* floats = const_cast<void*>(pointer);
    if (precision == 8) use(static_cast<bfloat16*>(floats));
    else if (precision == 11) use(static_cast<float16*>(floats));
    else if (precision == 24) use(static_cast<float32*>(floats));
    else use(static_cast<float64*>(floats));
}

template <typename T> INLINE void store_converted(T* to, float32 value) { *to = convert<T>(value); }

// A slab of one token has four pieces of codes, each with a word from four runs for each of four lanes, and a fifth
// piece with the steps of its blocks, then the high and the low bytes of the sum of each run. The same piece of all tokens lies together.
constexpr int PIECE_BYTES = 64, SLAB_PIECES = 5;

struct Rounded {
    uint8* start;
    uint32 tokens;

    INLINE uint8* piece(int slab, int number, int token) const {
        return start + uint64(slab) * (SLAB_PIECES * tokens * PIECE_BYTES) + (number * tokens + token) * PIECE_BYTES;
    }
    // This lane's codes of four runs.
    INLINE uint4 codes(int slab, int token, int run) const {
        return reinterpret_cast<const uint4*>(piece(slab, run / 4, token))[threadIdx.x % 4];
    }
    INLINE float32* steps(int slab, int token) const { return reinterpret_cast<float32*>(piece(slab, SLAB_PIECES - 1, token)); }
    INLINE uint8* sums(int slab, int token) const { return piece(slab, SLAB_PIECES - 1, token) + 32; }
};

// In memory the tokens come in tiles, so that a product finds every piece at a constant offset.
INLINE Rounded tile_of(const void* all, int64 tile, int slabs, int tokens) {
    return {static_cast<uint8*>(const_cast<void*>(all)) + tile * slabs * (SLAB_PIECES * tokens * PIECE_BYTES), uint32(tokens)};
}

// A lane's eight values of a slab, which are zeros past the end of the row. Rows start at multiples of 16 bytes.
template <typename T> struct Eighth {
    static constexpr int N = lanes_for<T>();
    Pack<T> packs[8 / N] = {};

    INLINE void load(const T* row, int slab, int k) {
        const int first = slab * SLAB + threadIdx.x % 32 * 8;
#pragma unroll
        for (int p = 0; p < 8 / N; ++p)
            if (first < k) packs[p] = load_aligned<N>(row + first + p * N);
    }

    // By a whole warp, in blocks of `values`.
    INLINE void round_into(Rounded rounded, int slab, int token, int values) const {
        const auto x = [&](int i) { return float32(packs[i / N][i % N]); };
        float32 magnitude = 0;
#pragma unroll
        for (int i = 0; i < 8; ++i) magnitude = maximum(magnitude, fabsf(x(i)));
        magnitude = merge_lanes(magnitude, values / 8, [](float32 a, float32 b) { return maximum(a, b); });
        // Adding 1.5 * 2^23 rounds to an integer, which is then the low byte.
        const float32 to_code = fminf(__fdividef(127, magnitude), 3e38f);
        const auto codes = Pack<uint8, 8>::from_bits([&](int i) { return __float_as_uint(fmaf(x(i), to_code, 0x1.8p23f)); });
        const int lane = threadIdx.x % 32;
        uint32* words = reinterpret_cast<uint32*>(rounded.piece(slab, lane / 8, token)) + lane % 2 * 8 + lane % 8 / 2;
        words[0] = codes.word[0], words[4] = codes.word[1];
        // Beside an infinity the codes mean nothing, and their product could have either sign.
        const float32 nan_if_infinite = magnitude - magnitude;
        // With its last two bits clear, a step times 1.5 is exact.
        const uint32 step = __float_as_uint(magnitude * (1.0f / 127) + nan_if_infinite) & ~3;
        if (lane % 4 == 0) rounded.steps(slab, token)[lane / 4] = __uint_as_float(step);
        if (values < SLAB) return;
        int sum = __dp4a(int(codes.word[0]), 0x01010101, __dp4a(int(codes.word[1]), 0x01010101, 0));
        sum += from_lane_xor(sum, 1);
        rounded.sums(slab, token)[lane / 2 + lane % 2 * 16] = lane % 2 ? sum & 127 : sum >> 7;
    }
};
