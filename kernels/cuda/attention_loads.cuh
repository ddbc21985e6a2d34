// The copy engine brings tiles of queries, keys and values to shared memory, ahead of the warps that use them.
#pragma once
#include "attention_schedule.cuh"
#include "pipes.cuh"

// A map's box is one slab of a piece of a tile.
//
// Rows past a sequence's end must read as 0 too, because they may hold NaN, which a weight of 0 does not hide. So the
// rows have two axes with the same stride: one as long as the box, which starts a box before the operand, and one that
// shifts it. A box that is shifted to a sequence's end, and moved along the first axis, has only the rest outside.
struct HopperAttention {
    TensorMap q, k, v;
    void* dst;
    // The rows in a box of k and of v.
    int64 piece_keys;
    Attention a;
    Schedule schedule;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// By the loading warp, once there is room. Each of the first lanes brings a piece of `rows`: `count` of them from its
// `place`, and then zeros. A map leaves out an axis whose stride is 0.
template <typename TILE, int STAGES>
INLINE void fetch_pieces(Pipe<TILE, STAGES>& pipe, const TensorMap& map, const Strides& strides, int head, Place place, int rows, int count) {
    const uint32 offset = lane_number() * rows * 128;
    // The first lane could otherwise end the round while another still waits for the one before.
    __syncwarp();
    if (lane_number() == 0) pipe.filled().arrive_with(TILE::BYTES);
#pragma unroll
    for (int slab = 0; slab < TILE::SLABS && offset < TILE::SLAB_BYTES; ++slab)
        fetch_box(
            pipe.tile().start + slab * TILE::SLAB_BYTES + offset, pipe.filled(), map,
            {64 * slab, rows - count, int(place.row) + count, strides.head ? head : 0, strides.batch ? int(place.outer) : 0});
    ++pipe.done;
}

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

    // By one warp, in the order in which the places become free.
    INLINE void fetch_all(const HopperAttention& call) {
        const Attention& a = call.a;
        const int rows = call.piece_keys, own_row = lane_number() * rows;
        for (uint32 item = blockIdx.x;;) {
            const Work work = call.schedule.work_of<QUERIES>(a, item);
            const KeyTiles<QUERIES, KEYS> tiles(a, work, rows);
            const int kv_head = uint32(work.head) / uint32(a.ratio);
            // A tile's values come after the next tile's keys.
            Place places[2];
            int counts[2];
            const auto fetch_keys = [&](int tile) {
                const int key = tiles.start(tile) + own_row;
                counts[0] = own_row < KEYS ? min(max(tiles.end - key, 0), rows) : 0;
                places[0] = counts[0] ? a.place_of(work.sequence(), key) : Place{};
                keys.wait_for_room(), fetch_pieces(keys, call.k, a.k, kv_head, places[0], rows, counts[0]);
            };
            if (work.top >= 0) fetch_keys(0);
            queries.wait_for_room();
            if (lane_number() == 0) works[queries.stage()] = work;
            if (work.top < 0) return lane_number() ? void() : queries.filled().arrive();
            const Place place{work.entry, work.first_query + work.top};
            fetch_pieces(queries, call.q, a.q, work.head, place, QUERIES, min(work.queries - work.top, QUERIES));
            for (int tile = 1; tile <= tiles.count; ++tile) {
                places[1] = places[0], counts[1] = counts[0];
                if (tile < tiles.count) fetch_keys(tile);
                values.wait_for_room(), fetch_pieces(values, call.v, a.v, kv_head, places[1], rows, counts[1]);
            }
            item = call.schedule.item_after(item);
        }
    }

    // By each reading warp. Only the lane that will release the place reads it.
    INLINE Work next_work() const {
        queries.arrived();
        const Work w = lane_number() ? Work{} : works[queries.stage()];
        return {in_all_lanes(w.entry), in_all_lanes(w.head), in_all_lanes(w.top), in_all_lanes(w.first_query),
                in_all_lanes(w.queries), 0, in_all_lanes(w.keys)};
    }
};

#endif
