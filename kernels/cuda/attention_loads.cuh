// The copy engine brings tiles of queries, keys and values to shared memory, ahead of the warps that use them.
#pragma once
#include "attention_schedule.cuh"
#include "barriers.cuh"
#include "tiles.cuh"

// The driver's description of an operand, whose box is one slab of a tile. What lies outside the operand reads as 0.
struct alignas(64) TensorMap {
    uint64 opaque[16];
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Tiles that pass through STAGES places. Each thread has its own copy, and counts the tiles that it is done with.
template <typename TILE, int STAGES> struct Pipe {
    static constexpr int BYTES = STAGES * TILE::BYTES;
    uint32 start, barriers, done = 0;

    INLINE uint32 stage() const { return done % STAGES; }
    INLINE TILE tile() const { return {start + stage() * TILE::BYTES}; }
    INLINE Barrier filled() const { return {barriers + stage() * 16}; }
    INLINE Barrier emptied() const { return {barriers + stage() * 16 + 8}; }

    INLINE void open(int reading_warps) const {
        for (uint32 at = barriers; at < barriers + STAGES * 16; at += 16)
            Barrier{at}.open(1), Barrier{at + 8}.open(reading_warps);
    }

    // By the loading thread. The round before the first counts as ended.
    INLINE void wait_for_room() const { emptied().wait(done / STAGES + 1); }

    // Once there is room. A map leaves out an axis whose stride is 0.
    INLINE void fetch(const TensorMap& map, const Strides& strides, int entry, int head, int row) {
        filled().arrive_with(TILE::BYTES);
#pragma unroll
        for (int slab = 0; slab < TILE::SLABS; ++slab)
            asm volatile("cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
                         " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(tile().start + slab * TILE::SLAB_BYTES),
                         "l"(&map), "r"(64 * slab), "r"(row), "r"(strides.head ? head : 0),
                         "r"(strides.batch ? entry : 0), "r"(filled().address)
                         : "memory");
        ++done;
    }

    // By each reading warp.
    INLINE TILE arrived() const { return filled().wait(done / STAGES), tile(); }
    INLINE void release() {
        if (lane_number() == 0) emptied().arrive();
        ++done;
    }
};

// Each tile of queries comes with its `Work`. There are two places for them if `BYTES` of shared memory allow.
template <typename T, int QUERIES, int KEYS, int D, int BYTES> struct Loads {
    using Queries = Tile<T, QUERIES, D>;
    using Keys = Pipe<Tile<T, KEYS, D>, 2>;
    static constexpr int QUERY_STAGES = (BYTES - 2 * Keys::BYTES) / Queries::BYTES > 1 ? 2 : 1;
    static_assert(2 * Keys::BYTES + Queries::BYTES <= BYTES);
    Keys keys, values;
    Pipe<Queries, QUERY_STAGES> queries;
    Work* works;

    // By the whole block.
    INLINE Loads(uint32 start, int reading_warps) {
        __shared__ uint64 barriers[3][4];
        __shared__ Work of_stage[QUERY_STAGES];
        keys = {start, shared_address(barriers[0])}, values = {start + Keys::BYTES, shared_address(barriers[1])};
        queries = {start + 2 * Keys::BYTES, shared_address(barriers[2])}, works = of_stage;
        if (threadIdx.x == 0) keys.open(reading_warps), values.open(reading_warps), queries.open(reading_warps);
        __syncthreads();
    }

    // By one thread, in the order in which the places become free.
    INLINE void fetch_all(
        const Attention& a, const Schedule& schedule, const TensorMap& q, const TensorMap& k, const TensorMap& v) {
        for (uint32 item = blockIdx.x;;) {
            const Work work = schedule.work_of<QUERIES>(a, item);
            const KeyTiles<QUERIES, KEYS> tiles(a, work);
            const int kv_head = uint32(work.head) / uint32(a.ratio);
            const auto fetch = [&](Keys& pipe, const TensorMap& map, const Strides& strides, int tile) {
                pipe.wait_for_room(), pipe.fetch(map, strides, work.entry, kv_head, tiles.start(tile));
            };
            if (work.top >= 0) fetch(keys, k, a.k, 0);
            queries.wait_for_room(), works[queries.stage()] = work;
            if (work.top < 0) return queries.filled().arrive();
            queries.fetch(q, a.q, work.entry, work.head, work.top);
            for (int tile = 1; tile < tiles.count; ++tile) fetch(keys, k, a.k, tile), fetch(values, v, a.v, tile - 1);
            fetch(values, v, a.v, tiles.count - 1);
            item = schedule.item_after(item);
        }
    }

    // By each reading warp. Only the lane that will release the place reads it.
    INLINE Work next_work() const {
        queries.arrived();
        const Work work = lane_number() ? Work{} : works[queries.stage()];
        return {in_all_lanes(work.entry), in_all_lanes(work.head), in_all_lanes(work.top), in_all_lanes(work.used)};
    }
};

#endif
