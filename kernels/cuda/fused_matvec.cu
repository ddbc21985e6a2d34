// A matrix times a vector, with a program that makes the vector and one that takes the result, from sm_90 on. A decoder
// runs little else, so what counts is that the matrix keeps streaming while the kernels between two products run.
#include "grid.cuh"
#include "merges.cuh"
#include "program.cuh"
#include "ring.cuh"

constexpr int MOST_READERS = 256;

// One program's strides, in bytes from element to element, and its scalars.
struct Operands {
    int64 stride[16], scalar[24];
};

struct MatvecCall {
    uint8* before_address[16];
    uint8* after_address[16];
    const uint8* matrix;
    int64 is_settled, n, k, stages, holds_next_back;
    Pace pace;
    Operands before, after;
};

// One reader's WINDOWS windows of the vector. Every block computes the whole vector for itself, and if it IS_STORED the
// last block writes it. A reader whose last window is past the end reads the first window instead, and leaves it out of
// its sums.
template <typename P, typename LANES, int WINDOWS, bool IS_STORED> struct Vector {
    using T = BufferType<P, 0>;
    static constexpr int N = LANES::N;
    Elements<P, LANES> held[WINDOWS];
    int column[WINDOWS];
    bool has_last;
    Compute<T> values[WINDOWS][N];

    INLINE Vector(const MatvecCall& call, int readers)
        : has_last((threadIdx.x + (WINDOWS - 1) * readers) * N < int(call.k)) {
#pragma unroll
        for (int w = 0; w < WINDOWS; ++w) {
            column[w] = has(w) ? (threadIdx.x + w * readers) * N : 0;
#pragma unroll
            for (int b = 0; b < P::Buffers::COUNT; ++b)
                held[w].address[b] = call.before_address[b] + column[w] * call.before.stride[b];
        }
    }

    INLINE bool has(int w) const { return w < WINDOWS - 1 || has_last; }

    INLINE void load(const Operands& operands) {
#pragma unroll
        for (auto& elements : held) elements.load(operands.stride);
    }

    INLINE void compute(const Operands& operands, int readers) {
        Totals<P> totals;
        for_each_index<0, P::Reductions::COUNT>([&](auto index) {
            constexpr int R = decltype(index)::VALUE;
            totals.of[R] = total<R>(operands, totals, readers);
        });
#pragma unroll
        for (int w = 0; w < WINDOWS; ++w) {
            held[w].compute(operands.scalar, totals);
            if (IS_STORED && blockIdx.x == gridDim.x - 1 && has(w)) held[w].write(operands.stride, column[w] == 0);
            const auto rounded = Pack<T>::from([&](int i) { return held[w].computed.first.lane[i]; });
#pragma unroll
            for (int i = 0; i < N; ++i) values[w][i] = rounded[i];
        }
    }

    // This reader's share of the product with a row.
    INLINE Compute<T> times(const uint8* row) const {
        Compute<T> sum = 0, without_last = 0;
#pragma unroll
        for (int w = 0; w < WINDOWS; ++w) {
            const Pack<T> pack = load_aligned<N>(reinterpret_cast<const T*>(row) + column[w]);
            without_last = sum;
#pragma unroll
            for (int i = 0; i < N; ++i) sum += pack[i] * values[w][i];
        }
        return has_last ? sum : without_last;
    }

  private:
    template <int R> INLINE auto total(const Operands& operands, const Totals<P>& totals, int readers) {
        using Total = typename P::Total;
        const auto merge = [](Total a, Total b) { return Reduction<P, R>::of(a, b); };
        const Total identity = identity_of<Reduction<P, R>, Total>();
        Total own = identity;
#pragma unroll
        for (int w = 0; w < WINDOWS; ++w)
            if (has(w)) own = merge(own, held[w].template reduced<R>(operands.scalar, totals));
        __shared__ Total of_warp[MOST_READERS / 32];
        own = merge_lanes(own, 32, merge);
        if (lane_number() == 0) of_warp[threadIdx.x / 32] = own;
        meet_at_barrier(1, readers);
        own = of_warp[0];
#pragma unroll
        for (int warp = 1; warp < MOST_READERS / 32; ++warp)
            if (32 * warp < readers) own = merge(own, of_warp[warp]);
        return own;
    }
};

// The blocks take chunks of ROWS rows in turn, and one thread of the last warp fetches them into a ring. The other
// warps' threads are readers. Each keeps its windows of the vector in registers, and multiplies those of every row.
// After a round of as many rows as there are readers, each reader adds up one row and runs the second program on it.
//
// A matrix that `is_settled` fills the ring while the kernels before this one still run. If the next kernel starts very
// early, its blocks pile up on the first SMs that have room. `holds_next_back` delays it.
template <typename BEFORE, typename LANES, typename AFTER, bool IS_STORED, int WINDOWS, int ROWS>
__global__ void __launch_bounds__(MOST_READERS + 32, WINDOWS <= 4 ? 2 : 1)
    fused_matvec(const __grid_constant__ MatvecCall call) {
#if __CUDA_ARCH__ >= 900
    using T = BufferType<BEFORE, 0>;
    using C = Compute<T>;
    if (!call.holds_next_back) let_next_start();
    extern __shared__ __align__(128) uint8 shared[];
    const int readers = blockDim.x - 32, warps = readers / 32, warp = in_all_lanes(threadIdx.x / 32);
    const int n = call.n, pitch = call.k * sizeof(T), chunks = uint32((n - 1) / ROWS - blockIdx.x) / gridDim.x + 1;
    const auto top_of = [](int chunk) -> int { return (chunk * gridDim.x + blockIdx.x) * ROWS; };
    const PacedRing ring(shared_address(shared), ROWS * pitch, call.stages, warps);

    if (warp == warps) {
        if (lane_number() > 0) return;
        if (!call.is_settled) wait_for_previous();
        ring.fetch_all(chunks, call.pace, [&](int chunk) {
            const int top = top_of(chunk);
            ring.fetch<true>(chunk, call.matrix + int64(top) * pitch, min(ROWS, n - top) * pitch);
        });
        return;
    }

    Vector<BEFORE, LANES, WINDOWS, IS_STORED> vector(call, readers);
    Elements<AFTER, Lanes<1, 0, 0>> result;
    // A round's other sources are loaded at its start, so that its end waits for nothing.
    const auto start_round = [&](int chunk) {
        const int row = top_of(chunk + threadIdx.x / ROWS) + threadIdx.x % ROWS;
#pragma unroll
        for (int b = 0; b < result.BUFFERS; ++b) result.address[b] = call.after_address[b] + row * call.after.stride[b];
        if (row < n) result.template load<~(1 << AFTER::WRITES)>(call.after.stride);
        return row < n;
    };
    wait_for_previous();
    vector.load(call.before);
    bool has_row = start_round(0);
    if (call.holds_next_back) let_next_start();
    vector.compute(call.before, readers);
    if (threadIdx.x == 0) ring.hurry();

    C* const of_warps = reinterpret_cast<C*>(shared + ring.stages * ring.stage_bytes);
    for (int chunk = 0;;) {
#pragma unroll 1
        for (int row = 0; row < readers && chunk < chunks; row += ROWS, ++chunk) {
            ring.wait_for(chunk);
            C shares[ROWS];
#pragma unroll
            for (int r = 0; r < ROWS; ++r) shares[r] = vector.times(shared + ring.offset(chunk) + r * pitch);
            const C sum = sum_each(shares);
            __syncwarp(), ring.release(chunk);
            if (lane_number() % (32 / ROWS) == 0) of_warps[(row + lane_number() / (32 / ROWS)) * warps + warp] = sum;
        }
        meet_at_barrier(1, readers);
        if (has_row) {
            const C sum = tree_sum<MOST_READERS / 32>(
                [&](int i) { return i < warps ? of_warps[threadIdx.x * warps + i] : C(0); });
            result.loaded.template at<AFTER::WRITES>() = Pack<T, 1>::from([&](int) { return sum; });
            result.store(call.after.stride, call.after.scalar);
        }
        if (chunk == chunks) return;
        has_row = start_round(chunk);
        meet_at_barrier(1, readers);
    }
#endif
}
