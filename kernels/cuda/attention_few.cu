// Attention of a half type for a few queries, which is bound by reading the keys and values.
#include "attention_shares.cuh"
#include "tensor_cores.cuh"

constexpr int FEW_QUERIES = 8, WARP_ELEMENTS = 2048, DEALT_THREADS = 128, DEALT_BLOCKS = 2;

using FewShare = Share<FEW_QUERIES>;

// Where query r's sums go: to the result, or to this part's state if the keys have several parts.
template <typename T> struct Target {
    T* result;
    float2* state;
    int64 head;

    INLINE Target(const SplitAttention& call, const FewShare& mine, T* dst, float32* partial, int r, bool is_dealt) {
        int64 query;
        head = mine.head_of(call.a, r, query);
        const int64 row = mine.row_in(call.a.of_result, head, query);
        result = worked_out_once(dst + row * call.a.value_dim);
        state = worked_out_once(reinterpret_cast<float2*>(mine.state(call, partial, r, row, is_dealt)));
    }
};

// `Share::deliver` for the lanes of `attend_few`. A warp merges what all found for one query at a time.
template <int D, int WARPS, typename T, typename F>
INLINE void deliver_few(
    const Attention& a, const FewShare& mine, F target_of, float32 peak, float32 total,
    const float32 (&sums)[D / 8][2]) {
    const int warp = threadIdx.x / 32, lane = lane_number(), r = lane / 4, quarter = lane % 4;
    const int rows = min(a.ratio * mine.sequence.queries - mine.top, int64(FEW_QUERIES));
    // A lane has runs of 16 columns. Each run is rotated by a multiple of four, which spreads a warp's over the banks.
    __shared__ float32 peaks[FEW_QUERIES * WARPS], totals[FEW_QUERIES * WARPS];
    __shared__ float4 columns[FEW_QUERIES * WARPS * D / 4];
    total = merge_lanes(total, 4, Add{});
    if (quarter == 0) peaks[r * WARPS + warp] = peak, totals[r * WARPS + warp] = total;
    if (r < rows) {
#pragma unroll
        for (int d = 0; d < D / 4; d += 4) {
            const auto sum = [&](int i) { return sums[d / 16 * 8 + d % 8 + i][d % 16 / 8]; };
            columns[(r * WARPS + warp) * (D / 4) + d / 16 * 16 + quarter * 4 + (d / 4 + quarter / 2 + r * 2) % 4] = {
                sum(0), sum(1), sum(2), sum(3)};
        }
    }
    __syncthreads();
#pragma unroll 1
    for (int own = warp; own < rows; own += WARPS) {
        float32 shrinks[WARPS];
        peak = lowest<float32>(), total = 0;
#pragma unroll
        for (int y = 0; y < WARPS; ++y) peak = fmaxf(peak, peaks[own * WARPS + y]);
#pragma unroll
        for (int y = 0; y < WARPS; ++y) {
            shrinks[y] = fast_exp(peaks[own * WARPS + y] - shift_for(peak));
            total += shrinks[y] * totals[own * WARPS + y];
        }
        const auto [result, state, head] = target_of(own);
        if (mine.parts == 1) total = a.sinks.added_to<T>(total, peak, head);
#pragma unroll
        for (int c = 0; c < D / 64; ++c) {
            const int column = c * 64 + lane * 2, place = (column & -16) + (column + lane / 16 * 4 + own * 8) % 16;
            float2 sum{};
#pragma unroll
            for (int y = 0; y < WARPS; ++y) {
                const float2 term = reinterpret_cast<float2*>(columns)[((own * WARPS + y) * D + place) / 2];
                sum.x += shrinks[y] * term.x, sum.y += shrinks[y] * term.y;
            }
            if (column >= int(a.value_dim)) break;
            if (mine.parts == 1) {
                const float32 factor = total == 0 ? 0 : __frcp_rn(total);
                *reinterpret_cast<uint32*>(result + column) = half_pair<T>(sum.x * factor, sum.y * factor);
            } else {
                state[1 + column / 2] = sum;
                if (column == 0) state[0] = {peak, total};
            }
        }
        if (WARPS == FEW_QUERIES) break;
    }
}

#if __CUDA_ARCH__ >= 800

// The warps take turns on the keys from `first` to `end`. Each multiplies FEW_QUERIES queries by a few keys at a time,
// and loads its fragments straight from global memory. That permutes the result's columns, which `deliver_few` undoes.
// In a plain batch the warps of all parts take turns, so that a lane's first addresses do not depend on the length.
template <bool IS_DEALT, int D, typename T>
INLINE void attend_by_warps(
    T* dst, float32* partial, const T* q, const T* k, const T* v, const SplitAttention& call, const FewShare& mine,
    int first, int end) {
    constexpr int WARPS = (IS_DEALT ? DEALT_THREADS : BLOCK) / 32, KEYS = D > 128 ? PIECE_KEYS : WARP_ELEMENTS / D,
                  PIECES = KEYS / PIECE_KEYS;
    const Attention a = IS_DEALT ? call.a : call.a.without_extras();
    const Sequence& s = mine.sequence;
    const int warp = threadIdx.x / 32, r = threadIdx.x % 32 / 4, quarter = threadIdx.x % 4;
    int64 step;
    const int64 head = mine.head_of(a, r, step), mask_row = mine.row_in(a.of_mask, head, step);
    // How far the lane's query is from the end of the keys.
    const int back = s.queries - step, turn = (IS_DEALT ? 1 : mine.parts) * WARPS * KEYS;
    int keys_in_use = IS_DEALT ? s.keys : end;
    first += ((IS_DEALT ? 0 : mine.part * WARPS) + warp) * KEYS;
    q += mine.row_in(a.q, head, step) + quarter * 8;
    k += mine.kv_head * a.k.head + r * a.k.row + quarter * 8;
    v += mine.kv_head * a.v.head + quarter * 2 * a.v.row + r * 8;
    if (!IS_DEALT) k += Place{s.entry, first}.in(a.k), v += Place{s.entry, first}.in(a.v);
    // Worked out before the wait, where it costs a plain batch no time.
    const Target<T> early(call, mine, dst, partial, warp, false);
    int64 outer[PIECES];
    const auto look_up = [&](int from) {
#pragma unroll
        for (int piece = 0; IS_DEALT && piece < PIECES; ++piece, from += PIECE_KEYS)
            outer[piece] = from < end ? a.outer_of(s, from) : 0;
    };
    look_up(first);
    wait_for_previous();
    const uint2 length = !IS_DEALT && a.lengths ? a.lengths.words_of(s.entry) : uint2{};
    Pack<T> query[D / 32];
#pragma unroll
    for (int c = 0; c < D / 32; ++c) query[c] = load_once(q + c * 32, c * 32 + quarter * 8 < int(a.dim));

    bool is_checked = IS_DEALT || !a.lengths;
    float32 sums[D / 8][2] = {}, peak = lowest<float32>(), total = 0;
#pragma unroll 1
    while (true) {
        const int present = end - first;
        // A lane's scores, and the values that it loads, are of these keys.
        const auto key = [&](int j) { return j / 2 * 8 + quarter * 2 + j % 2; };
        Pack<T> keys[KEYS / 8][D / 32], values[KEYS / 4][D / 64];
        Place places[PIECES];
#pragma unroll
        for (int piece = 0; piece < PIECES; ++piece)
            places[piece] =
                IS_DEALT ? a.place_in(s, outer[piece], first + piece * PIECE_KEYS) : Place{0, piece * PIECE_KEYS};
#pragma unroll
        for (int n = 0; n < KEYS / 8; ++n)
#pragma unroll
            for (int c = 0; c < D / 32; ++c)
                keys[n][c] = load_once(
                    k + places[n / 2].in(a.k) + n % 2 * 8 * a.k.row + c * 32,
                    n * 8 + r < present && c * 32 + quarter * 8 < int(a.dim));
        const auto load_values = [&] {
#pragma unroll
            for (int j = 0; j < KEYS / 4; ++j)
#pragma unroll
                for (int c = 0; c < D / 64; ++c)
                    values[j][c] = load_once(
                        v + places[j / 4].in(a.v) + (j % 4 / 2 * 8 + j % 2) * a.v.row + c * 64,
                        key(j) < present && c * 64 + r * 8 < int(a.value_dim));
        };
        // With the widest rows, keys and values do not fit in registers together, so the values load later.
        if (D <= 128) load_values();
        look_up(first + turn);
        // A plain batch loads its first keys before its length is certain. If the guess was wrong, it loads them again.
        if (!is_checked) {
            const int likely = end;
            end = keys_in_use = a.checked(a.lengths.value_of(length)), is_checked = true;
            if (end != likely) continue;
        }
        if (present <= 0) break;

        const int position = keys_in_use - back - first, high = min(position + int(a.ahead) + 1, present);
        const auto is_seen = [&](int j) { return key(j) < high && (!IS_DEALT || key(j) >= position - int(a.behind)); };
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
        if (a.is_capped)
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
        if (D > 128) load_values();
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
        if ((first += turn) >= end) break;
        if (!IS_DEALT) k += turn * a.k.row, v += turn * a.v.row;
    }
    const auto target_of = [&](int row) { return IS_DEALT ? Target<T>(call, mine, dst, partial, row, true) : early; };
    deliver_few<D, WARPS, T>(a, mine, target_of, peak, total, sums);
}

#endif

// For aligned rows of at most D columns. A block takes the queries that share one key head, and a part of their keys.
// For a plain batch, what counts is how soon a block starts to load. If IS_DEALT, sequences may be short, so two small
// blocks share a processor: one loads while the other goes on to its next sequence.
template <typename T, int D, bool IS_DEALT>
__global__ void __launch_bounds__(IS_DEALT ? DEALT_THREADS : BLOCK, IS_DEALT ? DEALT_BLOCKS : 1)
    attend_few(T* dst, float32* partial, const T* q, const T* k, const T* v, SplitAttention call) {
    let_next_start();
#if __CUDA_ARCH__ >= 800
    if constexpr (IS_DEALT) {
        if (!call.division.is_settled) wait_for_previous();
        for (Deal<FEW_QUERIES> deal(call); deal.next(call); __syncthreads())
            if (deal.mine.has(call.a, 0))
                attend_by_warps<true, D>(dst, partial, q, k, v, call, deal.mine, deal.begin, deal.end);
        // The next kernel waits only for this one, even if this had no work.
        wait_for_previous();
    } else {
        const auto mine = FewShare::even(call);
        attend_by_warps<false, D>(dst, partial, q, k, v, call, mine, 0, call.a.likely_keys(mine.sequence.entry));
    }
#endif
}
