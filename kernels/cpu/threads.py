"""The thread pool's native half: one job at a time, in chunks that any thread may claim.

The caller claims chunks too, so it waits for a worker that is asleep or descheduled only if that one holds a chunk.
"""

from typing import Any

from xnpy.kernels.cpu.inline import helper, inline
from xnpy.kernels.cpu.simd import Operand, Pointer, Vec, address_of, as_vec, call_entry, spin_hint, yield_thread

# Positions in the pool's int64 state. The counters that threads write at the same time have a cache line each.
_TAKEN, _HELD, _UNCLAIMED, _UNFINISHED, _ENTRY, _BLOCK, _ITEMS, _CHUNK, _CHUNKS = 0, 1, 16, 32, 48, 49, 50, 51, 52

_SPINS_PER_YIELD = 256
_IDLE_YIELDS = 64
"""A worker sleeps after this many yields without work, which is a few hundred microseconds."""


@inline
def _read(counter: Pointer) -> Vec:
    return counter.atomic_load()


@inline
def _add(counter: Pointer, amount: int) -> Vec:
    return counter.atomic("add", amount)


@inline
def _exchange(counter: Pointer, value: int) -> Any:
    return counter.atomic("xchg", value)


@inline
def _call(entry: int, block: Operand, start: int, stop: int, scratch: Pointer) -> None:
    call_entry(as_vec(entry), as_vec(block), as_vec(start), as_vec(stop), scratch)


_address: Any = inline(address_of)
_pause, _yield = inline(spin_hint), inline(yield_thread)


@helper
def _do_a_chunk(pool: Pointer, scratch: Pointer) -> bool:
    if _read(pool + _UNCLAIMED) <= 0:
        return False
    left = _add(pool + _UNCLAIMED, -1)
    if left <= 0:
        return False
    # The job cannot end while this chunk is unfinished, so its fields are safe to read now.
    start = (pool[_CHUNKS] - left) * pool[_CHUNK]
    _call(pool[_ENTRY], pool[_BLOCK], start, min(start + pool[_CHUNK], pool[_ITEMS]), scratch)
    _add(pool + _UNFINISHED, -1)
    return True


@helper
def _hand_out(pool: Pointer, entry: int, block: int, items: int, chunk: int, scratch: Pointer) -> None:
    chunks = (items + chunk - 1) // chunk
    pool[_ENTRY], pool[_BLOCK], pool[_ITEMS], pool[_CHUNK], pool[_CHUNKS] = entry, block, items, chunk, chunks
    _exchange(pool + _UNFINISHED, chunks)
    _exchange(pool + _UNCLAIMED, chunks)
    while _do_a_chunk(pool, scratch):
        pass
    spins = 0
    while _read(pool + _UNFINISHED) > 0:
        spins += 1
        _pause()
        if spins % _SPINS_PER_YIELD == 0:
            _yield()


def share(chunk: int, items: int, scratch: Pointer, pool: Pointer, entry: int, block: Pointer) -> None:
    """Run a kernel's items with the workers' help, or alone if another caller has them."""
    if _exchange(pool + _TAKEN, 1):
        _call(entry, _address(block), 0, items, scratch)
        return
    _hand_out(pool, entry, _address(block), items, chunk, scratch)
    _exchange(pool + _TAKEN, 0)


def replay(wants_help: int, count: int, scratch: Pointer, pool: Pointer, fault: Pointer, launches: Pointer) -> None:
    """Run `count` launches, each (entry, block, items, chunk). After one that faults, stop and mark which it was."""
    has_help = wants_help != 0 and _exchange(pool + _TAKEN, 1) == 0
    if has_help:
        _exchange(pool + _HELD, 1)
    for number in range(count):
        launch = launches + 4 * number
        if has_help and launch[3] < launch[2]:
            _hand_out(pool, launch[0], launch[1], launch[2], launch[3], scratch)
        else:
            _call(launch[0], launch[1], 0, launch[2], scratch)
        if fault[0]:
            fault[0] = number + 1
            break
    if has_help:
        _exchange(pool + _HELD, 0)
        _exchange(pool + _TAKEN, 0)


def serve(start: int, stop: int, scratch: Pointer, pool: Pointer) -> None:
    """A worker's loop. It returns after a while without work, but not during a replay, which could not wake it."""
    spins = 0
    while spins < _IDLE_YIELDS * _SPINS_PER_YIELD or _read(pool + _HELD) > 0:
        spins = 0 if _do_a_chunk(pool, scratch) else spins + 1
        _pause()
        if spins % _SPINS_PER_YIELD == _SPINS_PER_YIELD - 1:
            _yield()
