"""Calling a function under a recording, and making sure that each later call would do the same."""

import contextlib
import gc
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias

from xnpy.core import diversion
from xnpy.core.capture import kept
from xnpy.core.capture.binding import Binding
from xnpy.core.capture.recording import Recording
from xnpy.core.capture.workers import Workers, refusal
from xnpy.core.dtypes import DType
from xnpy.core.errors import CaptureError, DTypeError, XnpyError, needs
from xnpy.core.layout import dense
from xnpy.tensor.capture.names import Names
from xnpy.tensor.quantized import QuantizedTensor
from xnpy.tensor.tensor import Tensor, allocate, wrap

Builder: TypeAlias = Callable[[Binding], Any]
"""Makes a fresh copy of the function's result after a replay."""


class Trace(NamedTuple):
    recording: Recording
    build_result: Builder
    complaint: CaptureError | None
    """Something that only a first call may do."""


def _builder(result: Any, recording: Recording) -> Builder:
    if isinstance(result, Tensor):
        storage, layout = recording.add_result(result.storage), result.layout
        return lambda binding: wrap(binding.resolve(storage), layout).copy()
    if isinstance(result, QuantizedTensor):
        packed, format = _builder(result.packed, recording), result.format
        return lambda binding: QuantizedTensor(packed(binding), format)
    if type(result) is dict:
        named = {name: _builder(each, recording) for name, each in result.items()}
        return lambda binding: {name: build(binding) for name, build in named.items()}
    if isinstance(result, tuple | list):
        parts, collect = [_builder(each, recording) for each in result], getattr(type(result), "_make", type(result))
        return lambda binding: collect([build(binding) for build in parts])
    if result is None or isinstance(result, int | float | str | DType):
        return lambda binding: result
    needed = "tensors or plain values, alone or in tuples, lists and dicts"
    raise DTypeError(needs("capture", "the function's results", needed, type(result).__name__))


def _trace(
    function: Callable[..., Any], examples: tuple[Tensor[Any], ...], recording: Recording, names: Names
) -> Trace:
    workers, complaint = Workers(recording, names.storages), None

    def call() -> Builder:
        stand_ins = [allocate(x.device, x.dtype, dense(x.shape)) for x in examples]
        for x in stand_ins:
            recording.add_input(x.storage)
        return _builder(function(*stand_ins), recording)

    try:
        build_result = diversion.diverted(recording, call, workers)
        if recording.keeps_anything():
            # Perhaps only a cycle of garbage does.
            gc.collect()
        recording.finish()
        workers.refuse()
        kept.fill(recording)
    except BaseException as error:
        # The function may have cached a table before it failed, and the program will go on to use that.
        recording.finish()
        with contextlib.suppress(XnpyError):
            kept.fill(recording)
        if isinstance(error, Exception) and not isinstance(error, CaptureError):
            workers.refuse()
        raise
    kept.refuse_state(recording)
    if name := names.first_rebound(recording.closed_over):
        complaint = CaptureError(
            f"capture: the function rebinds {name}, and a replay would go on using the old tensor; {kept.STATE_ADVICE}"
        )
    elif line := workers.made_an_operand_at():
        complaint = refusal(line)
    return Trace(recording, build_result, complaint)


def steady_trace(function: Callable[..., Any], examples: tuple[Tensor[Any], ...]) -> Trace:
    """A recording that holds for every call. Only a second call can tell a cached table from state that moves on."""
    recording, names = Recording(), Names(function)
    try:
        first = _trace(function, examples, recording, names)
        if not (recording.kept or first.complaint or names.has_set_a_flag()):
            return first
        second = _trace(function, examples, Recording(), Names(function))
        if second.complaint:
            raise second.complaint
        kept.refuse_change(recording, second.recording, names.storages)
    except BaseException:
        # So that the program can go on without the capture.
        names.restore(recording.closed_over)
        raise
    return second
