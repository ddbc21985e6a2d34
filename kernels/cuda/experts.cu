// Sorting the pairs of an expert product, and the products that need no tensor cores.
#include "experts.cuh"
#include "matvec.cuh"

constexpr int SORTING_THREADS = 1024;

// Sorts the pairs by expert into `order`, and lists their `tiles`, with a thread for each expert. Every block counts
// all ids, so it knows where its own stretch of the pairs goes without waiting for other blocks. One expert's pairs
// come in any order, as no result depends on that.
template <typename Id>
__global__ void __launch_bounds__(SORTING_THREADS)
    sort_pairs(const Id* ids, int64 pairs, int64 tile_size, Experts experts) {
    follow_previous();
    __shared__ int before[SORTING_THREADS], others[SORTING_THREADS];
    const int stretch = (int(pairs) + gridDim.x - 1) / gridDim.x, start = blockIdx.x * stretch, size = tile_size;
    int sorted = 0, listed = 0;
    for (int64 first = 0; first < experts.count; first += SORTING_THREADS) {
        before[threadIdx.x] = others[threadIdx.x] = 0;
        __syncthreads();
#pragma unroll 8
        for (int pair = threadIdx.x; pair < int(pairs); pair += SORTING_THREADS)
            if (const uint64 expert = ids[pair] - first; expert < min(experts.count - first, int64(SORTING_THREADS)))
                atomicAdd((pair < start ? before : others) + expert, 1);
        __syncthreads();
        const int count = before[threadIdx.x] + others[threadIdx.x];
        int all_pairs, all_tiles;
        const int place = sorted + total_of_earlier_threads(count, all_pairs);
        ExpertTile* tile = experts.tiles + 1 + listed + total_of_earlier_threads((count + size - 1) / size, all_tiles);
        for (int at = blockIdx.x * size; at < count; at += gridDim.x * size)
            tile[at / size] = {min(count - at, size), place + at, int(first + threadIdx.x)};
        before[threadIdx.x] += place, sorted += all_pairs, listed += all_tiles;
        __syncthreads();
        for (int pair = start + threadIdx.x; pair < min(start + stretch, int(pairs)); pair += SORTING_THREADS)
            if (const int64 id = ids[pair]; experts.is_expert(id) && uint64(id - first) < SORTING_THREADS)
                experts.order[atomicAdd(before + (id - first), 1)] = pair;
        __syncthreads();
    }
    if (thread_number() == 0) *experts.tiles = {listed};
}

// A mat-vec for each pair, by `blocks` blocks each. `is_settled` covers both the weight and the ids.
template <bool ALIGNED, typename T>
__global__ void __launch_bounds__(BLOCK, ALIGNED ? 4 : 3) expert_matvec(
    T* dst, const T* src, const T* weight, int64 n, int64 k, int64 row_stride, int64 blocks, int64 is_settled,
    Experts experts) {
    let_next_start();
    int64 pair = blockIdx.x;
    const int64 block = split_off(pair, blocks);
    src += uint32(pair) / uint32(experts.pairs_per_row) * k;
    if (!is_settled) wait_for_previous();
    multiply_vector<ALIGNED>(
        block, dst + pair * n, weight + experts.weight_offset(pair), src, n, k, row_stride, 1, true);
}

constexpr int SQUARE_THREADS = 128, SQUARE_PAIRS = 64, SQUARE_DEPTH = 16;

// For any dtype and strides. A block takes a tile of pairs, and a row of the weight for each thread. A thread has 8 by
// 8 sums, and loads its part of the next SQUARE_DEPTH columns while it multiplies these.
template <typename T>
__global__ void __launch_bounds__(SQUARE_THREADS, sizeof(T) > 4 ? 2 : 3) expert_squares(
    T* dst, const T* src, const T* weight, int64 n, int64 k, int64 row_stride, int64 column_stride, int64 tiles,
    Experts experts) {
    follow_previous();
    using C = Compute<T>;
    constexpr int N = lanes_for<T>(), PACKS = SQUARE_DEPTH / N;
    __shared__ __align__(16) C left[SQUARE_DEPTH][SQUARE_PAIRS], right[SQUARE_DEPTH][SQUARE_THREADS];
    int64 strip = blockIdx.x;
    const TileRows rows = experts.rows_of(split_off(strip, tiles), SQUARE_PAIRS, 0);
    if (!rows.count) return;
    const int own_pair = threadIdx.x % SQUARE_PAIRS, own_half = threadIdx.x / SQUARE_PAIRS * SQUARE_DEPTH / 2;
    src += rows.of_src(min(own_pair, rows.count - 1)) * k;
    weight += rows.weight_offset + min(strip * SQUARE_THREADS + threadIdx.x, n - 1) * row_stride;
    Pack<T> x[PACKS / 2], w[PACKS];
    const auto load = [&](int64 first) {
#pragma unroll
        for (int p = 0; p < PACKS / 2; ++p) x[p] = Window<N>(first + own_half + p * N, k).load(src);
#pragma unroll
        for (int p = 0; p < PACKS; ++p) w[p] = Window<N>(first + p * N, k).load(weight, column_stride);
    };
    const int top = threadIdx.x / 16 * 8;
    const auto column = [](int j) { return threadIdx.x % 16 * 4 + j / 4 * 64 + j % 4; };

    C sums[8][8] = {};
    load(0);
#pragma unroll 1
    for (int64 first = 0; first < k; first += SQUARE_DEPTH) {
#pragma unroll
        for (int d = 0; d < SQUARE_DEPTH; ++d) {
            if (d < SQUARE_DEPTH / 2) left[own_half + d][own_pair] = x[d / N][d % N];
            right[d][threadIdx.x] = w[d / N][d % N];
        }
        __syncthreads();
        load(first + SQUARE_DEPTH);
        if (top < rows.count)
#pragma unroll
            for (int d = 0; d < SQUARE_DEPTH; ++d)
#pragma unroll
                for (int i = 0; i < 8; ++i)
#pragma unroll
                    for (int j = 0; j < 8; ++j) sums[i][j] += left[d][top + i] * right[d][column(j)];
        __syncthreads();
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        if (top + i >= rows.count) break;
        T* const result = dst + rows.of_dst(top + i) * n + strip * SQUARE_THREADS;
#pragma unroll
        for (int j = 0; j < 8; ++j)
            if (column(j) < n - strip * SQUARE_THREADS) result[column(j)] = convert<T>(sums[i][j]);
    }
}
