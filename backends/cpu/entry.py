"""A compiled kernel as Python calls it, and each thread's working memory."""

import ctypes
import functools
import struct
import threading
from typing import Any, Final

from xnpy.backends.cpu import arguments, compiler
from xnpy.backends.cpu.kernel_cache import Instance
from xnpy.backends.cpu.memory import Block
from xnpy.kernels.cpu.target import SCRATCH_BYTES

_Entry: Final = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)

as_argument: Final = functools.lru_cache(maxsize=1024)(ctypes.c_int64.from_param)
"""Converting its arguments is most of the cost of a ctypes call, so small ops keep them converted."""


class Entry:
    """The kernel "family.function", compiled for `choices`: its constants and its chosen dtypes, by name."""

    __slots__ = ("address", "call", "cycles", "name", "signature")

    def __init__(self, name: str, /, **choices: object) -> None:
        self.name = name
        self.address, self.signature, self.cycles = compiler.load(Instance(name, tuple(sorted(choices.items()))))
        self.call = _Entry(self.address)
        """Takes (block, start, stop, scratch), and lets go of the GIL while it runs."""


class Routine(Entry):
    """A part of the thread pool, whose caller packs its block and calls it directly."""

    __slots__ = ("pack",)

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self.pack = arguments.packer(name, self.signature)


def int64s(*values: int) -> bytes:
    """What a kernel's `Rest` parameter points to."""
    return struct.pack(f"{len(values)}q", *values)


class Fault:
    """Where a kernel leaves (1, value) for a bad id or position. It may add the argument's number and two bounds."""

    def __init__(self) -> None:
        self._words = (ctypes.c_int64 * 5)()
        self.address = ctypes.addressof(self._words)

    def take(self) -> tuple[int, ...] | None:
        if not self._words[0]:
            return None
        report, self._words[0] = tuple(self._words), 0
        return report


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.scratch = ctypes.byref(ctypes.c_char.from_buffer(Block(SCRATCH_BYTES).array.data))
        """A pointer that owns its memory. Python frees a daemon thread's locals at exit, even during a kernel."""
        self.fault = Fault()
        self.tape: list[Any] | None = None
        """During a capture, where launches go instead of running."""


this_thread: Final = _ThisThread()
