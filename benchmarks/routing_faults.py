"""Plant small faults in the cpu backend's routing code, one at a time, and count those that conformance catches.

python benchmarks/routing_faults.py --faults 400 --seed 1

One run of the suite first finds the cases in which each fault would change a value. A forked child then runs those with
the fault planted, until one fails. A crash or a hang counts as caught, and an access outside the kernels' scratch
memory is made a crash. Many survivors change only the speed, so read them: one that can make a valid call go wrong
needs a case.
"""

import argparse
import collections
import contextlib
import faulthandler
import importlib
import math
import multiprocessing
import random
import signal
import time
from collections.abc import Sequence
from multiprocessing.connection import Connection
from typing import Final

from planting.faults import Fault, faults_of
from planting.fence import fence_scratch
from planting.patches import Probes, plant

from xnpy.backends.cpu import CpuBackend
from xnpy.conformance import run_case, select_cases
from xnpy.conformance.case import Case
from xnpy.conformance.result import Outcome

ROUTING: Final = (
    "as_programs", "conv_axes", "index_walk", "indexing_by_plan", "integers", "parts", "transposition",
    "cpu.assembly", "cpu.attention", "cpu.convolution", "cpu.convolution_tiles", "cpu.copies", "cpu.elementwise",
    "cpu.fused", "cpu.gemm", "cpu.indexing", "cpu.launch", "cpu.norms", "cpu.quantized", "cpu.random",
    "cpu.reductions", "cpu.resampling", "cpu.rope", "cpu.scaled", "cpu.programs", "cpu.programs.calls",
    "cpu.programs.epilogues", "cpu.programs.launches", "cpu.programs.stages", "cpu.programs.tiling",
)  # fmt: skip
CUDA_ONLY: Final = ("_add_rms_norm", "add_rms_norm_plan")
MODULES: Final = [importlib.import_module(f"xnpy.backends.{name}") for name in ROUTING]
CACHES: Final = {each for module in MODULES for each in vars(module).values() if hasattr(each, "cache_clear")}
HANG_SECONDS: Final = 20
"""For one case, which may have to compile kernels that only the fault asks for."""

CAUGHT: Final = "caught"
UNFELT: Final = "changes no value in any case"
PASSES: Final = "passes every case in which it changes a value"
OUT_OF_TIME: Final = "passes the cases that there was time for"


def all_faults() -> list[Fault]:
    return [fault for module in MODULES for fault in faults_of(module) if fault.function.name not in CUDA_ONLY]


def forget_routes() -> None:
    """A cached route would hide the code that chose it."""
    for cache in CACHES:
        cache.cache_clear()


def survey(backend: CpuBackend, faults: Sequence[Fault], cases: Sequence[Case]) -> list[list[Case]]:
    """For each fault, the cases in which it changes a value, in the order in which to try them."""
    probes, felt_in, seconds = Probes(faults), [list[Case]() for _ in faults], {}
    with probes.installed():
        for case in cases:
            forget_routes()
            probes.felt.clear()
            result = run_case(backend, case)
            if result.outcome is Outcome.FAILED:
                raise SystemExit(f"{case.id} fails without a fault:\n{result.detail}")
            seconds[case.id] = result.seconds
            for number in probes.felt:
                felt_in[number].append(case)
    return [in_order(each, seconds) for each in felt_in]


def in_order(cases: Sequence[Case], seconds: dict[str, float]) -> list[Case]:
    """The quickest first, but the same call in a further dtype, which seldom shows more, after all the others."""
    seen, rank = collections.Counter[tuple[str, str]](), {}
    for case in sorted(cases, key=lambda case: seconds[case.id]):
        call = case.op, case.id.split("/", 2)[2]
        rank[case.id] = seen[call] > 0, seconds[case.id]
        seen[call] += 1
    return sorted(cases, key=lambda case: rank[case.id])


def _try_in_child(backend: CpuBackend, fault: Fault, cases: Sequence[Case], seconds: float, parent: Connection) -> None:
    """Sends the verdict that would hold if the process ended now."""
    faulthandler.disable()
    plant(fault)
    forget_routes()
    deadline = time.process_time() + seconds
    for done, case in enumerate(cases):
        if time.process_time() > deadline:
            parent.send((OUT_OF_TIME, f"{done} of {len(cases)}"))
            return
        parent.send((CAUGHT, case.id))
        signal.alarm(HANG_SECONDS)
        if run_case(backend, case).outcome is Outcome.FAILED:
            return
    parent.send((PASSES, str(len(cases))))


def verdict_on(backend: CpuBackend, fault: Fault, cases: Sequence[Case], seconds: float) -> tuple[str, str]:
    """With the case that caught it, or the number of cases that did not."""
    if not cases:
        return UNFELT, "0"
    context, verdict = multiprocessing.get_context("fork"), None
    receiver, sender = context.Pipe(duplex=False)
    child = context.Process(target=_try_in_child, args=(backend, fault, cases, seconds, sender))
    child.start()
    sender.close()
    with receiver, contextlib.suppress(EOFError):
        while True:
            verdict = receiver.recv()
    child.join()
    if verdict is None:
        raise SystemExit(f"{fault} could not be planted")
    return str(verdict[0]), str(verdict[1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--faults", type=int, default=400, help="how many to draw")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-k", default="", metavar="TEXT", help="only faults whose line has this, such as gemm.py:61")
    parser.add_argument("--cases", default="", metavar="TEXT", help="only the cases whose id has this")
    parser.add_argument("--seconds", type=float, default=math.inf, help="of CPU time, after which a fault survives")
    parser.add_argument("--threads", type=int, default=2, help="the sizes of tiles depend on them")
    parser.add_argument("--verbose", action="store_true", help="also list the caught faults, each with its case")
    options = parser.parse_args()
    possible = [fault for fault in all_faults() if options.k in str(fault)]
    drawn = set(random.Random(options.seed).sample(possible, min(options.faults, len(possible))))
    fence_scratch()
    faults, backend = [fault for fault in possible if fault in drawn], CpuBackend()
    backend.threads = options.threads
    counts = collections.Counter[str]()
    for fault, cases in zip(faults, survey(backend, faults, select_cases(options.cases)), strict=True):
        verdict, detail = verdict_on(backend, fault, cases, options.seconds)
        counts[verdict] += 1
        if verdict != CAUGHT or options.verbose:
            print(f"{fault}\n    {verdict}: {detail}", flush=True)
    print(f"\n{len(faults):5} planted, of {len(possible)} possible")
    for verdict in (CAUGHT, UNFELT, PASSES, OUT_OF_TIME):
        print(f"{counts[verdict]:5} {verdict}")


if __name__ == "__main__":
    main()
