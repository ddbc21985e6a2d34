"""Time each op of a backend beside that backend's own copy rate, to show which default to replace first."""

import argparse
from typing import Final

from xnpy.cli import reports
from xnpy.cli.progress import progress
from xnpy.core import registry
from xnpy.core.dtypes import FLOATS, DType, describe
from xnpy.core.errors import ArgumentError, UnsupportedError, needs
from xnpy.core.scalars import as_int

_DEFAULT_SIZE: Final = 2**22
_COPY, _GEMM = "copy", "gemm/matrix"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "backend", nargs="?", default="cpu", metavar="BACKEND", help="a name or module:Class (default: cpu)"
    )
    parser.add_argument(
        "-k",
        dest="keywords",
        action="append",
        metavar="TEXT",
        help="only the rows whose op contains TEXT, or matches it if it has a *; repeat it to add more",
    )
    floats = [dtype.name for dtype in DType if dtype in FLOATS]
    parser.add_argument("--dtype", choices=floats, default="float32", help="(default: float32)")
    parser.add_argument(
        "--size",
        type=int,
        default=_DEFAULT_SIZE,
        metavar="ELEMENTS",
        help=f"of each op's main operand; raise it until that outgrows the device's cache (default: {_DEFAULT_SIZE})",
    )
    parser.add_argument("--json", metavar="FILE", help="write every result as JSON; - is stdout")


def run(options: argparse.Namespace) -> int:
    from xnpy.cli.bench_report import Bench
    from xnpy.cli.bench_timing import measure
    from xnpy.cli.bench_workloads import SIZE_STEP, workloads
    from xnpy.conformance.keywords import matching

    dtype = DType[options.dtype]
    size = -(-as_int("bench", "--size", options.size, 1, 2**40) // SIZE_STEP) * SIZE_STEP
    known = {workload.id: workload for workload in workloads(dtype, size)}
    chosen: list[str] = []
    for keyword in options.keywords or [""]:
        if not (found := matching(list(known), keyword)):
            raise ArgumentError(needs("bench", "-k", "part of an op's name, such as softmax", repr(keyword)))
        chosen += found
    for_text = reports.prepare("bench", options.json)
    backend = registry.backend(options.backend)
    if dtype not in backend.dtypes:
        offered = describe(FLOATS.intersection(backend.dtypes))
        raise UnsupportedError(needs("bench", f"--dtype on {backend.name}", offered, dtype))
    yardsticks = [_COPY, _GEMM] if any(known[id].flops for id in chosen) else [_COPY]
    ids, timings = dict.fromkeys([*yardsticks, *chosen]), {}
    with progress(len(ids)) as advance:
        for id in ids:
            timings[id] = measure(backend, known[id])
            advance(id)
    shown = [timings[id] for id in known if id in timings]
    gemm_rate = timings[_GEMM].flops_per_second if _GEMM in timings else None
    bench = Bench(options.backend, dtype, size, shown, timings[_COPY].bytes_per_second, gemm_rate)
    print(bench.table(), file=for_text)
    if options.json:
        reports.write(options.json, bench.to_json())
    return int(any(timing.outcome == "failed" for timing in shown))
