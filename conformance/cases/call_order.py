"""Stories in which other work surrounds a call: later writes, other threads, and a capture with its replays."""

import dataclasses
import functools
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final

import numpy as np

from xnpy.conformance.case import Call, Case, require, scenario, story
from xnpy.conformance.cases.stories import (
    WITH_A_WEIGHT,
    how_often,
    in_turn,
    inputs_of,
    is_sampled,
    new_inputs,
    repeats_for,
)
from xnpy.conformance.cases.writers import by_copy, by_upload, recorded
from xnpy.conformance.data import Random
from xnpy.conformance.operands import Operands, draw, poison, require_close
from xnpy.conformance.origins import origin
from xnpy.conformance.tolerance import Expected
from xnpy.core.backend import Backend
from xnpy.core.dtypes import DType, float32
from xnpy.core.kinds import PRIMITIVE_UNARY_KINDS, UnaryKind
from xnpy.core.storage import Storage

_THREADS: Final = 3
_CALLS_ON_A_THREAD: Final = 12
_MOST_REPLAYS: Final = 260
_MANY_CAPTURES: Final = 300
_MANY_OPS: Final = 4200
_ACTIVATIONS: Final[tuple[UnaryKind, ...]] = ("tanh", "relu", "silu", "gelu_erf")
_WORTH_FUSING: Final = (*WITH_A_WEIGHT, "binary", "broadcast_binary", "scale_add", "rms_norm", "layer_norm")


def _overwritten(backend: Backend[Any], case: Call, random: Random) -> None:
    """Right after the call, and with no wait between, its sources are written to, and then its destinations."""
    operands = Operands(backend, case, draw(case, random))
    sources = [key for key in inputs_of(case) if key not in range(case.writes)]
    for way, writer in (("a copy", by_copy), ("an upload", by_upload)) if sources else ():
        call_and_write = functools.partial(in_turn, operands.call, new_inputs(operands, random, writer, sources))
        operands.check(f"with {way} to the sources right after the call", call_and_write)
    destinations = [operands.placed[index] for index in range(case.writes)]
    writes = [by_copy(backend, each, poison(each.whole.dtype, each.values.size, turn=1)) for each in destinations]
    in_turn(operands.call, *writes)
    operands.check_untouched("the call wrote after a later copy to its destination")


def _on_threads(backend: Backend[Any], case: Call, random: Random) -> None:
    """Several threads make the call at once, with one set of sizes, each on its own buffers and values."""
    everyone = [Operands(backend, case, draw(case, random), is_bare=True) for _ in range(_THREADS)]
    start, calls = threading.Barrier(_THREADS), how_often(backend, case, _CALLS_ON_A_THREAD)

    @np.errstate(all="ignore")
    def work(operands: Operands, expected: tuple[Expected, ...]) -> None:
        destinations, judged = [operands.placed[index] for index in range(case.writes)], set[bytes]()
        start.wait()
        for _ in range(calls):
            for placed in destinations:
                backend.upload(placed.whole, placed.known)
            operands.call()
            for placed, wanted in zip(destinations, expected, strict=True):
                if (got := backend.to_numpy(placed.storage)).tobytes() not in judged:
                    require_close(got, wanted, placed.storage.dtype, "beside other threads: ")
                    judged.add(got.tobytes())

    interval = sys.getswitchinterval()
    try:
        # Or a thread would finish all its calls before another got its turn.
        sys.setswitchinterval(1e-5)
        with ThreadPoolExecutor(_THREADS) as threads:
            list(threads.map(work, everyone, [each.expected() for each in everyone]))
    finally:
        sys.setswitchinterval(interval)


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
        # A replay that uses memory which it no longer holds is likely to meet these.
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


def cases(typical: Sequence[Call], ordinary: Sequence[Case]) -> Iterator[Case]:
    for case in typical:
        yield story(_replayed, case, 4, min(repeats_for(case), _MOST_REPLAYS))
        if case.size < 200_000:
            yield story(_overwritten, case)
            yield from [story(_on_threads, case)] * (case.dtype is float32)
            if case.op in _WORTH_FUSING and case.dtype is float32:
                yield dataclasses.replace(story(_replayed_with_a_reader, case), unary_kinds=PRIMITIVE_UNARY_KINDS)
    yield from (story(_replayed, case, 2) for case in ordinary if isinstance(case, Call) and is_sampled(case))
    yield from (scenario("capture", float32, each) for each in (_many_replays_stay_alive, _long_replay_is_whole))
