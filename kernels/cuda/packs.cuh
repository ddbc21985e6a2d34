// Memory accesses of up to 16 bytes a thread, at any alignment. A pack is such a piece in registers, each of its
// elements is a lane, and a window is its place in a row.
//
// A kernel cuts its destination into windows that are aligned, so that stores are whole except at the two ends of a
// row. A source may then be misaligned: it is read as the two aligned 16 bytes around it, shifted together.
#pragma once
#include "types.cuh"

template <typename... T> INLINE constexpr int lanes_for() {
    int widest = 1;
    ((widest = sizeof(T) > widest ? int(sizeof(T)) : widest), ...);
    return 16 / widest;
}

// N elements, kept as 32-bit words so that narrow ones do not take a register each. Index it with constants only.
template <typename T, int N = 16 / sizeof(T)> struct Pack {
    static constexpr int BYTES = N * sizeof(T), WORDS = (BYTES + 3) / 4;
    uint32 word[WORDS];

    INLINE Compute<T> operator[](int i) const {
        if constexpr (sizeof(T) == 8) {
            return bit_cast<T>(uint64(word[2 * i + 1]) << 32 | word[2 * i]);
        } else if constexpr (is_same<T, bfloat16>) {
            return __uint_as_float(i % 2 ? word[i / 2] & 0xFFFF0000 : word[i / 2] << 16);
        } else if constexpr (is_float8<T>) {
            return widen(float16{uint16(float8_pair_as_float16<T>(word[i / 4] >> (i & 2) * 8) >> i % 2 * 16)});
        } else if constexpr (is_same<T, bool>) {
            return uint8(word[i / 4] >> i % 4 * 8);
        } else {
            return widen(bit_cast<T>(bits(i)));
        }
    }

    INLINE Word<T> bits(int i) const {
        if constexpr (sizeof(T) == 8) return uint64(word[2 * i + 1]) << 32 | word[2 * i];
        else return Word<T>(word[i * sizeof(T) / 4] >> i * sizeof(T) % 4 * 8);
    }

    template <typename F> static INLINE Pack from_bits(F bits_of_lane) {
        Pack pack{};
#pragma unroll
        for (int i = 0; i < N; ++i) {
            const Word<T> lane = bits_of_lane(i);
            pack.word[i * sizeof(T) / 4] |= uint32(lane) << i * sizeof(T) % 4 * 8;
            if constexpr (sizeof(T) == 8) pack.word[2 * i + 1] = lane >> 32;
        }
        return pack;
    }

    // Lane i is value_of_lane(i), converted.
    template <typename F> static INLINE Pack from(F value_of_lane) {
        if constexpr (is_half<T>) {
            Pack pack;
#pragma unroll
            for (int i = 0; i < WORDS; ++i)
                pack.word[i] =
                    half_pair<T>(to_odd_float32(value_of_lane(2 * i)), to_odd_float32(value_of_lane(2 * i + 1)));
            return pack;
        } else if constexpr (is_float8<T>) {
            Pack pack{};
#pragma unroll
            for (int i = 0; i < N; i += 2) {
                const uint32 pair =
                    float8_pair<T>(to_odd_float32(value_of_lane(i)), to_odd_float32(value_of_lane(i + 1)));
                pack.word[i / 4] |= pair << i % 4 * 8;
            }
            return pack;
        } else {
            return from_bits([&](int i) { return bit_cast<Word<T>>(convert<T>(value_of_lane(i))); });
        }
    }
};

template <int BYTES>
using Access = Either<BYTES == 16, uint4, Either<BYTES == 8, uint2, Either<BYTES == 4, uint32, uint16>>>;

template <int N, typename T> INLINE Pack<T, N> load_aligned(const T* src) {
    constexpr int BYTES = N * sizeof(T);
    const Access<BYTES> raw = *reinterpret_cast<const Access<BYTES>*>(src);
    if constexpr (BYTES == 16) return {{raw.x, raw.y, raw.z, raw.w}};
    else if constexpr (BYTES == 8) return {{raw.x, raw.y}};
    else return {{raw}};
}

// An aligned pack that is not kept in L1, or zeros. The compiler leaves these loads where they stand. With WHOLE_LINES,
// L2 fetches the 128 bytes around it, for a load that will follow.
template <bool WHOLE_LINES = false, typename T> INLINE Pack<T> load_once(const T* src, bool is_wanted) {
    Pack<T> pack{};
#define LOAD_ONCE(HINT)                                                                                                \
    asm volatile("{.reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.L1::no_allocate" HINT                              \
                 ".v4.u32 {%0, %1, %2, %3}, [%4];}"                                                                    \
                 : "+r"(pack.word[0]), "+r"(pack.word[1]), "+r"(pack.word[2]), "+r"(pack.word[3])                      \
                 : "l"(src), "r"(int(is_wanted)))
    if constexpr (WHOLE_LINES) LOAD_ONCE(".L2::128B");
    else LOAD_ONCE("");
    return pack;
}

template <typename T, int N> INLINE void store_aligned(T* dst, const Pack<T, N>& pack) {
    constexpr int BYTES = N * sizeof(T);
    auto& raw = *reinterpret_cast<Access<BYTES>*>(dst);
    if constexpr (BYTES == 16) raw = make_uint4(pack.word[0], pack.word[1], pack.word[2], pack.word[3]);
    else if constexpr (BYTES == 8) raw = make_uint2(pack.word[0], pack.word[1]);
    else raw = pack.word[0];
}

// Move the word that holds byte `shift`, which is below 16, to the front. The last three words are then undefined.
template <int WORDS> INLINE void drop_words(uint32 (&words)[WORDS], uint32 shift) {
#pragma unroll
    for (int i = 0; i < WORDS - 2; ++i) words[i] = shift & 8 ? words[i + 2] : words[i];
#pragma unroll
    for (int i = 0; i < WORDS - 3; ++i) words[i] = shift & 4 ? words[i + 1] : words[i];
}

// The 16 bytes from byte `shift` of `low` on, for a shift below 16.
template <typename T> INLINE Pack<T> shifted(const Pack<T>& low, const Pack<T>& high, uint32 shift) {
    uint32 words[8];
#pragma unroll
    for (int i = 0; i < 4; ++i) words[i] = low.word[i], words[i + 4] = high.word[i];
    drop_words(words, shift);
    Pack<T> pack;
#pragma unroll
    for (int i = 0; i < 4; ++i) pack.word[i] = __funnelshift_r(words[i], words[i + 1], shift % 4 * 8);
    return pack;
}

// Both aligned loads hold wanted bytes, so neither can touch another page or allocation.
template <typename T> INLINE Pack<T> load_straddling(const T* src) {
    constexpr int N = lanes_for<T>();
    const uint32 shift = uint64(src) % 16;
    const T* low = reinterpret_cast<const T*>(reinterpret_cast<const uint8*>(src) - shift);
    return shifted(load_aligned<N>(low), load_aligned<N>(shift ? low + N : low), shift);
}

template <typename T> INLINE Pack<T> load_whole(const T* src) {
    return uint64(src) % 16 ? load_straddling(src) : load_aligned<lanes_for<T>()>(src);
}

// N adjacent positions from `first` on, of which lanes `start` to `stop` lie within a row of `count`.
template <int N> struct Window {
    int64 first;
    int start, stop;

    INLINE Window(int64 first, int64 count)
        : first(first), start(first < 0 ? int(-first) : 0), stop(int(max(min(count - first, int64(N)), 0ll))) {}
    INLINE Window(int first, int count) : first(first), start(max(-first, 0)), stop(min(count - first, N)) {}

    // The window with this number, among those that are aligned in `row`.
    template <typename T> static INLINE Window of(const T* row, int64 number, int64 count) {
        return Window(number * N - int64(uint64(row) / sizeof(T) % N), count);
    }

    INLINE bool is_whole() const { return start == 0 && stop == N; }
    INLINE bool is_empty() const { return stop <= start; }
    INLINE bool has(int lane) const { return lane >= start && lane < stop; }

    // The lanes outside the row are `fill`.
    template <typename T> INLINE Pack<T, N> load(const T* row, int64 stride = 1, Compute<T> fill = 0) const {
        const T* src = row + first * stride;
        if (is_whole() && stride == 1) {
            if (uint64(src) % (N * sizeof(T)) == 0) return load_aligned<N>(src);
            if constexpr (N * sizeof(T) == 16) return load_straddling(src);
        }
        const Word<T>* words = reinterpret_cast<const Word<T>*>(src);
        const Word<T> outside = bit_cast<Word<T>>(convert<T>(fill));
        if (is_empty() || (stride == 0 && is_whole())) {
            const Word<T> only = is_empty() ? outside : *words;
            return Pack<T, N>::from_bits([&](int) { return only; });
        }
        return Pack<T, N>::from_bits([&](int i) { return has(i) ? words[i * stride] : outside; });
    }

    template <typename T> INLINE void store(T* row, const Pack<T, N>& pack, int64 stride = 1) const {
        T* dst = row + first * stride;
        if (is_whole() && stride == 1 && uint64(dst) % (N * sizeof(T)) == 0) return store_aligned(dst, pack);
#pragma unroll
        for (int i = 0; i < N; ++i)
            if (has(i)) reinterpret_cast<Word<T>*>(dst)[i * stride] = pack.bits(i);
    }
};
