// A stable radix sort along the middle axis of (outer, length, inner), and a selection that shortens a line before it.
// Every step turns lines of values with their positions into other such lines. Equal values never change their order.
#include "grid.cuh"
#include "merges.cuh"

constexpr int SORT_THREADS = 512, TURNS = 8, DIGITS = 256;
constexpr int TILE = SORT_THREADS * TURNS;

// Without `positions`, each value is where it began.
struct Lines {
    void* values;
    int64* positions;
    int64 length;
};

// A block takes one of a line's `parts`. `counts` has the number of each digit in each part. For 64-bit integers,
// `varying` starts as 0, and the first count sets the bits in which the keys of any line differ.
struct Sorting {
    Lines src, dst;
    uint32* counts;
    uint64* varying;
    int64 inner, parts, part_size, is_ascending;
};

// Ascending keys are in the order of top_k: NaN first, then from the largest down, with both zeros alike.
template <typename T> INLINE Word<T> key_of(T x) {
    constexpr Word<T> SIGN = Word<T>(1ull << (8 * sizeof(T) - 1));
    const Word<T> bits = bit_cast<Word<T>>(x);
    if constexpr (is_float<T>) {
        const Word<T> key = bits > SIGN ? bits : Word<T>(~(bits | SIGN));
        return widen(x) == widen(x) ? key : 0;
    } else {
        return ~(is_signed<T> ? bits ^ SIGN : bits);
    }
}

// The places past a line's end get this key, and so stay behind everything.
template <typename T> constexpr Word<T> LAST_KEY = Word<T>(~0ull);

template <typename T> struct Part {
    const Sorting& plan;
    int64 number, start, stop, from, to;

    INLINE Part(const Sorting& plan, int64 block) : plan(plan), number(split_off(block, plan.parts)) {
        const int64 column = split_off(block, plan.inner);
        from = block * plan.src.length * plan.inner + column, to = block * plan.dst.length * plan.inner + column;
        start = number * plan.part_size, stop = min(start + plan.part_size, plan.src.length);
    }

    INLINE Word<T> key(T value) const { return key_of(value) ^ Word<T>(-plan.is_ascending); }

    // Loads the elements at entry(turn) of the tile from `first` on. An entry past the end reads the last element, so
    // the loads need no branch, and are all in flight before one is used.
    template <typename U, typename E> INLINE void load(U (&into)[TURNS], const U* lines, int64 first, E entry) const {
        const uint32 last = min(stop - first, int64(TILE)) - 1;
        const U* const tile = lines + from + first * plan.inner;
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn) into[turn] = tile[min(uint32(entry(turn)), last) * plan.inner];
    }
    template <typename E> INLINE void load_values(T (&values)[TURNS], int64 first, E entry) const {
        load(values, static_cast<const T*>(plan.src.values), first, entry);
    }
    template <typename E> INLINE void load_positions(int64 (&positions)[TURNS], int64 first, E entry) const {
        if (plan.src.positions) return load(positions, plan.src.positions, first, entry);
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn) positions[turn] = first + entry(turn);
    }
    template <typename E> INLINE void load_keys(Word<T> (&keys)[TURNS], int64 first, E entry) const {
        T values[TURNS];
        load_values(values, first, entry);
        const int count = min(stop - first, int64(TILE));
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn)
            keys[turn] = key(values[turn]) | (entry(turn) < count ? 0 : LAST_KEY<T>);
    }

    INLINE T& value_at(int64 place) const { return static_cast<T*>(plan.dst.values)[to + place * plan.inner]; }
    INLINE int64& position_at(int64 place) const { return plan.dst.positions[to + place * plan.inner]; }
    INLINE void move(int64 place, int64 i) const {
        const int64 position = plan.src.positions ? plan.src.positions[from + i * plan.inner] : i;
        value_at(place) = static_cast<const T*>(plan.src.values)[from + i * plan.inner], position_at(place) = position;
    }
};

// Each warp has a stretch of the tile, of which it takes 32 entries in a turn.
struct InTurns {
    int first;

    // Worked out afresh for each tile, as keeping all that follows from it would take more registers than there are.
    INLINE InTurns(int turns = TURNS) : first(worked_out_once(threadIdx.x / 32 * turns * 32 + lane_number())) {}
    INLINE int operator()(int turn) const { return first + 32 * turn; }
};

// A vote on each bit is faster than `match.any`, which takes a step for each distinct value.
INLINE uint32 lanes_with(uint32 digit) {
    uint32 alike = WHOLE_WARP;
#pragma unroll
    for (int bit = 1; bit < DIGITS; bit *= 2) {
        uint32 agree;
        asm volatile("{.reg .pred p; and.b32 %0, %1, %2; setp.ne.u32 p, %0, 0; vote.sync.ballot.b32 %0, p, 0xFFFFFFFF;"
                     "@!p not.b32 %0, %0;}"
                     : "=r"(agree)
                     : "r"(digit), "r"(bit));
        alike &= agree;
    }
    return alike;
}

// Finds where each entry goes if the tile is put in the order of digit(turn), and where each digit starts then.
// `counters` is shared memory, with a row for each warp.
template <typename F>
INLINE void rank_by(F digit, int turns, int (&places)[TURNS], uint16 (*counters)[DIGITS], uint16* starts) {
    uint16* const mine = counters[threadIdx.x / 32];
    reinterpret_cast<uint4*>(mine)[lane_number()] = {};
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
        if (turn >= turns) break;
        const uint32 alike = lanes_with(digit(turn));
        __syncwarp();
        places[turn] = mine[digit(turn)] + earlier_lanes_in(alike);
        __syncwarp();
        if (alike >> lane_number() == 1) mine[digit(turn)] = places[turn] + 1;
    }
    __syncthreads();
    for (int d = threadIdx.x; d < DIGITS; d += blockDim.x) {
        int before = 0;
        for (int warp = 0; warp < blockDim.x / 32; ++warp) {
            const int count = counters[warp][d];
            counters[warp][d] = before, before += count;
        }
        starts[d] = before;
    }
    __syncthreads();
    if (threadIdx.x < 32) {
        constexpr int N = DIGITS / 32;
        int before[N], sum = 0, all;
#pragma unroll
        for (int i = 0; i < N; ++i) before[i] = sum, sum += starts[N * threadIdx.x + i];
        sum = total_of_earlier_lanes(sum, all);
#pragma unroll
        for (int i = 0; i < N; ++i) starts[N * threadIdx.x + i] = sum + before[i];
    }
    __syncthreads();
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn)
        if (turn < turns) places[turn] += starts[digit(turn)] + mine[digit(turn)];
}

// A block sorts a line of at most TURNS entries for each thread in shared memory, and writes its first ones.
template <typename T> __global__ void __launch_bounds__(SORT_THREADS) sort_tile(int64 first_block, Sorting plan) {
    follow_previous();
    extern __shared__ uint4 shared[];
    __shared__ uint16 starts[DIGITS];
    const Part<T> line(plan, first_block + blockIdx.x);
    const int turns = (uint32(line.stop) + blockDim.x - 1) / blockDim.x;
    const auto counters = reinterpret_cast<uint16(*)[DIGITS]>(shared);
    Word<T>* const sorted_keys = reinterpret_cast<Word<T>*>(counters + blockDim.x / 32);
    uint16* const sorted_entries = reinterpret_cast<uint16*>(sorted_keys + turns * blockDim.x);
    const InTurns entry(turns);
    Word<T> keys[TURNS];
    int entries[TURNS], places[TURNS];
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) entries[turn] = entry(turn);
    line.load_keys(keys, 0, entry);
#pragma unroll 1
    for (int shift = 0; shift < 8 * sizeof(T); shift += 8) {
        rank_by([&](int turn) { return uint32(keys[turn] >> shift) % DIGITS; }, turns, places, counters, starts);
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn)
            if (turn < turns) sorted_keys[places[turn]] = keys[turn], sorted_entries[places[turn]] = entries[turn];
        __syncthreads();
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn)
            if (const int at = entry(turn); turn < turns)
                keys[turn] = sorted_keys[at], entries[turn] = sorted_entries[at];
    }
    const InTurns place(turns);
    if (place(0) >= int(plan.dst.length)) return;
    const auto is_kept = [&](int turn) { return turn < turns && place(turn) < int(plan.dst.length); };
    const auto kept = [&](int turn) { return is_kept(turn) ? entries[turn] : 0; };
    T values[TURNS];
    int64 positions[TURNS];
    line.load_values(values, 0, kept), line.load_positions(positions, 0, kept);
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn)
        if (is_kept(turn)) line.value_at(place(turn)) = values[turn], line.position_at(place(turn)) = positions[turn];
}

// A block keeps the best k of its tile, with TURNS keys in each thread's registers. It finds the key that divides those
// from the rest a bit at a time.
template <typename T>
__global__ void __launch_bounds__(SORT_THREADS, sizeof(T) < 8 ? 3 : 2) select_in_tiles(int64 k, Sorting plan) {
    follow_previous();
    constexpr int BITS = 8 * sizeof(T);
    __shared__ int below_guess[BITS];
    const Part<T> tile(plan, blockIdx.x);
    const int wanted = min(k, tile.stop - tile.start);
    const InTurns entry;
    Word<T> keys[TURNS], limit = 0;
    tile.load_keys(keys, tile.start, entry);
    const auto in_my_warp = [&](auto is_counted) {
        int count = 0;
#pragma unroll
        for (Word<T> key : keys) count += is_counted(key);
#if __CUDA_ARCH__ >= 800
        return __reduce_add_sync(WHOLE_WARP, count);
#else
        return merge_lanes(count, 32, Add{});
#endif
    };
    if (threadIdx.x < BITS) below_guess[threadIdx.x] = 0;
    __syncthreads();
    int below = 0;
    for (int bit = BITS - 1; bit >= 0 && below < wanted; --bit) {
        const Word<T> guess = limit | Word<T>(1) << bit;
        const int count = in_my_warp([&](Word<T> key) { return key < guess; });
        if (lane_number() == 0) atomicAdd(below_guess + bit, count);
        __syncthreads();
        if (below_guess[bit] <= wanted) limit = guess, below = below_guess[bit];
    }

    // The keys below the limit come first, and then as many as fit of those at it. One sum counts both kinds.
    __shared__ uint16 chosen[TILE];
    int all, before = in_my_warp([&](Word<T> key) { return (key < limit) | (key == limit) << 16; });
    before = in_all_lanes(total_of_earlier_threads(lane_number() ? 0 : before, all));
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
        const uint32 less = __ballot_sync(WHOLE_WARP, keys[turn] < limit);
        const uint32 tied = __ballot_sync(WHOLE_WARP, keys[turn] == limit);
        const int place = keys[turn] < limit ? before % 65536 + earlier_lanes_in(less)
                                             : below + before / 65536 + earlier_lanes_in(tied);
        if (keys[turn] <= limit && place < wanted) chosen[place] = entry(turn);
        before += __popc(less) | __popc(tied) << 16;
    }
    __syncthreads();
    for (int place = threadIdx.x; place < wanted; place += SORT_THREADS)
        tile.move(tile.number * k + place, tile.start + chosen[place]);
}

template <typename T> constexpr bool SKIPS_BYTES = sizeof(T) == 8 && !is_float<T>;

// The shift for a pass's byte, or -1 if the pass is skipped. 64-bit ids and labels seldom fill their type, so the last
// pass takes the highest byte that varies, and the passes in between do nothing. They are skipped in pairs, because the
// passes write to two buffers in turn.
template <typename T> INLINE int shift_of(int byte, const Sorting& plan) {
    if (!SKIPS_BYTES<T> || byte == 0) return 8 * byte;
    const int highest = (63 - __clzll(*plan.varying | 256)) / 8;
    return byte == sizeof(T) - 1 ? 8 * highest : ((byte - 1) | 1) < highest ? 8 * byte : -1;
}

// A line that is longer than a tile takes this kernel and the next for each byte of its keys, from the lowest on. In
// both, a block goes through one part of one line, a tile at a time.
template <typename T> __global__ void __launch_bounds__(SORT_THREADS) count_digits(int64 byte, Sorting plan) {
    follow_previous();
    __shared__ uint32 counts[DIGITS];
    const int shift = shift_of<T>(byte, plan);
    if (shift < 0) return;
    const Part<T> part(plan, blockIdx.x);
    const bool finds_varying = SKIPS_BYTES<T> && byte == 0;
    const Word<T> first_key = finds_varying ? part.key(static_cast<const T*>(plan.src.values)[part.from]) : 0;
    uint64 varying = 0;
    if (threadIdx.x < DIGITS) counts[threadIdx.x] = 0;
    __syncthreads();
    for (int64 first = part.start; first < part.stop; first += TILE) {
        const InTurns entry;
        Word<T> keys[TURNS];
        part.load_keys(keys, first, entry);
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn) {
            if (first + entry(turn) >= part.stop) continue;
            atomicAdd(counts + uint32(keys[turn] >> shift) % DIGITS, 1);
            varying |= Word<T>(keys[turn] ^ first_key);
        }
    }
    if (finds_varying) {
        varying = merge_row(varying, 0ull, [](uint64 a, uint64 b) { return a | b; });
        if (threadIdx.x == 0) atomicOr(plan.varying, varying);
    }
    __syncthreads();
    if (threadIdx.x < DIGITS) plan.counts[int64(blockIdx.x) * DIGITS + threadIdx.x] = counts[threadIdx.x];
}

// Each tile is first put in order in shared memory, so that a warp's stores lie together.
template <typename T> __global__ void __launch_bounds__(SORT_THREADS, 2) move_by_digit(int64 byte, Sorting plan) {
    follow_previous();
    const int shift = shift_of<T>(byte, plan);
    if (shift < 0) return;
    __shared__ __align__(16) uint16 counters[SORT_THREADS / 32][DIGITS];
    __shared__ uint16 starts[DIGITS + 1];
    __shared__ int64 next_place[DIGITS], staged[TILE];
    const Part<T> part(plan, blockIdx.x);
    const auto digit_of = [&](T value) { return uint32(part.key(value) >> shift) % DIGITS; };

    int64 in_line = 0, in_earlier_parts = 0, all;
    const uint32* const counts = plan.counts + (blockIdx.x - part.number) * DIGITS + threadIdx.x;
#pragma unroll 16
    for (int other = 0; other < (threadIdx.x < DIGITS ? int(plan.parts) : 0); ++other) {
        const uint32 count = counts[other * DIGITS];
        in_line += count, in_earlier_parts += other < int(part.number) ? count : 0;
    }
    const int64 of_lower_digits = total_of_earlier_threads(in_line, all);
    if (threadIdx.x < DIGITS) next_place[threadIdx.x] = of_lower_digits + in_earlier_parts;
    if (threadIdx.x == 0) starts[DIGITS] = TILE;

    for (int64 first = part.start; first < part.stop; first += TILE) {
        const int count = min(part.stop - first, int64(TILE));
        const InTurns entry;
        T values[TURNS];
        int places[TURNS], digits[TURNS];
        part.load_values(values, first, entry);
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn)
            digits[turn] = digit_of(values[turn]) | (entry(turn) < count ? 0 : DIGITS - 1);
        rank_by([&](int turn) { return digits[turn]; }, TURNS, places, counters, starts);
        const auto for_each_slot = [&](auto visit) {
            __syncthreads();
#pragma unroll
            for (int turn = 0; turn < TURNS; ++turn)
                if (const int slot = entry(turn); slot < count) visit(slot, digits[turn]);
            __syncthreads();
        };
        const auto place_of = [&](int slot, int digit) { return next_place[digit] + (slot - starts[digit]); };

        T* const staged_values = reinterpret_cast<T*>(staged);
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn) staged_values[places[turn]] = values[turn];
        int64 positions[TURNS];
        part.load_positions(positions, first, entry);
        for_each_slot([&](int slot, int& digit) {
            const int64 place = place_of(slot, digit = digit_of(staged_values[slot]));
            if (place < plan.dst.length) part.value_at(place) = staged_values[slot];
        });
#pragma unroll
        for (int turn = 0; turn < TURNS; ++turn) staged[places[turn]] = positions[turn];
        for_each_slot([&](int slot, int digit) {
            if (const int64 place = place_of(slot, digit); place < plan.dst.length)
                part.position_at(place) = staged[slot];
        });
        if (const int d = threadIdx.x; d < DIGITS) next_place[d] += starts[d + 1] - starts[d];
    }
}
