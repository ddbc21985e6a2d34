// Indexing kernels. A thread takes one element of the picked operand, or two windows of a row.
// The elements that differ only along the indexed axis form a line, and duplicate ids meet only within one.
#include "faults.cuh"
#include "grid.cuh"
#include "packs.cuh"

// An axis's length, and each operand's stride.
struct IndexedAxis {
    int64 extent, table, picked, ids;
};

// The ids name `dim` rows of the table, which are `step` apart. They run along axis number `along`, which has `count`
// of them, `id_step` apart, and whose picked elements are `picked_step` apart. The innermost axis comes first.
struct Indexing {
    int64 op, total, dim, step, count, id_step, picked_step, along, rank;
    IndexedAxis axis[8];
};

struct Place {
    // Positions in the operands. In the table it is that of row 0.
    int64 table, picked, ids;
    // The element's number within its line, and how many threads lie between two neighbours there.
    int64 i, pitch;
    // The lines that have the same ids have the same number here.
    int64 line;
};

INLINE Place place_of(int64 rest, const Indexing& plan) {
    Place place{0, 0, 0, 0, 1, 0};
#pragma unroll
    for (int a = 0; a < 8; ++a) {
        if (a >= plan.rank) break;
        const IndexedAxis& axis = plan.axis[a];
        const int64 index = a + 1 == plan.rank ? rest : split_off(rest, axis.extent);
        place.table += index * axis.table, place.picked += index * axis.picked, place.ids += index * axis.ids;
        if (a < plan.along) place.pitch *= axis.extent;
        if (a == plan.along) place.i = index;
        else if (axis.ids) place.line = place.line * axis.extent + index;
    }
    return place;
}

INLINE int64 from_start(int64 id, const Indexing& plan) { return id < 0 ? id + plan.dim : id; }

// One thread's element. It has work if it lies within the operands and its id is good.
template <typename Id> struct Element : Place {
    const Id* line_ids;
    int64 row, entry;
    bool has_work;

    INLINE Element(int64 number, const Id* all_ids, Fault* fault, const Indexing& plan)
        : Place(place_of(number, plan)) {
        has_work = thread_number() < plan.total;
        const Id given = has_work ? all_ids[ids] : Id(0);
        has_work = has_work && in_range(given, -plan.dim, plan.dim - 1, fault, plan.op);
        line_ids = all_ids + (ids - i * plan.id_step);
        row = from_start(given, plan), entry = table + row * plan.step;
    }

    // Whether element `other` of the line names the same row.
    INLINE bool meets(int64 other, const Indexing& plan) const {
        return from_start(line_ids[other * plan.id_step], plan) == row;
    }

    // Whether any from `first` to before `stop` does. The lanes that have the same id share the search.
    INLINE bool meets_any(int first, int stop, const Indexing& plan) const {
        const uint32 lanes = __activemask(), alike = __match_any_sync(lanes, ids) & __match_any_sync(lanes, int(i));
        bool is_found = false;
#pragma unroll 4
        for (int other = first + earlier_lanes_in(alike); other < stop; other += __popc(alike))
            is_found |= meets(other, plan);
        return __any_sync(alike, is_found);
    }
};

// For rows that have one id each, and are adjacent in both operands. A row takes `threads` threads, which copy whole
// windows. The plan lacks the rows' axis.
template <typename T, typename Id>
__global__ void __launch_bounds__(BLOCK) gather_rows(
    const T* table, T* picked, const Id* ids, Fault* fault, int64 columns, int64 threads, int64 turns, Indexing plan) {
    follow_previous();
    int64 rest = thread_number();
    const int64 number = split_off(rest, threads);
    const Element<Id> first(rest, ids, fault, plan);
    if (!first.has_work) return;
    table += first.entry, picked += first.picked;
    const auto window = [&](int w) {
        return Window<lanes_for<T>()>::of(picked, number + w * threads, w < turns ? columns : 0);
    };
    const Pack<T> packs[2] = {window(0).load(table), window(1).load(table)};
    window(0).store(picked, packs[0]), window(1).store(picked, packs[1]);
}

template <typename T, typename Id>
__global__ void __launch_bounds__(BLOCK) gather(const T* table, T* picked, const Id* ids, Fault* fault, Indexing plan) {
    follow_previous();
    const Element<Id> mine(thread_number(), ids, fault, plan);
    if (mine.has_work) picked[mine.picked] = table[mine.entry];
}

constexpr int SHARING_LINES = 8;

// For `lines` that share their ids. The plan lacks their axis, which is the outermost, and so has `each` elements.
// A thread takes the same element of several lines, and works out its place once.
template <typename T, typename Id>
__global__ void __launch_bounds__(BLOCK) gather_across(
    const T* table, T* picked, const Id* ids, Fault* fault, int64 each, int64 lines, int64 table_step,
    int64 picked_step, Indexing plan) {
    follow_previous();
    int64 first = thread_number();
    const Element<Id> mine(split_off(first, each), ids, fault, plan);
    if (!mine.has_work) return;
    first *= SHARING_LINES;
    table += mine.entry + first * table_step, picked += mine.picked + first * picked_step;
    const int count = min(lines - first, int64(SHARING_LINES));
    T values[SHARING_LINES];
#pragma unroll
    for (int line = 0; line < SHARING_LINES; ++line, table += table_step)
        if (line < count) values[line] = *table;
#pragma unroll
    for (int line = 0; line < SHARING_LINES; ++line, picked += picked_step)
        if (line < count) *picked = values[line];
}

// For a few ids, each thread looks at the rest of its line. The last of the duplicates writes.
template <typename T, typename Id>
__global__ void __launch_bounds__(BLOCK)
    set_few(T* table, const T* picked, const Id* ids, Fault* fault, Indexing plan) {
    follow_previous();
    const Element<Id> mine(thread_number(), ids, fault, plan);
    if (!mine.has_work) return;
    const T value = picked[mine.picked];
    if (!mine.meets_any(mine.i + 1, plan.count, plan)) table[mine.entry] = value;
}

// Duplicates race here, and `settle_duplicates` follows.
template <typename T, typename Id>
__global__ void __launch_bounds__(BLOCK)
    scatter_set(T* table, const T* picked, const Id* ids, Fault* fault, Indexing plan) {
    follow_previous();
    const Element<Id> mine(thread_number(), ids, fault, plan);
    if (mine.has_work) table[mine.entry] = picked[mine.picked];
}

// For many ids of whole rows, the last id that names a row writes it. `claim_rows` finds that id, with a thread for
// each: the first launch clears the rows' entries in `last`, and the second raises them.
template <typename Id>
__global__ void __launch_bounds__(BLOCK)
    claim_rows(uint64* last, const Id* ids, Fault* fault, int64 raises, Indexing plan) {
    follow_previous();
    if (thread_number() >= plan.count) return;
    const Id id = ids[thread_number() * plan.id_step];
    if (!in_range(id, -plan.dim, plan.dim - 1, fault, plan.op)) return;
    if (raises) atomicMax(last + from_start(id, plan), uint64(thread_number()));
    else last[from_start(id, plan)] = 0;
}

// Threads as in `gather_rows`. A row is copied only if `last` names its id.
template <typename T, typename Id>
__global__ void __launch_bounds__(BLOCK) set_rows(
    T* table, const T* picked, const Id* ids, Fault* fault, const uint64* last, int64 columns, int64 threads,
    int64 turns, Indexing plan) {
    follow_previous();
    int64 rest = thread_number();
    const int64 number = split_off(rest, threads);
    const Element<Id> first(rest, ids, fault, plan);
    if (!first.has_work || last[first.row] != first.i) return;
    table += first.entry, picked += first.picked;
    const auto window = [&](int w) {
        return Window<lanes_for<T>()>::of(table, number + w * threads, w < turns ? columns : 0);
    };
    const Pack<T> packs[2] = {window(0).load(picked), window(1).load(picked)};
    window(0).store(table, packs[0]), window(1).store(table, packs[1]);
}

// An atomic update of an unsigned element that is narrower than the 32 bits that atomicCAS takes.
template <typename T, typename F> INLINE void update_narrow(T* element, F updated) {
    uint32* word = reinterpret_cast<uint32*>(reinterpret_cast<uint8*>(element) - uint64(element) % 4);
    const uint32 shift = uint64(element) % 4 * 8, mask = uint32(T(~0u)) << shift;
    for (uint32 seen = *word, expected = ~seen; seen != expected;) {
        expected = seen;
        seen = atomicCAS(word, expected, (expected & ~mask) | uint32(T(updated(T(expected >> shift)))) << shift);
    }
}

// After scatter_set, whichever duplicate came last has won. Letting the largest bits win makes every run the same.
template <typename T, typename Id>
__global__ void __launch_bounds__(BLOCK)
    settle_duplicates(T* table, const T* picked, const Id* ids, Fault* fault, Indexing plan) {
    follow_previous();
    const Element<Id> mine(thread_number(), ids, fault, plan);
    if (!mine.has_work) return;
    const T value = picked[mine.picked];
    if (table[mine.entry] >= value) return;
    if constexpr (sizeof(T) >= 4) atomicMax(table + mine.entry, value);
    else update_narrow(table + mine.entry, [&](T old) { return old > value ? old : value; });
}

template <typename T, typename Id>
__global__ void __launch_bounds__(BLOCK)
    scatter_add(Compute<T>* table, const T* picked, const Id* ids, Fault* fault, Indexing plan) {
    follow_previous();
    const Element<Id> mine(thread_number(), ids, fault, plan);
    if (!mine.has_work) return;
    const Compute<T> term = widen(picked[mine.picked]);
    if constexpr (sizeof(term) < 4)
        update_narrow(reinterpret_cast<Word<T>*>(table + mine.entry), [&](Word<T> old) { return old + term; });
    else if constexpr (is_same<T, int64>) atomicAdd(reinterpret_cast<uint64*>(table + mine.entry), uint64(term));
    else atomicAdd(table + mine.entry, term);
}

// A half type must be rounded once, so one of the duplicates adds the terms of all. For a few ids it is the first.
template <typename T, typename Id>
__global__ void __launch_bounds__(BLOCK)
    add_few(T* table, const T* picked, const Id* ids, Fault* fault, Indexing plan) {
    follow_previous();
    const Element<Id> mine(thread_number(), ids, fault, plan);
    if (!mine.has_work) return;
    float32 total = widen(table[mine.entry]) + widen(picked[mine.picked]);
    const int i = mine.i, count = plan.count;
    if (mine.meets_any(0, i, plan)) return;
    if (mine.meets_any(i + 1, count, plan))
        for (int other = i + 1; other < count; ++other)
            if (mine.meets(other, plan)) total += widen(picked[mine.picked + (other - i) * plan.picked_step]);
    table[mine.entry] = convert<T>(total);
}

// For many ids, the duplicate that enters a hash table first leads the others. Each line has twice as many slots as
// ids. A slot holds 0 until a leader claims it, and from then on that leader's number plus 1.
template <typename Id> INLINE int64 leader_of(const Element<Id>& mine, uint64* slots, const Indexing& plan) {
    const uint64 capacity = 2 * plan.count;
    slots += mine.line * capacity;
    uint64 slot = __umul64hi(uint64(mine.row) * 0x9E3779B97F4A7C15ull, capacity);
    for (;; slot = slot + 1 < capacity ? slot + 1 : 0) {
        uint64 held = *static_cast<volatile uint64*>(slots + slot);
        if (!held) held = atomicCAS(slots + slot, 0ull, uint64(mine.i + 1));
        if (!held) return mine.i;
        if (mine.meets(held - 1, plan)) return held - 1;
    }
}

// `totals` starts with a zero for each thread. Each thread adds its term to its leader's total, and in `add_totals` the
// leaders add those to the table.
template <typename T, typename Id>
__global__ void __launch_bounds__(BLOCK)
    sum_duplicates(const T* picked, const Id* ids, Fault* fault, uint64* slots, float32* totals, Indexing plan) {
    follow_previous();
    const Element<Id> mine(thread_number(), ids, fault, plan);
    if (!mine.has_work) return;
    const float32 term = widen(picked[mine.picked]);
    atomicAdd(totals + (thread_number() + (leader_of(mine, slots, plan) - mine.i) * mine.pitch), term);
}

template <typename T, typename Id>
__global__ void __launch_bounds__(BLOCK)
    add_totals(T* table, const Id* ids, Fault* fault, uint64* slots, const float32* totals, Indexing plan) {
    follow_previous();
    const Element<Id> mine(thread_number(), ids, fault, plan);
    if (mine.has_work && leader_of(mine, slots, plan) == mine.i)
        table[mine.entry] = convert<T>(widen(table[mine.entry]) + totals[thread_number()]);
}
