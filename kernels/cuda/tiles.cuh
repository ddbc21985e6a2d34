// Half-type tiles in shared memory, and their products by a group of four warps. Each warp has 16 of a result's 64
// rows.
#pragma once
#include "async_copies.cuh"
#include "warp_groups.cuh"

constexpr int TILE_ALIGNMENT = 1024;

#if __CUDA_ARCH__ >= 800

// Stored as slabs of 64 columns. Within a slab's row the 16-byte pieces are swizzled, as a warp group's products
// expect, which also puts eight rows of one column in different banks.
template <typename T, int ROWS, int COLUMNS> struct Tile {
    static constexpr int SLABS = (COLUMNS + 63) / 64, SLAB_BYTES = ROWS * 128, BYTES = SLABS * SLAB_BYTES;
    uint32 start;

    // The swizzle repeats every 1,024 bytes, so tiles start at a multiple of that.
    static INLINE Tile first_in(void* shared) {
        return {shared_address(shared) + (TILE_ALIGNMENT - 1) & -TILE_ALIGNMENT};
    }
    INLINE uint32 end() const { return start + BYTES; }
    INLINE uint32 address(uint32 row, uint32 column) const {
        return start + (column / 64 * ROWS + row) * 128 + (column % 64 / 8 ^ row % 8) * 16;
    }

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    // For a warp group's product, from a row that is a multiple of 8.
    INLINE uint64 descriptor(int row, int column) const {
        return descriptor_of(start, SLAB_BYTES) + Tile{0}.address(row, column) / 16;
    }
#endif

    // Start to copy, by one group of warps, with zeros past `rows` and `columns`. `wait_for_tiles` ends it.
    // It fills COUNT rows from `first` on, which is a multiple of 8.
    template <int COUNT = ROWS>
    INLINE void fetch(const T* src, int64 stride, int64 rows, int64 columns, int first = 0) const {
        constexpr int ACROSS = COLUMNS / 8, DOWN = 128 / ACROSS;
        const int column = threadIdx.x % ACROSS * 8, top = threadIdx.x % 128 / ACROSS;
        const int wanted = column < columns ? int(min(max(rows, 0ll), int64(ROWS))) - top : 0;
        const T* from = src + top * stride + column;
#pragma unroll
        for (int row = 0; row < COUNT; row += DOWN, from += DOWN * stride)
            copy_async(
                address(top + row % 8, column) + (first + row) / 8 * 1024, row < wanted ? from : src, row < wanted);
    }

    // The 16 x 16 square at (row, column) as a warp's operand.
    INLINE Fragments as_left(int row, int column) const {
        return load_fragments<false>(address(row + threadIdx.x % 16, column + threadIdx.x % 32 / 16 * 8));
    }
    INLINE Fragments as_right(int row, int column) const {
        return load_fragments<true>(address(row + threadIdx.x % 16, column + threadIdx.x % 32 / 16 * 8));
    }
    INLINE Fragments as_right_transposed(int row, int column) const {
        return load_fragments<false>(
            address(row + threadIdx.x % 8 + threadIdx.x % 32 / 16 * 8, column + threadIdx.x % 16 / 8 * 8));
    }
};

// For all of the block's copies, or else for all but each thread's last PENDING groups.
template <int PENDING = 0> INLINE void wait_for_tiles() {
    if constexpr (PENDING) wait_for_copies<PENDING>();
    else asm volatile("cp.async.wait_all;" ::: "memory");
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
    __syncthreads();
}

// c = 64 rows of a from `top` on, times the transpose of b, plus c if `adds`.
template <typename T, int M, int N, int K>
INLINE void product_transposed(float32 (&c)[N / 8][4], Tile<T, M, K> a, int top, Tile<T, N, K> b, bool adds = false) {
#pragma unroll
    for (auto& piece : c)
        if (!adds) piece[0] = piece[1] = piece[2] = piece[3] = 0;
#pragma unroll
    for (int k = 0; k < K; k += 16) {
        const Fragments left = a.as_left(top + threadIdx.x % 128 / 32 * 16, k);
#pragma unroll
        for (int n = 0; n < N; n += 16) multiply_add<T>(c + n / 8, left, b.as_right_transposed(n, k));
    }
}

// c += a b
template <typename T, int N, int K>
INLINE void add_product(float32 (&c)[N / 8][4], const Fragments (&a)[K / 16], Tile<T, K, N> b) {
#pragma unroll
    for (int k = 0; k < K; k += 16)
#pragma unroll
        for (int n = 0; n < N; n += 16) multiply_add<T>(c + n / 8, a[k / 16], b.as_right(k, n));
}

#endif
#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// The same two by a warp group, whose threads go on until `wait_for_products`.
template <typename T, int M, int N, int K>
INLINE void
start_product_transposed(float32 (&c)[N / 8][4], Tile<T, M, K> a, int top, Tile<T, N, K> b, bool adds = false) {
    const Tile<T, M, K> rows{a.start + top * 128};
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int k = 0; k < K; k += 16)
        group_multiply_transposed<T, N>(c, rows.descriptor(0, k), b.descriptor(0, k), adds || k > 0);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <typename T, int N, int K>
INLINE void start_adding_product(float32 (&c)[N / 8][4], Fragments (&a)[K / 16], Tile<T, K, N> b) {
    pin(c), pin(a);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int k = 0; k < K; k += 16) group_multiply<T, N, false>(c, a[k / 16], b.descriptor(k, 0), true);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Wait until no more than the last PENDING products are running, of which `result` is none.
template <int PENDING, int N> INLINE void wait_for_products(float32 (&result)[N][4]) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
    pin(result);
}

#endif
