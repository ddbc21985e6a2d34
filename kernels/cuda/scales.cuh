// The scales of a weight, each for a block of its rows and columns.
#pragma once
#include "grid.cuh"

// Scales are few, so kernels choose their dtype at run time, by its bits of `precision`. Without `values`, all are 1.
struct Scales {
    const void* values;
    int64 precision, block_rows, block_cols, across;

    // Entry `block` after each of `firsts`. With one choice of the dtype for all, their loads overlap.
    template <int N, typename I> INLINE void load(float32 (&found)[N], const I (&firsts)[N], I block) const {
        const auto load_from = [&](const auto* entries) {
#pragma unroll
            for (int i = 0; i < N; ++i) found[i] = values ? widen(entries[firsts[i] + block]) : 1;
        };
        as_floats(values, precision, load_from);
    }

    INLINE float32 entry(int64 at) const {
        float32 found[1];
        load(found, {at}, 0ll);
        return found[0];
    }

    // The first of the `across` entries for a row of the weight.
    INLINE int64 first_of(int64 row) const { return split_off(row, block_rows), row * across; }
    INLINE int64 block_of(int64 column) const { return split_off(column, block_cols), column; }
    INLINE float32 at(int64 row, int64 column) const { return entry(first_of(row) + block_of(column)); }
};
