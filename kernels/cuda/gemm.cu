// A matrix times a vector, with threads as in matvec.cuh. Other products go to cuBLAS.
#include "matvec.cuh"

template <bool ALIGNED, typename M, typename T>
__global__ void __launch_bounds__(BLOCK, (ALIGNED ? 4 : 3) - (sizeof(M) < sizeof(T))) matvec(
    T* dst, const M* matrix, const T* vector, int64 n, int64 k, int64 row_stride, int64 dst_stride, int64 is_settled) {
    let_next_start();
    multiply_vector<ALIGNED>(blockIdx.x, dst, matrix, vector, n, k, row_stride, dst_stride, is_settled);
}
