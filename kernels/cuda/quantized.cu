// Packing and unpacking, for any format of formats.cuh.
#include "grid.cuh"
#include "packers.cuh"
#include "packs.cuh"

// A warp for each block, and a lane for each value.
template <typename FORMAT, typename T>
__global__ void __launch_bounds__(BLOCK) quantize(uint8* dst, const T* src, int64 count) {
    follow_previous();
    static_assert(FORMAT::VALUES == 32);
    if (thread_number() >= count) return;
    pack(FORMAT{}, dst + thread_number() / 32 * FORMAT::BYTES, threadIdx.x % 32, float32(widen(src[thread_number()])));
}

// A block at a multiple of ALIGNMENT bytes, for the thread that has the four values from `place` on in each run.
template <int ALIGNMENT> struct BlockInMemory {
    const uint8* start;
    int place;

    INLINE uint32 word(int at) const {
        if constexpr (ALIGNMENT == 4) return *reinterpret_cast<const uint32*>(start + at);
        else if constexpr (ALIGNMENT == 2) return bits_of_half(at) | uint32(bits_of_half(at + 2)) << 16;
        else return byte(at) | byte(at + 1) << 8 | byte(at + 2) << 16 | uint32(byte(at + 3)) << 24;
    }
    INLINE uint16 bits_of_half(int at) const { return *reinterpret_cast<const uint16*>(start + at); }
    INLINE uint8 byte(int at) const { return start[at]; }
    INLINE float32 half(int at) const { return widen(float16{bits_of_half(at)}); }
    INLINE uint32 four(int at) const { return word(at + place); }
    INLINE uint32 four_bits(uint32 bits) const { return bits >> place & 15; }
};

// A thread for each window of dst. src is as aligned as the size of a block is.
template <typename FORMAT, typename T>
__global__ void __launch_bounds__(BLOCK) dequantize(T* dst, const uint8* src, int64 count) {
    follow_previous();
    using Block = BlockInMemory<FORMAT::BYTES % 4 ? FORMAT::BYTES & -FORMAT::BYTES : 4>;
    constexpr int N = lanes_for<T>();
    const int64 first = thread_number() * N;
    if (first >= count) return;
    const int j = uint32(first) % FORMAT::VALUES;
    const uint8* block = src + uint64(first) / FORMAT::VALUES * FORMAT::BYTES;
    // A window of a half type has twice four values, and one of float64 only two of them.
    const Four fours[] = {
        unpacked<FORMAT>(Block{block, j % RUN & -4}, j / RUN), unpacked<FORMAT>(Block{block, j % RUN + 4}, j / RUN)};
    const auto values = Pack<T>::from([&](int i) { return fours[i / 4][N < 4 ? j % 4 + i : i % 4]; });
    Window<N>(first, count).store(dst, values);
}
