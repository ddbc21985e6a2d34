// Finding a thread's work, combining across threads, and reporting a bad id. Grids are 1-D, as y and z stop at 65,535.
#pragma once
#include "types.cuh"

constexpr int BLOCK = 256;
constexpr uint32 WHOLE_WARP = 0xFFFFFFFF;

INLINE int64 thread_number() { return int64(blockIdx.x) * blockDim.x + threadIdx.x; }

// On sm_90 and later, a kernel may start while the one before it still runs. So every kernel calls
// `follow_previous` before it touches memory, and may prefetch between the two halves of that.
INLINE void let_next_start() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void wait_for_previous() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

INLINE void follow_previous() { let_next_start(), wait_for_previous(); }

// Fetch the aligned 16-byte pieces within a range into L2, where a later write still replaces them.
INLINE void prefetch(const void* start, int64 bytes) {
#if __CUDA_ARCH__ >= 900
    const uint64 first = uint64(start) + 15 & ~15ull, stop = uint64(start) + min(bytes, 1ll << 16) & ~15ull;
    if (first < stop)
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(first), "r"(uint32(stop - first)));
#endif
}

// Returns rest % extent and leaves rest / extent. 64-bit division is several times slower, and seldom needed.
INLINE int64 split_off(int64& rest, int64 extent) {
    const int64 quotient = (rest | extent) >> 32 ? rest / extent : int64(uint32(rest) / uint32(extent));
    const int64 remainder = rest - quotient * extent;
    rest = quotient;
    return remainder;
}

template <typename S> INLINE S from_lane_xor(S value, int distance) {
    uint32 words[(sizeof(S) + 3) / 4] = {};
    memcpy(words, &value, sizeof(S));
#pragma unroll
    for (uint32& word : words) word = __shfl_xor_sync(WHOLE_WARP, word, distance);
    memcpy(&value, words, sizeof(S));
    return value;
}

// Merge over `width` neighbouring lanes, a power of two. With a commutative merge all of them get the same result.
template <typename S, typename Merge> INLINE S merge_lanes(S value, int width, Merge merge) {
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2)
        if (distance < width) value = merge(value, from_lane_xor(value, distance));
    return value;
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
    template <typename C> INLINE C operator()(C a, C b) const { return a + b; }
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

// A sum that keeps what its roundings lost (Knuth's two-sum), so that it stays accurate at any length.
template <typename C> struct LongSum {
    C total = 0, carry = 0;

    INLINE void add(C term) {
        const C rounded = total + term;
        if constexpr (is_float<C>) {
            const C kept = rounded - total;
            carry += (total - (rounded - kept)) + (term - kept);
        }
        total = rounded;
    }

    // An infinite total has a NaN carry, which must not spoil it.
    INLINE C value() const { return carry == carry ? total + carry : total; }
};

// Of an operand of shape (batch, heads, rows, columns).
struct Strides {
    int64 batch, head, row, column;
};

// Host memory that the calling thread reads when it next waits. A trap here would ruin the context.
struct Fault {
    int64 op, value, low, high;
};

INLINE bool in_range(int64 value, int64 low, int64 high, Fault* fault, int64 op) {
    if (value >= low && value <= high) return true;
    *fault = {op, value, low, high};
    return false;
}
