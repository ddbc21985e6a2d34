// One warp's products on the tensor cores, in inline PTX: of int8 on every card, and of half types from sm_80 on.
//
// A result lies in pieces of 16 x 8. Of each piece a lane holds four values: in rows lane / 4 and lane / 4 + 8, the two
// columns from lane % 4 * 2 on.
#pragma once
#include "grid.cuh"

// Add up the pieces of the warps along y in the first of them. `spare(y)` is shared memory for one warp's pieces.
template <int N, typename F> INLINE void add_up_groups(float32 (&pieces)[N][4], F spare) {
    const auto piece_of = [&](int y, int i) -> float4& {
        return reinterpret_cast<float4*>(spare(y))[32 * i + lane_number()];
    };
#pragma unroll
    for (int i = 0; i < N; ++i) piece_of(threadIdx.y, i) = {pieces[i][0], pieces[i][1], pieces[i][2], pieces[i][3]};
    __syncthreads();
#pragma unroll 4
    for (int y = 1; threadIdx.y == 0 && y < blockDim.y; ++y)
#pragma unroll
        for (int i = 0; i < N; ++i) {
            const float4 other = piece_of(y, i);
            pieces[i][0] += other.x, pieces[i][1] += other.y, pieces[i][2] += other.z, pieces[i][3] += other.w;
        }
}

// c += a b for 16 x 16 and 16 x 8 int8. A lane has four adjacent values of a's two rows, and of b's column lane / 4.
INLINE void multiply_add_bytes(int (&c)[4], uint32 upper, uint32 lower, uint32 b) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(upper), "r"(lower), "r"(b));
#else
    asm("mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%0,%1}, {%4}, {%6}, {%0,%1};"
        "mma.sync.aligned.m8n8k16.row.col.s32.s8.s8.s32 {%2,%3}, {%5}, {%6}, {%2,%3};"
        : "+r"(c[0]), "+r"(c[1]), "+r"(c[2]), "+r"(c[3])
        : "r"(upper), "r"(lower), "r"(b));
#endif
}

// Two of those in one.
INLINE void multiply_add_bytes(int (&c)[4], uint2 upper, uint2 lower, uint2 b) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%10,%11,%12,%13};"
        : "=r"(c[0]), "=r"(c[1]), "=r"(c[2]), "=r"(c[3])
        : "r"(upper.x), "r"(lower.x), "r"(upper.y), "r"(lower.y), "r"(b.x), "r"(b.y), "r"(c[0]), "r"(c[1]), "r"(c[2]),
          "r"(c[3]));
#else
    multiply_add_bytes(c, upper.x, lower.x, b.x), multiply_add_bytes(c, upper.y, lower.y, b.y);
#endif
}

#if __CUDA_ARCH__ >= 800

// A lane's share of a 16 x 16 operand: two elements of each of its four 8 x 8 quarters.
struct Fragments {
    uint32 pair[4];
};

// Each lane gives the shared address of one row of one quarter.
template <bool TRANSPOSED> INLINE Fragments load_fragments(uint32 address) {
    Fragments f;
    if constexpr (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(f.pair[0]), "=r"(f.pair[1]), "=r"(f.pair[2]), "=r"(f.pair[3])
                     : "r"(address));
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(f.pair[0]), "=r"(f.pair[1]), "=r"(f.pair[2]), "=r"(f.pair[3])
                     : "r"(address));
    return f;
}

// Two neighbouring pieces of a result as the left operand of another product.
template <typename T> INLINE Fragments rounded_left(const float32 (&a)[4], const float32 (&b)[4]) {
    return {{half_pair<T>(a[0], a[1]), half_pair<T>(a[2], a[3]), half_pair<T>(b[0], b[1]), half_pair<T>(b[2], b[3])}};
}

template <typename T, int N> INLINE void round_to_left(Fragments (&left)[N], const float32 (&pieces)[2 * N][4]) {
#pragma unroll
    for (int i = 0; i < N; ++i) left[i] = rounded_left<T>(pieces[2 * i], pieces[2 * i + 1]);
}

#define PIECE(c) "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
#define LEFT(a) "r"(a.pair[0]), "r"(a.pair[1]), "r"(a.pair[2]), "r"(a.pair[3])
#define IN_TYPE(T, INSTRUCTION)                                                                                        \
    if constexpr (is_same<T, float16>) INSTRUCTION(".f32.f16.f16");                                                    \
    else INSTRUCTION(".f32.bf16.bf16")

template <typename T> INLINE void multiply_add(float32 (&c)[4], const Fragments& a, uint32 b0, uint32 b1) {
#define MMA(TYPES)                                                                                                     \
    asm("mma.sync.aligned.m16n8k16.row.col" TYPES ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"         \
        : PIECE(c)                                                                                                     \
        : LEFT(a), "r"(b0), "r"(b1))
    IN_TYPE(T, MMA);
}

// The same for a left operand whose lower 8 rows are zeros, of which only the upper ones are kept.
template <typename T> INLINE void multiply_add_upper(float32 (&upper)[2], uint32 a0, uint32 a1, uint32 b0, uint32 b1) {
    float32 c[4] = {upper[0], upper[1]};
    multiply_add<T>(c, {{a0, 0, a1, 0}}, b0, b1);
    upper[0] = c[0], upper[1] = c[1];
}

// Two neighbouring pieces += a b.
template <typename T> INLINE void multiply_add(float32 (*c)[4], const Fragments& a, const Fragments& b) {
    multiply_add<T>(c[0], a, b.pair[0], b.pair[1]);
    multiply_add<T>(c[1], a, b.pair[2], b.pair[3]);
}

#endif
