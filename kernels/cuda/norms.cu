// softmax and the norms. The blockDim.x threads that share threadIdx.y take one row, window by window in turn.
// A row that fits is RESIDENT in their registers, and crosses memory once each way. A longer one is read on each pass.
#include "grid.cuh"
#include "packs.cuh"

constexpr int RESIDENT_WINDOWS = 4;

template <typename T, bool RESIDENT> struct Row {
    static constexpr int N = lanes_for<T>();
    using C = Compute<T>;
    T* dst;
    const T* src;
    int64 cols;
    C fill;
    Pack<T> packs[RESIDENT_WINDOWS];

    // Threads past the last row see an empty one, as they must still reach the barriers.
    INLINE Row(T* all_dst, const T* all_src, int64 rows, int64 width, C fill) : fill(fill) {
        const int64 row = int64(blockIdx.x) * blockDim.y + threadIdx.y;
        dst = all_dst + row * width, src = all_src + row * width, cols = row < rows ? width : 0;
        if constexpr (RESIDENT) load(0);
    }

    // A resident row is short, and 32-bit arithmetic is much cheaper.
    using Index = Either<RESIDENT, int, int64>;

    INLINE Window<N> window(Index turn, int w) const {
        const Index first =
            ((turn + w) * Index(blockDim.x) + Index(threadIdx.x)) * N - Index(uint64(dst) / sizeof(T) % N);
        return Window<N>(first, Index(cols));
    }

    INLINE void load(Index turn) {
#pragma unroll
        for (int w = 0; w < RESIDENT_WINDOWS; ++w) packs[w] = window(turn, w).load(src, 1, fill);
    }

    template <typename F> INLINE void for_each(F visit) {
        Index turn = 0;
        do {
            if constexpr (!RESIDENT) load(turn);
#pragma unroll
            for (int w = 0; w < RESIDENT_WINDOWS; ++w) visit(window(turn, w), packs[w]);
            turn += RESIDENT_WINDOWS;
        } while (!RESIDENT && window(turn, 0).first < cols);
    }

    // The sum of term(x, whether x lies in the row) over the whole row.
    template <typename F> INLINE C sum(F term) {
        LongSum<C> mine;
        for_each([&](Window<N> at, const Pack<T>& x) {
            const C part = tree_sum<N>([&](int i) { return term(x[i], at.has(i)); });
            if constexpr (RESIDENT) mine.total += part;
            else mine.add(part);
        });
        return merge_row(mine.value(), C(0), Add{});
    }
};

template <typename T, bool RESIDENT>
__global__ void __launch_bounds__(1024) softmax(T* dst, const T* src, int64 rows, int64 cols) {
    using C = Compute<T>;
    constexpr int N = lanes_for<T>();
    Row<T, RESIDENT> row(dst, src, rows, cols, lowest<C>());
    // A NaN that fmax drops comes back through the sum.
    C peak = lowest<C>();
    row.for_each([&](Window<N>, const Pack<T>& x) {
#pragma unroll
        for (int i = 0; i < N; ++i) peak = fmax(peak, x[i]);
    });
    peak = merge_row(peak, lowest<C>(), [](C a, C b) { return fmax(a, b); });
    const C scale = 1 / row.sum([&](C x, bool) { return fast_exp(x - peak); });
    row.for_each([&](Window<N> at, const Pack<T>& x) {
        at.store(row.dst, Pack<T>::from([&](int i) { return fast_exp(x[i] - peak) * scale; }));
    });
}

template <typename T, bool RESIDENT>
__global__ void __launch_bounds__(1024)
    rms_norm(T* dst, const T* src, const T* weight, int64 rows, int64 cols, float64 eps) {
    using C = Compute<T>;
    Row<T, RESIDENT> row(dst, src, rows, cols, 0);
    const C scale = 1 / sqrt(row.sum([](C x, bool) { return x * x; }) / C(cols) + C(eps));
    row.for_each([&](Window<lanes_for<T>()> at, const Pack<T>& x) {
        if (at.is_empty()) return;
        const Pack<T> gain = at.load(weight);
        at.store(row.dst, Pack<T>::from([&](int i) { return x[i] * scale * gain[i]; }));
    });
}

template <typename T, bool RESIDENT>
__global__ void __launch_bounds__(1024) layer_norm(
    T* dst, const T* src, const T* weight, const T* bias, int64 rows, int64 cols, float64 eps, int64 remove_mean) {
    using C = Compute<T>;
    Row<T, RESIDENT> row(dst, src, rows, cols, 0);
    const C mean = row.sum([](C x, bool) { return x; }) / C(cols);
    const C variance = row.sum([&](C x, bool inside) { return inside ? (x - mean) * (x - mean) : C(0); }) / C(cols);
    const C scale = 1 / sqrt(variance + C(eps)), centre = remove_mean ? mean : C(0);
    row.for_each([&](Window<lanes_for<T>()> at, const Pack<T>& x) {
        if (at.is_empty()) return;
        const Pack<T> gain = at.load(weight), shift = at.load(bias);
        at.store(row.dst, Pack<T>::from([&](int i) { return (x[i] - centre) * scale * gain[i] + shift[i]; }));
    });
}
