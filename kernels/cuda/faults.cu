// A graph's kernels report a bad id to a record of the graph's own. This hands it on to the thread that replayed it.
#include "faults.cuh"
#include "grid.cuh"

template <typename Record> __global__ void forward_fault(Record* dst, Record* src) {
    follow_previous();
    if (src->op) *dst = *src, src->op = 0;
}
