"""One OpenCL device: its memory, its queue, and the kernels built for it."""

import contextlib
import re
import struct
import threading
from collections.abc import Iterator
from importlib import resources
from typing import Any, Final, TypeAlias, final

import numpy as np
import pyopencl as cl

import xnpy
from xnpy.plugin import MAX_RANK, Array, Backend, DType, Layout, Storage

_FILES: Final = ("common.cl", "elementwise.cl", "casts.cl", "indexing.cl", "gemm.cl", "reductions.cl")
_TEXTS: Final = {name: (resources.files("xnpy_opencl") / "kernels" / name).read_text("utf-8") for name in _FILES}
_SOURCE: Final = "\n".join(_TEXTS.values())


def _cases_of(function: str) -> frozenset[str]:
    """The kinds in the switch of a function in elementwise.cl."""
    body = _SOURCE.partition(f" {function}(long kind")[2].partition("\n}")[0]
    return frozenset(name.lower() for name in re.findall(r"case XN_(\w+):", body))


KINDS: Final = {"unary": _cases_of("apply"), "broadcast_binary": _cases_of("combine"), "compare": _cases_of("holds")}
"""What each elementwise kernel implements, which may be less than a later xnpy knows."""

# Kinds and dtypes reach a kernel as numbers, so that one program for each dtype serves them all.
_NAMES: Final = sorted({"sum", "max", "min", *DType.__members__}.union(*KINDS.values()))
_CODES: Final = {name: code for code, name in enumerate(_NAMES)}

_GROUP_SIZE: Final = 64
"""The same for every launch, because PoCL compiles a kernel again for each size."""

_INSTALL_HINT: Final = "install your GPU's OpenCL driver, or PoCL for the CPU (apt-get install pocl-opencl-icd)"


@final
class OpenClStorage(Storage):
    """Part of a buffer. OpenCL has no addresses, so each buffer is a space of its own."""

    __slots__ = ("buffer",)

    def __init__(self, owner: Backend[Any], dtype: DType, length: int, buffer: cl.Buffer, byte_offset: int) -> None:
        super().__init__(owner, dtype, length, space=buffer, byte_offset=byte_offset)
        self.buffer = buffer


Argument: TypeAlias = OpenClStorage | Layout | str | int | bytes


def _encode(arguments: tuple[Argument, ...]) -> Iterator[cl.Buffer | bytes]:
    """Kernel arguments as common.cl declares them."""
    for argument in arguments:
        if isinstance(argument, OpenClStorage):
            # A sub-buffer must be aligned far more coarsely than a slice is, so the start travels beside the buffer.
            yield argument.buffer
            yield struct.pack("q", argument.byte_offset // argument.dtype.itemsize)
        elif isinstance(argument, Layout):
            rank, unused = len(argument.shape), (0,) * (MAX_RANK - len(argument.shape))
            fields = rank, argument.offset, *argument.shape, *unused, *argument.strides, *unused
            yield struct.pack(f"{len(fields)}q", *fields)
        elif isinstance(argument, bytes):
            yield argument
        else:
            yield struct.pack("q", _CODES[argument] if isinstance(argument, str) else argument)


@final
class Kernel:
    """A built kernel, which any thread may queue."""

    def __init__(self, built: cl.Kernel) -> None:
        self._built, self._knows_its_arguments = built, False
        # A cl.Kernel holds its arguments until it is queued, so only one thread may launch it at a time.
        self._launching = threading.Lock()

    def enqueue(self, queue: cl.CommandQueue, count: int, values: list[cl.Buffer | bytes]) -> None:
        with self._launching:
            if not self._knows_its_arguments:
                # Otherwise PyOpenCL tries each type in turn, which takes 8 us for each argument that is no buffer.
                dtypes = [np.dtype((np.void, len(each))) if isinstance(each, bytes) else None for each in values]
                self._built.set_scalar_arg_dtypes(dtypes)
                self._knows_its_arguments = True
            self._built(queue, (count + -count % _GROUP_SIZE,), (_GROUP_SIZE,), *values)


@contextlib.contextmanager
def _driver_errors(op: str) -> Iterator[None]:
    try:
        yield
    except cl.Error as error:
        # Drivers allocate at a buffer's first use, so any call can be the one that runs out of memory.
        kind = xnpy.OutOfMemoryError if isinstance(error, cl.MemoryError) else xnpy.DriverError
        raise kind(f"{op}: {error}") from error


def usable_devices() -> list[cl.Device]:
    """The devices of all platforms that have 64-bit integers and store them as the host does."""
    found: list[cl.Device] = []
    # OpenCL reports "none" as an error, for platforms and devices alike.
    with contextlib.suppress(cl.Error):
        for platform in cl.get_platforms():
            with contextlib.suppress(cl.Error):
                found += platform.get_devices()
    return [each for each in found if each.profile == "FULL_PROFILE" and bool(each.endian_little) == np.little_endian]


@final
class Device:
    """A context with one in-order queue, which all threads share."""

    def __init__(self, ordinal: int) -> None:
        devices = usable_devices()
        if not devices:
            raise xnpy.BackendUnavailableError(f"opencl: no platform offers a device; {_INSTALL_HINT}")
        if not 0 <= ordinal < len(devices):
            raise xnpy.BackendUnavailableError(f"opencl: the device must be 0 to {len(devices) - 1}, got {ordinal}")
        self.hardware = devices[ordinal]
        self.has_float64 = "cl_khr_fp64" in self.hardware.extensions.split()
        with _driver_errors("opencl"):
            self._context = cl.Context([self.hardware])
            self._queue = cl.CommandQueue(self._context)
        self._kernels: dict[DType, dict[str, Kernel]] = {}

    def allocate(self, size: int) -> cl.Buffer:
        if size > (limit := self.hardware.max_mem_alloc_size):
            raise xnpy.OutOfMemoryError(f"alloc_uninit: an OpenCL buffer here holds {limit} bytes at most, got {size}")
        with _driver_errors("alloc_uninit"):
            # OpenCL has no empty buffers.
            return cl.Buffer(self._context, cl.mem_flags.READ_WRITE, max(size, 1))

    def write(self, dst: OpenClStorage, array: Array) -> None:
        with _driver_errors("upload"):
            # As bytes, because bfloat16 lacks the buffer protocol.
            cl.enqueue_copy(self._queue, dst.buffer, array.view(np.uint8), dst_offset=dst.byte_offset)

    def read(self, src: OpenClStorage) -> Array:
        array = np.empty(src.length, src.dtype.numpy)
        if array.size:
            with _driver_errors("to_numpy"):
                cl.enqueue_copy(self._queue, array.view(np.uint8), src.buffer, src_offset=src.byte_offset)
        return array

    def fill(self, dst: OpenClStorage, element: Array, count: int) -> None:
        with _driver_errors("fill"):
            pattern = element.view(np.uint8)
            cl.enqueue_fill_buffer(self._queue, dst.buffer, pattern, dst.byte_offset, count * pattern.size)

    def finish(self) -> None:
        with _driver_errors("synchronize"):
            self._queue.finish()

    def launch(self, op: str, dtype: DType, count: int, *arguments: Argument) -> None:
        """Queue the kernel for `op` on at least `count` work items. It is given `count`, then `arguments`."""
        for kind in arguments if op in KINDS else ():
            if isinstance(kind, str) and kind not in KINDS[op]:
                raise xnpy.UnsupportedError(f"{op}: opencl has no function {kind!r}")
        if dtype not in self._kernels:
            self._kernels[dtype] = self._build(op, _SOURCE, dtype)
        self.enqueue(op, self._kernels[dtype][f"xn_{op}"], count, *arguments)

    def generated(self, op: str, source: str, dtype: DType) -> Kernel:
        """The kernel for `op` in a source that may use common.cl."""
        return self._build(op, _TEXTS["common.cl"] + source, dtype)[f"xn_{op}"]

    def enqueue(self, op: str, kernel: Kernel, count: int, *arguments: Argument) -> None:
        """As `launch`, for a kernel that the caller keeps."""
        with _driver_errors(op):
            kernel.enqueue(self._queue, count, list(_encode((count, *arguments))))

    def _build(self, op: str, source: str, dtype: DType) -> dict[str, Kernel]:
        macros = {f"XN_{name.upper()}": code for name, code in _CODES.items()}
        macros |= {"DTYPE": _CODES[dtype.name], "IS_FLOAT": int(dtype.is_float), "MAX_RANK": MAX_RANK}
        options = [f"-D{name}={value}" for name, value in macros.items()]
        if self.hardware.single_fp_config & cl.device_fp_config.CORRECTLY_ROUNDED_DIVIDE_SQRT:
            options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        with _driver_errors(op):
            program = cl.Program(self._context, source).build(options)
            return {kernel.function_name: Kernel(kernel) for kernel in program.all_kernels()}
