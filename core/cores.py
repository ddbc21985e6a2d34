"""How many processors this process may use."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path


def _hierarchies(root: Path, controllers: str) -> Iterator[tuple[Path, tuple[str, ...]]]:
    """The folders where a line of /proc/self/cgroup may keep a CPU quota, with the files that hold it."""
    if not controllers:
        yield root, ("cpu.max",)
    elif "cpu" in controllers.split(","):
        # Version 1 names the folder after its controllers, but not always in the order that /proc gives.
        for folder in root.iterdir():
            if "cpu" in folder.name.split(","):
                yield folder, ("cpu.cfs_quota_us", "cpu.cfs_period_us")


def _quotas(root: Path, membership: str) -> Iterator[float]:
    """The CPU quotas, in cores, of this process's control groups and their ancestors."""
    for line in membership.splitlines():
        _, controllers, group = line.split(":", 2)
        own = Path(group.lstrip("/"))
        for hierarchy, names in _hierarchies(root, controllers):
            for folder in (own, *own.parents):
                with contextlib.suppress(OSError, ValueError):
                    quota, period = map(
                        int, " ".join((hierarchy / folder / name).read_text() for name in names).split()
                    )
                    if quota > 0:
                        yield quota / period


def usable_cores(root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")) -> int:
    """The processors that affinity and control groups leave to this process."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    with contextlib.suppress(OSError, ValueError):
        cores = min([cores, *map(math.ceil, _quotas(root, membership.read_text()))])
    return cores
