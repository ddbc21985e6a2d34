"""Running a kernel: on the calling thread if the work is small, else in chunks on the pool."""

import ctypes
import functools
from collections.abc import Callable
from typing import Final

from xnpy.backends.cpu import arguments
from xnpy.backends.cpu.entry import Entry, as_argument, this_thread
from xnpy.backends.cpu.tape import Launch
from xnpy.backends.cpu.threads import pool
from xnpy.core.dtypes import DType
from xnpy.core.errors import out_of_range
from xnpy.core.rules import OPS
from xnpy.core.scalars import wrap
from xnpy.kernels.cpu.target import CHUNKS_PER_THREAD

_ZERO: Final = as_argument(0)

_WORTH_SHARING: Final = 16_000
"""The cycles from which a job is shared among threads. Handing it out costs a few thousand."""


class Kernel(Entry):
    """`run(items, cycles, **arguments)` does `items` work items of about `cycles` each.

    The arguments are those of the kernel's `def`, with a pointer as its address. The items' results must not depend on
    how they are grouped.
    """

    __slots__ = ("_call_converted", "run")

    def __init__(self, name: str, /, **choices: object) -> None:
        super().__init__(name, **choices)
        self._call_converted: Callable[..., None] = ctypes.CFUNCTYPE(None)(self.address)
        self.run = arguments.runner(name, self.signature, self._launch)

    def prepare(self, items: int, cycles: float, /, **all_but_the_addresses: object) -> Callable[..., None]:
        """A launch that needs only the addresses, for a caller that keeps it with a plan."""
        return arguments.preparer(self.name, self.signature, self._launch)(items, cycles, **all_but_the_addresses)

    def _launch(self, block: bytes, items: int, cycles: float) -> None:
        if items * cycles < _WORTH_SHARING or items == 1 or pool.size == 1:
            chunk = items
        else:
            chunks = min(pool.size * CHUNKS_PER_THREAD, int(2 * items * cycles) // _WORTH_SHARING)
            chunk = -(-items // (chunks if chunks < pool.size else chunks - chunks % pool.size))
            # Where items are elements, chunks should end on cache lines.
            chunk += -chunk % 64 if chunk > 1024 else 0
        if (tape := this_thread.tape) is not None:
            tape.append(Launch(self, block, items, chunk))
        elif chunk >= items:
            self._call_converted(block, _ZERO, as_argument(items), this_thread.scratch)
        else:
            pool.run(self, block, items, chunk)


@functools.cache
def kernel(name: str, /, **choices: object) -> Kernel:
    """Compiled or loaded on first use."""
    return Kernel(name, **choices)


@functools.cache
def kernel_for(name: str, dtype: DType, parameters: DType | None = None, /) -> Kernel:
    """A kernel whose only choices are its dtype and its parameters'. Without keywords, the look-up costs less."""
    return kernel(name, dtype=dtype.name, **({"parameters": parameters.name} if parameters else {}))


def run_in_python(step: Callable[[], None]) -> None:
    """Do work that is not a kernel's, in a way that a capture can record."""
    if (tape := this_thread.tape) is None:
        step()
    else:
        tape.append(step)


def _raise_if(explain: Callable[..., Exception]) -> None:
    """Raise if the last kernel reported a fault. During a capture, leave `explain` with its launch for the replay."""
    if (tape := this_thread.tape) is not None:
        tape[-1] = tape[-1]._replace(explain=explain)
    elif report := this_thread.fault.take():
        raise explain(*report[1:])


def raise_if_faulted(op: str, argument: str, dtype: DType, low: int, high: int) -> None:
    """Call this after a kernel that checks that an argument's integers are from `low` to `high`."""
    # Kernels report an int64, in which a uint64 from 2**63 on would read as negative.
    _raise_if(lambda bad, *_: out_of_range(op, argument, wrap(bad, dtype), low, high))


def raise_if_reported(op: str) -> None:
    """Call this after a kernel that checks several arguments, and reports which was bad."""
    record = OPS[op]
    _raise_if(lambda bad, which, low, high: record.error_for(op, record.checks_on_device[which], bad, low, high))


def piece_size(total: int, most: int, multiple: int, others: int) -> int:
    """How much of an axis one work item takes, given `others` items along the other axes.

    The pieces are even, at most `most` long, and numerous enough to keep every thread equally busy.
    """
    pieces = -(-total // most)
    if pieces * others < 4 * pool.size:
        while pieces * others % pool.size and total // pieces > 2 * multiple:
            pieces += 1
    size = -(-total // pieces)
    return size + -size % multiple
