// softmax and the norms. A group of threads takes each row, as in rows.cuh. P is the type of the weights and biases.
#include "rows.cuh"

template <Hold HOLD, typename T>
__global__ void __launch_bounds__(MOST_ROW_THREADS) softmax(T* dst, const T* src, int64 rows, int64 cols) {
    follow_previous();
    using C = Compute<T>;
    Row<HOLD, T> row(dst, src, rows, cols);
    // Each block shifts by its own peak, so that a cluster's blocks meet only once. The peak leaves NaN out, but the
    // sum brings it back.
    struct Weight {
        C peak, total;
    };
    const C peak = row.largest_in_block(), shift = shift_for(peak);
    const Weight mine{peak, row.sum_in_block([&](C x) { return fast_exp(x - shift); })};
    const Weight all = row.merge_blocks(mine, Weight{lowest<C>(), 0}, [](Weight a, Weight b) {
        const Weight high = a.peak < b.peak ? b : a, low = a.peak < b.peak ? a : b;
        return Weight{high.peak, high.total + low.total * fast_exp(low.peak - shift_for(high.peak))};
    });
    // A row of -inf has a total of 0, which gives NaN.
    const C scale = 1 / all.total, last_shift = shift_for(all.peak);
    row.write(dst, [&](C x) { return fast_exp(x - last_shift) * scale; });
}

template <Hold HOLD, typename T, typename P>
__global__ void __launch_bounds__(MOST_ROW_THREADS)
    rms_norm(T* dst, const T* src, const P* weight, int64 rows, int64 cols, float64 eps) {
    let_next_start();
    prefetch_weights(weight, cols);
    wait_for_previous();
    using C = Compute<T>;
    Row<HOLD, T> row(dst, src, rows, cols);
    const C scale = rsqrt(row.sum([](C x) { return x * x; }) / C(cols) + C(eps));
    row.write(dst, [&](C x, C gain) { return x * scale * gain; }, weight);
}

// Once the squared mean is this many variances, the rounding of the mean would show in the result.
constexpr int FAR_OFF_CENTRE = 256;

template <Hold HOLD, typename T, typename P>
__global__ void __launch_bounds__(MOST_ROW_THREADS) layer_norm(
    T* dst, const T* src, const P* weight, const P* bias, int64 rows, int64 cols, float64 eps, int64 remove_mean) {
    let_next_start();
    prefetch_weights(weight, cols), prefetch_weights(bias, cols);
    wait_for_previous();
    using C = Compute<T>;
    Row<HOLD, T> row(dst, src, rows, cols);
    const C mean = row.sum([](C x) { return x; }) / C(cols);
    const C variance = row.sum([&](C x) { return (x - mean) * (x - mean); }) / C(cols);
    const bool is_centred = mean * mean <= FAR_OFF_CENTRE * variance && isfinite(FAR_OFF_CENTRE * variance);
    if (!row.any_in_step(!is_centred)) {
        const C scale = rsqrt(variance + C(eps)), centre = remove_mean ? mean : C(0);
        row.write(dst, [&](C x, C gain, C shift) { return (x - centre) * scale * gain + shift; }, weight, bias);
        return;
    }
    // For rows far from 0: x less a pivot near its mean is exact, and leaves only a small mean to round. A centred row
    // that must take this branch with its neighbours gets the same bits as above.
    const C pivot = isfinite(mean) ? mean : widen(*row.src);
    const C left = row.sum_from_memory(rows, cols, [&](C x) { return x - pivot; }),
            rest = is_centred ? 0 : left / C(cols);
    const C squares = row.sum_from_memory(rows, cols, [&](C x) { return (x - pivot - rest) * (x - pivot - rest); });
    const C scale = rsqrt((is_centred ? variance : squares / C(cols)) + C(eps));
    row.for_each_in_memory(rows, cols, [&](int64 i, C x) {
        dst[row.start + i] =
            convert<T>((remove_mean ? x - pivot - rest : x) * scale * widen(weight[i]) + widen(bias[i]));
    });
}
