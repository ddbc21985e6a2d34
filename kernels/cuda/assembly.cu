// Several small copies in one launch, which costs less than a launch for each. Each part has blocks of its own, and a
// thread copies one window of one row.
#include "grid.cuh"
#include "packs.cuh"

constexpr int PART_AXES = 4;

// An axis's length, and its strides in dst and src.
struct PartAxis {
    int64 extent, dst, src;
};

// The innermost axis comes first, and has `windows` threads for each row.
struct Part {
    int64 first_block, threads, windows, source, dst_offset, src_offset, rank;
    PartAxis axis[4];
};

// The first address is the destination's.
struct Assembly {
    int64 address[17];
    int64 parts;
    Part part[16];
};

template <typename T> __global__ void __launch_bounds__(BLOCK) assemble(const __grid_constant__ Assembly call) {
    follow_previous();
    int number = 0;
    while (number + 1 < call.parts && call.part[number + 1].first_block <= blockIdx.x) ++number;
    const Part& part = call.part[number];
    int64 rest = thread_number() - part.first_block * BLOCK;
    if (rest >= part.threads) return;
    T* dst = reinterpret_cast<T*>(call.address[0]) + part.dst_offset;
    const T* src = reinterpret_cast<const T*>(call.address[part.source]) + part.src_offset;
    const int64 turn = split_off(rest, part.windows);
#pragma unroll
    for (int a = 1; a < PART_AXES; ++a) {
        if (a >= part.rank) break;
        const int64 index = split_off(rest, part.axis[a].extent);
        dst += index * part.axis[a].dst, src += index * part.axis[a].src;
    }
    const auto window = Window<lanes_for<T>()>::of(dst, turn, part.axis[0].extent);
    window.store(dst, window.load(src, part.axis[0].src), part.axis[0].dst);
}
