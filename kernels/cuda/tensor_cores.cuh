// Half-type tiles in shared memory, and a warp's 16 x 16 x 16 products of them, in inline PTX for sm_80 and later.
#pragma once
#include "types.cuh"

#if __CUDA_ARCH__ >= 800

// A lane's share of a 16 x 16 operand: two elements of each of its four 8 x 8 quarters.
struct Fragments {
    uint32 pair[4];
};

template <typename T, int COLUMNS> struct Tile {
    // The padding puts the eight rows of a quarter in different banks.
    static constexpr int PITCH = COLUMNS + 8;
    T* start;

    INLINE Tile below(int rows) const { return {start + rows * PITCH}; }
    INLINE uint32 address(int row, int column) const {
        return uint32(__cvta_generic_to_shared(start + row * PITCH + column));
    }

    // Start to copy ROWS rows, with zeros past `rows` and `columns`. `wait_for_tiles` ends it.
    template <int ROWS, int THREADS> INLINE void fetch(const T* src, int64 stride, int64 rows, int64 columns) const {
        constexpr int ACROSS = COLUMNS / 8, DOWN = THREADS / ACROSS;
        const int column = threadIdx.x % ACROSS * 8, top = threadIdx.x / ACROSS;
        const int wanted = column < columns ? int(min(max(rows, 0ll), int64(ROWS))) : 0;
#pragma unroll
        for (int turn = 0; turn < ROWS / DOWN; ++turn) {
            const int row = top + turn * DOWN;
            const T* from = row < wanted ? src + row * stride + column : src;
            asm volatile(
                "cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(address(row, column)), "l"(from),
                "r"(row < wanted ? 16 : 0));
        }
    }

    template <bool TRANSPOSED> INLINE Fragments read(int row, int column) const {
        Fragments f;
        if constexpr (TRANSPOSED)
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(f.pair[0]), "=r"(f.pair[1]), "=r"(f.pair[2]), "=r"(f.pair[3])
                         : "r"(address(row, column)));
        else
            asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                         : "=r"(f.pair[0]), "=r"(f.pair[1]), "=r"(f.pair[2]), "=r"(f.pair[3])
                         : "r"(address(row, column)));
        return f;
    }

    // The 16 x 16 square at (row, column) as an operand. Each lane names one row of one quarter.
    INLINE Fragments as_left(int row, int column) const {
        return read<false>(row + threadIdx.x % 16, column + threadIdx.x % 32 / 16 * 8);
    }
    INLINE Fragments as_right(int row, int column) const {
        return read<true>(row + threadIdx.x % 16, column + threadIdx.x % 32 / 16 * 8);
    }
    INLINE Fragments as_right_transposed(int row, int column) const {
        return read<false>(row + threadIdx.x % 8 + threadIdx.x % 32 / 16 * 8, column + threadIdx.x % 16 / 8 * 8);
    }
};

INLINE void wait_for_tiles() {
    asm volatile("cp.async.wait_all;" ::: "memory");
    __syncthreads();
}

// Two neighbouring 16 x 8 results as the left operand of another product.
template <typename T> INLINE Fragments rounded_left(const float32 (&a)[4], const float32 (&b)[4]) {
    return {{half_pair<T>(a[0], a[1]), half_pair<T>(a[2], a[3]), half_pair<T>(b[0], b[1]), half_pair<T>(b[2], b[3])}};
}

#define MMA(TYPE)                                                                                                      \
    asm("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE                                                         \
        ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"                                                   \
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                                                               \
        : "r"(a.pair[0]), "r"(a.pair[1]), "r"(a.pair[2]), "r"(a.pair[3]), "r"(b0), "r"(b1))

template <typename T> INLINE void multiply_add(float32 (&c)[4], const Fragments& a, uint32 b0, uint32 b1) {
    if constexpr (is_same<T, float16>) MMA("f16");
    else MMA("bf16");
}

// The same for a left operand whose lower 8 rows are zeros, of which only the upper ones are kept.
template <typename T> INLINE void multiply_add_upper(float32 (&upper)[2], uint32 a0, uint32 a1, uint32 b0, uint32 b1) {
    float32 c[4] = {upper[0], upper[1]};
    multiply_add<T>(c, {{a0, 0, a1, 0}}, b0, b1);
    upper[0] = c[0], upper[1] = c[1];
}

// The left and right 8 columns of the result += a b.
template <typename T>
INLINE void multiply_add(float32 (&left)[4], float32 (&right)[4], const Fragments& a, const Fragments& b) {
    multiply_add<T>(left, a, b.pair[0], b.pair[1]);
    multiply_add<T>(right, a, b.pair[2], b.pair[3]);
}

#endif
