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
    // While an earlier kernel may still write them. It leaves nothing stale in L1.
    INLINE int64 peek(int64 i) const {
        return are_wide ? __ldcv(static_cast<const int64*>(start) + i) : __ldcv(static_cast<const int32*>(start) + i);
    }
};
