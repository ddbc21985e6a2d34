"""Time workloads on a backend, and set each beside what that backend's own copy and gemm achieve."""

import functools
import json
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final, Literal

from xnpy.cli.bench_workloads import Operand, Workload
from xnpy.conformance.origins import Origin, origin
from xnpy.core.backend import Backend
from xnpy.core.definition import takes
from xnpy.core.dtypes import DType
from xnpy.core.errors import HostFallbackWarning, UnsupportedError
from xnpy.core.rules import OPS

_BATCH_SECONDS: Final = 0.02
"""Calls are queued in batches at least this long, so that the wait at the end does not count for much."""

_BATCHES: Final = 5
_SECONDS_PER_WORKLOAD: Final = 0.25
_DEFAULTS_NAMED: Final = 5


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
    whose = _origin(backend, workload)
    try:
        with warnings.catch_warnings(action="ignore", category=HostFallbackWarning):
            operands = [_place(backend, operand) for operand in workload.operands]
            call = functools.partial(getattr(backend, workload.op), *operands, **workload.options)
            return Timing(workload, whose, "timed", _best_seconds(backend, call))
    except UnsupportedError as error:
        return Timing(workload, whose, "unsupported", detail=str(error))
    except Exception as error:
        return Timing(workload, whose, "failed", detail=f"{type(error).__name__}: {error}")


def _origin(backend: Backend[Any], workload: Workload) -> Origin:
    """An override serves only the kinds, formats and plans that its backend declares. The default gets the rest."""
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

    # The first call compiles, and touches fresh pages.
    batch(1)
    deadline, calls = time.perf_counter() + _SECONDS_PER_WORKLOAD, 1
    while (best := batch(calls)) < _BATCH_SECONDS:
        calls *= 4
    for _ in range(_BATCHES - 1):
        if time.perf_counter() < deadline:
            best = min(best, batch(calls))
    return best / calls


@dataclass(frozen=True)
class Bench:
    """The timings of one run. The rates of copy and gemm are None where they were not measured."""

    backend: str
    dtype: DType
    size: int
    timings: Sequence[Timing]
    copy_rate: float | None
    gemm_rate: float | None

    def share_of_copy(self, timing: Timing) -> float | None:
        return timing.bytes_per_second / self.copy_rate if timing.bytes_per_second and self.copy_rate else None

    def slowdown(self, timing: Timing) -> float | None:
        """The time over what the op's bytes take at the copy rate, or its arithmetic at gemm's if that is longer."""
        if not timing.seconds or not self.copy_rate:
            return None
        arithmetic = timing.workload.flops / self.gemm_rate if self.gemm_rate else 0.0
        return timing.seconds / max(timing.workload.bytes / self.copy_rate, arithmetic)

    def _row(self, timing: Timing) -> list[str]:
        def cell(value: float | None, scale: float, form: str) -> str:
            return "" if value is None else form.format(value * scale)

        return [
            timing.workload.id,
            timing.origin if timing.outcome != "unsupported" else "",
            timing.workload.shape,
            cell(timing.seconds, 1e6, "{:,.1f} us") or timing.outcome,
            cell(timing.bytes_per_second, 1e-9, "{:.2f}"),
            cell(self.share_of_copy(timing), 100, "{:.1f}%"),
            cell(timing.flops_per_second, 1e-9, "{:.1f}"),
            cell(self.slowdown(timing), 1, "{:.1f}x"),
        ]

    def _advice(self) -> list[str]:
        defaults = [each for each in self.timings if each.origin != "own" and self.slowdown(each)]
        worst_of_op: dict[str, str] = {}
        for timing in sorted(defaults, key=lambda each: self.slowdown(each) or 0.0, reverse=True):
            worst_of_op.setdefault(timing.workload.op, timing.workload.id)
        ids = list(worst_of_op.values())[:_DEFAULTS_NAMED]
        return [f"The defaults with the most to gain: {', '.join(ids)}."] if ids else []

    def table(self) -> str:
        """Everything, for a terminal."""
        rows = [["op", "origin", "shape", "time", "GB/s", "of copy", "GFLOP/s", "slowdown"]]
        rows += map(self._row, self.timings)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        lines = [
            "  ".join([*map(str.ljust, row[:3], widths), *map(str.rjust, row[3:], widths[3:])]).rstrip() for row in rows
        ]
        copy = f"copy moves {self.copy_rate / 1e9:.1f} GB/s" if self.copy_rate else "copy does not work"
        title = f"{self.backend}, {self.dtype}, {self.size:,} elements: {copy}"
        legend = "slowdown is the time over that of the op's bytes at the copy rate, or of its arithmetic at gemm's."
        reasons = [f"{each.workload.id} {each.outcome}: {each.detail}" for each in self.timings if each.detail]
        return "\n".join([title, "", *lines, "", legend, *reasons, *self._advice()])

    def to_json(self) -> str:
        """Everything, for a program."""
        results = [
            {
                "id": each.workload.id, "op": each.workload.op, "origin": each.origin, "shape": each.workload.shape,
                "outcome": each.outcome, "detail": each.detail, "seconds": each.seconds, "bytes": each.workload.bytes,
                "flops": each.workload.flops, "share_of_copy": self.share_of_copy(each),
                "slowdown": self.slowdown(each),
            }
            for each in self.timings
        ]  # fmt: skip
        document = {
            "format": 1, "backend": self.backend, "dtype": self.dtype.name, "size": self.size,
            "copy_bytes_per_second": self.copy_rate, "gemm_flops_per_second": self.gemm_rate, "results": results,
        }  # fmt: skip
        return json.dumps(document, indent=1) + "\n"
