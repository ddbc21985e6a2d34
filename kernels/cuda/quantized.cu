// Q4_0 and Q8_0. A block is a float16 scale and the codes of 32 values, at any byte address.
#include "grid.cuh"
#include "merges.cuh"
#include "packs.cuh"

enum class Format { q4_0, q8_0 };

template <Format FORMAT> constexpr int BLOCK_BYTES = FORMAT == Format::q4_0 ? 18 : 34;

INLINE float32 scale_of(const uint8* block) { return widen(float16{uint16(block[0] | block[1] << 8)}); }
INLINE float32 reciprocal(float32 scale) { return scale == 0 ? 0.0f : 1 / scale; }

// The same for the 32 lanes of a warp. NaN wins.
INLINE float32 largest_magnitude(float32 x) {
    return merge_lanes(fabsf(x), 32, [](float32 a, float32 b) { return maximum(a, b); });
}

// A warp for each block, and a lane for each value.
template <Format FORMAT, typename T>
__global__ void __launch_bounds__(BLOCK) quantize(uint8* dst, const T* src, int64 count) {
    follow_previous();
    if (thread_number() >= count) return;
    const int lane = threadIdx.x % 32;
    uint8* block = dst + thread_number() / 32 * BLOCK_BYTES<FORMAT>;
    const float32 x = float32(widen(src[thread_number()])), magnitude = largest_magnitude(x);
    float32 scale;
    if constexpr (FORMAT == Format::q4_0) {
        scale = __shfl_sync(WHOLE_WARP, x, __ffs(__ballot_sync(WHOLE_WARP, fabsf(x) == magnitude)) - 1) / -8;
        const int code = min(max(int(__fadd_rn(__fmul_rn(x, reciprocal(scale)), 8.5f)), 0), 15);
        const int high = __shfl_down_sync(WHOLE_WARP, code, 16);
        if (lane < 16) block[2 + lane] = code | high << 4;
    } else {
        scale = magnitude / 127;
        block[2 + lane] = int(roundf(__fmul_rn(x, reciprocal(scale))));
    }
    if (lane < 2) block[lane] = convert<float16>(scale).bits >> 8 * lane;
}

// A thread for each window of dst.
template <Format FORMAT, typename T>
__global__ void __launch_bounds__(BLOCK) dequantize(T* dst, const uint8* src, int64 count) {
    follow_previous();
    constexpr int N = lanes_for<T>();
    const int64 first = thread_number() * N;
    if (first >= count) return;
    const uint8* block = src + first / 32 * BLOCK_BYTES<FORMAT>;
    const int j = first % 32;
    const float32 scale = scale_of(block);
    Window<N>(first, count).store(dst, Pack<T>::from([&](int i) {
                                      const int code = FORMAT == Format::q4_0
                                                           ? (block[2 + j % 16 + i] >> j / 16 * 4 & 15) - 8
                                                           : int((signed char)block[2 + j + i]);
                                      return code * scale;
                                  }));
}

// Activations as int8, with each block's scale and the sum of its codes. A warp for each block.
template <typename T>
__global__ void __launch_bounds__(BLOCK) round_activations(uint8* codes, float2* factors, const T* src, int64 count) {
    follow_previous();
    if (thread_number() >= count) return;
    const float32 x = float32(widen(src[thread_number()])), scale = largest_magnitude(x) / 127;
    const int code = min(max(__float2int_rn(x * reciprocal(scale)), -127), 127), sum = merge_lanes(code, 32, Add{});
    codes[thread_number()] = code;
    if (threadIdx.x % 32 == 0) factors[thread_number() / 32] = make_float2(scale, sum);
}

constexpr int ROWS_PER_WARP = 2;

// A warp takes a few rows of the weight for one row of activations, and each lane every 32nd block, four codes an
// instruction.
template <Format FORMAT, typename T>
__global__ void __launch_bounds__(BLOCK)
    dots(T* dst, const uint8* codes, const float2* factors, const uint8* weight, int64 m, int64 n, int64 blocks) {
    let_next_start();
    int64 rest = thread_number() / 32;
    const int64 i = split_off(rest, m), first_row = rest * ROWS_PER_WARP;
    const int64 pitch = blocks * BLOCK_BYTES<FORMAT>;
    if (threadIdx.x % 32 == 0 && first_row < n)
        prefetch(weight + first_row * pitch, min(n - first_row, int64(ROWS_PER_WARP)) * pitch);
    wait_for_previous();
    if (first_row >= n) return;
    const Window<16> whole(0, 16);
    float32 totals[ROWS_PER_WARP] = {};
    for (int64 b = threadIdx.x % 32; b < blocks; b += 32) {
        const Pack<uint8> x[2] = {
            load_aligned<16>(codes + (i * blocks + b) * 32), load_aligned<16>(codes + (i * blocks + b) * 32 + 16)};
        const float2 factor = factors[i * blocks + b];
#pragma unroll
        for (int r = 0; r < ROWS_PER_WARP; ++r) {
            const uint8* block = weight + (min(first_row + r, n - 1) * blocks + b) * BLOCK_BYTES<FORMAT>;
            const Pack<uint8> low = whole.load(block + 2), high = FORMAT == Format::q4_0 ? low : whole.load(block + 18);
            int sum = 0;
#pragma unroll
            for (int w = 0; w < 4; ++w) {
                sum = __dp4a(
                    int(FORMAT == Format::q4_0 ? low.word[w] & 0x0F0F0F0F : low.word[w]), int(x[0].word[w]), sum);
                sum = __dp4a(
                    int(FORMAT == Format::q4_0 ? high.word[w] >> 4 & 0x0F0F0F0F : high.word[w]), int(x[1].word[w]),
                    sum);
            }
            totals[r] += (FORMAT == Format::q4_0 ? sum - 8 * factor.y : float32(sum)) * (factor.x * scale_of(block));
        }
    }
#pragma unroll
    for (int r = 0; r < ROWS_PER_WARP; ++r) {
        const float32 total = merge_lanes(totals[r], 32, Add{});
        if (threadIdx.x % 32 == 0 && first_row + r < n) dst[i * n + first_row + r] = convert<T>(total);
    }
}
