// Pooling, upsampling and resampling.
#include "grid.cuh"
#include "merges.cuh"
#include "packs.cuh"

struct PoolAxis {
    int64 inputs, outputs, window, stride, padding, counted_padding;

    // The entries that count toward the mean of the window from `start` on.
    INLINE int64 counted(int64 start) const {
        return min(start + window, inputs + counted_padding) - max(start, -counted_padding);
    }
};

struct Pool {
    PoolAxis down, across;
};

// A thread for each output.
template <bool AVERAGE, bool COUNT_VARIES, typename T>
__global__ void __launch_bounds__(BLOCK) pool(T* dst, const T* src, int64 total, Pool plan) {
    follow_previous();
    using C = Compute<T>;
    int64 plane = thread_number();
    if (plane >= total) return;
    const int64 left = split_off(plane, plan.across.outputs) * plan.across.stride - plan.across.padding;
    const int64 top = split_off(plane, plan.down.outputs) * plan.down.stride - plan.down.padding;
    C pooled = AVERAGE ? C(0) : lowest<C>();
    for (int64 y = max(top, 0ll); y < min(top + plan.down.window, plan.down.inputs); ++y) {
        for (int64 x = max(left, 0ll); x < min(left + plan.across.window, plan.across.inputs); ++x) {
            const C value = widen(src[(plane * plan.down.inputs + y) * plan.across.inputs + x]);
            pooled = AVERAGE ? pooled + value : maximum(pooled, value);
        }
    }
    const int64 count =
        COUNT_VARIES ? plan.down.counted(top) * plan.across.counted(left) : plan.down.window * plan.across.window;
    dst[thread_number()] = convert<T>(AVERAGE ? pooled / C(count) : pooled);
}

// A thread takes one of a row's `windows`. Division is slow, so it divides only to find its first source element, and
// steps to the others.
template <typename T>
__global__ void __launch_bounds__(BLOCK) upsample(
    T* dst, const T* src, int64 total, int64 windows, int64 height, int64 width, int64 dst_height, int64 dst_width) {
    follow_previous();
    int64 plane = thread_number();
    if (plane >= total) return;
    const int64 number = split_off(plane, windows);
    dst += plane * dst_width;
    const auto window = Window<lanes_for<T>()>::of(dst, number, dst_width);
    if (window.is_empty()) return;
    int64 x = (window.first + window.start) * width, y = split_off(plane, dst_height) * height, step = width;
    int64 rest = split_off(x, dst_width);
    const int64 rest_of_step = split_off(step, dst_width);
    split_off(y, dst_height), src += (plane * height + y) * width + x;
    window.store(dst, Pack<T>::from_bits([&](int i) {
                     if (i > window.start && i < window.stop) {
                         const bool carries = (rest += rest_of_step) >= dst_width;
                         rest -= carries ? dst_width : 0, src += step + carries;
                     }
                     return *src;
                 }));
}

struct Filter {
    const int64* starts;
    const void* weights;
    int64 dim, size, taps;
};

// The N sums for entry i of the axis. `values_at(position)` gives the N values at a position on it.
template <int N, typename C, typename F> INLINE Several<C, N> filtered(const Filter& filter, int64 i, F values_at) {
    const int64 first = min(max(filter.starts[i], -filter.taps), filter.dim);
    Several<C, N> sums{};
#pragma unroll 2
    for (int64 t = 0; t < filter.taps; ++t) {
        const C weight = static_cast<const C*>(filter.weights)[t * filter.size + i];
        auto values = values_at(min(max(first + t, 0ll), filter.dim - 1));
#pragma unroll
        for (int lane = 0; lane < N; ++lane)
            if (weight != 0) sums[lane] += weight * values[lane];
    }
    return sums;
}

// A thread takes one of the `windows` of a line along the inner axis.
template <typename D, typename T>
__global__ void __launch_bounds__(BLOCK)
    resample_lines(D* dst, const T* src, int64 total, int64 windows, int64 inner, Filter filter) {
    follow_previous();
    constexpr int N = lanes_for<D, T>();
    int64 line = thread_number();
    if (line >= total) return;
    const int64 number = split_off(line, windows);
    dst += line * inner;
    const auto window = Window<N>::of(dst, number, inner);
    const int64 i = split_off(line, filter.size);
    src += line * filter.dim * inner;
    auto sums = filtered<N, Compute<T>>(filter, i, [&](int64 position) { return window.load(src + position * inner); });
    window.store(dst, Pack<D, N>::from([&](int lane) { return sums[lane]; }));
}

constexpr int RESAMPLED_ROWS = 8;

// A thread takes the same entry of several rows, which share its weights.
template <typename D, typename T>
__global__ void __launch_bounds__(BLOCK) resample_last_axis(D* dst, const T* src, int64 rows, Filter filter) {
    follow_previous();
    int64 top = thread_number();
    const int64 i = split_off(top, filter.size);
    if ((top *= RESAMPLED_ROWS) >= rows) return;
    const int count = min(rows - top, int64(RESAMPLED_ROWS));
    src += top * filter.dim, dst += top * filter.size + i;
    auto sums = filtered<RESAMPLED_ROWS, Compute<T>>(filter, i, [&](int64 position) {
        Several<Compute<T>, RESAMPLED_ROWS> values{};
#pragma unroll
        for (int row = 0; row < RESAMPLED_ROWS; ++row)
            if (row < count) values[row] = widen(src[row * filter.dim + position]);
        return values;
    });
#pragma unroll
    for (int row = 0; row < RESAMPLED_ROWS; ++row)
        if (row < count) dst[row * filter.size] = convert<D>(sums[row]);
}
