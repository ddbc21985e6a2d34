// Rotary embeddings. A thread turns one window of pairs, and reads both members before it writes, as dst may be src.
#include "faults.cuh"
#include "grid.cuh"
#include "rope.cuh"

struct Rope {
    Fault* fault;
    int64 op, total, pos, last_pos, heads, steps, dim, half, table_stride;
};

template <bool INTERLEAVED, typename T, typename P, typename Id>
__global__ void __launch_bounds__(BLOCK)
    rope(T* dst, const T* src, const P* cos, const P* sin, const Id* positions, Rope plan) {
    follow_previous();
    constexpr int N = lanes_for<T>();
    int64 rest = thread_number();
    if (rest >= plan.total) return;
    const int64 first = split_off(rest, (plan.dim / 2 + N - 1) / N) * N;
    dst += rest * plan.dim, src += rest * plan.dim;
    const Pairs<INTERLEAVED, T> pairs(src, 1, first, plan.half);

    const int64 step = split_off(rest, plan.steps);
    if (positions || plan.table_stride) split_off(rest, plan.heads);
    const int64 pos = positions ? int64(positions[rest]) : plan.pos;
    if (!in_range(pos, 0, plan.last_pos, plan.fault, plan.op)) return;
    const int64 angles = rest * plan.table_stride + (pos + step) * plan.half;
    pairs.write_rotated(dst, Angles<P, N>(cos + angles, sin + angles, first, plan.half));
    if (2 * plan.half < plan.dim && dst != src) copy_unrotated(dst, src, 1, first, plan.half, plan.dim);
}
