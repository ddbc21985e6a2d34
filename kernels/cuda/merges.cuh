// Sums and other merges, within a thread and across threads.
#pragma once
#include "types.cuh"

constexpr uint32 WHOLE_WARP = 0xFFFFFFFF;

template <typename S> INLINE S from_lane_xor(S value, int distance) {
    uint32 words[(sizeof(S) + 3) / 4] = {};
    memcpy(words, &value, sizeof(S));
#pragma unroll
    for (uint32& word : words) word = __shfl_xor_sync(WHOLE_WARP, word, distance);
    memcpy(&value, words, sizeof(S));
    return value;
}

// Merge over `width` neighbouring lanes, a power of two. With a commutative merge all of them get the same result.
// With a `step` of 2 the odd lanes and the even ones stay apart.
template <typename S, typename Merge> INLINE S merge_lanes(S value, int width, Merge merge, int step = 1) {
#pragma unroll
    for (int distance = 16; distance >= step; distance /= 2)
        if (distance < width) value = merge(value, from_lane_xor(value, distance));
    return value;
}

// The largest magnitude among WIDTH neighbouring lanes. It compares bits, so a NaN counts as the largest.
template <int WIDTH> INLINE float32 largest_magnitude(float32 x) {
    const uint32 bits = __float_as_uint(fabsf(x));
#if __CUDA_ARCH__ >= 800
    if constexpr (WIDTH == 32) return __uint_as_float(__reduce_max_sync(WHOLE_WARP, bits));
#endif
    return __uint_as_float(merge_lanes(bits, WIDTH, [](uint32 a, uint32 b) { return max(a, b); }));
}

// Merge over the threads that share threadIdx.y. blockDim.x is a power of two up to 32, or a multiple of 32.
template <typename S, typename Merge> INLINE S merge_row(S value, S identity, Merge merge) {
    value = merge_lanes(value, blockDim.x, merge);
    if (blockDim.x <= 32) return value;
    __shared__ S of_warp[32];
    const int warps = blockDim.x / 32, lane = threadIdx.x % 32;
    if (lane == 0) of_warp[threadIdx.y * warps + threadIdx.x / 32] = value;
    __syncthreads();
    value = lane < warps ? of_warp[threadIdx.y * warps + lane] : identity;
    __syncthreads();
    return merge_lanes(value, 32, merge);
}

struct Add {
    static constexpr int IDENTITY = 0;
    template <typename C> INLINE C operator()(C a, C b) const { return a + b; }
};

struct Multiply {
    static constexpr int IDENTITY = 1;
    template <typename C> INLINE C operator()(C a, C b) const { return a * b; }
};

// An exclusive scan over the warp. `all` gets the warp's total.
template <typename Merge = Add, typename C> INLINE C total_of_earlier_lanes(C value, C& all) {
#pragma unroll
    for (int distance = 1; distance < 32; distance *= 2)
        if (const C earlier = __shfl_up_sync(WHOLE_WARP, value, distance); threadIdx.x % 32 >= distance)
            value = Merge{}(value, earlier);
    all = __shfl_sync(WHOLE_WARP, value, 31), value = __shfl_up_sync(WHOLE_WARP, value, 1);
    return threadIdx.x % 32 ? value : C(Merge::IDENTITY);
}

// The same over a block that is one row of whole warps.
template <typename Merge = Add, typename C> INLINE C total_of_earlier_threads(C value, C& all) {
    __shared__ C of_warp[32];
    const C in_my_warp = total_of_earlier_lanes<Merge>(value, all);
    if (blockDim.x == 32) return in_my_warp;
    if (threadIdx.x % 32 == 0) of_warp[threadIdx.x / 32] = all;
    __syncthreads();
    value = threadIdx.x % 32 < blockDim.x / 32 ? of_warp[threadIdx.x % 32] : C(Merge::IDENTITY);
    __syncthreads();
    return Merge{}(__shfl_sync(WHOLE_WARP, total_of_earlier_lanes<Merge>(value, all), threadIdx.x / 32), in_my_warp);
}

// The warp's sum of each of N values, a power of two, in far fewer shuffles than N merges take. Each run of 32 / N
// lanes gets one of them.
template <int N, typename C> INLINE C sum_each(C (&values)[N]) {
#pragma unroll
    for (int half = N / 2, distance = 16; half > 0; half /= 2, distance /= 2) {
        const bool is_upper = threadIdx.x & distance;
#pragma unroll
        for (int i = 0; i < half; ++i) {
            const C low = values[i], high = values[i + half];
            values[i] = (is_upper ? high : low) + from_lane_xor(is_upper ? low : high, distance);
        }
    }
    return merge_lanes(values[0], 32 / N, Add{});
}

// NaN is left out.
struct Largest {
    template <typename C> INLINE C operator()(C a, C b) const { return fmax(a, b); }
};

struct LargestOrNan {
    template <typename C> INLINE C operator()(C a, C b) const { return maximum(a, b); }
};

// Sums that are merged together, so that their shuffles overlap.
template <typename C, int N> struct Several {
    C values[N];

    INLINE C& operator[](int i) { return values[i]; }
    INLINE Several operator+(Several other) const {
#pragma unroll
        for (int i = 0; i < N; ++i) other[i] += values[i];
        return other;
    }
};

template <int N, typename F> INLINE auto tree_sum(F term, int first = 0) {
    if constexpr (N == 1) return term(first);
    else return tree_sum<N / 2>(term, first) + tree_sum<N - N / 2>(term, first + N / 2);
}

// Kahan's sum, which is accurate at any length: the excess that rounding gave the total is taken off the next term.
template <typename C> struct LongSum {
    C total = 0, excess = 0;

    INLINE void add(C term) {
        const C wanted = term - excess, rounded = total + wanted, gained = rounded - total;
        // An infinite total would leave a NaN excess.
        if constexpr (is_float<C>) excess = isfinite(gained) ? gained - wanted : C(0);
        total = rounded;
    }
};
