// A matrix times a vector, which is bound by reading the matrix.
#pragma once
#include "grid.cuh"
#include "merges.cuh"
#include "wide_packs.cuh"

constexpr int ROWS = 2, APART = 8, IN_FLIGHT = 4;

// The threads that share threadIdx.y take ROWS rows, and each thread loads IN_FLIGHT windows of each row at once. Those
// rows are APART rows from each other, so they have the same alignment whatever the stride. The matrix is read in
// aligned windows, and the vector is shifted to match. The elements before and after a row's windows go to the first
// threads, one each. If everything is ALIGNED, there are no shifts and no such elements.
//
// A matrix that `is_settled` starts to load while the kernels before this one still run. Prefetching into L2 as well is
// slower, as it delays those kernels' own loads.
//
// The matrix's elements M may be half as wide as the others.
template <bool ALIGNED, typename M, typename T>
INLINE void multiply_vector(
    int64 block, T* dst, const M* matrix, const T* vector, int64 n, int64 k, int64 row_stride, int64 dst_stride,
    bool is_settled) {
    using C = Compute<T>;
    constexpr int N = lanes_for<M>();
    const int64 group = block * blockDim.y + threadIdx.y, top = (group & -APART) * ROWS + group % APART;
    const auto row = [&](int r) { return matrix + (top + APART * r < n ? top + APART * r : top) * row_stride; };
    const int64 count = top < n ? k : 0, head = ALIGNED ? 0 : min(int64(-uint64(row(0)) / sizeof(M) % N), count);
    const int64 stop = count - (count - head & N - 1);
    const int step = blockDim.x * N;

    Several<C, ROWS> sums{};
    if (!is_settled) wait_for_previous();
    int64 first = head + threadIdx.x * N;
#pragma unroll 1
    do {
        const int left = min(stop - first, int64(IN_FLIGHT * BLOCK * N));
        Pack<M> packs[IN_FLIGHT][ROWS];
        WidePack<T, N> x[IN_FLIGHT] = {};
#pragma unroll
        for (int w = 0; w < IN_FLIGHT; ++w)
#pragma unroll
            for (int r = 0; r < ROWS; ++r) packs[w][r] = load_once(row(r) + first + w * step, w * step < left);
        wait_for_previous();
#pragma unroll
        for (int w = 0; w < IN_FLIGHT; ++w)
            if (const T* from = vector + first + w * step; w * step < left)
                x[w] = WidePack<T, N>::of([&](int lane) {
                    return ALIGNED ? load_aligned<lanes_for<T>()>(from + lane) : load_straddling(from + lane);
                });
#pragma unroll
        for (int w = 0; w < IN_FLIGHT; ++w)
#pragma unroll
            for (int i = 0; i < N; ++i)
#pragma unroll
                for (int r = 0; r < ROWS; ++r) sums[r] += packs[w][r][i] * x[w][i];
    } while ((first += IN_FLIGHT * step) < stop);
    if (const int64 stray = threadIdx.x < head ? threadIdx.x : stop + threadIdx.x - head; !ALIGNED && stray < count) {
#pragma unroll
        for (int r = 0; r < ROWS; ++r) sums[r] += widen(row(r)[stray]) * widen(vector[stray]);
    }
    sums = merge_row(sums, {}, Add{});
#pragma unroll
    for (int r = 0; r < ROWS; ++r)
        if (threadIdx.x == 0 && top + APART * r < n) dst[(top + APART * r) * dst_stride] = convert<T>(sums[r]);
}
