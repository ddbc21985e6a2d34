"""Tensors that a function makes and keeps. A table is filled at once; state is refused, as no replay rebinds it."""

import collections
import dataclasses
import math
from collections.abc import Collection, Hashable, Iterable

from xnpy.core.capture.binding import Binding, share_memory
from xnpy.core.capture.calls import Call, Temporary, buffers_in
from xnpy.core.capture.recording import Recording
from xnpy.core.errors import CaptureError
from xnpy.core.storage import Storage, meets_any

STATE_ADVICE = "make the tensor before capturing and write to it in place, or return it"


def _split(recording: Recording) -> tuple[list[Call], dict[Temporary, str]]:
    """The calls that can run now, and the temporaries that depend on an argument or a write, with the line that did."""
    possible, unknown = list[Call](), {each: each.line for each in recording.inputs}
    written_outside: set[Storage] = set()
    for call in recording.calls:
        written_outside.update(each for each in call.written if isinstance(each, Storage))
        if any(
            each in unknown if isinstance(each, Temporary) else meets_any(each, written_outside) for each in call.used
        ):
            unknown |= {each: call.line for each in call.written if isinstance(each, Temporary) and each not in unknown}
        else:
            possible.append(call)
    return possible, unknown


def _calls_behind(wanted: Iterable[Temporary | Storage], calls: list[Call], given: Iterable[Temporary]) -> list[Call]:
    """The calls that the `wanted` buffers depend on, other than through the `given` ones."""
    needed, skipped, chosen = set(wanted), set(given), []
    for call in reversed(calls):
        if any(each in needed and each not in skipped for each in call.written):
            needed.update(call.used)
            chosen.append(call)
    return chosen[::-1]


def fill(recording: Recording) -> None:
    """Give each kept tensor its values. One that has none yet gets NaN or 0, in place of what its memory held."""
    if not recording.kept or not (backend := recording.backend):
        return
    possible, unknown = _split(recording)
    calls = _calls_behind(recording.kept.keys() - unknown.keys(), possible, ())
    others = {each for call in calls for each in call.used if isinstance(each, Temporary)} - recording.kept.keys()
    try:
        Binding(backend, calls, share_memory(backend, others) | recording.kept).run_checked()
    finally:
        for each in recording.kept.keys() & unknown.keys():
            backend.fill(recording.kept[each], value=math.nan if each.dtype.is_float else 0, count=each.count)


def refuse_state(recording: Recording) -> None:
    """Raise if a kept tensor depends on the arguments, or on a tensor that the function has written."""
    unknown = _split(recording)[1] if recording.kept else {}
    for each in reversed(recording.kept):
        if each in recording.inputs:
            raise CaptureError(
                f"capture: the function that is captured at {each.line} keeps one of its arguments, "
                f"which a replay would not do; {STATE_ADVICE}"
            )
        if each in unknown:
            raise CaptureError(
                f"capture: the function keeps the tensor that it makes at {each.line}, which from {unknown[each]} on "
                f"depends on its arguments or its writes; {STATE_ADVICE}"
            )


def refuse_change(first: Recording, second: Recording, named: Collection[Storage]) -> None:
    """Raise unless the second call does what the first did, and only reads what that one kept.

    `named` holds the tensors that the function could reach before its first call.
    """
    for temporary, storage in first.kept.items():
        for call in second.calls:
            if meets_any(storage, (each for each in call.written if isinstance(each, Storage))):
                raise CaptureError(
                    f"capture: the function keeps the tensor that it makes at {temporary.line}, and its next call "
                    f"writes to it at {call.line}; {STATE_ADVICE}"
                )
    if second.kept and any(meets_any(table, second.closed_over) for table in first.kept.values()):
        raise CaptureError(
            f"capture: each call of the function keeps a new tensor, made at {next(iter(second.kept)).line}, and uses "
            f"one that an earlier call kept; {STATE_ADVICE}"
        )
    before, after = _outline(first, named), _outline(second, named)
    if differing := (before - after) + (after - before):
        line = next(iter(differing)).line
        raise CaptureError(f"capture: the function's first and second call differ at {line}; call it once beforehand")


@dataclasses.dataclass(frozen=True)
class _Step:
    op: str
    operands: Hashable
    line: str = dataclasses.field(compare=False)


def _scalars(call: Call) -> str:
    """As text, in which NaN equals itself. A seed is left out, as a draw without one gets another in each call."""
    return repr([each for name, each in call.options.items() if type(each) in (int, float, str) and name != "seed"])


def _outline(recording: Recording, named: Collection[Storage]) -> collections.Counter[_Step]:
    """What a call does besides making tables: each op on its arguments or on named memory, with that memory."""

    def places(buffers: list[Temporary | Storage]) -> Hashable:
        storages = (each for each in buffers if isinstance(each, Storage))
        return tuple((x.space, x.byte_offset) for x in storages if x in named or meets_any(x, named))

    results, constant = buffers_in(*recording.results), set(map(id, _split(recording)[0]))
    calls = _calls_behind([*results, *recording.inputs, *recording.closed_over], recording.calls, recording.kept)
    steps = (
        _Step(call.op.name, (places(call.used), _scalars(call)), call.line)
        for call in calls
        if id(call) not in constant or places(call.used)
    )
    return collections.Counter([*steps, _Step("return", places(results), "what they return")])
