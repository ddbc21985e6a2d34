// Kernels that find positions.
#include "grid.cuh"
#include "merges.cuh"
#include "packs.cuh"

constexpr int MASK_TILE = 4096;

// A block takes `length` bools, a tile at a time and 16 in each thread. `trues` has their number for each block but the
// last. A tile's positions are put together in shared memory, so that neighbouring threads write neighbouring results.
template <typename T>
__global__ void __launch_bounds__(BLOCK)
    nonzero(int64* dst, const T* mask, const int64* trues, int64 count, int64 found, int64 length) {
    follow_previous();
    static_assert(MASK_TILE == 16 * BLOCK);
    __shared__ uint16 positions[MASK_TILE];
    int64 at = 0;
    for (int i = threadIdx.x; i < blockIdx.x; i += BLOCK) at += trues[i];
    at = merge_row(at, 0ll, Add{});
    const int64 stop = min((blockIdx.x + 1) * length, count);
    for (int64 tile = blockIdx.x * length; tile < stop && at < found; tile += MASK_TILE) {
        const Pack<T> bools = Window<16>(tile + 16 * threadIdx.x, stop).load(mask);
        int mine = 0, all;
#pragma unroll
        for (const uint32 word : bools.word) mine += __popc(word);
        int place = total_of_earlier_threads(mine, all);
#pragma unroll
        for (int i = 0; i < 16; ++i)
            if (bools[i]) positions[place++] = 16 * threadIdx.x + i;
        __syncthreads();
        for (int i = threadIdx.x; i < all && at + i < found; i += BLOCK) dst[at + i] = tile + positions[i];
        at += all;
    }
    if (stop == count)
        for (int64 i = at + threadIdx.x; i < found; i += BLOCK) dst[i] = count;
}

// A thread for each value.
template <typename T>
__global__ void __launch_bounds__(BLOCK)
    search_sorted(int64* dst, const T* table, const T* src, int64 dim, int64 count, int64 right) {
    follow_previous();
    if (thread_number() >= count) return;
    const Compute<T> value = widen(src[thread_number()]);
    const auto comes_before = [&](const T* place) {
        const Compute<T> entry = widen(*place);
        return value != value ? right || entry == entry : right ? entry <= value : entry < value;
    };
    const T* first = table;
    for (int64 left = dim, half; (half = left >> 1); left -= half)
        if (comes_before(first + half - 1)) first += half;
    dst[thread_number()] = first - table + comes_before(first);
}
