// Finding a thread's work, and its turn after the kernel before. Grids are 1-D, as y and z stop at 65,535.
#pragma once
#include "types.cuh"

constexpr int BLOCK = 256;

INLINE int64 thread_number() { return int64(blockIdx.x) * blockDim.x + threadIdx.x; }

INLINE uint32 lane_number() { return threadIdx.x % 32; }

INLINE int earlier_lanes_in(uint32 lanes) { return __popc(lanes & (1u << lane_number()) - 1); }

// Tells the compiler that all lanes have the same value, so it works out what follows from that once for the warp.
INLINE int in_all_lanes(int value) { return __shfl_sync(0xFFFFFFFF, value, 0); }

// Keeps the compiler from working an address out afresh in each turn of a loop.
template <typename T> INLINE T* worked_out_once(T* pointer) {
    asm("" : "+l"(pointer));
    return pointer;
}

INLINE int worked_out_once(int offset) {
    asm volatile("" : "+r"(offset));
    return offset;
}

// `__syncthreads` for some of the block's warps. `number` is from 1 to 15, as `__syncthreads` itself uses 0.
INLINE void meet_at_barrier(int number, int threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(number), "r"(threads) : "memory");
}

// From sm_90 on, a kernel may start while the one before it still runs. So every kernel calls `follow_previous` before
// it touches memory, or else its two halves. Before `wait_for_previous` it may read only memory that is "settled": the
// host knows that no running kernel writes it.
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

// A division by a number that the host knows, as a product and a shift. The dividend is below 2**31.
struct Divisor {
    int64 value, factor, shift;

    // Returns rest % value and leaves rest / value.
    INLINE uint32 split_off(uint32& rest) const {
        const uint32 quotient = uint64(rest) * uint32(factor) >> uint32(shift);
        const uint32 remainder = rest - quotient * uint32(value);
        rest = quotient;
        return remainder;
    }
};

// Of an operand of shape (batch, heads, rows, columns).
struct Strides {
    int64 batch, head, row, column;
};
