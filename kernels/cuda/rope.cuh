// One window of a rotary embedding's pairs.
#pragma once
#include "wide_packs.cuh"

// The cosines and sines of N pairs from `first` on, in rows of `half`.
template <typename P, int N> struct Angles {
    WidePack<P, N> cos, sin;

    INLINE Angles(const P* cosines, const P* sines, int64 first, int64 half) {
        const auto load = [&](const P* row) {
            return WidePack<P, N>::of([&](int lane) { return Window<lanes_for<P>()>(first + lane, half).load(row); });
        };
        cos = load(cosines), sin = load(sines);
    }
};

// Copies the columns that a partial rotation leaves as they are, in a row of `dim`. The thread that has the pairs from
// `first` on copies two windows. It is not inlined: few calls need it, and the others would pay for its registers.
template <typename T>
__device__ __noinline__ void copy_unrotated(T* dst, const T* src, int64 stride, int64 first, int64 half, int64 dim) {
    constexpr int N = lanes_for<T>();
#pragma unroll 1
    for (int64 at = 2 * (half + first); at < min(2 * (half + first + N), dim); at += N)
        Window<N>(at, dim).store(dst, Window<N>(at, dim).load(src, stride));
}

// The two windows of a row of 2 * half elements that hold the pairs from `first` on.
template <bool INTERLEAVED, typename T> struct Pairs {
    static constexpr int N = lanes_for<T>();
    Window<N> low, high;
    Pack<T> x[2];

    INLINE Pairs(const T* src, int64 stride, int64 first, int64 half)
        : low(INTERLEAVED ? 2 * first : first, INTERLEAVED ? 2 * half : half),
          high(INTERLEAVED ? 2 * first + N : first + half, 2 * half), x{low.load(src, stride), high.load(src, stride)} {
    }

    template <typename P> INLINE void write_rotated(T* dst, const Angles<P, N>& by) const {
        // Places 0 to 2N - 1 run through both packs.
        const auto rotated = [&](int place) {
            const int pair = INTERLEAVED ? place / 2 : place % N, other = place ^ (INTERLEAVED ? 1 : N);
            const auto turned = x[other / N][other % N] * by.sin[pair];
            return x[place / N][place % N] * by.cos[pair] + (place < other ? -turned : turned);
        };
        low.store(dst, Pack<T>::from([&](int i) { return rotated(i); }));
        high.store(dst, Pack<T>::from([&](int i) { return rotated(N + i); }));
    }
};
