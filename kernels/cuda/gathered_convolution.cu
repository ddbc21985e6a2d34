// A whole convolution in one launch, for small ones and for those with small groups. It is a matrix product in which
// each warp gathers one operand straight from the input, so nothing is unfolded or transposed in memory. The weight is
// dense, and everything counts in 32 bits.
//
// A warp takes a tile of pixels and filters, and goes through the terms of their sums in steps of 32. The warps along y
// share one tile: they take the steps in turn, and add up their sums at the end.
#include "packs.cuh"
#include "tensor_cores.cuh"

constexpr int STEP = 32, MOST_PADDED_TAPS = 31;

// Output o and tap t read input o * stride + t * dilation + origin. If the axis has padding, each tap has a bit, from
// `first_bit` on: a pixel sets the bits of its taps that read padding, and a term sets the bit of its own tap. Without
// padding, `first_bit` is 0.
struct GatheredAxis {
    Divisor outputs, taps;
    int64 inputs, stride, dilation, origin, src_stride, first_bit;

    // Splits this axis off a pixel's number. Its taps that read padding are added to `hidden`.
    INLINE int offset_of_pixel(uint32& pixel, uint32& hidden) const {
        const int first = outputs.split_off(pixel) * int(stride) + int(origin);
#pragma unroll 1
        for (int tap = 0; tap < (first_bit ? int(taps.value) : 0); ++tap)
            hidden |= uint32(first + tap * int(dilation)) < uint32(inputs) ? 0 : uint32(first_bit) << tap;
        return first * int(src_stride);
    }

    INLINE int offset_of_term(uint32& term, uint32& bits) const {
        const uint32 tap = taps.split_off(term);
        bits |= uint32(first_bit) << tap % 32;
        return tap * int(dilation) * int(src_stride);
    }
};

// `filters` and `depth`, the terms of a sum, count within a group.
struct Gathering {
    GatheredAxis down, across;
    Divisor plane, filter_tiles, groups;
    int64 pixels, filters, depth, src_batch, src_group, src_channel;
};

// The bit of a term past the last one, which every pixel hides.
constexpr uint32 NO_TERM = 1u << MOST_PADDED_TAPS;

struct alignas(8) Term {
    int offset;
    uint32 bits;
};

INLINE Term term_of(const Gathering& g, uint32 number) {
    uint32 bits = number < uint32(g.depth) ? 0 : NO_TERM;
    const int across = g.across.offset_of_term(number, bits), down = g.down.offset_of_term(number, bits);
    return {int(number * uint32(g.src_channel)) + down + across, bits};
}

template <typename T> struct Pixel {
    const T* corner;
    uint32 hidden;

    // Pixels past the last repeat it.
    INLINE void find(const Gathering& g, const T* src, uint32 number) {
        number = min(number, uint32(g.pixels) - 1), hidden = NO_TERM;
        const int across = g.across.offset_of_pixel(number, hidden), down = g.down.offset_of_pixel(number, hidden);
        corner = worked_out_once(src + (int(number * uint32(g.src_batch)) + down + across));
    }

    // The bits of the input for this term, or 0 for padding. It is PTX because the compiler would work out all the
    // conditions first, and then wait for each load in turn.
    INLINE uint32 operator[](Term term) const {
        uint32 bits = 0;
#define LOAD_UNLESS_HIDDEN(BYTES, TYPE)                                                                                \
    asm volatile("{.reg .pred p; .reg .b32 both; .reg .b64 at; and.b32 both, %1, %2; setp.eq.u32 p, both, 0;"          \
                 "mad.wide.s32 at, %3, " #BYTES ", %4; @p ld.global." #TYPE " %0, [at];}"                              \
                 : "+r"(bits)                                                                                          \
                 : "r"(hidden), "r"(term.bits), "r"(term.offset), "l"(corner))
        if constexpr (is_half<T>) LOAD_UNLESS_HIDDEN(2, u16);
        else LOAD_UNLESS_HIDDEN(4, u32);
        return bits;
    }
};

template <int PIXELS, int FILTERS> struct WarpTile {
    uint32 group, filter, pixel;

    INLINE WarpTile(const Gathering& g) : pixel(blockIdx.x) {
        filter = g.filter_tiles.split_off(pixel) * FILTERS, group = g.groups.split_off(pixel);
        pixel = (pixel * (blockDim.x / 32) + threadIdx.x / 32) * PIXELS;
    }

    // Filters past the last repeat it.
    INLINE uint32 filter_of_all(const Gathering& g, int f) const {
        return group * uint32(g.filters) + min(filter + f, uint32(g.filters) - 1);
    }

    template <typename T> INLINE const T* weights(const Gathering& g, const T* weight, int f) const {
        return weight + filter_of_all(g, f) * uint32(g.depth);
    }

    // What a sum starts with.
    template <typename T> INLINE float32 start_of(const Gathering& g, const T* bias, int f) const {
        return bias && threadIdx.y == 0 ? widen(bias[filter_of_all(g, f)]) : 0;
    }

    // Add up the block's sums for ROWS filters and 32 pixels from (f, p) on, and write them. put(sums) stores this
    // warp's. Each warp then reads about ROWS sums: with more warps to a tile, those of fewer filters.
    template <int ROWS, typename T, typename F>
    INLINE void deliver(const Gathering& g, T* dst, int f, int p, F put) const {
        const auto sums = partial_sums() + threadIdx.x / 32 * blockDim.y;
        __syncthreads(), put(sums[threadIdx.y]), __syncthreads();
        uint32 image = pixel + p + lane_number();
        const int rows = image < uint32(g.pixels) ? min(ROWS, int(g.filters) - int(filter + f)) : 0;
        const uint32 within = g.plane.split_off(image), plane = g.plane.value, last = blockDim.y - 1;
        dst += (image * uint32(g.groups.value * g.filters) + filter_of_all(g, f)) * plane + within;
        float32 sum = 0;
#pragma unroll
        for (int i = 0; i < (ROWS > BLOCK / 32 ? ROWS : BLOCK / 32); ++i) {
            const int row = threadIdx.y + (i & ~last);
            sum = (i & last ? sum : 0) + sums[i & last][row % ROWS][lane_number()];
            if (((i & last) == last) & (row < rows)) dst[row * plane] = convert<T>(sum);
        }
    }

    // Shared memory for each warp's sums. The padding spreads a tensor core's result over the banks.
    static INLINE auto& partial_sums() {
        __shared__ __align__(16) float32 sums[BLOCK / 32][FILTERS < 16 ? FILTERS : 16][36];
        return sums;
    }
};

// For a half type. A warp has 32 pixels. The order of a sum's terms is free, so a lane takes 8 adjacent ones, which are
// one pack of each filter.
template <typename T, int FILTERS>
__global__ void __launch_bounds__(BLOCK, 2)
    gather_for_tensor_cores(T* dst, const T* src, const T* weight, const T* bias, Gathering g) {
    follow_previous();
#if __CUDA_ARCH__ >= 800
    const WarpTile<32, FILTERS> tile(g);
    const int row = lane_number() / 4, mine = threadIdx.x % 4 * 8, depth = g.depth;
    Pixel<T> pixels[4];
#pragma unroll
    for (int p = 0; p < 4; ++p) pixels[p].find(g, src + tile.group * g.src_group, tile.pixel + 8 * p + row);
    const bool is_aligned = (uint64(weight) / 2 | depth) % 8 == 0;
    float32 totals[2][FILTERS / 8][4];
#pragma unroll
    for (int i = 0; i < FILTERS / 2; ++i) {
        const int n = i / 4, c = i % 4;
        totals[0][n][c] = totals[1][n][c] = tile.start_of(g, bias, 8 * n + threadIdx.x % 4 * 2 + c % 2);
    }
    for (int first = STEP * threadIdx.y; first < depth; first += STEP * blockDim.y) {
        const Term of_lane = term_of(g, first + lane_number());
        uint32 inputs[8][4];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const Term term{__shfl_sync(~0u, of_lane.offset, mine + i), __shfl_sync(~0u, of_lane.bits, mine + i)};
#pragma unroll
            for (int p = 0; p < 4; ++p) inputs[i][p] = pixels[p][term];
        }
        const auto multiply = [&](auto load) {
            Pack<T> factors[FILTERS / 8];
#pragma unroll
            for (int n = 0; n < FILTERS / 8; ++n) factors[n] = load(tile.weights(g, weight, 8 * n + row));
            const auto pair = [&](int i, int p) { return __byte_perm(inputs[i][p], inputs[i + 1][p], 0x5410); };
#pragma unroll
            for (int i = 0; i < 8; i += 4)
#pragma unroll
                for (int p = 0; p < 4; p += 2) {
                    const Fragments left{{pair(i, p), pair(i, p + 1), pair(i + 2, p), pair(i + 2, p + 1)}};
#pragma unroll
                    for (int n = 0; n < FILTERS / 8; ++n)
                        multiply_add<T>(totals[p / 2][n], left, factors[n].word[i / 2], factors[n].word[i / 2 + 1]);
                }
        };
        const int at = first + mine;
        if (is_aligned)
            multiply([&](const T* filter) { return at < depth ? load_aligned<8>(filter + at) : Pack<T>{}; });
        else
            multiply([&](const T* filter) {
                return Pack<T>::from_bits([&](int i) { return at + i < depth ? filter[at + i].bits : 0; });
            });
    }
#pragma unroll
    for (int f = 0; f < FILTERS; f += 16)
        tile.template deliver<16>(g, dst, f, 0, [&](auto& sums) {
#pragma unroll
            for (int i = 0; i < 16; ++i) {
                const int m = i / 8, n = i / 4 % 2, c = i % 4;
                sums[8 * n + threadIdx.x % 4 * 2 + c % 2][16 * m + c / 2 * 8 + row] = totals[m][f / 8 + n][c];
            }
        });
#endif
}

// Without the tensor cores. A lane has every 32nd pixel of its warp's tile, for all filters. All lanes need the same
// terms and weights, so each step's pass through shared memory.
template <typename T, int FILTERS, int PIXELS>
__global__ void __launch_bounds__(BLOCK, 2)
    gather_for_lanes(T* dst, const T* src, const T* weight, const T* bias, Gathering g) {
    follow_previous();
    constexpr int AT_ONCE = 16 / PIXELS;
    __shared__ Term all_terms[BLOCK / 32][STEP];
    const WarpTile<32 * PIXELS, FILTERS> tile(g);
    const int warp = threadIdx.x / 32 * blockDim.y + threadIdx.y, depth = g.depth;
    Term* const terms = all_terms[warp];
    auto& weights = tile.partial_sums()[warp];
    Pixel<T> pixels[PIXELS];
#pragma unroll
    for (int p = 0; p < PIXELS; ++p)
        pixels[p].find(g, src + tile.group * g.src_group, tile.pixel + 32 * p + lane_number());
    float32 totals[PIXELS][FILTERS];
#pragma unroll
    for (int i = 0; i < PIXELS * FILTERS; ++i) totals[i / FILTERS][i % FILTERS] = tile.start_of(g, bias, i % FILTERS);
    for (int first = STEP * threadIdx.y; first < depth; first += STEP * blockDim.y) {
        const int mine = first + lane_number();
        __syncwarp();
        terms[lane_number()] = term_of(g, mine);
#pragma unroll
        for (int f = 0; f < FILTERS; ++f) {
            const float32 factor = widen(tile.weights(g, weight, f)[min(mine, depth - 1)]);
            weights[f][lane_number()] = mine < depth ? factor : 0;
        }
        __syncwarp();
#pragma unroll 1
        for (int at = 0; at < min(STEP, depth - first); at += AT_ONCE) {
            float32 inputs[AT_ONCE][PIXELS];
#pragma unroll
            for (int i = 0; i < AT_ONCE; ++i)
#pragma unroll
                for (int p = 0; p < PIXELS; ++p) inputs[i][p] = Pack<T, 4 / sizeof(T)>{{pixels[p][terms[at + i]]}}[0];
#pragma unroll
            for (int four = 0; four < AT_ONCE; four += 4)
#pragma unroll
                for (int f = 0; f < FILTERS; ++f) {
                    const Pack<float32> factors = load_aligned<4>(&weights[f][at + four]);
#pragma unroll
                    for (int i = 0; i < 4; ++i)
#pragma unroll
                        for (int p = 0; p < PIXELS; ++p) totals[p][f] += inputs[four + i][p] * factors[i];
                }
        }
    }
#pragma unroll
    for (int p = 0; p < PIXELS; ++p)
        tile.template deliver<FILTERS>(g, dst, 0, 32 * p, [&](auto& sums) {
#pragma unroll
            for (int f = 0; f < FILTERS; ++f) sums[f][lane_number()] = totals[p][f];
        });
}
