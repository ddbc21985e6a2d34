"""The CPU's kernels on disk, and the targets for which `xnpy compile cpu` has built them all."""

import pickle
from collections.abc import Iterable
from pathlib import Path
from typing import Final, NamedTuple

import llvmlite
import llvmlite.binding as llvm

from xnpy.backends.disk_cache import DiskCache, digest
from xnpy.core.errors import DriverError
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


def _build_on_disk() -> str:
    """A digest of everything that all kernels depend on. Every kernel file counts, as any of them may hold a helper."""
    kernels, here = Path(kernel_files.__file__).parent, Path(__file__)
    files = [*sorted(kernels.glob("*.py")), *sorted(kernels.glob("*/*.py")), here, here.with_name("codegen.py")]
    sources = [file.read_bytes() for file in files if file.exists()]
    return digest([*sources, llvmlite.__version__, llvm.get_process_triple()])


_BUILD: Final = _build_on_disk()
"""Taken on import, as the backend imports some of those files then."""
_builds_seen: Final = {_BUILD}


def require_unchanged_sources() -> None:
    """Call this after a compile, which reads the sources long after the cache's keys were made from them."""
    _builds_seen.add(_build_on_disk())
    # Putting the files back does not help, since what was imported meanwhile stays.
    if len(_builds_seen) > 1:
        raise DriverError("xnpy's files changed while this program was running; restart it")


class KernelCache:
    """The kernels for one target."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._disk = _kernels()
        self._prefix = f"{_BUILD}-{digest([repr(target)])}"

    def key(self, instance: Instance) -> str:
        return digest([self._prefix, repr(instance)])

    def read(self, instance: Instance) -> Compiled | None:
        entry = self._disk.read(self.key(instance))
        return None if entry is None else Compiled(*pickle.loads(entry))

    def write(self, instance: Instance, compiled: Compiled) -> None:
        self._disk.write(self.key(instance), pickle.dumps(tuple(compiled), protocol=5))

    def mark_complete(self, instances: Iterable[Instance]) -> None:
        """Let every machine that can run the target select it, for as long as these kernels are in the cache."""
        _marks().write(self._prefix, pickle.dumps((self.target, sorted(map(self.key, instances))), protocol=5))


def require_writable() -> None:
    _kernels().require_writable()
    _marks().require_writable()


def _kernels() -> DiskCache:
    return DiskCache("cpu")


def _marks() -> DiskCache:
    return DiskCache("cpu-targets")


def complete_targets() -> list[Target]:
    """The targets that were marked with this version of the kernels, and still have all of them in the cache."""
    marks = _marks()
    entries = [marks.read(key) for key in marks.keys() if key.startswith(_BUILD)]  # noqa: SIM118
    marked = [pickle.loads(entry) for entry in entries if entry is not None]
    kept = set(_kernels().keys() if marked else ())
    return [target for target, keys in marked if kept.issuperset(keys)]
