"""A product with a bias or a residual, through cuBLASLt.

The library could also add both, or apply an activation. But it rounds between the two additions, and its activations
make no promise about NaN.
"""

import operator
from collections.abc import Sequence
from typing import Final, Literal

from xnpy.backends.cuda import cublas_lt
from xnpy.backends.cuda.device import Device
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.core.dtypes import float32
from xnpy.core.plans import Gemm
from xnpy.core.programs.plans import FusedProduct, ProgramPlan

_address: Final = operator.attrgetter("byte_offset")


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


class Addend:
    """For rows of whole packs and a dense weight, which may be transposed."""

    def __init__(self, device: Device, plan: FusedProduct, gemm: Gemm, *, is_bias: bool, is_transposed: bool) -> None:
        """`is_transposed` says that the product's rhs is the transpose of a dense weight."""
        dtype, pitch = plan.dtype, gemm.lhs.strides[1] * (gemm.m > 1)
        problem = cublas_lt.Problem(gemm.m, gemm.n, gemm.k, dtype, dtype, dtype, cublas_lt.Scaling.none, is_bias)
        self._problem = problem._replace(is_weight_transposed=not is_transposed, src_pitch=pitch)
        self._device, self._offsets = device, [layout.offset * dtype.itemsize for layout in plan.layouts]
        self._products: dict[bool, cublas_lt.Product | None] = {}
        """The library's product, by whether TF32 is allowed. A whole problem as the key would slow `linear` down."""

    def __call__(self, backend: CudaOps, buffers: Sequence[CudaStorage], plan: FusedProduct) -> bool:
        """False if the library has no kernel for these buffers."""
        dst, src, weight, added = map(operator.add, map(_address, buffers), self._offsets)
        if (dst | src | weight | added) % cublas_lt.ALIGNMENT:
            return False
        allows_tf32, stream = plan.dtype is float32 and backend.reduced_precision_f32, backend._stream
        if allows_tf32 not in self._products:
            problem = self._problem._replace(allows_tf32=allows_tf32)
            self._products[allows_tf32] = cublas_lt.product_for(self._device, problem)
        if not (product := self._products[allows_tf32]):
            return False
        bias, residual = (added, 0) if self._problem.has_bias else (0, added)
        stream.submit(stream.cublas.with_workspace, product.run, dst, src, weight, 0, 0, bias, residual)
        return True
