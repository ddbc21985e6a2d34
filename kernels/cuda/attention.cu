// The causal mask, and attention for a few queries, which is bound by reading the keys and values.
#include "attention.cuh"
#include "tensor_cores.cuh"

// A thread for each score.
template <typename T>
__global__ void __launch_bounds__(BLOCK) causality_mask(T* dst, int64 total, int64 queries, int64 keys, int64 offset) {
    follow_previous();
    int64 rest = thread_number();
    if (rest >= total) return;
    const int64 key = split_off(rest, keys), query = split_off(rest, queries);
    if (key > query + offset) dst[thread_number()] = convert<T>(lowest<Compute<T>>());
}

constexpr int ROWS = 4, KEYS_IN_FLIGHT = 4;

// For whatever no other kernel takes. The threads that share threadIdx.y take one key at a time, each of them
// one window of its columns.
template <typename T>
__global__ void __launch_bounds__(THREADS, 3) attend_rows(
    int64 first_block, T* dst, Compute<T>* partial, const T* q, const T* k, const T* v, int64 parts, Attention a) {
    follow_previous();
    using C = Compute<T>;
    constexpr int N = lanes_for<T>();
    const Share<ROWS> mine(a, first_block, parts);
    const Window<N> of_key(int(threadIdx.x) * N, int(a.dim)), of_value(int(threadIdx.x) * N, int(a.value_dim));
    k += mine.entry * a.k.batch + mine.kv_head * a.k.head, v += mine.entry * a.v.batch + mine.kv_head * a.v.head;

    C query[ROWS][N], sums[ROWS][N] = {}, peak[ROWS], total[ROWS] = {};
    const int64 used = a.keys_in_use(mine.entry);
    int64 seen[ROWS], mask_row[ROWS], end = 0;
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
        int64 step;
        const Pack<T> pack = of_key.load(q + mine.row_in(a, a.q, r, step), a.q.column);
#pragma unroll
        for (int i = 0; i < N; ++i) query[r][i] = pack[i];
        mask_row[r] = mine.row_in(a, a.of_mask, r, step);
        peak[r] = lowest<C>(), seen[r] = a.seen(used, step), end = max(end, seen[r]);
    }

    const int64 share = (end + parts - 1) / parts, stop = min(end, (mine.part + 1) * share);
    for (int64 base = mine.part * share; base < stop; base += KEYS_IN_FLIGHT * blockDim.y) {
        const int64 first = base + threadIdx.y;
        Pack<T> keys[KEYS_IN_FLIGHT] = {}, values[KEYS_IN_FLIGHT] = {};
#pragma unroll
        for (int u = 0; u < KEYS_IN_FLIGHT; ++u) {
            const int64 key = first + u * blockDim.y;
            if (key < stop)
                keys[u] = of_key.load(k + key * a.k.row, a.k.column),
                values[u] = of_value.load(v + key * a.v.row, a.v.column);
        }
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            if (mine.top + r >= mine.rows) break;
            const int visible = int(min(max(min(seen[r], stop) - first, 0ll), int64(THREADS * KEYS_IN_FLIGHT)));
            Several<C, KEYS_IN_FLIGHT> scores{};
#pragma unroll
            for (int u = 0; u < KEYS_IN_FLIGHT; ++u)
#pragma unroll
                for (int i = 0; i < N; ++i) scores[u] += query[r][i] * keys[u][i];
            scores = merge_lanes(scores, blockDim.x, Add{});
#pragma unroll
            for (int u = 0; u < KEYS_IN_FLIGHT; ++u)
                scores[u] = u * blockDim.y < visible ? scores[u] * C(a.scale) : lowest<C>();
            a.with_mask<T>([&](auto* mask) {
#pragma unroll
                for (int u = 0; u < KEYS_IN_FLIGHT; ++u)
                    if (u * blockDim.y < visible)
                        scores[u] = masked(scores[u], mask[mask_row[r] + (first + u * blockDim.y) * a.of_mask.column]);
            });
            C grown = peak[r];
#pragma unroll
            for (int u = 0; u < KEYS_IN_FLIGHT; ++u) grown = fmax(grown, scores[u]);
            const C shift = shift_for(grown), shrink = fast_exp(peak[r] - shift);
            peak[r] = grown, total[r] *= shrink;
#pragma unroll
            for (int i = 0; i < N; ++i) sums[r][i] *= shrink;
#pragma unroll
            for (int u = 0; u < KEYS_IN_FLIGHT; ++u) {
                const C weight = fast_exp(scores[u] - shift);
                total[r] += weight;
#pragma unroll
                for (int i = 0; i < N; ++i) sums[r][i] += weight * values[u][i];
            }
        }
    }

    __shared__ C peaks[ROWS * THREADS], totals[ROWS * THREADS], columns[ROWS * THREADS * N];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
        const int group = r * blockDim.y + threadIdx.y;
        if (threadIdx.x == 0) peaks[group] = peak[r], totals[group] = total[r];
#pragma unroll
        for (int i = 0; i < N; ++i) columns[(group * blockDim.x + threadIdx.x) * N + i] = sums[r][i];
    }
    __syncthreads();
    mine.deliver(a, dst, partial, parts, blockDim.y, blockDim.x * N, peaks, totals, columns);
}

constexpr int FEW_QUERIES = 8, WARP_ELEMENTS = 2048;

// `Share::deliver` for the lanes of `attend_few`. Each warp merges what all found for one query.
template <int D, typename T>
INLINE void deliver_few(
    const Attention& a, const Share<FEW_QUERIES>& mine, T* dst, float32* partial, int64 parts, float32 peak,
    float32 total, const float32 (&sums)[D / 8][2]) {
    constexpr int WARPS = BLOCK / 32;
    static_assert(WARPS == FEW_QUERIES);
    const int warp = threadIdx.x / 32, lane = lane_number(), r = lane / 4, quarter = lane % 4;
    // A lane has runs of 16 columns. Each run is rotated by a multiple of four, which spreads a warp's over the banks.
    __shared__ float32 peaks[FEW_QUERIES * WARPS], totals[FEW_QUERIES * WARPS];
    __shared__ float4 columns[FEW_QUERIES * WARPS * D / 4];
    total = merge_lanes(total, 4, Add{});
    if (quarter == 0) peaks[r * WARPS + warp] = peak, totals[r * WARPS + warp] = total;
    if (mine.top + r < mine.rows) {
#pragma unroll
        for (int d = 0; d < D / 4; d += 4) {
            const auto sum = [&](int i) { return sums[d / 16 * 8 + d % 8 + i][d % 16 / 8]; };
            columns[(r * WARPS + warp) * (D / 4) + d / 16 * 16 + quarter * 4 + (d / 4 + quarter / 2 + r * 2) % 4] = {
                sum(0), sum(1), sum(2), sum(3)};
        }
    }
    const int64 row = mine.result_row(a, warp);
    __syncthreads();
    if (mine.top + warp >= mine.rows) return;
    float32 shrinks[WARPS];
    peak = lowest<float32>(), total = 0;
#pragma unroll
    for (int y = 0; y < WARPS; ++y) peak = fmaxf(peak, peaks[warp * WARPS + y]);
#pragma unroll
    for (int y = 0; y < WARPS; ++y) {
        shrinks[y] = fast_exp(peaks[warp * WARPS + y] - shift_for(peak));
        total += shrinks[y] * totals[warp * WARPS + y];
    }
#pragma unroll
    for (int c = 0; c < D / 64; ++c) {
        const int column = c * 64 + lane * 2, place = (column & -16) + (column + lane / 16 * 4 + warp * 8) % 16;
        float2 sum{};
#pragma unroll
        for (int y = 0; y < WARPS; ++y) {
            const float2 term = reinterpret_cast<float2*>(columns)[((warp * WARPS + y) * D + place) / 2];
            sum.x += shrinks[y] * term.x, sum.y += shrinks[y] * term.y;
        }
        if (column >= a.value_dim) return;
        if (parts == 1) {
            const float32 factor = total == 0 ? 0 : __frcp_rn(total);
            *reinterpret_cast<uint32*>(dst + row * a.value_dim + column) = half_pair<T>(sum.x * factor, sum.y * factor);
        } else {
            float2* state = reinterpret_cast<float2*>(partial + (row * parts + mine.part) * (a.value_dim + 2));
            state[1 + column / 2] = sum;
            if (column == 0) state[0] = {peak, total};
        }
    }
}

// For decoding in a half type, with aligned rows of at most D columns. A warp multiplies FEW_QUERIES queries by a few
// keys at a time, loading its fragments straight from memory. That permutes the columns, which only the last step must
// undo.
template <typename T, int D>
__global__ void __launch_bounds__(BLOCK, 1) attend_few(
    int64 first_block, T* dst, float32* partial, const T* q, const T* k, const T* v, int64 parts, Attention a) {
    let_next_start();
#if __CUDA_ARCH__ >= 800
    constexpr int WARPS = BLOCK / 32, KEYS = WARP_ELEMENTS / D;
    const Share<FEW_QUERIES> mine(a, first_block, parts);
    const int warp = threadIdx.x / 32, r = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
    // The parts' warps take turns, so a lane's first addresses do not depend on the length.
    const int64 turn = parts * WARPS * KEYS;
    int64 step, first = (mine.part * WARPS + warp) * KEYS;
    q += mine.row_in(a, a.q, r, step) + quarter * 8;
    k += mine.entry * a.k.batch + mine.kv_head * a.k.head + (first + r) * a.k.row + quarter * 8;
    v += mine.entry * a.v.batch + mine.kv_head * a.v.head + (first + quarter * 2) * a.v.row + r * 8;
    const int64 mask_row = mine.row_in(a, a.of_mask, r, step);
    // The first keys are read along with the length, and once more if that is not the likely one.
    int64 assumed = a.likely_keys(mine.entry);
    wait_for_previous();
    const int64 length = a.length(mine.entry);
    Pack<T> query[D / 32];
#pragma unroll
    for (int c = 0; c < D / 32; ++c) query[c] = load_once(q + c * 32, c * 32 + quarter * 8 < a.dim);

    float32 sums[D / 8][2] = {}, peak = lowest<float32>(), total = 0;
#pragma unroll 1
    while (true) {
        const auto among = [&](int64 count) -> int { return min(max(count - first, 0ll), int64(KEYS)); };
        const int present = among(assumed);
        // A lane's scores, and the values that it loads, are of these keys.
        const auto key = [&](int j) { return j / 2 * 8 + quarter * 2 + j % 2; };
        Pack<T> keys[KEYS / 8][D / 32], values[KEYS / 4][D / 64];
#pragma unroll
        for (int n = 0; n < KEYS / 8; ++n)
#pragma unroll
            for (int c = 0; c < D / 32; ++c)
                keys[n][c] =
                    load_once(k + n * 8 * a.k.row + c * 32, n * 8 + r < present && c * 32 + quarter * 8 < a.dim);
#pragma unroll
        for (int j = 0; j < KEYS / 4; ++j)
#pragma unroll
            for (int c = 0; c < D / 64; ++c)
                values[j][c] = load_once(
                    v + (j / 2 * 8 + j % 2) * a.v.row + c * 64, key(j) < present && c * 64 + r * 8 < a.value_dim);
        if (const int64 used = a.checked(length); assumed != used) {
            assumed = used;
            continue;
        }
        if (!present) break;

        const int visible = among(a.seen(assumed, step));
        float32 scores[KEYS / 8][2] = {}, grown = peak;
#pragma unroll
        for (int n = 0; n < KEYS / 8; ++n)
#pragma unroll
            for (int w = 0; w < D / 8; w += 2) {
                const uint32 *left = query[w / 4].word + w % 4, *right = keys[n][w / 4].word + w % 4;
                multiply_add_upper<T>(scores[n], left[0], left[1], right[0], right[1]);
            }
        const auto score = [&](int j) -> float32& { return scores[j / 2][j % 2]; };
#pragma unroll
        for (int j = 0; j < KEYS / 4; ++j)
            score(j) = key(j) < visible ? score(j) * float32(a.scale) : lowest<float32>();
        a.with_mask<T>([&](auto* mask) {
#pragma unroll
            for (int j = 0; j < KEYS / 4; ++j)
                if (key(j) < visible) score(j) = masked(score(j), mask[mask_row + (first + key(j)) * a.of_mask.column]);
        });
#pragma unroll
        for (int j = 0; j < KEYS / 4; ++j) grown = fmaxf(grown, score(j));
        grown = merge_lanes(grown, 4, Largest{});
        const float32 shift = shift_for(grown), shrink = fast_exp(peak - shift);
        peak = grown, total *= shrink;
        uint32 weights[KEYS / 8];
#pragma unroll
        for (int n = 0; n < KEYS / 8; ++n) {
            const float32 low = fast_exp(scores[n][0] - shift), high = fast_exp(scores[n][1] - shift);
            total += low + high, weights[n] = half_pair<T>(low, high);
        }
#pragma unroll
        for (int d = 0; d < D / 8; ++d) {
            const auto two_keys = [&](int j) {
                return __byte_perm(
                    values[j][d / 8].word[d % 8 / 2], values[j + 1][d / 8].word[d % 8 / 2], d % 2 ? 0x7632 : 0x5410);
            };
            sums[d][0] *= shrink, sums[d][1] *= shrink;
#pragma unroll
            for (int n = 0; n < KEYS / 8; n += 2)
                multiply_add_upper<T>(sums[d], weights[n], weights[n + 1], two_keys(2 * n), two_keys(2 * n + 2));
        }
        if ((first += turn) >= assumed) break;
        k += turn * a.k.row, v += turn * a.v.row;
    }

    deliver_few<D>(a, mine, dst, partial, parts, peak, total, sums);
#endif
}

// Joins the parts' (peak, total, sums). The threads that share threadIdx.y, a warp at most, take one element of dst.
template <typename T>
__global__ void __launch_bounds__(BLOCK)
    join_parts(T* dst, const Compute<T>* partial, int64 count, int64 parts, int64 value_dim) {
    let_next_start();
    using C = Compute<T>;
    const int64 element = int64(blockIdx.x) * blockDim.y + threadIdx.y, pitch = value_dim + 2;
    int64 row = min(element, count - 1);
    const int64 column = split_off(row, value_dim);
    partial += row * parts * pitch;
    wait_for_previous();
    C peak = lowest<C>(), sum = 0, total = 0;
    for (int64 part = threadIdx.x; part < parts; part += blockDim.x) {
        const C* state = partial + part * pitch;
        const C grown = fmax(peak, state[0]), shift = shift_for(grown);
        const C shrink = fast_exp(peak - shift), weight = fast_exp(state[0] - shift);
        peak = grown, total = shrink * total + weight * state[1], sum = shrink * sum + weight * state[2 + column];
    }
    const C shrink = fast_exp(peak - shift_for(merge_lanes(peak, blockDim.x, Largest{})));
    sum = merge_lanes(shrink * sum, blockDim.x, Add{}), total = merge_lanes(shrink * total, blockDim.x, Add{});
    if (threadIdx.x == 0 && element < count) dst[element] = convert<T>(normalised(sum, total));
}
