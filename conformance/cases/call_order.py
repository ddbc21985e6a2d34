"""Stories in which other work surrounds a call: later writes, and other threads."""

import functools
import sys
import threading
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final

import numpy as np

from xnpy.conformance.case import Call, Case, story
from xnpy.conformance.cases.choices import main_dtype
from xnpy.conformance.cases.stories import how_often, in_turn, inputs_of, is_quick, new_inputs
from xnpy.conformance.cases.writers import by_copy, by_upload
from xnpy.conformance.data import Random
from xnpy.conformance.operands import Operands, draw, poison, require_close
from xnpy.conformance.tolerance import Expected
from xnpy.core.backend import Backend

_THREADS: Final = 3
_CALLS_ON_A_THREAD: Final = 12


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
        # Switch often, or a thread would finish all its calls before another got its turn.
        sys.setswitchinterval(1e-5)
        with ThreadPoolExecutor(_THREADS) as threads:
            list(threads.map(work, everyone, [each.expected() for each in everyone]))
    finally:
        sys.setswitchinterval(interval)


def cases(typical: Sequence[Call]) -> Iterator[Case]:
    for case in typical:
        if is_quick(case):
            yield story(_overwritten, case)
            yield from [story(_on_threads, case)] * (case.dtype is main_dtype(case.op))
