// Packing, unpacking and products, for any format of formats.cuh.
#include "formats.cuh"
#include "grid.cuh"
#include "merges.cuh"
#include "packs.cuh"

// A warp for each block, and a lane for each value.
template <typename FORMAT, typename T>
__global__ void __launch_bounds__(BLOCK) quantize(uint8* dst, const T* src, int64 count) {
    follow_previous();
    static_assert(FORMAT::VALUES == 32);
    if (thread_number() >= count) return;
    FORMAT::pack(dst + thread_number() / 32 * FORMAT::BYTES, threadIdx.x % 32, float32(widen(src[thread_number()])));
}

// A block at any byte address.
struct BlockInMemory {
    const uint8* start;

    INLINE float32 half(int at) const { return widen(float16{uint16(start[at] | start[at + 1] << 8)}); }
    INLINE uint32 word(int at) const {
        const uint8* bytes = start + at;
        return bytes[0] | bytes[1] << 8 | bytes[2] << 16 | uint32(bytes[3]) << 24;
    }
};

// A thread for each window of dst.
template <typename FORMAT, typename T>
__global__ void __launch_bounds__(BLOCK) dequantize(T* dst, const uint8* src, int64 count) {
    follow_previous();
    constexpr int N = lanes_for<T>();
    const int64 first = thread_number() * N;
    if (first >= count) return;
    const BlockInMemory block{src + first / FORMAT::VALUES * FORMAT::BYTES};
    const int j = uint32(first) % FORMAT::VALUES;
    const float32 scale = FORMAT::scale(block, j);
    const auto values = Pack<T>::from([&](int i) {
        // A window of float64 is half a word of codes.
        const int place = (N < 4 ? j % 4 : 0) + i;
        const int code = (signed char)(FORMAT::codes(block, (j & -4) | (place & -4)) >> place % 4 * 8);
        return (code - FORMAT::ZERO) * scale;
    });
    Window<N>(first, count).store(dst, values);
}

constexpr int IN_FLIGHT = 8;

// CHUNK blocks of activations as int8, with each block's scale and the sum of its codes.
template <int CHUNK> struct Rounded {
    uint4 codes[2][CHUNK];
    float2 factors[CHUNK];

    // A thread for each half of a block. Those past `count` blocks write zeros.
    template <typename T> INLINE void fill(const T* src, int count) {
        if (threadIdx.x >= 2 * CHUNK) return;
        constexpr int N = lanes_for<T>();
        Pack<T> packs[16 / N] = {};
        src += threadIdx.x * 16;
        if (threadIdx.x / 2 < count && uint64(src) % 16 == 0) {
#pragma unroll
            for (int p = 0; p < 16 / N; ++p) packs[p] = load_aligned<N>(src + p * N);
        } else if (threadIdx.x / 2 < count) {
#pragma unroll
            for (int p = 0; p < 16 / N; ++p) packs[p] = load_straddling(src + p * N);
        }
        const auto x = [&](int i) { return float32(packs[i / N][i % N]); };
        float32 magnitude = 0;
#pragma unroll
        for (int i = 0; i < 16; ++i) magnitude = maximum(magnitude, fabsf(x(i)));
        magnitude = maximum(magnitude, from_lane_xor(magnitude, 1));
        // Adding 1.5 * 2^23 rounds to an integer, which is then the low byte.
        const float32 to_code = fminf(127 / magnitude, 3e38f);
        const auto pack =
            Pack<uint8>::from_bits([&](int i) { return __float_as_uint(fmaf(x(i), to_code, 12582912.0f)); });
        int sum = 0;
#pragma unroll
        for (uint32 word : pack.word) sum = __dp4a(int(word), 0x01010101, sum);
        store_aligned(reinterpret_cast<uint8*>(&codes[threadIdx.x % 2][threadIdx.x / 2]), pack);
        sum += from_lane_xor(sum, 1);
        // Beside an infinity the codes mean nothing, and their product could have either sign.
        const float32 nan_if_infinite = magnitude - magnitude;
        if (threadIdx.x % 2 == 0)
            factors[threadIdx.x / 2] = make_float2(magnitude * (1.0f / 127) + nan_if_infinite, sum);
    }
};

// A block that starts at byte `shift` % 4 of `words`, which is 0 or 2. Read it at even, constant offsets only.
template <int WORDS> struct BlockInRegisters {
    uint32 words[WORDS], shift;

    INLINE float32 half(int at) const {
        return widen(float16{uint16(at % 4 ? word(at) : words[at / 4] >> shift % 4 * 8)});
    }
    INLINE uint32 word(int at) const {
        return __funnelshift_rc(words[at / 4], words[at / 4 + 1], shift % 4 * 8 + at % 4 * 8);
    }
};

// A block at an even address, as the aligned packs that hold it.
template <typename FORMAT> struct Packed {
    // With any other size, a block would not touch the same number of packs at every even address.
    static_assert(FORMAT::VALUES == 32 && FORMAT::BYTES % 16 == 2);
    static constexpr int PACKS = FORMAT::BYTES / 16 + 1, WORDS = 4 * PACKS;
    Pack<uint8> packs[PACKS];

    INLINE void load(const uint8* start, bool is_wanted) {
#pragma unroll
        for (int p = 0; p < PACKS; ++p) packs[p] = is_wanted ? load_aligned<16>(start + 16 * p) : Pack<uint8>{};
    }

    // The product with block `b` of the activations, if this one starts at byte `shift` of its packs.
    template <int CHUNK> INLINE float32 dot(uint32 shift, const Rounded<CHUNK>& x, int b) const {
        BlockInRegisters<WORDS> block;
        block.shift = shift;
#pragma unroll
        for (int i = 0; i < WORDS; ++i) block.words[i] = packs[i / 4].word[i % 4];
        drop_words(block.words, shift);
        const Pack<uint8> low = load_aligned<16>(reinterpret_cast<const uint8*>(&x.codes[0][b])),
                          high = load_aligned<16>(reinterpret_cast<const uint8*>(&x.codes[1][b]));
        int sum = 0;
#pragma unroll
        for (int w = 0; w < 4; ++w) {
            sum = __dp4a(int(FORMAT::codes(block, 4 * w)), int(low.word[w]), sum);
            sum = __dp4a(int(FORMAT::codes(block, 4 * w + 16)), int(high.word[w]), sum);
        }
        const float32 scale = FORMAT::scale(block, 0);
        return (FORMAT::ZERO ? sum - FORMAT::ZERO * x.factors[b].y : float32(sum)) * (x.factors[b].x * scale);
    }
};

// A warp takes ROWS rows of the weight for one row of activations, and each lane every 32nd block, four codes an
// instruction. The warps round the activations together, while a chunk of their rows is on its way. A weight that
// `is_settled` starts to load while the kernels before this one still run.
template <typename FORMAT, typename T, int ROWS>
__global__ void __launch_bounds__(BLOCK, 2)
    dots(T* dst, const T* src, const uint8* weight, int64 m, int64 n, int64 blocks, int64 is_settled) {
    let_next_start();
    constexpr int BYTES = FORMAT::BYTES, CHUNK = IN_FLIGHT / ROWS * 32;
    __shared__ Rounded<CHUNK> rounded;
    int64 rest = blockIdx.x;
    const int64 i = split_off(rest, m), top = (rest * (BLOCK / 32) + threadIdx.x / 32) * ROWS;
    const int lane = threadIdx.x % 32;
    const uint8* rows[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) rows[r] = weight + (min(top + r, n - 1) * blocks + lane) * BYTES;
    if (!is_settled) wait_for_previous();

    Several<float32, ROWS> totals{};
#pragma unroll 1
    for (int64 first = 0; first < blocks; first += CHUNK) {
        const int count = min(blocks - first, int64(CHUNK));
        Packed<FORMAT> packed[CHUNK / 32][ROWS];
#pragma unroll
        for (int w = 0; w < CHUNK / 32; ++w)
#pragma unroll
            for (int r = 0; r < ROWS; ++r)
                packed[w][r].load(rows[r] - uint64(rows[r]) % 16 + (first + 32 * w) * BYTES, 32 * w + lane < count);
        wait_for_previous();
        if (first) __syncthreads();
        rounded.fill(src + (i * blocks + first) * 32, count);
        __syncthreads();
#pragma unroll
        for (int w = 0; w < CHUNK / 32; ++w) {
            if (32 * w >= count) break;
#pragma unroll
            for (int r = 0; r < ROWS; ++r) totals[r] += packed[w][r].dot(uint64(rows[r]) % 16, rounded, 32 * w + lane);
        }
    }
    totals = merge_lanes(totals, 32, Add{});
#pragma unroll
    for (int r = 0; r < ROWS; ++r)
        if (lane == 0 && top + r < n) dst[i * n + top + r] = convert<T>(totals[r]);
}
