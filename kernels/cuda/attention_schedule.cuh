// Which block takes which tile of queries, and which tiles of keys those see.
#pragma once
#include "attention.cuh"

// The queries from `top` on of one head, whose entry has `used` keys. There is no work left if `top` is negative.
struct alignas(16) Work {
    int entry, head, top, used;
};

// The heads of all entries form sections, whose keys and values fit in L2 together. Within a section the last queries
// come first, as with `causal` they take longest. The last section also has the heads that are left over.
struct Schedule {
    uint32* taken;
    int64 items, tiles, all_heads, section_heads, sections;

    // A block's first item is its own number. If `taken` counts the later ones, it goes on with whichever is next. Else
    // the blocks are dealt items to and fro, which evens out a few rounds.
    INLINE uint32 item_after(uint32 item) const {
        return taken ? gridDim.x + atomicAdd(taken, 1) : (item / gridDim.x + 1) * 2 * gridDim.x - 1 - item;
    }

    template <int QUERIES> INLINE Work work_of(const Attention& a, uint32 item) const {
        if (item >= uint32(items)) return {0, 0, -1, 0};
        const uint32 section = min(item / uint32(section_heads * tiles), uint32(sections) - 1);
        const uint32 first = section * uint32(section_heads), within = item - first * uint32(tiles);
        const uint32 heads = section + 1 < uint32(sections) ? uint32(section_heads) : uint32(all_heads) - first;
        const uint32 head = first + within % heads, entry = head / uint32(a.heads);
        const int top = (uint32(tiles) - 1 - within / heads) * QUERIES;
        return {int(entry), int(head % uint32(a.heads)), top, int(a.keys_in_use(entry))};
    }
};

// There is at least one tile. The last one moves back to end with the keys in use, because those past them may hold
// NaN, which a weight of 0 does not hide. So it may start before key 0, and repeat keys of the tile before it.
template <int QUERIES, int KEYS> struct KeyTiles {
    int count, last_start, seen_by_first;

    INLINE KeyTiles(const Attention& a, const Work& work)
        : last_start(work.used - KEYS), seen_by_first(a.seen(work.used, work.top)) {
        const int end = a.seen(work.used, min(work.top + QUERIES, int(a.queries)) - 1);
        count = (max(end, 1) + KEYS - 1) / KEYS;
    }

    INLINE int start(int tile) const { return min(tile * KEYS, last_start); }
    INLINE int repeated(int tile) const { return tile * KEYS - start(tile); }
    INLINE bool is_all_seen(int tile) const { return (tile + 1) * KEYS <= seen_by_first; }
};
