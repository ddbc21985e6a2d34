// Attention for many queries without the tensor cores: for float32, for rows that are not aligned, and before sm_80.
#include "async_copies.cuh"
#include "attention_shares.cuh"

constexpr int SIDE = 64, ROW_PADDING = 4;

// Wait until no more than the last PENDING groups of copies are running, in any thread of the block.
template <int PENDING> INLINE void wait_for_rows() { wait_for_copies<PENDING>(), __syncthreads(); }

// Start to copy the first `count` of ROWS rows into shared memory as float32, with zeros past them and past
// `columns`. Row r starts at src[start(r)].
template <int ROWS, int D, int PITCH, typename T, typename F>
INLINE void fetch_rows(float32* tile, const T* src, const Strides& of, int count, int columns, F start) {
    constexpr int ACROSS = D / 4, DOWN = THREADS / ACROSS, AT_ONCE = 4 * DOWN > ROWS ? 2 : 4;
    const int column = threadIdx.x % ACROSS * 4, top = threadIdx.x / ACROSS;
    tile += top * PITCH + column;
#if __CUDA_ARCH__ >= 800
    if (sizeof(T) == 4 && of.column == 1 && (uint64(src) / 4 | of.batch | of.head | of.row | columns) % 4 == 0) {
        const int wanted = column < columns ? count - top : 0;
#pragma unroll
        for (int r = 0; r < ROWS; r += DOWN)
            copy_async(shared_address(tile + r * PITCH), r < wanted ? src + column + start(top + r) : src, r < wanted);
        return;
    }
#endif
#pragma unroll 1
    for (int r = 0; r < ROWS; r += AT_ONCE * DOWN) {
        Pack<float32> packs[AT_ONCE];
#pragma unroll
        for (int u = 0; u < AT_ONCE; ++u) {
            const int row = top + r + u * DOWN, wanted = row < count ? columns - column : 0;
            const T* from = src + start(row) + column * of.column;
            packs[u] = Pack<float32>::from([&](int i) { return widen(i < wanted ? from[i * of.column] : T{}); });
        }
#pragma unroll
        for (int u = 0; u < AT_ONCE; ++u) store_aligned(tile + (r + u * DOWN) * PITCH, packs[u]);
    }
}

// The same for the first `count` of SIDE keys or values from `first` on, as one group of copies.
template <int D, int PITCH, typename T>
INLINE void fetch_keys(
    const Attention& a, const Sequence& s, float32* tile, const T* src, const Strides& of, int64 first, int count,
    int columns) {
    const auto start = [&](int r) { return r * of.row; };
    if (!a.pages) fetch_rows<SIDE, D, PITCH>(tile, src + a.place_of(s, first).in(of), of, count, columns, start);
#pragma unroll 1
    for (int top = 0; a.pages && top < SIDE; top += PIECE_KEYS) {
        const T* const piece = src + (top < count ? a.place_of(s, first + top).in(of) : 0);
        fetch_rows<PIECE_KEYS, D, PITCH>(tile + top * PITCH, piece, of, count - top, columns, start);
    }
    end_group_of_copies();
}

// For any layout, in float32 arithmetic without the tensor cores. A block takes SIDE queries and SIDE keys at a time.
// A thread has 8 of the queries, with 4 of their scores and D / 16 of their sums. Lanes that differ in bit 0 read the
// same keys and those that differ in bit 1 the same queries, which halves the cost of each read of shared memory.
template <typename T, int D>
__global__ void __launch_bounds__(THREADS, D > 64 ? 2 : 3)
    attend_squares(T* dst, float32* partial, const T* q, const T* k, const T* v, SplitAttention call) {
    follow_previous();
    // The padding spreads a column over the banks. The weights take the keys' place.
    constexpr int PITCH = D + ROW_PADDING, WEIGHTS_PITCH = SIDE + ROW_PADDING;
    extern __shared__ uint4 shared[];
    // With a third such array, heads of 128 would not fit the 99 KiB of sm_86, sm_89 and sm_120.
    int64 *position = reinterpret_cast<int64*>(shared), *mask_row = position + SIDE;
    float32 *queries = reinterpret_cast<float32*>(mask_row + SIDE), *keys = queries + SIDE * PITCH,
            *values = keys + SIDE * PITCH, *weights = keys;
    const Attention& a = call.a;
    const auto mine = Share<SIDE>::even_or_listed(call);
    if (!mine.has(a, 0)) return;
    const Sequence& s = mine.sequence;
    const int across = threadIdx.x % 32 / 2;
    const auto row = [](int i) { return int(threadIdx.x / 32 * 16 + threadIdx.x % 2) + 2 * i; };
    k += mine.kv_head * a.k.head, v += mine.kv_head * a.v.head;

    int64* query_row = reinterpret_cast<int64*>(values);
    if (const int r = threadIdx.x; r < SIDE) {
        int64 step;
        const int64 head = mine.head_of(a, r, step);
        query_row[r] = mine.row_in(a.q, head, step), mask_row[r] = mine.row_in(a.of_mask, head, step);
        position[r] = s.position(step);
    }
    __syncthreads();
    fetch_rows<SIDE, D, PITCH>(queries, q, a.q, SIDE, a.dim, [&](int r) { return query_row[r]; });
    end_group_of_copies(), __syncthreads();
    const int64 one = position[threadIdx.x % 32], other = position[threadIdx.x % 32 + 32];
    const int64 earliest = merge_lanes(min(one, other), 32, [](int64 x, int64 y) { return min(x, y); });
    const int64 latest = merge_lanes(max(one, other), 32, [](int64 x, int64 y) { return max(x, y); });
    int64 begin = a.first_read(earliest), stop = a.end_of_seen(s, latest);
    mine.template narrow<SIDE>(begin, stop);

    float32 sums[8][D / 16] = {}, peak[8], total[8] = {};
#pragma unroll
    for (float32& each : peak) each = lowest<float32>();
    for (int64 first = begin; first < stop; first += SIDE) {
        const int count = min(stop - first, int64(SIDE));
        fetch_keys<D, PITCH>(a, s, keys, k, a.k, first, count, a.dim);
        fetch_keys<D, D>(a, s, values, v, a.v, first, count, a.value_dim);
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
        if (a.is_capped) for_each_score([&](float32& score, int, int64) { score = a.capped(score); });
        const auto among = [&](int64 key) -> int { return min(max(key - first, 0ll), int64(SIDE)); };
        if (first < a.first_seen(latest) || first + SIDE > a.end_of_seen(s, earliest))
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                const int low = among(position[row(i)] - a.behind), high = among(a.end_of_seen(s, position[row(i)]));
#pragma unroll
                for (int j = 0; j < 4; ++j)
                    if (across + 16 * j < low || across + 16 * j >= high) scores[i][j] = lowest<float32>();
            }
        a.with_mask<T>([&](auto* mask) {
            for_each_score([&](float32& score, int r, int64 key) {
                if (score != lowest<float32>()) score = masked(score, mask[mask_row[r] + key * a.of_mask.column]);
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
    if (mine.parts == 1) {
        const int rows = min(a.ratio * s.queries - mine.top, int64(SIDE));
        int64* const result_row = mask_row;
        if (const int r = threadIdx.x; r < SIDE) {
            int64 step;
            const int64 head = mine.head_of(a, r, step);
            result_row[r] = mine.row_in(a.of_result, head, step);
        }
        __syncthreads();
        if (int64 query; a.sinks.logits)
#pragma unroll
            for (int i = 0; i < 8; ++i)
                total[i] = a.sinks.added_to<T>(total[i], peak[i], mine.head_of(a, row(i), query));
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            if (row(i) >= rows) break;
            T* const result = dst + result_row[row(i)] * a.value_dim;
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
    mine.template deliver<false>(call, dst, partial, 1, 0, D, peaks, totals, values);
}
