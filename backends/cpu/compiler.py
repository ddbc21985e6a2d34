"""From a kernel's name to machine code in this process.

Numba's output is kept as a self-contained object file, so a process with a warm cache never imports Numba.
"""

import functools
import importlib
import logging
import threading
import time
from pathlib import Path
from typing import Any, Final, TypeAlias

import llvmlite
import llvmlite.binding as llvm

from xnpy.backends.disk_cache import DiskCache, digest
from xnpy.backends.gate import Gate
from xnpy.core.interrupts import shielded
from xnpy.kernels.cpu import target

Parameter: TypeAlias = tuple[str, str]

_log: Final = logging.getLogger("xnpy.compile")
_gate: Final = Gate()
"""A fork during a compile would leave LLVM's and Numba's locks held in the child, and an exit would destroy LLVM."""
_lock: Final = threading.RLock()


def _target_machine() -> Any:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    machine = llvm.Target.from_triple(llvm.get_process_triple())
    # The settings that Numba's own JIT uses.
    relocation = "static" if machine.name.startswith("x86") else "default"
    return machine.create_target_machine(target.CPU_NAME, target.FEATURE_STRING, 3, relocation, "jitdefault", jit=True)


class _Loader:
    def __init__(self) -> None:
        self.disk = DiskCache("cpu")
        # Every kernel file counts, as any of them may hold a helper.
        sources = [path.read_bytes() for path in sorted(Path(target.__file__).parent.glob("*.py"))]
        self.build = digest(
            [*sources, llvmlite.__version__, llvm.get_process_triple(), target.CPU_NAME, target.FEATURE_STRING]
        )
        self.engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _target_machine())
        self.addresses: dict[str, int] = {}

    def load(self, name: str, parameters: tuple[Parameter, ...]) -> int:
        key = digest([self.build, name, repr(parameters)])
        symbol = f"xnpy_{key}"
        if symbol not in self.addresses:
            code = self.disk.read(key)
            if code is None:
                code = _compile(name, parameters, symbol)
                self.disk.write(key, code)
            self.engine.add_object_file(llvm.ObjectFileRef.from_data(code))
            self.engine.finalize_object()
            self.addresses[symbol] = self.engine.get_function_address(symbol)
        return self.addresses[symbol]


@functools.cache
def _loader() -> _Loader:
    loader = _Loader()
    # Daemon threads may still be running this code while the interpreter shuts down, so it is never freed.
    loader.engine.close = lambda: None
    return loader


def _compile(name: str, parameters: tuple[Parameter, ...], symbol: str) -> bytes:
    from xnpy.kernels.cpu.inline import compile_kernel

    started, (family, function) = time.perf_counter(), name.split(".")
    kernel, entry = compile_kernel(
        getattr(importlib.import_module(f"xnpy.kernels.cpu.{family}"), function), parameters, symbol
    )
    module = llvm.parse_assembly(kernel)
    module.link_in(llvm.parse_assembly(entry))
    for value in (*module.functions, *module.global_variables):
        if not value.is_declaration and value.name != symbol:
            value.linkage = "internal"
    machine, passes = _target_machine(), llvm.create_new_module_pass_manager()
    # With everything internal, LLVM can see that no call returns an error, and drop the code that would report one.
    passes.add_ipsccp_pass()
    passes.add_simplify_cfg_pass()
    passes.add_global_dead_code_eliminate_pass()
    passes.add_strip_dead_prototype_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options()))
    # With these the code would work now, and crash in a process that has not imported Numba.
    foreign = [
        each.name for each in module.functions if each.is_declaration and each.name.startswith(("Py", "numba_", "NRT_"))
    ]
    if foreign:
        raise AssertionError(f"kernel {name} can raise or allocate: it calls {', '.join(foreign)}")
    code: bytes = machine.emit_object(module)
    _log.info("compiled the CPU kernel %s in %.1f s", name, time.perf_counter() - started)
    return code


def entry_address(name: str, parameters: tuple[Parameter, ...]) -> int:
    """The address of `void entry(block, start, stop, scratch)` for the kernel "family.function"."""

    def load() -> int:
        with _gate.passage(), _lock:
            return _loader().load(name, parameters)

    return shielded(load)
