// What the attention kernels share. None stores the scores: each query keeps its largest score so far, and its sums are
// scaled down whenever that grows.
#pragma once
#include "faults.cuh"
#include "grid.cuh"
#include "integers.cuh"
#include "merges.cuh"
#include "packs.cuh"

// A piece is PIECE_KEYS keys that start at a multiple of that number. It always lies within one page.
constexpr int THREADS = 128, PIECE_KEYS = 16;

// A batch entry, or one of the sequences that are packed or paged.
struct Sequence {
    int64 entry, first_query, queries, first_key, keys;

    INLINE int64 position(int64 query) const { return keys - queries + query; }
};

// Where a key and its value lie. `outer` is the batch entry or the page.
struct Place {
    int64 outer, row;

    INLINE int64 in(const Strides& of) const { return outer * of.batch + row * of.row; }
};

// One logit for each head, of T or wider.
struct Sinks {
    const void* logits;
    int64 itemsize;

    // A sink far above the peak makes the total infinite, and so the result 0.
    template <typename T, typename C> INLINE C added_to(C total, C peak, int64 head) const {
        if (!logits) return total;
        const C sink =
            itemsize > sizeof(T) ? static_cast<const C*>(logits)[head] : widen(static_cast<const T*>(logits)[head]);
        return total + fast_exp(sink - shift_for(peak));
    }
};

// The sizes and options of one call. Packed sequences all lie in one batch entry, so their batch stride is 0.
// The members that a plain batch needs come first: each further cache line of arguments delays a small kernel.
struct Attention {
    // With a cap, the scale has been divided by it.
    float64 scale;
    int64 kv_heads, ratio, queries, keys, dim, value_dim;
    // How many keys a query sees after its position, and before it.
    int64 ahead, behind;
    // The result's strides count whole rows.
    Strides q, k, v, of_result;
    Integers lengths;
    Fault* fault;
    Sinks sinks;
    const void* mask;
    Strides of_mask;
    float64 softcap;
    int64 op, mask_itemsize, is_capped, sequences, most_pages, page_count;
    Integers q_starts, kv_starts, pages;
    Divisor page_size;

    INLINE int64 heads() const { return kv_heads * ratio; }

    // A copy without the cap and the sinks, so that the compiler drops their code.
    INLINE Attention without_extras() const {
        Attention plain = *this;
        return plain.is_capped = false, plain.sinks = {}, plain;
    }

    INLINE int64 checked(int64 length) const { return in_range(length, 0, keys, fault, op) ? length : 0; }

    // A batch entry's length, read early. A kernel that still runs may yet change it.
    INLINE int64 likely_keys(int64 entry) const { return lengths ? min(max(lengths.peek(entry), 0ll), keys) : keys; }

    // Bad starts or a bad length are reported, and the sequence then has no queries or no keys.
    INLINE Sequence sequence(int64 entry) const {
        const int64 top = q_starts ? q_starts[entry] : 0, bottom = q_starts ? q_starts[entry + 1] : queries;
        const int64 first = kv_starts ? kv_starts[entry] : 0;
        const int64 end = kv_starts ? kv_starts[entry + 1] : lengths ? lengths[entry] : keys;
        const bool has_queries = is_span(top, bottom, queries, op + 1);
        const bool has_keys = is_span(first, end, keys, kv_starts ? op + 2 : op);
        return {
            entry, has_queries ? top : 0, has_queries ? bottom - top : 0, has_keys ? first : 0,
            has_keys ? end - first : 0};
    }

    // The keys that a query at this position sees. Paged ones are read from the start of a piece.
    INLINE int64 first_seen(int64 position) const { return max(position - behind, 0ll); }
    INLINE int64 first_read(int64 position) const { return first_seen(position) & -PIECE_KEYS; }
    INLINE int64 end_of_seen(const Sequence& s, int64 position) const { return min(position + ahead + 1, s.keys); }

    // The batch entry or page of a key that exists. It is a step apart from `place_in`, so that a loop can load the
    // page's number a turn ahead.
    INLINE int64 outer_of(const Sequence& s, int64 key) const {
        if (!pages) return s.entry;
        uint32 number = key;
        return page_size.split_off(number), pages[s.entry * most_pages + number];
    }
    INLINE Place place_in(const Sequence& s, int64 outer, int64 key) const {
        if (!pages) return {outer, s.first_key + key};
        uint32 number = key;
        return {in_range(outer, 0, page_count - 1, fault, op + 3) ? outer : 0, page_size.split_off(number)};
    }
    INLINE Place place_of(const Sequence& s, int64 key) const { return place_in(s, outer_of(s, key), key); }

    // Which of the result's rows a query writes, counted among all packed queries.
    INLINE int64 result_row(int64 entry, int64 head, int64 query) const {
        return entry * of_result.batch + head * of_result.head + query * of_result.row;
    }

    // The soft cap, of a score that has been scaled.
    template <typename C> INLINE C capped(C score) const { return C(softcap) * tanh(score); }

    // If there is a mask, calls apply(mask) with a pointer of its real type. A loop within `apply` then need not test
    // the type for each score.
    template <typename T, typename F> INLINE void with_mask(F apply) const {
        if (!mask) return;
        if (mask_itemsize == 1) apply(static_cast<const uint8*>(mask));
        else if (is_half<T> && mask_itemsize == 4) apply(static_cast<const Compute<T>*>(mask));
        else apply(static_cast<const T*>(mask));
    }

    INLINE bool is_span(int64 start, int64 stop, int64 most, int64 code) const {
        return in_range(start, 0, most, fault, code) && in_range(stop, start, most, fault, code);
    }
};

// A tile of one packed sequence's queries. A list of them starts with its length, and a counter that is 0.
struct alignas(8) Listed {
    int entry, top;

    INLINE int length() const { return entry; }
};

template <typename C> INLINE C masked(C score, uint8 is_kept) { return is_kept ? score : lowest<C>(); }
template <typename C, typename M> INLINE C masked(C score, M bias) { return score + widen(bias); }

template <typename C> INLINE C normalised(C sum, C total) { return total == 0 ? C(0) : sum / total; }
