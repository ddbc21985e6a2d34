"""List the backends, and why any of them cannot run."""

import argparse
import json
import os
import platform
import signal
import subprocess
import sys
from typing import Final

import xnpy
from xnpy.backends.disk_cache import cache_folder
from xnpy.core.dtypes import ALL, describe
from xnpy.core.registry import RESERVED_NAMES, plugins

_LOAD_SECONDS: Final = 60.0

_CHILD: Final = f"import json, sys; sys.path[:] = json.loads(sys.argv[2]); import {__name__} as m; m.serve(sys.argv[1])"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """This command takes no arguments."""


def _status(name: str) -> str:
    try:
        backend = xnpy.backend(name)
        lacking = ALL - frozenset(backend.dtypes)
        return f"available: {backend.description}" + (f"\nno {describe(lacking)}" if lacking else "")
    except Exception as error:
        return f"not available: {error}"


def _status_from_child(name: str) -> str:
    """A plugin's driver may crash or hang as it loads, and the list must go on."""
    command = [sys.executable, "-P", "-c", _CHILD, name, json.dumps(sys.path, default=str)]
    try:
        child = subprocess.run(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, timeout=_LOAD_SECONDS)
    except subprocess.TimeoutExpired:
        return f"not available: backend {name!r} did not load within {_LOAD_SECONDS:g} s"
    ending = signal.strsignal(-child.returncode) if child.returncode < 0 else f"exit status {child.returncode}"
    return child.stdout.decode() or f"not available: backend {name!r} crashed as it loaded: {ending}"


def serve(name: str) -> None:
    """Run in the child process: load the backend, and write its status to standard output."""
    with os.fdopen(os.dup(1), "wb") as pipe:
        # What the plugin prints goes to stderr, and stays out of the list.
        os.dup2(2, 1)
        pipe.write(_status(name).encode(errors="replace"))


def run(options: argparse.Namespace) -> int:
    print(f"xnpy {xnpy.__version__} on Python {platform.python_version()}, {platform.system()} {platform.machine()}")
    print(f"kernel cache: {cache_folder()}\n")
    names = xnpy.backend_names()
    width = max(map(len, names))
    for name in names:
        status = _status(name) if name in RESERVED_NAMES else _status_from_child(name)
        print(f"{name:{width}}  " + f"\n{'':{width + 4}}".join(status.splitlines()), flush=True)
    for name, targets in plugins().items():
        if name in RESERVED_NAMES:
            print(f"\nThe plugin {' and '.join(targets)} is ignored, because the name {name!r} is built in.")
    return 0
