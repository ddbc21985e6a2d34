// rope_and_cache. P is the type of the tables.
#include "faults.cuh"
#include "grid.cuh"
#include "rope.cuh"

struct RopeCache {
    int64 threads, total, heads, kv_heads, steps, dim, half, value_dim, capacity, table_stride, last_pos;
    Strides q, k, v;
};

// Each row of q, k and v takes `threads` threads, and each thread two windows. Without `positions`, every entry of the
// batch is at `same_pos`. If the positions and the tables `are_settled`, they load while the previous kernel still
// runs, which leaves only the row's own load for afterwards.
template <bool INTERLEAVED, typename T, typename P>
__global__ void __launch_bounds__(BLOCK) rope_and_cache(
    T* dst, T* k_cache, T* v_cache, const T* q, const T* k, const T* v, const P* cos, const P* sin,
    const int64* positions, Fault* fault, int64 op, int64 same_pos, int64 are_settled, RopeCache plan) {
    let_next_start();
    constexpr int N = lanes_for<T>();
    int64 entry = thread_number();
    if (entry >= plan.total) return;
    const int64 first = split_off(entry, plan.threads) * N;
    const int64 head = split_off(entry, plan.heads + 2 * plan.kv_heads), step = split_off(entry, plan.steps);
    if (!are_settled) wait_for_previous();
    const int64 pos = positions ? positions[entry] : same_pos, at = min(max(pos, 0ll), plan.last_pos) + step;
    const auto row = [&](const T* x, Strides of, int64 head) {
        return x + entry * of.batch + head * of.head + step * of.row;
    };
    const auto slot = [&](int64 head) { return (entry * plan.kv_heads + head) * plan.capacity + at; };

    if (const int64 value_head = head - plan.heads - plan.kv_heads; value_head >= 0) {
        const Window<N> low(2 * first, plan.value_dim), high(2 * first + N, plan.value_dim);
        const T* x = row(v, plan.v, value_head);
        wait_for_previous();
        const Pack<T> packs[2] = {low.load(x, plan.v.column), high.load(x, plan.v.column)};
        if (!in_range(pos, 0, plan.last_pos, fault, op)) return;
        v_cache += slot(value_head) * plan.value_dim;
        low.store(v_cache, packs[0]), high.store(v_cache, packs[1]);
        return;
    }
    const bool is_key = head >= plan.heads;
    const T* x = is_key ? row(k, plan.k, head - plan.heads) : row(q, plan.q, head);
    T* y = is_key ? k_cache + slot(head - plan.heads) * plan.dim
                  : dst + ((entry * plan.heads + head) * plan.steps + step) * plan.dim;
    const int64 half = plan.half, in_table = entry * plan.table_stride + at * half;
    const Angles<P, N> angles(cos + in_table, sin + in_table, first, half);
    wait_for_previous();
    const int64 stride = is_key ? plan.k.column : plan.q.column;
    const Pairs<INTERLEAVED, T> pairs(x, stride, first, half);
    if (!in_range(pos, 0, plan.last_pos, fault, op)) return;
    pairs.write_rotated(y, angles);
    if (2 * half < plan.dim) copy_unrotated(y, x, stride, first, half, plan.dim);
}
