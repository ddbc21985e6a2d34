// Which block takes which tile of queries, and which tiles of keys those see.
#pragma once
#include "attention.cuh"

// One item of work: a tile of one head's queries from `top` on, and the `tiles` of keys from `first` to `end` that they
// see. No tiles means that no work is left. The loading thread works all of this out, so that the multiplying warps
// need not.
struct alignas(16) Work {
    int tiles;
    // Some query must not see the early keys of the tiles before `first_whole`, or the late ones from `first_cut` on.
    int first_whole, first_cut;
    int queries, first, end;
    // The first query sees those of the keys from `low` to before `high` that exist.
    int low, high;
    int64 result_row;
    int entry, head, top, first_query, first_key;
};

// The heads of all entries form sections, whose keys and values fit in L2 together. Within a section the last queries
// come first, as with `causal` they take longest. The last section also has the heads that are left over.
//
// Packed sequences count as one entry, whose tiles are in a `list`.
struct Schedule {
    int* taken;
    const Listed* list;
    int64 tiles, all_heads, section_heads, sections;

    // A block's first item is its own number. With the counter `taken`, it then takes the next free item. Without it,
    // the items are dealt forwards and backwards in turn, which evens out a few rounds.
    INLINE uint32 item_after(uint32 item) const {
        return taken ? gridDim.x + atomicAdd(taken, 1) : (item / gridDim.x + 1) * 2 * gridDim.x - 1 - item;
    }

    // Pages are read in pieces of `piece_keys`, so there the first tile starts at a multiple of that.
    template <int QUERIES, int KEYS> INLINE Work work_of(const Attention& a, uint32 item, int piece_keys) const {
        const uint32 count = list ? list->length() : tiles;
        if (item >= count * uint32(all_heads)) return {};
        const uint32 section = min(item / (uint32(section_heads) * count), uint32(sections) - 1);
        const uint32 first = section * uint32(section_heads), within = item - first * count;
        const uint32 heads = section + 1 < uint32(sections) ? uint32(section_heads) : uint32(all_heads) - first;
        const uint32 among_all = first + within % heads, number = within / heads, entry = among_all / uint32(a.heads());
        const int head = among_all - entry * uint32(a.heads());
        const Listed tile = list ? list[1 + number] : Listed{int(entry), int(count - 1 - number) * QUERIES};
        const Sequence s = a.sequence(tile.entry);
        const int queries = min(int(s.queries) - tile.top, QUERIES), position = s.position(tile.top);
        const int low = position - int(a.behind), high = position + int(a.ahead) + 1;
        const int start = max(low, 0) & (a.pages ? -piece_keys : -1), end = min(high + queries - 1, int(s.keys));
        return {
            (max(end - start, 1) + KEYS - 1) / KEYS,
            (max(low + queries - 1 - start, 0) + KEYS - 1) / KEYS,
            max(min(high, end) - start, 0) / KEYS,
            queries,
            start,
            end,
            low,
            high,
            a.result_row(tile.entry, head, s.first_query + tile.top),
            tile.entry,
            head,
            tile.top,
            int(s.first_query),
            int(s.first_key)};
    }
};
