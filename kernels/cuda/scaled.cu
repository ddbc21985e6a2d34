// The steps around a library's product with a scaled weight: expanding the weight, or else rounding the activations to
// its dtype, and scaling the sums.
#include "merges.cuh"
#include "scales.cuh"
#include "wide_packs.cuh"

constexpr int WINDOWS_TO_EXPAND = 4;

// The power of two just above the largest finite scale of a row, whose entries the warp's lanes share out.
INLINE float32 unit_of_row(const Scales& scales, int64 first) {
    float32 peak = 0;
    for (int64 i = threadIdx.x % 32; i < scales.across; i += 32)
        if (const float32 scale = scales.entry(first + i); isfinite(scale)) peak = fmaxf(peak, fabsf(scale));
    const uint32 exponent = __float_as_uint(merge_lanes(peak, 32, Largest{})) >> 23;
    return __uint_as_float(min(exponent + 1, 253u) << 23);
}

// panel = code * scale for `rows` rows of the weight from `top` on. A warp takes one of a row's `stretches`.
// That product may lie outside float16's range, so for float16 each row is divided by a unit, which goes to `units`.
template <typename T, typename W>
__global__ void __launch_bounds__(BLOCK)
    expand(T* panel, float32* units, const W* weight, int64 top, int64 rows, int64 k, int64 stretches, Scales scales) {
    follow_previous();
    constexpr int N = lanes_for<T>();
    int64 row = thread_number() / 32;
    const int64 stretch = split_off(row, stretches);
    if (row >= rows) return;
    const int64 first_scale = scales.first_of(top + row);
    const auto window = [&](int w) {
        return Window<N>(((stretch * WINDOWS_TO_EXPAND + w) * 32 + threadIdx.x % 32) * N, k);
    };
    Pack<W, N> codes[WINDOWS_TO_EXPAND];
#pragma unroll
    for (int w = 0; w < WINDOWS_TO_EXPAND; ++w) codes[w] = window(w).load(weight + (top + row) * k);
    float32 shrink = 1;
    if constexpr (is_same<T, float16>) {
        const float32 unit = unit_of_row(scales, first_scale);
        if (stretch == 0 && threadIdx.x % 32 == 0) units[top + row] = unit;
        shrink = 1 / unit;
    }
#pragma unroll
    for (int w = 0; w < WINDOWS_TO_EXPAND; ++w) {
        if (window(w).is_empty()) break;
        const float32 scale = scales.entry(first_scale + scales.block_of(window(w).first)) * shrink;
        window(w).store(panel + row * k, Pack<T>::from([&](int i) { return float32(codes[w][i]) * scale; }));
    }
}

// dst (m, n) = sums * of_rows * of_columns, where `of_rows` may be null. A thread for each of a row's `windows`.
template <typename T, typename S>
__global__ void __launch_bounds__(BLOCK) scale_sums(
    T* dst, const S* sums, const float32* of_rows, const float32* of_columns, int64 m, int64 n, int64 windows) {
    follow_previous();
    constexpr int N = lanes_for<S>();
    int64 row = thread_number();
    const Window<N> window(split_off(row, windows) * N, n);
    if (row >= m) return;
    const Pack<S> x = window.load(sums + row * n);
    const Pack<float32> factors = window.load(of_columns);
    const float32 step = of_rows ? of_rows[row] : 1;
    window.store(dst + row * n, Pack<T, N>::from([&](int i) { return float32(x[i]) * factors[i] * step; }));
}

// The codes that a thread writes at a time, and the side of the squares that cuBLASLt can scale.
constexpr int CODES_AT_ONCE = 16, SQUARE = 128;
constexpr int MOST_ROUNDING_THREADS = 1024;

struct Rounding {
    int64 m, padded_m, k, factors, factors_across;
    Scales scales;
};

template <typename T> INLINE float32 peak_of(const WidePack<T, CODES_AT_ONCE>& x) {
    float32 peak = 0;
#pragma unroll
    for (int i = 0; i < CODES_AT_ONCE; ++i) peak = maximum(peak, fabsf(x[i]));
    return peak;
}

// Write x in the steps that take `peak` to the largest code, and return the step. That of zeros must not be 0.
template <typename Q, typename T>
INLINE float32 write_rounded(Q* codes, const WidePack<T, CODES_AT_ONCE>& x, float32 peak) {
    constexpr float32 PER_LARGEST = 1.0f / (is_same<Q, int8> ? 127 : 448);
    const float32 step = maximum(peak * PER_LARGEST, 0x1p-126f), per_step = __fdividef(1, step);
    const auto code = [&](int i) {
        if constexpr (is_same<Q, int8>) return __float2int_rn(x[i] * per_step);
        else return x[i] * per_step;
    };
    store_aligned(codes, Pack<Q>::from(code));
    return step;
}

// Prepares cuBLASLt's operands, in the layouts of its scaling by rows or by squares. src is aligned, and k is a
// multiple of CODES_AT_ONCE.
//
// Each of the first `padded_m` blocks rounds one row of src to `codes` and `steps`, and those past m repeat the last
// row. A block loads its whole row at once if it can, since with few rows only latency counts. Each thread of the other
// blocks copies one of the weight's scales to `factors`.
template <bool BY_SQUARES, typename T, typename Q>
__global__ void __launch_bounds__(MOST_ROUNDING_THREADS)
    round_rows(Q* codes, float32* steps, float32* factors, const T* src, Rounding plan) {
    follow_previous();
    const int64 row = blockIdx.x, k = plan.k;
    if (row >= plan.padded_m) {
        const int64 at = thread_number() - plan.padded_m * blockDim.x;
        if (at >= plan.factors) return;
        int64 down = at;
        const int64 column = BY_SQUARES ? split_off(down, plan.factors_across) * SQUARE : 0;
        factors[at] = column < k ? plan.scales.at(BY_SQUARES ? down * SQUARE : down, column) : 0;
        return;
    }
    src += min(row, plan.m - 1) * k, codes += row * k;
    const int mine = threadIdx.x * CODES_AT_ONCE, stride = blockDim.x * CODES_AT_ONCE;
    const auto load = [&](int64 at) {
        return WidePack<T, CODES_AT_ONCE>::of(
            [&](int lane) { return at < k ? load_aligned<lanes_for<T>()>(src + at + lane) : Pack<T>{}; });
    };
    if constexpr (BY_SQUARES) {
        // Whole warps stay in the loop, for their shuffles.
#pragma unroll 1
        for (int64 at = mine; at - mine < k; at += stride) {
            const auto x = load(at);
            const float32 peak = merge_lanes(peak_of(x), SQUARE / CODES_AT_ONCE, LargestOrNan{});
            if (at >= k) continue;
            const float32 step = write_rounded(codes + at, x, peak);
            if (at % SQUARE == 0) steps[at / SQUARE * plan.padded_m + row] = step;
        }
    } else {
        auto x = load(mine);
        float32 peak = peak_of(x);
#pragma unroll 1
        for (int64 at = mine + stride; at < k; at += stride) peak = maximum(peak, peak_of(load(at)));
        peak = merge_row(peak, 0.0f, LargestOrNan{});
#pragma unroll 1
        for (int64 at = mine; at < k; x = load(at += stride)) {
            const float32 step = write_rounded(codes + at, x, peak);
            if (at == 0) steps[row] = step;
        }
    }
}
