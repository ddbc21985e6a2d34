// What the attention kernels share. None stores the scores: each query keeps its largest score so far, and its sums are
// scaled down whenever that grows.
#pragma once
#include "faults.cuh"
#include "grid.cuh"
#include "merges.cuh"
#include "packs.cuh"

constexpr int THREADS = 128;

struct Attention {
    float64 scale;
    const void* mask;
    const int64* lengths;
    Fault* fault;
    int64 op, mask_itemsize, heads, ratio, queries, keys, dim, value_dim, causal, merges_heads;
    Strides q, k, v, of_mask;

    INLINE int64 length(int64 entry) const { return lengths ? lengths[entry] : keys; }
    INLINE int64 checked(int64 length) const { return in_range(length, 0, keys, fault, op) ? length : 0; }
    INLINE int64 keys_in_use(int64 entry) const { return checked(length(entry)); }

    // What `keys_in_use` will be, unless a kernel that still runs changes it.
    INLINE int64 likely_keys(int64 entry) const {
        return lengths ? min(max(__ldcv(lengths + entry), 0ll), keys) : keys;
    }

    // Which of the result's rows a query writes.
    INLINE int64 result_row(int64 entry, int64 head, int64 query) const {
        return merges_heads ? (entry * queries + query) * heads + head : (entry * heads + head) * queries + query;
    }

    // How many keys a query sees.
    INLINE int64 seen(int64 used, int64 query) const { return causal ? used - (queries - 1 - query) : used; }

    // If there is a mask, apply(mask) with a pointer to its own type. So a loop over scores asks for that type only
    // once.
    template <typename T, typename F> INLINE void with_mask(F apply) const {
        if (!mask) return;
        if (mask_itemsize == 1) apply(static_cast<const uint8*>(mask));
        else if (is_half<T> && mask_itemsize == 4) apply(static_cast<const Compute<T>*>(mask));
        else apply(static_cast<const T*>(mask));
    }
};

template <typename C> INLINE C masked(C score, uint8 is_kept) { return is_kept ? score : lowest<C>(); }
template <typename C, typename M> INLINE C masked(C score, M bias) { return score + widen(bias); }

template <typename C> INLINE C normalised(C sum, C total) { return total == 0 ? C(0) : sum / total; }

// The share of one block in the kernels that split the keys: ROWS queries that have one key head, and a part of the
// keys.
template <int ROWS> struct Share {
    int64 entry, part, top, kv_head, rows;

    INLINE Share(const Attention& a, int64 first_block, int64 parts)
        : entry(first_block + blockIdx.x), rows(a.ratio * a.queries) {
        // The last queries see the most keys, so they start first.
        const int64 tiles = (rows + ROWS - 1) / ROWS;
        part = split_off(entry, parts), top = (tiles - 1 - split_off(entry, tiles)) * ROWS;
        kv_head = split_off(entry, a.heads / a.ratio);
    }

    // Where query r's row starts in an operand. Rows past the last repeat it.
    INLINE int64 row_in(const Attention& a, const Strides& of, int r, int64& step) const {
        int64 head = min(top + r, rows - 1);
        step = split_off(head, a.queries);
        return entry * of.batch + (kv_head * a.ratio + head) * of.head + step * of.row;
    }

    // Query r's row in the result. Unless the heads are merged, a head's rows run on into the next one's.
    INLINE int64 result_row(const Attention& a, int r) const {
        int64 head = top + r;
        if (!a.merges_heads) return a.result_row(entry, kv_head * a.ratio, head);
        const int64 query = split_off(head, a.queries);
        return a.result_row(entry, kv_head * a.ratio + head, query);
    }

    // Merge what `groups` groups of threads found, and write the result, or with several parts this one's state.
    template <typename T, typename C>
    INLINE void deliver(
        const Attention& a, T* dst, C* partial, int64 parts, int groups, int width, const C* peaks, const C* totals,
        const C* sums) const {
        for (int at = threadIdx.y * blockDim.x + threadIdx.x; at < ROWS * width; at += blockDim.x * blockDim.y) {
            const int r = at / width, column = at % width;
            if (top + r >= rows || column >= a.value_dim) continue;
            C peak = lowest<C>(), sum = 0, total = 0;
            for (int y = r * groups; y < (r + 1) * groups; ++y) peak = fmax(peak, peaks[y]);
            for (int y = r * groups; y < (r + 1) * groups; ++y) {
                const C shrink = fast_exp(peaks[y] - shift_for(peak));
                sum += shrink * sums[y * width + column], total += shrink * totals[y];
            }
            const int64 row = result_row(a, r);
            if (parts == 1) {
                dst[row * a.value_dim + column] = convert<T>(normalised(sum, total));
            } else {
                C* state = partial + (row * parts + part) * (a.value_dim + 2);
                state[2 + column] = sum;
                if (column == 0) state[0] = peak, state[1] = total;
            }
        }
    }
};
