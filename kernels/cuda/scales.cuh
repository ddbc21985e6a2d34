// The scales of a weight, each for a block of its rows and columns.
#pragma once
#include "grid.cuh"

// They are few, so their dtype is asked for at run time, by its bits of precision. Without `values` all are 1.
struct Scales {
    const void* values;
    int64 precision, block_rows, block_cols, across;

    INLINE float32 entry(int64 at) const {
        if (!values) return 1;
        if (precision == 24) return static_cast<const float32*>(values)[at];
        if (precision == 8) return widen(static_cast<const bfloat16*>(values)[at]);
        if (precision == 11) return widen(static_cast<const float16*>(values)[at]);
        return static_cast<const float64*>(values)[at];
    }

    // The first of the `across` entries for a row of the weight.
    INLINE int64 first_of(int64 row) const { return split_off(row, block_rows), row * across; }
    INLINE int64 block_of(int64 column) const { return split_off(column, block_cols), column; }
    INLINE float32 at(int64 row, int64 column) const { return entry(first_of(row) + block_of(column)); }
};
