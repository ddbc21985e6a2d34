"""The ways in which a program changes a buffer that it has used before."""

import functools
from collections.abc import Callable
from typing import Any, Final, TypeAlias

import numpy as np

from xnpy.conformance.operands import Placed
from xnpy.core import hooks
from xnpy.core.backend import Backend
from xnpy.core.dtypes import Array
from xnpy.core.errors import CaptureError
from xnpy.core.graph.scratch import Scratch
from xnpy.core.layout import Layout
from xnpy.core.storage import Storage

Writer: TypeAlias = Callable[[Backend[Any], Placed, Array], Callable[[], None]]
"""Takes a buffer and new values, and returns a function that writes some or all of the values to the buffer."""


def recorded(backend: Backend[Any], work: Callable[[Backend[Any]], None]) -> Callable[[], None]:
    """A replay from `Backend.capture`, which keeps the memory that the ops allocate, as `xnpy.capture` would."""
    runner, scratch = backend.with_settings_frozen(), Scratch(backend, [])
    try:
        replay = hooks.with_hook(scratch, lambda: runner.capture(work))
    except CaptureError:
        # An op that goes through the host can only be run afresh.
        return functools.partial(work, backend)
    return functools.partial(_replay, replay, (work, scratch))


def _replay(replay: Callable[[], None], kept_alive: object) -> None:
    """A partial of this keeps alive the buffers that the replay uses."""
    replay()


def second_view(backend: Backend[Any], storage: Storage) -> Storage:
    """The storage's memory as another library would hand it back, or a plain view if the backend shares none."""
    view: Storage = backend.slice(storage, offset=0, count=storage.length)
    if backend.dlpack_device is None:
        return view
    address = backend.lend(view, stream=(stream := backend.dlpack_stream))
    loan: Storage = backend.borrow(view.dtype, address=address, count=view.length, keeper=view, stream=stream)
    return loan


def _noting(placed: Placed, values: Array, part: slice, write: Callable[[], None]) -> Callable[[], None]:
    def write_and_note() -> None:
        write()
        placed.values[part] = values[part]

    return write_and_note


def by_upload(backend: Backend[Any], placed: Placed, values: Array) -> Callable[[], None]:
    return _noting(placed, values, slice(None), lambda: backend.upload(placed.storage, values))


def by_copy(backend: Backend[Any], placed: Placed, values: Array) -> Callable[[], None]:
    staged = backend.from_numpy(values)
    return _noting(placed, values, slice(None), lambda: backend.copy(placed.storage, staged, count=values.size))


def _through_the_base(backend: Backend[Any], placed: Placed, values: Array) -> Callable[[], None]:
    layouts = {"dst_layout": Layout(values.shape, None, placed.start), "src_layout": Layout(values.shape)}
    write = functools.partial(backend.copy_strided, placed.whole, backend.from_numpy(values), **layouts)
    return _noting(placed, values, slice(None), write)


def _to_the_middle(backend: Backend[Any], placed: Placed, values: Array) -> Callable[[], None]:
    part = slice(values.size * 3 // 7, values.size * 5 // 7 + 1)
    middle = backend.slice(placed.storage, offset=part.start, count=part.stop - part.start)
    return _noting(placed, values, part, lambda: backend.upload(middle, values[part]))


def _to_one_element(backend: Backend[Any], placed: Placed, values: Array) -> Callable[[], None]:
    """A cache that samples a buffer to see whether it has changed will miss this one."""
    position = min(values.size * 5 // 11 | 1, values.size - 1)
    part, sizes = slice(position, position + 1), {"outer": 1, "dim": values.size, "inner": 1, "id_count": 1}
    operands = backend.from_numpy(values[part]), backend.from_numpy(np.array([position], np.int64))
    return _noting(placed, values, part, lambda: backend.scatter_set(placed.storage, *operands, **sizes))


def _by_replay(backend: Backend[Any], placed: Placed, values: Array) -> Callable[[], None]:
    staged = backend.from_numpy(values)
    replay = recorded(backend, lambda device: device.copy(placed.storage, staged, count=values.size))
    return _noting(placed, values, slice(None), replay)


def _through_a_loan(backend: Backend[Any], placed: Placed, values: Array) -> Callable[[], None]:
    staged, view = backend.from_numpy(values), second_view(backend, placed.storage)
    return _noting(placed, values, slice(None), lambda: backend.to_dtype(view, staged, count=values.size))


WRITERS: Final[dict[str, Writer]] = {
    "an upload": by_upload,
    "a copy": by_copy,
    "a strided copy to the storage that they are slices of": _through_the_base,
    "an upload to a slice in their middle": _to_the_middle,
    "a scatter to one element": _to_one_element,
    "a replay that copies to them": _by_replay,
    "a cast to another storage on their memory": _through_a_loan,
}
