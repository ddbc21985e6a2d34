// Which block takes which queries and which part of their keys, in the kernels that can split the keys.
#pragma once
#include "attention.cuh"

// A sequence's parts take adjacent slots. A slot has a block for each key head and each tile of its queries.
struct Hand {
    int64 first_slot, parts;
};

// There are three ways to divide the work:
// - With a `list`, its tiles are not split.
// - With `group_slots`, each 32 sequences share so many slots by their lengths, which only the device knows.
// - Otherwise each sequence has the same number of `parts`.
struct Division {
    const Listed* list;
    int64 first_block, parts, group_slots;
    // Longer sequences are left to another kernel.
    int64 most_queries;
    // A group is cut into `few_splits` parts of at least `few_keys`, and into up to `many_splits` if those then still
    // have `many_keys`.
    int64 few_splits, many_splits, few_keys, many_keys;
    // Whether the starts, lengths and pages may be read while the kernels before this one still run.
    int64 is_settled;

    // By a whole warp. Each lane gets one sequence of the group and its hand. Any warp comes to the same result.
    INLINE Hand deal(const Attention& a, int64 group, int lane, Sequence& s) const {
        s = group * 32 + lane < a.sequences ? a.sequence(group * 32 + lane) : Sequence{};
        const bool is_taken = s.queries > 0 && s.queries <= most_queries;
        const float32 keys = is_taken ? s.keys - a.first_seen(s.position(0)) : 0, total = merge_lanes(keys, 32, Add{});
        const float32 ample = fminf(__fdividef(total, int(few_splits)), int(many_keys));
        const float32 part_keys = fmaxf(fmaxf(__fdividef(total, int(many_splits)), ample), int(few_keys));
        const int own = is_taken ? max(int(__fdividef(keys, part_keys)), 1) : 0;
        int through = own;
#pragma unroll
        for (int distance = 1; distance < 32; distance *= 2)
            if (const int earlier = __shfl_up_sync(WHOLE_WARP, through, distance); lane >= distance) through += earlier;
        return {group * group_slots + through - own, own};
    }
};

struct SplitAttention {
    Attention a;
    Division division;
};

// One lane's sequence and hand, for the whole warp.
INLINE void take_from_lane(int lane, Sequence& s, Hand& hand) {
    const auto of = [&](int64 value) { return __shfl_sync(WHOLE_WARP, value, lane); };
    s = {of(s.entry), of(s.first_query), of(s.queries), of(s.first_key), of(s.keys)};
    hand = {of(hand.first_slot), of(hand.parts)};
}

// What a part keeps for one query until the parts are joined: its peak, its total and its sums. The rows of a
// sequence count its queries across all heads.
template <typename C> INLINE C* state_of(const SplitAttention& call, C* partial, int64 slot, int64 row) {
    return partial + (slot * call.a.heads * call.division.most_queries + row) * (call.a.value_dim + 2);
}

// The share of one block: ROWS queries that have one key head, and a part of their keys.
template <int ROWS> struct Share {
    Sequence sequence;
    int64 kv_head, top, slot, part, parts;

    // Any of the three ways.
    static INLINE Share of(const SplitAttention& call) {
        if (call.division.list) return listed(call);
        if (call.division.group_slots) return dealt(call);
        Share mine = even(call);
        return mine.sequence = call.a.sequence(mine.sequence.entry), mine;
    }

    // This one reads no memory, so the sequence has all the keys that a batch entry can have.
    static INLINE Share even(const SplitAttention& call) {
        Share mine = in_a_slot(call);
        int64 entry = mine.slot;
        mine.parts = call.division.parts, mine.part = split_off(entry, mine.parts);
        return mine.sequence = {entry, 0, call.a.queries, 0, call.a.keys}, mine;
    }

    static INLINE Share dealt(const SplitAttention& call) {
        Share mine = in_a_slot(call);
        int64 group = mine.slot;
        split_off(group, call.division.group_slots);
        Hand hand = call.division.deal(call.a, group, (threadIdx.y * blockDim.x + threadIdx.x) % 32, mine.sequence);
        const uint32 owner = __ballot_sync(WHOLE_WARP, uint64(mine.slot - hand.first_slot) < hand.parts);
        take_from_lane(__ffs(owner) - 1, mine.sequence, hand);
        if (!owner) mine.sequence = {};
        return mine.part = mine.slot - hand.first_slot, mine.parts = hand.parts, mine;
    }

    static INLINE Share listed(const SplitAttention& call) {
        const auto& [a, division] = call;
        int64 number = division.first_block + blockIdx.x;
        const int64 kv_head = split_off(number, a.heads / a.ratio);
        if (number >= division.list->length()) return {};
        const Listed tile = division.list[1 + number];
        return {a.sequence(tile.entry), kv_head, tile.top, 0, 0, 1};
    }

    // Whether there is a query r. A block that has no query 0 has no work.
    INLINE bool has(const Attention& a, int r) const { return top + r < a.ratio * sequence.queries; }

    // Query r's head, and its number in the sequence. Rows past the last repeat it.
    INLINE int64 head_of(const Attention& a, int r, int64& query) const {
        int64 head = min(top + r, a.ratio * sequence.queries - 1);
        query = split_off(head, sequence.queries);
        return kv_head * a.ratio + head;
    }

    INLINE int64 row_in(const Strides& of, int64 head, int64 query) const {
        return sequence.entry * of.batch + head * of.head + (sequence.first_query + query) * of.row;
    }

    template <typename C> INLINE C* state(const SplitAttention& call, C* partial, int r) const {
        return state_of(call, partial, slot, kv_head * call.a.ratio * sequence.queries + top + r);
    }

    // Merge what `groups` groups of threads found for `width` columns from `left` on. Write the result, or with several parts this one's state.
    template <typename T, typename C>
    INLINE void deliver(
        const SplitAttention& call, T* dst, C* partial, int groups, int left, int width, const C* peaks, const C* totals,
        const C* sums) const {
        const Attention& a = call.a;
        for (int at = threadIdx.y * blockDim.x + threadIdx.x; at < ROWS * width; at += blockDim.x * blockDim.y) {
            const int r = at / width, column = left + at % width;
            if (!has(a, r) || column >= a.value_dim) continue;
            C peak = lowest<C>(), sum = 0, total = 0;
            for (int y = r * groups; y < (r + 1) * groups; ++y) peak = fmax(peak, peaks[y]);
            for (int y = r * groups; y < (r + 1) * groups; ++y) {
                const C shrink = fast_exp(peaks[y] - shift_for(peak));
                sum += shrink * sums[y * width + at % width], total += shrink * totals[y];
            }
            if (parts == 1) {
                int64 query;
                const int64 head = head_of(a, r, query), row = row_in(a.of_result, head, query);
                dst[row * a.value_dim + column] = convert<T>(normalised(sum, a.with_sink<T>(total, peak, head)));
            } else {
                C* const own = state(call, partial, r);
                own[2 + column] = sum;
                if (column == 0) own[0] = peak, own[1] = total;
            }
        }
    }

  private:
    static INLINE Share in_a_slot(const SplitAttention& call) {
        const auto& [a, division] = call;
        const int64 tiles = (a.ratio * division.most_queries + ROWS - 1) / ROWS;
        int64 slot = division.first_block + blockIdx.x;
        // The last queries see the most keys, so they start first.
        const int64 top = (tiles - 1 - split_off(slot, tiles)) * ROWS, kv_head = split_off(slot, a.heads / a.ratio);
        return {{}, kv_head, top, slot};
    }
};
