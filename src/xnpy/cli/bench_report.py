"""What `xnpy bench` prints: each timing beside the rates of the backend's own copy and gemm."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final

from xnpy.cli.bench_timing import Timing
from xnpy.conformance.report import aligned
from xnpy.core.dtypes import DType

_DEFAULTS_NAMED: Final = 5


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
        """The op's time over an ideal: its bytes at the copy rate, or its arithmetic at gemm's if that is longer."""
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
        """A row for each timing, then why any op did not run, and the defaults with the most to gain."""
        rows = [["op", "origin", "shape", "time", "GB/s", "of copy", "GFLOP/s", "slowdown"]]
        rows += map(self._row, self.timings)
        copy = f"copy moves {self.copy_rate / 1e9:.1f} GB/s" if self.copy_rate else "copy does not work"
        title = f"{self.backend}, {self.dtype}, {self.size:,} elements: {copy}"
        legend = "slowdown is the time over that of the op's bytes at the copy rate, or of its arithmetic at gemm's."
        reasons = [f"{each.workload.id} {each.outcome}: {each.detail}" for each in self.timings if each.detail]
        return "\n".join([title, "", *aligned(rows, left=3), "", legend, *reasons, *self._advice()])

    def to_json(self) -> str:
        """The rates and every timing, as a JSON document."""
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
