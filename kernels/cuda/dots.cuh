// One thread's product of a slab of weights with one token. Each instruction (dp4a) multiplies four codes.
#pragma once
#include "async_copies.cuh"
#include "rounding.cuh"

// A block at byte `start` of a slab in registers, as a thread reads the four values from `place` on in each run.
struct BlockInRegisters {
    const uint32* words;
    int start, place;

    INLINE uint32 word(int at) const {
        const int i = (start + at) / 4, rest = (start + at) % 4;
        return rest ? __funnelshift_r(words[i], words[i + 1], 8 * rest) : words[i];
    }
    INLINE uint32 four(int at) const { return word(at + place); }
    INLINE uint32 four_bits(uint32 bits) const { return bits >> place & 15; }
    INLINE uint32 byte(int at) const { return byte_of(words[(start + at) / 4], (start + at) % 4); }
    INLINE float32 half(int at) const {
        return widen(float16{uint16(words[(start + at) / 4] >> (start + at) % 4 * 8)});
    }
};

// A slab of rounded activations in registers, for slabs of weights that start at multiples of ALIGNMENT bytes.
template <typename FORMAT, int ALIGNMENT> struct Dots {
    static constexpr int BLOCKS = SLAB / FORMAT::VALUES, RUNS = FORMAT::VALUES / RUN;
    int codes[SLAB / RUN][4];
    float32 steps[BLOCKS];
    // The sums of the codes: one for each small block, or for a large block those of its runs, as `Rounded` holds them.
    int sums[8] = {};

    INLINE Dots(Rounded x) {
#pragma unroll
        for (int i = 0; i < SLAB / RUN; ++i) {
            const int run = i & -4, word = i % 4;
            const uint4 four = x.codes(0, run)[word];
            uint2 low{four.x, four.y}, high{four.z, four.w};
            if constexpr (has_table<FORMAT>) low = in_nibble_order(low), high = in_nibble_order(high);
            codes[run][word] = low.x, codes[run + 1][word] = low.y, codes[run + 2][word] = high.x,
            codes[run + 3][word] = high.y;
        }
#pragma unroll
        for (int block = 0; block < BLOCKS; ++block) steps[block] = x.steps(0, block)[block % 2];
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            if constexpr (BLOCKS == 1) sums[i] = load_aligned<16>(x.sums(0, i / 4)).word[i % 4];
#pragma unroll
            for (int word = 0; BLOCKS > 1 && word < 8; ++word)
                sums[i] = __dp4a(codes[2 * i + word / 4][word % 4], 0x01010101, sums[i]);
        }
    }

    // The product with the first `blocks` of a slab in shared memory, in units of FORMAT::UNIT. The slab's other blocks
    // may hold anything.
    INLINE float32 with(const uint8* slab, int blocks) const {
        constexpr int WIDTH = ALIGNMENT > 4 ? ALIGNMENT : 4, WORDS = (SLAB_BYTES<FORMAT> + WIDTH - ALIGNMENT + 3) / 4;
        const uint32 skew = ALIGNMENT < 4 ? shared_address(slab) % 4 : 0;
        uint32 words[WORDS];
#pragma unroll
        for (int at = 0; at < 4 * WORDS; at += WIDTH)
            memcpy(words + at / 4, load_aligned<WIDTH>(slab - skew + at).word, WIDTH);
#pragma unroll
        for (int i = 0; ALIGNMENT < 4 && i < WORDS; ++i)
            words[i] = __funnelshift_r(words[i], i + 1 < WORDS ? words[i + 1] : 0, 8 * skew);

        BlockInRegisters block{words};
        constexpr int SHARE = FORMAT::FACTOR_RUNS ? FORMAT::FACTOR_RUNS : 2;
        float32 total = 0;
#pragma unroll
        for (int number = 0; number < BLOCKS; ++number, block.start += FORMAT::BYTES) {
            int sum = 0;
#pragma unroll
            for (int run = 0; run < RUNS; run += SHARE)
                sum += FORMAT::factor(block, run) * with_runs<SHARE>(block, run, codes + number * RUNS + run);
            float32 scaled = FORMAT::scale(block) * sum;
            if constexpr (FORMAT::HAS_OFFSETS)
                scaled += FORMAT::offset_scale(block) * (BLOCKS > 1 ? sums[number] : with_offsets(block));
            if (has_whole_slabs<FORMAT, ALIGNMENT> || number < blocks) total += scaled * steps[number];
        }
        return total;
    }

  private:
    template <int COUNT> static INLINE int with_runs(BlockInRegisters block, int run, const int (*x)[4]) {
        int sum = 0;
#pragma unroll
        for (int word = 0; word < 4; ++word) {
            block.place = 4 * word;
#pragma unroll
            for (int i = 0; i < COUNT; ++i) {
                if constexpr (has_table<FORMAT>) {
                    const uint2 term = FORMAT::Entries::term(FORMAT::nibbles(block, run), i);
                    sum = __dp4a(int(term.x), x[0][word], __dp4a(int(term.y), x[1][word], sum));
                } else {
                    sum = __dp4a(int(FORMAT::codes(block, run + i)), x[i][word], sum);
                }
            }
        }
        return sum;
    }

    INLINE int with_offsets(BlockInRegisters block) const {
        int high = 0, low = 0;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const int offsets = FORMAT::offsets(block, 4 * i);
            high = __dp4a(offsets, sums[i], high), low = __dp4a(offsets, sums[4 + i], low);
        }
        return 128 * high + low;
    }
};
