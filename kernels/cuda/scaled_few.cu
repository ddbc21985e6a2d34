// Products of a few tokens with a weight of one-byte codes, from sm_80 on. The codes become half floats in registers,
// which hold them exactly, and the scales apply to float32 sums.
#include "packs.cuh"
#include "scales.cuh"
#include "tensor_cores.cuh"

constexpr int STRETCH = 128;

#if __CUDA_ARCH__ >= 800

// Four codes from 4 * word on, as two pairs of a half type.
template <typename H, typename W> INLINE uint2 code_pairs(const Pack<W>& codes, int word) {
    const auto pair = [&](int i) {
        if constexpr (is_same<W, int8>) {
            const uint32 bytes = codes.word[word] ^ 0x80808080;
            return half_pair<H>(byte_less_128(bytes, i), byte_less_128(bytes, i + 1));
        } else if constexpr (is_same<H, float16>) {
            return float8_pair_as_float16<W>(codes.word[word] >> 8 * i);
        } else {
            return half_pair<H>(codes[4 * word + i], codes[4 * word + i + 1]);
        }
    };
    return {pair(0), pair(2)};
}

// sums += codes times four activations. A float32 is the sum of three bfloat16, of which the two small ones go to
// `rests`.
template <typename T>
INLINE void add_four(float32 (&sums)[4], float32 (&rests)[4], const Fragments& codes, const uint32* x) {
    if constexpr (is_half<T>) {
        multiply_add<T>(sums, codes, x[0], x[1]);
    } else {
        Pack<float32> pack{{x[0], x[1], x[2], x[3]}};
#pragma unroll
        for (int part = 0; part < 3; ++part) {
            const auto tops = [&](int i) { return __byte_perm(pack.word[i], pack.word[i + 1], 0x7632); };
            multiply_add<bfloat16>(part ? rests : sums, codes, tops(0), tops(2));
            pack = Pack<float32>::from([&](int i) {
                const float32 top = __uint_as_float(pack.word[i] & 0xFFFF0000);
                return pack[i] == top ? 0.0f : pack[i] - top;
            });
        }
    }
}

#endif

// A block takes TOKENS tokens and STRIPS times 16 rows, and its warps take the stretches of k in turn. A lane loads 16
// adjacent codes at a time straight into its fragments, a stretch ahead, and the same columns of the activations.
// Operands start at multiples of 16 bytes, and k is a multiple of 16.
template <typename T, typename W, int STRIPS, int TOKENS, int MOST_WARPS>
__global__ void __launch_bounds__(32 * MOST_WARPS, 1)
    multiply_codes(T* dst, const T* src, const W* weight, int64 m, int64 n, int64 k, int64 is_settled, Scales scales) {
    let_next_start();
#if __CUDA_ARCH__ >= 800
    using H = Either<is_half<T>, T, bfloat16>;
    constexpr int PIECES = TOKENS / 8, PACKS = STRETCH / 64;
    int64 rest = blockIdx.x;
    const int64 first = split_off(rest, (m + TOKENS - 1) / TOKENS) * TOKENS, top = rest * (16 * STRIPS);
    const int rows = min(n - top, int64(16 * STRIPS)), tokens = min(m - first, int64(TOKENS));
    const uint32 own = threadIdx.x % 4 * 16, step = blockDim.y * STRETCH, length = k;
    weight = worked_out_once(weight + top * k), src += first * k, dst += first * n + top;
    // The lane's one of each eight rows or tokens. Those past the last repeat it.
    const auto nth = [&](int i, int count) { return uint32(min(8 * i + int(threadIdx.x) / 4, count - 1)); };
    if (!is_settled) wait_for_previous();
    Pack<W> next[2 * STRIPS][PACKS];
    const auto fetch = [&](uint32 start) {
#pragma unroll
        for (int i = 0; i < 2 * STRIPS; ++i)
#pragma unroll
            for (int p = 0; p < PACKS; ++p)
                next[i][p] = load_once<STRIPS == 1>(
                    weight + (nth(i, rows) * length + start + own) + 64 * p, start + 64 * p + own < length);
    };
    fetch(threadIdx.y * STRETCH);
    uint32 first_scales[2 * STRIPS];
#pragma unroll
    for (int i = 0; i < 2 * STRIPS; ++i) first_scales[i] = scales.first_of(top + nth(i, rows));
    wait_for_previous();

    float32 totals[STRIPS * PIECES][4] = {}, factors[2 * STRIPS];
#pragma unroll 1
    for (uint32 start = threadIdx.y * STRETCH; start < length; start += step) {
        Pack<W> codes[2 * STRIPS][PACKS];
        memcpy(codes, next, sizeof(codes));
        if (start < step || scales.across > 1) scales.load(factors, first_scales, start / uint32(scales.block_cols));
        fetch(start + step);
        float32 sums[STRIPS * PIECES][4] = {}, rests[STRIPS * PIECES][4] = {};
#pragma unroll
        for (int p = 0; p < PACKS; ++p) {
            constexpr int N = lanes_for<T>();
            Pack<T> x[PIECES][16 / N] = {};
#pragma unroll
            for (int piece = 0; piece < PIECES; ++piece)
#pragma unroll
                for (int i = 0; i < 16 / N; ++i)
                    if (start + 64 * p + own < length)
                        x[piece][i] =
                            load_aligned<N>(src + (nth(piece, tokens) * length + start + own) + 64 * p + N * i);
#pragma unroll
            for (int word = 0; word < 4; ++word)
#pragma unroll
                for (int strip = 0; strip < STRIPS; ++strip) {
                    const uint2 upper = code_pairs<H>(codes[2 * strip][p], word),
                                lower = code_pairs<H>(codes[2 * strip + 1][p], word);
#pragma unroll
                    for (int piece = 0; piece < PIECES; ++piece) {
                        const int i = strip * PIECES + piece;
                        add_four<T>(
                            sums[i], rests[i], {{upper.x, lower.x, upper.y, lower.y}},
                            x[piece][4 * word / N].word + 4 * word % N / 2);
                    }
                }
        }
#pragma unroll
        for (int i = 0; i < STRIPS * PIECES; ++i)
#pragma unroll
            for (int j = 0; j < 4; ++j)
                totals[i][j] += (is_half<T> ? sums[i][j] : sums[i][j] + rests[i][j]) * factors[i / PIECES * 2 + j / 2];
    }

    extern __shared__ __align__(16) uint8 shared[];
    add_up_groups(totals, [&](int warp) { return shared + warp * 32 * sizeof(totals); });
    if (threadIdx.y > 0) return;
#pragma unroll
    for (int i = 0; i < STRIPS * PIECES; ++i)
#pragma unroll
        for (int j = 0; j < 4; ++j) {
            const int token = i % PIECES * 8 + threadIdx.x % 4 * 2 + j % 2,
                      row = i / PIECES * 16 + j / 2 * 8 + threadIdx.x / 4;
            if (token < tokens && row < rows) dst[token * n + row] = convert<T>(totals[i][j]);
        }
#endif
}
