// Running sums and products, as Merge says, along the middle axis of (outer, dim, inner).
#include "grid.cuh"
#include "merges.cuh"
#include "packs.cuh"

// Scans run in float64, which is as good as pairwise for the narrower floats.
template <typename T> using Running = Either<is_float<T>, float64, uint64>;
template <typename T> using Summed = Either<is_float<T>, T, int64>;

template <typename T> INLINE Summed<T> rounded(Running<T> total) {
    if constexpr (is_float<T>) return convert<T>(total);
    else return total;
}

constexpr int RUN = 8, MOST_THREADS = 512;

// A thread for each line, for many or short ones. It loads a run at a time, so that it waits for memory less often.
template <typename Merge, typename T>
__global__ void __launch_bounds__(BLOCK)
    scan_by_thread(Summed<T>* dst, const T* src, int64 outer, int64 dim, int64 inner) {
    follow_previous();
    int64 rest = thread_number();
    const int64 column = split_off(rest, inner);
    if (rest >= outer) return;
    Running<T> total = Merge::IDENTITY;
    int64 left = dim, at = rest * dim * inner + column;
    const auto take = [&](T value) {
        total = Merge{}(total, Running<T>(widen(value)));
        dst[at] = rounded<T>(total), at += inner;
    };
    for (; left >= RUN; left -= RUN) {
        T run[RUN];
#pragma unroll
        for (int i = 0; i < RUN; ++i) run[i] = src[at + i * inner];
#pragma unroll
        for (const T value : run) take(value);
    }
#pragma unroll 1
    for (; left > 0; --left) take(src[at]);
}

// A block takes one part of one line. If there are several, `total_parts` first puts each one's total in `totals`.
struct Scan {
    void* totals;
    int64 dim, inner, parts, part_size;
};

struct Part {
    int64 number, line, start, stop;

    INLINE Part(const Scan& plan) : line(blockIdx.x) {
        number = split_off(line, plan.parts);
        const int64 column = split_off(line, plan.inner);
        line = line * plan.dim * plan.inner + column;
        start = number * plan.part_size, stop = min(start + plan.part_size, plan.dim);
    }
};

// A thread's adjacent elements of a tile, with Merge's identity past the part's end.
template <typename Merge, typename T> struct Run {
    static constexpr int N = lanes_for<T, Summed<T>>();
    Pack<T, N> packs[RUN / N];

    static INLINE Window<N> window(const Part& part, int64 tile, int i) {
        return Window<N>(tile + RUN * threadIdx.x + i * N, part.stop);
    }

    INLINE Run(const T* src, const Scan& plan, const Part& part, int64 tile) {
#pragma unroll
        for (int i = 0; i < RUN / N; ++i)
            packs[i] = window(part, tile, i).load(src + part.line, plan.inner, Merge::IDENTITY);
    }

    INLINE Running<T> operator()(int i) const { return Running<T>(packs[i / N][i % N]); }
};

// Threads as in `scan_by_block`.
template <typename Merge, typename T>
__global__ void __launch_bounds__(MOST_THREADS) total_parts(const T* src, Scan plan) {
    follow_previous();
    const Part part(plan);
    Running<T> total = Merge::IDENTITY;
    for (int64 tile = part.start; tile < part.stop; tile += RUN * blockDim.x) {
        const Run<Merge, T> run(src, plan, part, tile);
        Running<T> of_run = run(0);
#pragma unroll
        for (int i = 1; i < RUN; ++i) of_run = Merge{}(of_run, run(i));
        total = Merge{}(total, of_run);
    }
    total = merge_row(total, Running<T>(Merge::IDENTITY), Merge{});
    if (threadIdx.x == 0) static_cast<Running<T>*>(plan.totals)[blockIdx.x] = total;
}

// A block scans its part a tile at a time: first within each thread's run of elements, then across the threads.
template <typename Merge, typename T>
__global__ void __launch_bounds__(MOST_THREADS, 2) scan_by_block(Summed<T>* dst, const T* src, Scan plan) {
    follow_previous();
    const Part part(plan);
    Running<T> before_tile = Merge::IDENTITY;
    if (part.number) {
        const Running<T>* const totals = static_cast<Running<T>*>(plan.totals) + (blockIdx.x - part.number);
        for (int i = threadIdx.x; i < part.number; i += blockDim.x) before_tile = Merge{}(before_tile, totals[i]);
        before_tile = merge_row(before_tile, Running<T>(Merge::IDENTITY), Merge{});
    }
    constexpr int N = Run<Merge, T>::N;
    Run<Merge, T> next(src, plan, part, part.start);
    for (int64 tile = part.start; tile < part.stop; tile += RUN * blockDim.x) {
        Running<T> totals[RUN], mine = Merge::IDENTITY, all;
#pragma unroll
        for (int i = 0; i < RUN; ++i) totals[i] = mine = Merge{}(mine, next(i));
        next = Run<Merge, T>(src, plan, part, tile + RUN * blockDim.x);
        const Running<T> before_me = Merge{}(before_tile, total_of_earlier_threads<Merge>(mine, all));
        before_tile = Merge{}(before_tile, all);
#pragma unroll
        for (int w = 0; w < RUN / N; ++w) {
            const auto pack = Pack<Summed<T>, N>::from([&](int i) { return Merge{}(before_me, totals[w * N + i]); });
            next.window(part, tile, w).store(dst + part.line, pack, plan.inner);
        }
    }
}
