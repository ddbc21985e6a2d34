"""The thread pool's native half: one job at a time, in chunks that any thread may claim.

The caller claims chunks too, so it waits for a worker that is asleep or descheduled only if that one holds a chunk.
Each thread prefers its own stretch of the chunks, since its cache still holds that part of the last job's result.
"""

from xnpy.kernels.cpu.language import Int64s, Pointer, Rest, call_entry, helper, kernel, spin_hint, yield_thread
from xnpy.kernels.cpu.target import CLAIM_WORDS, FIRST_CLAIM

# Positions in the pool's int64 state. The counters that threads write at the same time have a cache line each.
_TAKEN, _HELD, _UNCLAIMED, _UNFINISHED = 0, 1, 16, 32
_ENTRY, _BLOCK, _ITEMS, _CHUNK, _CHUNKS, _THREADS, _JOB = range(48, 55)

_SPINS_PER_YIELD = 256
_IDLE_YIELDS = 64
"""A worker sleeps after this many yields without work, which is a few hundred microseconds."""


@helper
def _claim(pool: Pointer, thread: int) -> int:
    """Claim a chunk. One is free for each thread that has lowered `_UNCLAIMED`.

    A thread searches its own stretch upwards, and then the others downwards, away from where their owners begin.
    """
    chunks, threads, job = pool[_CHUNKS], pool[_THREADS], pool[_JOB]
    first, end = thread % threads * chunks // threads, (thread % threads + 1) * chunks // threads
    chunk: int = first
    for turn in range(chunks):
        chunk = first + turn if first + turn < end else (end - 1 - turn) % chunks
        # A claim holds the number of the last job in which this chunk was claimed.
        claim = pool + (FIRST_CLAIM + chunk * CLAIM_WORDS)
        if claim.atomic_load() != job and claim.atomic_exchange(job) != job:
            break
    return chunk


@helper
def _do_a_chunk(pool: Pointer, thread: int, scratch: Pointer) -> bool:
    if (pool + _UNCLAIMED).atomic_load() <= 0 or (pool + _UNCLAIMED).atomic_add(-1) <= 0:
        return False
    # The job cannot end while this chunk is unfinished, so its fields are safe to read now.
    start = _claim(pool, thread) * pool[_CHUNK]
    call_entry(pool[_ENTRY], pool[_BLOCK], start, min(start + pool[_CHUNK], pool[_ITEMS]), scratch)
    (pool + _UNFINISHED).atomic_add(-1)
    return True


@helper
def _hand_out(pool: Pointer, threads: int, entry: int, block: int, items: int, chunk: int, scratch: Pointer) -> None:
    chunks = (items + chunk - 1) // chunk
    pool[_ENTRY], pool[_BLOCK], pool[_ITEMS], pool[_CHUNK], pool[_CHUNKS] = entry, block, items, chunk, chunks
    pool[_THREADS], pool[_JOB] = threads, pool[_JOB] + 1
    (pool + _UNFINISHED).atomic_exchange(chunks)
    (pool + _UNCLAIMED).atomic_exchange(chunks)
    while _do_a_chunk(pool, 0, scratch):
        pass
    spins = 0
    while (pool + _UNFINISHED).atomic_load() > 0:
        spins += 1
        spin_hint()
        if spins % _SPINS_PER_YIELD == 0:
            yield_thread()


@kernel
def share(chunk: int, items: int, scratch: Pointer, pool: Int64s, threads: int, entry: int, block: Rest) -> None:
    """Run a kernel's items with the workers' help, or alone if another caller has them."""
    if (pool + _TAKEN).atomic_exchange(1):
        call_entry(entry, block.address(), 0, items, scratch)
        return
    _hand_out(pool, threads, entry, block.address(), items, chunk, scratch)
    (pool + _TAKEN).atomic_exchange(0)


@kernel
def replay(threads: int, count: int, scratch: Pointer, pool: Int64s, fault: Int64s, launches: Rest) -> None:
    """Run `count` launches, each (entry, block, items, chunk). After one that faults, stop and mark which it was."""
    has_help = threads > 1 and (pool + _TAKEN).atomic_exchange(1) == 0
    if has_help:
        (pool + _HELD).atomic_exchange(1)
    for number in range(count):
        launch = launches + 4 * number
        if has_help and launch[3] < launch[2]:
            _hand_out(pool, threads, launch[0], launch[1], launch[2], launch[3], scratch)
        else:
            call_entry(launch[0], launch[1], 0, launch[2], scratch)
        if fault[0]:
            fault[0] = number + 1
            break
    if has_help:
        (pool + _HELD).atomic_exchange(0)
        (pool + _TAKEN).atomic_exchange(0)


@kernel
def serve(thread: int, stop: int, scratch: Pointer, pool: Int64s) -> None:
    """A worker's loop. It returns after a while without work, but not during a replay, which could not wake it."""
    spins = 0
    while spins < _IDLE_YIELDS * _SPINS_PER_YIELD or (pool + _HELD).atomic_load() > 0:
        spins = 0 if _do_a_chunk(pool, thread, scratch) else spins + 1
        spin_hint()
        if spins % _SPINS_PER_YIELD == _SPINS_PER_YIELD - 1:
            yield_thread()
