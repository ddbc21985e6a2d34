"""List the backends, and why any of them cannot run."""

import argparse
import platform

import xnpy
from xnpy.backends.disk_cache import cache_folder


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """There are none."""


def run(options: argparse.Namespace) -> int:
    print(f"xnpy {xnpy.__version__} on Python {platform.python_version()}, {platform.system()} {platform.machine()}")
    print(f"kernel cache: {cache_folder()}\n")
    names = xnpy.backend_names()
    for name in names:
        try:
            status = f"available: {xnpy.backend(name).description}"
        except Exception as error:
            status = f"not available: {error}"
        print(f"{name:{max(map(len, names))}}  {status}")
    return 0
