"""A convolution by the algorithm that the user named, through cuDNN's older interface, which has those names."""

from ctypes import byref, c_double, c_float, c_size_t, c_void_p
from typing import Final

from xnpy.backends.cuda.cudnn.binding import CROSS_CORRELATION, DATA_TYPES, Object, RefusedError, call, strides_of
from xnpy.backends.cuda.device import Device
from xnpy.core.dtypes import DType, float64
from xnpy.core.plans import Conv, ConvTranspose

_FORWARD: Final = {
    "implicit_gemm": 0, "implicit_precomp_gemm": 1, "gemm": 2, "direct": 3, "fft": 4, "fft_tiling": 5, "winograd": 6,
    "winograd_nonfused": 7,
}  # fmt: skip
_TRANSPOSED: Final = {
    "implicit_gemm": 0,
    "implicit_precomp_gemm": 1,
    "fft": 2,
    "fft_tiling": 3,
    "winograd": 4,
    "winograd_nonfused": 5,
}

_NCHW, _DEFAULT_MATH, _TENSOR_OP_MATH, _FMA_MATH = 0, 0, 1, 3


class Named:
    def __init__(
        self, device: Device, handle: Object, plan: Conv | ConvTranspose, dtype: DType, reduced: bool, name: str
    ) -> None:
        self._transposed, kind = isinstance(plan, ConvTranspose), DATA_TYPES[dtype]
        if name not in (known := _TRANSPOSED if self._transposed else _FORWARD):
            raise RefusedError(name)
        self._algorithm, self._number = known[name], c_double if dtype is float64 else c_float
        self._src, self._dst = Object(device, "TensorDescriptor"), Object(device, "TensorDescriptor")
        self._weight, self._convolution = Object(device, "FilterDescriptor"), Object(device, "ConvolutionDescriptor")
        for descriptor, layout in ((self._src, plan.src), (self._dst, plan.dst)):
            call("cudnnSetTensor4dDescriptorEx", descriptor, kind, *layout.shape, *strides_of(layout))
        call("cudnnSetFilter4dDescriptor", self._weight, kind, _NCHW, *plan.weight.shape)
        geometry = *plan.padding, *plan.stride, *plan.dilation, CROSS_CORRELATION, DATA_TYPES[dtype.compute]
        call("cudnnSetConvolution2dDescriptor", self._convolution, *geometry)
        call("cudnnSetConvolutionGroupCount", self._convolution, plan.groups)
        # cuDNN's default allows TF32.
        math = _TENSOR_OP_MATH if dtype.is_half else _DEFAULT_MATH if reduced else _FMA_MATH
        call("cudnnSetConvolutionMathType", self._convolution, math)
        self._direction, size = "BackwardData" if self._transposed else "Forward", c_size_t()
        operands = (self._weight, self._src) if self._transposed else (self._src, self._weight)
        query = f"cudnnGetConvolution{self._direction}WorkspaceSize"
        call(query, handle, *operands, self._convolution, self._dst, self._algorithm, byref(size))
        self.workspace_bytes = size.value

    def run(self, handle: Object, dst: int, src: int, weight: int, workspace: int) -> None:
        x, w = (self._src, c_void_p(src)), (self._weight, c_void_p(weight))
        operands = byref(self._number(1)), *(w + x if self._transposed else x + w), self._convolution, self._algorithm
        result = c_void_p(workspace), c_size_t(self.workspace_bytes), byref(self._number(0)), self._dst, c_void_p(dst)
        call(f"cudnnConvolution{self._direction}", handle, *operands, *result)
