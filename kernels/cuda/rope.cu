// Rotary embeddings. A thread turns one window of pairs, and reads both members before it writes, as dst may be src.
#include "grid.cuh"
#include "packs.cuh"

struct Rope {
    Fault* fault;
    int64 op, total, pos, last_pos, heads, steps, half, table_stride;
};

template <bool INTERLEAVED, typename T, typename Id>
__global__ void __launch_bounds__(BLOCK)
    rope(T* dst, const T* src, const T* cos, const T* sin, const Id* positions, Rope plan) {
    constexpr int N = lanes_for<T>();
    int64 rest = thread_number();
    if (rest >= plan.total) return;
    const int64 first = split_off(rest, (plan.half + N - 1) / N) * N;
    dst += rest * 2 * plan.half, src += rest * 2 * plan.half;
    const Window<N> pairs(first, plan.half),
        low(INTERLEAVED ? 2 * first : first, INTERLEAVED ? 2 * plan.half : plan.half);
    const Window<N> high(INTERLEAVED ? 2 * first + N : first + plan.half, 2 * plan.half);
    const Pack<T> x[2] = {low.load(src), high.load(src)};

    const int64 step = split_off(rest, plan.steps);
    if (positions || plan.table_stride) split_off(rest, plan.heads);
    const int64 pos = positions ? int64(positions[rest]) : plan.pos;
    if (!in_range(pos, 0, plan.last_pos, plan.fault, plan.op)) return;
    const int64 angles = rest * plan.table_stride + (pos + step) * plan.half;
    const Pack<T> c = pairs.load(cos + angles), s = pairs.load(sin + angles);

    // Places 0 to 2N - 1 run through both packs.
    const auto rotated = [&](int place) {
        const int pair = INTERLEAVED ? place / 2 : place % N, other = place ^ (INTERLEAVED ? 1 : N);
        const auto turned = x[other / N][other % N] * s[pair];
        return x[place / N][place % N] * c[pair] + (place < other ? -turned : turned);
    };
    low.store(dst, Pack<T>::from([&](int i) { return rotated(i); }));
    high.store(dst, Pack<T>::from([&](int i) { return rotated(N + i); }));
}
