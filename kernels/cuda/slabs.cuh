// How a warp streams some rows of a packed weight through shared memory, a slab of 256 columns at a time.
#pragma once
#include "async_copies.cuh"
#include "formats.cuh"

constexpr int SLAB = 256;

INLINE uint32 lane_number() { return threadIdx.x % 32; }
// Tells the compiler that all lanes have the same value, so it works out what follows from that once for the warp.
INLINE int in_all_lanes(int value) { return __shfl_sync(0xFFFFFFFF, value, 0); }

// A block in shared memory, at byte `start` of a slab's row. That row begins `skew` bytes past `words`, which is a
// multiple of ALIGNMENT below 4. A lane has four adjacent values of each run. Offsets must be constants.
template <int ALIGNMENT> struct StagedBlock {
    const uint32* words;
    uint32 skew;
    int start;

    INLINE uint32 word_after(const uint32* from, int at) const {
        const uint32 rest = (start + at & 3) + skew;
        from += start + at >> 2;
        if (ALIGNMENT == 1) return __funnelshift_r(from[rest / 4], from[rest / 4 + 1], 8 * rest);
        return ALIGNMENT > 2 && rest == 0 ? from[0] : __funnelshift_rc(from[0], from[1], 8 * rest);
    }
    INLINE uint32 word(int at) const { return word_after(words, at); }
    INLINE uint32 four(int at) const { return word_after(words + threadIdx.x % 4, at); }
    INLINE uint32 four_bits(uint32 bits) const { return bits >> threadIdx.x % 4 * 4 & 15; }
    INLINE uint8 byte(int at) const { return reinterpret_cast<const uint8*>(words)[skew + start + at]; }
    INLINE float32 half(int at) const {
        return widen(*reinterpret_cast<const float16*>(reinterpret_cast<const uint8*>(words) + skew + start + at));
    }
};

// 16 rows from `top` on, each of whose slabs starts at a multiple of ALIGNMENT bytes. Asynchronous copies move only
// aligned packs of 16 bytes, so in shared memory a row keeps its place within those.
template <typename FORMAT, int ALIGNMENT> struct Slabs {
    using Block = StagedBlock<ALIGNMENT>;
    static constexpr int ROWS = 16, ROW_BYTES = SLAB / FORMAT::VALUES * FORMAT::BYTES;
    static constexpr int PACKS = (ROW_BYTES + 16 - ALIGNMENT + 15) / 16;
    // Whether rows are whole slabs, which an alignment above a block's promises.
    static constexpr bool IS_WHOLE = FORMAT::VALUES == SLAB || FORMAT::BYTES % ALIGNMENT;
    // An odd number of packs puts eight rows in different banks.
    static constexpr int PITCH = (PACKS | 1) * 16, BYTES = ROWS * PITCH;

    const uint8* first_row;
    uint32 pitch, last_row;

    // Rows past the weight's end repeat its last one.
    INLINE Slabs(const uint8* weight, int64 top, int64 n, int64 k) : pitch(k / FORMAT::VALUES * FORMAT::BYTES) {
        first_row = weight + min(top, n - 1) * pitch, last_row = min(max(n - 1 - top, 0ll), int64(ROWS));
        // The compiler would otherwise work this out afresh for each slab.
        asm("" : "+l"(first_row));
    }

    INLINE const uint8* source(uint32 row, int slab, uint32 at = 0) const {
        return first_row + uint32(slab * ROW_BYTES) + (min(row, last_row) * pitch + at);
    }
    INLINE uint32 lead(const uint8* from) const { return uint64(from) & 16 - ALIGNMENT; }

    // Start to copy a slab, with zeros past the end of the rows. `wait_for_copies` and a warp's barrier end it.
    INLINE void fetch(uint8* stage, int slab, bool paced = false) const {
        const int bytes = IS_WHOLE ? ROW_BYTES : min(pitch - slab * ROW_BYTES, ROW_BYTES);
#pragma unroll
        for (int first = 0; first < ROWS * PACKS; first += 32) {
            const uint32 number = first + threadIdx.x % 32, row = number / PACKS, at = number % PACKS * 16;
            if (first + 32 > ROWS * PACKS && row >= ROWS) break;
            const uint8* from = source(row, slab, at);
            const uint32 to = shared_address(stage) + 16 * (PACKS % 2 ? number : number + row);
            const int left = lead(from) + bytes - at;
            if constexpr (IS_WHOLE) copy_async(to, from - lead(from), ALIGNMENT == 16 || left > 0);
            else copy_first_async(to, from - lead(from), min(max(left, 0), 16));
#ifdef X_FINE
            if (paced && first + 32 < ROWS * PACKS) end_group_of_copies(), wait_for_copies<X_FINE>();
#endif
        }
    }

    // The first block of a row that has arrived.
    INLINE Block staged(const uint8* stage, int row, int slab) const {
        const uint32 skew = lead(source(row, slab));
        const void* words = __builtin_assume_aligned(stage + row * PITCH + (skew & 12), ALIGNMENT > 4 ? ALIGNMENT : 4);
        return {static_cast<const uint32*>(words), skew % 4, 0};
    }
};
