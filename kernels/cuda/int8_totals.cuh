// A warp's product of 16 packed rows with rounded activations, on the int8 tensor cores.
#pragma once
#include "rounding.cuh"
#include "tensor_cores.cuh"

// The results for TOKENS tokens, in pieces of 16 x 8 and in units of UNIT. Four tokens take only the even columns of
// one piece, which halves the work that follows each product.
template <typename FORMAT, int TOKENS> struct Int8Totals {
    static constexpr int PIECES = (TOKENS + 7) / 8, SPREAD = TOKENS < 8 ? 2 : 1;
    static constexpr float32 UNIT = FORMAT::UNIT * (FORMAT::VALUES < SLAB ? 0x1p23f : 1);
    float32 pieces[PIECES][4] = {};

    // `rows` are the first blocks of the lane's two rows.
    template <typename Block> INLINE void add_slab(Block (&rows)[2], Rounded x) {
        if constexpr (FORMAT::VALUES == SLAB) {
            add_large_block(rows, x);
        } else {
#pragma unroll
            for (int number = 0; number < SLAB / FORMAT::VALUES; ++number) {
                add_small_block(rows, x, number);
                rows[0].start = rows[1].start += FORMAT::BYTES;
            }
        }
    }

    // To rows of dst that lie `pitch` apart, one for each token.
    template <typename T> INLINE void write(T* dst, int64 pitch, const TileRows& tokens, int64 rows) const {
#pragma unroll
        for (int piece = 0; piece < PIECES; ++piece)
#pragma unroll
            for (int i = 0; i < 4; i += SPREAD)
                if (const int token = token_of(piece, i), row = lane_number() / 4 + i / 2 * 8;
                    token < tokens.count && row < rows)
                    dst[tokens.of_dst(token) * pitch + row] = convert<T>(pieces[piece][i] * UNIT);
    }

  private:
    // The token of a lane's element i of a piece, and the one whose codes the lane brings.
    static INLINE int token_of(int piece, int i) { return (8 * piece + lane_number() % 4 * 2 + i % 2) / SPREAD; }
    static INLINE int own_token(int piece) { return (8 * piece + lane_number() / 4) / SPREAD; }

    // Small blocks spend most of their time on scaling the sums. To spare a conversion, an integer sum starts at the
    // bits of the float 1.5. Read as a float, it then ends as 1.5 + sum / 2^23.
    template <typename Block> INLINE void add_small_block(const Block (&rows)[2], Rounded x, int number) {
        const int start = held(0x3FC00000);
        const uint2 ones{held(0x01010101), held(0x01010101)};
#pragma unroll
        for (int piece = 0; piece < PIECES; ++piece) {
            const uint2 codes = own_codes(x, piece, 2 * number);
            int sums[4] = {start, start, start, start}, of_codes[4] = {start, start, start, start};
            add_two_runs(sums, rows, 0, codes);
            if constexpr (FORMAT::HAS_OFFSETS) multiply_add_bytes(of_codes, ones, ones, codes);
#pragma unroll
            for (int i = 0; i < 4; i += SPREAD) {
                const float32 scale = FORMAT::scale(rows[i / 2]);
                float32 sum = fmaf(__int_as_float(sums[i]), scale, -1.5f * scale);
                if constexpr (FORMAT::HAS_OFFSETS)
                    sum += FORMAT::offset_scale(rows[i / 2]) * (__int_as_float(of_codes[i % 2]) - 1.5f);
                pieces[piece][i] += sum * load_aligned<2>(x.steps(within(x, token_of(piece, i)), number))[number % 2];
            }
        }
    }

    // A large block's factors are integers, so its sums stay integers until the block ends.
    template <typename Block> INLINE void add_large_block(const Block (&rows)[2], Rounded x) {
        int sums[PIECES][4] = {};
#pragma unroll
        for (int run = 0; run < SLAB / RUN; run += 2) {
#pragma unroll
            for (int piece = 0; piece < PIECES; ++piece) {
                const uint2 codes = own_codes(x, piece, run);
                if constexpr (FORMAT::FACTOR_RUNS == 0) add_two_runs(sums[piece], rows, run, codes);
#pragma unroll
                for (int at = run; FORMAT::FACTOR_RUNS && at < run + 2; at += FORMAT::FACTOR_RUNS) {
                    int products[4] = {};
                    if constexpr (FORMAT::FACTOR_RUNS == 2) add_two_runs(products, rows, at, codes);
                    else
                        multiply_add_bytes(
                            products, FORMAT::codes(rows[0], at), FORMAT::codes(rows[1], at),
                            at % 2 ? codes.y : codes.x);
#pragma unroll
                    for (int i = 0; i < 4; ++i) sums[piece][i] += products[i] * FORMAT::factor(rows[i / 2], at);
                }
            }
        }
#pragma unroll
        for (int piece = 0; piece < PIECES; ++piece) {
            int offsets[4] = {};
            if constexpr (FORMAT::HAS_OFFSETS) sum_offsets(offsets, rows, x, piece);
#pragma unroll
            for (int i = 0; i < 4; i += SPREAD) {
                float32 sum = FORMAT::scale(rows[i / 2]) * sums[piece][i];
                if constexpr (FORMAT::HAS_OFFSETS) sum += FORMAT::offset_scale(rows[i / 2]) * offsets[i];
                pieces[piece][i] += sum * *x.steps(within(x, token_of(piece, i)), 0);
            }
        }
    }

    // For a format with a table, the tensor cores add up its two terms, and x is put in the order of the nibbles. That
    // is half the work of looking up the codes.
    template <typename Block>
    static INLINE void add_two_runs(int (&sums)[4], const Block (&rows)[2], int run, uint2 x) {
        if constexpr (has_table<FORMAT>) {
            x = in_nibble_order(x);
#pragma unroll
            for (int number = 0; number < 2; ++number) {
                const auto term = [&](int row) {
                    return FORMAT::Entries::term(FORMAT::nibbles(rows[row], run), number);
                };
                multiply_add_bytes(sums, term(0), term(1), x);
            }
        } else {
            const auto codes = [&](int row) {
                return uint2{FORMAT::codes(rows[row], run), FORMAT::codes(rows[row], run + 1)};
            };
            multiply_add_bytes(sums, codes(0), codes(1), x);
        }
    }

    // The runs' offsets times the sums of their activations.
    template <typename Block>
    static INLINE void sum_offsets(int (&sums)[4], const Block (&rows)[2], Rounded x, int piece) {
        const int run = threadIdx.x % 4 * 4;
#pragma unroll
        for (int of_remainders = 0; of_remainders < 2; ++of_remainders) {
            for (int& sum : sums) sum *= 128;
            const uint32 of_runs = load_aligned<4>(x.sums(within(x, own_token(piece)), of_remainders) + run).word[0];
            multiply_add_bytes(sums, FORMAT::offsets(rows[0], run), FORMAT::offsets(rows[1], run), of_runs);
        }
    }

    // An instance for four tokens may get only one or two, which then repeat.
    static INLINE int within(Rounded x, int token) { return TOKENS < 8 ? token & x.tokens - 1 : token; }

    // A lane's codes of two runs. Each load serves two calls.
    static INLINE uint2 own_codes(Rounded x, int piece, int run) {
        const uint4 four = x.codes(within(x, own_token(piece)), run)[threadIdx.x % 4];
        return run % 4 ? uint2{four.z, four.w} : uint2{four.x, four.y};
    }
};
