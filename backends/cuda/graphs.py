"""Capture as a CUDA graph.

The launches are first written down, which compiles and loads whatever they need. Only then are they issued to a
capturing stream, so that the capture itself is brief and holds nothing that could spoil it.
"""

import contextlib
import copy
import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any, Final, TypeVar

from xnpy.backends.cuda import driver
from xnpy.backends.cuda.device import Device
from xnpy.backends.cuda.faults import FAULT_FIELDS
from xnpy.backends.cuda.function import Function
from xnpy.backends.cuda.launch import Template, grid_of
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.cuda.stream import NON_BLOCKING, Grid, Stream
from xnpy.core import hooks
from xnpy.core.dtypes import int64
from xnpy.core.errors import DriverError
from xnpy.core.hooks import Call
from xnpy.core.spans import Region, span_of
from xnpy.core.storage import Storage

Ops = TypeVar("Ops", bound=CudaOps)

_FORWARD_FAULT: Final = Template("faults.cu", "forward_fault", [("Fault",)])

_sides: Final[weakref.WeakKeyDictionary[Stream, Stream]] = weakref.WeakKeyDictionary()
_capturing: Final = threading.RLock()


def _destroy(device: Device, function: str, handle: object) -> None:
    with contextlib.suppress(DriverError):
        device.call(function, handle)


def _side_of(stream: Stream) -> Stream:
    """The stream that captures graphs for another. Those graphs run in turn, so they share its cuBLAS workspace."""
    with _capturing:
        if stream not in _sides:
            handle = int(stream.device.call("cuStreamCreate", NON_BLOCKING))
            _sides[stream] = side = Stream(stream.device, stream.shared, handle)
            weakref.finalize(side, _destroy, stream.device, "cuStreamDestroy", handle).atexit = False
        return _sides[stream]


class RecordingStream(Stream):
    def __init__(self, backend: CudaOps) -> None:
        self._backend, self.side = backend, _side_of(backend._stream)
        super().__init__(self.side.device, self.side.shared, self.side.number)
        self.cublas, self.cudnn = self.side.cublas, self.side.cudnn
        self.steps: list[Callable[[], None]] = []
        self.functions: set[Function] = set()
        """The kernels in use. They are loaded only after the recording, so that they compile side by side."""
        self.fault: CudaStorage | None = None
        self._may_overlap, self._outer_hook = False, hooks.current_hook()
        self._written = Region()

    def watch(self, call: Call) -> Any:
        """A hook that notes what the ops write, their scratch included."""
        for storage in call.arguments[: call.writes]:
            self._written.add(span_of(storage))
        result = self._outer_hook(call)
        if isinstance(result, CudaStorage):
            self._written.add(span_of(result))
        return result

    def is_settled(self, storage: Storage) -> bool:
        return not self._written.meets(span_of(storage))

    def fault_address(self) -> int:
        if self.fault is None:
            self.fault = hooks.with_hook(Call.run, lambda: self._backend.cst(int64, value=0, count=FAULT_FIELDS))
        return self.fault.byte_offset

    def _starts_early(self, grid: Grid) -> bool:
        follows_a_kernel, self._may_overlap = self._may_overlap, grid[-1] > 0
        return self.device.can_overlap and follows_a_kernel and self._may_overlap

    def launch(self, function: Function, arguments: tuple[object, ...], grid: Grid) -> None:
        function.start_compiling()
        self.functions.add(function)
        starts_early = self._starts_early(grid)
        self.steps.append(functools.partial(self.side.launch_with_options, function, arguments, grid, starts_early))

    def submit(self, call: Callable[..., None], *arguments: object) -> None:
        self.cublas.open_for(call)
        self.steps.append(functools.partial(call, *arguments))
        # Only a kernel can be overlapped. cuBLASLt's products end in one, but other libraries' work may not.
        self._may_overlap = call == self.cublas.with_workspace


def _instantiate(stream: Stream, steps: list[Callable[[], None]]) -> Any:
    device, end_capture = stream.device, driver.module("bindings.driver").cuStreamEndCapture
    with _capturing, device.current():
        try:
            # Relaxed, so that other threads may go on allocating.
            driver.call("cuStreamBeginCapture", stream.handle, device.relaxed)
            for step in steps:
                step()
        finally:
            # Not through `driver.call`, in whose Python a Ctrl-C could leave the stream capturing.
            status, graph = end_capture(stream.handle)
        if status:
            raise driver.error_for("cuStreamEndCapture", status)
        try:
            return driver.call("cuGraphInstantiate", graph, 0)
        finally:
            driver.call("cuGraphDestroy", graph)


class _Graph:
    def __init__(self, stream: Stream, recorded: RecordingStream) -> None:
        # The steps hold the libraries' plans and workspaces.
        self._stream, self._recorded = stream, recorded
        self._handle = _instantiate(recorded.side, recorded.steps)
        weakref.finalize(self, _destroy, stream.device, "cuGraphExecDestroy", self._handle).atexit = False

    def __call__(self) -> None:
        stream, fault = self._stream, self._recorded.fault
        stream.launch_graph(self._handle)
        if fault:
            _FORWARD_FAULT.launch(stream, ("Fault",), grid_of(1, 1), dst=stream.fault_address(), src=fault.byte_offset)


def capture(backend: Ops, work: Callable[[Ops], None]) -> Callable[[], None]:
    twin = copy.copy(backend)
    twin._stream = recorded = RecordingStream(backend)
    hooks.with_hook(recorded.watch, lambda: work(twin))
    for function in recorded.functions:
        function.load()
    return _Graph(backend._stream, recorded) if recorded.steps else lambda: None
