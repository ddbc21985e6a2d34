"""From a kernel's name to machine code in this process."""

import functools
import importlib
import logging
import threading
import time
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Final, NamedTuple, TypeVar

import llvmlite.binding as llvm

from xnpy.backends.cpu import codegen
from xnpy.backends.cpu.kernel_cache import Compiled, Instance, KernelCache, require_unchanged_sources
from xnpy.backends.cpu.selection import selected
from xnpy.backends.gate import Gate
from xnpy.core import setup_time
from xnpy.core.interrupts import shielded
from xnpy.kernels.cpu.signature import Signature
from xnpy.kernels.cpu.target import Target

T = TypeVar("T")

_log: Final = logging.getLogger("xnpy.compile")
_gate: Final = Gate()
"""A fork during a compile would leave LLVM's locks held in the child, and an exit would destroy LLVM while it runs."""
_lock: Final = threading.RLock()


class Loaded(NamedTuple):
    address: int
    """Of `void entry(block, start, stop, scratch)`."""
    signature: Signature
    cycles: float


class _Loader:
    def __init__(self) -> None:
        self.cache = KernelCache(selected().target)
        self.engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), codegen.target_machine(self.cache.target))
        # Daemon threads may still be running this code while the interpreter shuts down, so it is never freed.
        self.engine.close = lambda: None
        self.loaded: dict[Instance, Loaded] = {}

    def load(self, instance: Instance) -> Loaded:
        if instance not in self.loaded:
            compiled = self.cache.read(instance)
            if compiled is None:
                compiled = _compile(instance, self.cache)
                self.cache.write(instance, compiled)
            self.engine.add_object_file(llvm.ObjectFileRef.from_data(compiled.code))
            self.engine.finalize_object()
            address = self.engine.get_function_address(compiled.symbol)
            self.loaded[instance] = Loaded(address, compiled.signature, compiled.cycles)
        return self.loaded[instance]


_loader: Final = functools.cache(_Loader)


def compile_kernel(function: FunctionType, choices: Mapping[str, object], target: Target, symbol: str) -> Compiled:
    from xnpy.kernels.cpu.frontend import Source, translate

    ir, signature, cycles = translate(function, choices, target, symbol)
    try:
        return Compiled(codegen.object_file(ir, target), symbol, signature, cycles)
    except RuntimeError as error:
        raise Source(function).refusal(f"this kernel, or what it calls, gives invalid code: {error}".strip()) from None


def _compile(instance: Instance, cache: KernelCache) -> Compiled:
    started, symbol = time.perf_counter(), f"xnpy_{cache.key(instance)}"
    family, name = instance.name.split(".")
    try:
        function = getattr(importlib.import_module(f"xnpy.kernels.cpu.{family}"), name)
        compiled = compile_kernel(function, dict(instance.choices), cache.target, symbol)
    finally:
        # A mix of old and new files may also fail in any way, and this error says why.
        require_unchanged_sources()
    _log.info("compiled the CPU kernel %s in %.2f s", instance.name, time.perf_counter() - started)
    return compiled


def _with_llvm(work: Callable[[], T]) -> T:
    def alone() -> T:
        with _gate.passage(), _lock:
            return work()

    return shielded(alone)


def load(instance: Instance) -> Loaded:
    """The kernel for this process's target, from the disk cache or else compiled."""
    return setup_time.counted(lambda: _with_llvm(lambda: _loader().load(instance)))


def loaded_instances() -> list[Instance]:
    return _with_llvm(lambda: list(_loader().loaded))


def build(instance: Instance, cache: KernelCache) -> None:
    """Have the kernel in a cache, whose target need not be one that runs here."""
    if cache.read(instance) is None:
        cache.write(instance, _with_llvm(lambda: _compile(instance, cache)))
