// The tensor cores' instructions, in inline PTX: for int8 on every card, for half types a warp's from sm_80 on, and a
// warp group's on sm_90a.
//
// Of each 16 x 8 piece of a result a lane holds row lane / 4 and the row 8 below it, at two columns from lane % 4 * 2
// on.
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

// A warp group's products are 64 x N x 16, and run while its threads go on. A descriptor names an operand in shared
// memory: rows of 128 swizzled bytes, in groups of eight that lie 1,024 bytes apart. Where one product reads longer
// rows, they go on `slab_bytes` later. Adding 1 to a descriptor moves it by 16 bytes.
INLINE uint64 descriptor_of(uint32 address, uint32 slab_bytes = 1024) {
    return 1ull << 62 | 64ull << 32 | slab_bytes / 16 << 16 | address >> 4 & 0x3FFF;
}

#define PIECES_32(c) PIECE(c[0]), PIECE(c[1]), PIECE(c[2]), PIECE(c[3])
#define PIECES_64(c) PIECES_32(c), PIECES_32((c + 4))
#define PIECES_96(c) PIECES_64(c), PIECES_32((c + 8))
#define PIECES_128(c) PIECES_64(c), PIECES_64((c + 8))
#define PIECES_192(c) PIECES_128(c), PIECES_64((c + 16))
#define PIECES_256(c) PIECES_128(c), PIECES_128((c + 16))
#define TEN(n) "%" #n "0,%" #n "1,%" #n "2,%" #n "3,%" #n "4,%" #n "5,%" #n "6,%" #n "7,%" #n "8,%" #n "9,"
#define THIRTY(a, b, c) TEN(a) TEN(b) TEN(c)
#define RESULT_64 THIRTY(, 1, 2) "%30,%31"
#define RESULT_96 THIRTY(, 1, 2) TEN(3) "%40,%41,%42,%43,%44,%45,%46,%47"
#define RESULT_128 THIRTY(, 1, 2) THIRTY(3, 4, 5) "%60,%61,%62,%63"
#define NINETY THIRTY(, 1, 2) THIRTY(3, 4, 5) THIRTY(6, 7, 8)
#define RESULT_192 NINETY "%90,%91,%92,%93,%94,%95"
#define RESULT_256 NINETY THIRTY(9, 10, 11) "%120,%121,%122,%123,%124,%125,%126,%127"
#define WGMMA(N, TYPES, ADDS)                                                                                          \
    "{.reg .pred p; setp.ne.b32 p, %" #ADDS ", 0; wgmma.mma_async.sync.aligned.m64n" #N "k16" TYPES " {" RESULT_##N    \
        "}, "

// c = a times the transpose of N rows of b, plus c if `adds`.
template <typename T, int N> INLINE void group_multiply_transposed(float32 (*c)[4], uint64 a, uint64 b, bool adds) {
#define OF_SHARED(N, TYPES, ADDS, OPERANDS)                                                                            \
    asm volatile(WGMMA(N, TYPES, ADDS) OPERANDS ", p, 1, 1, 0, 0;}" : PIECES_##N(c) : "l"(a), "l"(b), "r"(int(adds)))
#define SHARED_64(TYPES) OF_SHARED(64, TYPES, 34, "%32, %33")
#define SHARED_128(TYPES) OF_SHARED(128, TYPES, 66, "%64, %65")
#define SHARED_256(TYPES) OF_SHARED(256, TYPES, 130, "%128, %129")
    if constexpr (N == 64) {
        IN_TYPE(T, SHARED_64);
    } else if constexpr (N == 128) {
        IN_TYPE(T, SHARED_128);
    } else {
        static_assert(N == 256);
        IN_TYPE(T, SHARED_256);
    }
}

// c = a times N columns of b or of its transpose, plus c if `adds`.
template <typename T, int N, bool TRANSPOSED>
INLINE void group_multiply(float32 (*c)[4], const Fragments& a, uint64 descriptor, bool adds) {
#define OF_REGISTERS(N, TYPES, ADDS, OPERANDS)                                                                         \
    asm volatile(WGMMA(N, TYPES, ADDS) OPERANDS                                                                        \
                 : PIECES_##N(c)                                                                                       \
                 : "r"(int(adds)), LEFT(a), "l"(descriptor), "n"(int(!TRANSPOSED)))
#define OF_64(TYPES) OF_REGISTERS(64, TYPES, 32, "{%33,%34,%35,%36}, %37, p, 1, 1, %38;}")
#define OF_96(TYPES) OF_REGISTERS(96, TYPES, 48, "{%49,%50,%51,%52}, %53, p, 1, 1, %54;}")
#define OF_128(TYPES) OF_REGISTERS(128, TYPES, 64, "{%65,%66,%67,%68}, %69, p, 1, 1, %70;}")
#define OF_192(TYPES) OF_REGISTERS(192, TYPES, 96, "{%97,%98,%99,%100}, %101, p, 1, 1, %102;}")
#define OF_256(TYPES) OF_REGISTERS(256, TYPES, 128, "{%129,%130,%131,%132}, %133, p, 1, 1, %134;}")
    if constexpr (N == 64) {
        IN_TYPE(T, OF_64);
    } else if constexpr (N == 96) {
        IN_TYPE(T, OF_96);
    } else if constexpr (N == 128) {
        IN_TYPE(T, OF_128);
    } else if constexpr (N == 192) {
        IN_TYPE(T, OF_192);
    } else {
        static_assert(N == 256);
        IN_TYPE(T, OF_256);
    }
}

// Keeps the compiler from moving a use of these registers across a fence or a wait.
template <int N> INLINE void pin(float32 (&c)[N][4]) {
#pragma unroll
    for (int i = 0; i < N; ++i) asm volatile("" : PIECE(c[i])::"memory");
}

template <int N> INLINE void pin(Fragments (&a)[N]) {
#pragma unroll
    for (auto& [pair] : a) asm volatile("" : "+r"(pair[0]), "+r"(pair[1]), "+r"(pair[2]), "+r"(pair[3]));
}

#endif
