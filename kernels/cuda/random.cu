// The random ops. Philox makes four words from one counter, so a thread takes one counter and four elements.
#include "grid.cuh"
#include "packs.cuh"
#include "philox.cuh"

// These are never fused, which keeps the bits the same as on other backends.
INLINE float32 unfused(float32 u, float32 scale, float32 shift) { return __fadd_rn(__fmul_rn(u, scale), shift); }
INLINE float64 unfused(float64 u, float64 scale, float64 shift) { return __dadd_rn(__dmul_rn(u, scale), shift); }

template <bool NORMAL, typename T>
__global__ void __launch_bounds__(BLOCK) sample(
    T* dst, const uint64* device_offset, uint64 offset, int64 count, uint64 seed, float64 shift, float64 scale,
    float64 least, float64 most) {
    follow_previous();
    using C = Compute<T>;
    const uint64 position = device_offset ? *device_offset : offset;
    const int64 first = 4 * thread_number() - int64(position % 4);
    if (first >= count) return;
    const uint4 words = philox((position / 4 + thread_number()) % (1ull << 62), seed);
    C x[4] = {C(words.x >> 8), C(words.y >> 8), C(words.z >> 8), C(words.w >> 8)};
#pragma unroll
    for (int i = 0; i < 4; ++i) {
        x[i] *= C(0x1p-24);
        if constexpr (!NORMAL) x[i] = fmin(fmax(unfused(x[i], C(scale), C(shift)), C(least)), C(most));
    }
    if constexpr (NORMAL) {
#pragma unroll
        for (int i = 0; i < 4; i += 2) {
            const C radius = C(scale) * sqrt(-2 * log(x[i] + C(0x1p-24))), half_turns = 2 * x[i + 1];
            x[i] = radius * cospi(half_turns) + C(shift), x[i + 1] = radius * sinpi(half_turns) + C(shift);
        }
    }
    constexpr int N = sizeof(T) == 8 ? 2 : 4;
#pragma unroll
    for (int part = 0; part < 4; part += N)
        Window<N>(first + part, count).store(dst, Pack<T, N>::from([&](int i) { return x[part + i]; }));
}
