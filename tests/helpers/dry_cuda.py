"""The CUDA backend without a GPU: its ops choose their kernels and pack their arguments, and nothing runs."""

import contextlib
import ctypes
from types import SimpleNamespace

from xnpy.backends.cuda import CudaBackend
from xnpy.backends.cuda.arguments import MOST_BYTES
from xnpy.conformance.case import Buffer, Call, Foreign, Within


def nothing(*_):
    return None


class DryDevice:
    """An H100 that loads nothing."""

    name, capability, processors, shared_memory, has_clusters = "cuda:0", (9, 0), 132, 227 << 10, True
    architecture, ordinal = "sm_90", 0
    current, allow_shared_memory = contextlib.nullcontext, nothing

    def largest_cluster(self, load, threads):
        return 8

    def tensor_map(self, address, extents, strides, box):
        assert address % 16 == 0 and all(0 < stride < 2**40 and stride % 16 == 0 for stride in strides[1:])
        assert all(0 < extent <= 2**32 for extent in extents)
        return bytes(128)


class DryStream:
    spares, ready, submit, is_settled = (), nothing, nothing, bool
    backlog = SimpleNamespace(flush=nothing)

    def __init__(self):
        self.device, self.end = DryDevice(), 1 << 20
        self.staging, self.cublas = (
            SimpleNamespace(upload=nothing),
            SimpleNamespace(gemm=nothing, with_workspace=nothing),
        )

    def allocate(self, size):
        address, self.end = self.end, self.end + size + -size % 256
        return SimpleNamespace(memory=(address, size, None))

    def fault_address(self):
        return 256

    def launch(self, function, arguments, grid):
        function.pack_into(ctypes.create_string_buffer(MOST_BYTES), 0, *arguments)


def dry_backend(stream):
    backend = CudaBackend.__new__(CudaBackend)
    backend._stream, backend.conv_algorithm = stream, "own"
    return backend


def dry_run(backend, case):
    """Make the call of a conformance case, unless it is a scenario or must be refused."""
    if not isinstance(case, Call) or case.raises:
        return
    values = dict(case.by_key)
    for key, spec in case.by_key.items():
        assert not isinstance(spec, Foreign)
        if isinstance(spec, Buffer):
            whole = backend.alloc_uninit(spec.dtype, count=spec.shift + spec.count)
            values[key] = backend.slice(whole, offset=int(spec.shift), count=spec.count)
    for key, spec in case.by_key.items():
        if isinstance(spec, Within):
            whole = values[spec.argument]
            values[key] = backend.slice(whole, offset=spec.offset, count=whole.length - spec.offset)
    arguments = [values.pop(index) for index in range(len(case.arguments))]
    getattr(backend, case.op)(*arguments, **values)
