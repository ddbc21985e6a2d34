// A matrix times a vector, which is bound by reading the matrix. Other products go to cuBLAS.
#include "grid.cuh"
#include "merges.cuh"
#include "packs.cuh"

constexpr int ROWS = 2, IN_FLIGHT = 4;

// The threads that share threadIdx.y take ROWS rows, and each has all its windows of them in flight at once. ALIGNED
// says that the vector and every row are whole aligned windows. If not, the first threads take one element each of the
// last, short window.
template <bool ALIGNED, typename T>
__global__ void __launch_bounds__(BLOCK)
    matvec(T* dst, const T* matrix, const T* vector, int64 n, int64 k, int64 row_stride, int64 dst_stride) {
    let_next_start();
    using C = Compute<T>;
    constexpr int N = lanes_for<T>();
    const int64 top = (int64(blockIdx.x) * blockDim.y + threadIdx.y) * ROWS;
    const auto row = [&](int r) { return matrix + min(top + r, n - 1) * row_stride; };
    if (threadIdx.x < ROWS) prefetch(row(threadIdx.x), k * sizeof(T));
    wait_for_previous();

    const auto load = [&](const T* from, int64 column) {
        if (column + N > k) return Pack<T>{};
        return ALIGNED ? load_aligned<N>(from + column) : load_straddling(from + column);
    };
    const int step = blockDim.x * N;
    Several<C, ROWS> sums{};
    if (const int64 stray = k / N * N + threadIdx.x; !ALIGNED && stray < k) {
#pragma unroll
        for (int r = 0; r < ROWS; ++r) sums[r] = widen(row(r)[stray]) * widen(vector[stray]);
    }
    for (int64 first = threadIdx.x * N; first + N <= k; first += IN_FLIGHT * step) {
        Pack<T> packs[IN_FLIGHT][ROWS], x[IN_FLIGHT];
#pragma unroll
        for (int w = 0; w < IN_FLIGHT; ++w) {
#pragma unroll
            for (int r = 0; r < ROWS; ++r) packs[w][r] = load(row(r), first + w * step);
            x[w] = load(vector, first + w * step);
        }
#pragma unroll
        for (int w = 0; w < IN_FLIGHT; ++w)
#pragma unroll
            for (int i = 0; i < N; ++i)
#pragma unroll
                for (int r = 0; r < ROWS; ++r) sums[r] += packs[w][r][i] * x[w][i];
    }
    sums = merge_row(sums, {}, Add{});
#pragma unroll
    for (int r = 0; r < ROWS; ++r)
        if (threadIdx.x == 0 && top + r < n) dst[(top + r) * dst_stride] = convert<T>(sums[r]);
}
