// Applies a mask to a warp's 16 x KEYS scores, with the loads a tile ahead so that the warp need not wait for them.
//
// `fetch(first)` starts to read the entries of the keys from `first` on. `apply` takes scores that must still be
// multiplied by `factor`, masks them, and returns the factor that is left to apply. It may leave anything at keys that
// do not exist.
#pragma once
#include "async_copies.cuh"
#include "attention_softmax.cuh"

template <typename M> M pointee(const M*);

enum class Masking { none, by_key, by_score };

template <Masking KIND, typename T, int KEYS> struct Mask {
    static constexpr int WARP_BYTES = 0;

    // Of the queries `query` and `query + 8`, with WARP_BYTES of shared memory.
    INLINE Mask(const Attention&, int entry, int head, int query, uint8* stage) {}
    INLINE void fetch(int first) {}
    INLINE float32 apply(float32 (&)[KEYS / 8][4], float32 factor) { return factor; }
};

// A mask that is the same for all queries, as for padding. Each lane reads every 32nd key, and a tile in which all keys
// are kept is passed over.
template <typename T, int KEYS> struct Mask<Masking::by_key, T, KEYS> {
    static constexpr int WARP_BYTES = 0;
    const Attention& a;
    int64 row;
    uint32 entries[KEYS / 32];

    INLINE Mask(const Attention& a, int entry, int head, int, uint8*)
        : a(a), row(entry * a.of_mask.batch + head * a.of_mask.head) {}

    INLINE void fetch(int first) {
        a.with_mask<T>([&](auto* mask) {
            using M = decltype(pointee(mask));
#pragma unroll
            for (int i = 0; i < KEYS / 32; ++i) {
                const int key = min(first + 32 * i + int(lane_number()), int(a.keys) - 1);
                entries[i] = reinterpret_cast<const Word<M>*>(mask)[row + key * a.of_mask.column];
            }
        });
    }

    INLINE float32 apply(float32 (&scores)[KEYS / 8][4], float32 factor) {
        const bool is_bool = a.mask_itemsize == 1;
        bool keeps_all = true;
#pragma unroll
        for (uint32 entry : entries) keeps_all &= (entry != 0) == is_bool;
        if (__all_sync(WHOLE_WARP, keeps_all)) return factor;
        if (is_bool) {
            uint32 kept[KEYS / 32];
#pragma unroll
            for (int i = 0; i < KEYS / 32; ++i) kept[i] = __ballot_sync(WHOLE_WARP, entries[i]) >> first_key_of_lane();
            for_each_score(scores, [&](float32& score, int, int key) {
                if (!(kept[key / 32] >> key % 32 & 1)) score = lowest<float32>();
            });
            return factor;
        }
#pragma unroll
        for (int i = 0; i < KEYS / 32; ++i) {
            const float32 mine = a.mask_itemsize == 4 ? __uint_as_float(entries[i]) : widen(T{uint16(entries[i])});
#pragma unroll
            for (int j = 0; j < 8; ++j) {
                const float32 bias = __shfl_sync(WHOLE_WARP, mine, j / 2 * 8 + j % 2 + first_key_of_lane());
                float32* const upper = scores[4 * i + j / 2] + j % 2;
                upper[0] = fmaf(upper[0], factor, bias), upper[2] = fmaf(upper[2], factor, bias);
            }
        }
        return 1;
    }
};

// Any mask whose keys are adjacent. Reading each score's entry from global memory would take a transaction for every
// few bytes, so the four lanes that share a query copy the aligned pieces around its entries to shared memory.
template <typename T, int KEYS> struct Mask<Masking::by_score, T, KEYS> {
    template <typename M> static constexpr int PITCH = KEYS * sizeof(M) + 16;
    static constexpr int WARP_BYTES = 16 * PITCH<float32>;
    const Attention& a;
    const uint8* rows[2];
    uint8* stage;
    int first_byte;

    INLINE Mask(const Attention& a, int entry, int head, int query, uint8* stage) : a(a), stage(stage) {
#pragma unroll
        for (int half = 0; half < 2; ++half) {
            const int64 row = min(query + 8 * half, int(a.queries) - 1) * a.of_mask.row;
            rows[half] = static_cast<const uint8*>(a.mask) +
                         (entry * a.of_mask.batch + head * a.of_mask.head + row) * a.mask_itemsize;
        }
    }

    INLINE int lead(int half) const { return (uint32(uint64(rows[half])) + first_byte) % 16; }
    template <typename M> INLINE uint8* staged(int half) const {
        return stage + (lane_number() / 4 + 8 * half) * PITCH<M>;
    }

    INLINE void fetch(int first) {
        __syncwarp();
        a.with_mask<T>([&](auto* mask) {
            using M = decltype(pointee(mask));
            first_byte = first * int(sizeof(M));
            const int mine = threadIdx.x % 4 * 16, bytes = int(a.keys) * sizeof(M);
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const int start = first_byte - lead(half) + mine;
#pragma unroll
                for (int at = 0; at < PITCH<M>; at += 64)
                    if (at + mine < PITCH<M> && uint32(start + at + 15) < bytes + 15)
                        copy_async(shared_address(staged<M>(half)) + mine + at, rows[half] + start + at, true);
            }
        });
        end_group_of_copies();
    }

    INLINE float32 apply(float32 (&scores)[KEYS / 8][4], float32 factor) {
        wait_for_copies<0>(), __syncwarp();
        a.with_mask<T>([&](auto* mask) {
            using M = decltype(pointee(mask));
            const auto row = [&](int half) { return reinterpret_cast<const M*>(staged<M>(half) + lead(half)); };
            const M* const entries[2] = {row(0) + first_key_of_lane(), row(1) + first_key_of_lane()};
            for_each_score(scores, [&](float32& score, int half, int key) {
                score = masked(sizeof(M) > 1 ? score * factor : score, entries[half][key]);
            });
        });
        return a.mask_itemsize > 1 ? 1 : factor;
    }
};
