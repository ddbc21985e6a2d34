"""Running a kernel: on the calling thread if the work is small, else in chunks on the pool."""

import functools
from collections.abc import Callable
from typing import Final, TypeVar, cast

from xnpy.backends.cpu.entry import Entry, Signature, as_argument, this_thread
from xnpy.backends.cpu.tape import Launch
from xnpy.backends.cpu.threads import pool

F = TypeVar("F", bound=Callable[..., object])

_ZERO: Final = as_argument(0)

_WORTH_SHARING: Final = 16_000
"""In cycles. Handing out work costs a few thousand."""

_CHUNKS_PER_THREAD: Final = 4
"""More than one, so that the others can make up for a thread that is held up."""


class Kernel(Entry):
    __slots__ = ()

    def run(self, items: int, cycles: float, *arguments: float, rest: bytes = b"") -> None:
        """Do `items` work items of about `cycles` each. Their results must not depend on how they are grouped."""
        block = self.pack(*arguments) + rest
        if items * cycles < _WORTH_SHARING or items == 1 or pool.size == 1:
            chunk = items
        else:
            chunks = min(pool.size * _CHUNKS_PER_THREAD, int(2 * items * cycles) // _WORTH_SHARING)
            chunk = -(-items // (chunks if chunks < pool.size else chunks - chunks % pool.size))
            # Where items are elements, chunks should end on cache lines.
            chunk += -chunk % 64 if chunk > 1024 else 0
        if (tape := this_thread.tape) is not None:
            tape.append(Launch(self, block, items, chunk))
        elif chunk >= items:
            self.call_converted(block, _ZERO, as_argument(items), this_thread.scratch)
        else:
            pool.run(self, block, items, chunk)


def run_in_python(step: Callable[[], None]) -> None:
    """Do work that is not a kernel's, in a way that a capture can record."""
    if (tape := this_thread.tape) is None:
        step()
    else:
        tape.append(step)


def raise_if_faulted(explain: Callable[[int], Exception]) -> None:
    """Call this after a kernel that checks values. `explain` makes the error for a bad one."""
    if (tape := this_thread.tape) is not None:
        tape[-1] = tape[-1]._replace(explain=explain)
    elif report := this_thread.fault.take():
        raise explain(report[1])


def _cached(function: F) -> F:
    # mypy does not count the classes in a signature as hashable.
    return cast(F, functools.cache(function))


@_cached
def kernel(name: str, *signature: Signature) -> Kernel:
    """The kernel "family.function" for a signature, compiled or loaded on first use."""
    return Kernel(name, signature)


@_cached
def kernel_of_kind(name: str, kind: str, *signature: Signature) -> Kernel:
    """Likewise, for a kernel whose first parameter is a kind."""
    return Kernel(name, signature, kind)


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
