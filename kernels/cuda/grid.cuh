// Finding a thread's work, and its turn after the kernel before. Grids are 1-D, as y and z stop at 65,535.
#pragma once
#include "types.cuh"

constexpr int BLOCK = 256;

INLINE int64 thread_number() { return int64(blockIdx.x) * blockDim.x + threadIdx.x; }

// On sm_90 and later, a kernel may start while the one before it still runs. So every kernel calls
// `follow_previous` before it touches memory. Between the two halves of that it may read only what the host says
// is settled.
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

// Of an operand of shape (batch, heads, rows, columns).
struct Strides {
    int64 batch, head, row, column;
};
