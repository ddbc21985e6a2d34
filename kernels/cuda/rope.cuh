// One window of a rotary embedding's pairs.
#pragma once
#include "wide_packs.cuh"

// The two windows of a row of 2 * half elements that hold the pairs from `first` on.
template <bool INTERLEAVED, typename T> struct Pairs {
    static constexpr int N = lanes_for<T>();
    int64 first, half;
    Window<N> low, high;
    Pack<T> x[2];

    INLINE Pairs(const T* src, int64 stride, int64 first, int64 half)
        : first(first), half(half), low(INTERLEAVED ? 2 * first : first, INTERLEAVED ? 2 * half : half),
          high(INTERLEAVED ? 2 * first + N : first + half, 2 * half), x{low.load(src, stride), high.load(src, stride)} {
    }

    template <typename P> INLINE WidePack<P, N> angles(const P* table) const {
        return WidePack<P, N>::of([&](int lane) { return Window<lanes_for<P>()>(first + lane, half).load(table); });
    }

    template <typename P> INLINE void write_rotated(T* dst, const P* cos, const P* sin) const {
        const WidePack<P, N> c = angles(cos), s = angles(sin);
        // Places 0 to 2N - 1 run through both packs.
        const auto rotated = [&](int place) {
            const int pair = INTERLEAVED ? place / 2 : place % N, other = place ^ (INTERLEAVED ? 1 : N);
            const auto turned = x[other / N][other % N] * s[pair];
            return x[place / N][place % N] * c[pair] + (place < other ? -turned : turned);
        };
        low.store(dst, Pack<T>::from([&](int i) { return rotated(i); }));
        high.store(dst, Pack<T>::from([&](int i) { return rotated(N + i); }));
    }
};
