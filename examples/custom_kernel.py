"""Add a CUDA kernel of your own: the snake activation of audio codecs, x + sin(alpha x)**2 / alpha.

python examples/custom_kernel.py
"""

import functools
import sys

import xnpy
from xnpy import Tensor
from xnpy.backends.cuda import CudaBackend, CudaKernel, CudaStorage, Reads, Writes

SOURCE = """
#include "types.cuh"

// A thread for each element.
template <typename T> __global__ void snake(T* dst, const T* src, int64 count, float32 alpha) {
    const int64 i = int64(blockIdx.x) * blockDim.x + threadIdx.x;
    if (i >= count) return;
    const auto x = widen(src[i]), wave = sin(alpha * x);
    dst[i] = convert<T>(x + wave * wave / alpha);
}
"""
THREADS = 256


@functools.cache
def kernel(dtype: xnpy.DType) -> CudaKernel:
    return CudaKernel(SOURCE, f"snake<{dtype}>", [Writes(dtype), Reads(dtype), xnpy.int64, xnpy.float32])


def snake(x: Tensor[CudaStorage], alpha: float) -> Tensor[CudaStorage]:
    result, blocks = xnpy.empty_like(x), -(-x.size // THREADS)
    kernel(x.dtype).launch(x.device, result, xnpy.contiguous(x), x.size, alpha, blocks=blocks, threads=THREADS)
    return result


if __name__ == "__main__":
    try:
        print(snake(xnpy.linspace(-2, 2, 5, dtype=xnpy.bfloat16, device=CudaBackend()), alpha=1.5))
    except xnpy.XnpyError as error:
        sys.exit(str(error))
