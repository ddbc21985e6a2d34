// Drawing a token from each row of logits, by a block for each row. Nothing is sorted:
// - top_k finds the k-th token by a radix select.
// - The draw is a race, which the token with the largest probability over an exponential wait wins.
// - top_p sums what ranks before the winner. If that reaches it, the race is run again among those.
#include "faults.cuh"
#include "grid.cuh"
#include "merges.cuh"
#include "packs.cuh"
#include "philox.cuh"

// A row is cut into at most SEGMENTS, and a warp takes RUN tokens of one at a time.
constexpr int SAMPLING_THREADS = 1024, SEGMENTS = 1024, RUN = 256;

// The tokens that rank no later than this one.
template <typename C> struct Cut {
    C logit;
    int token;

    INLINE bool keeps(C other, int other_token) const { return other > logit || (other == logit && other_token <= token); }
};

// Each segment's largest logit is kept, so that later passes leave out the segments that lie below a cut.
template <typename T> struct Row {
    using C = Compute<T>;
    const T* logits;
    int64 cols, segment_size;
    int segments;
    C* peaks;

    // visit(first, x) for each lane's eight tokens from `first` on. Those past the end are -inf.
    template <typename F> INLINE void walk(int segment, F visit) const {
        constexpr int N = lanes_for<T>();
#pragma unroll 1
        for (int64 run = segment * segment_size; run < min((segment + 1) * segment_size, cols); run += RUN) {
            const int64 first = run + lane_number() * 8;
            C x[8];
#pragma unroll
            for (int at = 0; at < 8; at += N) {
                const Pack<T> pack = Window<N>(first + at, cols).load(logits, 1, lowest<C>());
#pragma unroll
                for (int i = 0; i < N; ++i) x[at + i] = pack[i];
            }
            visit(int(first), x);
        }
    }

    template <typename F> INLINE void walk_from(C floor, F visit) const {
        for (int segment = threadIdx.x / 32; segment < segments; segment += blockDim.x / 32)
            if (peaks[segment] >= floor) walk(segment, visit);
    }

    // visit(logit, token) for at least those that reach the floor.
    template <typename F> INLINE void for_each_from(C floor, F visit) const {
        walk_from(floor, [&](int first, const C(&x)[8]) {
#pragma unroll
            for (int i = 0; i < 8; ++i) visit(x[i], first + i);
        });
    }

    // The first pass. It gives the row's largest logit, or NaN.
    INLINE C find_peaks() {
        const auto larger = [](C a, C b) { return maximum(a, b); };
        C highest = lowest<C>();
        for (int segment = threadIdx.x / 32; segment < segments; segment += blockDim.x / 32) {
            C peak = lowest<C>();
            walk(segment, [&](int, const C(&x)[8]) {
#pragma unroll
                for (C each : x) peak = maximum(peak, each);
            });
            highest = maximum(highest, peak = merge_lanes(peak, 32, larger));
            if (lane_number() == 0) peaks[segment] = peak;
        }
        return __syncthreads(), merge_row(highest, lowest<C>(), larger);
    }
};

// Unsigned numbers in the order of the floats, with one for both zeros, and back.
template <typename C> INLINE Word<C> key_of(C x) {
    constexpr Word<C> SIGN = Word<C>(1) << 8 * sizeof(C) - 1;
    return x < 0 ? ~bit_cast<Word<C>>(x) : bit_cast<Word<C>>(x) | SIGN;
}

template <typename C> INLINE C value_of(Word<C> key) {
    constexpr Word<C> SIGN = Word<C>(1) << 8 * sizeof(C) - 1;
    return bit_cast<C>(key & SIGN ? key ^ SIGN : ~key);
}

// The key of this `rank`, from 1 for the largest, among those that `for_each(count)` passes to `count`. There are
// `equals` of it, and `rank` becomes the rank among those.
template <typename Key, typename F> INLINE Key select_key(int& rank, int& equals, F for_each) {
    __shared__ int counts[256];
    Key found = 0, known = 0;
#pragma unroll 1
    for (int shift = 8 * sizeof(Key) - 8; shift >= 0; known |= Key(255) << shift, shift -= 8) {
        for (int digit = threadIdx.x; digit < 256; digit += blockDim.x) counts[digit] = 0;
        __syncthreads();
        for_each([&](Key key) {
            if ((key & known) == found) atomicAdd(counts + (~key >> shift & 255), 1);
        });
        __syncthreads();
        // Each warp finds the digit for itself, with eight for each lane.
        int sum = 0, all, place = lane_number() * 8;
        for (int i = 0; i < 8; ++i) sum += counts[place + i];
        int left = rank - total_of_earlier_lanes(sum, all);
        const int owner = __ffs(__ballot_sync(WHOLE_WARP, left <= sum)) - 1;
        left = __shfl_sync(WHOLE_WARP, left, owner), place = owner * 8;
        while (left > counts[place]) left -= counts[place++];
        rank = left, equals = counts[place], found |= Key(255 - place) << shift;
        __syncthreads();
    }
    return found;
}

// For a k below the row's length.
template <typename T, typename C = Compute<T>> INLINE Cut<C> first_k(const Row<T>& row, int k) {
    int rank = k, equals;
    // The largest of k segments are k logits, so none below the least of them matters.
    const C floor = k > row.segments ? lowest<C>() : value_of<C>(select_key<Word<C>>(rank, equals, [&](auto count) {
        for (int segment = threadIdx.x; segment < row.segments; segment += blockDim.x) count(key_of(row.peaks[segment]));
    }));
    const C least = value_of<C>(select_key<Word<C>>(rank = k, equals, [&](auto count) {
        row.for_each_from(floor, [&](C x, int) {
            if (x >= floor) count(key_of(x));
        });
    }));
    if (rank == equals || least == lowest<C>()) return {least, highest<int>()};
    const uint32 inverted = select_key<uint32>(rank, equals, [&](auto count) {
        row.for_each_from(least, [&](C x, int token) {
            if (x == least) count(~uint32(token));
        });
    });
    return {least, int(~inverted)};
}

struct Runner {
    float32 speed;
    int token;
};

// Probabilities are shares of the largest one.
template <typename T> struct Race {
    using C = Compute<T>;
    const Row<T>& row;
    C peak;
    float32 coldness, min_p;
    uint64 seed, offset, stream;

    INLINE float32 share(C x) const { return x == peak ? 1 : fast_exp(float32((x - peak) * coldness)); }

    INLINE float64 mass(Cut<C> cut) const {
        LongSum<float32> sum;
        row.walk_from(cut.logit, [&](int first, const C(&x)[8]) {
            sum.add(tree_sum<8>([&](int i) { return cut.keeps(x[i], first + i) ? share(x[i]) : 0.0f; }));
        });
        return merge_row(sum.value(), 0.0f, Add{});
    }

    INLINE int winner(Cut<C> cut) const {
        Runner best{0, highest<int>()};
        float32 to_beat = 0;
        row.walk_from(cut.logit, [&](int first, const C(&x)[8]) {
#pragma unroll
            for (int at = 0; at < 8; at += 4) {
                const uint4 four = philox(stream << 32 | uint32(first + at) / 4, seed, offset);
                const uint32 words[4] = {four.x, four.y, four.z, four.w};
#pragma unroll
                for (int i = 0; i < 4; ++i) {
                    const float32 p = share(x[at + i]), u = fminf(fmaf(words[i], 0x1p-32f, 0x1p-33f), 1 - 0x1p-24f);
                    // A wait is longer than its u, so most tokens lose without a logarithm.
                    if (p > to_beat * u && p >= min_p && cut.keeps(x[at + i], first + at + i))
                        if (const float32 speed = p / -log1pf(-u); speed > best.speed) best = {speed, first + at + i};
                }
            }
            to_beat = largest_magnitude<32>(best.speed);
        });
        const auto faster = [](Runner a, Runner b) { return a.speed > b.speed || (a.speed == b.speed && a.token < b.token) ? a : b; };
        return merge_row(best, {0, highest<int>()}, faster).token;
    }
};

// Each option is its number, unless its pointer has one for each row.
struct Sampling {
    const uint64* seeds;
    const uint64* offsets;
    const int64* top_ks;
    const float32* temperatures;
    const float32* top_ps;
    const float32* min_ps;
    Fault* fault;
    uint64 seed, offset;
    int64 op, top_k;
    float64 temperature, top_p, min_p;
};

template <typename T>
__global__ void __launch_bounds__(SAMPLING_THREADS) draw_tokens(int64* dst, const T* logits, int64 cols, Sampling options) {
    follow_previous();
    using C = Compute<T>;
    __shared__ C peaks[SEGMENTS];
    const int64 number = blockIdx.x, segment_size = (cols + SEGMENTS * RUN - 1) / (SEGMENTS * RUN) * RUN;
    Row<T> row{logits + number * cols, cols, segment_size, int((cols + segment_size - 1) / segment_size), peaks};
    // A warp has few loads in flight, so the whole row is sent for at once.
    if (const int64 first = threadIdx.x * segment_size; first < cols)
        prefetch(row.logits + first, min(cols - first, segment_size) * sizeof(T));
    const auto own = [&](auto* values, auto value) { return values ? values[number] : value; };
    const int64 top_k = own(options.top_ks, options.top_k);
    const float32 temperature = own(options.temperatures, options.temperature), top_p = own(options.top_ps, options.top_p), min_p = own(options.min_ps, options.min_p);
    const C peak = row.find_peaks();

    // In the order of the op's `checks_on_device`.
    const bool are_fine[] = {peak > lowest<C>(), temperature >= 0 && temperature < highest<float32>(), top_k >= 0, top_p >= 0 && top_p <= 1, min_p >= 0 && min_p <= 1};
#pragma unroll
    for (int i = 0; i < sizeof(are_fine); ++i)
        if (!are_fine[i]) {
            // Work that is already queued may look this token up.
            if (threadIdx.x == 0) *options.fault = {options.op + i, number}, dst[number] = 0;
            return;
        }

    int token = highest<int>();
    if (temperature == 0) {
        row.for_each_from(peak, [&](C x, int at) { token = x == peak ? min(token, at) : token; });
        token = merge_row(token, highest<int>(), [](int a, int b) { return min(a, b); });
    } else {
        const uint64 seed = own(options.seeds, options.seed), offset = own(options.offsets, options.offset);
        const Race<T> race{row, peak, 1 / temperature, min_p, seed, offset, options.seeds ? 0 : uint64(number)};
        Cut<C> cut = top_k && top_k < cols ? first_k(row, top_k) : Cut<C>{lowest<C>(), -1};
        const float64 enough = top_p < 1 ? top_p * race.mass(cut) : 0;
        for (bool is_kept = false; !is_kept;) {
            token = race.winner(cut), cut = {widen(row.logits[token]), token - 1};
            const float64 before = top_p < 1 ? race.mass(cut) : 0;
            is_kept = before == 0 || before < enough;
        }
    }
    if (threadIdx.x == 0) dst[number] = token;
}
