// Indexing kernels. A thread takes one element of the (outer, id_count, inner) side, or in index_select windows.
#include "faults.cuh"
#include "grid.cuh"
#include "packs.cuh"

struct Indexing {
    Fault* fault;
    int64 op, total, dim, inner, id_count, shares_ids;
};

// Where the row with this id starts in the indexed buffer, or -1 for a bad id.
template <typename Id> INLINE int64 row_start(int64 outer, Id given, const Indexing& plan) {
    if (!in_range(given, -plan.dim, plan.dim - 1, plan.fault, plan.op)) return -1;
    const int64 id = given;
    return (outer * plan.dim + (id < 0 ? id + plan.dim : id)) * plan.inner;
}

// This thread's position in the indexed buffer, or -1.
template <typename Id> INLINE int64 indexed_position(const Id* ids, const Indexing& plan) {
    int64 rest = thread_number();
    if (rest >= plan.total) return -1;
    const int64 column = split_off(rest, plan.inner), i = split_off(rest, plan.id_count);
    const int64 start = row_start(rest, ids[plan.shares_ids ? i : thread_number()], plan);
    return start < 0 ? -1 : start + column;
}

template <typename T, typename Id>
__global__ void __launch_bounds__(BLOCK)
    index_select(T* dst, const T* src, const Id* ids, int64 threads, int64 turns, Indexing plan) {
    follow_previous();
    int64 rest = thread_number();
    if (rest >= plan.total) return;
    const int64 number = split_off(rest, threads);
    dst += rest * plan.inner;
    const int64 i = split_off(rest, plan.id_count), start = row_start(rest, ids[i], plan);
    if (start < 0) return;
    const auto window = [&](int w) {
        return Window<lanes_for<T>()>::of(dst, number + w * threads, w < turns ? plan.inner : 0);
    };
    const Pack<T> packs[2] = {window(0).load(src + start), window(1).load(src + start)};
    window(0).store(dst, packs[0]), window(1).store(dst, packs[1]);
}

template <typename T, typename Id>
__global__ void __launch_bounds__(BLOCK) gather(T* dst, const T* src, const Id* ids, Indexing plan) {
    follow_previous();
    const int64 position = indexed_position(ids, plan);
    if (position >= 0) dst[thread_number()] = src[position];
}

template <typename T, typename Id>
__global__ void __launch_bounds__(BLOCK) scatter_set(T* dst, const T* src, const Id* ids, Indexing plan) {
    follow_previous();
    const int64 position = indexed_position(ids, plan);
    if (position >= 0) dst[position] = src[thread_number()];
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
__global__ void __launch_bounds__(BLOCK) settle_duplicates(T* dst, const T* src, const Id* ids, Indexing plan) {
    follow_previous();
    const int64 position = indexed_position(ids, plan);
    if (position < 0) return;
    const T mine = src[thread_number()];
    if (dst[position] >= mine) return;
    if constexpr (sizeof(T) >= 4) atomicMax(dst + position, mine);
    else update_narrow(dst + position, [&](T old) { return old > mine ? old : mine; });
}

template <typename T, typename Id>
__global__ void __launch_bounds__(BLOCK) scatter_add(Compute<T>* dst, const T* src, const Id* ids, Indexing plan) {
    follow_previous();
    const int64 position = indexed_position(ids, plan);
    if (position < 0) return;
    const Compute<T> term = widen(src[thread_number()]);
    if constexpr (sizeof(term) < 4)
        update_narrow(reinterpret_cast<Word<T>*>(dst + position), [&](Word<T> old) { return old + term; });
    else if constexpr (is_same<T, int64>) atomicAdd(reinterpret_cast<uint64*>(dst + position), uint64(term));
    else atomicAdd(dst + position, term);
}
