// A graph's kernels report a bad id to a record of the graph's own. This hands it on to the thread that replayed it.
#include "grid.cuh"

template <typename T> __global__ void forward_fault(T* to, T* from) {
    follow_previous();
    if (!from[0]) return;
    for (int i = 0; i < 4; ++i) to[i] = from[i];
    from[0] = 0;
}
