"""Running a kernel: on the calling thread if the work is small, else in chunks on the pool."""

import functools
from collections.abc import Callable
from typing import Final, TypeVar, cast

from xnpy.backends.cpu.entry import Entry, Signature, this_thread
from xnpy.backends.cpu.threads import pool

F = TypeVar("F", bound=Callable[..., object])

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
            self.call(block, 0, items, this_thread.scratch)
            return
        chunks = min(pool.size * _CHUNKS_PER_THREAD, int(2 * items * cycles) // _WORTH_SHARING)
        chunk = -(-items // (chunks if chunks < pool.size else chunks - chunks % pool.size))
        # Where items are elements, chunks should end on cache lines.
        pool.run(self, block, items, chunk + -chunk % 64 if chunk > 1024 else chunk)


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
