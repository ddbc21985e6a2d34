"""Compiling every kernel without running it: to check a toolchain, or to fill the disk cache ahead of time."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from xnpy.backends.cuda import compiler
from xnpy.backends.cuda.launch import templates


def kernels() -> list[tuple[str, str]]:
    """The file and the template instance of every kernel."""
    return [(template.file, instance) for template in templates for instance in template.instances.values()]


def precompile(architecture: str, *, threads: int) -> Iterator[str]:
    """Put every kernel for an architecture such as "sm_90" in the disk cache, yielding each name when it is done."""
    wanted = kernels()
    with ThreadPoolExecutor(threads) as pool:
        # NVRTC lets go of the GIL.
        done = pool.map(lambda kernel: compiler.cached_instance(kernel[0], kernel[1], architecture), wanted)
        for (_, instance), _ in zip(wanted, done, strict=True):
            yield instance
