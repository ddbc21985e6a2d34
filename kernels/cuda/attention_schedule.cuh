// Which block takes which tile of queries, and which tiles of keys those see.
#pragma once
#include "attention.cuh"

// The queries from `top` on of one head of a sequence. There is no work left if `top` is negative.
struct alignas(16) Work {
    int entry, head, top, first_query, queries, first_key, keys;

    INLINE Sequence sequence() const { return {entry, first_query, queries, first_key, keys}; }
};

// The heads of all entries form sections, whose keys and values fit in L2 together. Within a section the last queries
// come first, as with `causal` they take longest. The last section also has the heads that are left over.
//
// Packed sequences count as one entry, whose tiles are in a `list`.
struct Schedule {
    int* taken;
    const Listed* list;
    int64 tiles, all_heads, section_heads, sections;

    // A block's first item is its own number. If `taken` counts the later ones, it goes on with whichever is next. Else
    // the blocks are dealt items to and fro, which evens out a few rounds.
    INLINE uint32 item_after(uint32 item) const {
        return taken ? gridDim.x + atomicAdd(taken, 1) : (item / gridDim.x + 1) * 2 * gridDim.x - 1 - item;
    }

    template <int QUERIES> INLINE Work work_of(const Attention& a, uint32 item) const {
        const uint32 count = list ? list->length() : tiles;
        if (item >= count * uint32(all_heads)) return {0, 0, -1};
        const uint32 section = min(item / (uint32(section_heads) * count), uint32(sections) - 1);
        const uint32 first = section * uint32(section_heads), within = item - first * count;
        const uint32 heads = section + 1 < uint32(sections) ? uint32(section_heads) : uint32(all_heads) - first;
        const uint32 head = first + within % heads, number = within / heads;
        const Listed tile = list ? list[1 + number] : Listed{int(head / uint32(a.heads)), int(count - 1 - number) * QUERIES};
        const Sequence s = a.sequence(tile.entry);
        return {tile.entry, int(head % uint32(a.heads)), tile.top, int(s.first_query), int(s.queries), int(s.first_key), int(s.keys)};
    }
};

// Those from `first` to `end`, which is all that any of the queries sees. There is at least one tile. Pages are read
// in pieces of `piece_keys`, so there the first tile starts at a multiple of that.
template <int QUERIES, int KEYS> struct KeyTiles {
    int position, first, end, count;
    // The tiles whose keys are all seen by every query.
    int first_whole, whole;

    INLINE KeyTiles(const Attention& a, const Work& work, int piece_keys)
        : position(work.keys - work.queries + work.top) {
        first = max(position - int(a.behind), 0) & (a.pages ? -piece_keys : -1);
        end = min(position + min(work.queries - work.top, QUERIES) + int(a.ahead), work.keys);
        count = (max(end - first, 1) + KEYS - 1) / KEYS;
        first_whole = (max(low(a, 0, QUERIES - 1), 0) + KEYS - 1) / KEYS;
        whole = max(max(high(a, 0, 0), 0) / KEYS - first_whole, 0);
    }

    INLINE int start(int tile) const { return first + tile * KEYS; }

    // The keys that query `row` sees, counted from the tile's start.
    INLINE int low(const Attention& a, int tile, int row) const { return position + row - int(a.behind) - start(tile); }
    INLINE int high(const Attention& a, int tile, int row) const {
        return min(position + row + int(a.ahead) + 1, end) - start(tile);
    }
    INLINE bool is_all_seen(int tile) const { return uint32(tile - first_whole) < whole; }
};
