// The product of a packed weight with a single token, from sm_90 on. A decoder runs little else, so what counts is that
// the weight keeps streaming while the small kernels between two products run.
#include "dots.cuh"
#include "ring.cuh"

constexpr int READERS = 256;

struct TokenPlan {
    Sizes sizes;
    // A row's slabs, in fours.
    int64 quads;
    int64 block_rows, chunk_rows, stages, stage_bytes;
    Pace pace;
};

// There is a block for each SM. It takes one token or pair, and a stretch of adjacent rows. One thread of its last warp
// fetches those rows into a ring, a chunk at a time. Each of the READERS keeps one slab of the token in registers, and
// multiplies it with that slab of one row in each chunk.
//
// A weight that `is_settled` fills the ring while the kernels before this one still run. The launch bounds name more
// threads than a block has, which leaves registers for those kernels.
template <typename FORMAT, int ALIGNMENT>
__global__ void __launch_bounds__(2 * READERS, 1)
    token_product(void* dst, const void* src, const uint8* weight, int64 is_settled, TokenPlan plan) {
    let_next_start();
#if __CUDA_ARCH__ >= 900
    extern __shared__ __align__(128) uint8 shared[];
    const PacedRing ring(shared_address(shared), plan.stage_bytes, plan.stages, READERS / 32);
    const int64 n = plan.sizes.n, k = plan.sizes.k, precision = plan.sizes.precision;
    int64 rest = blockIdx.x;
    const int64 token = split_off(rest, plan.sizes.m), top = rest * plan.block_rows;
    const Experts& experts = plan.sizes.experts;
    if (experts.ids) {
        if (!is_settled) wait_for_previous();
        weight += experts.weight_offset(token);
    }
    const int64 src_row = experts.ids ? uint32(token) / uint32(experts.pairs_per_row) : token;
    const int rows = min(n - top, plan.block_rows), chunk_rows = plan.chunk_rows, quads = plan.quads;
    const int slabs = slabs_in(k), blocks = k / FORMAT::VALUES, pitch = blocks * FORMAT::BYTES,
              warp = in_all_lanes(threadIdx.x / 32);
    const auto source = [&](int row) { return weight + (top + row) * pitch; };
    // Copies start at a multiple of 16 bytes.
    const auto lead = [&](int row) { return uint32(uint64(source(row))) & 16 - ALIGNMENT; };

    if (warp == READERS / 32) {
        if (lane_number() > 0) return;
        if (!is_settled) wait_for_previous();
        ring.fetch_all((rows + chunk_rows - 1) / chunk_rows, plan.pace, [&](int chunk) {
            const int row = chunk * chunk_rows;
            ring.fetch<true>(
                chunk, source(row) - lead(row), lead(row) + min(chunk_rows, rows - row) * pitch + 15 & -16);
        });
        return;
    }

    const Rounded x{shared + ring.stages * ring.stage_bytes, 1};
    float32* const of_quads = reinterpret_cast<float32*>(x.after(slabs).start);
    // A thread without a slab or a row of its own repeats the last.
    const int own_row = threadIdx.x / 4 / quads, place = threadIdx.x - own_row * 4 * quads,
              slab = min(place, slabs - 1);
    const uint32 offset = min(own_row, chunk_rows - 1) * pitch + slab * SLAB_BYTES<FORMAT>;
    wait_for_previous();
    as_floats(src, precision, [&](auto floats) {
        round_by_warps<FORMAT::VALUES>(x, floats + src_row * k, 1, k, warp, READERS / 32);
    });
    if (threadIdx.x == 0) ring.hurry();
    meet_at_barrier(1, READERS);

    const int blocks_left = blocks - slab * (SLAB / FORMAT::VALUES);
    const Dots<FORMAT, ALIGNMENT> dots(x.after(slab));
#pragma unroll 1
    for (int row = 0, chunk = 0; row < rows; row += chunk_rows, ++chunk) {
        ring.wait_for(chunk);
        const float32 own = dots.with(shared + (ring.offset(chunk) + lead(row) + offset), blocks_left);
        const float32 sum = merge_lanes(slab == place ? own : 0.0f, 4, Add{});
        __syncwarp(), ring.release(chunk);
        if (place % 4 == 0 && own_row < chunk_rows) of_quads[row * quads + threadIdx.x / 4] = sum;
    }
    meet_at_barrier(1, READERS);
    as_floats(dst, precision, [&](auto floats) {
        for (int row = threadIdx.x; row < rows; row += READERS) {
            float32 sum = 0;
#pragma unroll 4
            for (int i = 0; i < quads; ++i) sum += of_quads[row * quads + i];
            store_converted(floats + token * n + top + row, sum * FORMAT::UNIT);
        }
    });
#endif
}
