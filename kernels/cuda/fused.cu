// The fused ops. P is the type of the weights and tables.
#include "faults.cuh"
#include "functions.cuh"
#include "rope.cuh"
#include "rows.cuh"

template <Hold HOLD, typename T, typename P>
__global__ void __launch_bounds__(MOST_ROW_THREADS)
    add_rms_norm(T* dst, T* total, const T* lhs, const T* rhs, const P* weight, int64 rows, int64 cols, float64 eps) {
    let_next_start();
    prefetch_weights(weight, cols);
    wait_for_previous();
    Row<HOLD, T> row(dst, lhs, rows, cols);
    const auto gains = row.ahead(weight);
    row.add(total, rhs);
    row.write_rms_norm(dst, gains, cols, eps);
}

// A thread for each of the `windows` windows in a row of dst.
template <typename OP, typename T>
__global__ void __launch_bounds__(BLOCK) gated_activation(
    T* dst, const T* gate, const T* up, int64 windows, int64 total, int64 cols, int64 gate_stride, int64 up_stride) {
    let_next_start();
    int64 row = thread_number();
    if (row >= total) return;
    const int64 number = split_off(row, windows);
    const auto window = Window<lanes_for<T>()>::of(dst + row * cols, number, cols);
    wait_for_previous();
    const Pack<T> x = window.load(gate + row * gate_stride), y = window.load(up + row * up_stride);
    window.store(dst + row * cols, Pack<T>::from([&](int i) { return OP::of(x[i]) * y[i]; }));
}

struct RopeCache {
    int64 threads, total, heads, kv_heads, steps, dim, value_dim, capacity, table_stride, last_pos;
    Strides q, k, v;
};

// Each row of q, k and v takes `threads` threads, and each of those two windows. Without `positions`, every entry
// of the batch is at `same_pos`.
template <bool INTERLEAVED, typename T, typename P>
__global__ void __launch_bounds__(BLOCK) rope_and_cache(
    T* dst, T* k_cache, T* v_cache, const T* q, const T* k, const T* v, const P* cos, const P* sin,
    const int64* positions, Fault* fault, int64 op, int64 same_pos, RopeCache plan) {
    let_next_start();
    constexpr int N = lanes_for<T>();
    int64 entry = thread_number();
    if (entry >= plan.total) return;
    const int64 first = split_off(entry, plan.threads) * N;
    const int64 head = split_off(entry, plan.heads + 2 * plan.kv_heads), step = split_off(entry, plan.steps);
    wait_for_previous();
    const int64 pos = positions ? positions[entry] : same_pos;
    const auto row = [&](const T* x, Strides of, int64 head) {
        return x + entry * of.batch + head * of.head + step * of.row;
    };
    const auto slot = [&](int64 head) { return (entry * plan.kv_heads + head) * plan.capacity + pos + step; };

    if (const int64 value_head = head - plan.heads - plan.kv_heads; value_head >= 0) {
        const Window<N> low(2 * first, plan.value_dim), high(2 * first + N, plan.value_dim);
        const T* x = row(v, plan.v, value_head);
        const Pack<T> packs[2] = {low.load(x, plan.v.column), high.load(x, plan.v.column)};
        if (!in_range(pos, 0, plan.last_pos, fault, op)) return;
        v_cache += slot(value_head) * plan.value_dim;
        low.store(v_cache, packs[0]), high.store(v_cache, packs[1]);
        return;
    }
    const bool is_key = head >= plan.heads;
    const T* x = is_key ? row(k, plan.k, head - plan.heads) : row(q, plan.q, head);
    const Pairs<INTERLEAVED, T> pairs(x, is_key ? plan.k.column : plan.q.column, first, plan.dim / 2);
    if (!in_range(pos, 0, plan.last_pos, fault, op)) return;
    T* y = is_key ? k_cache + slot(head - plan.heads) * plan.dim
                  : dst + ((entry * plan.heads + head) * plan.steps + step) * plan.dim;
    const int64 angles = entry * plan.table_stride + (pos + step) * (plan.dim / 2);
    pairs.write_rotated(y, cos + angles, sin + angles);
}
