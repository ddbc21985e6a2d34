"""Fill the disk cache with a backend's kernels, so that no later call waits for the compiler."""

import argparse
import os
import re

from xnpy.cli.progress import progress
from xnpy.core.errors import ArgumentError, DriverError, needs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "architectures",
        nargs="*",
        metavar="ARCH",
        help="a CUDA architecture such as sm_90, which needs no GPU (default: that of cuda:0), or cpu for the kernels "
        "that the conformance suite reaches",
    )


def _compile_for_cpu() -> None:
    """CPU kernels are specialised by their callers, so the conformance cases are what lists them."""
    from xnpy import conformance

    with progress(len(conformance.select_cases())) as advance:
        report = conformance.run("cpu", on_result=lambda result: advance(result.op))
    if not report.passed:
        raise DriverError(f"some CPU kernels do not work; see `xnpy conformance cpu`. {report.summary()}")
    print("the kernels that the conformance suite reaches are ready for this processor")


def run(options: argparse.Namespace) -> int:
    from xnpy.backends.cuda import catalog, compiler
    from xnpy.backends.cuda.device import open_device

    for architecture in options.architectures:
        if not re.fullmatch(r"cpu|sm_\d{2,3}", architecture):
            raise ArgumentError(needs("compile", "ARCH", "cpu or like sm_90", repr(architecture)))
        if architecture != "cpu" and architecture not in (known := compiler.architectures()):
            raise ArgumentError(needs("compile", "ARCH", f"cpu or one of {', '.join(known)}", repr(architecture)))
    for architecture in options.architectures or [open_device(0).architecture]:
        if architecture == "cpu":
            _compile_for_cpu()
            continue
        with progress(len(catalog.kernels())) as advance:
            for kernel in catalog.precompile(architecture, threads=os.cpu_count() or 1):
                advance(kernel)
        print(f"{len(catalog.kernels())} kernels are ready for {architecture}")
    return 0
