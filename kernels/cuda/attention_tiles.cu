// Attention of a half type for many queries, by single warps' products, from sm_80 on.
#include "attention_softmax.cuh"
#include "tiles.cuh"

constexpr int TILE_QUERIES = 128, TILE_KEYS = 32, MOST_STAGES = 2;

// Wider rows than this fill a thread's registers with one strip, so a second group of warps takes the other.
constexpr int WIDEST_FOR_ONE_GROUP = 128;
template <int D> constexpr int GROUPS = D > WIDEST_FOR_ONE_GROUP ? 2 : 1;

// For aligned rows of at most D columns. A block has two strips of 64 queries of one head, and a warp has 16 queries of
// a strip. Their scores and sums stay in registers while the next keys and values load. HAS_MASK is a template argument
// because a mask's code slows the loop down even when it does not run.
template <typename T, int D, bool HAS_MASK>
__global__ void __launch_bounds__(THREADS* GROUPS<D>, 2 / GROUPS<D>)
    attend_tiles(T* dst, const T* q, const T* k, const T* v, const Listed* list, Attention a) {
    follow_previous();
#if __CUDA_ARCH__ >= 800
    constexpr int KEYS = TILE_KEYS, STAGES = MOST_STAGES / GROUPS<D>, STRIPS = 2 / GROUPS<D>;
    using Keys = Tile<T, KEYS, D>;
    extern __shared__ uint4 shared[];
    const auto queries = Tile<T, TILE_QUERIES, D>::first_in(shared);
    int64 entry = blockIdx.x, top, head;
    if (list) {
        head = split_off(entry, a.heads());
        if (entry >= list->length()) return;
        top = list[1 + entry].top, entry = list[1 + entry].entry;
    } else {
        // A causal head's last tiles have the most keys, so they start first.
        const int64 tiles = (a.queries + TILE_QUERIES - 1) / TILE_QUERIES;
        top = (tiles - 1 - split_off(entry, tiles)) * TILE_QUERIES, head = split_off(entry, a.heads());
    }
    const Sequence s = a.sequence(entry);
    const int64 earliest = s.position(top), latest = s.position(min(top + TILE_QUERIES, s.queries) - 1);
    const int64 begin = a.first_read(earliest), end = a.end_of_seen(s, latest);
    const int group = GROUPS<D> > 1 ? in_all_lanes(threadIdx.x / THREADS) : 0;
    const auto query = [&](int m) { return top + m * 64 + threadIdx.x / 32 * 16 + lane_number() / 4; };
    const auto stage = [&](int64 first, int of_values) {
        return Keys{queries.end() + (uint32(first) / KEYS % STAGES * 2 + of_values) * Keys::BYTES};
    };
    k += head / a.ratio * a.k.head, v += head / a.ratio * a.v.head;
    // Starting the copies stalls a warp. Of two groups only the second does, and so they take turns at the products.
    const auto fetch = [&](int64 first) {
        if (group < GROUPS<D> - 1) return;
#pragma unroll
        for (int row = 0; row < KEYS; row += PIECE_KEYS) {
            const int64 left = end - first - row;
            const Place place = left > 0 ? a.place_of(s, first + row) : Place{};
            stage(first, 0).template fetch<PIECE_KEYS>(k + place.in(a.k), a.k.row, left, a.dim, row);
            stage(first, 1).template fetch<PIECE_KEYS>(v + place.in(a.v), a.v.row, left, a.value_dim, row);
        }
    };
    q += entry * a.q.batch + head * a.q.head + (s.first_query + top) * a.q.row;
    if (group == 0) queries.fetch(q, a.q.row, s.queries - top, a.dim);
    fetch(begin);

    float32 sums[STRIPS][D / 8][4] = {};
    Softmax softmax[STRIPS];
    for (int64 first = begin; first < end; first += KEYS) {
        wait_for_tiles();
        float32 scores[STRIPS][KEYS / 8][4];
#pragma unroll
        for (int m = 0; m < STRIPS; ++m) product_transposed(scores[m], queries, (m + group) * 64, stage(first, 0));
        if (STAGES > 1 && first + KEYS < end) fetch(first + KEYS);
#pragma unroll
        for (int m = 0; m < STRIPS; ++m) {
            float32 factor = scale_or_postpone(a, scores[m], postponed_scale(a));
            if (HAS_MASK || first < a.first_seen(latest) || first + KEYS > a.end_of_seen(s, earliest)) {
                const int64 rows[2] = {min(query(m), s.queries - 1), min(query(m) + 8, s.queries - 1)};
                const auto among = [&](int64 key) { return int(min(max(key - first, 0ll), int64(KEYS))); };
                const auto from = [&](int64 row) { return among(a.first_seen(s.position(row))); };
                const auto to = [&](int64 row) { return among(a.end_of_seen(s, s.position(row))); };
                const int high[2] = {to(rows[0]), to(rows[1])}, mine = first_key_of_lane();
                if constexpr (HAS_MASK)
                    a.with_mask<T>([&](auto* mask) {
                        mask += entry * a.of_mask.batch + head * a.of_mask.head + (first + mine) * a.of_mask.column;
                        for_each_score(scores[m], [&](float32& score, int half, int key) {
                            if (mine + key < high[half])
                                score =
                                    masked(score * factor, mask[rows[half] * a.of_mask.row + key * a.of_mask.column]);
                        });
                        factor = 1;
                    });
                hide_from(scores[m], high);
                if (first < a.first_seen(latest)) hide_before(scores[m], {from(rows[0]), from(rows[1])});
            }
            softmax[m].weigh(scores[m], factor), softmax[m].rescale(sums[m]);
            Fragments weights[KEYS / 16];
            round_to_left<T>(weights, scores[m]), add_product(sums[m], weights, stage(first, 1));
        }
        if (STAGES == 1 && first + KEYS < end) __syncthreads(), fetch(first + KEYS);
    }
    wait_for_tiles();
#pragma unroll
    for (int m = 0; m < STRIPS; ++m)
        softmax[m].deliver(
            a, dst, a.result_row(entry, head, s.first_query + query(m)), head, min(s.queries - query(m), 16ll),
            sums[m]);
#endif
}
