// Reductions along the middle axis of (outer, dim, inner). When there are too few results to fill the GPU, dim is split
// into parts: each leaves a state, and `merge_parts` joins those.
#include "grid.cuh"
#include "merges.cuh"
#include "packs.cuh"

enum class Kind { sum, mean, prod, max, min, argmax, argmin };

constexpr int IN_FLIGHT = 4;

template <Kind KIND, typename T, bool SUMS = KIND <= Kind::mean> struct Reducer;

template <Kind KIND, typename T> struct Reducer<KIND, T, true> {
    using Result = Either<is_float<T>, T, int64>;
    using State = Either<is_float<T>, Compute<T>, uint64>;
    LongSum<State> sum;

    static INLINE Compute<T> neutral() { return 0; }
    static INLINE State identity() { return 0; }
    template <int N, typename F> INLINE bool take(F value, int64, int) {
        using Term = Either<!is_float<T> && sizeof(T) <= 2, int32, State>;
        sum.add(tree_sum<N>([&](int i) { return Term(value(i)); }));
        return false;
    }
    INLINE State state() const { return sum.total; }
    static INLINE State merge(State a, State b) { return a + b; }
    static INLINE Result finish(State total, int64 dim) {
        return convert<Result>(KIND == Kind::mean ? total / State(dim) : total);
    }
};

template <typename T> struct Reducer<Kind::prod, T, false> {
    using Result = Either<is_float<T>, T, int64>;
    using State = Either<is_float<T>, Compute<T>, uint64>;
    State product = 1;

    static INLINE Compute<T> neutral() { return 1; }
    static INLINE State identity() { return 1; }
    template <int N, typename F> INLINE bool take(F value, int64, int) {
#pragma unroll
        for (int i = 0; i < N; ++i) product *= State(value(i));
        return false;
    }
    INLINE State state() const { return product; }
    static INLINE State merge(State a, State b) { return a * b; }
    static INLINE Result finish(State total, int64) { return convert<Result>(total); }
};

template <Kind KIND, typename T> struct Reducer<KIND, T, false> {
    static constexpr bool LARGEST = KIND == Kind::max || KIND == Kind::argmax, FINDS_POSITION = KIND >= Kind::argmax;
    using C = Compute<T>;
    using Result = Either<FINDS_POSITION, int64, T>;
    struct State {
        int64 position;
        C value;
    };
    // Position 0 is right when nothing beats the neutral value, as then every element equals it.
    State best = identity();

    static INLINE C neutral() { return LARGEST ? lowest<C>() : is_same<T, bool> ? C(1) : highest<C>(); }
    static INLINE State identity() { return {0, neutral()}; }
    static INLINE bool beats(C a, C b) { return (b == b) & !(LARGEST ? a <= b : a >= b); }
    template <int N, typename F> static INLINE int place(F value, C top) {
        int winner = N - 1;
#pragma unroll
        for (int i = N - 2; i >= 0; --i) winner = value(i) == top || value(i) != value(i) ? i : winner;
        return winner;
    }
    // Whether one of the N values, which lie `step` apart, is the new best.
    template <int N, typename F> INLINE bool take(F value, int64 first, int step) {
        C top = value(0);
#pragma unroll
        for (int i = 1; i < N; ++i) top = LARGEST ? maximum(top, value(i)) : minimum(top, value(i));
        const bool wins = beats(top, best.value);
        best.value = wins ? top : best.value;
        if constexpr (FINDS_POSITION) best.position = wins ? first + place<N>(value, top) * step : best.position;
        return wins;
    }
    INLINE State state() const { return best; }
    static INLINE State merge(State a, State b) {
        const bool second = beats(b.value, a.value) | (!beats(a.value, b.value) & (b.position < a.position));
        return {second ? b.position : a.position, second ? b.value : a.value};
    }
    static INLINE Result finish(State found, int64) {
        if constexpr (FINDS_POSITION) return found.position;
        else return convert<T>(found.value);
    }
};

struct Reduction {
    int64 outer, dim, inner, parts, part_size;
};

template <typename R>
INLINE void deliver(void* dst, int64 result, int64 part, typename R::State state, const Reduction& plan) {
    if (plan.parts == 1) static_cast<typename R::Result*>(dst)[result] = R::finish(state, plan.dim);
    else static_cast<typename R::State*>(dst)[result * plan.parts + part] = state;
}

// For inner = 1. The threads that share threadIdx.y take one part of one row, with its windows in turn.
template <Kind KIND, typename T>
__global__ void __launch_bounds__(BLOCK) reduce_rows(void* dst, const T* src, Reduction plan) {
    follow_previous();
    using R = Reducer<KIND, T>;
    constexpr int N = lanes_for<T>();
    int64 row = int64(blockIdx.x) * blockDim.y + threadIdx.y;
    const int64 part = split_off(row, plan.parts),
                stop = row < plan.outer ? min(plan.dim, (part + 1) * plan.part_size) : 0;
    const int step = blockDim.x * N;
    R reducer;
    // Finding the best lane of every pack would cost more than reading it, so only the best pack is searched.
    Pack<T> best = Window<N>(0, 0).load(src, 1, R::neutral());
    for (int64 first = part * plan.part_size + threadIdx.x * N; first < stop; first += IN_FLIGHT * step) {
        Pack<T> packs[IN_FLIGHT];
        const T* from = src + row * plan.dim + first;
        if (first + (IN_FLIGHT - 1) * step + N <= stop && uint64(from) % 16 == 0) {
#pragma unroll
            for (int w = 0; w < IN_FLIGHT; ++w) packs[w] = load_aligned<N>(from + w * step);
        } else {
#pragma unroll
            for (int w = 0; w < IN_FLIGHT; ++w)
                packs[w] = Window<N>(int64(w * step), stop - first).load(from, 1, R::neutral());
        }
#pragma unroll
        for (int w = 0; w < IN_FLIGHT; ++w)
            if (reducer.template take<N>([&](int i) { return packs[w][i]; }, first + w * step, 0)) best = packs[w];
    }
    if constexpr (KIND >= Kind::argmax)
        reducer.best.position += R::template place<N>([&](int i) { return best[i]; }, reducer.best.value);
    const auto state = merge_row(reducer.state(), R::identity(), [](auto a, auto b) { return R::merge(a, b); });
    if (threadIdx.x == 0 && row < plan.outer) deliver<R>(dst, row, part, state, plan);
}

// For inner > 1. threadIdx.x picks a window of columns, so that a warp's loads are adjacent, and threadIdx.y picks
// every blockDim.y-th row of one part. Both sizes of the block are powers of two.
template <Kind KIND, typename T>
__global__ void __launch_bounds__(BLOCK) reduce_columns(int64 first_block, void* dst, const T* src, Reduction plan) {
    follow_previous();
    using R = Reducer<KIND, T>;
    constexpr int N = lanes_for<T>() < 8 ? lanes_for<T>() : 8;
    int64 outer = first_block + blockIdx.x;
    const int64 strip = split_off(outer, (plan.inner + blockDim.x * N - 1) / (blockDim.x * N)),
                part = split_off(outer, plan.parts);
    const int64 left = (strip * blockDim.x + threadIdx.x) * N, stop = min(plan.dim, (part + 1) * plan.part_size);
    R reducers[N];
    for (int64 top = part * plan.part_size + threadIdx.y; top < stop; top += IN_FLIGHT * blockDim.y) {
        Pack<T, N> packs[IN_FLIGHT];
#pragma unroll
        for (int w = 0; w < IN_FLIGHT; ++w) {
            const int64 row = top + w * blockDim.y;
            packs[w] = Window<N>(left, row < stop ? plan.inner : 0)
                           .load(src + (outer * plan.dim + row) * plan.inner, 1, R::neutral());
        }
#pragma unroll
        for (int i = 0; i < N; ++i)
            reducers[i].template take<IN_FLIGHT>([&](int w) { return packs[w][i]; }, top, blockDim.y);
    }
    __shared__ typename R::State states[N][BLOCK];
    const int me = threadIdx.y * blockDim.x + threadIdx.x;
#pragma unroll
    for (int i = 0; i < N; ++i) states[i][me] = reducers[i].state();
    for (int half = blockDim.y / 2; half > 0; half /= 2) {
        __syncthreads();
        if (threadIdx.y < half)
            for (int i = 0; i < N; ++i) states[i][me] = R::merge(states[i][me], states[i][me + half * blockDim.x]);
    }
    if (threadIdx.y == 0)
        for (int i = 0; i < N && left + i < plan.inner; ++i)
            deliver<R>(dst, outer * plan.inner + left + i, part, states[i][me], plan);
}

// A warp for each result.
template <Kind KIND, typename T>
__global__ void __launch_bounds__(BLOCK) merge_parts(void* dst, const void* parts, Reduction plan) {
    follow_previous();
    using R = Reducer<KIND, T>;
    const int64 result = thread_number() / 32;
    if (result >= plan.outer * plan.inner) return;
    auto state = R::identity();
    for (int64 part = threadIdx.x % 32; part < plan.parts; part += 32)
        state = R::merge(state, static_cast<const typename R::State*>(parts)[result * plan.parts + part]);
    state = merge_lanes(state, 32, [](auto a, auto b) { return R::merge(a, b); });
    if (threadIdx.x % 32 == 0) static_cast<typename R::Result*>(dst)[result] = R::finish(state, plan.dim);
}
