"""Time one workload on a backend."""

import functools
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Final, Literal

from xnpy.cli.bench_workloads import Operand, Workload
from xnpy.conformance.origins import Origin, origin
from xnpy.core.backend import Backend
from xnpy.core.definition import takes
from xnpy.core.errors import HostFallbackWarning, UnsupportedError
from xnpy.core.rules import OPS
from xnpy.core.watching import profile

_BATCH_SECONDS: Final = 0.02
"""Calls are queued in batches at least this long, so that the wait at the end does not count for much."""

_BATCHES: Final = 5
_SECONDS_PER_WORKLOAD: Final = 0.25


@dataclass(frozen=True)
class Timing:
    """The best time of one call, or why there is none."""

    workload: Workload
    origin: Origin
    outcome: Literal["timed", "unsupported", "failed"]
    seconds: float | None = None
    detail: str = ""

    @property
    def bytes_per_second(self) -> float | None:
        return self.workload.bytes / self.seconds if self.seconds else None

    @property
    def flops_per_second(self) -> float | None:
        return self.workload.flops / self.seconds if self.seconds and self.workload.flops else None


def measure(backend: Backend[Any], workload: Workload) -> Timing:
    """Time one workload. An op that raises is a result too, so that a half-written backend can be measured."""
    whose = _declared_origin(backend, workload)
    try:
        with warnings.catch_warnings(action="ignore", category=HostFallbackWarning):
            operands = [_place(backend, operand) for operand in workload.operands]
            call = functools.partial(getattr(backend, workload.op), *operands, **workload.options)
            # The first call compiles, and touches fresh pages. So it is not timed, but shows whose code runs.
            with profile() as first:
                call()
            whose = next((each.origin for each in first.calls if each.op == workload.op), whose)
            return Timing(workload, whose, "timed", _best_seconds(backend, call))
    except UnsupportedError as error:
        return Timing(workload, whose, "unsupported", detail=str(error))
    except Exception as error:
        return Timing(workload, whose, "failed", detail=f"{type(error).__name__}: {error}")


def _declared_origin(backend: Backend[Any], workload: Workload) -> Origin:
    """The origin of a call that raises: an override gets only the kinds, formats and plans that are declared."""
    op, options = OPS[workload.op], workload.options
    is_declared = all(options[name] in getattr(backend, declared) for name, declared in op.declared_in.items())
    if is_declared and (not op.is_declared or takes(backend, op.name, options["plan"])):
        return origin(backend, op.name)
    return "host" if op.runs_on_host else "composed"


def _place(backend: Backend[Any], operand: Operand) -> object:
    if operand.contents == "unset":
        return backend.alloc_uninit(operand.dtype, count=operand.count)
    return operand.array() if operand.on_host else backend.from_numpy(operand.array())


def _best_seconds(backend: Backend[Any], call: Callable[[], object]) -> float:
    def batch(calls: int) -> float:
        started = time.perf_counter()
        for _ in range(calls):
            call()
        backend.synchronize()
        return time.perf_counter() - started

    backend.synchronize()
    deadline, calls = time.perf_counter() + _SECONDS_PER_WORKLOAD, 1
    while (best := batch(calls)) < _BATCH_SECONDS:
        calls *= 4
    for _ in range(_BATCHES - 1):
        if time.perf_counter() < deadline:
            best = min(best, batch(calls))
    return best / calls
