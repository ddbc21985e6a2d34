"""Record a function of tensors once, and replay it without running its Python again."""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar, TypeVarTuple, cast

from xnpy.core import diversion, registry
from xnpy.core.dtypes import ALL, DType
from xnpy.core.errors import ArgumentError, DeviceMismatchError, DTypeError, needs
from xnpy.core.layout import Layout, dense
from xnpy.core.recording import Binding, Piece, Recording
from xnpy.core.rules.checks import strided_target
from xnpy.core.storage import Storage, same_device, spans_meet
from xnpy.tensor import arguments
from xnpy.tensor.quantized import QuantizedTensor
from xnpy.tensor.tensor import Tensor, allocate, flat, wrap, write

Tensors = TypeVarTuple("Tensors")
Result = TypeVar("Result")


class _Result(NamedTuple):
    """A tensor that the function returned."""

    storage: Piece | Storage
    layout: Layout


def _builder(result: Any, note: Callable[[Tensor[Any]], _Result]) -> Callable[[Binding], Any]:
    """A function that makes a fresh copy of `result` after a replay."""
    if isinstance(result, Tensor):
        storage, layout = note(result)
        return lambda binding: wrap(binding.resolve(storage), layout).copy()
    if isinstance(result, QuantizedTensor):
        packed, format = _builder(result.packed, note), result.format
        return lambda binding: QuantizedTensor(packed(binding), format)
    if type(result) is dict:
        named = {name: _builder(each, note) for name, each in result.items()}
        return lambda binding: {name: build(binding) for name, build in named.items()}
    if isinstance(result, tuple | list):
        parts, collect = [_builder(each, note) for each in result], getattr(type(result), "_make", type(result))
        return lambda binding: collect([build(binding) for build in parts])
    if result is None or isinstance(result, int | float | str | DType):
        return lambda binding: result
    needed = "tensors or plain values, alone or in tuples, lists and dicts"
    raise DTypeError(needs("capture", "the function's results", needed, type(result).__name__))


def _meets(x: Tensor[Any], spans: Iterable[tuple[Storage, int, int]]) -> bool:
    return any(spans_meet(x.storage, x.layout.start, x.layout.stop, *span) for span in spans)


class _Captured:
    def __init__(self, function: Callable[..., Any], examples: tuple[Tensor[Any], ...]) -> None:
        self._recording = recording = Recording()
        self._forms = [(x.dtype, dense(x.shape)) for x in examples]
        with diversion.divert(recording):
            self._inputs, self._build = self._record(function, examples)
        recording.finish()
        self._backend = recording.backend or registry.backend("cpu")
        with diversion.divert(None):
            self._binding = recording.bind(self._backend, {})
            storages = map(self._binding.resolve, self._inputs)
            self._staged = list(map(wrap, storages, [layout for _, layout in self._forms]))
            self._replay = self._binding.prepare()
        if not diversion.this_thread.handler:
            self._binding.of_only(recording.calls_for_kept(each.temporary for each in self._inputs)).run_checked()
        self._lock = threading.Lock()
        self._spans = [(each, 0, each.length) for each in recording.closed_over]
        self._written_spans = [span for span in self._spans if recording.closed_over[span[0]]]
        self._foreign = [each for each in recording.closed_over if each.owner is not self._backend]

    def _record(
        self, function: Callable[..., Any], examples: tuple[Tensor[Any], ...]
    ) -> tuple[list[Piece], Callable[[Binding], Any]]:
        note = self._recording.note
        stand_ins = [allocate(x.device, x.dtype, dense(x.shape)) for x in examples]
        build = _builder(function(*stand_ins), lambda x: _Result(note(x.storage, math.inf), x.layout))
        for x in stand_ins:
            note(x.storage, -math.inf)
        return [note(x.storage, math.inf) for x in stand_ins], build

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
            if self._inputs[i].temporary.is_written:
                strided_target(op, self._backend, x.storage, ALL, x.layout)

    def _entangled(self, tensors: tuple[Tensor[Any], ...]) -> list[int]:
        """The arguments that share memory with another operand, of which either is written. A copy would part them."""
        found = []
        for i, x in enumerate(tensors):
            is_written = self._inputs[i].temporary.is_written
            others = [
                (y.storage, y.layout.start, y.layout.stop)
                for j, y in enumerate(tensors)
                if j != i and (is_written or self._inputs[j].temporary.is_written)
            ]
            if _meets(x, others) or _meets(x, self._spans if is_written else self._written_spans):
                found.append(i)
        return found

    def __call__(self, *tensors: Tensor[Any]) -> Any:
        self._check(tensors)
        entangled = self._entangled(tensors)
        if entangled or diversion.this_thread.handler:
            return self._op_by_op(tensors, entangled)
        with self._lock:
            for staged, x in zip(self._staged, tensors, strict=True):
                write(staged, x)
            for storage in self._foreign:
                self._backend.adopt(storage)
            self._replay()
            for piece, staged, x in zip(self._inputs, self._staged, tensors, strict=True):
                if piece.temporary.is_written:
                    write(x, staged)
            return self._build(self._binding)

    def _op_by_op(self, tensors: tuple[Tensor[Any], ...], entangled: list[int]) -> Any:
        """Run the recorded calls on the arguments themselves. Within another capture, this records them again."""
        for i in entangled:
            if not tensors[i].layout.is_contiguous:
                needed = "contiguous to share memory with a tensor that is written (copy() parts them)"
                raise ArgumentError(needs("replay", f"argument {i}", needed, tensors[i].layout))
        given = {piece.temporary: flat(x) for piece, x in zip(self._inputs, tensors, strict=True)}
        binding = self._recording.bind(self._backend, given)
        binding.run_checked()
        for piece, x in zip(self._inputs, tensors, strict=True):
            if piece.temporary.is_written and not x.layout.is_contiguous:
                write(x, wrap(given[piece.temporary], dense(x.shape)))
        return self._build(binding)


def capture(function: Callable[[*Tensors], Result], /, *examples: *Tensors) -> Callable[[*Tensors], Result]:
    """Record the ops that `function` calls, and return a function that replays them on tensors like `examples`.

    Capturing changes no tensor and has no results yet, so a read-back is refused, and Python values are frozen. On
    replay, writes to arguments and to closed-over tensors reach the caller, and the results are fresh tensors.
    """
    if not callable(function):
        raise DTypeError(needs("capture", "function", "callable", type(function).__name__))
    tensors = cast(tuple[Tensor[Any], ...], examples)
    for i, x in enumerate(tensors):
        arguments.tensor("capture", f"example {i}", x)
    return cast(Callable[[*Tensors], Result], _Captured(function, tensors))
