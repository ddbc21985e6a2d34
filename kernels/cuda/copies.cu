// A copy that transposes. A thread reads a square whose rows are 16 bytes, transposes it in registers and writes it. A
// block has SQUARES by SQUARES of those. Neighbouring lanes follow dst's rows first, as a short run of stores costs
// more than a short run of loads.
#include "grid.cuh"
#include "packs.cuh"

constexpr int SQUARES = 16;

struct TranspositionAxis {
    int64 extent, dst_stride, src_stride;
};

// dst is adjacent along the first axis and src along the second.
struct Transposition {
    int64 rank;
    TranspositionAxis axis[8];
};

// Unless dst's rows are ALIGNED, each row's aligned windows start at another column. A thread then also reads the
// square before its own, and cuts its windows from the two.
template <bool ALIGNED, typename T>
__global__ void __launch_bounds__(BLOCK) transpose(T* dst, const T* src, Transposition plan) {
    follow_previous();
    constexpr int N = lanes_for<T>(), SIDE = SQUARES * N, BEFORE = ALIGNED ? 0 : N;
    const int64 columns = plan.axis[0].extent, rows = plan.axis[1].extent;
    int64 rest = blockIdx.x;
    const int64 left = split_off(rest, (columns + BEFORE + SIDE - 1) / SIDE) * SIDE,
                top = split_off(rest, (rows + SIDE - 1) / SIDE) * SIDE;
#pragma unroll
    for (int i = 2; i < 8; ++i) {
        if (i >= plan.rank) break;
        const int64 index = split_off(rest, plan.axis[i].extent);
        dst += index * plan.axis[i].dst_stride;
        src += index * plan.axis[i].src_stride;
    }
    constexpr int ALONG = ALIGNED ? 8 : 16;
    const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
    const int64 column = left + (warp % (SQUARES / ALONG) * ALONG + lane % ALONG) * N,
                row = top + (warp / (SQUARES / ALONG) * (32 / ALONG) + lane / ALONG) * N;
    const int64 first = column - BEFORE, step = plan.axis[0].src_stride;
    if (first >= columns || row >= rows) return;
    src += first * step;
    Pack<T> packs[BEFORE + N];
    if (first < 0 || column + N > columns || row + N > rows) {
#pragma unroll
        for (int i = 0; i < BEFORE + N; ++i)
            packs[i] = Window<N>(row, first + i >= 0 && first + i < columns ? rows : 0).load(src + i * step);
    } else if ((uint64(src) | step * sizeof(T)) % 16) {
#pragma unroll
        for (int i = 0; i < BEFORE + N; ++i) packs[i] = load_straddling(src + i * step + row);
    } else {
#pragma unroll
        for (int i = 0; i < BEFORE + N; ++i) packs[i] = load_aligned<N>(src + i * step + row);
    }
#pragma unroll
    for (int j = 0; j < N; ++j) {
        if (row + j >= rows) return;
        const auto turned = [&](int from) {
            return Pack<T>::from_bits([&](int i) { return packs[from + i].bits(j); });
        };
        T* line = dst + (row + j) * plan.axis[1].dst_stride;
        const int lead = ALIGNED ? 0 : uint64(line) % 16;
        const Pack<T> pack = lead ? shifted(turned(0), turned(BEFORE), 16 - lead) : turned(BEFORE);
        Window<N>(column - lead / int(sizeof(T)), columns).store(line, pack);
    }
}
