"""A queue of work on a device: its launches and waits."""

from __future__ import annotations

import ctypes
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, Final, TypeAlias

from xnpy.backends.cuda import driver
from xnpy.backends.cuda.allocator import Allocator
from xnpy.backends.cuda.arguments import MOST_BYTES, SLOTS
from xnpy.backends.cuda.cublas import Cublas
from xnpy.backends.cuda.cudnn import Cudnn
from xnpy.backends.cuda.device import Device
from xnpy.backends.cuda.dropped import Quarantine
from xnpy.backends.cuda.faults import Faults
from xnpy.backends.cuda.function import Function
from xnpy.backends.cuda.order import LEGACY_STREAM
from xnpy.backends.cuda.pool import Pool
from xnpy.backends.cuda.staging import Staging
from xnpy.core import postponing
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.storage import Storage

_PER_THREAD_STREAM: Final = 2
NON_BLOCKING: Final = 1
_OVERLAP_FROM: Final = 256
"""A kernel of this many blocks may start while the one before it ends. For fewer, the slower launch costs more."""

Grid: TypeAlias = tuple[int, int, int, int, int]
"""The blocks, their width and height, their shared bytes, and the blocks in a cluster.

A cluster of 0 marks a host program's kernel. It must not start early, as it does not wait for the kernel before it.
"""


class _ParameterBlock(threading.local):
    """Every kernel argument takes 8 bytes, but for a last one that is a struct, so one table of pointers serves all."""

    def __init__(self) -> None:
        self.values = ctypes.create_string_buffer(MOST_BYTES)
        self.table = (ctypes.c_void_p * SLOTS)(*(ctypes.addressof(self.values) + 8 * slot for slot in range(SLOTS)))
        self.both = self.values, ctypes.addressof(self.table)


_parameters: Final = _ParameterBlock()


@functools.lru_cache(maxsize=256)
def _configuration(stream: int, grid: Grid, starts_early: bool) -> Any:
    (blocks, width, height, shared, cluster), api, attributes = grid, driver.module("bindings.driver"), []
    if cluster > 1:
        attributes.append(each := api.CUlaunchAttribute())
        each.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        each.value.clusterDim.x, each.value.clusterDim.y, each.value.clusterDim.z = cluster, 1, 1
    if starts_early:
        attributes.append(each := api.CUlaunchAttribute())
        each.id = api.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        each.value.programmaticStreamSerializationAllowed = 1
    result = api.CUlaunchConfig()
    result.gridDimX, result.gridDimY, result.gridDimZ = blocks, 1, 1
    result.blockDimX, result.blockDimY, result.blockDimZ = width, height, 1
    result.sharedMemBytes, result.hStream = shared, api.CUstream(stream)
    result.attrs, result.numAttrs = attributes, len(attributes)
    return result


class Shared:
    """What the streams of one device have in common."""

    def __init__(self, device: Device) -> None:
        self.pool, self.staging, self.faults = Pool(device), Staging(device), Faults(device)
        self.streams: weakref.WeakValueDictionary[int, Stream] = weakref.WeakValueDictionary()
        self.quarantine: Quarantine[Allocator] = Quarantine(device)
        self.own = Stream(device, self, int(device.call("cuStreamCreate", NON_BLOCKING)))


class Stream(Allocator):
    """A CUDA stream. The driver finds the context from it, so launches make that current only after a failure."""

    def __init__(self, device: Device, shared: Shared, handle: int) -> None:
        super().__init__(device, shared.pool, shared.quarantine, handle)
        self.shared = shared
        self.keepers: list[object] = []
        """The host program's objects that own the handle."""
        self.timers: dict[int, Callable[[Callable[[], None]], None]] = {}
        """For each thread that is in a profile, the function that runs its next launch between two events."""
        self.cublas, self.cudnn, self.staging = Cublas(device, handle), Cudnn(device, handle), shared.staging
        api = driver.module("bindings.driver")
        self._launch, self._launch_ex, self._launch_graph = api.cuLaunchKernel, api.cuLaunchKernelEx, api.cuGraphLaunch

    def fault_address(self) -> int:
        """Where a kernel reports a bad id."""
        return self.shared.faults.address()

    def is_settled(self, storage: Storage) -> bool:
        """Whether the next kernel may read this while earlier ones still run. Only a graph knows what those write."""
        return False

    def _may_postpone(self) -> bool:
        """Whether work may wait in the backlog. Not if the host program has the handle, and may queue its own work."""
        is_private = self.knows_context and not self.may_be_captured
        return postponing.this_thread.endings is not None and is_private and not (self.leaders or self.timers)

    def launch(self, function: Function, arguments: tuple[object, ...], grid: Grid) -> None:
        if function.handle is None or self.backlog:
            if self._may_postpone():
                step = functools.partial(self.launch_with_options, function, arguments, grid, False)
                self.backlog.add(step, function.start_compiling)
                return
            self.backlog.flush()
            function.load()
        if self.timers and (timer := self.timers.pop(threading.get_ident(), None)):
            timer(functools.partial(self.launch, function, arguments, grid))
            return
        stream = self.ready() if self.leaders or self.may_be_captured else self.handle
        values, table = _parameters.both
        blocks, width, height, shared, cluster = grid
        if cluster > 1 or (blocks >= _OVERLAP_FROM and cluster):
            self.launch_with_options(function, arguments, grid, self.device.can_overlap and blocks >= _OVERLAP_FROM)
            return
        function.pack_into(values, 0, *arguments)
        handle, quick = function.handle, self.knows_context and not self._process.forked
        if not quick or self._launch(handle, blocks, 1, 1, width, height, 1, shared, stream, table, 0)[0]:
            self.device.call("cuLaunchKernel", handle, blocks, 1, 1, width, height, 1, shared, stream, table, 0)

    def launch_with_options(
        self, function: Function, arguments: tuple[object, ...], grid: Grid, starts_early: bool
    ) -> None:
        handle, (values, table) = function.load() if function.handle is None else function.handle, _parameters.both
        function.pack_into(values, 0, *arguments)
        configuration = _configuration(self.number, grid, starts_early)
        if not self.knows_context or self._process.forked or self._launch_ex(configuration, handle, table, 0)[0]:
            self.device.call("cuLaunchKernelEx", configuration, handle, table, 0)

    def launch_graph(self, graph: Any) -> None:
        handle = self.ready()
        if not self.knows_context or self._process.forked or self._launch_graph(graph, handle)[0]:
            self.device.call("cuGraphLaunch", graph, handle)

    def submit(self, call: Callable[..., None], *arguments: object) -> None:
        """Queue the work of a library that holds this stream's handle."""
        if self.backlog and self._may_postpone():
            self.backlog.add(functools.partial(call, *arguments))
            return
        self.ready()
        if self.timers and (timer := self.timers.pop(threading.get_ident(), None)):
            self.cublas.open_for(call)
            timer(functools.partial(call, *arguments))
        else:
            call(*arguments)

    def synchronize(self) -> None:
        self.settle(self.pool.cache_limit)
        self.shared.faults.raise_pending()


_of_device: Final[dict[Device, Shared]] = {}
_creating: Final = threading.RLock()


def stream_for(device: Device, handle: int | None, keeper: object) -> Stream:
    """The stream that the backends on a device share, or the one for a handle that the host program gave."""
    with _creating, device.current():
        shared = _of_device.get(device) or _of_device.setdefault(device, Shared(device))
        if handle is None or handle == int(shared.own.handle):
            return shared.own
        if handle == _PER_THREAD_STREAM:
            raise ArgumentError(
                needs("CudaBackend", "stream", "one that every thread can use", "the per-thread stream")
            )
        handle = handle or LEGACY_STREAM
        if int(device.call("cuStreamGetCtx", handle)) != int(device.context):
            raise ArgumentError(needs("CudaBackend", "stream", f"in the primary context of {device.name}", "another"))
        stream = shared.streams.get(handle) or shared.streams.setdefault(handle, Stream(device, shared, handle))
        stream.may_be_captured = stream.knows_context
        if not isinstance(keeper, int) and keeper not in stream.keepers:
            stream.keepers.append(keeper)
        return stream
