// Kernels along the middle axis of (outer, dim, inner).
// When there are too few results to fill the GPU, dim is split: each part leaves a state, and `merge_parts` ends the
// job.
#include "grid.cuh"
#include "merges.cuh"
#include "packs.cuh"

enum class Kind { sum, mean, max, min, argmax, argmin };

constexpr int IN_FLIGHT = 4;

template <Kind KIND, typename T, bool SUMS = KIND <= Kind::mean> struct Reducer;

template <Kind KIND, typename T> struct Reducer<KIND, T, true> {
    using Result = Either<is_float<T>, T, int64>;
    using State = Either<is_float<T>, Compute<T>, uint64>;
    LongSum<State> sum;

    static INLINE Compute<T> neutral() { return 0; }
    static INLINE State identity() { return 0; }
    template <int N, typename F> INLINE bool take(F value, int64, int) {
        sum.add(tree_sum<N>([&](int i) { return State(value(i)); }));
        return false;
    }
    INLINE State state() const { return sum.value(); }
    static INLINE State merge(State a, State b) { return a + b; }
    static INLINE Result finish(State total, int64 dim) {
        return convert<Result>(KIND == Kind::mean ? total / State(dim) : total);
    }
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

// inner = 1. The threads that share threadIdx.y take one part of one row.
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

// threadIdx.x picks a window of columns and threadIdx.y every blockDim.y-th row of one part. Both sizes are powers of
// two.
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

// Scans run in float64, which is as good as pairwise for the narrower floats.
template <typename T> using Running = Either<is_float<T>, float64, uint64>;
template <typename T> using Summed = Either<is_float<T>, T, int64>;

template <typename T> INLINE Summed<T> rounded(Running<T> total) {
    if constexpr (is_float<T>) return convert<T>(total);
    else return total;
}

// A thread for each line, for many or short ones.
template <typename T>
__global__ void __launch_bounds__(BLOCK)
    scan_by_thread(Summed<T>* dst, const T* src, int64 outer, int64 dim, int64 inner) {
    follow_previous();
    int64 rest = thread_number();
    const int64 column = split_off(rest, inner);
    if (rest >= outer) return;
    Running<T> total = 0;
    for (int64 i = 0, at = rest * dim * inner + column; i < dim; ++i, at += inner) {
        total += Running<T>(widen(src[at]));
        dst[at] = rounded<T>(total);
    }
}

// A block for each line, which it scans a tile at a time: first within each thread's run, then across the threads.
template <typename T>
__global__ void __launch_bounds__(1024)
    scan_by_block(Summed<T>* dst, const T* src, int64 outer, int64 dim, int64 inner) {
    follow_previous();
    constexpr int RUN = 4;
    __shared__ Running<T> of_warp[32];
    int64 rest = blockIdx.x;
    const int64 column = split_off(rest, inner), line = rest * dim * inner + column;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    Running<T> before_tile = 0;
    for (int64 tile = 0; tile < dim; tile += RUN * blockDim.x) {
        const int64 first = tile + RUN * threadIdx.x;
        Running<T> run[RUN], total = 0;
#pragma unroll
        for (int i = 0; i < RUN; ++i)
            run[i] = total += first + i < dim ? Running<T>(widen(src[line + (first + i) * inner])) : 0;
        for (int distance = 1; distance < 32; distance *= 2) {
            const Running<T> earlier = __shfl_up_sync(WHOLE_WARP, total, distance);
            if (lane >= distance) total += earlier;
        }
        const Running<T> of_earlier_lanes = __shfl_up_sync(WHOLE_WARP, total, 1);
        if (lane == 31) of_warp[warp] = total;
        __syncthreads();
        Running<T> before_me = lane ? of_earlier_lanes : 0;
        for (int other = 0; other < blockDim.x / 32; ++other) {
            if (other == warp) before_me += before_tile;
            before_tile += of_warp[other];
        }
        __syncthreads();
#pragma unroll
        for (int i = 0; i < RUN; ++i)
            if (first + i < dim) dst[line + (first + i) * inner] = rounded<T>(before_me + run[i]);
    }
}

// An unsigned key in the order of top_k: NaN highest, and both zeros alike.
template <typename T> INLINE Word<T> rank_key(T x) {
    constexpr Word<T> SIGN = Word<T>(1ull << (8 * sizeof(T) - 1));
    const Word<T> bits = bit_cast<Word<T>>(x);
    if constexpr (is_float<T>)
        return widen(x) != widen(x) ? Word<T>(~0ull) : widen(x) < 0 ? Word<T>(~bits) : Word<T>(bits | SIGN);
    else return is_signed<T> ? Word<T>(bits ^ SIGN) : bits;
}

// A block for each line. Elements are ranked by (key, inverted position), which has no ties. A radix select finds the
// k-th rank a byte at a time; the winners are then collected in any order, and put in order by a bitonic sort.
template <typename T>
__global__ void __launch_bounds__(1024)
    top_k(int64 first_block, T* values, int64* indices, const T* src, int64 dim, int64 inner, int64 k) {
    follow_previous();
    __shared__ uint64 counts[256], collected;
    int64 outer = first_block + blockIdx.x;
    const int64 column = split_off(outer, inner);
    src += outer * dim * inner + column, values += outer * k * inner + column, indices += outer * k * inner + column;

    const int position_bytes = (71 - __clzll(dim)) / 8;
    uint64 least[2] = {0, 0}, known[2] = {0, 0}, wanted = k;
    bool found = k == dim;
#pragma unroll
    for (int field = 0; field < 2; ++field) {
        for (int shift = 8 * (field ? position_bytes : int(sizeof(T))) - 8; shift >= 0 && !found; shift -= 8) {
            for (int digit = threadIdx.x; digit < 256; digit += blockDim.x) counts[digit] = 0;
            __syncthreads();
            for (int64 i = threadIdx.x; i < dim; i += blockDim.x) {
                const uint64 rank[2] = {rank_key(src[i * inner]), ~uint64(i)};
                if ((rank[0] & known[0]) != least[0] || (rank[1] & known[1]) != least[1]) continue;
                // Real data shares its leading byte, so a warp adds once for each digit that it holds.
                const uint32 digit = rank[field] >> shift & 255, alike = __match_any_sync(__activemask(), digit);
                if (threadIdx.x % 32 == __ffs(alike) - 1) atomicAdd(counts + digit, uint64(__popc(alike)));
            }
            __syncthreads();
            int digit = 255;
            for (; counts[digit] < wanted; --digit) wanted -= counts[digit];
            least[field] |= uint64(digit) << shift, known[field] |= 255ull << shift, found = counts[digit] == wanted;
            __syncthreads();
        }
    }

    if (threadIdx.x == 0) collected = 0;
    __syncthreads();
    for (int64 i = threadIdx.x; i < dim; i += blockDim.x) {
        const uint64 key = rank_key(src[i * inner]) & known[0];
        if (key > least[0] || (key == least[0] && (~uint64(i) & known[1]) >= least[1]))
            indices[atomicAdd(&collected, 1ull) * inner] = i;
    }

    // Every exchange puts the better one first, so places past k can be left out as if they held the worst.
    for (int64 size = 2; size < 2 * k; size *= 2) {
        for (int64 distance = size / 2; distance > 0; distance /= 2) {
            __syncthreads();
            for (int64 i = threadIdx.x; i < k; i += blockDim.x) {
                const int64 partner = i ^ (distance == size / 2 ? size - 1 : distance);
                if (partner < i || partner >= k) continue;
                const int64 a = indices[i * inner], b = indices[partner * inner];
                const Word<T> key_a = rank_key(src[a * inner]), key_b = rank_key(src[b * inner]);
                if (key_b > key_a || (key_b == key_a && b < a)) indices[i * inner] = b, indices[partner * inner] = a;
            }
        }
    }
    __syncthreads();
    for (int64 i = threadIdx.x; i < k; i += blockDim.x) values[i * inner] = src[indices[i * inner] * inner];
}
