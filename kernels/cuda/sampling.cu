// Draws a token from each row of logits, with a block for each row. Nothing is sorted:
// - top_k moves the tokens near the top to shared memory if they fit, and finds the k-th by a radix select.
// - The draw is a race. Each token's speed is its probability divided by an exponential random wait, and the fastest
//   wins.
// - top_p sums the probabilities that rank before the winner. If that sum reaches top_p, those tokens race again.
#include "faults.cuh"
#include "grid.cuh"
#include "merges.cuh"
#include "packs.cuh"
#include "philox.cuh"

constexpr int SAMPLING_THREADS = 1024, RUN = 8, SHORTLIST_BYTES = 40960;

// The tokens that rank no later than this one.
template <typename C> struct Cut {
    C logit;
    int token;

    INLINE bool keeps(C other, int other_token) const {
        return other > logit || (other == logit && other_token <= token);
    }
};

// A row and a shortlist both have `for_each(visit)`. It calls visit(first, x) in whole warps, where x is an array of
// the logits from token `first` on. Those past the end are -inf.
template <typename T> struct Row {
    using C = Compute<T>;
    const T* logits;
    int64 cols;

    template <typename F> INLINE void for_each(F visit) const {
        constexpr int N = lanes_for<T>(), PACKS = RUN / N, AT_ONCE = 4 / PACKS;
        const int step = blockDim.x * RUN;
#pragma unroll 1
        for (int64 first = threadIdx.x * RUN; first - lane_number() * RUN < cols; first += AT_ONCE * step) {
            Pack<T> packs[AT_ONCE][PACKS];
            if (uint64(logits) % 16 == 0 && first + (AT_ONCE - 1) * step + RUN <= cols) {
#pragma unroll
                for (int i = 0; i < AT_ONCE * PACKS; ++i)
                    packs[i / PACKS][i % PACKS] = load_aligned<N>(logits + first + i / PACKS * step + i % PACKS * N);
            } else {
#pragma unroll
                for (int i = 0; i < AT_ONCE * PACKS; ++i)
                    packs[i / PACKS][i % PACKS] =
                        Window<N>(first + i / PACKS * step + i % PACKS * N, cols).load(logits, 1, lowest<C>());
            }
#pragma unroll
            for (int u = 0; u < AT_ONCE; ++u) {
                C x[RUN];
#pragma unroll
                for (int i = 0; i < RUN; ++i) x[i] = packs[u][i / N][i % N];
                if (first - lane_number() * RUN + u * step < cols) visit(int(first + u * step), x);
            }
        }
    }
};

template <typename C> struct Shortlist {
    static constexpr int ROOM = SHORTLIST_BYTES / sizeof(Cut<C>);
    const Cut<C>* entries;
    int count;

    template <typename F> INLINE void for_each(F visit) const {
#pragma unroll 1
        for (int i = threadIdx.x; i - int(lane_number()) < count; i += blockDim.x) {
            const Cut<C> entry = i < count ? entries[i] : Cut<C>{lowest<C>(), 0};
            const C x[1] = {entry.logit};
            visit(entry.token, x);
        }
    }
};

// visit(logit, token)
template <typename Tokens, typename F> INLINE void one_by_one(const Tokens& tokens, F visit) {
    tokens.for_each([&](int first, const auto& x) {
#pragma unroll
        for (int i = 0; i < sizeof(x) / sizeof(*x); ++i) visit(x[i], first + i);
    });
}

// Unsigned numbers in the order of the floats, with one for both zeros, and back.
template <typename C> INLINE Word<C> key_of(C x) {
    constexpr Word<C> SIGN = Word<C>(1) << 8 * sizeof(C) - 1;
    return x < 0 ? ~bit_cast<Word<C>>(x) : bit_cast<Word<C>>(x) | SIGN;
}

template <typename C> INLINE C value_of(Word<C> key) {
    constexpr Word<C> SIGN = Word<C>(1) << 8 * sizeof(C) - 1;
    return bit_cast<C>(key & SIGN ? key ^ SIGN : ~key);
}

// A radix select: the key of this `rank`, from 1 for the largest, among those that `for_each(add)` passes to `add`.
// `equals` becomes the number of such keys, and `rank` the rank among them. Only a key's top `bytes` count, and the
// result's other bytes are 0.
template <typename Key, typename F> INLINE Key select_key(int& rank, int& equals, int bytes, F for_each) {
    __shared__ int counts[256];
    Key found = 0, known = 0;
#pragma unroll 1
    for (int shift = 8 * sizeof(Key) - 8; bytes-- > 0; known |= Key(255) << shift, shift -= 8) {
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

// Collects in shared memory at least the k largest logits, or all finite ones if those are fewer. If the result's count
// is above ROOM, they did not fit and nothing was stored.
template <typename T, typename C = Compute<T>> INLINE Shortlist<C> shortlist_of(const Row<T>& row, int k, C own_peak) {
    __shared__ Cut<C> entries[Shortlist<C>::ROOM];
    int equals, count = 0, all;
    // The k largest of the threads' peaks are k logits, so no logit below the least of them is among the top k.
    const bool is_few = k <= blockDim.x / 2;
    const Word<C> floor = select_key<Word<C>>(k, equals, 2, [&](auto add) {
        if (is_few) add(key_of(own_peak));
        else one_by_one(row, [&](C x, int) { add(key_of(x)); });
    });
    const C least = value_of<C>(max(floor, key_of(lowest<C>()) + 1));
    one_by_one(row, [&](C x, int) { count += x >= least; });
    // Each thread has fixed places in the list, so that sums over it have the same order in every run.
    int place = total_of_earlier_threads(count, all);
    if (all <= Shortlist<C>::ROOM)
        one_by_one(row, [&](C x, int token) {
            if (x >= least) entries[place++] = {x, token};
        });
    return __syncthreads(), Shortlist<C>{entries, all};
}

// For a k below the number of tokens.
template <typename C, typename Tokens> INLINE Cut<C> first_k(const Tokens& tokens, int k) {
    int equals;
    const C least = value_of<C>(select_key<Word<C>>(
        k, equals, sizeof(C), [&](auto add) { one_by_one(tokens, [&](C x, int) { add(key_of(x)); }); }));
    if (k == equals || least == lowest<C>()) return {least, highest<int>()};
    const uint32 inverted = select_key<uint32>(k, equals, sizeof(int), [&](auto add) {
        one_by_one(tokens, [&](C x, int token) {
            if (x == least) add(~uint32(token));
        });
    });
    return {least, int(~inverted)};
}

// Of two that are level, the earlier token wins.
template <typename C> struct Runner {
    float32 speed;
    Cut<C> rank;

    static INLINE Runner none() { return {0, {lowest<C>(), highest<int>()}}; }
    INLINE Runner operator()(Runner a, Runner b) const {
        return a.speed > b.speed || (a.speed == b.speed && a.rank.token < b.rank.token) ? a : b;
    }
};

// Probabilities are shares of the largest one.
template <typename C> struct Race {
    using Timed = Runner<C>;
    C peak;
    float32 coldness, top_p, min_p;
    uint64 seed, offset, stream;

    INLINE float32 share(C x) const { return x == peak ? 1 : fast_exp(float32((x - peak) * coldness)); }

    template <typename Tokens> INLINE float64 mass(const Tokens& tokens, Cut<C> cut) const {
        LongSum<float32> sum;
        tokens.for_each([&](int first, const auto& x) {
            sum.add(tree_sum<sizeof(x) / sizeof(C)>([&](int i) {
                return cut.keeps(x[i], first + i) ? share(x[i]) : 0.0f;
            }));
        });
        return merge_row(sum.total, 0.0f, Add{});
    }

    template <typename Tokens> INLINE Timed fastest_of_warp(const Tokens& tokens, Cut<C> cut) const {
        Timed best = Timed::none();
        float32 to_beat = 0;
        tokens.for_each([&](int first, const auto& x) {
            constexpr int COUNT = sizeof(x) / sizeof(C);
            uint4 words;
#pragma unroll
            for (int i = 0; i < COUNT; ++i) {
                if (i % 4 == 0) words = philox(stream << 32 | uint32(first + i) / 4, seed, offset);
                const int which = (COUNT > 1 ? i : first) % 4;
                const uint32 word = which < 2 ? (which ? words.y : words.x) : (which % 2 ? words.w : words.z);
                const float32 p = share(x[i]), u = fminf(fmaf(word, 0x1p-32f, 0x1p-33f), 1 - 0x1p-24f);
                // A wait is longer than its u, so most tokens lose without a logarithm.
                if (p > to_beat * u && p >= min_p && cut.keeps(x[i], first + i))
                    if (const float32 speed = p / -log1pf(-u); speed > best.speed) best = {speed, {x[i], first + i}};
            }
            to_beat = largest_magnitude<32>(best.speed);
        });
        return merge_lanes(best, 32, Timed{});
    }

    // With a `top_k` of 0 or below the number of tokens.
    template <typename Tokens> INLINE int winner(const Tokens& tokens, int top_k) const {
        Cut<C> cut = top_k ? first_k<C>(tokens, top_k) : Cut<C>{lowest<C>(), -1};
        const float64 enough = top_p < 1 ? top_p * mass(tokens, cut) : 0;
        Timed own = Timed::none();
        for (bool is_first = true;; is_first = false) {
            if (is_first || (own.speed > 0 && !cut.keeps(own.rank.logit, own.rank.token)))
                own = fastest_of_warp(tokens, cut);
            cut = merge_row(own, Timed::none(), Timed{}).rank, --cut.token;
            const float64 before = top_p < 1 ? mass(tokens, cut) : 0;
            if (before == 0 || before < enough) return cut.token + 1;
        }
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
__global__ void __launch_bounds__(SAMPLING_THREADS)
    draw_tokens(int64* dst, const T* logits, int64 cols, Sampling options) {
    follow_previous();
    using C = Compute<T>;
    const int64 number = blockIdx.x;
    const Row<T> row{logits + number * cols, cols};
    const auto own = [&](auto* values, auto value) { return values ? values[number] : value; };
    const int64 top_k = own(options.top_ks, options.top_k);
    const float32 temperature = own(options.temperatures, options.temperature),
                  top_p = own(options.top_ps, options.top_p), min_p = own(options.min_ps, options.min_p);

    // A NaN counts as the largest. `own_run` is the thread's first run with its peak.
    C own_peak = lowest<C>();
    int own_run = 0;
    row.for_each([&](int first, const C(&x)[RUN]) {
        C largest = x[0];
#pragma unroll
        for (C each : x) largest = maximum(largest, each);
        own_run = largest > own_peak ? first : own_run, own_peak = maximum(own_peak, largest);
    });
    const C peak = merge_row(own_peak, lowest<C>(), LargestOrNan{});

    // In the order of the op's `checks_on_device`.
    const bool are_fine[] = {
        peak > lowest<C>(), temperature >= 0 && temperature < highest<float32>(), top_k >= 0, top_p >= 0 && top_p <= 1,
        min_p >= 0 && min_p <= 1};
#pragma unroll
    for (int i = 0; i < sizeof(are_fine); ++i)
        if (!are_fine[i]) {
            // Work that is already queued may look this token up.
            if (threadIdx.x == 0) *options.fault = {options.op + i, number}, dst[number] = 0;
            return;
        }

    const uint64 seed = own(options.seeds, options.seed), offset = own(options.offsets, options.offset);
    const Race<C> race{peak, 1 / temperature, top_p, min_p, seed, offset, options.seeds ? 0 : uint64(number)};
    const int k = top_k < cols ? top_k : 0;
    int token;
    if (temperature == 0) {
        token = merge_row(
            own_peak == peak ? own_run : highest<int>(), highest<int>(), [](int a, int b) { return min(a, b); });
        token +=
            __ffs(__ballot_sync(WHOLE_WARP, widen(row.logits[min(token + int64(lane_number()), cols - 1)]) == peak)) -
            1;
    } else {
        const auto few =
            k && k <= Shortlist<C>::ROOM ? shortlist_of(row, k, own_peak) : Shortlist<C>{nullptr, highest<int>()};
        token = few.count <= Shortlist<C>::ROOM ? race.winner(few, k < few.count ? k : 0) : race.winner(row, k);
    }
    if (threadIdx.x == 0) dst[number] = token;
}
