// Attention of a half type for a few queries, which is bound by reading the keys and values.
#include "attention_shares.cuh"
#include "tensor_cores.cuh"

constexpr int FEW_QUERIES = 8, WARP_ELEMENTS = 2048, DEALT_THREADS = 128, DEALT_BLOCKS = 3;

// `Share::deliver` for the lanes of `attend_few`. A warp merges what all found for one query at a time.
template <int D, int WARPS, typename T>
INLINE void deliver_few(
    const SplitAttention& call, const Share<FEW_QUERIES>& mine, T* dst, float32* partial, float32 peak,
    float32 total, const float32 (&sums)[D / 8][2]) {
    const Attention& a = call.a;
    const int warp = threadIdx.x / 32, lane = lane_number(), r = lane / 4, quarter = lane % 4;
    // A lane has runs of 16 columns. Each run is rotated by a multiple of four, which spreads a warp's over the banks.
    __shared__ float32 peaks[FEW_QUERIES * WARPS], totals[FEW_QUERIES * WARPS];
    __shared__ float4 columns[FEW_QUERIES * WARPS * D / 4];
    total = merge_lanes(total, 4, Add{});
    if (quarter == 0) peaks[r * WARPS + warp] = peak, totals[r * WARPS + warp] = total;
    if (mine.has(a, r)) {
#pragma unroll
        for (int d = 0; d < D / 4; d += 4) {
            const auto sum = [&](int i) { return sums[d / 16 * 8 + d % 8 + i][d % 16 / 8]; };
            columns[(r * WARPS + warp) * (D / 4) + d / 16 * 16 + quarter * 4 + (d / 4 + quarter / 2 + r * 2) % 4] = {
                sum(0), sum(1), sum(2), sum(3)};
        }
    }
#pragma unroll
    for (int turn = 0; turn < FEW_QUERIES; turn += WARPS) {
    const int own = turn + warp;
    int64 query;
    const int64 head = mine.head_of(a, own, query), row = mine.row_in(a.of_result, head, query);
    if (turn == 0) __syncthreads();
    if (!mine.has(a, own)) return;
    float32 shrinks[WARPS];
    peak = lowest<float32>(), total = 0;
#pragma unroll
    for (int y = 0; y < WARPS; ++y) peak = fmaxf(peak, peaks[own * WARPS + y]);
#pragma unroll
    for (int y = 0; y < WARPS; ++y) {
        shrinks[y] = fast_exp(peaks[own * WARPS + y] - shift_for(peak));
        total += shrinks[y] * totals[own * WARPS + y];
    }
    if (mine.parts == 1) total = a.with_sink<T>(total, peak, head);
#pragma unroll
    for (int c = 0; c < D / 64; ++c) {
        const int column = c * 64 + lane * 2, place = (column & -16) + (column + lane / 16 * 4 + own * 8) % 16;
        float2 sum{};
#pragma unroll
        for (int y = 0; y < WARPS; ++y) {
            const float2 term = reinterpret_cast<float2*>(columns)[((own * WARPS + y) * D + place) / 2];
            sum.x += shrinks[y] * term.x, sum.y += shrinks[y] * term.y;
        }
        if (column >= a.value_dim) break;
        if (mine.parts == 1) {
            const float32 factor = total == 0 ? 0 : __frcp_rn(total);
            *reinterpret_cast<uint32*>(dst + row * a.value_dim + column) = half_pair<T>(sum.x * factor, sum.y * factor);
        } else {
            float2* state = reinterpret_cast<float2*>(mine.state(call, partial, own));
            state[1 + column / 2] = sum;
            if (column == 0) state[0] = {peak, total};
        }
    }
    }
}

// For decoding in a half type, with aligned rows of at most D columns. A warp multiplies FEW_QUERIES queries by a few
// keys at a time, loading its fragments straight from memory. That permutes the columns, which only the last step must
// undo.
//
// Unless it IS_DEALT, it takes a plain batch, and what counts is how soon a block starts to load. Dealt sequences may
// be short, so there a few small blocks share a processor, and the others load while one starts or ends.
template <typename T, int D, bool IS_DEALT>
__global__ void __launch_bounds__(IS_DEALT ? DEALT_THREADS : BLOCK, IS_DEALT ? DEALT_BLOCKS - (D > 128) : 1)
    attend_few(T* dst, float32* partial, const T* q, const T* k, const T* v, SplitAttention call) {
    let_next_start();
#if __CUDA_ARCH__ >= 800
    constexpr int WARPS = (IS_DEALT ? DEALT_THREADS : BLOCK) / 32, KEYS = D > 128 ? PIECE_KEYS : WARP_ELEMENTS / D, PIECES = KEYS / PIECE_KEYS;
    using Key = Either<IS_DEALT, int, int64>;
    const Attention& a = call.a;
    if (IS_DEALT && !call.division.is_settled) wait_for_previous();
    auto mine = IS_DEALT ? Share<FEW_QUERIES>::dealt(call) : Share<FEW_QUERIES>::even(call);
    if (!mine.has(a, 0)) return wait_for_previous();
    Sequence& s = mine.sequence;
    // A plain batch's first keys are read along with its length, and once more if that is not the likely one.
    if (!IS_DEALT) s.keys = a.likely_keys(s.entry);
    const int warp = threadIdx.x / 32, r = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
    int64 step;
    const int64 head = mine.head_of(a, r, step), mask_row = mine.row_in(a.of_mask, head, step);
    q += mine.row_in(a.q, head, step) + quarter * 8;
    k += mine.kv_head * a.k.head + r * a.k.row + quarter * 8;
    v += mine.kv_head * a.v.head + quarter * 2 * a.v.row + r * 8;
    // The parts' warps take turns, so a lane's first addresses do not depend on the length.
    const Key turn = mine.parts * WARPS * KEYS;
    Key first = (IS_DEALT ? a.first_read(s.position(0)) : 0) + (mine.part * WARPS + warp) * KEYS;
    if (!IS_DEALT) k += Place{s.entry, first}.in(a.k), v += Place{s.entry, first}.in(a.v);
    int64 outer[PIECES];
    const auto look_up = [&](Key from) {
#pragma unroll
        for (int piece = 0; IS_DEALT && piece < PIECES; ++piece, from += PIECE_KEYS)
            outer[piece] = from < Key(s.keys) ? a.outer_of(s, from) : 0;
    };
    look_up(first);
    wait_for_previous();
    // Dealt blocks have too few registers for the queries, so each turn gets them from L1 again.
    Pack<T> query[D / 32];
    const auto load_query = [&] {
#pragma unroll
        for (int c = 0; c < D / 32; ++c) {
            const bool is_there = c * 32 + quarter * 8 < int(a.dim);
            query[c] = !IS_DEALT ? load_once(q + c * 32, is_there) : is_there ? load_aligned<8>(q + c * 32) : Pack<T>{};
        }
    };
    if (!IS_DEALT) load_query();

    bool is_checked = !a.lengths;
    float32 sums[D / 8][2] = {}, peak = lowest<float32>(), total = 0;
#pragma unroll 1
    while (true) {
        const auto among = [&](Key count) -> int { return min(max(count - first, Key(0)), Key(KEYS)); };
        const int present = among(s.keys);
        // A lane's scores, and the values that it loads, are of these keys.
        const auto key = [&](int j) { return j / 2 * 8 + quarter * 2 + j % 2; };
        Pack<T> keys[KEYS / 8][D / 32], values[KEYS / 4][D / 64];
        Place places[PIECES];
#pragma unroll
        for (int piece = 0; piece < PIECES; ++piece) 
            places[piece] = IS_DEALT ? a.place_in(s, outer[piece], first + piece * PIECE_KEYS) : Place{0, piece * PIECE_KEYS};
#pragma unroll
        for (int n = 0; n < KEYS / 8; ++n)
#pragma unroll
            for (int c = 0; c < D / 32; ++c)
                keys[n][c] = load_once(
                    k + places[n / 2].in(a.k) + n % 2 * 8 * a.k.row + c * 32,
                    n * 8 + r < present && c * 32 + quarter * 8 < int(a.dim));
#pragma unroll
        for (int j = 0; j < KEYS / 4; ++j)
#pragma unroll
            for (int c = 0; c < D / 64; ++c)
                values[j][c] = load_once(
                    v + places[j / 4].in(a.v) + (j % 4 / 2 * 8 + j % 2) * a.v.row + c * 64,
                    key(j) < present && c * 64 + r * 8 < int(a.value_dim));
        look_up(first + turn);
        if (!IS_DEALT && !is_checked) {
            const int64 likely = s.keys;
            s.keys = a.checked(a.lengths[s.entry]), is_checked = true;
            if (s.keys != likely) continue;
        }
        if (!present) break;
        if (IS_DEALT) load_query();

        const Key position = s.position(step);
        const int low = IS_DEALT ? among(position - Key(a.behind)) : 0, high = min(among(position + Key(a.ahead) + 1), present);
        const auto is_seen = [&](int j) { return key(j) >= low && key(j) < high; };
        float32 scores[KEYS / 8][2] = {}, grown = peak;
#pragma unroll
        for (int n = 0; n < KEYS / 8; ++n)
#pragma unroll
            for (int w = 0; w < D / 8; w += 2) {
                const uint32 *left = query[w / 4].word + w % 4, *right = keys[n][w / 4].word + w % 4;
                multiply_add_upper<T>(scores[n], left[0], left[1], right[0], right[1]);
            }
        const auto score = [&](int j) -> float32& { return scores[j / 2][j % 2]; };
#pragma unroll
        for (int j = 0; j < KEYS / 4; ++j) score(j) *= float32(a.scale);
        if (IS_DEALT && a.is_capped)
#pragma unroll
            for (int j = 0; j < KEYS / 4; ++j) score(j) = a.capped(score(j));
#pragma unroll
        for (int j = 0; j < KEYS / 4; ++j) score(j) = is_seen(j) ? score(j) : lowest<float32>();
        a.with_mask<T>([&](auto* mask) {
#pragma unroll
            for (int j = 0; j < KEYS / 4; ++j)
                if (is_seen(j)) score(j) = masked(score(j), mask[mask_row + (first + key(j)) * a.of_mask.column]);
        });
#pragma unroll
        for (int j = 0; j < KEYS / 4; ++j) grown = fmaxf(grown, score(j));
        grown = merge_lanes(grown, 4, Largest{});
        const float32 shift = shift_for(grown), shrink = fast_exp(peak - shift);
        peak = grown, total *= shrink;
        uint32 weights[KEYS / 8];
#pragma unroll
        for (int n = 0; n < KEYS / 8; ++n) {
            const float32 low = fast_exp(scores[n][0] - shift), high = fast_exp(scores[n][1] - shift);
            total += low + high, weights[n] = half_pair<T>(low, high);
        }
#pragma unroll
        for (int d = 0; d < D / 8; ++d) {
            const auto two_keys = [&](int j) {
                return __byte_perm(
                    values[j][d / 8].word[d % 8 / 2], values[j + 1][d / 8].word[d % 8 / 2], d % 2 ? 0x7632 : 0x5410);
            };
            sums[d][0] *= shrink, sums[d][1] *= shrink;
#pragma unroll
            for (int n = 0; n < KEYS / 8; n += 2)
                multiply_add_upper<T>(sums[d], weights[n], weights[n + 1], two_keys(2 * n), two_keys(2 * n + 2));
        }
        if ((first += turn) >= Key(s.keys)) break;
        if (!IS_DEALT) k += turn * a.k.row, v += turn * a.v.row;
    }

    deliver_few<D, WARPS>(call, mine, dst, partial, peak, total, sums);
#endif
}
