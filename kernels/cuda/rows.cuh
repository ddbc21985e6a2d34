// One row of a dense matrix, spread over the blockDim.x threads that share threadIdx.y, or over a cluster of blocks.
//
// The threads take the row's whole aligned windows in turn. The few elements before and after those are strays, one for
// each of the first threads, so that no window needs a mask.
#pragma once
#include "grid.cuh"
#include "merges.cuh"
#include "wide_packs.cuh"

// Where a row stays between its passes. In registers it crosses memory once each way.
enum class Hold { registers, cluster, memory };

#if __CUDA_ARCH__ >= 900
INLINE void arrive_in_cluster() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
INLINE void wait_in_cluster() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
INLINE int cluster_size() { return __clusterSizeInBlocks(); }
template <typename C> INLINE C* in_block(C* shared, int rank) {
    return static_cast<C*>(__cluster_map_shared_rank(shared, rank));
}
#else
INLINE void arrive_in_cluster() {}
INLINE void wait_in_cluster() {}
INLINE int cluster_size() { return 1; }
template <typename C> INLINE C* in_block(C* shared, int) { return shared; }
#endif

// The windows that a thread holds at a time, the threads in a block, and the blocks in a cluster.
constexpr int ROW_WINDOWS = 4, ROW_WINDOWS_IN_CLUSTER = 8, MOST_ROW_THREADS = 1024, MOST_ROW_BLOCKS = 8;
constexpr int AHEAD_BYTES = 4 << 20;

// A norm's weights are seldom in the cache, as a model reads them once a step. Fetching them early hides that wait
// behind the rows' sums.
template <typename P> INLINE void prefetch_weights(const P* vector, int64 cols) {
    if (blockIdx.x + threadIdx.x + threadIdx.y == 0) prefetch(vector, cols * sizeof(P));
}

template <Hold HOLD, typename T> struct Row {
    static constexpr bool RESIDENT = HOLD != Hold::memory;
    static constexpr int N = lanes_for<T>();
    static constexpr int WINDOWS = HOLD == Hold::cluster ? ROW_WINDOWS_IN_CLUSTER : ROW_WINDOWS;
    using C = Compute<T>;
    // A resident row is short, and 32-bit arithmetic is much cheaper.
    using Index = Either<RESIDENT, int, int64>;

    const T* src;
    int64 start;
    Index first, stop, stray;
    int blocks, step, merges = 0;
    Pack<T> packs[WINDOWS];
    // This thread's stray element. Widening it at once would hold up the loads that follow.
    T odd_one;

    // Threads past the last row see an empty one, as they must still reach the barriers.
    INLINE Row(const T* dst, const T* all_src, int64 rows, int64 cols) {
        blocks = HOLD == Hold::cluster ? cluster_size() : 1;
        if constexpr (HOLD == Hold::cluster) arrive_in_cluster();
        const int64 row = int64(blockIdx.x / blocks) * blockDim.y + threadIdx.y;
        const int me = blockIdx.x % blocks * blockDim.x + threadIdx.x;
        start = row * cols, src = all_src + start, step = blocks * blockDim.x * N;
        const Index count = row < rows ? cols : 0,
                    head = min(Index(-uint32(uint64(dst + start)) / sizeof(T) % N), count);
        first = head + me * N, stop = count - ((count - head) & (N - 1));
        stray = me < head ? me : stop + (me - head) < count ? stop + (me - head) : -1;
        if constexpr (RESIDENT) load(first);
        // A cluster spends long at its barriers, so it keeps the memory busy with a row that a later one will take.
        if (constexpr int SHARE = 32 * WINDOWS * N; HOLD == Hold::cluster && me % 32 == 0) {
            const int64 from = start + AHEAD_BYTES / sizeof(T) + me / 32 * SHARE;
            const int64 left = min(rows * cols - from, cols - me / 32 * SHARE);
            if (left > 0) prefetch(all_src + from, min(left, int64(SHARE)) * sizeof(T));
        }
        odd_one = stray >= 0 ? src[stray] : T{};
    }

    INLINE void load(Index from) {
        // With the test outside the loop, all loads are in flight together.
        if (uint64(src + from) % 16 == 0) {
#pragma unroll
            for (int w = 0; w < WINDOWS; ++w)
                if (from + w * step < stop) packs[w] = load_aligned<N>(src + from + w * step);
        } else {
#pragma unroll
            for (int w = 0; w < WINDOWS; ++w)
                if (from + w * step < stop) packs[w] = load_straddling(src + from + w * step);
        }
    }

    // visit(first column, pack) for each of this thread's windows.
    template <typename F> INLINE void for_each(F visit) {
        Index from = first;
        do {
            if constexpr (!RESIDENT) load(from);
#pragma unroll
            for (int w = 0; w < WINDOWS; ++w)
                if (from + w * step < stop) visit(from + w * step, packs[w]);
            from += WINDOWS * step;
        } while (!RESIDENT && from < stop);
    }

    // Merge what the row's blocks found. Merges take turns with two buffers, as a block may be one merge ahead.
    template <typename S, typename Merge> INLINE S merge_blocks(S value, S identity, Merge merged) {
        if constexpr (HOLD == Hold::cluster) {
            __shared__ S of_block[2][MOST_ROW_BLOCKS];
            if (merges == 0) wait_in_cluster();
            if (threadIdx.x < blocks) *in_block(&of_block[merges % 2][blockIdx.x % blocks], threadIdx.x) = value;
            arrive_in_cluster(), wait_in_cluster();
            const uint32 block = threadIdx.x % MOST_ROW_BLOCKS;
            value = merge_lanes(block < blocks ? of_block[merges % 2][block] : identity, MOST_ROW_BLOCKS, merged);
            ++merges;
        }
        return value;
    }

    template <typename F> INLINE C sum_in_block(F term) {
        LongSum<C> mine{stray >= 0 ? term(widen(odd_one)) : C(0)};
        for_each([&](Index, const Pack<T>& x) {
            const C part = tree_sum<N>([&](int i) { return term(x[i]); });
            if constexpr (RESIDENT) mine.total += part;
            else mine.add(part);
        });
        return merge_row(mine.total, C(0), Add{});
    }

    template <typename F> INLINE C sum(F term) { return merge_blocks(sum_in_block(term), C(0), Add{}); }

    // visit(column, value), read afresh and one at a time. For a rare branch, which must not cost the others registers.
    template <typename F> INLINE void for_each_in_memory(int64 rows, int64 cols, F visit) const {
        const Index count = start < rows * cols ? cols : 0;
#pragma unroll 1
        for (Index i = blockIdx.x % blocks * blockDim.x + threadIdx.x; i < count; i += blocks * blockDim.x)
            visit(i, widen(src[i]));
    }

    template <typename F> INLINE C sum_from_memory(int64 rows, int64 cols, F term) {
        LongSum<C> mine;
        for_each_in_memory(rows, cols, [&](int64, C x) { mine.add(term(x)); });
        return merge_blocks(merge_row(mine.total, C(0), Add{}), C(0), Add{});
    }

    // Whether any row that shares shuffles or barriers with this one wants a branch. All of them must then take it.
    INLINE bool any_in_step(bool wanted) const {
        if (HOLD != Hold::registers || (blockDim.x > 32 && blockDim.y == 1)) return wanted;
        return blockDim.x <= 32 ? __any_sync(WHOLE_WARP, wanted) : __syncthreads_or(wanted);
    }

    // NaN is left out.
    INLINE C largest_in_block() {
        C peak = stray >= 0 ? fmax(widen(odd_one), lowest<C>()) : lowest<C>();
        for_each([&](Index, const Pack<T>& x) {
#pragma unroll
            for (int i = 0; i < N; ++i) peak = fmax(peak, x[i]);
        });
        return merge_row(peak, lowest<C>(), Largest{});
    }

    // dst = value(x, vectors...), where each vector has an entry for each column.
    template <typename F, typename... P> INLINE void write(T* dst, F value, const P*... vectors) {
        dst += start;
        for_each([&](Index column, const Pack<T>& x) {
            const auto result = [&](auto... others) {
                return Pack<T>::from([&](int i) { return value(x[i], others[i]...); });
            };
            store_aligned(dst + column, result(load_wide<N>(vectors + column)...));
        });
        if (stray >= 0) dst[stray] = convert<T>(value(widen(odd_one), widen(vectors[stray])...));
    }
};
