// The program after a convolution, run on a thread's adjacent channels of one pixel after another.
#pragma once
#include "program.cuh"

// Strides count bytes. The entries of the convolution's own result are not used.
struct ResultStrides {
    int64 image[16], down[16], across[16], channel[16], scalar[24];
};

// PER_CHANNEL has a bit for each source that is the same at every pixel. Those are read once, and the compiler then
// works out once what follows from them alone, such as a batch norm's factor.
template <typename P, typename LANES, int PER_CHANNEL> struct Epilogue {
    using Window = Elements<P, LANES>;
    static constexpr int RESULT = P::WRITES, PER_PIXEL = Window::SOURCES & ~PER_CHANNEL & ~(1 << RESULT);
    const ResultStrides& strides;
    Window first;

    INLINE Epilogue(uint8* const* address, const ResultStrides& strides, uint32 channel, int channels)
        : strides(strides) {
#pragma unroll
        for (int b = 0; b < Window::BUFFERS; ++b) first.address[b] = address[b] + channel * strides.channel[b];
        if constexpr (!LANES::PACKED) first.count = channels - channel;
    }

    INLINE void load_channels() { first.template load<PER_CHANNEL>(strides.channel); }

    INLINE Window at(uint32 image, uint32 y, uint32 x) const {
        Window window = first;
#pragma unroll
        for (int b = 0; b < Window::BUFFERS; ++b)
            window.address[b] += image * strides.image[b] + y * strides.down[b] + x * strides.across[b];
        return window;
    }

    INLINE void prefetch(const Window& window) const {
#pragma unroll
        for (int b = 0; b < Window::BUFFERS; ++b)
            if ((PER_PIXEL & LANES::PACKED) >> b & 1) asm volatile("prefetch.global.L2 [%0];" ::"l"(window.address[b]));
    }

    INLINE void load(Window& window) const { window.template load<PER_PIXEL>(strides.channel); }

    template <typename Result> INLINE void finish(Window& window, const Result& result) const {
        window.loaded.template at<RESULT>() = result;
        window.store(strides.channel, strides.scalar);
    }
};
