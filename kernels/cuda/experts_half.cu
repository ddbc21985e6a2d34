// Products of tiles of pairs with their experts, on the tensor cores, for aligned rows of a half type.
#include "experts.cuh"
#include "pipes.cuh"
#include "result_rows.cuh"

// A group of four warps has 64 pairs. An item of work is a tile of pairs with a strip of its expert's rows. Items go in
// bands of BAND_TILES tiles, whose blocks run at the same time and so share the weight in L2.
constexpr int GROUP_THREADS = 128, DEPTH = 64, BAND_TILES = 8;

struct TiledExperts {
    void* dst;
    const void* src;
    int64 n, k;
    Experts experts;

    INLINE int strips(int columns) const { return (n + columns - 1) / columns; }

    // The item's pairs, and its first row of the weight. There are none past the last item.
    INLINE TileRows rows_of(uint32 item, int columns, int& top) const {
        const uint32 first = item / (BAND_TILES * strips(columns)) * BAND_TILES,
                     within = item - first * strips(columns);
        const int height = min(experts.tiles->count - int(first), BAND_TILES);
        if (height <= 0 || within >= height * strips(columns)) return {};
        return top = within / height * columns, experts.rows_of(first + within % height, 0, 0);
    }
};

#if __CUDA_ARCH__ >= 800

// How a group of warps brings a tile's rows of src. Those past the last are left as they are, and give no result.
template <typename T, int PAIRS> struct Gatherer {
    static constexpr int DOWN = GROUP_THREADS / 8;
    int rows[PAIRS / DOWN];

    INLINE Gatherer(const TileRows& tile) {
#pragma unroll
        for (int i = 0; i < PAIRS / DOWN; ++i)
            rows[i] = top() + i * DOWN < tile.count ? tile.of_src(top() + i * DOWN) : -1;
    }

    INLINE void fetch(Tile<T, PAIRS, DEPTH> tile, const TiledExperts& call, int first) const {
        const int column = threadIdx.x % 8 * 8, k = call.k;
        const T* const src = static_cast<const T*>(call.src) + min(first + column, k - 8);
#pragma unroll
        for (int i = 0; i < PAIRS / DOWN; ++i)
            if (rows[i] >= 0)
                copy_async(tile.address(top(), column) + i * DOWN * 128, src + int64(rows[i]) * k, first + column < k);
    }

    static INLINE int top() { return threadIdx.x % GROUP_THREADS / 8; }
};

// Writes the sums of the warp that has the pairs from `first` on.
template <typename T, int N>
INLINE void
write_pairs(const TiledExperts& call, const TileRows& tile, int first, int top, const float32 (&sums)[N][4]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
        const int pair = first + lane_number() / 4 + 8 * half;
        T* const row = static_cast<T*>(call.dst) + tile.of_dst(min(pair, tile.count - 1)) * call.n + top;
        write_row(row, pair < tile.count ? call.n - top : 0, sums, half, 1.0f);
    }
}

#endif

constexpr int WARPS_PAIRS = 64, WARPS_COLUMNS = 128, WARPS_STAGES = 3;

// From sm_80 on. A block takes one item, and each of its warps multiplies 16 of the pairs, while later stages load.
template <typename T>
__global__ void __launch_bounds__(GROUP_THREADS, 2)
    experts_by_warps(const T* weight, int64 row_stride, TiledExperts call) {
    follow_previous();
#if __CUDA_ARCH__ >= 800
    using Left = Tile<T, WARPS_PAIRS, DEPTH>;
    using Right = Tile<T, WARPS_COLUMNS, DEPTH>;
    extern __shared__ uint4 shared[];
    int top;
    const TileRows tile = call.rows_of(blockIdx.x, WARPS_COLUMNS, top);
    if (!tile.count) return;
    const Gatherer<T, WARPS_PAIRS> gatherer(tile);
    const int steps = (call.k + DEPTH - 1) / DEPTH;
    const auto left = [&](int step) {
        return Left{Left::first_in(shared).start + step % WARPS_STAGES * (Left::BYTES + Right::BYTES)};
    };
    weight += tile.weight_offset + top * row_stride;
    const auto fetch = [&](int step) {
        if (step < steps) {
            gatherer.fetch(left(step), call, step * DEPTH);
            Right{left(step).end()}.fetch(weight + step * DEPTH, row_stride, call.n - top, call.k - step * DEPTH);
        }
        end_group_of_copies();
    };
    for (int step = 0; step < WARPS_STAGES - 1; ++step) fetch(step);
    float32 sums[WARPS_COLUMNS / 8][4] = {};
    for (int step = 0; step < steps; ++step) {
        wait_for_tiles<WARPS_STAGES - 2>(), fetch(step + WARPS_STAGES - 1);
        if (threadIdx.x / 32 * 16 < tile.count) product_transposed(sums, left(step), 0, Right{left(step).end()}, true);
    }
    write_pairs<T>(call, tile, threadIdx.x / 32 * 16, top, sums);
#endif
}

constexpr int HOPPER_PAIRS = 128, HOPPER_COLUMNS = 256, HOPPER_STAGES = 4, HOPPER_GROUPS = 3;

struct HopperExperts {
    TensorMap weight;
    // Its experts' stride is 1 or 0, so that a weight's offset is its place in the map.
    TiledExperts product;
};

// By Hopper's warp-group products. Each processor has one block, which takes the next item that is free. The first
// group of warps gathers the pairs, and has the copy engine bring the weight. The other two multiply, unless they have
// no pairs, so that an expert's short last tile takes half the time.
template <typename T>
__global__ void __launch_bounds__(HOPPER_GROUPS* GROUP_THREADS, 1)
    experts_by_groups(const __grid_constant__ HopperExperts both) {
    let_next_start();
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    using Left = Tile<T, HOPPER_PAIRS, DEPTH>;
    using Right = Tile<T, HOPPER_COLUMNS, DEPTH>;
    extern __shared__ __align__(TILE_ALIGNMENT) uint8 shared[];
    __shared__ uint64 barriers[2 * HOPPER_STAGES];
    // Which item comes next. The first group writes that here along with the item's first stage.
    __shared__ struct {
        TileRows tile;
        int top;
    } orders[HOPPER_STAGES];
    __shared__ uint32 tickets[2];
    const TiledExperts& call = both.product;
    // A stage is as large as one tile with the rows of both.
    Pipe<Tile<T, HOPPER_PAIRS + HOPPER_COLUMNS, DEPTH>, HOPPER_STAGES> pipe{
        shared_address(shared), shared_address(barriers)};
    const auto left = [&] { return Left{pipe.tile().start}; };
    if (threadIdx.x == 0) pipe.open(HOPPER_PAIRS / 16, GROUP_THREADS + 1);
    __syncthreads(), wait_for_previous();
    const int warp = in_all_lanes(threadIdx.x / 32) - 4, k = call.k;
    if (warp < 0) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 72;");
        for (uint32 item = blockIdx.x, turn = 0;; item = tickets[turn++ % 2]) {
            int top = 0;
            const TileRows tile = call.rows_of(item, HOPPER_COLUMNS, top);
            if (threadIdx.x == 0) pipe.wait_for_room(), orders[pipe.stage()] = {tile, top};
            if (!tile.count) break;
            const Gatherer<T, HOPPER_PAIRS> gatherer(tile);
            for (int first = 0; first < k; first += DEPTH, ++pipe.done) {
                pipe.wait_for_room();
                if (threadIdx.x == 0) {
                    pipe.filled().arrive_with(Right::BYTES);
                    fetch_box(left().end(), pipe.filled(), both.weight, {first, top, int(tile.weight_offset), 0});
                }
                gatherer.fetch(left(), call, first), pipe.filled().arrive_after_copies();
            }
            if (threadIdx.x == 0) tickets[turn % 2] = gridDim.x + atomicAdd(call.experts.tiles->counter(), 1);
            meet_at_barrier(1, GROUP_THREADS);
        }
        // An empty stage brings the order that ends the work.
        pipe.wait_for_room(), pipe.filled().arrive();
        if (threadIdx.x == 0) pipe.filled().arrive();
        return end_group_of_copies(), wait_for_copies<0>();
    }
    asm volatile("setmaxnreg.inc.sync.aligned.u32 216;");
    while (true) {
        pipe.arrived();
        const auto [tile, top] = orders[pipe.stage()];
        if (!in_all_lanes(tile.count)) return;
        if (warp / 4 * 64 >= in_all_lanes(tile.count)) {
            for (int first = 0; first < k; first += DEPTH) pipe.arrived(), __syncwarp(), pipe.release();
            continue;
        }
        float32 sums[HOPPER_COLUMNS / 8][4];
        // A stage is released a step late, so that the next products start before these end.
        auto behind = pipe;
#pragma unroll 1
        for (int first = 0; first < k; first += DEPTH, ++pipe.done) {
            pipe.arrived();
            asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
            start_product_transposed(sums, left(), warp / 4 * 64, Right{left().end()}, first > 0);
            asm volatile("wgmma.wait_group.sync.aligned 1;" ::: "memory");
            if (first > 0) behind.release();
        }
        wait_for_products<0>(sums), behind.release();
        write_pairs<T>(call, tile, 16 * warp, top, sums);
    }
#endif
}
