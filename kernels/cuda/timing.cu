// One thread keeps its stream busy until the host has queued what is to be timed, and says so in mapped memory.
#include "grid.cuh"

// It gives up after so many cycles, in case the host is itself waiting for the stream.
template <int MOST_CYCLES> __global__ void hold_stream(int64* released, int64 ticket) {
    follow_previous();
    const int64 start = clock64();
    while (*static_cast<volatile int64*>(released) < ticket && clock64() - start < MOST_CYCLES) {}
}
