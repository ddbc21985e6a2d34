"""A compiled kernel as Python calls it, and each thread's working memory."""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable
from typing import Any, Final, TypeAlias

from xnpy.backends.cpu.compiler import Parameter, entry_address
from xnpy.backends.cpu.memory import Block
from xnpy.kernels.cpu.target import SCRATCH_BYTES

Signature: TypeAlias = str | type[int] | type[float]

REST: Final = "..."

_Entry: Final = ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p)

as_argument: Final = functools.lru_cache(maxsize=1024)(ctypes.c_int64.from_param)
"""Converting its arguments is most of the cost of a ctypes call, so small ops keep them converted."""


def _parameter(part: Signature) -> Parameter:
    if not isinstance(part, str):
        return "scalar", "int64" if part is int else "float64"
    return ("rest", "int64") if part == REST else ("pointer", part)


class Entry:
    """A kernel for one signature.

    That is a dtype's name for each pointer, `int` or `float` for each scalar, and last `REST` for int64s that follow
    the arguments. `kind` comes before them all, and is fixed at compile time.
    """

    __slots__ = ("address", "call", "call_converted", "pack")

    def __init__(self, name: str, signature: tuple[Signature, ...], kind: str | None = None) -> None:
        self.address = entry_address(name, (*[("kind", kind)] * (kind is not None), *map(_parameter, signature)))  # type: ignore[arg-type]
        # ctypes lets go of the GIL for the call.
        self.call = _Entry(self.address)
        self.call_converted: Callable[..., None] = ctypes.CFUNCTYPE(None)(self.address)
        self.pack = struct.Struct("".join("d" if part is float else "q" for part in signature if part != REST)).pack


def int64s(*values: int) -> bytes:
    """What a kernel's `REST` parameter points to."""
    return struct.pack(f"{len(values)}q", *values)


class Fault:
    """Where a kernel leaves (1, value) for a bad id or position."""

    def __init__(self) -> None:
        self._words = (ctypes.c_int64 * 2)()
        self.address = ctypes.addressof(self._words)

    def take(self) -> tuple[int, int] | None:
        if not (mark := self._words[0]):
            return None
        self._words[0] = 0
        return mark, self._words[1]


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.scratch = ctypes.byref(ctypes.c_char.from_buffer(Block(SCRATCH_BYTES).array.data))
        """An argument that owns its memory: at exit Python clears a daemon thread's locals even during a kernel."""
        self.fault = Fault()
        self.tape: list[Any] | None = None
        """During a capture, where launches go instead of running."""


this_thread: Final = _ThisThread()
