// Ids, starts and lengths whose dtype is chosen at run time, which saves a large kernel an instance for each.
#pragma once
#include "types.cuh"

// int64 or int32. There are none if `start` is null.
struct Integers {
    const void* start;
    int64 are_wide;

    INLINE explicit operator bool() const { return start; }
    INLINE int64 operator[](int64 i) const {
        return are_wide ? static_cast<const int64*>(start)[i] : static_cast<const int32*>(start)[i];
    }
    // The same in two steps, of which only the second waits for the load.
    INLINE uint2 words_of(int64 i) const {
        const uint32* words = static_cast<const uint32*>(start) + (i << are_wide);
        return {words[0], words[are_wide]};
    }
    INLINE int64 value_of(uint2 words) const {
        return are_wide ? int64(words.y) << 32 | words.x : int64(int32(words.x));
    }
    // While an earlier kernel may still write them. It leaves nothing stale in L1.
    INLINE int64 peek(int64 i) const {
        return are_wide ? __ldcv(static_cast<const int64*>(start) + i) : __ldcv(static_cast<const int32*>(start) + i);
    }
};
