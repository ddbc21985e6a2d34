// Convolutions of half types whose channels are adjacent, with a program on their result. Channels come in whole
// packs, and an input has fewer than 2**31 elements.
#include "epilogue.cuh"
#include "grid.cuh"
#include "tiles.cuh"

constexpr int TILE_PIXELS = 128, TILE_DEPTH = 64, TILE_STAGES = 3, DEPTHWISE_LANES = 4, DEPTHWISE_PIXELS = 8;

// Position i reads the inputs from origin + i * stride on. A transposed convolution is a plain one with several
// `phases` of filters, whose results take turns along the axis, from `first_output` on.
struct PixelAxis {
    Divisor positions, phases;
    int64 taps, inputs, origin, stride, dilation, src_stride, outputs, first_output;

    INLINE int first_input(uint32 position) const { return int(origin) + int(position) * int(stride); }
    INLINE bool has_input(int input) const { return uint32(input) < uint32(inputs); }
    INLINE uint32 output(uint32 position, uint32 phase) const {
        return position * uint32(phases.value) + phase + int(first_output);
    }
};

// `channels` are the input's and `filters` the output's. The weight is (phase and filter, tap and channel), or
// (tap, channel) if it is depthwise.
struct ChannelsLastCall {
    uint8* address[16];
    const void* src;
    const void* weight;
    int64 pixels, columns, depth, src_image, weight_stride;
    Divisor channels, filters, taps_across, column_tiles;
    PixelAxis down, across;
    ResultStrides result;
};

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// A thread's share of the unfolded input and of the weight: one pack of every 32nd row of each tile.
template <typename T, int COLUMNS> struct Unfolding {
    static constexpr int APART = BLOCK / 8, PIXELS = TILE_PIXELS / APART;
    const ChannelsLastCall& call;
    int corner[PIXELS], top[PIXELS], left[PIXELS], columns_left, weight;

    INLINE Unfolding(const ChannelsLastCall& call, uint32 first_pixel, uint32 first_column) : call(call) {
#pragma unroll
        for (int i = 0; i < PIXELS; ++i) {
            uint32 rest = min(first_pixel + threadIdx.x / 8 + i * APART, uint32(call.pixels) - 1);
            left[i] = call.across.first_input(call.across.positions.split_off(rest));
            top[i] = call.down.first_input(call.down.positions.split_off(rest));
            corner[i] = rest * uint32(call.src_image) + top[i] * uint32(call.down.src_stride) +
                        left[i] * uint32(call.across.src_stride);
            left[i] = worked_out_once(left[i]), top[i] = worked_out_once(top[i]),
            corner[i] = worked_out_once(corner[i]);
        }
        const uint32 column = first_column + threadIdx.x / 8;
        columns_left = worked_out_once(int(call.columns) - int(column));
        weight = worked_out_once(column * uint32(call.weight_stride));
    }

    INLINE void fetch(uint32 stage, uint32 step) const {
        const uint32 k = step * TILE_DEPTH + threadIdx.x % 8 * 8;
        const bool is_within = k < uint32(call.depth);
        uint32 tap = k;
        const uint32 channel = call.channels.split_off(tap);
        const int x = call.taps_across.split_off(tap) * int(call.across.dilation), y = tap * int(call.down.dilation);
        const uint32 shift = y * uint32(call.down.src_stride) + x * uint32(call.across.src_stride) + channel;
        const uint32 to = Tile<T, TILE_PIXELS, TILE_DEPTH>{stage}.address(threadIdx.x / 8, threadIdx.x % 8 * 8);
        const T* const src = static_cast<const T*>(call.src);
#pragma unroll
        for (int i = 0; i < PIXELS; ++i) {
            const bool is_wanted = is_within & call.down.has_input(top[i] + y) & call.across.has_input(left[i] + x);
            copy_async(to + i * APART * 128, src + (is_wanted ? corner[i] + shift : 0), is_wanted);
        }
#pragma unroll
        for (int row = 0; row < COLUMNS; row += APART) {
            const bool is_wanted = is_within & (row < columns_left);
            const uint32 from = is_wanted ? weight + row * uint32(call.weight_stride) + k : 0;
            copy_async(to + (TILE_PIXELS + row) * 128, static_cast<const T*>(call.weight) + from, is_wanted);
        }
    }
};

// Where a column of the product lies in the result.
struct Column {
    uint32 filter, phase_across, phase_down;

    INLINE Column(const ChannelsLastCall& call, uint32 column) : phase_down(column) {
        filter = call.filters.split_off(phase_down), phase_across = call.across.phases.split_off(phase_down);
    }

    // Whether the pixel has an output in this column's phase. If not, the window is at one that exists.
    template <typename E>
    INLINE bool find(typename E::Window& window, const E& epilogue, const ChannelsLastCall& call, uint32 pixel) const {
        uint32 image = pixel;
        const uint32 x = call.across.output(call.across.positions.split_off(image), phase_across);
        const uint32 y = call.down.output(call.down.positions.split_off(image), phase_down);
        const bool exists =
            (pixel < uint32(call.pixels)) & (x < uint32(call.across.outputs)) & (y < uint32(call.down.outputs));
        window = epilogue.at(exists ? image : 0, exists ? y : 0, exists ? x : 0);
        return exists;
    }
};

#endif

// A block multiplies TILE_PIXELS rows of the unfolded input by COLUMNS filters, with 64 rows for each of two warp
// groups. The result passes through shared memory, so that each thread gets whole packs of channels for the program.
// Meanwhile the processor's other blocks keep the tensor cores busy.
template <typename P, typename LANES, int PER_CHANNEL, int COLUMNS>
__global__ void __launch_bounds__(BLOCK, COLUMNS > 64 ? 2 : 3)
    tiled_convolution(const __grid_constant__ ChannelsLastCall call) {
    let_next_start();
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    using T = BufferType<P, P::WRITES>;
    using Pixels = Tile<T, TILE_PIXELS, TILE_DEPTH>;
    using Filters = Tile<T, COLUMNS, TILE_DEPTH>;
    using After = Epilogue<P, LANES, PER_CHANNEL>;
    constexpr int STAGE_BYTES = Pixels::BYTES + Filters::BYTES;
    extern __shared__ __align__(16) uint8 shared[];
    uint32 tile = blockIdx.x;
    const uint32 first_column = call.column_tiles.split_off(tile) * COLUMNS, first_pixel = tile * TILE_PIXELS;
    const uint32 steps = (uint32(call.depth) + TILE_DEPTH - 1) / TILE_DEPTH, ring = Pixels::first_in(shared).start;
    const Unfolding<T, COLUMNS> operands(call, first_pixel, first_column);
    const auto fetch = [&](uint32 step) {
        if (step < steps) operands.fetch(ring + step % TILE_STAGES * STAGE_BYTES, step);
        end_group_of_copies();
    };
    wait_for_previous();
#pragma unroll 1
    for (int step = 0; step < TILE_STAGES - 1; ++step) fetch(step);
    if (const uint32 column = first_column + threadIdx.x / TILE_PIXELS * 64;
        After::PER_PIXEL && column < call.columns) {
        const Column place(call, column);
        const After after(call.address, call.result, place.filter, 0);
        typename After::Window window;
        place.find(window, after, call, first_pixel + threadIdx.x % TILE_PIXELS), after.prefetch(window);
    }

    // Not cleared, since the first product overwrites them.
    float32 totals[COLUMNS / 8][4];
    const int top = in_all_lanes(threadIdx.x / 128 * 64);
#pragma unroll 1
    for (uint32 step = 0; step < steps; ++step) {
        wait_for_tiles<TILE_STAGES - 2>();
        const Pixels pixels{ring + step % TILE_STAGES * STAGE_BYTES};
        start_product_transposed(totals, pixels, top, Filters{pixels.end()}, step > 0);
        fetch(step + TILE_STAGES - 1);
        wait_for_products<0>(totals);
    }
    __syncthreads();

    // The padding puts eight rows of one column in different banks.
    const auto staged = reinterpret_cast<T(*)[COLUMNS + 8]>(shared);
    const uint32 row = threadIdx.x / 32 * 16 + lane_number() / 4;
#pragma unroll
    for (int piece = 0; piece < COLUMNS / 8; ++piece)
#pragma unroll
        for (int half = 0; half < 2; ++half)
            *reinterpret_cast<uint32*>(&staged[row + 8 * half][8 * piece + threadIdx.x % 4 * 2]) =
                half_pair<T>(totals[piece][2 * half], totals[piece][2 * half + 1]);

    // Neighbouring threads follow the first destination: along its channels if those are adjacent, else its pixels.
    constexpr int ACROSS = COLUMNS / 8, DOWN = BLOCK / ACROSS, AT_ONCE = After::PER_PIXEL ? 2 : 1;
    const uint32 column = (LANES::PACKED & 1 ? threadIdx.x % ACROSS : threadIdx.x / DOWN) * 8;
    const bool has_column = first_column + column < uint32(call.columns);
    const Column place(call, has_column ? first_column + column : 0);
    After after(call.address, call.result, place.filter, call.filters.value);
    after.load_channels();
    __syncthreads();
#pragma unroll 1
    for (uint32 pixel = LANES::PACKED & 1 ? threadIdx.x / ACROSS : threadIdx.x % DOWN;
         has_column && pixel < TILE_PIXELS; pixel += AT_ONCE * DOWN) {
        typename After::Window windows[AT_ONCE];
        bool exists[AT_ONCE];
#pragma unroll
        for (int w = 0; w < AT_ONCE; ++w)
            exists[w] = place.find(windows[w], after, call, first_pixel + pixel + w * DOWN), after.load(windows[w]);
#pragma unroll
        for (int w = 0; w < AT_ONCE; ++w)
            if (exists[w]) after.finish(windows[w], load_aligned<8>(&staged[pixel + w * DOWN][column]));
    }
#endif
}

// A thread takes a few channels of DEPTHWISE_PIXELS neighbouring outputs, which share most of their inputs. Here
// `across.positions` counts such runs, `column_tiles` the threads of a pixel, and `pixels` all threads.
template <typename P, typename LANES, int PER_CHANNEL, int TAPS, int STRIDE, int DILATION>
__global__ void __launch_bounds__(BLOCK / 2, 4) depthwise_convolution(const __grid_constant__ ChannelsLastCall call) {
    let_next_start();
    using T = BufferType<P, P::WRITES>;
    constexpr int N = DEPTHWISE_LANES, PIXELS = DEPTHWISE_PIXELS;
    constexpr int SPAN = (PIXELS - 1) * STRIDE + (TAPS - 1) * DILATION + 1;
    uint32 image = thread_number();
    if (image >= uint32(call.pixels)) return;
    // Rows come before runs, so that a block's threads share the inputs above and below in L1.
    const uint32 channel = call.column_tiles.split_off(image) * N, y = call.down.positions.split_off(image);
    const uint32 x = call.across.positions.split_off(image) * PIXELS;
    const int left = call.across.first_input(x), pitch = call.across.src_stride;
    const T* const src = static_cast<const T*>(call.src) + image * call.src_image + channel;
    const T* weight = static_cast<const T*>(call.weight) + channel;
    float32 totals[PIXELS][N] = {};
    wait_for_previous();
#pragma unroll(TAPS <= 3 ? 3 : 1)
    for (int tap = 0; tap < int(call.down.taps); ++tap) {
        const int input = call.down.first_input(y) + tap * int(call.down.dilation);
        const uint32 width = call.down.has_input(input) ? call.across.inputs : 0;
        const T* const row = src + (input * call.down.src_stride + int64(left) * pitch);
        Pack<T, N> inputs[SPAN] = {};
#pragma unroll
        for (int i = 0; i < SPAN; ++i)
            if (uint32(left + i) < width) inputs[i] = load_aligned<N>(row + i * pitch);
#pragma unroll
        for (int t = 0; t < TAPS; ++t, weight += call.weight_stride) {
            const Pack<T, N> factors = load_aligned<N>(weight);
#pragma unroll
            for (int p = 0; p < PIXELS; ++p)
#pragma unroll
                for (int i = 0; i < N; ++i) totals[p][i] += inputs[p * STRIDE + t * DILATION][i] * factors[i];
        }
    }
    Epilogue<P, LANES, PER_CHANNEL> after(call.address, call.result, channel, call.filters.value);
    after.load_channels();
#pragma unroll
    for (int p = 0; p < PIXELS; ++p) {
        if (x + p >= uint32(call.across.outputs)) return;
        auto window = after.at(image, y, x + p);
        after.load(window), after.finish(window, Pack<T, N>::from([&](int i) { return totals[p][i]; }));
    }
}
