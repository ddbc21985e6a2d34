// Attention for many queries without the tensor cores: for float32, for rows that are not aligned, and before sm_80.
#include "async_copies.cuh"
#include "attention.cuh"

constexpr int SIDE = 64, ROW_PADDING = 4;

// Wait until no more than the last PENDING calls of `fetch_rows` are running, in any thread of the block.
template <int PENDING> INLINE void wait_for_rows() { wait_for_copies<PENDING>(), __syncthreads(); }

// Start to copy the first `count` of SIDE rows into shared memory as float32, with zeros past them and past `columns`.
// Row r starts at src[start(r)].
template <int D, int PITCH, typename T, typename F>
INLINE void fetch_rows(float32* tile, const T* src, const Strides& of, int count, int columns, F start) {
    constexpr int ACROSS = D / 4, DOWN = THREADS / ACROSS;
    const int column = threadIdx.x % ACROSS * 4, top = threadIdx.x / ACROSS;
    tile += top * PITCH + column;
#if __CUDA_ARCH__ >= 800
    const bool is_aligned =
        sizeof(T) == 4 && of.column == 1 && (uint64(src) / 4 | of.batch | of.head | of.row | columns) % 4 == 0;
    if (is_aligned) {
        const int wanted = column < columns ? count - top : 0;
#pragma unroll
        for (int r = 0; r < SIDE; r += DOWN)
            copy_async(shared_address(tile + r * PITCH), r < wanted ? src + column + start(top + r) : src, r < wanted);
    }
    end_group_of_copies();
    if (is_aligned) return;
#endif
#pragma unroll 1
    for (int r = 0; r < SIDE; r += 4 * DOWN) {
        Pack<float32> packs[4];
#pragma unroll
        for (int u = 0; u < 4; ++u) {
            const int row = top + r + u * DOWN, wanted = row < count ? columns - column : 0;
            const T* from = src + start(row) + column * of.column;
            packs[u] = Pack<float32>::from([&](int i) { return widen(i < wanted ? from[i * of.column] : T{}); });
        }
#pragma unroll
        for (int u = 0; u < 4; ++u) store_aligned(tile + (r + u * DOWN) * PITCH, packs[u]);
    }
}

// For any layout, in float32 arithmetic without the tensor cores. A block takes SIDE queries and SIDE keys at a time.
// A thread has 8 of the queries, with 4 of their scores and D / 16 of their sums. Lanes that differ in bit 0 read the
// same keys and those that differ in bit 1 the same queries, which halves the cost of each read of shared memory.
template <typename T, int D>
__global__ void __launch_bounds__(THREADS, 2) attend_squares(
    int64 first_block, T* dst, float32* partial, const T* q, const T* k, const T* v, int64 parts, Attention a) {
    follow_previous();
    // The padding spreads a column over the banks. The weights take the keys' place.
    constexpr int PITCH = D + ROW_PADDING, WEIGHTS_PITCH = SIDE + ROW_PADDING;
    extern __shared__ uint4 shared[];
    int64 *seen = reinterpret_cast<int64*>(shared), *mask_row = seen + SIDE;
    float32 *queries = reinterpret_cast<float32*>(mask_row + SIDE), *keys = queries + SIDE * PITCH,
            *values = keys + SIDE * PITCH, *weights = keys;
    const Share<SIDE> mine(a, first_block, parts);
    const int across = threadIdx.x % 32 / 2;
    const auto row = [](int i) { return int(threadIdx.x / 32 * 16 + threadIdx.x % 2) + 2 * i; };
    k += mine.entry * a.k.batch + mine.kv_head * a.k.head, v += mine.entry * a.v.batch + mine.kv_head * a.v.head;

    int64* query_row = reinterpret_cast<int64*>(values);
    if (const int r = threadIdx.x; r < SIDE) {
        int64 step;
        query_row[r] = mine.row_in(a, a.q, r, step), mask_row[r] = mine.row_in(a, a.of_mask, r, step);
        seen[r] = a.seen(a.keys_in_use(mine.entry), step);
    }
    __syncthreads();
    fetch_rows<D, PITCH>(queries, q, a.q, SIDE, a.dim, [&](int r) { return query_row[r]; });
    __syncthreads();
    const int64 one = seen[threadIdx.x % 32], other = seen[threadIdx.x % 32 + 32];
    const int64 least = merge_lanes(min(one, other), 32, [](int64 x, int64 y) { return min(x, y); });
    const int64 end = merge_lanes(max(max(one, other), 0ll), 32, [](int64 x, int64 y) { return max(x, y); });
    const int64 share = (end + parts - 1) / parts + SIDE - 1 & -SIDE, stop = min(end, (mine.part + 1) * share);

    float32 sums[8][D / 16] = {}, peak[8], total[8] = {};
#pragma unroll
    for (float32& each : peak) each = lowest<float32>();
    for (int64 first = mine.part * share; first < stop; first += SIDE) {
        const int count = min(stop - first, int64(SIDE));
        fetch_rows<D, PITCH>(keys, k + first * a.k.row, a.k, count, a.dim, [&](int r) { return r * a.k.row; });
        fetch_rows<D, D>(values, v + first * a.v.row, a.v, count, a.value_dim, [&](int r) { return r * a.v.row; });
        wait_for_rows<1>();

        // Score j is that of key across + 16 j.
        float32 scores[8][4] = {};
#pragma unroll 1
        for (int first_column = 0; first_column < int(a.dim); first_column += 16)
#pragma unroll
            for (int d = first_column; d < first_column + 16; d += 4) {
                Pack<float32> key[4];
#pragma unroll
                for (int j = 0; j < 4; ++j) key[j] = load_aligned<4>(keys + (across + 16 * j) * PITCH + d);
#pragma unroll
                for (int i = 0; i < 8; ++i) {
                    const Pack<float32> query = load_aligned<4>(queries + row(i) * PITCH + d);
#pragma unroll
                    for (int c = 0; c < 4; ++c)
#pragma unroll
                        for (int j = 0; j < 4; ++j) scores[i][j] += query[c] * key[j][c];
                }
            }
        wait_for_rows<0>();

#pragma unroll
        for (auto& four : scores)
#pragma unroll
            for (float32& score : four) score *= float32(a.scale);
        const auto for_each_score = [&](auto visit) {
#pragma unroll
            for (int i = 0; i < 8; ++i)
#pragma unroll
                for (int j = 0; j < 4; ++j) visit(scores[i][j], row(i), first + across + 16 * j);
        };
        if (first + SIDE > least)
            for_each_score([&](float32& score, int r, int64 key) {
                if (key >= seen[r]) score = lowest<float32>();
            });
        a.with_mask<T>([&](auto* mask) {
            for_each_score([&](float32& score, int r, int64 key) {
                if (key < seen[r]) score = masked(score, mask[mask_row[r] + key * a.of_mask.column]);
            });
        });
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            float32 grown = peak[i];
#pragma unroll
            for (float32 score : scores[i]) grown = fmaxf(grown, score);
            grown = merge_lanes(grown, 32, Largest{}, 2);
            const float32 shift = shift_for(grown), shrink = fast_exp(peak[i] - shift);
            peak[i] = grown, total[i] *= shrink;
#pragma unroll
            for (float32& sum : sums[i]) sum *= shrink;
#pragma unroll
            for (float32& score : scores[i]) total[i] += score = fast_exp(score - shift);
            store_aligned(weights + row(i) * WEIGHTS_PITCH + across * 4, Pack<float32>::from([&](int j) {
                              return scores[i][j];
                          }));
        }
        __syncwarp();

#pragma unroll 2
        for (int from = 0; from < 16; ++from) {
            Pack<float32> weight[8];
#pragma unroll
            for (int i = 0; i < 8; ++i) weight[i] = load_aligned<4>(weights + row(i) * WEIGHTS_PITCH + from * 4);
#pragma unroll
            for (int c = 0; c < D / 64; ++c)
#pragma unroll
                for (int j = 0; j < 4; ++j) {
                    if (c == 3 && a.value_dim <= 3 * 64) break;
                    const Pack<float32> value = load_aligned<4>(values + (from + 16 * j) * D + c * 64 + across * 4);
#pragma unroll
                    for (int i = 0; i < 8; ++i)
#pragma unroll
                        for (int n = 0; n < 4; ++n) sums[i][c * 4 + n] += weight[i][j] * value[n];
                }
        }
        __syncthreads();
    }

    // With no keys, the queries are still on their way.
    wait_for_rows<0>();
#pragma unroll
    for (float32& each : total) each = merge_lanes(each, 32, Add{}, 2);
    const auto column = [&](int c) { return c / 4 * 64 + across * 4 + c % 4; };
    if (parts == 1) {
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            if (mine.top + row(i) >= mine.rows) break;
            T* const result = dst + mine.result_row(a, row(i)) * a.value_dim;
#pragma unroll
            for (int c = 0; c < D / 16; ++c)
                if (column(c) < int(a.value_dim)) result[column(c)] = convert<T>(normalised(sums[i][c], total[i]));
        }
        return;
    }
    float32 *peaks = keys, *totals = keys + SIDE;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        if (across == 0) peaks[row(i)] = peak[i], totals[row(i)] = total[i];
#pragma unroll
        for (int c = 0; c < D / 16; ++c) values[row(i) * D + column(c)] = sums[i][c];
    }
    __syncthreads();
    mine.deliver(a, dst, partial, parts, 1, D, peaks, totals, values);
}
