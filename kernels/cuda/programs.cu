// A program over strided buffers. A thread takes windows of N elements along one axis.
//
// The host numbers the windows by a list of axes, fastest first, which it orders so that a warp's accesses lie close
// together in every buffer. The axis of the lanes is one of them, or two where the buffers' orders differ.
#include "grid.cuh"
#include "merges.cuh"
#include "program.cuh"

constexpr int MOST_AXES = 8, MOST_THREADS = 512;

// Strides count bytes. `column` is the step along the lanes' axis.
struct ProgramAxis {
    Divisor extent;
    int64 column, stride[16];
};

// Where the lanes' axis does not divide evenly, a window has `least_lanes`, and one more if it starts before
// `longer_until`. The windows of a row are numbered by the first ROW_AXES axes, and the rows by the others.
struct ProgramCall {
    uint8* address[16];
    void* partials;
    int64 stage, rank, windows, rows, least_lanes, longer_until, lane_stride[16];
    Divisor splits;
    ProgramAxis axis[8];
    int64 scalar[24];
};

// Move the addresses to the entry with this number, among those of the axes from FIRST to before `stop`.
template <int FIRST, int MOST, int BUFFERS>
INLINE uint32 move_to(uint8* (&address)[BUFFERS], uint32 number, const ProgramCall& call, int stop = MOST) {
    uint32 column = 0;
#pragma unroll
    for (int i = FIRST; i < MOST; ++i) {
        const ProgramAxis& axis = call.axis[i];
        const uint32 index = i + 1 == stop ? number : axis.extent.split_off(number);
        column += index * uint32(axis.column);
#pragma unroll
        for (int b = 0; b < BUFFERS; ++b) address[b] += index * axis.stride[b];
        if (i + 1 == stop) break;
    }
    return column;
}

template <int AXES, typename P, typename LANES>
INLINE void aim(Elements<P, LANES>& elements, uint8* const* first, uint32 window, const ProgramCall& call, int rank) {
#pragma unroll
    for (int b = 0; b < elements.BUFFERS; ++b) elements.address[b] = first[b];
    const uint32 column = move_to<0, AXES>(elements.address, window, call, rank);
    if constexpr (!LANES::PACKED) elements.count = int(call.least_lanes) + (column < uint32(call.longer_until));
}

// For a program without rows. A thread loads all of its WINDOWS before it uses one, to keep more bytes in flight. For a
// window past the end it reads the last one, which spares the loads a branch.
template <typename P, typename LANES, int WINDOWS>
__global__ void __launch_bounds__(BLOCK) map_elements(const __grid_constant__ ProgramCall call) {
    let_next_start();
    const uint32 first = blockIdx.x * WINDOWS * BLOCK + threadIdx.x, windows = call.windows;
    Elements<P, LANES> held[WINDOWS];
#pragma unroll
    for (int w = 0; w < WINDOWS; ++w)
        aim<MOST_AXES>(held[w], call.address, min(first + w * BLOCK, windows - 1), call, call.rank);
    wait_for_previous();
#pragma unroll
    for (auto& elements : held) elements.load(call.lane_stride);
#pragma unroll
    for (int w = 0; w < WINDOWS; ++w)
        if (first + w * BLOCK < windows) held[w].store(call.lane_stride, call.scalar);
}

// The threads that share threadIdx.y take one row. Those past the last row read that one, as they must reach the
// barriers.
template <typename P, typename LANES, int ROW_AXES> struct RowOfProgram {
    using Window = Elements<P, LANES>;
    using Total = typename P::Total;
    const ProgramCall& call;
    uint8* address[Window::BUFFERS];
    uint32 row, windows;
    Totals<P> totals;

    INLINE RowOfProgram(const ProgramCall& call, uint32 block)
        : call(call), row(block * blockDim.y + threadIdx.y), windows(call.windows) {
#pragma unroll
        for (int b = 0; b < Window::BUFFERS; ++b) address[b] = call.address[b];
        move_to<ROW_AXES, MOST_AXES>(address, min(row, uint32(call.rows) - 1), call, call.rank);
    }

    INLINE bool exists() const { return row < uint32(call.rows); }

    template <int SOURCES> INLINE void load(Window& elements, uint32 window) const {
        aim<ROW_AXES>(elements, address, min(window, windows - 1), call, ROW_AXES);
        elements.template load<SOURCES>(call.lane_stride);
    }

    template <int R> static INLINE Total identity() { return identity_of<Reduction<P, R>, Total>(); }

    template <int R> INLINE Total term(Window& elements, uint32 window) const {
        const Total value = elements.template reduced<R>(call.scalar, totals);
        return window < windows ? value : identity<R>();
    }

    template <int R> INLINE void merge(Total mine) {
        totals.of[R] = merge_row(mine, identity<R>(), [](Total a, Total b) { return Reduction<P, R>::of(a, b); });
    }

    // If each destination has one element for a row, the first window is all that is needed.
    INLINE uint32 windows_to_store() const { return !exists() ? 0 : ~LANES::SHARED % (1u << P::WRITES) ? windows : 1; }

    INLINE void store(Window& elements, uint32 window) const {
        elements.store(call.lane_stride, call.scalar, totals, window == 0);
    }
};

// Rows that fit in their threads' registers, and so cross memory once.
template <typename P, typename LANES, int ROW_AXES, int WINDOWS>
__global__ void __launch_bounds__(MOST_THREADS) map_short_rows(const __grid_constant__ ProgramCall call) {
    let_next_start();
    RowOfProgram<P, LANES, ROW_AXES> row(call, blockIdx.x);
    const auto window = [&](int w) { return threadIdx.x + w * blockDim.x; };
    // Sources that no reduction needs are read later, to save registers. With one window there are registers to spare,
    // and so few rows that a second wait for memory would show, so all are read at once.
    constexpr int EARLY = WINDOWS == 1 ? -1 : P::REDUCED;
    Elements<P, LANES> held[WINDOWS];
    wait_for_previous();
#pragma unroll
    for (int w = 0; w < WINDOWS; ++w) row.template load<EARLY>(held[w], window(w));
    for_each_index<0, P::Reductions::COUNT>([&](auto index) {
        constexpr int R = decltype(index)::VALUE;
        auto mine = row.template term<R>(held[0], window(0));
#pragma unroll
        for (int w = 1; w < WINDOWS; ++w) mine = Reduction<P, R>::of(mine, row.template term<R>(held[w], window(w)));
        row.template merge<R>(mine);
    });
#pragma unroll
    for (int w = 0; w < WINDOWS; ++w)
        if (window(w) < row.windows_to_store())
            row.template load<~EARLY>(held[w], window(w)), row.store(held[w], window(w));
}

// Rows that are read again for each reduction. Where `splits` blocks share a row, each launch does one `stage`, and
// leaves its blocks' totals in `partials` for the later ones.
template <typename P, typename LANES, int ROW_AXES, int WINDOWS>
__global__ void __launch_bounds__(MOST_THREADS) map_long_rows(const __grid_constant__ ProgramCall call) {
    follow_previous();
    using Total = typename P::Total;
    uint32 block = blockIdx.x;
    const uint32 splits = call.splits.value, split = call.splits.split_off(block);
    const uint32 first = split * blockDim.x + threadIdx.x, step = splits * blockDim.x;
    RowOfProgram<P, LANES, ROW_AXES> row(call, block);
    Elements<P, LANES> held[WINDOWS];
    for_each_index<0, P::Reductions::COUNT>([&](auto index) {
        constexpr int R = decltype(index)::VALUE;
        if (splits > 1 && R > call.stage) return;
        Total* const partials = static_cast<Total*>(call.partials) + (R * call.rows + row.row) * splits;
        LongSum<Total> mine{row.template identity<R>()};
        const auto add = [&](Total term) {
            if constexpr (is_same<Reduction<P, R>, Op::add>) mine.add(term);
            else mine.total = Reduction<P, R>::of(mine.total, term);
        };
        if (splits > 1 && R < call.stage) {
            for (uint32 i = threadIdx.x; i < splits && row.exists(); i += blockDim.x) add(partials[i]);
        } else {
#pragma unroll 1
            for (uint32 window = first; window < row.windows; window += WINDOWS * step) {
#pragma unroll
                for (int w = 0; w < WINDOWS; ++w) row.template load<P::REDUCED>(held[w], window + w * step);
#pragma unroll
                for (int w = 0; w < WINDOWS; ++w) add(row.template term<R>(held[w], window + w * step));
            }
        }
        row.template merge<R>(mine.total);
        if (splits > 1 && R == call.stage && threadIdx.x == 0 && row.exists()) partials[split] = row.totals.of[R];
    });
    const uint32 stop = splits == 1 || call.stage == P::Reductions::COUNT ? row.windows_to_store() : 0;
#pragma unroll 1
    for (uint32 window = first; window < stop; window += WINDOWS * step) {
#pragma unroll
        for (int w = 0; w < WINDOWS; ++w) row.template load<-1>(held[w], window + w * step);
#pragma unroll
        for (int w = 0; w < WINDOWS; ++w)
            if (window + w * step < stop) row.store(held[w], window + w * step);
    }
}
