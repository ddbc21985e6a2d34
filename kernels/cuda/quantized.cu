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

// A block at any byte address, for the thread that has the four values from `place` on in each run.
struct BlockInMemory {
    const uint8* start;
    int place;

    INLINE uint32 word(int at) const {
        const uint32 skew = uint64(start + at) % 4;
        const uint32* words = reinterpret_cast<const uint32*>(start + at - skew);
        return __funnelshift_r(words[0], words[skew > 0], 8 * skew);
    }
    INLINE uint8 byte(int at) const { return start[at]; }
    INLINE float32 half(int at) const { return widen(float16{uint16(start[at] | start[at + 1] << 8)}); }
    INLINE uint32 four(int at) const { return word(at + place); }
    INLINE uint32 four_bits(uint32 bits) const { return bits >> place & 15; }
};

// A thread for each window of dst.
template <typename FORMAT, typename T>
__global__ void __launch_bounds__(BLOCK) dequantize(T* dst, const uint8* src, int64 count) {
    follow_previous();
    constexpr int N = lanes_for<T>();
    const int64 first = thread_number() * N;
    if (first >= count) return;
    const int j = uint32(first) % FORMAT::VALUES;
    const uint8* block = src + uint64(first) / FORMAT::VALUES * FORMAT::BYTES;
    // A window of a half type has twice four values, and one of float64 only two of them.
    const Four fours[] = {
        unpacked<FORMAT>(BlockInMemory{block, j % RUN & -4}, j / RUN),
        unpacked<FORMAT>(BlockInMemory{block, j % RUN + 4}, j / RUN)};
    const auto values = Pack<T>::from([&](int i) { return fours[i / 4][N < 4 ? j % 4 + i : i % 4]; });
    Window<N>(first, count).store(dst, values);
}
