"""Running a recording on the caller's tensors."""

import os
import threading
from collections.abc import Iterable
from typing import Any

from xnpy.core import diversion, registry
from xnpy.core.capture.binding import Binding, share_memory
from xnpy.core.capture.calls import Piece, Temporary
from xnpy.core.capture.recording import current_recording
from xnpy.core.dtypes import ALL
from xnpy.core.errors import ArgumentError, DeviceMismatchError, DTypeError, needs
from xnpy.core.layout import dense
from xnpy.core.rules.checks import strided_target
from xnpy.core.storage import Storage, same_device, spans_meet
from xnpy.tensor import arguments
from xnpy.tensor.capture.tracing import Trace
from xnpy.tensor.tensor import Tensor, flat, wrap, write


def _meets(x: Tensor[Any], spans: Iterable[tuple[Storage, int, int]]) -> bool:
    return any(spans_meet(x.storage, x.layout.start, x.layout.stop, *span) for span in spans)


class Replay:
    def __init__(self, trace: Trace, examples: tuple[Tensor[Any], ...]) -> None:
        self._recording, self._build_result = trace.recording, trace.build_result
        self._backend = self._recording.backend or registry.backend("cpu")
        self._inputs, self._forms = list(self._recording.inputs), [(x.dtype, dense(x.shape)) for x in examples]
        diversion.diverted(None, self._prepare)
        self._locks: dict[int, threading.Lock] = {}
        """One for each process, as a fork inherits a held lock without the thread that would release it."""
        closed_over = self._recording.closed_over
        self._spans = [(each, 0, each.length) for each in closed_over]
        self._written_spans = [span for span in self._spans if closed_over[span[0]]]
        self._foreign = [each for each in closed_over if each.owner is not self._backend]

    def _prepare(self) -> None:
        self._binding = self._bind({})
        storages = (self._binding.resolve(Piece(each, 0, each.count)) for each in self._inputs)
        self._staged = list(map(wrap, storages, [layout for _, layout in self._forms]))
        self._replay = self._binding.prepare()

    def _bind(self, given: dict[Temporary, Storage]) -> Binding:
        buffers = self._recording.kept | given
        others = (each for each in self._recording.temporaries if each not in buffers)
        return Binding(self._backend, self._recording.calls, buffers | share_memory(self._backend, others))

    def _check(self, tensors: tuple[Tensor[Any], ...]) -> None:
        op = "replay"
        if len(tensors) != len(self._forms):
            raise DTypeError(needs(op, "the arguments", f"{len(self._forms)} in number, as captured", len(tensors)))
        for i, (x, (dtype, layout)) in enumerate(zip(tensors, self._forms, strict=True)):
            name = f"argument {i}"
            arguments.tensor(op, name, x)
            if not same_device(x.device, self._backend):
                raise DeviceMismatchError(needs(op, name, f"on {self._backend.name}, as captured", x.device.name))
            if x.dtype is not dtype:
                raise DTypeError(needs(op, name, f"{dtype}, as captured", x.dtype))
            if x.shape != layout.shape:
                raise ArgumentError(needs(op, name, f"of shape {layout.shape}, as captured", x.shape))
            for line, shape in (
                () if x.layout.is_contiguous else self._recording.strides_matter.get(self._inputs[i], ())
            ):
                if shape is None or x.layout.reshape(shape) is None:
                    raise ArgumentError(needs(op, name, f"contiguous, as its strides matter at {line}", x.layout))
            if self._inputs[i].writes:
                strided_target(op, self._backend, x.storage, ALL, x.layout)

    def _entangled(self, tensors: tuple[Tensor[Any], ...]) -> list[int]:
        """The arguments that share memory with another operand, of which either is written. A copy would part them."""
        found = []
        for i, x in enumerate(tensors):
            is_written = self._inputs[i].writes
            others = [
                (y.storage, y.layout.start, y.layout.stop)
                for j, y in enumerate(tensors)
                if j != i and (is_written or self._inputs[j].writes)
            ]
            if _meets(x, others) or _meets(x, self._spans if is_written else self._written_spans):
                found.append(i)
        return found

    def __call__(self, *tensors: Tensor[Any]) -> Any:
        self._check(tensors)
        entangled = self._entangled(tensors)
        if entangled or diversion.this_thread.handler:
            return self._op_by_op(tensors, entangled)
        with self._locks.get(process := os.getpid()) or self._locks.setdefault(process, threading.Lock()):
            for staged, x in zip(self._staged, tensors, strict=True):
                write(staged, x)
            for storage in self._foreign:
                self._backend.adopt(storage)
            self._replay()
            for temporary, staged, x in zip(self._inputs, self._staged, tensors, strict=True):
                if temporary.writes:
                    write(x, staged)
            return self._build_result(self._binding)

    def _op_by_op(self, tensors: tuple[Tensor[Any], ...], entangled: list[int]) -> Any:
        """Run the recorded calls on the arguments themselves. Within another capture, this records them again."""
        for i in entangled:
            if not tensors[i].layout.is_contiguous:
                needed = "contiguous to share memory with a tensor that is written (copy() parts them)"
                raise ArgumentError(needs("replay", f"argument {i}", needed, tensors[i].layout))
        outer, pairs = current_recording(), list(zip(self._inputs, tensors, strict=True))
        for temporary, x in pairs:
            if outer and temporary in self._recording.strides_matter:
                outer.note_use_of_strides(x.storage)
        given = {temporary: flat(x) for temporary, x in pairs}
        binding = self._bind(given)
        if entangled and not outer:
            binding.check()
        binding.run_checked()
        for temporary, x in pairs:
            if temporary.writes and not x.layout.is_contiguous:
                write(x, wrap(given[temporary], dense(x.shape)))
        return self._build_result(binding)
