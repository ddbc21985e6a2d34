// Elementwise kernels: fill, copy, cast, unary, binary, compare and where.
// A thread takes whole windows of dst, and neighbouring threads take neighbouring windows, so that stores lie together.
#include "functions.cuh"
#include "grid.cuh"
#include "packs.cuh"

// Two windows a thread, both loaded before either is used, to keep more bytes in flight.
constexpr int WINDOWS = 2;

template <typename OP, typename R, typename T>
__global__ void __launch_bounds__(BLOCK)
    dense(R* dst, const T* lhs, const T* rhs, int64 count, Scalar<T> first, Scalar<T> second) {
    follow_previous();
    constexpr int N = lanes_for<R, T>();
    using C = Compute<T>;
    const auto window = [&](int w) {
        return Window<N>::of(dst, (int64(blockIdx.x) * WINDOWS + w) * BLOCK + threadIdx.x, count);
    };
    Pack<T, N> a[WINDOWS], b[WINDOWS];
#pragma unroll
    for (int w = 0; w < WINDOWS; ++w) {
        if constexpr (OP::OPERANDS > 0) a[w] = window(w).load(lhs);
        if constexpr (OP::OPERANDS > 1) b[w] = window(w).load(rhs);
    }
#pragma unroll
    for (int w = 0; w < WINDOWS; ++w) {
        if (window(w).is_empty()) return;
        window(w).store(dst, Pack<R, N>::from([&](int i) {
                            if constexpr (OP::OPERANDS == 0) return OP::of(C(first), C(second));
                            else if constexpr (OP::OPERANDS == 1) return OP::of(a[w][i], C(first), C(second));
                            else return OP::of(a[w][i], b[w][i]);
                        }));
    }
}

template <typename OP, typename T> using FirstOperand = Either<is_same<OP, Op::where>, bool, T>;

struct WalkAxis {
    int64 extent, stride[4];
};

// The axes of dst and three sources, innermost first.
struct Walk {
    int64 rank;
    WalkAxis axis[8];
};

// A row of dst takes `threads` threads, with `turns` windows each. So a thread finds its row once for all of its lanes.
template <typename OP, typename R, typename T>
__global__ void __launch_bounds__(BLOCK) strided(
    R* dst, const FirstOperand<OP, T>* a, const T* b, const T* c, int64 threads, int64 turns, int64 total, Walk walk) {
    follow_previous();
    constexpr int N = lanes_for<R, T>();
    int64 rest = thread_number();
    if (rest >= total) return;
    const int64 number = split_off(rest, threads);
#pragma unroll
    for (int i = 1; i < 8; ++i) {
        if (i >= walk.rank) break;
        const int64 index = i + 1 == walk.rank ? rest : split_off(rest, walk.axis[i].extent);
        dst += index * walk.axis[i].stride[0];
        a += index * walk.axis[i].stride[1];
        b += index * walk.axis[i].stride[2];
        c += index * walk.axis[i].stride[3];
    }
    const auto inner = walk.axis[0];
    const auto window = [&](int w) { return Window<N>::of(dst, number + w * threads, w < turns ? inner.extent : 0); };
    decltype(window(0).load(a)) x[WINDOWS];
    Pack<T, N> y[WINDOWS], z[WINDOWS];
#pragma unroll
    for (int w = 0; w < WINDOWS; ++w) {
        if (window(w).is_empty()) break;
        x[w] = window(w).load(a, inner.stride[1]);
        if constexpr (OP::OPERANDS > 1) y[w] = window(w).load(b, inner.stride[2]);
        if constexpr (OP::OPERANDS > 2) z[w] = window(w).load(c, inner.stride[3]);
    }
#pragma unroll
    for (int w = 0; w < WINDOWS; ++w) {
        if (window(w).is_empty()) return;
        const auto result = Pack<R, N>::from([&](int i) {
            if constexpr (OP::OPERANDS == 1) return OP::of(x[w][i]);
            else if constexpr (OP::OPERANDS == 2) return OP::of(x[w][i], y[w][i]);
            else return OP::of(x[w][i], y[w][i], z[w][i]);
        });
        window(w).store(dst, result, inner.stride[0]);
    }
}
