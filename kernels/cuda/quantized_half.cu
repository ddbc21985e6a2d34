// Products of many half-type activations with a packed weight, on Hopper's warp-group tensor cores. The weight is
// unpacked in registers, so it is the left operand, and the result comes out transposed.
#include "grid.cuh"
#include "packs.cuh"
#include "slabs.cuh"
#include "tiles.cuh"

#ifndef X_BATCH
#define X_BATCH 2
#endif
#ifndef X_PENDING
#define X_PENDING 1
#endif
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

// `Four` with an instruction less for each value, and an error far below a half type's. A code becomes part of a float
// whose other bits stand for BASE, and the offset takes that away again. Codes beside an offset have only seven bits,
// so they can lie higher, where less cancels.
template <typename FORMAT> struct Nearly {
    static constexpr float32 BASE = FORMAT::HAS_OFFSETS ? 128 : 32768 + 128;
    uint32 codes;
    float32 scale, offset;

    INLINE void operator=(Four four) {
        codes = FORMAT::HAS_OFFSETS ? centered(four.unsigned_codes) : four.unsigned_codes;
        scale = four.scale, offset = fmaf(-BASE, scale, four.offset);
    }
    INLINE float32 operator[](int i) const {
        const uint32 bits = FORMAT::HAS_OFFSETS ? __byte_perm(codes, 0x43000000, 0x7044 + 0x100 * i) : __byte_perm(codes, 0x47000000, 0x7404 + 0x10 * i);
        return fmaf(__uint_as_float(bits), scale, offset);
    }
};

// A lane's weights for one tile of activations.
template <typename FORMAT> struct Weights {
    Nearly<FORMAT> upper[DEPTH / RUN], lower[DEPTH / RUN];

    // From the first blocks of the lane's two rows in a slab.
    template <typename Block> INLINE void load(Block upper_row, Block lower_row, int step) {
        constexpr int RUNS = FORMAT::VALUES / RUN;
#pragma unroll
        for (int i = 0; i < DEPTH / RUN; ++i) {
            const int run = step * DEPTH / RUN + i;
            upper_row.start = lower_row.start = run / RUNS * FORMAT::BYTES;
            upper[i] = unpacked<FORMAT>(upper_row, run % RUNS), lower[i] = unpacked<FORMAT>(lower_row, run % RUNS);
        }
    }

    template <typename T> INLINE Fragments as_left(int run) const {
        const auto a = upper[run], b = lower[run];
        return {{half_pair<T>(a[0], a[1]), half_pair<T>(b[0], b[1]), half_pair<T>(a[2], a[3]), half_pair<T>(b[2], b[3])}};
    }
};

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
__global__ void __launch_bounds__(2 * HALF_ROWS, 1)
    half_product(T* dst, const T* src, const uint8* weight, int64 m, int64 n, int64 k, int64 is_settled) {
    let_next_start();
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    using Weight = Slabs<FORMAT, ALIGNMENT>;
    constexpr int WARPS = HALF_ROWS / 16, STEPS = SLAB / DEPTH, STAGES = 1024 / TOKENS, AHEAD = STAGES - 2;
    constexpr int TILE_BYTES = TOKENS * DEPTH * sizeof(T);
    extern __shared__ __align__(16) uint8 shared[];
    __shared__ uint64 barriers[2 * STAGES];
    const int warp = in_all_lanes(threadIdx.y);
    int64 rest = blockIdx.x;
    const int64 first = split_off(rest, (m + TOKENS - 1) / TOKENS) * TOKENS, top = rest * HALF_ROWS + warp * 16;
    const int slabs = (k + SLAB - 1) / SLAB;
    const Weight rows(weight, top, n, k);
    const auto stage_of = [&](uint32 slab) { return shared + (warp * SLAB_STAGES + slab % SLAB_STAGES) * Weight::BYTES; };
    const auto fetch = [&](int slab) {
        if (slab < slabs) rows.fetch(stage_of(slab), slab);
        end_group_of_copies();
    };
    const TileRing<TILE_BYTES, STAGES> tiles{
        Tile<T, TOKENS, DEPTH>::first_in(shared + WARPS * SLAB_STAGES * Weight::BYTES).start, shared_address(barriers),
        reinterpret_cast<const uint8*>(src + first * slabs * SLAB), slabs * STEPS};
    const bool refills = threadIdx.x + warp == 0;

    if (refills) tiles.open(WARPS);
    __syncthreads();
    if (!is_settled) wait_for_previous();
    fetch(0);
    wait_for_previous();
    for (int tile = 0; refills && tile < AHEAD; ++tile) tiles.fetch(tile);

    float32 totals[TOKENS / 8][4];
#pragma unroll 1
    for (int slab = 0; slab < slabs; ++slab) {
        wait_for_copies<0>(), __syncwarp();
        fetch(slab + 1);
        const auto upper = rows.staged(stage_of(slab), threadIdx.x / 4 * 2, slab),
                   lower = rows.staged(stage_of(slab), threadIdx.x / 4 * 2 + 1, slab);
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
            const uint32 tile = slab * STEPS + step;
            const auto refill = [&] {
                if (threadIdx.x == 0 && tile > 0) tiles.emptied(tile - 1).arrive();
                if (threadIdx.x == 0 && warp == tile % WARPS) tiles.fetch(tile + AHEAD);
                __syncwarp();
            };
            Weights<FORMAT> weights;
            weights.load(upper, lower, step);
            const uint64 right = descriptor_of(tiles.address(tile));
#pragma unroll
            for (int run = 0; run < DEPTH / RUN; run += X_BATCH) {
                Fragments left[X_BATCH];
#pragma unroll
                for (int i = 0; i < X_BATCH; ++i) left[i] = weights.template as_left<T>(run + i);
                pin(left);
                if (run == 0) tiles.filled(tile).wait(tile / STAGES);
                if (run == 2) refill();
                asm volatile("wgmma.fence.sync.aligned;");
#pragma unroll
                for (int i = 0; i < X_BATCH; ++i) group_multiply<T, TOKENS, true>(totals, left[i], right + (run + i) * RUN / 8, tile + run + i > 0);
                asm volatile("wgmma.commit_group.sync.aligned;");
                asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(X_PENDING));
                if (X_BATCH == 4) refill();
            }
        }
    }
    wait_for_products<0>(totals);

    const int64 row = top + threadIdx.x / 4 * 2, token = first + threadIdx.x % 4 * 2;
    const int tokens = row < n ? min(m - token, int64(TOKENS)) : 0;
    const bool is_in_pairs = (uint64(dst) / 2 | n) % 2 == 0;
    T* to = dst + token * n + row;
#pragma unroll
    for (int piece = 0; piece < TOKENS / 8; ++piece, to += 8 * n)
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const uint32 pair = half_pair<T>(totals[piece][i], totals[piece][i + 2]);
            const bool is_wanted = 8 * piece + i < tokens;
            if (is_wanted && is_in_pairs) *reinterpret_cast<uint32*>(to + i * n) = pair;
            if (is_wanted && !is_in_pairs) to[i * n].bits = pair;
            if (is_wanted && !is_in_pairs && row + 1 < n) to[i * n + 1].bits = pair >> 16;
        }
#endif
}
