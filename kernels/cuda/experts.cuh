// Which expert and which rows a block of a product takes. A pair is a token with one of its experts: one id, and one
// row of dst.
#pragma once
#include "faults.cuh"
#include "grid.cuh"
#include "integers.cuh"

// `count` pairs that have one expert, from `first` on in the sorted order. The list's first entry is no tile: it holds
// the list's length, and a counter that starts at 0.
struct alignas(16) ExpertTile {
    int count, first, expert;

    INLINE int* counter() { return &first; }
};

// The rows of one tile. Without `pairs` they are adjacent.
struct TileRows {
    const int* pairs;
    int64 first, weight_offset;
    int count, pairs_per_row;

    INLINE int64 of_dst(int i) const { return pairs ? pairs[i] : first + i; }
    INLINE int64 of_src(int i) const { return pairs ? uint32(pairs[i]) / pairs_per_row : first + i; }
};

// A few pairs are taken one by one, by their `ids`. More are sorted into `tiles`. A plain product has neither.
struct Experts {
    Integers ids;
    int* order;
    ExpertTile* tiles;
    Fault* fault;
    int64 op, count, stride, pairs_per_row;

    INLINE bool is_expert(int64 id) const { return in_range(id, 0, count - 1, fault, op); }

    INLINE int64 weight_offset(int64 pair) const {
        const int64 id = ids[pair];
        return is_expert(id) ? id * stride : 0;
    }

    // The rows of a tile. A plain product cuts its `m` rows into tiles of `size`. A product with experts waits for the
    // sort, and a tile past the last has no rows.
    INLINE TileRows rows_of(int64 tile, int size, int64 m) const {
        if (!tiles) return {nullptr, tile * size, 0, int(min(m - tile * size, int64(size)))};
        wait_for_previous();
        if (tile >= tiles->count) return {};
        const ExpertTile own = tiles[1 + tile];
        return {order + own.first, 0, own.expert * stride, own.count, int(pairs_per_row)};
    }
};
