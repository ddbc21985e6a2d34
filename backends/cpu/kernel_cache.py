"""The CPU's kernels on disk, and the targets for which `xnpy compile cpu` has built them all."""

import functools
import pickle
from pathlib import Path
from typing import NamedTuple

import llvmlite
import llvmlite.binding as llvm

from xnpy.backends.disk_cache import DiskCache, digest
from xnpy.kernels import cpu as kernel_files
from xnpy.kernels.cpu.signature import Signature
from xnpy.kernels.cpu.target import Target


class Instance(NamedTuple):
    """A kernel, as "family.function", with the constants and dtypes that it is compiled for, sorted by name."""

    name: str
    choices: tuple[tuple[str, object], ...]


class Compiled(NamedTuple):
    """An object file, with all that is needed to call it, so that a warm start reads no kernel's source."""

    code: bytes
    symbol: str
    signature: Signature
    cycles: float


@functools.cache
def _build() -> str:
    """Everything that all kernels depend on. Every kernel file counts, as any of them may hold a helper."""
    kernels, here = Path(kernel_files.__file__).parent, Path(__file__)
    files = [*sorted(kernels.glob("*.py")), *sorted(kernels.glob("*/*.py")), here, here.with_name("codegen.py")]
    sources = [file.read_bytes() for file in files if file.exists()]
    return digest([*sources, llvmlite.__version__, llvm.get_process_triple()])


class KernelCache:
    """The kernels for one target."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._disk = DiskCache("cpu")
        self._prefix = f"{_build()}-{digest([repr(target)])}"

    def key(self, instance: Instance) -> str:
        return digest([self._prefix, repr(instance)])

    def read(self, instance: Instance) -> Compiled | None:
        entry = self._disk.read(self.key(instance))
        return None if entry is None else Compiled(*pickle.loads(entry))

    def write(self, instance: Instance, compiled: Compiled) -> None:
        self._disk.write(self.key(instance), pickle.dumps(tuple(compiled), protocol=5))

    def mark_complete(self) -> None:
        """Let every machine that can run the target select it."""
        _marks().write(self._prefix, pickle.dumps(self.target, protocol=5))


def _marks() -> DiskCache:
    return DiskCache("cpu-targets")


def complete_targets() -> list[Target]:
    """Those that were marked with this version of the kernels."""
    marks = _marks()
    entries = [marks.read(key) for key in marks.keys() if key.startswith(_build())]  # noqa: SIM118
    return [pickle.loads(entry) for entry in entries if entry is not None]
