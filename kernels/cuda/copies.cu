// A copy that transposes. A block moves one square tile through shared memory, so that it reads along src's adjacent
// axis and writes along dst's, both in 16-byte pieces.
#include "grid.cuh"
#include "packs.cuh"

constexpr int SIDE = 64;

// dst is adjacent along the first axis and src along the second.
struct Transposition {
    int64 rank;
    struct {
        int64 extent, dst_stride, src_stride;
    } axis[8];
};

template <typename T> __global__ void __launch_bounds__(BLOCK) transpose(T* dst, const T* src, Transposition plan) {
    follow_previous();
    constexpr int N = lanes_for<T>(), ACROSS = SIDE / N, DOWN = BLOCK / ACROSS, TURNS = SIDE / DOWN;
    // The padding spreads a column over the banks.
    __shared__ T tile[SIDE][SIDE + (sizeof(T) < 4 ? 4 / sizeof(T) : 1)];
    const int64 columns = plan.axis[0].extent, rows = plan.axis[1].extent;
    int64 rest = blockIdx.x;
    const int64 left = split_off(rest, (columns + SIDE - 1) / SIDE) * SIDE,
                top = split_off(rest, (rows + SIDE - 1) / SIDE) * SIDE;
#pragma unroll
    for (int i = 2; i < 8; ++i) {
        if (i >= plan.rank) break;
        const int64 index = split_off(rest, plan.axis[i].extent);
        dst += index * plan.axis[i].dst_stride;
        src += index * plan.axis[i].src_stride;
    }
    const int along = threadIdx.x % ACROSS * N, line = threadIdx.x / ACROSS;
    Pack<T> packs[TURNS];
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
        const int64 column = left + turn * DOWN + line;
        packs[turn] = Window<N>(top + along, column < columns ? rows : 0).load(src + column * plan.axis[0].src_stride);
    }
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn)
#pragma unroll
        for (int i = 0; i < N; ++i) tile[turn * DOWN + line][along + i] = packs[turn].bits(i);
    __syncthreads();
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
        const int64 row = top + turn * DOWN + line;
        const auto pack = Pack<T>::from_bits([&](int i) { return tile[along + i][turn * DOWN + line]; });
        if (row < rows) Window<N>(left + along, columns).store(dst + row * plan.axis[1].dst_stride, pack);
    }
}
