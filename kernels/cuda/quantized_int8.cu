// Products of a packed weight with activations that are rounded to int8, on the tensor cores.
#include "int8_totals.cuh"
#include "strips.cuh"

// A warp for each slab of each token. The tokens come in tiles, and zeros fill the last one.
template <int VALUES, typename T>
__global__ void __launch_bounds__(BLOCK)
    round_activations(uint8* dst, const T* src, int64 m, int64 k, int64 tile_tokens, Experts experts) {
    let_next_start();
    int64 rest = thread_number() / 32;
    const int token = split_off(rest, tile_tokens);
    const Rounded rounded = Rounded{dst, int(tile_tokens)}.after(rest);
    const int slab = split_off(rest, slabs_in(k));
    const TileRows rows = experts.rows_of(rest, tile_tokens, m);
    if (!rows.count) return;
    src += rows.of_src(min(token, rows.count - 1)) * k;
    wait_for_previous();
    LaneValues<T> x;
    x.load(src, slab, token < rows.count ? k : 0);
    x.template round_into<VALUES>(rounded, token);
}

constexpr int MOST_WARPS = 16;

struct Int8Plan {
    Sizes sizes;
    // How many slabs of activations a group fetches at a time. It has to meet once for each batch.
    int64 batch;
};

// The barrier of the warps that share threadIdx.y. There are only 15 barriers to use, but if there are 16 groups, each
// is one warp and needs none.
INLINE void meet_in_group(int group) {
    if (blockDim.x > 32) meet_at_barrier(1 + group, blockDim.x);
}

// A block takes TOKENS tokens, and a strip of the weight for each warp along x. The groups of warps along y take the
// slabs in turn, and add up their totals at the end. Each warp streams its slabs through STAGES buffers of its own.
//
// With four tokens `src` is floats, and the block rounds all of them first, since a kernel less matters more than the
// repeated work. With more, it comes from `round_activations` and each group fetches it a batch of slabs ahead.
//
// A weight that `is_settled` starts to load while the kernels before this one still run, a stage at a time: more loads
// at once would only queue, and hold up those of the other kernels.
template <typename FORMAT, int ALIGNMENT, int STAGES, int TOKENS>
__global__ void __launch_bounds__(32 * MOST_WARPS, 1)
    int8_product(void* dst, const void* src, const uint8* weight, int64 is_settled, Int8Plan plan) {
    let_next_start();
    using Weight = Strip<FORMAT, ALIGNMENT>;
    constexpr bool ROUNDS_ITSELF = TOKENS < 8;
    constexpr int WARP_BYTES = STAGES * Weight::STAGE_BYTES, ROUNDED_SLAB_BYTES = TOKENS * ROUNDED_BYTES;
    extern __shared__ __align__(16) uint8 shared[];
    const int64 m = plan.sizes.m, n = plan.sizes.n, k = plan.sizes.k;
    const int strips = blockDim.x / 32, groups = blockDim.y, slabs = slabs_in(k);
    const int group = in_all_lanes(threadIdx.y), strip = in_all_lanes(threadIdx.x / 32), warp = group * strips + strip;
    int64 rest = blockIdx.x;
    const int64 tile = split_off(rest, (m + TOKENS - 1) / TOKENS), top = (rest * strips + strip) * STRIP_ROWS;
    const Experts experts = ROUNDS_ITSELF ? Experts{} : plan.sizes.experts;
    const TileRows own = experts.rows_of(tile, TOKENS, m);
    const int tokens = own.count;
    if (!tokens) return;

    const Weight rows(weight + own.weight_offset, top, n, k);
    const auto stage_at = [&](int stage) { return shared + warp * WARP_BYTES + stage * Weight::STAGE_BYTES; };
    const auto fetch_weights = [&](int stage, int slab) {
        if (slab < slabs) rows.fetch(stage_at(stage), slab);
        end_group_of_copies();
    };
    const Rounded x{shared + groups * strips * WARP_BYTES, ROUNDS_ITSELF ? tokens + (tokens == 3) : TOKENS};
    const uint8* const rounded = worked_out_once(static_cast<const uint8*>(src) + tile * slabs * ROUNDED_SLAB_BYTES);
    const int batch = plan.batch;
    const auto buffer_at = [&](int place) { return x.after(place * groups + group); };
    const auto fetch_activations = [&](int place, int first) {
#pragma unroll 1
        for (int slab = first; slab < min(first + batch * groups, slabs); slab += groups, ++place) {
            const uint8* from = rounded + uint32(slab) * ROUNDED_SLAB_BYTES;
#pragma unroll 1
            for (uint32 at = threadIdx.x * 16; at < ROUNDED_SLAB_BYTES; at += blockDim.x * 16)
                copy_async(shared_address(buffer_at(place).start) + at, from + at, true);
        }
        end_group_of_copies();
    };

    if (!is_settled) wait_for_previous();
#pragma unroll 1
    for (int stage = 0; stage < STAGES - 1; ++stage) {
        if (is_settled) wait_for_copies<0>();
        fetch_weights(stage, group + stage * groups);
    }
    wait_for_previous();
    // The last stage comes after the activations, which would otherwise wait behind it.
    if constexpr (ROUNDS_ITSELF)
        as_floats(src, plan.sizes.precision, [&](auto floats) {
            round_by_warps<FORMAT::VALUES>(x, floats + tile * TOKENS * k, tokens, k, warp, groups * strips);
        });
    else fetch_activations(0, group);
    fetch_weights(STAGES - 1, group + (STAGES - 1) * groups);
    if constexpr (ROUNDS_ITSELF) __syncthreads();

    Int8Totals<FORMAT, TOKENS> totals;
#pragma unroll 1
    for (int slab = group, stage = 0, place = 0; slab < slabs; slab += groups) {
        wait_for_copies<ROUNDS_ITSELF ? STAGES - 1 : 1>(), __syncwarp();
        if (!ROUNDS_ITSELF && (place == 0 || place == batch))
            meet_in_group(group), fetch_activations(batch - place, slab + batch * groups);
        const auto block_of = [&](int row) { return rows.staged(stage_at(stage), row, slab); };
        StagedBlock<ALIGNMENT> blocks[2] = {block_of(lane_number() / 4), block_of(lane_number() / 4 + 8)};
        totals.add_slab(blocks, ROUNDS_ITSELF ? x.after(slab) : buffer_at(place));
        __syncwarp();
        fetch_weights(stage, slab + STAGES * groups);
        stage = stage + 1 < STAGES ? stage + 1 : 0, place = place + 1 < 2 * batch ? place + 1 : 0;
    }

    static_assert(sizeof(totals) * 32 <= WARP_BYTES);
    add_up_groups(totals.pieces, [&](int of_group) { return shared + (of_group * strips + strip) * WARP_BYTES; });
    if (group > 0) return;
    as_floats(dst, plan.sizes.precision, [&](auto floats) { totals.write(floats + top, n, own, n - top); });
}
