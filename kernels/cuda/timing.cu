// One thread keeps its stream busy, so that the host can queue what is to be timed before the GPU reaches it.
#include "grid.cuh"

template <typename T> __global__ void hold_stream(Scalar<T> cycles) {
    follow_previous();
    for (const int64 start = clock64(); clock64() - start < cycles;) {
    }
}
