"""The thread pool's Python half: how many workers there are, and how they sleep and wake."""

import collections
import contextlib
import ctypes
import functools
import math
import os
import threading
from pathlib import Path
from typing import Final

from xnpy.backends.cpu.entry import REST, Entry, this_thread
from xnpy.backends.cpu.memory import allocate
from xnpy.backends.settings import whole_number

MOST_THREADS: Final = 1024
_STATE_BYTES: Final = 512


def _cgroup_quotas(root: Path, membership: str) -> list[float]:
    """The CPU quotas, in cores, of this process's control groups and their ancestors."""
    quotas = []
    for line in membership.splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        names = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        own = Path(group.lstrip("/"))
        for folder in (own, *own.parents):
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(
                    int, " ".join((root / controllers / folder / name).read_text() for name in names).split()
                )
                if quota > 0:
                    quotas.append(quota / period)
    return quotas


def usable_cores(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The processors that affinity and control groups leave to this process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        cores = min([cores, *map(math.ceil, _cgroup_quotas(root, membership.read_text()))])
    return cores


@functools.cache
def _native() -> tuple[Entry, Entry]:
    return Entry("threads.share", ("int64", int, REST)), Entry("threads.serve", ("int64",))


class Pool:
    """Workers start on the first large op. They spin briefly between jobs, then sleep until the next one."""

    def __init__(self) -> None:
        self.size = min(whole_number("XNPY_NUM_THREADS", usable_cores(), least=1), MOST_THREADS)
        self.forget_workers()

    def forget_workers(self) -> None:
        """Start afresh, as a forked child must: it has none of the parent's threads."""
        self.memory, self.state, _ = allocate(_STATE_BYTES)
        ctypes.memset(self.state, 0, _STATE_BYTES)
        self.workers = 0
        self.sleepers: collections.deque[threading.Lock] = collections.deque()
        self.resizing = threading.Lock()

    def run(self, kernel: Entry, block: bytes, items: int, chunk: int) -> None:
        self.rouse(-(-items // chunk))
        share = _native()[0]
        share.call(share.pack(self.state, kernel.address) + block, chunk, items, this_thread.scratch)

    def rouse(self, chunks: int) -> None:
        """Have enough workers awake for a job of `chunks`."""
        if self.workers < self.size - 1 and chunks > 1:
            self._hire(_native()[1])
        if self.sleepers:
            self._wake(min(self.size, chunks) - 1)

    def _wake(self, wanted: int) -> None:
        with contextlib.suppress(IndexError):
            for _ in range(wanted - (self.workers - len(self.sleepers))):
                self.sleepers.pop().release()

    def _hire(self, serve: Entry) -> None:
        # If no more threads can be started, the callers do the work themselves.
        with self.resizing, contextlib.suppress(RuntimeError):
            while self.workers < self.size - 1:
                threading.Thread(target=self._work, args=(serve, self.memory), name="xnpy-cpu", daemon=True).start()
                self.workers += 1

    def _work(self, serve: Entry, _keeps_state_alive: object) -> None:
        alarm, block = threading.Lock(), serve.pack(self.state)
        alarm.acquire()
        while True:
            serve.call(block, 0, 0, this_thread.scratch)
            self.sleepers.append(alarm)
            alarm.acquire()


pool: Final = Pool()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=pool.forget_workers)
