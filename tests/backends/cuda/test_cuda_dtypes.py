"""What the conformance suite cannot reach of the dtypes on a GPU."""

import numpy as np
import pytest

import xnpy
from xnpy.backends.cuda import CudaKernel, Reads, Writes

FLOAT8S = [xnpy.float8_e4m3fn, xnpy.float8_e5m2]

BEFORE_SM_89 = """
#undef __CUDA_ARCH__
#define __CUDA_ARCH__ 750
#include "types.cuh"
template <typename To, typename From> __global__ void cast(To* dst, const From* src) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    dst[i] = convert<To>(widen(src[i]));
}
"""

NARROW_SCALARS = """
#include "types.cuh"
extern "C" __global__ void total(uint64* dst, int8 a, int16 b, uint16 c, uint64 d) { *dst = d + a + b + c; }
"""


@pytest.mark.parametrize("dtype", FLOAT8S)
def test_float8_casts_are_right_on_cards_without_instructions_for_them(cuda, dtype):
    # Every tie of a float8 is a bfloat16, so these are all of them, with the float32 on each side.
    floats = ((np.arange(2**16)[:, None] << 16) + [-1, 0, 1]).astype(np.uint32).view(np.float32).ravel()
    for values, to in (floats, dtype), (np.arange(256, dtype=np.uint8).view(dtype.numpy), xnpy.float32):
        src, dst = xnpy.asarray(values, device=cuda), xnpy.empty(values.size, dtype=to, device=cuda)
        kernel = CudaKernel(BEFORE_SM_89, f"cast<{to}, {src.dtype}>", [Writes(to), Reads(src.dtype)])
        kernel.launch(cuda, dst, src, blocks=values.size // 256, threads=256)
        for got in dst, xnpy.astype(src, to):
            np.testing.assert_array_equal(got.tolist(), xnpy.astype(src.to_device("numpy"), to).tolist())


def test_a_kernel_takes_scalars_of_every_width(cuda):
    parameters = [Writes(xnpy.uint64), xnpy.int8, xnpy.int16, xnpy.uint16, xnpy.uint64]
    dst = xnpy.empty(1, dtype=xnpy.uint64, device=cuda)
    CudaKernel(NARROW_SCALARS, "total", parameters).launch(cuda, dst, -3, -300, 60_000, 2**63, blocks=1, threads=1)
    assert dst.item() == 2**63 + 59_697


def test_the_array_interface_does_not_pass_float8_off_as_something_else(cuda):
    with pytest.raises(xnpy.ExchangeError, match="use DLPack"):
        _ = xnpy.ones(2, dtype=xnpy.float8_e5m2, device=cuda).__cuda_array_interface__
