"""A product with a bias or a residual, through cuBLASLt.

The library offers more, but with both it rounds between them, and its activations make no promise about NaN.
"""

from collections.abc import Sequence
from typing import Literal

from xnpy.backends.cuda import cublas_lt
from xnpy.backends.cuda.generated import addresses_of, aligned_among
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.core.dtypes import float32
from xnpy.core.plans import Gemm
from xnpy.core.programs.plans import FusedProduct, ProgramPlan


def addend_of(after: ProgramPlan) -> Literal["bias", "residual"] | None:
    """What the program adds to the product, if that is all that it does."""
    steps, dtypes = after.program.steps, after.dtypes
    if [step.kind for step in steps] != ["load", "load", "add", "store"] or len(set(dtypes)) > 1:
        return None
    dst, _, added = after.layouts
    if set(steps[2].operands) != {0, 1} or steps[3].operands != (2,) or not dst.is_contiguous:
        return None
    if dtypes[0].compute is not float32:
        return None
    return "residual" if added.is_contiguous else "bias" if added.strides[1:] == (0, 1) else None


def multiply(gemm: Gemm, is_bias: bool, backend: CudaOps, buffers: Sequence[CudaStorage], plan: FusedProduct) -> bool:
    """For dense rows and the transpose of a dense weight. False if the library has no kernel for them."""
    dtype, stream = plan.dtype, backend._stream
    dst, src, weight, added = addresses = addresses_of(buffers, plan.layouts)
    allows_tf32 = dtype is float32 and backend.reduced_precision_f32
    problem = cublas_lt.Problem(
        gemm.m, gemm.n, gemm.k, dtype, dtype, dtype, cublas_lt.Scaling.none, is_bias, allows_tf32
    )
    if aligned_among(addresses) != -1 or not (product := cublas_lt.product_for(stream.device, problem)):
        return False
    bias, residual = (added, 0) if is_bias else (0, added)
    stream.submit(stream.cublas.with_workspace, product.run, dst, src, weight, 0, 0, bias, residual)
    return True
