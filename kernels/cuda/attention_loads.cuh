// The copy engine brings tiles of queries, keys and values to shared memory, ahead of the warps that use them.
#pragma once
#include "attention_schedule.cuh"
#include "pipes.cuh"

// The copy engine reads a box from a tensor map, and fills what lies outside the map with 0. The rows past a sequence's
// end need that: they may hold NaN, which a weight of 0 does not hide.
//
// So each map is only as high as its box, and a fetch shifts the box to push those rows out of it. Two more axes, with
// strides of 16 bytes and of 2**34, then move the map to any address, as their sum wraps at 2**64.
constexpr int OFFSET_BITS = 30;

struct HopperAttention {
    TensorMap q, k, v;
    void* dst;
    // The rows in a box of k and of v.
    int64 piece_keys;
    Attention a;
    Schedule schedule;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Fetches a box of `rows` into each slab of a tile: `count` rows from element `start` of the operand on, then zeros.
template <typename TILE>
INLINE void fetch_piece(TILE to, Barrier filled, const TensorMap& map, int64 start, int64 pitch, int rows, int count) {
    // Even a box that lies wholly outside must be near a valid address.
    const int row = count ? rows - count : -rows;
    const uint64 packs = count ? uint64(2 * (start - row * pitch)) / 16 : 0;
#pragma unroll
    for (int slab = 0; slab < TILE::SLABS; ++slab)
        fetch_box(
            to.start + slab * TILE::SLAB_BYTES, filled, map,
            {64 * slab, row, int(packs % (1 << OFFSET_BITS)), int(packs >> OFFSET_BITS)});
}

// One warp finds the next `Work` and brings its queries, one brings the keys and one the values. There are two places
// for queries if `BYTES` of shared memory allow.
template <typename T, int QUERIES, int KEYS, int D, int BYTES> struct Loads {
    using Queries = Tile<T, QUERIES, D>;
    using Keys = Pipe<Tile<T, KEYS, D>, 2>;
    static constexpr int QUERY_STAGES = (BYTES - 2 * Keys::BYTES) / Queries::BYTES > 1 ? 2 : 1;
    static_assert(2 * Keys::BYTES + Queries::BYTES <= BYTES);
    Keys keys, values;
    Pipe<Queries, QUERY_STAGES> queries;
    // A pipe without tiles. Its barriers hand the last entry of `works` to the other two loading warps.
    Pipe<Queries, 1> orders;
    Work* works;

    // By the whole block.
    INLINE Loads(uint32 start, int reading_warps) {
        __shared__ uint64 barriers[4][4];
        __shared__ Work of_stage[QUERY_STAGES + 1];
        keys = {start, shared_address(barriers[0])}, values = {start + Keys::BYTES, shared_address(barriers[1])};
        queries = {start + 2 * Keys::BYTES, shared_address(barriers[2])}, works = of_stage;
        orders = {0, shared_address(barriers[3])};
        if (threadIdx.x == 0)
            keys.open(reading_warps), values.open(reading_warps), queries.open(reading_warps), orders.open(2);
        __syncthreads();
    }

    // By one thread.
    INLINE void fetch_queries(const HopperAttention& call) {
        const Attention& a = call.a;
        for (uint32 item = blockIdx.x;; item = call.schedule.item_after(item)) {
            const Work work = call.schedule.work_of<QUERIES, KEYS>(a, item, call.piece_keys);
            works[QUERY_STAGES] = work, orders.filled().arrive(), ++orders.done;
            queries.wait_for_room(), works[queries.stage()] = work;
            if (!work.tiles) return queries.filled().arrive();
            const int64 start = Place{work.entry, work.first_query + work.top}.in(a.q) + work.head * a.q.head;
            queries.filled().arrive_with(Queries::BYTES);
            fetch_piece(queries.tile(), queries.filled(), call.q, start, a.q.row, QUERIES, work.queries);
            ++queries.done, orders.wait_for_room();
        }
    }

    // By one warp, with a lane for each piece of a tile.
    INLINE void fetch_keys(const HopperAttention& call, Keys pipe, const TensorMap& map, const Strides& of) {
        const Attention& a = call.a;
        const int rows = call.piece_keys, own_row = lane_number() * rows;
        for (Work work; (work = next_from(orders, works + QUERY_STAGES)).tiles;) {
            const Sequence sequence{work.entry, 0, 0, work.first_key};
            const int64 head = uint32(work.head) / uint32(a.ratio) * of.head;
            for (int tile = 0; tile < work.tiles; ++tile, ++pipe.done) {
                // Lets the next work be chosen: early enough to hide that, but late enough that the blocks end evenly.
                if (tile == max(work.tiles - 2, 0)) orders.release();
                const int key = work.first + tile * KEYS + own_row,
                          count = own_row < KEYS ? min(max(work.end - key, 0), rows) : 0;
                const int64 start = count ? a.place_of(sequence, key).in(of) + head : 0;
                pipe.wait_for_room(), __syncwarp();
                if (lane_number() == 0) pipe.filled().arrive_with(pipe.tile().BYTES);
                if (own_row < KEYS)
                    fetch_piece(
                        Tile<T, KEYS, D>{pipe.tile().start + own_row * 128}, pipe.filled(), map, start, of.row, rows,
                        count);
            }
        }
    }

    // By each reading warp.
    INLINE Work next_work() const { return next_from(queries, works + queries.stage()); }

  private:
    template <typename P> static INLINE Work next_from(const P& pipe, const Work* place) {
        pipe.arrived();
        // Only the lane that will release the place reads it.
        int words[sizeof(Work) / 4] = {};
        if (lane_number() == 0) memcpy(words, place, sizeof(Work));
#pragma unroll
        for (int& word : words) word = in_all_lanes(word);
        Work work;
        return memcpy(&work, words, sizeof(Work)), work;
    }
};

#endif
