// The block formats. Each is a struct that has the format's name, so a format that is not defined here does not
// compile. VALUES and BYTES come from its record in Python, through a header that the backend writes.
//
// The struct is the format's unpacker, which serves every kernel. It sees a block as runs of 16 values, and
//
//     value = UNIT * scale(block) * factor(block, run) * code + offset_scale(block) * offset(block, run)
//
// where codes, factors and offsets are integers, so that a whole block can be multiplied in integers. Four threads
// share a run, and `codes` gives four int8 codes to each. `offsets` gives those of four runs, from a multiple of 4 on.
//
// Where the block lies, and which four values a thread has, is the kernel's affair. At a byte offset, a block gives:
//     four(at)    this thread's four of the 16 bytes there
//     word(at)    the four bytes there
//     byte(at)    the byte there
//     half(at)    the float16 there
// and `four_bits(bits)` picks this thread's four of 16 bits.
#pragma once
#include "block_sizes.cuh"
#include "experts.cuh"

// Products go along a row in slabs, which are whole blocks in every format.
constexpr int RUN = 16, SLAB = 256;

template <typename FORMAT> constexpr int SLAB_BYTES = SLAB / FORMAT::VALUES * FORMAT::BYTES;
// Whether k is a multiple of SLAB. Only then does the host pick an ALIGNMENT above a block's own.
template <typename FORMAT, int ALIGNMENT>
constexpr bool has_whole_slabs = FORMAT::VALUES == SLAB || FORMAT::BYTES % ALIGNMENT;
INLINE int slabs_in(int64 k) { return (k + SLAB - 1) / SLAB; }

// `precision` tells the activations' dtype. With sorted experts, m counts the rows of all possible tiles.
struct Sizes {
    int64 m, n, k, precision;
    Experts experts;
};

INLINE constexpr uint32 in_each_byte(uint32 byte) { return byte * 0x01010101; }
// Keeps a constant in a register, where the compiler would load it afresh before most uses. blockDim.z is always 1, but
// the compiler does not know that.
INLINE uint32 held(uint32 constant) { return constant * blockDim.z; }
INLINE int byte_of(uint32 word, int i) { return __byte_perm(word, 0, 0x4440 + i); }
// `__byte_perm`, except that the top bit of a nibble asks for the byte's sign.
INLINE uint32 permuted(uint32 low, uint32 high, uint32 nibbles) {
    asm("prmt.b32 %0, %1, %2, %3;" : "=r"(low) : "r"(low), "r"(high), "r"(nibbles));
    return low;
}
INLINE int signed_byte_of(uint32 word, int i) { return permuted(word, 0, 0x8880 + 0x1111 * i); }

// In each byte, the WIDTH bits from bit `from` on, moved to bit `to`.
template <int WIDTH> INLINE uint32 field(uint32 word, int from, int to = 0) {
    return (from > to ? word >> from - to : word << to - from) & in_each_byte((1 << WIDTH) - 1 << to);
}

// Subtracts half their range from unsigned codes that lie in the top bits of their bytes. There it takes one
// instruction instead of three, and the format's UNIT undoes the shift.
INLINE uint32 centered(uint32 top_bits) { return top_bits ^ held(in_each_byte(0x80)); }

// The same for codes in two fields. The empty asm keeps the compiler from regrouping the xors, so that each becomes one
// instruction with its field's mask.
INLINE uint32 centered(uint32 low_field, uint32 high_field) {
    uint32 low = centered(low_field);
    asm("" : "+r"(low));
    return low ^ high_field;
}

#define OF_BLOCK template <typename Block> static INLINE

// What a format has unless it says otherwise.
struct Unpacker {
    static constexpr float32 UNIT = 1;
    // How many runs share a factor, or 0 for no factors.
    static constexpr int FACTOR_RUNS = 0;
    static constexpr bool HAS_OFFSETS = false, HAS_FLOAT16_SCALE = true;
    // A format with a `Table` has `nibbles` in place of `codes`: low ones for an even run, and high ones for the next.
    using Entries = void;

    OF_BLOCK float32 scale(const Block& block) { return block.half(0); }
    OF_BLOCK int factor(const Block&, int) { return 1; }
};

// A float16 minimum after the scale.
struct WithMinimum : Unpacker {
    static constexpr bool HAS_OFFSETS = true;

    OF_BLOCK float32 offset_scale(const Block& block) { return block.half(2); }
    OF_BLOCK uint32 offsets(const Block&, int) { return in_each_byte(1); }
};

// A word of fifth bits at `at`, then 16 bytes of nibbles. The codes begin at bit `to` of their bytes.
template <typename Block> INLINE uint32 five_bit_codes(const Block& block, int at, int run, int to) {
    const uint32 fifths = block.four_bits(block.word(at) >> RUN * run) * (0x00204081 << 4 + to);
    return field<4>(block.four(at + 4), 4 * run, to) | fifths & in_each_byte(16 << to);
}

// Two float16 scales, then 12 bytes with a six-bit factor and offset for each 32 values. The first four of either
// kind fill the low bits of a word. The others have their low nibbles in the third word, and their top bits above the
// first four.
struct WithSixBitScales : Unpacker {
    static constexpr int FACTOR_RUNS = 2;
    static constexpr bool HAS_OFFSETS = true;

    OF_BLOCK uint32 six_bits(const Block& block, int kind, int run) {
        const uint32 own = block.word(4 + 4 * kind);
        return run < 8 ? field<6>(own, 0) : field<4>(block.word(12), 4 * kind) | field<2>(own, 6, 4);
    }
    OF_BLOCK int factor(const Block& block, int run) { return byte_of(six_bits(block, 0, run), run / 2 % 4); }
    OF_BLOCK float32 offset_scale(const Block& block) { return -block.half(2); }
    OF_BLOCK uint32 offsets(const Block& block, int run) {
        return __byte_perm(six_bits(block, 1, run), 0, run & 4 ? 0x3322 : 0x1100);
    }
};

// In the K formats, 32 bytes hold a field of WIDTH bits for each of 256 / WIDTH values, the first 32 lowest.
template <int WIDTH, typename Block> INLINE uint32 layered(const Block& block, int at, int run, int to = 0) {
    constexpr int RUNS = 16 / WIDTH;
    return field<WIDTH>(block.four(at + run / RUNS * 32 + run % 2 * RUN), run % RUNS / 2 * WIDTH, to);
}

// Nibbles that stand for the int8 entries of a table, whose first eight are in LOW and the others in HIGH.
//
// A byte permutation looks up four nibbles among eight entries, and for a nibble of 8 or more gives that entry's sign,
// 0 or -1. So a code is the sum of two lookups, in halves of the table from which the other half's signs are taken off.
template <uint64 LOW, uint64 HIGH> struct Table {
    static INLINE constexpr uint64 without_signs(uint64 half, uint64 other) {
        return half + (other >> 7 & 0x0101010101010101);
    }

    // One term of the codes of all eight nibbles, in their order.
    static INLINE uint2 term(uint32 nibbles, int number) {
        const uint64 half = number ? without_signs(HIGH, LOW) : without_signs(LOW, HIGH);
        nibbles ^= number * 0x88888888;
        return {permuted(held(half), held(half >> 32), nibbles), permuted(held(half), held(half >> 32), nibbles >> 16)};
    }

    // The codes of the four low nibbles, or of the high ones.
    static INLINE uint32 codes(uint32 nibbles, bool are_high) {
        const uint32 entries = nibbles & 0x77777777, halves = nibbles >> 1 & 0x44444444 | held(0x32103210);
        const auto of_two_bytes = [&](int shift) {
            const auto in = [&](uint64 half) { return permuted(held(half), held(half >> 32), entries >> shift); };
            return permuted(in(LOW), in(HIGH), halves >> shift);
        };
        return __byte_perm(of_two_bytes(0), of_two_bytes(16), are_high ? 0x7531 : 0x6420);
    }
};

// Two runs' words of values, in the order of their nibbles.
INLINE uint2 in_nibble_order(uint2 x) { return {__byte_perm(x.x, x.y, 0x5140), __byte_perm(x.x, x.y, 0x7362)}; }

// -127, -104, -83, -65, -49, -35, -22, -10 and 1, 13, 25, 38, 53, 69, 89, 113
using Nonlinear = Table<0xF6EADDCFBFAD9881, 0x7159453526190D01>;

namespace Format {
// A float16 scale, then 16 bytes: the first run in their low nibbles, and the second in their high ones.
struct q4_0 : q4_0_sizes, Unpacker {
    static constexpr float32 UNIT = 1.0f / 16;
    OF_BLOCK uint32 codes(const Block& block, int run) { return centered(field<4>(block.four(2), 4 * run, 4)); }
};

struct q4_1 : q4_1_sizes, WithMinimum {
    OF_BLOCK uint32 codes(const Block& block, int run) { return field<4>(block.four(4), 4 * run); }
};

struct q5_0 : q5_0_sizes, Unpacker {
    static constexpr float32 UNIT = 1.0f / 8;
    OF_BLOCK uint32 codes(const Block& block, int run) { return centered(five_bit_codes(block, 2, run, 3)); }
};

struct q5_1 : q5_1_sizes, WithMinimum {
    OF_BLOCK uint32 codes(const Block& block, int run) { return five_bit_codes(block, 4, run, 0); }
};

// A float16 scale, then an int8 for each code.
struct q8_0 : q8_0_sizes, Unpacker {
    OF_BLOCK uint32 codes(const Block& block, int run) { return block.four(2 + RUN * run); }
};

// A byte for each run, with its factor in the low nibble and its offset in the high one; two-bit codes; two float16
// scales. A code times its factor fits an int8, which spares the products a step.
struct q2_k : q2_k_sizes, Unpacker {
    static constexpr bool HAS_OFFSETS = true;

    OF_BLOCK float32 scale(const Block& block) { return block.half(80); }
    OF_BLOCK uint32 codes(const Block& block, int run) {
        return layered<2>(block, 16, run) * byte_of(field<4>(block.word(run & -4), 0), run % 4);
    }
    OF_BLOCK float32 offset_scale(const Block& block) { return -block.half(82); }
    OF_BLOCK uint32 offsets(const Block& block, int run) { return field<4>(block.word(run & -4), 4); }
};

// Third bits; two-bit codes; the low nibbles and the top bits of a six-bit factor for each run; a float16 scale.
struct q3_k : q3_k_sizes, Unpacker {
    static constexpr float32 UNIT = 1.0f / 128;
    static constexpr int FACTOR_RUNS = 1;

    OF_BLOCK float32 scale(const Block& block) { return block.half(108); }
    OF_BLOCK int factor(const Block& block, int run) {
        const uint32 low = field<4>(block.word(96 + (run & 4)), run / 8 * 4, 2);
        return signed_byte_of(centered(low | field<2>(block.word(104), run / 4 * 2, 6)), run % 4);
    }
    OF_BLOCK uint32 codes(const Block& block, int run) {
        return centered(layered<2>(block, 32, run, 5), layered<1>(block, 0, run, 7));
    }
};

struct q4_k : q4_k_sizes, WithSixBitScales {
    OF_BLOCK uint32 codes(const Block& block, int run) { return layered<4>(block, 16, run); }
};

struct q5_k : q5_k_sizes, WithSixBitScales {
    OF_BLOCK uint32 codes(const Block& block, int run) {
        return layered<4>(block, 48, run) | layered<1>(block, 16, run, 4);
    }
};

// Low nibbles, in layers of 64 bytes; top bits; an int8 factor for each run; a float16 scale.
struct q6_k : q6_k_sizes, Unpacker {
    static constexpr float32 UNIT = 1.0f / 4;
    static constexpr int FACTOR_RUNS = 1;

    OF_BLOCK float32 scale(const Block& block) { return block.half(208); }
    OF_BLOCK int factor(const Block& block, int run) { return signed_byte_of(block.word(192 + (run & -4)), run % 4); }
    OF_BLOCK uint32 codes(const Block& block, int run) {
        return centered(field<4>(block.four(run / 8 * 64 + run % 4 * RUN), run & 4, 2), layered<2>(block, 128, run, 6));
    }
};

struct iq4_nl : iq4_nl_sizes, Unpacker {
    using Entries = Nonlinear;
    OF_BLOCK uint32 nibbles(const Block& block, int) { return block.four(2); }
};

// A float16 scale; the top bits and then the low nibbles of a six-bit factor for each 32 values; IQ4_NL's codes.
struct iq4_xs : iq4_xs_sizes, Unpacker {
    using Entries = Nonlinear;
    static constexpr float32 UNIT = 1.0f / 4;
    static constexpr int FACTOR_RUNS = 2;

    OF_BLOCK int factor(const Block& block, int run) {
        // Byte j gets the bits of factors 2 j and 2 j + 1.
        const uint32 twice = __byte_perm(block.word(0), 0, 0x3322), tops = twice & 0x00FF00FF | twice >> 4 & 0xFF00FF00;
        return signed_byte_of(
            centered(field<4>(block.word(4), run & 2 ? 4 : 0, 2) | field<2>(tops, run & 2, 6)), run / 4);
    }
    OF_BLOCK uint32 nibbles(const Block& block, int run) { return block.four(8 + run / 2 * RUN); }
};

// An exponent, then nibbles that stand for 0, 1, 2, 3, 4, 6, 8, 12 and their negatives, in units of 2^(exponent - 128).
struct mxfp4 : mxfp4_sizes, Unpacker {
    using Entries = Table<0x0C08060403020100, 0xF4F8FAFCFDFEFF00>;
    static constexpr bool HAS_FLOAT16_SCALE = false;

    // The second term is the larger only for the two exponents whose scales are subnormal.
    static INLINE float32 scale_for(int exponent) {
        return __uint_as_float(max(exponent - 1 << 23, exponent + 1 << 21));
    }
    OF_BLOCK float32 scale(const Block& block) { return scale_for(block.byte(0)); }
    OF_BLOCK uint32 nibbles(const Block& block, int) { return block.four(1); }
};
} // namespace Format

template <typename FORMAT> constexpr bool has_table = !is_same<typename FORMAT::Entries, void>;

template <typename FORMAT, typename Block> INLINE uint32 codes_of(const Block& block, int run) {
    if constexpr (has_table<FORMAT>) return FORMAT::Entries::codes(FORMAT::nibbles(block, run), run % 2);
    else return FORMAT::codes(block, run);
}

// A thread's four values of a run. Each product is exact, so only the last sum rounds.
struct Four {
    uint32 unsigned_codes;
    float32 scale, offset;

    INLINE float32 operator[](int i) const { return fmaf(byte_less_128(unsigned_codes, i), scale, offset); }
};

template <typename FORMAT, typename Block> INLINE Four unpacked(const Block& block, int run) {
    Four four{
        centered(codes_of<FORMAT>(block, run)), FORMAT::scale(block) * FORMAT::UNIT * FORMAT::factor(block, run),
        -0.0f};
    if constexpr (FORMAT::HAS_OFFSETS)
        four.offset = FORMAT::offset_scale(block) * byte_of(FORMAT::offsets(block, run & -4), run % 4);
    return four;
}
