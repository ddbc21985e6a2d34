"""Fill the disk cache with every CUDA kernel, so that no later call waits for the compiler."""

import argparse
import os
import re

from xnpy.cli.progress import progress
from xnpy.core.errors import ArgumentError, needs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "architectures", nargs="*", metavar="ARCH", help="such as sm_90; needs no GPU (default: that of cuda:0)"
    )


def run(options: argparse.Namespace) -> int:
    from xnpy.backends.cuda import catalog
    from xnpy.backends.cuda.device import open_device

    for architecture in options.architectures:
        if not re.fullmatch(r"sm_\d{2,3}", architecture):
            raise ArgumentError(needs("compile", "ARCH", "like sm_90", repr(architecture)))
    for architecture in options.architectures or [open_device(0).architecture]:
        with progress(len(catalog.kernels())) as advance:
            for kernel in catalog.precompile(architecture, threads=os.cpu_count() or 1):
                advance(kernel)
        print(f"{len(catalog.kernels())} kernels are ready for {architecture}")
    return 0
