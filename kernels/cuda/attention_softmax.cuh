// The running softmax of a warp's 16 queries, on scores that lie as the tensor cores leave them.
#pragma once
#include "attention.cuh"
#include "result_rows.cuh"

constexpr float32 LOG2_E = 1.4426950408889634f;

// A lane has the scores of two queries that lie 8 apart. Of every 8 keys it has two, from this one on.
INLINE int first_key_of_lane() { return threadIdx.x % 4 * 2; }

// visit(score, half, key), where `half` tells the queries apart and `key` counts from `first_key_of_lane`.
template <int N, typename F> INLINE void for_each_score(float32 (&scores)[N][4], F visit) {
#pragma unroll
    for (int n = 0; n < N; ++n)
#pragma unroll
        for (int i = 0; i < 4; ++i) visit(scores[n][i], i / 2, 8 * n + i % 2);
}

// A positive scale keeps the order of the scores, so it can be left to the exponential, which multiplies anyway. This
// is such a scale, or else 0.
INLINE float32 postponed_scale(const Attention& a) {
    return !a.is_capped && float32(a.scale) > 1e-30f && float32(a.scale) < 1e30f ? a.scale : 0;
}

// Within 2e-6 of its value, which is far below the rounding of the weights. `tanhf` would spill a tile's registers.
INLINE float32 rough_tanh(float32 x) {
    const float32 square = x * x, far = 1 - __fdividef(2, 1 + fast_exp2(x * (2 * LOG2_E)));
    return square < 1.0f / 64 ? fmaf(x * square, fmaf(square, 2.0f / 15, -1.0f / 3), x) : far;
}

// Applies the scale, unless it is `postponed`, and the cap. Returns the factor that is left to apply.
template <int N> INLINE float32 scale_or_postpone(const Attention& a, float32 (&scores)[N][4], float32 postponed) {
    if (__builtin_expect(postponed > 0, true)) return postponed;
    const float32 scale = a.scale;
    for_each_score(scores, [&](float32& score, int, int) { score *= scale; });
    if (!a.is_capped) return 1;
    for_each_score(scores, [&](float32& score, int, int) { score = rough_tanh(score); });
    return a.softcap;
}

// These two hide the keys from `high` on, or before `low`. Each of the lane's queries has a bound within the tile.
template <int N> INLINE void hide_from(float32 (&scores)[N][4], const int (&high)[2]) {
    const int own[2] = {high[0] - first_key_of_lane(), high[1] - first_key_of_lane()};
    for_each_score(
        scores, [&](float32& score, int half, int key) { score = key < own[half] ? score : lowest<float32>(); });
}

template <int N> INLINE void hide_before(float32 (&scores)[N][4], const int (&low)[2]) {
    const int own[2] = {low[0] - first_key_of_lane(), low[1] - first_key_of_lane()};
    for_each_score(
        scores, [&](float32& score, int half, int key) { score = key < own[half] ? lowest<float32>() : score; });
}

struct Softmax {
    float32 peak[2] = {lowest<float32>(), lowest<float32>()}, total[2] = {}, shrink[2];

    // Turns a tile's scores times a positive `factor` into weights. `rescale` must follow.
    template <int N> INLINE void weigh(float32 (&scores)[N][4], float32 factor) {
        constexpr float32 LARGEST_FUSED_SHIFT = 512;
        float32 shift[2];
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            float32 even = scores[0][2 * half], odd = scores[0][2 * half + 1];
#pragma unroll
            for (int n = 1; n < N; ++n)
                even = fmaxf(even, scores[n][2 * half]), odd = fmaxf(odd, scores[n][2 * half + 1]);
            const float32 grown = fmaxf(peak[half], __fmul_rn(merge_lanes(fmaxf(even, odd), 4, Largest{}), factor));
            shift[half] = shift_for(grown), shrink[half] = fast_exp(peak[half] - shift[half]), peak[half] = grown;
        }
        // One fused step scales and shifts a score, but the rounding of a huge shift would not cancel in it.
        if (__any_sync(WHOLE_WARP, fmaxf(fabsf(shift[0]), fabsf(shift[1])) > LARGEST_FUSED_SHIFT)) {
            for_each_score(scores, [&](float32& x, int half, int) { x = __fmul_rn(x, factor) - shift[half]; });
            factor = 1, shift[0] = shift[1] = 0;
        }
        total[0] *= shrink[0], total[1] *= shrink[1];
        for_each_score(scores, [&](float32& score, int half, int) {
            total[half] += score = fast_exp2(fmaf(score, factor * LOG2_E, shift[half] * -LOG2_E));
        });
    }

    // Bring the sums of the earlier tiles to the new peak.
    template <int N> INLINE void rescale(float32 (&sums)[N][4]) const {
        for_each_score(sums, [&](float32& sum, int half, int) { sum *= shrink[half]; });
    }

    // Writes the results of the lane's two queries. The first has this `row`, and `queries` counts those that exist
    // from it on. Rows are aligned.
    template <typename T, int N>
    INLINE void
    deliver(const Attention& a, T* dst, int64 row, int64 head, int queries, const float32 (&sums)[N][4]) const {
        const auto write = [&](int half, T* to) {
            const float32 factor =
                normalised(1.0f, a.sinks.added_to<T>(merge_lanes(total[half], 4, Add{}), peak[half], head));
            write_row(to, 8 * half < queries ? a.value_dim : 0, sums, half, factor);
        };
        dst += row * a.value_dim, write(0, dst), write(1, dst + 8 * a.of_result.row * a.value_dim);
    }
};
