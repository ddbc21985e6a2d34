// The causal mask: a thread for each score.
#include "grid.cuh"

template <typename T>
__global__ void __launch_bounds__(BLOCK) causality_mask(T* dst, int64 total, int64 queries, int64 keys, int64 offset) {
    int64 rest = thread_number();
    if (rest >= total) return;
    const int64 key = split_off(rest, keys), query = split_off(rest, queries);
    if (key > query + offset) dst[thread_number()] = convert<T>(lowest<Compute<T>>());
}
