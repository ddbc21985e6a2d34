"""Fill the disk cache with a backend's kernels, so that no later call waits for the compiler."""

import argparse
import os
import re

from xnpy.cli.progress import progress
from xnpy.core.dtypes import FLOATS, int32, int64
from xnpy.core.errors import ArgumentError, DriverError, needs
from xnpy.core.programs.plans import ProgramPlan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "architectures",
        nargs="*",
        metavar="ARCH",
        help="a CUDA architecture such as sm_90, which needs no GPU (default: that of cuda:0), or cpu for the kernels "
        "that the conformance suite and the array functions reach",
    )
    parser.add_argument(
        "--target",
        action="append",
        default=[],
        metavar="NAME",
        help="with cpu: a processor to build for, such as generic or x86-64-v3, which this machine need not be able to "
        "run; may be repeated (default: XNPY_CPU_TARGET, or else native)",
    )


def _eager_plans() -> list[ProgramPlan]:
    from xnpy.cli.eager_programs import eager_plans

    return eager_plans(FLOATS | {int32, int64})


def _run_every_cpu_kernel() -> None:
    """CPU kernels are specialised by their callers, so running the conformance cases is what lists them."""
    from xnpy import conformance
    from xnpy.backends.cpu import CpuBackend, programs
    from xnpy.cli.eager_programs import run_biased_products
    from xnpy.conformance.case import Call

    # Scenarios need no kernels beyond those of the single calls, except for the kernel that replays a capture.
    cases = [case for case in conformance.select_cases() if isinstance(case, Call) or case.op == "capture"]
    backend = CpuBackend()
    # The thread pool's own code is needed even if the machine that builds has one core.
    backend.threads = max(backend.threads, 2)
    with progress(len(cases)) as advance:
        for case in cases:
            result = conformance.run_case(backend, case)
            if result.outcome is conformance.Outcome.FAILED:
                raise DriverError(f"a CPU kernel does not work; see `xnpy conformance cpu`. {case.id}: {result.detail}")
            advance(case.op)
    for plan in _eager_plans():
        programs.prepared(plan)
    run_biased_products(backend)


def _compile_for_cpu(names: list[str]) -> None:
    from xnpy.backends.cpu import catalog, compiler, kernel_cache, selection, targets

    wanted = [targets.named(name, "compile", "--target") for name in names]
    wanted = wanted or [selection.requested() or targets.native()]
    kernel_cache.require_writable()
    # Every target has the same kernels, so any that runs here can list them.
    runnable = [target for target in wanted if not targets.lacking(target)]
    selection.select_if_open(runnable[0] if runnable else targets.native(), "being built")
    _run_every_cpu_kernel()
    instances = compiler.loaded_instances()
    for target in wanted:
        with progress(len(instances)) as advance:
            for kernel in catalog.precompile(instances, target):
                advance(kernel)
        print(f"{len(instances)} kernels are ready for {target.cpu}")


def run(options: argparse.Namespace) -> int:
    from xnpy.backends.cuda import catalog, compiler
    from xnpy.backends.cuda.device import open_device

    if options.target and "cpu" not in options.architectures:
        raise ArgumentError(needs("compile", "ARCH", "cpu if --target is given", options.architectures or "none"))
    for architecture in options.architectures:
        if not re.fullmatch(r"cpu|sm_\d{2,3}", architecture):
            raise ArgumentError(needs("compile", "ARCH", "cpu or like sm_90", repr(architecture)))
        if architecture != "cpu" and architecture not in (known := compiler.architectures()):
            raise ArgumentError(needs("compile", "ARCH", f"cpu or one of {', '.join(known)}", repr(architecture)))
    for architecture in options.architectures or [open_device(0).architecture]:
        if architecture == "cpu":
            _compile_for_cpu(options.target)
            continue
        compiler.require_writable_cache()
        kernels = catalog.kernels(_eager_plans())
        with progress(len(kernels)) as advance:
            for kernel in catalog.precompile(kernels, architecture, threads=os.cpu_count() or 1):
                advance(kernel)
        print(f"{len(kernels)} kernels are ready for {architecture}")
    return 0
