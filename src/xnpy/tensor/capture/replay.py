"""Matching the caller's tensors to a recording."""

import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any, Final

from xnpy.core.bystanders import watchers
from xnpy.core.definition import method_of
from xnpy.core.dtypes import ALL
from xnpy.core.errors import ArgumentError, DeviceMismatchError, DTypeError, needs
from xnpy.core.hooks import this_thread
from xnpy.core.layout import dense
from xnpy.core.rules.checks import strided_target
from xnpy.core.spans import span_of
from xnpy.core.storage import Storage, same_device
from xnpy.tensor import arguments
from xnpy.tensor.capture.recording import Recording, own_layout
from xnpy.tensor.capture.variant import Variant
from xnpy.tensor.tensor import Tensor, flat, wrap, write


def _from_lowest_element(x: Tensor[Any]) -> Storage:
    start, stop = x.layout.start, x.layout.stop
    storage: Storage = x.device.slice(x.storage, offset=start, count=stop - start) if start else x.storage
    return storage


class Replay:
    """What `capture` returns."""

    def __init__(self, recordings: list[Recording]) -> None:
        self._backend = recordings[0].graph.backend
        self._dtypes = [value.buffer.dtype for value in recordings[0].graph.inputs]
        runner = self._backend.with_settings_frozen()
        self._variants = [Variant(recording, runner) for recording in recordings]
        self._usual, self._dense = self._variants[0], self._variants[-1]
        """For arguments with the examples' strides, and for dense ones. With dense examples, the two are one."""
        _ = self._usual.schedule  # built now, so that the first replay is as quick as the others
        self._slice = method_of(type(self._backend), "slice").run
        self._lock = threading.Lock()
        _replays.add(self)

    def __call__(self, *tensors: Tensor[Any]) -> Any:
        # The usual case is written out here, as Python's time counts for a short function: arguments that a variant
        # takes as they are. Anything else, a mistake included, is left to `_replay`.
        if len(tensors) != len(self._dtypes) or this_thread.hook or watchers:
            return self._replay(tensors)
        backend = self._backend
        for variant in self._variants:
            storages: list[Storage] = []
            spans = []
            for x in tensors:
                dtype, layout, is_written = variant.forms[len(storages)]
                if type(x) is not Tensor:
                    break
                storage, given = x.storage, x.layout
                if storage.dtype is not dtype or storage.owner is not backend or (is_written and storage.readonly):
                    break
                if given is not layout:
                    if given.shape != layout.shape or given.strides != layout.strides:
                        break
                    if given.start:
                        storage = self._slice(backend, storage, offset=given.start, count=layout.stop)
                storages.append(storage)
                if variant.may_entangle:
                    spans.append(span_of(storage, 0, layout.stop))
            else:
                if spans and variant.entangled(spans):
                    break
                if (schedule := variant.schedule).writes_only_results:
                    return variant.build_result(schedule.run(*storages))
                with self._lock:
                    return variant.build_result(schedule.run(*storages))
        return self._replay(tensors)

    def outside_storages(self) -> list[Storage]:
        """The memory that it uses besides its arguments. A compiled function that calls it has to know that."""
        return [storage for variant in self._variants for storage in variant.outside]

    def _replay(self, tensors: Sequence[Tensor[Any]]) -> Any:
        self._check(tensors)
        with self._lock:
            return self._run_on_any_layouts(tensors)

    def _run_on_any_layouts(self, tensors: Sequence[Tensor[Any]]) -> Any:
        is_usual = self._usual is not self._dense and list(map(own_layout, tensors)) == self._usual.layouts
        variant = self._usual if is_usual else self._dense
        for x, is_written in zip(tensors, variant.is_written, strict=True):
            if is_written:
                strided_target("replay", self._backend, x.storage, ALL, x.layout)
        spans = [span_of(x.storage, x.layout.start, x.layout.stop) for x in tensors if variant.may_entangle]
        entangled = variant.entangled(spans)
        if is_usual:
            return variant.run(list(map(_from_lowest_element, tensors)), entangled)
        strided = [i for i, x in enumerate(tensors) if not x.layout.is_contiguous]
        for i in strided:
            self._check_copy(i, tensors[i], is_entangled=i in entangled)
        storages = list(map(flat, tensors))
        result = variant.run(storages, entangled)
        for i in strided:
            if variant.is_written[i]:
                write(tensors[i], wrap(storages[i], dense(tensors[i].shape)))
        return result

    def _check(self, tensors: Sequence[Tensor[Any]]) -> None:
        op = "replay"
        if len(tensors) != len(self._dtypes):
            raise DTypeError(needs(op, "the arguments", f"{len(self._dtypes)} in number, as captured", len(tensors)))
        for i, (x, dtype, layout) in enumerate(zip(tensors, self._dtypes, self._dense.layouts, strict=True)):
            name = f"argument {i}"
            arguments.tensor(op, name, x)
            if x.storage.owner is not self._backend:
                if not same_device(x.device, self._backend):
                    raise DeviceMismatchError(needs(op, name, f"on {self._backend.name}, as captured", x.device.name))
                self._backend.adopt(x.storage)
            if x.storage.dtype is not dtype:
                raise DTypeError(needs(op, name, f"{dtype}, as captured", x.dtype))
            if x.layout.shape != layout.shape:
                raise ArgumentError(needs(op, name, f"of shape {layout.shape}, as captured", x.shape))

    def _check_copy(self, i: int, x: Tensor[Any], *, is_entangled: bool) -> None:
        """Refuse a strided argument that a dense copy cannot stand in for."""
        for line, shape in self._dense.strides_matter[i]:
            if shape is None or x.layout.reshape(shape) is None:
                raise ArgumentError(
                    needs("replay", f"argument {i}", f"contiguous, as its strides matter at {line}", x.layout)
                )
        if is_entangled:
            needed = "contiguous to share memory with a tensor that is written (copy() parts them)"
            raise ArgumentError(needs("replay", f"argument {i}", needed, x.layout))


_replays: Final[weakref.WeakSet[Replay]] = weakref.WeakSet()


def _renew_locks() -> None:
    """A forked child inherits a held lock without the thread that would release it."""
    for replay in _replays:
        replay._lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_locks)
