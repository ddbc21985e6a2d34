// Pooling and upsampling: a thread for each output.
#include "grid.cuh"
#include "packs.cuh"

struct PoolAxis {
    int64 inputs, outputs, window, stride, padding;
};

struct Pool {
    PoolAxis down, across;
};

template <bool AVERAGE, typename T>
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
    dst[thread_number()] = convert<T>(AVERAGE ? pooled / C(plan.down.window * plan.across.window) : pooled);
}

// A thread takes one of a row's `windows`. It divides only for the first source, and steps to the others.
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
