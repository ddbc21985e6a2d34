"""The thread pool's Python half: how many workers there are, and how they sleep and wake."""

import contextlib
import ctypes
import functools
import os
import queue
import threading
from typing import Final

from xnpy.backends.cpu.entry import Entry, Routine, this_thread
from xnpy.backends.cpu.memory import Block
from xnpy.backends.settings import whole_number
from xnpy.core.cores import usable_cores
from xnpy.kernels.cpu.target import CHUNKS_PER_THREAD, CLAIM_WORDS, FIRST_CLAIM

MOST_THREADS: Final = 1024
_STATE_BYTES: Final = 8 * (FIRST_CLAIM + MOST_THREADS * CHUNKS_PER_THREAD * CLAIM_WORDS)


@functools.cache
def _native() -> tuple[Routine, Routine]:
    return Routine("threads.share"), Routine("threads.serve")


class Pool:
    """Workers start on the first large op. They spin briefly between jobs, then sleep until the next one."""

    def __init__(self) -> None:
        self.size = min(whole_number("XNPY_NUM_THREADS", usable_cores(), least=1), MOST_THREADS)
        self.forget_workers()

    def forget_workers(self) -> None:
        """Start afresh, as a forked child must: it has none of the parent's threads."""
        self.memory = Block(_STATE_BYTES)
        self.state = self.memory.address
        ctypes.memset(self.state, 0, _STATE_BYTES)
        self.workers = self.asleep = 0
        self.is_busy = False
        self.alarms: queue.SimpleQueue[None] = queue.SimpleQueue()
        self.resizing = threading.Lock()

    def run(self, kernel: Entry, block: bytes, items: int, chunk: int) -> None:
        share = _native()[0]
        job = share.pack(pool=self.state, threads=self.size, entry=kernel.address, block=block)
        self.call(share, job, chunk, items, -(-items // chunk))

    def call(self, routine: Routine, block: bytes, start: int, stop: int, chunks: int) -> None:
        """Call a routine that hands out up to `chunks` at a time."""
        try:
            self.is_busy = True
            self._rouse(chunks)
            routine.call(block, start, stop, this_thread.scratch)
        finally:
            self.is_busy = False

    def _rouse(self, chunks: int) -> None:
        """Have enough workers awake for a job of `chunks`."""
        if self.workers < self.size - 1 and chunks > 1:
            self._hire(_native()[1])
        while self.asleep > 0 and self.workers - self.asleep < min(self.size, chunks) - 1:
            self.asleep -= 1
            self.alarms.put(None)

    def _hire(self, serve: Routine) -> None:
        # If no more threads can be started, the callers do the work themselves.
        with self.resizing, contextlib.suppress(RuntimeError):
            while self.workers < self.size - 1:
                arguments = serve, self.workers + 1, self.memory
                threading.Thread(target=self._work, args=arguments, name="xnpy-cpu", daemon=True).start()
                self.workers += 1

    def _work(self, serve: Routine, number: int, _keeps_state_alive: object) -> None:
        """A worker's life. It holds the pool's memory itself, since it may still be spinning on that at exit."""
        block = serve.pack(pool=self.state)
        while True:
            serve.call(block, number, 0, this_thread.scratch)
            # A job may have begun while this thread waited for the GIL, and its caller took it to be awake.
            if not self.is_busy:
                self.asleep += 1
                self.alarms.get()


pool: Final = Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.forget_workers)
