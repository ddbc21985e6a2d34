// The kernels around cuBLAS for convolutions, and a direct one for groups with few outputs, such as depthwise ones.
#include "grid.cuh"
#include "packs.cuh"

// Forward, output o and tap t read input o * stride + t * dilation + origin. Transposed, input i and tap t add to
// output i * stride + t * dilation + origin.
struct Axis {
    int64 inputs, outputs, taps, stride, dilation, origin, src_stride, dst_stride;
};

// Channels are counted within one group.
struct Geometry {
    Axis down, across;
    int64 groups, inputs, outputs, src_batch, src_channel, dst_batch, dst_channel;
};

// The input that an output and a tap are linked to, or -1.
template <bool TRANSPOSED> INLINE int64 linked(const Axis& axis, int64 output, int64 tap) {
    int64 input = TRANSPOSED ? output - tap * axis.dilation - axis.origin
                             : output * axis.stride + tap * axis.dilation + axis.origin;
    if (input < 0 || (TRANSPOSED && axis.stride > 1 && split_off(input, axis.stride))) return -1;
    return input < axis.inputs ? input : -1;
}

// Finding an element costs more than moving it, so a thread that unfolds or folds takes several channels.
constexpr int UNFOLDED = 8, FOLDED = 16;

// im2col into (batch, channel, tap, position), with rows of `pitch`. A thread writes 4 bytes or more for every tap, so
// the input that it reads again stays in cache.
template <typename T>
__global__ void __launch_bounds__(BLOCK) unfold(T* columns, const T* src, int64 pitch, int64 total, Geometry g) {
    follow_previous();
    constexpr int N = sizeof(T) < 4 ? 2 : 1;
    int64 entry = thread_number();
    if (entry >= total) return;
    const int64 position = split_off(entry, pitch / N) * N, inputs = g.groups * g.inputs;
    const int64 channel = split_off(entry, (inputs + UNFOLDED - 1) / UNFOLDED) * UNFOLDED;
    const int64 channel_size = g.down.taps * g.across.taps * pitch;
    const int channels = min(inputs - channel, int64(UNFOLDED));
    columns += (entry * inputs + channel) * channel_size + position;
    src += entry * g.src_batch + channel * g.src_channel;
    int64 row[N], column[N];
#pragma unroll
    for (int i = 0; i < N; ++i) column[i] = split_off(row[i] = position + i, g.across.outputs);
    for (int64 down = 0; down < g.down.taps; ++down) {
#pragma unroll 1
        for (int64 across = 0; across < g.across.taps; ++across, columns += pitch) {
            T terms[UNFOLDED][N];
#pragma unroll
            for (int i = 0; i < N; ++i) {
                const int64 y = linked<false>(g.down, row[i], down), x = linked<false>(g.across, column[i], across);
                const int wanted = (y | x) < 0 ? 0 : channels;
                const T* from = src + y * g.down.src_stride + x * g.across.src_stride;
#pragma unroll
                for (int c = 0; c < UNFOLDED; ++c, from += g.src_channel) terms[c][i] = c < wanted ? *from : T(0);
            }
            T* to = columns;
#pragma unroll
            for (int c = 0; c < UNFOLDED; ++c, to += channel_size) {
                if (c >= channels) break;
                if constexpr (N == 1) *to = terms[c][0];
                else store_aligned(to, Pack<T, N>::from_bits([&](int i) { return terms[c][i]; }));
            }
        }
    }
}

// The first output element of this thread, in a dense (batch, channel, row, column) order, if each takes `channels`.
struct Output {
    int64 entry, channel, row, column;

    INLINE Output(const Geometry& g, int channels) : entry(thread_number()) {
        column = split_off(entry, g.across.outputs);
        row = split_off(entry, g.down.outputs);
        channel = split_off(entry, (g.groups * g.outputs + channels - 1) / channels) * channels;
    }

    template <typename T> INLINE void write(T* dst, const T* bias, int c, Compute<T> sum, const Geometry& g) const {
        const int64 at = entry * g.dst_batch + row * g.down.dst_stride + column * g.across.dst_stride;
        dst[at + (channel + c) * g.dst_channel] = convert<T>(bias ? sum + widen(bias[channel + c]) : sum);
    }
};

// Visit the (tap, input) pairs of one output position along an axis.
template <bool TRANSPOSED, typename F> INLINE void for_each_tap(const Axis& axis, int64 output, F visit) {
    if (TRANSPOSED && axis.dilation == 1) {
        // Only every stride-th tap lands here.
        int64 input = output - axis.origin;
        if (input < 0) return;
        for (int64 tap = split_off(input, axis.stride); tap < axis.taps && input >= 0; tap += axis.stride, --input)
            if (input < axis.inputs) visit(tap, input);
        return;
    }
    for (int64 tap = 0; tap < axis.taps; ++tap)
        if (const int64 input = linked<TRANSPOSED>(axis, output, tap); input >= 0) visit(tap, input);
}

// col2im from unrounded (batch, channel, tap, input position) products. Each output gathers its terms: no atomics.
template <typename T>
__global__ void __launch_bounds__(BLOCK)
    fold(T* dst, const Compute<T>* columns, const T* bias, int64 pitch, int64 total, Geometry g) {
    follow_previous();
    if (thread_number() >= total) return;
    const Output out(g, FOLDED);
    const int64 channel_size = g.down.taps * g.across.taps * pitch;
    const int channels = min(g.groups * g.outputs - out.channel, int64(FOLDED));
    columns += (out.entry * g.groups * g.outputs + out.channel) * channel_size;
    Compute<T> sums[FOLDED] = {};
    for_each_tap<true>(g.down, out.row, [&](int64 down, int64 y) {
        for_each_tap<true>(g.across, out.column, [&](int64 across, int64 x) {
            const Compute<T>* terms = columns + (down * g.across.taps + across) * pitch + y * g.across.inputs + x;
#pragma unroll
            for (int c = 0; c < FOLDED; ++c, terms += channel_size) sums[c] += c < channels ? *terms : 0;
        });
    });
#pragma unroll
    for (int c = 0; c < FOLDED; ++c)
        if (c < channels) out.write(dst, bias, c, sums[c], g);
}

// A thread for each output, with a dense weight.
template <bool TRANSPOSED, typename T>
__global__ void __launch_bounds__(BLOCK)
    direct(T* dst, const T* src, const T* weight, const T* bias, int64 total, Geometry g) {
    follow_previous();
    if (thread_number() >= total) return;
    const Output out(g, 1);
    int64 group = out.channel;
    const int64 member = split_off(group, g.outputs);
    Compute<T> sum = 0;
    for (int64 c = 0; c < g.inputs; ++c) {
        const T* image = src + out.entry * g.src_batch + (group * g.inputs + c) * g.src_channel;
        const T* filter =
            weight + (TRANSPOSED ? (group * g.inputs + c) * g.outputs + member : out.channel * g.inputs + c) *
                         g.down.taps * g.across.taps;
        for_each_tap<TRANSPOSED>(g.down, out.row, [&](int64 down, int64 y) {
            for_each_tap<TRANSPOSED>(g.across, out.column, [&](int64 across, int64 x) {
                sum += widen(image[y * g.down.src_stride + x * g.across.src_stride]) *
                       widen(filter[down * g.across.taps + across]);
            });
        });
    }
    out.write(dst, bias, 0, sum, g);
}

constexpr int TURNS = 3, TAPS = 8, DEPTHWISE_THREADS = 128;

// Depthwise along adjacent rows with stride 1, which are short enough for 32-bit arithmetic. Finding a row costs more
// than its taps, so a thread makes TURNS windows of it, `threads` windows apart. Without dilation, the aligned input
// around a window serves TAPS taps.
template <typename T>
__global__ void __launch_bounds__(DEPTHWISE_THREADS, sizeof(T) < 8 ? 5 : 3)
    depthwise(T* dst, const T* src, const T* weight, const T* bias, int64 threads, int64 total, Geometry g) {
    follow_previous();
    using C = Compute<T>;
    constexpr int N = lanes_for<T>(), PACKS = TAPS / N + 2;
    int64 entry = thread_number();
    if (entry >= total) return;
    const int64 number = split_off(entry, threads), row = split_off(entry, g.down.outputs),
                channel = split_off(entry, g.groups);
    dst += entry * g.dst_batch + channel * g.dst_channel + row * g.down.dst_stride;
    src += entry * g.src_batch + channel * g.src_channel;
    const int first = Window<N>::of(dst, number, 0).first, step = threads * N, inputs = g.across.inputs;
    const int together = g.across.dilation == 1 ? TAPS : 1;
    const C shift = bias ? widen(bias[channel]) : 0;
    C sums[TURNS][N] = {};
    for_each_tap<false>(g.down, row, [&](int64 down, int64 y) {
        const T *filter = weight + (channel * g.down.taps + down) * g.across.taps, *line = src + y * g.down.src_stride;
        for (int tap = 0; tap < int(g.across.taps); tap += together) {
            const int x = first + int(g.across.origin) + tap * int(g.across.dilation);
            const int lead = uint64(line + x) / sizeof(T) % N, taps = min(int(g.across.taps) - tap, together);
            Pack<T> packs[TURNS][PACKS];
#pragma unroll
            for (int u = 0; u < TURNS; ++u) {
                const int at = x - lead + u * step;
                const T* from = line + at;
#pragma unroll
                for (int p = 0; p < PACKS; ++p)
                    packs[u][p] =
                        uint32(at + p * N + N - 1) < inputs + N - 1 ? load_aligned<N>(from + p * N) : Pack<T>{};
            }
            C factors[TAPS];
#pragma unroll
            for (int t = 0; t < TAPS; ++t) factors[t] = widen(t < taps ? (filter + tap)[t] : T{});
#pragma unroll
            for (int u = 0; u < TURNS; ++u) {
                C terms[N + TAPS];
#pragma unroll
                for (int i = 0; i < N + TAPS; ++i)
                    terms[i] = shifted(packs[u][i / N], packs[u][i / N + 1], lead * sizeof(T))[i % N];
                if (const int at = x + u * step; at < 0 || at + N + TAPS > inputs) {
#pragma unroll
                    for (int i = 0; i < N + TAPS; ++i) terms[i] = uint32(at + i) < inputs ? terms[i] : 0;
                }
#pragma unroll
                for (int t = 0; t < TAPS; ++t)
#pragma unroll
                    for (int i = 0; i < N; ++i)
                        if (t < taps) sums[u][i] += terms[t + i] * factors[t];
            }
        }
    });
#pragma unroll
    for (int u = 0; u < TURNS; ++u)
        Window<N>(first + u * step, int(g.across.outputs)).store(dst, Pack<T>::from([&](int i) {
                                                                     return sums[u][i] + shift;
                                                                 }));
}
