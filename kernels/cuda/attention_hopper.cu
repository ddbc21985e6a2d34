// Attention of a half type for many queries, by Hopper's warp-group products.
#include "attention_loads.cuh"
#include "attention_masks.cuh"

constexpr int TILE_QUERIES = 128, GROUPS = 3, SHARED_BYTES = 231424;
// Wider rows than this leave registers and shared memory for only half as many keys.
constexpr int TILE_KEYS = 128, WIDEST_FOR_ALL_KEYS = 128;

// Two warp groups start their products in turn, so one's softmax runs beside the other's products.
struct Turns {
    int group;

    INLINE Turns(int group) : group(group) {
        if (group == 1) pass();
    }
    INLINE void wait() const { meet_at_barrier(1 + group, 2 * THREADS); }
    INLINE void pass() const { asm volatile("bar.arrive %0, %1;" ::"r"(2 - group), "n"(2 * THREADS) : "memory"); }
};

// For aligned rows of at most D columns. Each processor has one block, which takes one tile of queries after another.
// The first warp group only loads. The other two have 64 of the queries each, with their scores and sums in registers.
// A group works out one tile's softmax while the tensor cores multiply the previous tile's weights and values.
template <Masking MASKING, typename T, int D, bool HAS_EXTRAS>
__global__ void __launch_bounds__(GROUPS* THREADS, 1) attend_in_turns(const __grid_constant__ HopperAttention call) {
    let_next_start();
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    constexpr int KEYS = D > WIDEST_FOR_ALL_KEYS ? TILE_KEYS / 2 : TILE_KEYS, WARPS = TILE_QUERIES / 16;
    using ItsMask = Mask<MASKING, T, KEYS>;
    constexpr int TILE_BYTES = SHARED_BYTES - WARPS * ItsMask::WARP_BYTES;
    extern __shared__ __align__(TILE_ALIGNMENT) uint8 shared[];
    const Attention a = HAS_EXTRAS ? call.a : call.a.without_extras();
    Loads<T, TILE_QUERIES, KEYS, D, TILE_BYTES> pipes(shared_address(shared), WARPS);
    wait_for_previous();
    const int warp = in_all_lanes(threadIdx.x / 32) - 4;
    if (warp < 0) {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 56;");
        if (threadIdx.x == 0) pipes.fetch_queries(call);
        else if (warp == -3 || warp == -2)
            pipes.fetch_keys(
                call, warp == -3 ? pipes.keys : pipes.values, warp == -3 ? call.k : call.v,
                warp == -3 ? call.a.k : call.a.v);
        return;
    }
    asm volatile("setmaxnreg.inc.sync.aligned.u32 224;");
    const Turns turns(warp / 4);
    const int row = 16 * warp + lane_number() / 4;
    const float32 scale = __int_as_float(in_all_lanes(__float_as_int(postponed_scale(a))));
    for (Work work; (work = pipes.next_work()).tiles;) {
        ItsMask mask(a, work.entry, work.head, work.top + row, shared + TILE_BYTES + warp * ItsMask::WARP_BYTES);
        float32 scores[KEYS / 8][4], sums[D / 8][4] = {};
        Fragments weights[KEYS / 16];
        Softmax softmax;
        const auto start_scores = [&] {
            start_product_transposed(scores, pipes.queries.tile(), 64 * turns.group, pipes.keys.tile());
        };
        const auto weigh = [&](int tile) {
            pipes.keys.release();
            if (tile + 1 == work.tiles) pipes.queries.release();
            const int first = work.first + tile * KEYS;
            // Even a branch that is not taken costs a few percent here, so without a mask there is only one.
            const bool is_cut = tile >= work.first_cut, is_edge = is_cut || tile < work.first_whole;
            float32 factor = scale;
            if (MASKING != Masking::none) factor = mask.apply(scores, scale_or_postpone(a, scores, scale));
            if (tile + 1 < work.tiles) mask.fetch(first + KEYS);
            if (is_edge | (MASKING == Masking::none && scale == 0)) {
                if (MASKING == Masking::none) factor = scale_or_postpone(a, scores, scale);
                const int low = work.low + row - first, high = work.high + row - first, end = work.end - first;
                if (is_cut) hide_from(scores, {min(high, end), min(high + 8, end)});
                if (tile < work.first_whole) hide_before(scores, {low, low + 8});
            }
            softmax.weigh(scores, factor);
        };

        mask.fetch(work.first);
        pipes.keys.arrived(), start_scores();
        wait_for_products<0>(scores), weigh(0);
        round_to_left<T>(weights, scores);
#pragma unroll 1
        for (int tile = 1; tile < work.tiles; ++tile) {
            pipes.keys.arrived(), turns.wait(), start_scores();
            start_adding_product(sums, weights, pipes.values.arrived()), turns.pass();
            wait_for_products<1>(scores), weigh(tile);
            pin(scores), wait_for_products<0>(sums), pipes.values.release();
            round_to_left<T>(weights, scores), softmax.rescale(sums);
        }
        start_adding_product(sums, weights, pipes.values.arrived());
        wait_for_products<0>(sums), pipes.values.release();
        softmax.deliver(
            a, static_cast<T*>(call.dst), work.result_row + row * a.of_result.row, work.head, work.queries - row, sums);
    }
#endif
}
