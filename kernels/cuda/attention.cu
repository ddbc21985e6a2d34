// The causal mask, and the small kernels before and after attention.
#include "attention_shares.cuh"

// A thread for each score.
template <typename T>
__global__ void __launch_bounds__(BLOCK) causality_mask(T* dst, int64 total, int64 queries, int64 keys, int64 offset) {
    follow_previous();
    int64 rest = thread_number();
    if (rest >= total) return;
    const int64 key = split_off(rest, keys), query = split_off(rest, queries);
    if (key > query + offset) dst[thread_number()] = convert<T>(lowest<Compute<T>>());
}

// For packed queries. The first block checks every sequence, and lists the tiles of those with more than `few` queries,
// each one's last tile first. A tile has `rows` of the queries of `ratio` heads. The other blocks write zeros for the
// queries of no sequence, a warp for each row.
template <typename T>
__global__ void __launch_bounds__(BLOCK)
    list_tiles(T* dst, Listed* list, int64 room, int64 rows, int64 ratio, int64 few, Attention a) {
    follow_previous();
    if (blockIdx.x > 0) {
        const int64 before = min(max(a.q_starts[0], 0ll), a.queries);
        const int64 owned = min(max(a.q_starts[a.sequences], before), a.queries) - before;
        for (int64 row = (thread_number() - BLOCK) / 32; row < (a.queries - owned) * a.heads(); row += (gridDim.x - 1) * (BLOCK / 32)) {
            int64 query = row;
            const int64 head = split_off(query, a.heads());
            T* const result = dst + a.result_row(0, head, query < before ? query : query + owned) * a.value_dim;
            for (int64 column = lane_number(); column < a.value_dim; column += 32) result[column] = T{};
        }
        return;
    }
    int64 listed = 0;
    for (int64 entry = threadIdx.x; entry - threadIdx.x < a.sequences; entry += BLOCK) {
        const int64 queries = entry < a.sequences ? a.sequence(entry).queries : 0;
        int64 tiles = queries > few ? ratio * queries + rows - 1 : 0, all;
        split_off(tiles, rows);
        // Starts that go back and forth could ask for more room than there is.
        for (int64 at = listed + total_of_earlier_threads(tiles, all); tiles > 0 && at < room; ++at)
            list[1 + at] = {int(entry), int(--tiles * rows)};
        listed += all;
    }
    if (threadIdx.x == 0) list[0] = {int(min(listed, room)), 0};
}

// Joins the states of each sequence that has several parts, by `chunks` blocks. The threads that share
// threadIdx.y, a warp at most, take one element of dst.
template <typename T>
__global__ void __launch_bounds__(BLOCK)
    join_parts(T* dst, const Compute<T>* partial, int64 chunks, SplitAttention call) {
    let_next_start();
    using C = Compute<T>;
    const auto& [division, a] = call;
    int64 entry = blockIdx.x;
    const int64 chunk = split_off(entry, chunks);
    Parts parts{0, a.queries, entry * division.parts, division.parts};
    if (division.cut) wait_for_previous(), parts = division.cut[entry];
    const int width = blockDim.x, at_once = blockDim.y, lane = threadIdx.x, own = threadIdx.y;
    const int64 count = parts.count > 1 ? a.heads() * parts.queries * a.value_dim : 0;
    for (int64 first = chunk * at_once; first < count; first += chunks * at_once) {
        int64 row = min(first + own, count - 1);
        const int64 column = split_off(row, a.value_dim);
        int64 head = row;
        const int64 query = parts.first_query + split_off(head, parts.queries);
        T* const result = dst + a.result_row(entry, head, query) * a.value_dim + column;
        const C* state = state_of(call, partial, parts.first_state + lane, row);
        const int64 step = state_of(call, partial, width, 0) - partial;
        wait_for_previous();
        C peak = lowest<C>(), sum = 0, total = 0;
#pragma unroll 1
        for (int part = lane; part < int(parts.count); part += width, state += step) {
            const C grown = fmax(peak, state[0]), shift = shift_for(grown);
            const C shrink = fast_exp(peak - shift), weight = fast_exp(state[0] - shift);
            peak = grown, total = shrink * total + weight * state[1], sum = shrink * sum + weight * state[2 + column];
        }
        const C highest = merge_lanes(peak, width, Largest{}), shrink = fast_exp(peak - shift_for(highest));
        sum = merge_lanes(shrink * sum, width, Add{}), total = merge_lanes(shrink * total, width, Add{});
        if (lane == 0 && first + own < count) *result = convert<T>(normalised(sum, a.with_sink<T>(total, highest, head)));
    }
}
