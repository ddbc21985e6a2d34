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
        for (int64 row = (thread_number() - BLOCK) / 32; row < (a.queries - owned) * a.heads();
             row += (gridDim.x - 1) * (BLOCK / 32)) {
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

// One column of a result, from the states of `count` parts that lie `step` apart. The threads that share threadIdx.y, a
// warp at most, call it together.
template <typename T, typename C, typename F>
INLINE T joined(const C* states, int64 step, int count, int64 column, Sinks sinks, F head) {
    C peak = lowest<C>(), sum = 0, total = 0;
    for (int part = threadIdx.x; part < count; part += blockDim.x) {
        const C* state = states + part * step;
        const C grown = fmax(peak, state[0]), shift = shift_for(grown);
        const C shrink = fast_exp(peak - shift), weight = fast_exp(state[0] - shift);
        peak = grown, total = shrink * total + weight * state[1], sum = shrink * sum + weight * state[2 + column];
    }
    const C highest = merge_lanes(peak, blockDim.x, Largest{}), shrink = fast_exp(peak - shift_for(highest));
    sum = merge_lanes(shrink * sum, blockDim.x, Add{}), total = merge_lanes(shrink * total, blockDim.x, Add{});
    return convert<T>(normalised(sum, sinks.logits ? sinks.added_to<T>(total, highest, head()) : total));
}

// Joins the parts of each of dst's `count` elements. The threads that share threadIdx.y take one element, and read its
// parts side by side. The rows of neighbouring heads lie `head_step` apart.
template <typename T>
__global__ void __launch_bounds__(BLOCK) join_even_parts(
    T* dst, const Compute<T>* partial, int64 count, int64 parts, int64 value_dim, int64 heads, int64 head_step,
    Sinks sinks) {
    let_next_start();
    const int64 element = int64(blockIdx.x) * blockDim.y + threadIdx.y, pitch = value_dim + 2;
    int64 row = min(element, count - 1);
    const int64 column = split_off(row, value_dim);
    partial += row * parts * pitch;
    wait_for_previous();
    const T result = joined<T>(partial, pitch, parts, column, sinks, [&] { return row / head_step % heads; });
    if (threadIdx.x == 0 && element < count) dst[element] = result;
}

// The same for dealt parts. Each sequence gets `blocks` blocks, as only the device knows which ones were cut into
// parts. The blocks of an uncut sequence do nothing.
template <typename T>
__global__ void __launch_bounds__(BLOCK)
    join_dealt_parts(T* dst, const Compute<T>* partial, int64 blocks, SplitAttention call) {
    let_next_start();
    const Attention& a = call.a;
    int64 entry = blockIdx.x;
    const int64 block = split_off(entry, blocks), step = dealt_state(call, partial, 1, 0) - partial;
    wait_for_previous();
    const Parts parts = call.division.cut[entry];
    const int64 count = parts.count > 1 ? a.heads() * parts.queries * a.value_dim : 0;
    for (int64 first = block * blockDim.y; first < count; first += blocks * blockDim.y) {
        int64 row = min(first + threadIdx.y, count - 1);
        const int64 column = split_off(row, a.value_dim);
        int64 head = row;
        const int64 query = parts.first_query + split_off(head, parts.queries);
        const T result =
            joined<T>(dealt_state(call, partial, parts.first_state, row), step, parts.count, column, a.sinks, [&] {
                return head;
            });
        if (threadIdx.x == 0 && first + threadIdx.y < count)
            dst[a.result_row(entry, head, query) * a.value_dim + column] = result;
    }
}
