// Lanes that take several packs: those of an operand whose elements are wider than the ones that set a thread's share.
#pragma once
#include "packs.cuh"

// Index it with constants only.
template <typename T, int N> struct WidePack {
    static constexpr int EACH = lanes_for<T>();
    Pack<T> packs[N / EACH];

    INLINE Compute<T> operator[](int i) const { return packs[i / EACH][i % EACH]; }

    // pack_at(lane) gives the pack that starts at that lane.
    template <typename F> static INLINE WidePack of(F pack_at) {
        WidePack wide;
#pragma unroll
        for (int p = 0; p < N / EACH; ++p) wide.packs[p] = pack_at(p * EACH);
        return wide;
    }
};

template <int N, typename T> INLINE WidePack<T, N> load_wide(const T* src) {
    return WidePack<T, N>::of([&](int lane) { return load_whole(src + lane); });
}
