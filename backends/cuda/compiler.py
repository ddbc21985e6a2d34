"""From a .cu file and the template instances wanted to a cubin, by way of the disk cache. It needs no GPU or driver."""

import contextlib
import functools
import logging
import os
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Final, NamedTuple

from xnpy.backends.cuda import clean_process, driver, nvrtc
from xnpy.backends.cuda.sources import sources, with_headers
from xnpy.backends.disk_cache import DiskCache, digest
from xnpy.backends.gate import Gate

HOPPER: Final = "sm_90"
"""The only architecture with warp-group products (wgmma). Later cards lack them, so no capability can test for them."""

_gate: Final = Gate()
_log: Final = logging.getLogger("xnpy.compile")
_background: Final = ThreadPoolExecutor(min(os.cpu_count() or 1, 8), "xnpy-compile")
"""Eight at most, as each thread starts a child process, and a model seldom lacks more kernels at once."""


class Kernel(NamedTuple):
    file: str
    instance: str
    source: bytes | None = None
    """Stands in for the file's text."""


class Cubin(NamedTuple):
    code: bytes
    symbol: bytes


@functools.cache
def nvrtc_version() -> tuple[int, ...]:
    driver.library("nvrtc")
    return tuple(nvrtc.call("nvrtcVersion"))


def architectures() -> list[str]:
    """Those that both the kernels and this NVRTC support."""
    nvrtc_version()
    return [f"sm_{number}" for number in nvrtc.call("nvrtcGetSupportedArchs") if number >= 75]


def architecture_for(capability: tuple[int, int]) -> str | None:
    """The best target whose code runs on a card: its own, or an earlier one of its major version."""
    (major, minor), known = capability, architectures()
    earlier = (name for each in reversed(range(minor)) if (name := f"sm_{major}{each}") != HOPPER)
    return next((name for name in (f"sm_{major}{minor}", *earlier) if name in known), None)


def _options(architecture: str) -> list[str]:
    # NVRTC's own cache would initialise the driver.
    no_cache = ["--no-cache"] if nvrtc_version() >= (12, 9) else []
    # Hopper's warp-group products need the target that runs on no later card.
    architecture += "a" * (architecture == HOPPER)
    # Without the default, some versions take a generic lambda for host code.
    return [f"--gpu-architecture={architecture}", "--std=c++17", "--device-as-default-execution-space", *no_cache]


def compile_instances(
    file: str, instances: Sequence[str], architecture: str, source: bytes | None = None, *, among_many: bool = False
) -> nvrtc.Compiled:
    """Compile kernels such as "softmax<float32, true>" for an architecture such as "sm_90".

    `among_many` says that other threads compile meanwhile.
    """
    started, options = time.perf_counter(), [option.encode() for option in _options(architecture)]
    headers = {name.encode(): text for name, text in sources().items() if name.endswith(".cuh")}
    job = file, sources()[file] if source is None else source, headers, instances, options, architecture
    with _gate.passage():
        compiled = clean_process.call(nvrtc.compile, *job, always=among_many)
    _log.info("compiled the CUDA kernel %s in %.1f s", instances[0], time.perf_counter() - started)
    return compiled


@functools.cache
def _disk() -> DiskCache:
    return DiskCache("cuda")


def require_writable_cache() -> None:
    _disk().require_writable()


@functools.cache
def _build(file: str, architecture: str) -> str:
    return digest([*with_headers(file), *_options(architecture), str(nvrtc_version())])


def _key(kernel: Kernel, architecture: str) -> str:
    return digest([_build(kernel.file, architecture), kernel.instance, kernel.source or b""])


def _from_disk(kernel: Kernel, architecture: str) -> Cubin | None:
    symbol, _, code = (_disk().read(_key(kernel, architecture)) or b"").partition(b"\n")
    return Cubin(code, symbol) if code else None


def cached(kernel: Kernel, architecture: str, *, among_many: bool = False) -> Cubin:
    """A kernel from the disk cache, or else compiled into it."""
    if found := _from_disk(kernel, architecture):
        return found
    file, instance, source = kernel
    code, (symbol,) = compile_instances(file, [instance], architecture, source, among_many=among_many)
    _disk().write(_key(kernel, architecture), symbol.encode() + b"\n" + code)
    return Cubin(code, symbol.encode())


def start(kernel: Kernel, architecture: str) -> Future[Cubin]:
    """`cached`, with any compiling done in the background."""
    if not (found := _from_disk(kernel, architecture)):
        # An interpreter that is shutting down starts no more work on other threads.
        with contextlib.suppress(RuntimeError):
            return _background.submit(cached, kernel, architecture, among_many=True)
    done = Future[Cubin]()
    done.set_result(found or cached(kernel, architecture))
    return done
