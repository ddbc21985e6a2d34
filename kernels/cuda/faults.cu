// A graph's kernels report a bad id to the graph's own record, as any thread may replay it. After a replay, one GPU
// thread copies that report to the record of the calling thread.
#include "faults.cuh"
#include "grid.cuh"

template <typename Record> __global__ void forward_fault(Record* dst, Record* src) {
    follow_previous();
    if (src->op) *dst = *src, src->op = 0;
}
