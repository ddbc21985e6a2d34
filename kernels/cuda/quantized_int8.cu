// Products of a packed weight with activations that are rounded to int8 in the format's blocks.
#include "dots.cuh"
#include "grid.cuh"
#include "int8_totals.cuh"

#ifndef X_PACE
#define X_PACE 0
#endif
#ifndef X_LATE
#define X_LATE 1
#endif
#ifndef X_WARPS
#define X_WARPS 16
#endif
#ifdef X_TRACE
#define MARK(i) if (threadIdx.x + threadIdx.y == 0) { uint64 t; asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t)); if (i == 7) { uint32 s; asm volatile("mov.u32 %0, %%smid;" : "=r"(s)); t = s; } ((uint64*)is_settled)[blockIdx.x * 8 + i] = t; }
#else
#define MARK(i)
#endif

constexpr int MOST_WARPS = 16;

// Calls `use` with a pointer to the float type of this precision. The products touch floats only at their start and
// their end, so they choose at run time, which saves an instance for each dtype.
template <typename F> INLINE void as_floats(const void* pointer, int precision, F use) {
    void* floats = const_cast<void*>(pointer);
    if (precision == 8) use(static_cast<bfloat16*>(floats));
    else if (precision == 11) use(static_cast<float16*>(floats));
    else if (precision == 24) use(static_cast<float32*>(floats));
    else use(static_cast<float64*>(floats));
}

template <typename T> INLINE void store_converted(T* to, float32 value) { *to = convert<T>(value); }

// A warp for each slab of each token. The tokens come in tiles, and zeros fill the last one.
template <int VALUES, typename T>
__global__ void __launch_bounds__(BLOCK) round_activations(uint8* dst, const T* src, int64 m, int64 k, int64 tile_tokens) {
    let_next_start();
    int64 rest = thread_number() / 32;
    const int token = split_off(rest, tile_tokens);
    const Rounded rounded = Rounded{dst, int(tile_tokens)}.after(rest);
    const int slab = split_off(rest, (k + SLAB - 1) / SLAB);
    const int64 row = rest * tile_tokens + token;
    wait_for_previous();
    Eighth<T> x;
    x.load(src + row * k, slab, row < m ? k : 0);
    x.template round_into<VALUES>(rounded, token);
}

INLINE int warp_number() { return in_all_lanes(threadIdx.y * (blockDim.x / 32) + threadIdx.x / 32); }
INLINE int warp_count() { return blockDim.y * (blockDim.x / 32); }

// The same by one block, for up to four tokens. A warp loads a few slabs before it rounds them, so their loads overlap.
template <int VALUES, typename T> INLINE void round_in_block(Rounded rounded, const T* src, int m, int k, int warp, int warps) {
    constexpr int IN_FLIGHT = 8 / sizeof(T);
    const int shift = rounded.tokens / 2, count = (k + SLAB - 1) / SLAB << shift;
#pragma unroll 1
    for (int first = warp; first < count; first += IN_FLIGHT * warps) {
        const auto slab = [&](int i) { return first + i * warps >> shift; };
        const auto token = [&](int i) { return first + i * warps & rounded.tokens - 1; };
        Eighth<T> x[IN_FLIGHT];
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i) x[i].load(src + min(token(i), m - 1) * k, slab(i), k);
#pragma unroll
        for (int i = 0; i < IN_FLIGHT; ++i)
            if (slab(i) * SLAB < k) x[i].template round_into<VALUES>(rounded.after(slab(i)), token(i));
    }
}

// Add up the totals of the warps that share (threadIdx.x / 32), through `spare` shared memory, and write them.
template <typename Totals, typename T>
INLINE void write_totals(T* dst, Totals totals, int tokens, int64 n, int64 top) {
#pragma unroll
    for (int piece = 0; piece < totals.PIECES; ++piece)
#pragma unroll
        for (int i = 0; i < 4; i += totals.SPREAD) {
            const int64 token = totals.token_of(piece, i), row = top + lane_number() / 4 + i / 2 * 8;
            if (token < tokens && row < n) dst[token * n + row] = convert<T>(totals.pieces[piece][i] * totals.UNIT);
        }
}

// A block takes TOKENS tokens, and 16 rows of the weight for each (threadIdx.x / 32). In each round a warp multiplies one slab,
// the next for each threadIdx.y, which it has streamed through STAGES buffers of its own.
//
// With four tokens `src` is floats, and the block rounds all of them first, since a kernel less matters more than the
// repeated work. With more, it comes from `round_activations` and passes through two buffers that the warps share.
//
// A weight that `is_settled` starts to load while the kernels before this one still run, a stage at a time: more loads
// at once would only queue, and hold up those of the other kernels.
template <typename FORMAT, int ALIGNMENT, int STAGES, int TOKENS>
__global__ void __launch_bounds__(32 * X_WARPS, 1) int8_product(
    void* dst, const void* src, const uint8* weight, int64 m, int64 n, int64 k, int64 precision, int64 is_settled) {
    let_next_start();
    MARK(7) MARK(0)
    using Weight = Slabs<FORMAT, ALIGNMENT>;
    constexpr bool ROUNDS_ITSELF = TOKENS < 8;
    constexpr int WARP_BYTES = STAGES * Weight::BYTES, SLAB_BYTES = TOKENS * ROUNDED_BYTES;
    extern __shared__ __align__(16) uint8 shared[];
    int64 rest = blockIdx.x;
    const int64 tile = ROUNDS_ITSELF ? 0 : split_off(rest, (m + TOKENS - 1) / TOKENS), top = (rest * (blockDim.x / 32) + in_all_lanes(threadIdx.x / 32)) * 16;
    const int place = in_all_lanes(threadIdx.y), warp = warp_number();
    const int slabs = (k + SLAB - 1) / SLAB, width = blockDim.y;
    const Weight rows(weight, top, n, k);
    uint8* const stages = shared + warp * WARP_BYTES;
    const auto fetch_weights = [&](int stage, int slab, bool paced = false) {
        if (slab < slabs) rows.fetch(stages + stage * Weight::BYTES, slab, paced);
        end_group_of_copies();
    };
    const Rounded x{shared + warp_count() * WARP_BYTES, ROUNDS_ITSELF ? int(m + (m == 3)) : TOKENS};
    const uint8* own_activations = static_cast<const uint8*>(src) + tile * slabs * SLAB_BYTES;
    asm("" : "+l"(own_activations));
    const auto fetch_activations = [&](int buffer, int first) {
        const uint8* from = own_activations + uint32(first * SLAB_BYTES);
        const uint32 to = shared_address(x.after(2 * place + buffer).start);
#pragma unroll 1
        for (uint32 at = threadIdx.x * 16; first < slabs && at < SLAB_BYTES; at += blockDim.x * 16) copy_async(to + at, from + at, true);
        end_group_of_copies();
    };

    if (!is_settled) wait_for_previous();
#pragma unroll 1
    for (int stage = 0; stage < STAGES - X_LATE; ++stage) {
#ifndef X_FINE
        if (is_settled) wait_for_copies<X_PACE>();
#endif
        fetch_weights(stage, place + stage * width, is_settled);
    }
#ifdef X_L2
    if (is_settled && lane_number() < 16) {
        if (X_L2 > 0) wait_for_copies<0>();
        const int from = (STAGES - X_LATE) * width + place * X_L2_SLABS, count = min(slabs - from, X_L2_SLABS);
        if (count > 0) prefetch(rows.source(lane_number(), from), count * Weight::ROW_BYTES);
    }
    __syncwarp();
#endif
    wait_for_previous();
    MARK(1)
    if constexpr (ROUNDS_ITSELF) as_floats(src, precision, [&](auto floats) { round_in_block<FORMAT::VALUES>(x, floats, m, k, warp, warp_count()); });
    else fetch_activations(0, place);
#ifdef X_XFIRST
    wait_for_copies<0>();
#endif
#pragma unroll 1
    for (int stage = STAGES - X_LATE; stage < STAGES; ++stage) fetch_weights(stage, place + stage * width);
    if constexpr (ROUNDS_ITSELF) __syncthreads();
    else if (X_LATE == 0) end_group_of_copies();
    MARK(2)

    Int8Totals<FORMAT, TOKENS> totals;
#pragma unroll 1
    for (int slab = place, stage = 0, buffer = 0; slab < slabs; slab += width, stage = stage + 1 < STAGES ? stage + 1 : 0, buffer ^= 1) {
        if constexpr (ROUNDS_ITSELF) {
            wait_for_copies<STAGES - 1>(), __syncwarp();
        } else {
            wait_for_copies<1>();
            if (blockDim.x > 32) asm volatile("bar.sync %0, %1;" ::"r"(1 + place), "r"(blockDim.x) : "memory");
            else __syncwarp();
            fetch_activations(buffer ^ 1, slab + width);
        }
        if (slab == 0) { MARK(3) }
#ifdef X_NOCOMPUTE
        if (slab < 0) {
#else
        {
#endif
            typename Weight::Block blocks[2] = {rows.staged(stages + stage * Weight::BYTES, lane_number() / 4, slab), rows.staged(stages + stage * Weight::BYTES, lane_number() / 4 + 8, slab)};
            totals.add_slab(blocks, x.after(ROUNDS_ITSELF ? slab : 2 * place + buffer));
        }
        __syncwarp();
        if (slab == 0) { MARK(4) }
#ifndef X_NOFETCH
        fetch_weights(stage, slab + STAGES * width);
#else
 end_group_of_copies();
#endif
    }
    MARK(5)

    static_assert(sizeof(totals) * 32 <= WARP_BYTES);
    const auto piece_of = [&](int warp, int piece) { return reinterpret_cast<float32*>(shared + warp * WARP_BYTES) + (piece * 32 + lane_number()) * 4; };
#pragma unroll
    for (int piece = 0; piece < totals.PIECES; ++piece)
        store_aligned(piece_of(warp, piece), Pack<float32>::from([&](int i) { return totals.pieces[piece][i]; }));
    __syncthreads();
    if (place > 0) return;
#pragma unroll 4
    for (int z = 1; z < width; ++z)
#pragma unroll
        for (int piece = 0; piece < totals.PIECES; ++piece) {
            const auto other = load_aligned<4>(piece_of(z * (blockDim.x / 32) + (threadIdx.x / 32), piece));
            for (int i = 0; i < 4; ++i) totals.pieces[piece][i] += other[i];
        }
    as_floats(dst, precision, [&](auto floats) { write_totals(floats + tile * TOKENS * n, totals, min(m - tile * TOKENS, int64(TOKENS)), n, top); });
    MARK(6)
}

#ifndef X_THREADS
#define X_THREADS 256
#endif

struct Stream {
    int64 row_quads, chunk_rows, stages, stage_bytes, early_window, late_window, rows_each;
};

template <typename FORMAT>
__global__ void __launch_bounds__(X_THREADS + 32, 1) one_token(
    void* dst, const void* src, const uint8* weight, int64 n, int64 k, int64 precision, int64 is_settled, Stream plan) {
    let_next_start();
#if __CUDA_ARCH__ >= 900
    MARK(7) MARK(0)
    constexpr int BYTES = SLAB / FORMAT::VALUES * FORMAT::BYTES, ALIGNMENT = BYTES % 16 ? BYTES & -BYTES : 16;
    extern __shared__ __align__(128) uint8 ring[];
    __shared__ uint64 barriers[2 * 16 + 1];
    const int warp = in_all_lanes(threadIdx.x / 32), warps = blockDim.x / 32 - 1, row_quads = plan.row_quads, stages = plan.stages;
    const int64 top = blockIdx.x * plan.rows_each;
    const int rows = min(n - top, plan.rows_each), chunk_rows = plan.chunk_rows, pitch = k / FORMAT::VALUES * FORMAT::BYTES;
    const uint8* const first_row = weight + top * pitch;
    const auto filled = [&](int stage) { return Barrier{shared_address(barriers + 2 * stage)}; };
    const auto emptied = [&](int stage) { return Barrier{shared_address(barriers + 2 * stage + 1)}; };
    const Barrier started{shared_address(barriers + 32)};
    if (threadIdx.x < 16) filled(threadIdx.x).open(1), emptied(threadIdx.x).open(warps);
    if (threadIdx.x == 16) started.open(1);
    __syncthreads();
    struct Turn {
        int stage = 0, round = 0;
        INLINE void advance(int stages) { if (++stage == stages) stage = 0, ++round; }
    };

    if (warp == warps) {
        if (lane_number() > 0) return;
        if (!is_settled) wait_for_previous();
        Turn next, oldest;
        for (int row = 0, in_flight = 0; row < rows; row += chunk_rows, ++in_flight, next.advance(stages)) {
            for (; in_flight >= (started.has_ended(0) ? plan.late_window : plan.early_window); --in_flight, oldest.advance(stages))
                filled(oldest.stage).wait(oldest.round);
            if (next.round) emptied(next.stage).wait(next.round - 1);
            const uint8* from = first_row + int64(row) * pitch;
            const uint32 lead = uint64(from) % 16;
            filled(next.stage).copy(shared_address(ring) + next.stage * plan.stage_bytes, from - lead, lead + min(chunk_rows, rows - row) * pitch + 15 & -16);
        }
        return;
    }

    const auto meet = [&] { asm volatile("bar.sync 1, %0;" ::"r"(32 * warps) : "memory"); };
    const Rounded x{ring + stages * plan.stage_bytes, 1};
    float32* const parts = reinterpret_cast<float32*>(x.after(k / SLAB).start);
    const int own_row = threadIdx.x / 4 / uint32(row_quads), wanted = threadIdx.x - own_row * 4 * row_quads, slab = min(wanted, int(k / SLAB) - 1);
    wait_for_previous();
    MARK(1)
    as_floats(src, precision, [&](auto floats) { round_in_block<FORMAT::VALUES>(x, floats, 1, k, warp, warps); });
    if (threadIdx.x == 0) started.arrive();
    meet();
    MARK(2)
    const Dots<FORMAT> dots(x.after(slab));
    const uint32 offset = min(own_row, chunk_rows - 1) * pitch + slab * BYTES;
    Turn turn;
#pragma unroll 1
    for (int row = 0; row < rows; row += chunk_rows, turn.advance(stages)) {
        const uint32 lead = uint32(uint64(first_row)) + row * pitch & 16 - ALIGNMENT;
        filled(turn.stage).wait(turn.round);
        if (row == 0) { MARK(3) }
        const float32 own = dots.with(ring + (turn.stage * uint32(plan.stage_bytes) + lead + offset));
        const float32 sum = merge_lanes(slab == wanted ? own : 0.0f, 4, Add{});
        if (lane_number() == 0) emptied(turn.stage).arrive();
        if (threadIdx.x % 4 == 0 && own_row < chunk_rows) parts[row * row_quads + threadIdx.x / 4] = sum;
        if (row == 0) { MARK(4) }
    }
    MARK(5)
    meet();
    as_floats(dst, precision, [&](auto floats) {
        for (int row = threadIdx.x; row < rows; row += 32 * warps) {
            float32 sum = 0;
#pragma unroll 4
            for (int i = 0; i < row_quads; ++i) sum += parts[row * row_quads + i];
            store_converted(floats + top + row, sum * FORMAT::UNIT);
        }
    });
    MARK(6)
#endif
}
