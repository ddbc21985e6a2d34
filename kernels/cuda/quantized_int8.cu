// Products with a packed weight on the int8 tensor cores, for activations that are rounded in the format's blocks.
#include "grid.cuh"
#include "rounding.cuh"
#include "tensor_cores.cuh"

// A warp for each slab of each token. Tokens past the last fill its tile with zeros.
template <typename T>
__global__ void __launch_bounds__(BLOCK) round_activations(uint8* dst, const T* src, int64 m, int64 k, int64 block_values, int64 tile_tokens) {
    let_next_start();
    int64 tile = thread_number() / 32;
    const int slabs = (k + SLAB - 1) / SLAB, slab = split_off(tile, slabs), token = split_off(tile, tile_tokens);
    const int64 row = tile * tile_tokens + token;
    wait_for_previous();
    Eighth<T> x;
    x.load(src + row * k, slab, row < m ? k : 0);
    x.round_into(tile_of(dst, tile, slabs, tile_tokens), slab, token, block_values);
}

// The slabs of the activations that this warp will multiply, a few at a time so that their loads overlap.
template <typename FORMAT, typename T> INLINE void round_own_slabs(Rounded rounded, const T* src, int k) {
    constexpr int IN_FLIGHT = sizeof(T) == 8 ? 1 : 8 / sizeof(T);
#pragma unroll 1
    for (int token = 0; token < rounded.tokens; ++token, src += k)
#pragma unroll 1
        for (int first = threadIdx.y; first * SLAB < k; first += IN_FLIGHT * blockDim.y) {
            Eighth<T> x[IN_FLIGHT];
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i) x[i].load(src, first + i * blockDim.y, k);
#pragma unroll
            for (int i = 0; i < IN_FLIGHT; ++i)
                if (const int slab = first + i * blockDim.y; slab * SLAB < k)
                    x[i].round_into(rounded, slab, token, FORMAT::VALUES);
        }
}

// A warp's results for ROWS rows of the weight and TOKENS tokens, in pieces of 16 x 8. Four tokens take
// only the even columns of one piece, which halves the work that follows each product.
template <typename FORMAT, int ALIGNMENT, int ROWS, int TOKENS> struct Totals {
    static constexpr int DOWN = ROWS / 16, ACROSS = (TOKENS + 7) / 8, SPREAD = TOKENS < 8 ? 2 : 1;
    using Weight = Slabs<FORMAT, ALIGNMENT, ROWS>;
    using Block = StagedBlock<ALIGNMENT>;
    static constexpr float32 UNIT = FORMAT::UNIT * (FORMAT::VALUES < SLAB ? 0x1p23f : 1);
    float32 pieces[DOWN][ACROSS][4] = {};

    static INLINE int row_of(int down, int i) { return 16 * down + 8 * (i / 2) + threadIdx.x / 4; }
    static INLINE int column_of(int across, int i) { return 8 * across + threadIdx.x % 4 * 2 + i % 2; }
    static INLINE int token(Rounded x, int column) { return SPREAD > 1 ? min(column / SPREAD, x.tokens - 1) : column; }

    // The products of 32 values from `run` on, each times its factor.
    static INLINE void add_codes(int (&sums)[ACROSS][4], const Block (&rows)[2], int run, const uint2 (&x)[ACROSS]) {
        const uint2 upper{FORMAT::codes(rows[0], run), FORMAT::codes(rows[0], run + 1)},
            lower{FORMAT::codes(rows[1], run), FORMAT::codes(rows[1], run + 1)};
#pragma unroll
        for (int across = 0; across < ACROSS; ++across) {
            const auto add_with_factor = [&](int run, auto... operands) {
                int products[4] = {};
                multiply_add_bytes(products, operands...);
                if constexpr (FORMAT::FACTOR_RUNS > 0) {
#pragma unroll
                    for (int i = 0; i < 4; ++i) sums[across][i] += products[i] * FORMAT::factor(rows[i / 2], run);
                }
            };
            if constexpr (FORMAT::FACTOR_RUNS == 0) {
                multiply_add_bytes(sums[across], upper, lower, x[across]);
            } else if constexpr (FORMAT::FACTOR_RUNS == 2) {
                add_with_factor(run, upper, lower, x[across]);
            } else {
                add_with_factor(run, upper.x, lower.x, x[across].x);
                add_with_factor(run + 1, upper.y, lower.y, x[across].y);
            }
        }
    }

    // Blocks of 32 values. Most of the time goes into scaling their sums, so those start at the bits of the float 1.5,
    // and end as 1.5 + sum / 2^23 with no conversion.
    INLINE void add_small_blocks(Block (&blocks)[DOWN][2], int slab, Rounded x) {
        uint4 four_runs[ACROSS];
        Pack<float32, 2> steps[ACROSS][2];
#pragma unroll
        for (int number = 0; number < Weight::BLOCKS; ++number) {
            uint2 codes[ACROSS];
            load_codes(codes, four_runs, x, slab, 2 * number);
            int sums[DOWN][ACROSS][4], of_codes[ACROSS][4];
#pragma unroll
            for (int i = 0; i < 4 * ACROSS; ++i) of_codes[i / 4][i % 4] = held(0x3FC00000);
#pragma unroll
            for (int down = 0; down < DOWN; ++down) {
                memcpy(sums[down], of_codes, sizeof(of_codes));
                add_codes(sums[down], blocks[down], 0, codes);
            }
            const uint2 ones{held(in_each_byte(1)), held(in_each_byte(1))};
#pragma unroll
            for (int across = 0; across < ACROSS; ++across) multiply_add_bytes(of_codes[across], ones, ones, codes[across]);
            for_each([&](int down, int across, int i) {
                auto& two = steps[across][i % 2];
                if (down + i / 2 + number % 2 == 0) two = load_aligned<2>(x.steps(slab, token(x, column_of(across, i))) + number);
                const float32 step = two[number % 2];
                const auto in_steps = [&](int sum) { return fmaf(__int_as_float(sum), step, -1.5f * step); };
                float32& total = pieces[down][across][i];
                total += FORMAT::scale(blocks[down][i / 2]) * in_steps(sums[down][across][i]);
                if constexpr (FORMAT::HAS_OFFSETS) total += FORMAT::offset_scale(blocks[down][i / 2]) * in_steps(of_codes[across][i % 2]);
            });
#pragma unroll
            for (auto& [upper, lower] : blocks) upper.start = lower.start += FORMAT::BYTES;
        }
    }

    // One block of 256 values, all of it in integers. Its offsets take one product with the sums of the runs.
    INLINE void add_large_blocks(const Block (&blocks)[DOWN][2], int slab, Rounded x) {
        uint4 four_runs[ACROSS];
        int sums[DOWN][ACROSS][4] = {}, offsets[4];
#pragma unroll
        for (int run = 0; run < SLAB / RUN; run += 2) {
            uint2 codes[ACROSS];
            load_codes(codes, four_runs, x, slab, run);
#pragma unroll
            for (int down = 0; down < DOWN; ++down) add_codes(sums[down], blocks[down], run, codes);
        }
        for_each([&](int down, int across, int i) {
            const auto& rows = blocks[down];
            float32 sum = FORMAT::scale(rows[i / 2]) * sums[down][across][i];
            if constexpr (FORMAT::HAS_OFFSETS) {
                if (const int run = threadIdx.x % 4 * 4; i == 0) {
                    const uint32 upper = FORMAT::offsets(rows[0], run), lower = FORMAT::offsets(rows[1], run);
                    const uint32* of_runs = reinterpret_cast<const uint32*>(x.sums(slab, token(x, 8 * across + threadIdx.x / 4)) + run);
                    offsets[0] = offsets[1] = offsets[2] = offsets[3] = 0;
                    multiply_add_bytes(offsets, upper, lower, of_runs[0]);
#pragma unroll
                    for (int& each : offsets) each *= 128;
                    multiply_add_bytes(offsets, upper, lower, of_runs[4]);
                }
                sum += FORMAT::offset_scale(rows[i / 2]) * offsets[i];
            }
            pieces[down][across][i] += sum * *x.steps(slab, token(x, column_of(across, i)));
        });
    }

    // This lane's codes of 32 values from `run` on. Every other call loads for the next one too.
    static INLINE void load_codes(uint2 (&codes)[ACROSS], uint4 (&four_runs)[ACROSS], Rounded x, int slab, int run) {
#pragma unroll
        for (int across = 0; across < ACROSS; ++across) {
            uint4& four = four_runs[across];
            if (run % 4 == 0) four = x.codes(slab, token(x, 8 * across + threadIdx.x / 4), run);
            codes[across] = run % 4 ? uint2{four.z, four.w} : uint2{four.x, four.y};
        }
    }

    INLINE void add_slab(const Weight& weight, const uint8* stage, int slab, Rounded x) {
        Block blocks[DOWN][2];
#pragma unroll
        for (int i = 0; i < 2 * DOWN; ++i) blocks[i / 2][i % 2] = weight.staged(stage, row_of(i / 2, i % 2 * 2), slab);
        if constexpr (FORMAT::VALUES < SLAB) add_small_blocks(blocks, slab, x);
        else add_large_blocks(blocks, slab, x);
    }

    template <typename F> static INLINE void for_each(F visit) {
#pragma unroll
        for (int down = 0; down < DOWN; ++down)
#pragma unroll
            for (int across = 0; across < ACROSS; ++across)
#pragma unroll
                for (int i = 0; i < 4; i += SPREAD) visit(down, across, i);
    }
};

#ifndef X_STAGES
#define X_STAGES 2
#endif
#ifndef X_BOUNDS
#define X_BOUNDS TOKENS > 16 ? 384 : 512, 1
#endif
constexpr int STAGES = X_STAGES;

// A block takes ROWS rows of the weight for TOKENS tokens, and its warps take the slabs in turn. Each streams its own
// through STAGES buffers, so they meet only to add up their totals. A weight that `is_settled` starts to load while the
// kernels before this one still run.
//
// With four tokens, `src` is floats and the warps round it themselves, since a kernel less matters more than the
// repeated work. With more, it comes from `round_activations`.
template <typename FORMAT, int ALIGNMENT, int ROWS, int TOKENS>
__global__ void __launch_bounds__(X_BOUNDS) int8_product(
    void* dst, const void* src, const uint8* weight, int64 m, int64 n, int64 k, int64 precision, int64 is_settled) {
    let_next_start();
    using Weight = Slabs<FORMAT, ALIGNMENT, ROWS>;
    constexpr int WARP_BYTES = STAGES * Weight::BYTES;
    extern __shared__ __align__(16) uint8 shared[];
    int64 rest = blockIdx.x;
    const int64 tile = TOKENS < 8 ? 0 : split_off(rest, (m + TOKENS - 1) / TOKENS), top = rest * ROWS;
    const int slabs = (k + SLAB - 1) / SLAB, warps = blockDim.y;
    const Weight rows(weight, top, n, k);
    uint8* const stages = shared + threadIdx.y * WARP_BYTES;
    const auto fetch = [&](int stage, int slab) {
        if (slab < slabs) rows.fetch(stages + stage * Weight::BYTES, slab);
        end_group_of_copies();
    };

#ifdef X_TRACE
#define MARK(i) if (threadIdx.x + threadIdx.y == 0) { uint64 t; asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t)); if (i == 7) { uint32 s; asm volatile("mov.u32 %0, %%smid;" : "=r"(s)); t = s; } ((uint64*)is_settled)[blockIdx.x * 8 + i] = t; }
#else
#define MARK(i)
#endif
    MARK(7) MARK(0)
    if (!is_settled) wait_for_previous();
#pragma unroll 1
    for (int stage = 0; stage < STAGES; ++stage) fetch(stage, threadIdx.y + stage * warps);
    wait_for_previous();
    MARK(1)
    const Rounded x = TOKENS < 8 ? Rounded{shared + warps * WARP_BYTES, uint32(m)} : tile_of(src, tile, slabs, TOKENS);
    if constexpr (TOKENS < 8) as_floats(src, precision, [&](auto floats) { round_own_slabs<FORMAT>(x, floats, k); });
    MARK(2)
    Totals<FORMAT, ALIGNMENT, ROWS, TOKENS> totals;
#pragma unroll 1
    for (int slab = threadIdx.y, stage = 0; slab < slabs; slab += warps, stage = (stage + 1) % STAGES) {
        wait_for_copies<STAGES - 1>(), __syncwarp();
        if (slab == 0) { MARK(3) }
        totals.add_slab(rows, stages + stage * Weight::BYTES, slab, x);
        __syncwarp();
        fetch(stage, slab + STAGES * warps);
        if (slab == 0) { MARK(4) }
    }
    MARK(5)

    // With this pitch, the lanes' elements fall in different banks.
    constexpr int PITCH = ROWS + 4;
    static_assert(TOKENS * PITCH * 4 <= WARP_BYTES);
    const auto total_of = [&](int warp, int token, int row) -> float32& {
        return reinterpret_cast<float32*>(shared + warp * WARP_BYTES)[token * PITCH + row];
    };
    totals.for_each([&](int down, int across, int i) {
        total_of(threadIdx.y, totals.column_of(across, i) / totals.SPREAD, totals.row_of(down, i)) =
            totals.pieces[down][across][i];
    });
    __syncthreads();
    const int count = min(m - tile * TOKENS, int64(TOKENS)) * ROWS;
    for (uint32 i = threadIdx.y * 32 + threadIdx.x; i < count; i += 32 * warps) {
        float32 sum = 0;
        for (int warp = 0; warp < warps; ++warp) sum += total_of(warp, i / ROWS, i % ROWS);
        const int64 token = tile * TOKENS + i / ROWS, row = top + i % ROWS;
        if (row < n) as_floats(dst, precision, [&](auto* floats) { store_converted(floats + token * n + row, sum * totals.UNIT); });
    }
    MARK(6)
}
