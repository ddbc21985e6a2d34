// Which block takes which queries and which part of their keys, in the kernels that can split the keys.
#pragma once
#include "attention.cuh"

// How a dealt sequence was cut: into `count` parts, whose states are adjacent from `first_state` on.
struct Parts {
    int64 first_query, queries, first_state, count;
};

// A slot is a group of blocks, one for each key head and each tile of queries. There are three ways to fill the slots:
// - Listed: with a `list`, each takes one of its tiles.
// - Dealt: with `slots`, each takes an equal stretch of all sequences' keys, whose lengths only the device knows. The
//   first block notes in `cut` how each sequence is cut.
// - Even: otherwise each sequence is cut into the same number of `parts`.
struct Division {
    const Listed* list;
    Parts* cut;
    int64 first_block, parts, slots;
    // Longer sequences are left to another kernel.
    int64 most_queries;
    // Keys are dealt in units of 2**unit_shift.
    int64 unit_shift;
    // Whether the starts, lengths and pages may be read while the kernels before this one still run.
    int64 is_settled;
};

struct SplitAttention {
    Division division;
    Attention a;
};

// Until the parts are joined, each keeps a state for each query: its peak, its total and its sums. Even parts store
// those by the result's row. Dealt parts have a numbered set of states each, with a row for each query of each head.
template <typename C> INLINE C* dealt_state(const SplitAttention& call, C* partial, int64 number, int64 row) {
    return partial + (number * call.a.heads() * call.division.most_queries + row) * (call.a.value_dim + 2);
}

// The share of one block: ROWS queries that have one key head, and a part of their keys.
template <int ROWS> struct Share {
    Sequence sequence;
    int64 kv_head, top, slot, part, parts;

    // This reads no lengths, so the sequence gets the most keys that a batch entry can have.
    static INLINE Share even(const SplitAttention& call) {
        Share mine = in_a_slot(call);
        int64 entry = mine.slot;
        mine.parts = call.division.parts, mine.part = split_off(entry, mine.parts);
        return mine.sequence = {entry, 0, call.a.queries, 0, call.a.keys}, mine;
    }

    static INLINE Share even_or_listed(const SplitAttention& call) {
        const auto& [division, a] = call;
        if (!division.list) {
            Share mine = even(call);
            return mine.sequence = a.sequence(mine.sequence.entry), mine;
        }
        int64 number = division.first_block + blockIdx.x;
        const int64 kv_head = split_off(number, a.kv_heads);
        if (number >= division.list->length()) return {};
        const Listed tile = division.list[1 + number];
        return {a.sequence(tile.entry), kv_head, tile.top, 0, 0, 1};
    }

    static INLINE Share in_a_slot(const SplitAttention& call) {
        const auto& [division, a] = call;
        const int64 tiles = (a.ratio * division.most_queries + ROWS - 1) / ROWS;
        int64 slot = division.first_block + blockIdx.x;
        // The last queries see the most keys, so they start first.
        const int64 top = (tiles - 1 - split_off(slot, tiles)) * ROWS, kv_head = split_off(slot, a.kv_heads);
        return {{}, kv_head, top, slot};
    }

    // Narrows the keys from `begin` to `end` to this even part's. Each part but the last has a multiple of SIZE.
    template <int SIZE> INLINE void narrow(int64& begin, int64& end) const {
        int64 each = max(end - begin, 0ll) + parts - 1;
        split_off(each, parts), each = each + SIZE - 1 & -SIZE;
        begin += part * each, end = min(end, begin + each);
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

    // The state of query r, which has this `row` in the result.
    template <typename C>
    INLINE C* state(const SplitAttention& call, C* partial, int r, int64 row, bool is_dealt) const {
        if (!is_dealt) return partial + (row * parts + part) * (call.a.value_dim + 2);
        return dealt_state(call, partial, slot + sequence.entry, kv_head * call.a.ratio * sequence.queries + top + r);
    }

    // Merge what `groups` groups of threads found for `width` columns from `left` on. Write the result, or with several
    // parts this one's state.
    template <bool IS_DEALT, typename T, typename C>
    INLINE void deliver(
        const SplitAttention& call, T* dst, C* partial, int groups, int left, int width, const C* peaks,
        const C* totals, const C* sums) const {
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
            int64 query;
            const int64 head = head_of(a, r, query), row = row_in(a.of_result, head, query);
            if (parts == 1) {
                dst[row * a.value_dim + column] = convert<T>(normalised(sum, a.sinks.added_to<T>(total, peak, head)));
            } else {
                C* const own = state(call, partial, r, row, IS_DEALT);
                own[2 + column] = sum;
                if (column == 0) own[0] = peak, own[1] = total;
            }
        }
    }
};

// In units of keys: what starting and ending a sequence costs, and the least work that a slot gets.
constexpr int SEQUENCE_UNITS = 2, LEAST_UNITS = 2;

// Goes through the shares of a block in a dealt slot. Picture all sequences on one line, each as long as its units of
// keys plus SEQUENCE_UNITS: a slot takes an equal stretch of that line. Every warp measures the line for itself, which
// spares a barrier, and each lane adds up some of the sequences.
template <int ROWS> struct Deal {
    Share<ROWS> mine;
    // The share's keys.
    int64 begin, end;

    INLINE Deal(const SplitAttention& call) : mine(Share<ROWS>::in_a_slot(call)) {
        const int lane = (threadIdx.y * blockDim.x + threadIdx.x) % 32;
        const auto for_each_own = [&](auto visit) {
            const int64 end = min((lane + 1) * stretch(call), call.a.sequences);
            for (int64 number = lane * stretch(call); number < end; ++number) visit(call.a.sequence(number));
        };
        int64 own = 0;
        for_each_own([&](const Sequence& s) { own += cost_of(units_of(call, s)); });
        int64 through = own;
#pragma unroll
        for (int distance = 1; distance < 32; distance *= 2)
            if (const int64 earlier = __shfl_up_sync(WHOLE_WARP, through, distance); lane >= distance)
                through += earlier;
        total = __shfl_sync(WHOLE_WARP, through, 31) - SEQUENCE_UNITS, size = max(total, 0ll) + call.division.slots - 1;
        split_off(size, call.division.slots), size = max(size, int64(LEAST_UNITS));
        const int first = __popc(__ballot_sync(WHOLE_WARP, through <= mine.slot * size));
        entry = first * stretch(call), offset = first < 32 ? __shfl_sync(WHOLE_WARP, through - own, first) : total;
        if (!call.division.cut || blockIdx.x > 0 || threadIdx.y * blockDim.x + threadIdx.x >= 32) return;
        wait_for_previous(), through -= own;
        for_each_own([&](const Sequence& s) {
            call.division.cut[s.entry] = parts_of(s, through, units_of(call, s)), through += cost_of(units_of(call, s));
        });
    }

    // Moves on to the next share, which may have no queries in this block's tile.
    INLINE bool next(const SplitAttention& call) {
        const int64 low = mine.slot * size, high = min(low + size, total), shift = call.division.unit_shift;
        while (offset < high) {
            const Sequence s = call.a.sequence(entry++);
            const int64 units = units_of(call, s), start = offset;
            offset += cost_of(units);
            if (!units || start + units <= low) continue;
            mine.sequence = s, mine.parts = parts_of(s, start, units).count;
            begin = call.a.first_read(s.position(0));
            end = min(begin + (high - start << shift), s.keys), begin += max(low - start, 0ll) << shift;
            return true;
        }
        return false;
    }

  private:
    int64 size, total, entry, offset;

    static INLINE int64 stretch(const SplitAttention& call) { return (call.a.sequences + 31) / 32; }
    static INLINE int64 cost_of(int64 units) { return units ? units + SEQUENCE_UNITS : 0; }

    // A slot has a state for each sequence in it.
    INLINE Parts parts_of(const Sequence& s, int64 start, int64 units) const {
        int64 first_slot = start, last_slot = start + max(units - 1, 0ll);
        split_off(first_slot, size), split_off(last_slot, size);
        return {s.first_query, s.queries, first_slot + s.entry, last_slot - first_slot + 1};
    }

    static INLINE int64 units_of(const SplitAttention& call, const Sequence& s) {
        if (s.queries == 0 || s.queries > call.division.most_queries) return 0;
        return (max(s.keys - call.a.first_read(s.position(0)), 1ll) - 1 >> call.division.unit_shift) + 1;
    }
};
