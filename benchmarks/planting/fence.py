"""A page that cannot be touched on each side of the cpu backend's scratch memory, so that an overrun is a crash.

Conformance puts guard zones around an op's buffers, but it cannot reach a backend's own memory.
"""

import ctypes
import mmap

import numpy as np

from xnpy.backends.cpu import entry

_NO_ACCESS = 0


class _FencedBlock:
    def __init__(self, size: int) -> None:
        # Private, or a forked child would share its scratch with the parent.
        pages = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE, access=mmap.ACCESS_COPY), np.uint8)
        self.array = pages[mmap.PAGESIZE : -mmap.PAGESIZE]
        for fence in (pages, pages[-mmap.PAGESIZE :]):
            if ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence.ctypes.data), mmap.PAGESIZE, _NO_ACCESS):
                raise OSError("mprotect failed")


def fence_scratch() -> None:
    """For all threads, as long as no kernel has run yet."""
    vars(entry)["Block"] = _FencedBlock
    entry.this_thread.scratch = type(entry.this_thread)().scratch
