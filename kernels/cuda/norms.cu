// softmax and the norms, each on one `Row` for a group of threads.
#include "rows.cuh"

template <Hold HOLD, typename T>
__global__ void __launch_bounds__(1024) softmax(T* dst, const T* src, int64 rows, int64 cols) {
    follow_previous();
    using C = Compute<T>;
    Row<HOLD, T> row(dst, src, rows, cols);
    // A NaN that the peak leaves out comes back through the sum.
    const C peak = row.largest(), scale = 1 / row.sum([&](C x) { return fast_exp(x - peak); });
    row.write(dst, [&](C x) { return fast_exp(x - peak) * scale; });
}

template <Hold HOLD, typename T>
__global__ void __launch_bounds__(1024)
    rms_norm(T* dst, const T* src, const T* weight, int64 rows, int64 cols, float64 eps) {
    follow_previous();
    Row<HOLD, T>(dst, src, rows, cols).write_rms_norm(dst, weight, cols, eps);
}

template <Hold HOLD, typename T>
__global__ void __launch_bounds__(1024) layer_norm(
    T* dst, const T* src, const T* weight, const T* bias, int64 rows, int64 cols, float64 eps, int64 remove_mean) {
    follow_previous();
    using C = Compute<T>;
    Row<HOLD, T> row(dst, src, rows, cols);
    const C mean = row.sum([](C x) { return x; }) / C(cols);
    const C scale = rsqrt(row.sum([&](C x) { return (x - mean) * (x - mean); }) / C(cols) + C(eps));
    const C centre = remove_mean ? mean : C(0);
    row.write(dst, [&](C x, C gain, C shift) { return (x - centre) * scale * gain + shift; }, weight, bias);
}
