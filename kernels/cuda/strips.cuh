// How a warp streams a strip of 16 rows of a packed weight through shared memory, a slab at a time.
#pragma once
#include "async_copies.cuh"
#include "formats.cuh"
#include "grid.cuh"

// A block in shared memory, at byte `start` of a slab's row, which begins `skew` bytes past `words`. The skew is below
// 4 and a multiple of ALIGNMENT. A lane has four adjacent values of each run. Offsets must be constants.
template <int ALIGNMENT> struct StagedBlock {
    const uint32* words;
    uint32 skew;
    int start;

    INLINE uint32 word(int at) const { return word_after(words, at); }
    INLINE uint32 four(int at) const { return word_after(words + threadIdx.x % 4, at); }
    INLINE uint32 four_bits(uint32 bits) const { return bits >> threadIdx.x % 4 * 4 & 15; }
    INLINE uint8 byte(int at) const { return *address(at); }
    INLINE float32 half(int at) const { return widen(*reinterpret_cast<const float16*>(address(at))); }

  private:
    INLINE const uint8* address(int at) const { return reinterpret_cast<const uint8*>(words) + skew + start + at; }
    INLINE uint32 word_after(const uint32* from, int at) const {
        const uint32 rest = (start + at) % 4 + skew;
        from += (start + at) / 4;
        if (ALIGNMENT == 1) return __funnelshift_r(from[rest / 4], from[rest / 4 + 1], 8 * rest);
        return ALIGNMENT > 2 && rest == 0 ? from[0] : __funnelshift_rc(from[0], from[1], 8 * rest);
    }
};

constexpr int STRIP_ROWS = 16;

// The rows from `top` on, each of whose slabs starts at a multiple of ALIGNMENT bytes. Asynchronous copies move only
// aligned packs of 16 bytes, so in shared memory a row keeps its place within those.
template <typename FORMAT, int ALIGNMENT> struct Strip {
    static constexpr int ROW_BYTES = SLAB_BYTES<FORMAT>, PACKS = (ROW_BYTES + 16 - ALIGNMENT + 15) / 16;
    // An odd number of packs puts eight rows in different banks.
    static constexpr int PITCH = (PACKS | 1) * 16, STAGE_BYTES = STRIP_ROWS * PITCH;
    static constexpr bool IS_WHOLE = has_whole_slabs<FORMAT, ALIGNMENT>;

    const uint8* first_row;
    uint32 pitch, last_row;

    // Rows past the weight's end repeat its last one.
    INLINE Strip(const uint8* weight, int64 top, int64 n, int64 k) : pitch(k / FORMAT::VALUES * FORMAT::BYTES) {
        first_row = worked_out_once(weight + min(top, n - 1) * pitch);
        last_row = min(max(n - 1 - top, 0ll), int64(STRIP_ROWS));
    }

    // Start to copy a slab, with zeros past the end of the rows. `wait_for_copies` and a warp's barrier end it.
    INLINE void fetch(uint8* stage, int slab) const {
        const int bytes = IS_WHOLE ? ROW_BYTES : min(pitch - slab * ROW_BYTES, ROW_BYTES);
#pragma unroll
        for (int first = 0; first < STRIP_ROWS * PACKS; first += 32) {
            const uint32 number = first + lane_number(), row = number / PACKS, at = number % PACKS * 16;
            if (first + 32 > STRIP_ROWS * PACKS && row >= STRIP_ROWS) break;
            const uint8* from = source(row, slab, at);
            const int left = lead(from) + bytes - at;
            const int count = !IS_WHOLE ? min(max(left, 0), 16) : PACKS == (ROW_BYTES + 15) / 16 || left > 0 ? 16 : 0;
            copy_first_async<true>(
                shared_address(stage) + 16 * (PACKS % 2 ? number : number + row), from - lead(from), count);
        }
    }

    // The first block of a row that has arrived.
    INLINE StagedBlock<ALIGNMENT> staged(const uint8* stage, int row, int slab) const {
        const uint32 skew = lead(source(row, slab, 0));
        const void* words = __builtin_assume_aligned(stage + row * PITCH + (skew & 12), ALIGNMENT > 4 ? ALIGNMENT : 4);
        return {static_cast<const uint32*>(words), skew % 4, 0};
    }

  private:
    INLINE const uint8* source(uint32 row, int slab, uint32 at) const {
        return first_row + uint32(slab * ROW_BYTES) + (min(row, last_row) * pitch + at);
    }
    static INLINE uint32 lead(const uint8* from) { return uint64(from) & 16 - ALIGNMENT; }
};
