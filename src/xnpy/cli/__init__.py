"""The command line.

Exit status: 0 for a pass, 1 for a failure, 2 for a wrong call or a backend that is not available.
"""

import argparse
import os
import sys
from collections.abc import Sequence

import xnpy
from xnpy.cli import bench, compile, conformance, info, new_backend, reports, run
from xnpy.core.errors import DriverError, XnpyError


def arguments() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("xnpy", description="A compute layer for inference.")
    parser.add_argument("--version", action="version", version=f"xnpy {xnpy.__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, module in {
        "info": info,
        "conformance": conformance,
        "bench": bench,
        "new-backend": new_backend,
        "compile": compile,
        "run": run,
    }.items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    options = arguments().parse_args(argv)
    if ":" in getattr(options, "backend", "") and os.getcwd() not in sys.path:
        # So that module:Class finds a module here, as it does under `python -m`.
        sys.path.append(os.getcwd())
    try:
        status: int = options.run(options)
    except BrokenPipeError:
        reports.discard(sys.stdout)
        return 141
    except (XnpyError, OSError) as error:
        print(f"xnpy: {error}", file=sys.stderr)
        return 1 if isinstance(error, DriverError) else 2
    except KeyboardInterrupt:
        return 130
    return status
