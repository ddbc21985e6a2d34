"""A host program's own kernels, on the backend's compiler, cache and launcher."""

import functools
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Final, Protocol, cast, final

from xnpy.backends.cuda import compiler
from xnpy.backends.cuda.arguments import SLOTS
from xnpy.backends.cuda.device import Device
from xnpy.backends.cuda.function import Function
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.core import hooks
from xnpy.core.backend import Backend
from xnpy.core.dtypes import DType, bool_, float32, float64, int8, int16, int32, int64, uint8, uint16, uint32, uint64
from xnpy.core.errors import ArgumentError, DriverError, DTypeError, needs
from xnpy.core.layout import Layout
from xnpy.core.op import Op
from xnpy.core.rules.checks import source, target
from xnpy.core.scalars import as_element, as_int

_FORMATS: Final = {
    bool_: "?7x", int8: "b7x", uint8: "B7x", int16: "h6x", uint16: "H6x", int32: "i4x", uint32: "I4x", int64: "q",
    uint64: "Q", float32: "f4x", float64: "d",
}  # fmt: skip


@dataclass(frozen=True)
class Reads:
    """A `const T*` parameter."""

    dtype: DType


@dataclass(frozen=True)
class Writes:
    """A `T*` parameter. A read-only buffer is refused."""

    dtype: DType


class _Viewed(Protocol):
    """A tensor."""

    storage: CudaStorage
    layout: Layout


@final
class CudaKernel:
    """A `__global__` function, or an instance of a template such as "scale<float32>", in CUDA C++ source.

    Each of `parameters` is `Reads(dtype)` or `Writes(dtype)` for a pointer, or the dtype of a scalar. The source may
    include "types.cuh", which names the dtypes and has `widen(x)` and `convert<T>(x)` for the narrow floats.
    """

    def __init__(self, source: str, name: str, parameters: Sequence[Reads | Writes | DType]) -> None:
        self.source, self.name, self.parameters = source, name, tuple(parameters)
        if not (isinstance(source, str) and isinstance(name, str)):
            raise DTypeError(needs("CudaKernel", "source and name", "strings", f"{type(source).__name__} and {name!r}"))
        as_int("CudaKernel", "the number of parameters", len(self.parameters), 0, SLOTS)
        for each in self.parameters:
            is_pointer = isinstance(each, Reads | Writes) and type(each.dtype) is DType
            if not (is_pointer or (type(each) is DType and each in _FORMATS)):
                raise DTypeError(
                    needs("CudaKernel", "a parameter", "Reads, Writes or a dtype other than a narrow float", each)
                )
        self._pack_into = struct.Struct(
            "<" + "".join(_FORMATS[each] if isinstance(each, DType) else "Q" for each in self.parameters)
        ).pack_into
        self._functions: dict[Device, Function] = {}
        self._shared_allowed: dict[Device, int] = {}

    def compile(self, architecture: str) -> None:
        """Build the kernel into the disk cache, without a GPU. An error is a `DriverError` with NVRTC's log."""
        compiler.cached(self._kernel(), architecture)

    def _kernel(self) -> compiler.Kernel:
        return compiler.Kernel("kernel.cu", self.name, self.source.encode())

    def _load(self, device: Device) -> Function:
        function = Function(device, self._kernel(), self._pack_into)
        handle = function.load()
        declared = [each.itemsize if isinstance(each, DType) else 8 for each in self.parameters]
        if device.driver_version >= 12040 and (actual := _parameter_sizes(device, handle)) != declared:
            raise ArgumentError(needs(self.name, "parameters", f"of {actual} bytes, as in the source", declared))
        return function

    def launch(
        self,
        backend: Backend[CudaStorage],
        /,
        *arguments: _Viewed | CudaStorage | float,
        blocks: int,
        threads: int,
        shared_bytes: int = 0,
    ) -> None:
        """Queue a 1-D grid in order with the backend's ops. A tensor must be contiguous. No blocks is no work."""
        op = self.name
        if CudaOps not in type(backend).__mro__:
            raise DTypeError(needs(op, "backend", "a CudaBackend", repr(backend)))
        if len(arguments) != len(self.parameters):
            raise DTypeError(needs(op, "the arguments", f"{len(self.parameters)} in number", len(arguments)))
        values = list(map(functools.partial(self._value, backend), range(len(arguments)), arguments))
        blocks, threads = as_int(op, "blocks", blocks, 0, 2**31 - 1), as_int(op, "threads", threads, 1, 1024)
        device = cast(CudaOps, backend)._stream.device
        shared_bytes = as_int(op, "shared_bytes", shared_bytes, 0, 2**31 - 1)
        function = self._functions.get(device) or self._functions.setdefault(device, self._load(device))
        if shared_bytes > self._shared_allowed.get(device, 0):
            room = device.shared_memory - device.kernel_attribute(function.handle, "SHARED_SIZE_BYTES")
            device.allow_shared_memory(function.handle, as_int(op, "shared_bytes", shared_bytes, 0, room))
            self._shared_allowed[device] = shared_bytes
        # A capture takes an op's destinations first.
        order = sorted(range(len(values)), key=lambda index: not isinstance(self.parameters[index], Writes))

        def run(backend: CudaOps, /, *reordered: CudaStorage | float) -> None:
            given = (each for _, each in sorted(zip(order, reordered, strict=True), key=lambda pair: pair[0]))
            packed = tuple(each.byte_offset if isinstance(each, CudaStorage) else each for each in given)
            backend._stream.launch(function, packed, (blocks, threads, 1, shared_bytes, 0))

        if blocks:
            written = sum(isinstance(each, Writes) for each in self.parameters)
            hooks.perform(Op(f"the kernel {op}", writes=written), run, backend, *(values[index] for index in order))

    def _value(self, backend: Backend[CudaStorage], index: int, argument: Any) -> CudaStorage | float:
        parameter, name = self.parameters[index], f"argument {index}"
        if isinstance(parameter, DType):
            return as_element(self.name, name, argument, parameter)
        storage, layout = getattr(argument, "storage", argument), getattr(argument, "layout", None)
        (target if isinstance(parameter, Writes) else source)(self.name, name, backend, storage, (parameter.dtype,), 0)
        if layout is not None and not layout.is_contiguous:
            raise ArgumentError(needs(self.name, name, "contiguous (xnpy.contiguous copies)", layout))
        return backend.slice(storage, offset=layout.start, count=layout.size) if layout else cast(CudaStorage, storage)


def _parameter_sizes(device: Device, handle: Any) -> list[int]:
    sizes: list[int] = []
    try:
        while True:
            sizes.append(device.call("cuFuncGetParamInfo", handle, len(sizes))[1])
    except DriverError:
        return sizes
