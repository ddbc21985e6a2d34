// Attention for whatever no other kernel takes, such as a few queries in float32.
#include "attention_shares.cuh"

constexpr int ROWS = 4, KEYS_IN_FLIGHT = 4;

// For the result's columns from `left` on.
template <bool IS_WIDE, typename T>
INLINE void attend_to_columns(
    T* dst, Compute<T>* partial, const T* q, const T* k, const T* v, const SplitAttention& call, const Share<ROWS>& mine, int left) {
    using C = Compute<T>;
    constexpr int N = lanes_for<T>();
    const Attention& a = call.a;
    const Sequence& s = mine.sequence;
    const Window<N> of_key(int(threadIdx.x) * N, int(a.dim)), of_value(left + int(threadIdx.x) * N, int(a.value_dim));
    k += mine.kv_head * a.k.head, v += mine.kv_head * a.v.head;

    C query[ROWS][N], sums[ROWS][N] = {}, peak[ROWS], total[ROWS] = {};
    int64 position[ROWS], mask_row[ROWS], begin = s.keys, end = 0;
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
        int64 step;
        const int64 head = mine.head_of(a, r, step);
        const Pack<T> pack = of_key.load(q + mine.row_in(a.q, head, step), a.q.column);
#pragma unroll
        for (int i = 0; i < N; ++i) query[r][i] = pack[i];
        mask_row[r] = mine.row_in(a.of_mask, head, step), peak[r] = lowest<C>(), position[r] = s.position(step);
        begin = min(begin, a.first_seen(position[r])), end = max(end, a.end_of_seen(s, position[r]));
    }

    int64 share = max(end - begin, 0ll) + mine.parts - 1;
    split_off(share, mine.parts), begin += mine.part * share, end = min(end, begin + share);
    for (int64 base = begin; base < end; base += KEYS_IN_FLIGHT * blockDim.y) {
        const int64 first = base + threadIdx.y;
        int64 outer[KEYS_IN_FLIGHT];
#pragma unroll
        for (int u = 0; u < KEYS_IN_FLIGHT; ++u) outer[u] = a.outer_of(s, min(first + u * blockDim.y, end - 1));
        Pack<T> keys[KEYS_IN_FLIGHT] = {}, values[KEYS_IN_FLIGHT] = {};
#pragma unroll
        for (int u = 0; u < KEYS_IN_FLIGHT; ++u)
            if (const int64 key = first + u * blockDim.y; key < end) {
                const Place place = a.place_in(s, outer[u], key);
                keys[u] = of_key.load(k + place.in(a.k), a.k.column);
                values[u] = of_value.load(v + place.in(a.v), a.v.column);
            }
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            if (!mine.has(a, r)) break;
            const auto among = [&](int64 key) -> int { return min(max(key - first, 0ll), int64(THREADS * KEYS_IN_FLIGHT)); };
            const int low = among(position[r] - a.behind), high = among(min(position[r] + a.ahead + 1, end));
            const auto is_seen = [&](int u) { return u * blockDim.y >= low && u * blockDim.y < high; };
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
                        const Place place = a.place_in(s, outer[u], min(first + u * blockDim.y, end - 1));
                        const Pack<T> key = further.load(k + place.in(a.k), a.k.column);
#pragma unroll
                        for (int i = 0; i < N; ++i) scores[u] += of_query[i] * key[i];
                    }
                }
            }
            scores = merge_lanes(scores, blockDim.x, Add{});
#pragma unroll
            for (C& score : scores.values) score *= C(a.scale);
            if (a.is_capped)
#pragma unroll
                for (C& score : scores.values) score = a.capped(score);
#pragma unroll
            for (int u = 0; u < KEYS_IN_FLIGHT; ++u) scores[u] = is_seen(u) ? scores[u] : lowest<C>();
            a.with_mask<T>([&](auto* mask) {
#pragma unroll
                for (int u = 0; u < KEYS_IN_FLIGHT; ++u)
                    if (is_seen(u))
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
    mine.deliver(call, dst, partial, blockDim.y, left, blockDim.x * N, peaks, totals, columns);
}

// The threads that share threadIdx.y take one key at a time, each of them one window of its columns. Rows that are too
// wide for that take more windows of the keys, and a pass over all keys for each stretch of the values.
template <typename T, bool IS_WIDE>
__global__ void __launch_bounds__(THREADS, IS_WIDE ? 2 : 3)
    attend_rows(T* dst, Compute<T>* partial, const T* q, const T* k, const T* v, SplitAttention call) {
    follow_previous();
    const auto mine = Share<ROWS>::of(call);
    if (!mine.has(call.a, 0)) return;
    for (int left = 0; left < (IS_WIDE ? call.a.value_dim : 1); left += 32 * lanes_for<T>()) {
        if (left) __syncthreads();
        attend_to_columns<IS_WIDE>(dst, partial, q, k, v, call, mine, left);
    }
}
