"""NVRTC: from a .cu file and the template instances wanted to a cubin. It needs no GPU and no driver."""

import functools
import logging
import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Final, NamedTuple

from xnpy.backends.cuda import clean_process, driver
from xnpy.backends.cuda.sources import sources, with_headers
from xnpy.backends.disk_cache import DiskCache, digest
from xnpy.backends.gate import Gate
from xnpy.core.errors import DriverError

_WITH_OWN_FEATURES: Final = {"sm_90"}
_gate: Final = Gate()
_log: Final = logging.getLogger("xnpy.compile")


class Kernel(NamedTuple):
    file: str
    instance: str
    source: bytes | None = None
    """Stands in for the file's text."""


class Compiled(NamedTuple):
    cubin: bytes
    symbols: list[str]
    """The mangled name of each instance."""


def _nvrtc(function: str, *arguments: object) -> Any:
    status, *results = getattr(driver.module("bindings.nvrtc"), function)(*arguments)
    if status:
        raise DriverError(f"{function} failed with {status.name}")
    return results[0] if len(results) == 1 else results


def _fetch(program: object, what: str) -> bytes:
    buffer = bytearray(_nvrtc(f"nvrtcGet{what}Size", program))
    _nvrtc(f"nvrtcGet{what}", program, buffer)
    return bytes(buffer)


@functools.cache
def nvrtc_version() -> tuple[int, ...]:
    driver.library("nvrtc")
    return tuple(_nvrtc("nvrtcVersion"))


def architectures() -> list[str]:
    """Those that both the kernels and this NVRTC support."""
    nvrtc_version()
    return [f"sm_{number}" for number in _nvrtc("nvrtcGetSupportedArchs") if number >= 75]


def architecture_for(capability: tuple[int, int]) -> str | None:
    """The best target whose code runs on a card: its own, or an earlier one of its major version."""
    (major, minor), known = capability, architectures()
    earlier = (name for each in reversed(range(minor)) if (name := f"sm_{major}{each}") not in _WITH_OWN_FEATURES)
    return next((name for name in (f"sm_{major}{minor}", *earlier) if name in known), None)


def _options(architecture: str) -> list[str]:
    # NVRTC's own cache would initialise the driver.
    no_cache = ["--no-cache"] if nvrtc_version() >= (12, 9) else []
    # Hopper's warp-group products need the target that runs on no later card.
    architecture += "a" * (architecture in _WITH_OWN_FEATURES)
    # Without the default, some versions take a generic lambda for host code.
    return [f"--gpu-architecture={architecture}", "--std=c++17", "--device-as-default-execution-space", *no_cache]


def _compile(
    file: str, source: bytes, headers: dict[bytes, bytes], instances: Sequence[str], options: list[bytes], target: str
) -> Compiled:
    program = _nvrtc("nvrtcCreateProgram", source, file.encode(), len(headers), [*headers.values()], [*headers])
    try:
        for instance in instances:
            _nvrtc("nvrtcAddNameExpression", program, instance.encode())
        try:
            with _gate.passage():
                _nvrtc("nvrtcCompileProgram", program, len(options), options)
        except DriverError as error:
            log = _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
            raise DriverError(f"{file} did not compile for {target}: {error}\n{log}") from None
        symbols = [_nvrtc("nvrtcGetLoweredName", program, instance.encode()).decode() for instance in instances]
        return Compiled(_fetch(program, "CUBIN"), symbols)
    finally:
        _nvrtc("nvrtcDestroyProgram", program)


def _compile_all(jobs: Sequence[tuple[Any, ...]]) -> list[Compiled]:
    if len(jobs) == 1:
        return [_compile(*jobs[0])]
    # NVRTC lets go of the GIL.
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return list(pool.map(lambda job: _compile(*job), jobs))


def _compile_files(files: Sequence[tuple[str, Sequence[str], bytes | None]], architecture: str) -> list[Compiled]:
    started, options = time.perf_counter(), [option.encode() for option in _options(architecture)]
    headers = {name.encode(): text for name, text in sources().items() if name.endswith(".cuh")}
    jobs = [
        (file, sources()[file] if source is None else source, headers, instances, options, architecture)
        for file, instances, source in files
    ]
    compiled = clean_process.call(_compile_all, jobs)
    for _, instances, _ in files:
        _log.info("compiled the CUDA kernel %s in %.1f s", instances[0], time.perf_counter() - started)
    return compiled


def compile_instances(file: str, instances: Sequence[str], architecture: str, source: bytes | None = None) -> Compiled:
    """Compile kernels such as "softmax<float32, true>" for an architecture such as "sm_90"."""
    return _compile_files([(file, instances, source)], architecture)[0]


@functools.cache
def _disk() -> DiskCache:
    return DiskCache("cuda")


def require_writable_cache() -> None:
    _disk().require_writable()


@functools.cache
def _build(file: str, architecture: str) -> str:
    return digest([*with_headers(file), *_options(architecture), str(nvrtc_version())])


def cached_kernels(kernels: Sequence[Kernel], architecture: str) -> list[tuple[bytes, bytes]]:
    """Each kernel's cubin and symbol. Those that are not in the disk cache are compiled side by side."""
    keys = [digest([_build(file, architecture), instance, source or b""]) for file, instance, source in kernels]
    entries = {key: entry for key in keys if (entry := _disk().read(key))}
    if missing := {
        key: (x.file, [x.instance], x.source) for key, x in zip(keys, kernels, strict=True) if key not in entries
    }:
        for key, compiled in zip(missing, _compile_files(list(missing.values()), architecture), strict=True):
            entries[key] = compiled.symbols[0].encode() + b"\n" + compiled.cubin
            _disk().write(key, entries[key])
    return [(cubin, symbol) for symbol, _, cubin in (entries[key].partition(b"\n") for key in keys)]


def cached_instance(file: str, instance: str, architecture: str, source: bytes | None = None) -> tuple[bytes, bytes]:
    return cached_kernels([Kernel(file, instance, source)], architecture)[0]
