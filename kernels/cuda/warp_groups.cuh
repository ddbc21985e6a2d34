// Hopper's warp-group products (wgmma), in inline PTX. A warp group is four warps. Together they start a product of
// 64 x N x 16, which runs while their threads go on. Each warp has 16 rows of the result, as in tensor_cores.cuh.
#pragma once
#include "tensor_cores.cuh"

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// A descriptor names an operand in shared memory: rows of 128 swizzled bytes, in groups of eight that lie 1,024 bytes
// apart. Where one product reads longer rows, they go on `slab_bytes` later. Adding 1 to a descriptor moves it by 16
// bytes.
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
