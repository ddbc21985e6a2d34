// Products of many half-type activations with a packed weight, on Hopper's warp-group tensor cores. The weight is
// unpacked in registers, so it is the left operand, and the result comes out transposed.
#include "packs.cuh"
#include "ring.cuh"
#include "strips.cuh"
#include "tiles.cuh"

// A block's rows of the weight, the columns of a tile of activations, and the shared memory for those tiles.
constexpr int BLOCK_ROWS = 128, DEPTH = 64, RING_BYTES = 131072;

// Cuts the activations into tiles of `tile_tokens` by DEPTH, each laid out as it will be in shared memory, with zeros
// up to whole slabs. A tile's spare tokens are left as they are, since nothing uses their results.
//
// A thread moves one run, and reorders its pairs of values. A lane of the product has four adjacent weights, but the
// tensor cores match those with two values from each half of a run.
template <typename T>
__global__ void __launch_bounds__(BLOCK)
    tile_activations(T* dst, const T* src, int64 m, int64 k, int64 tile_tokens, Experts experts) {
    let_next_start();
    int64 rest = thread_number();
    const int run = split_off(rest, DEPTH / RUN), token = split_off(rest, tile_tokens);
    T* const to = dst + (rest * tile_tokens + token) * DEPTH;
    const int64 column = split_off(rest, slabs_in(k) * (SLAB / DEPTH)) * DEPTH + run * RUN;
    const TileRows rows = experts.rows_of(rest, tile_tokens, m);
    if (token >= rows.count) return;
    src += rows.of_src(token) * k + column;
    wait_for_previous();
    Pack<T> a{}, b{};
    if (column < k) a = load_aligned<8>(src), b = load_aligned<8>(src + 8);
#pragma unroll
    for (int i = 0; i < 2; ++i)
        store_aligned(
            to + (2 * run + i ^ token % 8) * 8, Pack<T>{{a.word[i], a.word[i + 2], b.word[i], b.word[i + 2]}});
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Like `Four`, but an instruction shorter for each value, at an error far below a half type's. A code is put into the
// bits of the float BASE, and the offset subtracts BASE again. A format with offsets has codes of at most seven bits,
// which allows a smaller BASE and so loses less to cancellation.
template <typename FORMAT> struct Nearly {
    static constexpr float32 BASE = FORMAT::HAS_OFFSETS ? 128 : 32768 + 128;
    uint32 codes;
    float32 scale, offset;

    INLINE void operator=(Four four) {
        codes = FORMAT::HAS_OFFSETS ? centered(four.unsigned_codes) : four.unsigned_codes;
        scale = four.scale, offset = fmaf(-BASE, scale, four.offset);
    }
    INLINE float32 operator[](int i) const {
        const uint32 bits = FORMAT::HAS_OFFSETS ? __byte_perm(codes, 0x43000000, 0x7044 + 0x100 * i)
                                                : __byte_perm(codes, 0x47000000, 0x7404 + 0x10 * i);
        return fmaf(__uint_as_float(bits), scale, offset);
    }
};

// A lane's weights for one tile of activations.
template <typename FORMAT> struct Weights {
    // BASE times a wider scale could overflow.
    Either<FORMAT::HAS_FLOAT16_SCALE, Nearly<FORMAT>, Four> upper[DEPTH / RUN], lower[DEPTH / RUN];

    // From the first blocks of the lane's two rows in a slab.
    template <typename Block> INLINE Weights(Block upper_row, Block lower_row, int step) {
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
        return {
            {half_pair<T>(a[0], a[1]), half_pair<T>(b[0], b[1]), half_pair<T>(a[2], a[3]), half_pair<T>(b[2], b[3])}};
    }
};

// Start to add two runs' products, and wait for those of the call before. A warp cannot go on until its products have
// started, so with more at once the tensor cores would stand idle while it unpacks.
template <typename T, int TOKENS>
INLINE void add_two_runs(float32 (*totals)[4], Fragments (&left)[2], uint64 right, bool is_first) {
    asm volatile("wgmma.fence.sync.aligned;");
    group_multiply<T, TOKENS, true>(totals, left[0], right, !is_first);
    group_multiply<T, TOKENS, true>(totals, left[1], right + RUN * sizeof(T) / 16, true);
    asm volatile("wgmma.commit_group.sync.aligned;");
    asm volatile("wgmma.wait_group.sync.aligned 1;");
}

// A lane has two adjacent rows of the weight, so that it can write their results as a pair.
template <typename T, int PIECES>
INLINE void write_pairs(T* dst, const float32 (&totals)[PIECES][4], const TileRows& own, int64 top, int64 n) {
    const int64 row = top + lane_number() / 4 * 2;
    const int first = lane_number() % 4 * 2, tokens = row < n ? own.count - first : 0;
    const bool is_aligned = (uint64(dst) / 2 | n) % 2 == 0;
    const auto write_to = [&](auto row_of) {
#pragma unroll
        for (int token = 0; token < 8 * PIECES; token += token % 2 ? 7 : 1) {
            const uint32 pair = half_pair<T>(totals[token / 8][token % 2], totals[token / 8][token % 2 + 2]);
            const bool is_wanted = token < tokens;
            T* const to = dst + row + row_of(token, is_wanted) * n;
            if (is_wanted && is_aligned) *reinterpret_cast<uint32*>(to) = pair;
            if (is_wanted && !is_aligned) to[0].bits = pair;
            if (is_wanted && !is_aligned && row + 1 < n) to[1].bits = pair >> 16;
        }
    };
    if (own.pairs)
        write_to([&](int token, bool is_wanted) { return is_wanted ? __ldg(own.pairs + first + token) : 0; });
    else dst += (own.first + first) * n, write_to([](int token, bool) { return token; });
}

#endif

// A block takes TOKENS tokens from `tile_activations`, and a strip of the weight for each warp, which has two stages of
// its own. The tiles of activations pass through a ring, and the warps take turns to refill it.
template <typename FORMAT, int ALIGNMENT, typename T, int TOKENS>
__global__ void __launch_bounds__(2 * BLOCK_ROWS, 1)
    half_product(T* dst, const T* src, const uint8* weight, int64 is_settled, Sizes plan) {
    let_next_start();
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    using Weight = Strip<FORMAT, ALIGNMENT>;
    using Activations = Tile<T, TOKENS, DEPTH>;
    constexpr int WARPS = BLOCK_ROWS / STRIP_ROWS, STEPS = SLAB / DEPTH, STAGES = RING_BYTES / Activations::BYTES,
                  AHEAD = STAGES - 2;
    extern __shared__ __align__(16) uint8 shared[];
    const int64 m = plan.m, n = plan.n, k = plan.k;
    const int warp = in_all_lanes(threadIdx.y), slabs = slabs_in(k);
    // Adjacent blocks share what the cache could not hold whole: the weight, or the activations of all experts.
    const bool is_routed = plan.experts.tiles;
    int64 slow = blockIdx.x;
    const int64 fast = split_off(slow, is_routed ? (n + BLOCK_ROWS - 1) / BLOCK_ROWS : (m + TOKENS - 1) / TOKENS);
    const int64 number = is_routed ? slow : fast, first = number * TOKENS,
                top = (is_routed ? fast : slow) * BLOCK_ROWS + warp * STRIP_ROWS;
    const TileRows own = plan.experts.rows_of(number, TOKENS, m);
    if (!own.count) return;

    const Weight rows(weight + own.weight_offset, top, n, k);
    const auto stage_of = [&](uint32 slab) { return shared + (2 * warp + slab % 2) * Weight::STAGE_BYTES; };
    const auto fetch_weights = [&](int slab) {
        if (slab < slabs) rows.fetch(stage_of(slab), slab);
        end_group_of_copies();
    };
    const Ring tiles(
        Activations::first_in(shared + 2 * WARPS * Weight::STAGE_BYTES).start, Activations::BYTES, STAGES, WARPS);
    const auto fetch_tile = [&](uint32 tile) {
        if (threadIdx.x == 0 && warp == tile % WARPS && tile < slabs * STEPS)
            tiles.fetch<false>(tile, src + first * slabs * SLAB + int64(tile) * (TOKENS * DEPTH), Activations::BYTES);
        __syncwarp();
    };
    if (!is_settled) wait_for_previous();
    fetch_weights(0);
    wait_for_previous();
    if (warp < AHEAD) fetch_tile(warp);

    // Not cleared, since the first product overwrites them. Clearing would make the compiler wait for every product.
    float32 totals[TOKENS / 8][4];
#pragma unroll 1
    for (int slab = 0; slab < slabs; ++slab) {
        wait_for_copies<0>(), __syncwarp();
        fetch_weights(slab + 1);
        const auto block_of = [&](int row) { return rows.staged(stage_of(slab), threadIdx.x / 4 * 2 + row, slab); };
        const auto upper = block_of(0), lower = block_of(1);
#pragma unroll
        for (int step = 0; step < STEPS; ++step) {
            const uint32 tile = slab * STEPS + step;
            const Weights<FORMAT> weights(upper, lower, step);
#pragma unroll
            for (int run = 0; run < DEPTH / RUN; run += 2) {
                Fragments left[2] = {weights.template as_left<T>(run), weights.template as_left<T>(run + 1)};
                pin(left);
                if (run == 0) tiles.wait_for(tile);
                if (run > 0 && tile > 0) tiles.release(tile - 1);
                if (run > 0) fetch_tile(tile + AHEAD);
                const uint64 right = descriptor_of(tiles.start + tiles.offset(tile)) + run * RUN * sizeof(T) / 16;
                add_two_runs<T, TOKENS>(totals, left, right, tile + run == 0);
            }
        }
    }
    wait_for_products<0>(totals);
    write_pairs(dst, totals, own, top, n);
#endif
}
