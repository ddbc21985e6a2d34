"""Stories in which a call is captured, alone or with others, and replayed."""

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Final

import numpy as np

from xnpy.conformance.case import Call, Case, require, scenario, story
from xnpy.conformance.cases.choices import main_dtype
from xnpy.conformance.cases.stories import WITH_A_WEIGHT, in_turn, is_quick, is_sampled, new_inputs, repeats_for
from xnpy.conformance.cases.typical import Typical
from xnpy.conformance.cases.writers import by_copy, by_upload, recorded
from xnpy.conformance.data import Random
from xnpy.conformance.operands import Operands, draw, poison
from xnpy.conformance.origins import origin
from xnpy.core.backend import Backend
from xnpy.core.dtypes import DType, float32
from xnpy.core.kinds import PRIMITIVE_UNARY_KINDS, UnaryKind
from xnpy.core.storage import Storage

_MOST_REPLAYS: Final = 260
_MANY_CAPTURES: Final = 300
_MANY_OPS: Final = 4200
_ACTIVATIONS: Final[tuple[UnaryKind, ...]] = ("tanh", "relu", "silu", "gelu_erf")
_WORTH_FUSING: Final = (*WITH_A_WEIGHT, "binary", "broadcast_binary", "scale_add", "rms_norm", "layer_norm")
_KEEP_SOME_OF_DST: Final = (
    "copy", "copy2d", "copy_strided", "assemble", "scatter_set", "scatter_add", "index_add", "scatter_strided",
    "bin_assign",
)  # fmt: skip


def _replayed(backend: Backend[Any], case: Call, random: Random, replays: int, unchanged: int = 0) -> None:
    """The call is captured. Before each replay every input changes, positions too, and other calls are made."""
    ours, other = (Operands(backend, case, draw(case, random), turn) for turn in (0, 1))
    replay, other_replay = recorded(backend, ours.call), recorded(backend, other.call)
    ours.check_untouched("capturing wrote to a buffer")
    for number in range(1, replays + 1):
        when = f"in replay {number}"
        if number == replays - 1 and unchanged and origin(backend, "capture") == "own":
            for _ in range(unchanged):
                replay()
            ours.read_back()
            when += f", after {unchanged} more on unchanged inputs"
        for key in range(case.writes):
            placed = ours.placed[key]
            by_upload(backend, placed, poison(placed.whole.dtype, placed.values.size))()
        new_inputs(ours, random, (by_copy, by_upload)[number % 2])()
        if number % 2:
            other_replay()
        else:
            other.call()
            backend.release_memory()
        # If the replay writes to memory that it no longer holds, these new buffers are likely to lie there.
        litter = Operands(backend, case, dict.fromkeys(ours.placed))
        ours.check(when, replay)
        litter.check_untouched(f"replay {number} wrote to memory that was allocated after the capture")


def _replayed_with_a_reader(backend: Backend[Any], case: Call, random: Random) -> None:
    """A capture holds the call, and then an op that reads its result. Fused or not, that result must be written."""
    operands = Operands(backend, case, draw(case, random), is_bare=True)
    result, count = operands.arguments[0], operands.expected()[0].values.size
    final, other = (backend.cst(case.dtype, value=1, count=count) for _ in range(2))

    def work(kind: UnaryKind | None, device: Backend[Any]) -> None:
        operands.call(device)
        if kind:
            device.unary(final, result, kind=kind, count=count)
        else:
            device.binary(final, result, other, kind="add", count=count)

    for kind in (*_ACTIVATIONS, None):
        replay = recorded(backend, functools.partial(work, kind))
        new_inputs(operands, random, by_upload)()
        operands.check(f"in a replay with {kind or 'add'} after it", replay)


def _replayed_with_other_options(
    backend: Backend[Any], case: Call, random: Random, variants: Sequence[Mapping[str, Any]]
) -> None:
    """Several captures are alive that have the same op on the same buffers, and differ only in its options."""
    operands, settings = Operands(backend, case, draw(case, random)), (case.options, *variants)
    replays = [recorded(backend, functools.partial(operands.call, options=options)) for options in settings]
    for number, (options, replay) in enumerate(zip(settings, replays, strict=True), 1):
        operands.check(f"in a replay of capture {number}", replay, options)


def _after_zeros(backend: Backend[Any], case: Call, random: Random) -> None:
    """dst is filled with zeros right before the call, which may leave some or add to them. Then both are captured."""
    operands = Operands(backend, case, draw(case, random))
    dst = operands.placed[0]

    def work(device: Backend[Any]) -> None:
        device.fill(dst.storage, value=0, count=dst.values.size)
        operands.call(device)

    for when, run in (("after a fill", functools.partial(work, backend)), ("in a replay", recorded(backend, work))):
        backend.upload(dst.storage, poison(dst.whole.dtype, dst.values.size))
        dst.values[:] = 0
        operands.check(when, run)


def _many_replays_stay_alive(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """A server keeps a capture for each of hundreds of shapes."""
    totals = backend.cst(dtype, value=0, count=_MANY_CAPTURES)
    cells = [backend.slice(totals, offset=i, count=1) for i in range(_MANY_CAPTURES)]
    replays = [recorded(backend, functools.partial(_count_up, cell, i, 1)) for i, cell in enumerate(cells)]
    in_turn(*replays, *reversed(replays))
    require(np.array_equal(backend.to_numpy(totals), 2 * np.arange(_MANY_CAPTURES)), "a replay did another's work")


def _long_replay_is_whole(backend: Backend[Any], dtype: DType, random: Random) -> None:
    """A deep model's step has thousands of ops."""
    total = backend.cst(dtype, value=0, count=1)
    replay = recorded(backend, functools.partial(_count_up, total, 1, _MANY_OPS))
    in_turn(replay, replay)
    got = backend.to_numpy(total)[0]
    require(got == 2 * _MANY_OPS, f"two replays of {_MANY_OPS} ops ran {got:g}")


def _count_up(total: Storage, step: int, times: int, device: Backend[Any]) -> None:
    for _ in range(times):
        device.scale_add(total, total, scale=1, add=step, count=1)


def cases(typical: Sequence[Typical], ordinary: Sequence[Case]) -> Iterator[Case]:
    for case, variants in typical:
        yield story(_replayed, case, 4, min(repeats_for(case), _MOST_REPLAYS))
        if case.dtype is main_dtype(case.op) and is_quick(case):
            yield from [story(_replayed_with_other_options, case, variants)] * bool(variants)
            yield from [story(_after_zeros, case)] * (case.op in _KEEP_SOME_OF_DST)
            if case.op in _WORTH_FUSING:
                yield dataclasses.replace(story(_replayed_with_a_reader, case), unary_kinds=PRIMITIVE_UNARY_KINDS)
    for other in ordinary:
        if isinstance(other, Call) and is_sampled(other):
            yield story(_replayed, other, 2)
            yield from [story(_after_zeros, other)] * (other.op in _KEEP_SOME_OF_DST)
    yield from (scenario("capture", float32, each) for each in (_many_replays_stay_alive, _long_replay_is_whole))
