// Products of many half-type activations with a packed weight, on Hopper's warp-group tensor cores. The weight is
// unpacked in registers, so it is the left operand, and the result comes out transposed.
#include "grid.cuh"
#include "packs.cuh"
#include "slabs.cuh"
#include "tiles.cuh"

constexpr int HALF_ROWS = 128, DEPTH = 64, SLAB_STAGES = 2;

// Cut the activations into tiles of `tile_tokens` by DEPTH, each as it will lie in shared memory, with zeros up to
// whole tiles and slabs. A thread moves one run. Its pairs of values change places, since the tensor cores pair a
// lane's four adjacent weights with two values from each half of a run.
template <typename T>
__global__ void __launch_bounds__(BLOCK) tile_activations(T* dst, const T* src, int64 m, int64 k, int64 tile_tokens) {
    let_next_start();
    int64 rest = thread_number();
    const int run = split_off(rest, DEPTH / RUN), token = split_off(rest, tile_tokens);
    T* const to = dst + (rest * tile_tokens + token) * DEPTH;
    const int64 column = split_off(rest, (k + SLAB - 1) / SLAB * (SLAB / DEPTH)) * DEPTH + run * RUN;
    const int64 row = rest * tile_tokens + token;
    wait_for_previous();
    Pack<T> a{}, b{};
    if (row < m && column < k) a = load_aligned<8>(src + row * k + column), b = load_aligned<8>(src + row * k + column + 8);
#pragma unroll
    for (int i = 0; i < 2; ++i)
        store_aligned(to + (2 * run + i ^ token % 8) * 8, Pack<T>{{a.word[i], a.word[i + 2], b.word[i], b.word[i + 2]}});
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// A run of a slab as a warp's left operand, from the first blocks of the lane's two rows.
template <typename FORMAT, typename T, typename Block> INLINE Fragments unpacked_left(Block upper, Block lower, int run) {
    constexpr int RUNS = FORMAT::VALUES / RUN;
    upper.start = lower.start = run / RUNS * FORMAT::BYTES;
    const float4 a = unpacked<FORMAT>(upper, run % RUNS), b = unpacked<FORMAT>(lower, run % RUNS);
    return {{half_pair<T>(a.x, a.y), half_pair<T>(b.x, b.y), half_pair<T>(a.z, a.w), half_pair<T>(b.z, b.w)}};
}

// The tiles of activations that a block has in shared memory. One thread refills each, once all warps are done with it.
template <int TILE_BYTES, int STAGES> struct TileRing {
    uint32 start, barriers;
    const uint8* src;
    int count;

    INLINE Barrier filled(uint32 tile) const { return {barriers + tile % STAGES * 16}; }
    INLINE Barrier emptied(uint32 tile) const { return {barriers + tile % STAGES * 16 + 8}; }
    INLINE uint32 address(uint32 tile) const { return start + tile % STAGES * TILE_BYTES; }

    INLINE void open(int warps) const {
        for (int stage = 0; stage < STAGES; ++stage) filled(stage).open(1), emptied(stage).open(warps);
    }
    INLINE void fetch(int tile) const {
        if (tile >= count) return;
        if (tile >= STAGES) emptied(tile).wait(tile / STAGES - 1);
        filled(tile).copy(address(tile), src + int64(tile) * TILE_BYTES, TILE_BYTES);
    }
};

#endif

// A block takes HALF_ROWS rows of the weight, 16 for each warp, and TOKENS tokens from `tile_activations`. It goes along
// k a tile at a time: while one tile's products run, the weights for the next are unpacked.
template <typename FORMAT, int ALIGNMENT, typename T, int TOKENS>
__global__ void __launch_bounds__(2 * HALF_ROWS, TOKENS > 128 ? 1 : 2)
    half_product(T* dst, const T* src, const uint8* weight, int64 m, int64 n, int64 k, int64 is_settled) {
    let_next_start();
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    using Weight = Slabs<FORMAT, ALIGNMENT, 16>;
    constexpr int WARPS = HALF_ROWS / 16, STEPS = SLAB / DEPTH, STAGES = TOKENS < 128 ? 8 : 4, AHEAD = STAGES - 2;
    constexpr int TILE_BYTES = TOKENS * DEPTH * sizeof(T);
    extern __shared__ __align__(16) uint8 shared[];
    __shared__ uint64 barriers[2 * STAGES];
    int64 rest = blockIdx.x;
    const int64 first = split_off(rest, (m + TOKENS - 1) / TOKENS) * TOKENS, top = rest * HALF_ROWS + threadIdx.y * 16;
    const int slabs = (k + SLAB - 1) / SLAB;
    const Weight rows(weight, top, n, k);
    const auto stage_of = [&](uint32 slab) { return shared + (threadIdx.y * SLAB_STAGES + slab % SLAB_STAGES) * Weight::BYTES; };
    const auto fetch = [&](int slab) {
        if (slab < slabs) rows.fetch(stage_of(slab), slab);
        end_group_of_copies();
    };
    const TileRing<TILE_BYTES, STAGES> tiles{
        Tile<T, TOKENS, DEPTH>::first_in(shared + WARPS * SLAB_STAGES * Weight::BYTES).start, shared_address(barriers),
        reinterpret_cast<const uint8*>(src + first * slabs * SLAB), slabs * STEPS};
    const bool refills = threadIdx.x + threadIdx.y == 0;

    if (refills) tiles.open(WARPS);
    __syncthreads();
    if (!is_settled) wait_for_previous();
    fetch(0);
    wait_for_previous();
    for (int tile = 0; refills && tile < AHEAD; ++tile) tiles.fetch(tile);

    float32 totals[TOKENS / 8][4];
    Fragments left[2][DEPTH / RUN];
#pragma unroll 1
    for (int slab = 0; slab < slabs; ++slab) {
        wait_for_copies<0>(), __syncwarp();
        fetch(slab + 1);
        const auto upper = rows.staged(stage_of(slab), threadIdx.x / 4, slab),
                   lower = rows.staged(stage_of(slab), threadIdx.x / 4 + 8, slab);
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
            const uint32 tile = slab * STEPS + step;
#pragma unroll
            for (int run = 0; run < DEPTH / RUN; ++run)
                left[step % 2][run] = unpacked_left<FORMAT, T>(upper, lower, step * DEPTH / RUN + run);
            pin(left[step % 2]);
            tiles.filled(tile).wait(tile / STAGES);
            const uint64 right = descriptor_of(tiles.address(tile));
            asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
            for (int run = 0; run < DEPTH / RUN; ++run)
#pragma unroll
                for (int token = 0; token < TOKENS; token += 64)
                    group_multiply<T, true>(totals + token / 8, left[step % 2][run], right + (token * DEPTH + run * RUN) / 8, tile + run > 0);
            asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
            if (refills) tiles.fetch(tile + AHEAD);
            __syncwarp();
            asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
            if (threadIdx.x == 0 && tile > 0) tiles.emptied(tile - 1).arrive();
        }
    }
    wait_for_products<0>(totals);

    const int64 row = top + threadIdx.x / 4, token = first + threadIdx.x % 4 * 2;
    const int tokens = min(m - token, int64(TOKENS));
    T* const to = dst + token * n + row;
#pragma unroll
    for (int piece = 0; piece < TOKENS / 8; ++piece)
#pragma unroll
        for (int i = 0; i < 4; ++i)
            if (8 * piece + i % 2 < tokens && row + i / 2 * 8 < n) to[(8 * piece + i % 2) * n + i / 2 * 8] = convert<T>(totals[piece][i]);
#endif
}
