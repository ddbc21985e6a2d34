// What a kernel needs to run a program. Python writes each program as a struct of this form:
//
//     struct Program0 {
//         using Buffers = Types<bfloat16, bfloat16>;               // the destinations, then the sources
//         using Total = float32;                                   // what its reductions add up in
//         using Reductions = Types<Op::add>;
//         static constexpr int WRITES = 1, REDUCED = 0b10;         // a bit for each source that a reduction needs
//         template <typename Io> static INLINE void apply(Io& io) {
//             const float32 v0 = io.template load<1>();
//             const float32 v1 = io.template total<0>(v0);
//             const float32 v2 = Op::div::of(v0, v1);
//             io.template store<0>(v2);
//         }
//     };
//
// `apply` computes one element. A kernel calls it once for each reduction and once more for the stores, each time with
// an `io` that keeps only what that stage is for. The compiler drops the steps that the stage does not need.
#pragma once
#include "functions.cuh"
#include "grid.cuh"
#include "packs.cuh"

constexpr int MOST_BUFFERS = 16, MOST_SCALARS = 24;

template <int I> struct Index {
    static constexpr int VALUE = I;
};

// visit(Index<i>) for each i from FIRST to before STOP.
template <int FIRST, int STOP, typename F> INLINE void for_each_index(F visit) {
    if constexpr (FIRST < STOP) visit(Index<FIRST>{}), for_each_index<FIRST + 1, STOP>(visit);
}

template <typename... T> struct Types {
    static constexpr int COUNT = 0;
};

// A list of types, and a value of each.
template <typename T, typename... Rest> struct Types<T, Rest...> {
    static constexpr int COUNT = 1 + sizeof...(Rest);
    template <template <typename> class Wrapped> using Each = Types<Wrapped<T>, Wrapped<Rest>...>;
    T first;
    Types<Rest...> rest;

    template <int I> INLINE auto& at() {
        if constexpr (I == 0) return first;
        else return rest.template at<I - 1>();
    }
};

template <int I, typename T, typename... Rest> INLINE auto entry_of(Types<T, Rest...>) {
    if constexpr (I == 0) return T{};
    else return entry_of<I - 1>(Types<Rest...>{});
}

template <typename P, int B> using BufferType = decltype(entry_of<B>(typename P::Buffers{}));
template <typename P, int R> using Reduction = decltype(entry_of<R>(typename P::Reductions{}));

template <typename OP, typename C> INLINE C identity_of() {
    return is_same<OP, Op::add> ? C(-0.0) : is_same<OP, Op::maximum> ? lowest<C>() : highest<C>();
}

// A scalar's slot holds the bits of its value.
template <typename C> INLINE C scalar_in(int64 slot) { return bit_cast<C>(Word<C>(slot)); }

// How a thread's N lanes lie in the buffers, with a bit for each buffer. In a PACKED one they are adjacent and aligned,
// in a SHARED one they are all one element, and in any other they are a stride apart.
//
// EVEN and ODD ones are every second element of aligned packs, as in a rotation of pairs. Destinations of that kind
// come in twos that fill the packs, at B and B ^ 1.
template <int N_, int PACKED_, int SHARED_, int EVEN_ = 0, int ODD_ = 0> struct Lanes {
    static constexpr int N = N_, PACKED = PACKED_, SHARED = SHARED_, EVEN = EVEN_, ODD = ODD_;
};

// The totals of a row, with one spare entry, since C++ has no empty arrays.
template <typename P> struct Totals {
    typename P::Total of[P::Reductions::COUNT + 1];
};

// A thread's N elements of each buffer, of which the first `count` exist.
template <typename P, typename LANES> struct Elements {
    static constexpr int N = LANES::N, BUFFERS = P::Buffers::COUNT, LAST_STAGE = P::Reductions::COUNT;
    static constexpr int SOURCES = (1 << BUFFERS) - (1 << P::WRITES);
    template <typename T> using Loaded = Pack<T, N>;
    template <typename T> struct Computed {
        Compute<T> lane[N];
    };

    uint8* address[BUFFERS];
    int count = N;
    typename P::Buffers::template Each<Loaded> loaded;
    typename P::Buffers::template Each<Computed> computed;

    template <int STAGE> struct Io {
        Elements& elements;
        const int64* scalars;
        const Totals<P>& totals;
        int lane;
        typename P::Total term;

        template <int B> INLINE auto load() const {
            return elements.loaded.template at<B>()[LANES::SHARED >> B & 1 ? 0 : lane];
        }
        template <int I, typename C> INLINE C scalar() const { return scalar_in<C>(scalars[I]); }
        template <int R, typename C> INLINE C total(C x) {
            if constexpr (R == STAGE) term = x;
            return R < STAGE ? C(totals.of[R]) : x;
        }
        template <int B, typename C> INLINE void store(C x) const {
            using T = BufferType<P, B>;
            auto& kept = elements.computed.template at<B>().lane[lane];
            if constexpr (is_half<T> || is_float8<T>) kept = to_odd_float32(x);
            else kept = convert<T>(x);
        }
    };

    // Read the sources whose bits are set. `strides` has the bytes from lane to lane in each buffer.
    template <int WHICH = SOURCES> INLINE void load(const int64* strides) {
        for_each_index<P::WRITES, BUFFERS>([&](auto index) {
            constexpr int B = decltype(index)::VALUE;
            if constexpr (WHICH >> B & 1) load_one<B>(strides[B]);
        });
    }

    // What these elements add to a reduction, given the totals of those before it.
    template <int R> INLINE auto reduced(const int64* scalars, const Totals<P>& totals) {
        using OP = Reduction<P, R>;
        typename P::Total terms[N];
#pragma unroll
        for (int i = 0; i < N; ++i) {
            Io<R> io{*this, scalars, totals, i};
            P::apply(io);
            terms[i] = i < count ? io.term : identity_of<OP, typename P::Total>();
        }
#pragma unroll
        for (int half = N / 2; half > 0; half /= 2)
#pragma unroll
            for (int i = 0; i < half; ++i) terms[i] = OP::of(terms[i], terms[i + half]);
        return terms[0];
    }

    INLINE void store(const int64* strides, const int64* scalars, const Totals<P>& totals = {}, bool is_first = true) {
        compute(scalars, totals), write(strides, is_first);
    }

    INLINE void compute(const int64* scalars, const Totals<P>& totals) {
#pragma unroll
        for (int i = 0; i < N; ++i) {
            Io<LAST_STAGE> io{*this, scalars, totals, i};
            P::apply(io);
        }
    }

    // A SHARED destination has one element for a row, which `is_first` writes.
    INLINE void write(const int64* strides, bool is_first) {
        for_each_index<0, P::WRITES>([&](auto index) {
            constexpr int B = decltype(index)::VALUE;
            if (is_first || !(LANES::SHARED >> B & 1)) store_one<B>(strides[B]);
        });
    }

  private:
    template <typename T, int COUNT> static constexpr int AT_ONCE = lanes_for<T>() < COUNT ? lanes_for<T>() : COUNT;

    template <int COUNT, typename T> static INLINE Pack<T, COUNT> load_packs(const T* src) {
        constexpr int SOME = AT_ONCE<T, COUNT>, WORDS = Pack<T, SOME>::WORDS;
        Pack<T, COUNT> all;
#pragma unroll
        for (int i = 0; i < COUNT / SOME; ++i) {
            const auto part = load_aligned<SOME>(src + i * SOME);
#pragma unroll
            for (int word = 0; word < WORDS; ++word) all.word[i * WORDS + word] = part.word[word];
        }
        return all;
    }

    template <int COUNT, typename T, typename F> static INLINE void store_packs(T* dst, F value_of_lane) {
        constexpr int SOME = AT_ONCE<T, COUNT>;
#pragma unroll
        for (int first = 0; first < COUNT; first += SOME)
            store_aligned(dst + first, Pack<T, SOME>::from([&](int i) { return value_of_lane(first + i); }));
    }

    template <int B> INLINE void load_one(int64 stride) {
        using T = BufferType<P, B>;
        const T* const src = reinterpret_cast<T*>(address[B]);
        auto& pack = loaded.template at<B>();
        if constexpr (LANES::PACKED >> B & 1) {
            pack = load_packs<N>(src);
        } else if constexpr (constexpr int IS_ODD = LANES::ODD >> B & 1; IS_ODD || LANES::EVEN >> B & 1) {
            const auto pairs = load_packs<2 * N>(src - IS_ODD);
            pack = Pack<T, N>::from_bits([&](int i) { return pairs.bits(2 * i + IS_ODD); });
        } else {
            pack = Pack<T, N>::from_bits([&](int i) {
                const bool is_wanted = i == 0 || (i < count && !(LANES::SHARED >> B & 1));
                return is_wanted ? *reinterpret_cast<Word<T>*>(address[B] + i * stride) : Word<T>(0);
            });
        }
    }

    template <int B> INLINE void store_one(int64 stride) {
        using T = BufferType<P, B>;
        T* const dst = reinterpret_cast<T*>(address[B]);
        const auto& lane = computed.template at<B>().lane;
        if constexpr (LANES::PACKED >> B & 1) {
            store_packs<N>(dst, [&](int i) { return lane[i]; });
        } else if constexpr (LANES::EVEN >> B & 1) {
            store_packs<2 * N>(dst, [&](int i) { return (i % 2 ? computed.template at<B ^ 1>().lane : lane)[i / 2]; });
        } else if constexpr (!(LANES::ODD >> B & 1)) {
#pragma unroll
            for (int i = 0; i < (LANES::SHARED >> B & 1 ? 1 : N); ++i)
                if (i == 0 || i < count) *reinterpret_cast<T*>(address[B] + i * stride) = convert<T>(lane[i]);
        }
    }
};
