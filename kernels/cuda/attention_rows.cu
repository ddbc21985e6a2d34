// Attention for whatever no other kernel takes, such as a few queries in float32.
#include "attention_shares.cuh"

constexpr int ROWS = 4, KEYS_IN_FLIGHT = 4;

// For the result's columns from `left` on. A dealt share has the keys from `begin` to `end`.
template <bool IS_WIDE, bool IS_DEALT, typename T>
INLINE void attend_to_columns(
    T* dst, Compute<T>* partial, const T* q, const T* k, const T* v, const SplitAttention& call,
    const Share<ROWS>& mine, int left, int64 begin, int64 end) {
    using C = Compute<T>;
    constexpr int N = lanes_for<T>();
    const Attention& a = call.a;
    const Sequence& s = mine.sequence;
    const Window<N> of_key(int(threadIdx.x) * N, int(a.dim)), of_value(left + int(threadIdx.x) * N, int(a.value_dim));
    k += mine.kv_head * a.k.head, v += mine.kv_head * a.v.head;

    const int rows = min(a.ratio * s.queries - mine.top, int64(ROWS));
    C query[ROWS][N], sums[ROWS][N] = {}, peak[ROWS], total[ROWS] = {};
    // Most turns of the loop need neither array, so they stay out of the registers.
    __shared__ int64 positions[ROWS], mask_rows[ROWS];
    int64 earliest = s.keys, latest = s.position(0);
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
        int64 step;
        const int64 head = mine.head_of(a, r, step);
        const Pack<T> pack = of_key.load(q + mine.row_in(a.q, head, step), a.q.column);
#pragma unroll
        for (int i = 0; i < N; ++i) query[r][i] = pack[i];
        if (threadIdx.x + threadIdx.y == 0)
            mask_rows[r] = mine.row_in(a.of_mask, head, step), positions[r] = s.position(step);
        peak[r] = lowest<C>(), earliest = min(earliest, s.position(step)), latest = max(latest, s.position(step));
    }
    __syncthreads();

    begin = max(begin, a.first_read(earliest)), end = min(end, a.end_of_seen(s, latest));
    if (!IS_DEALT) mine.narrow<KEYS_IN_FLIGHT>(begin, end);
    const int64 seen_by_all[2] = {a.first_seen(latest), min(a.end_of_seen(s, earliest), end)};
    // A thread's keys are adjacent, so they lie in one page.
    const int own = threadIdx.y * KEYS_IN_FLIGHT, turn = blockDim.y * KEYS_IN_FLIGHT;
    const auto look_up = [&](int64 key) { return key < end ? a.outer_of(s, key) : 0; };
    for (int64 first = begin + own, outer = look_up(first); first - own < end; first += turn) {
        const auto among = [&](int64 key) -> int { return min(max(key - first, 0ll), int64(KEYS_IN_FLIGHT)); };
        const Place place = a.place_in(s, outer, first);
        const T *const own_keys = k + place.in(a.k), *const own_values = v + place.in(a.v);
        const int present = among(end);
        Pack<T> keys[KEYS_IN_FLIGHT] = {}, values[KEYS_IN_FLIGHT] = {};
#pragma unroll
        for (int u = 0; u < KEYS_IN_FLIGHT; ++u)
            if (u < present)
                keys[u] = of_key.load(own_keys + u * a.k.row, a.k.column),
                values[u] = of_value.load(own_values + u * a.v.row, a.v.column);
        outer = look_up(first + turn);
        const bool is_all_seen = first >= seen_by_all[0] && first + KEYS_IN_FLIGHT <= seen_by_all[1];
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            if (r >= rows) break;
            Several<C, KEYS_IN_FLIGHT> scores{};
#pragma unroll
            for (int u = 0; u < KEYS_IN_FLIGHT; ++u)
#pragma unroll
                for (int i = 0; i < N; ++i) scores[u] += query[r][i] * keys[u][i];
            if constexpr (IS_WIDE) {
                int64 step;
                const int64 head = mine.head_of(a, r, step);
                for (int column = (blockDim.x + threadIdx.x) * N; column < a.dim; column += blockDim.x * N) {
                    const Window<N> further(column, int(a.dim));
                    const Pack<T> of_query = further.load(q + mine.row_in(a.q, head, step), a.q.column);
#pragma unroll
                    for (int u = 0; u < KEYS_IN_FLIGHT; ++u) {
                        const Pack<T> key = u < present ? further.load(own_keys + u * a.k.row, a.k.column) : Pack<T>{};
#pragma unroll
                        for (int i = 0; i < N; ++i) scores[u] += of_query[i] * key[i];
                    }
                }
            }
            scores = merge_lanes(scores, blockDim.x, Add{});
#pragma unroll
            for (C& score : scores.values) score *= C(a.scale);
            if (!is_all_seen || a.is_capped || a.mask) {
                const int low = among(positions[r] - a.behind), high = min(among(positions[r] + a.ahead + 1), present);
#pragma unroll
                for (int u = 0; u < KEYS_IN_FLIGHT; ++u)
                    scores[u] = u < low || u >= high ? lowest<C>() : a.is_capped ? a.capped(scores[u]) : scores[u];
                a.with_mask<T>([&](auto* mask) {
                    mask += mask_rows[r] + first * a.of_mask.column;
#pragma unroll
                    for (int u = 0; u < KEYS_IN_FLIGHT; ++u)
                        if (u >= low && u < high) scores[u] = masked(scores[u], mask[u * a.of_mask.column]);
                });
            }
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
    mine.deliver<IS_DEALT>(call, dst, partial, blockDim.y, left, blockDim.x * N, peaks, totals, columns);
}

// The threads that share threadIdx.y take one key at a time, each of them one window of its columns. Rows that are too
// wide for that take more windows of the keys, and a pass over all keys for each stretch of the values.
template <typename T, bool IS_WIDE, bool IS_DEALT>
__global__ void __launch_bounds__(THREADS, IS_WIDE ? 2 : 3)
    attend_rows(T* dst, Compute<T>* partial, const T* q, const T* k, const T* v, SplitAttention call) {
    follow_previous();
    const auto attend = [&](const Share<ROWS>& mine, int64 begin, int64 end) {
        for (int left = 0; mine.has(call.a, 0) && left < (IS_WIDE ? call.a.value_dim : 1);
             left += 32 * lanes_for<T>()) {
            attend_to_columns<IS_WIDE, IS_DEALT>(dst, partial, q, k, v, call, mine, left, begin, end);
            if (IS_WIDE || IS_DEALT) __syncthreads();
        }
    };
    if constexpr (IS_DEALT)
        for (Deal<ROWS> deal(call); deal.next(call);) attend(deal.mine, deal.begin, deal.end);
    else attend(Share<ROWS>::even_or_listed(call), 0, call.a.keys);
}
