// Cumulative sums along the middle axis of (outer, dim, inner).
#include "grid.cuh"
#include "merges.cuh"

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

constexpr int RUN = 4;

// A block takes one part of one line. If there are several, `total_parts` first puts each one's sum in `totals`.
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

template <typename T> __global__ void __launch_bounds__(1024) total_parts(const T* src, Scan plan) {
    follow_previous();
    const Part part(plan);
    Running<T> total = 0;
#pragma unroll RUN
    for (int64 i = part.start + threadIdx.x; i < part.stop; i += blockDim.x)
        total += Running<T>(widen(src[part.line + i * plan.inner]));
    total = merge_row(total, Running<T>(0), Add{});
    if (threadIdx.x == 0) static_cast<Running<T>*>(plan.totals)[blockIdx.x] = total;
}

// A tile at a time: first within each thread's run, then across the threads.
template <typename T> __global__ void __launch_bounds__(1024) scan_by_block(Summed<T>* dst, const T* src, Scan plan) {
    follow_previous();
    const Part part(plan);
    Running<T> before_tile = 0;
    if (part.number) {
        const Running<T>* const totals = static_cast<Running<T>*>(plan.totals) + (blockIdx.x - part.number);
        for (int i = threadIdx.x; i < part.number; i += blockDim.x) before_tile += totals[i];
        before_tile = merge_row(before_tile, Running<T>(0), Add{});
    }
    for (int64 tile = part.start; tile < part.stop; tile += RUN * blockDim.x) {
        const int64 first = tile + RUN * threadIdx.x, at = part.line + first * plan.inner;
        Running<T> run[RUN], mine = 0, all;
#pragma unroll
        for (int i = 0; i < RUN; ++i)
            run[i] = mine += first + i < part.stop ? Running<T>(widen(src[at + i * plan.inner])) : 0;
        const Running<T> before_me = before_tile + sum_of_earlier_threads(mine, all);
        before_tile += all;
#pragma unroll
        for (int i = 0; i < RUN; ++i)
            if (first + i < part.stop) dst[at + i * plan.inner] = rounded<T>(before_me + run[i]);
    }
}
