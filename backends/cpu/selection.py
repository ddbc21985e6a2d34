"""The one target that this process uses."""

import os
from typing import Final, NamedTuple

from xnpy.backends.cpu import targets
from xnpy.backends.cpu.kernel_cache import complete_targets
from xnpy.core.errors import ArgumentError, needs
from xnpy.kernels.cpu.target import Target

VARIABLE: Final = "XNPY_CPU_TARGET"


class Selection(NamedTuple):
    target: Target
    reason: str


_made: Final[dict[None, Selection]] = {}
"""At most one entry. `setdefault` is atomic, so threads that start together agree without a lock."""


def selected() -> Selection:
    """Made on first use and never changed, since kernels and their callers must agree on the sizes of tiles."""
    return _made.get(None) or _made.setdefault(None, _select())


def select_if_open(target: Target, reason: str) -> None:
    """Use `target`, which this machine must be able to run, unless the selection has been made."""
    _made.setdefault(None, Selection(target, reason))


def requested() -> Target | None:
    """What the environment asks for, whether or not this machine can run it."""
    name = os.environ.get(VARIABLE, "").strip()
    return targets.named(name, "environment", VARIABLE) if name else None


def _select() -> Selection:
    if target := requested():
        if lacking := targets.lacking(target):
            problem = needs("environment", VARIABLE, "a target that this processor can run", repr(target.cpu))
            raise ArgumentError(f"{problem}, which needs {', '.join(lacking)}")
        return Selection(target, f"set by {VARIABLE}")
    # Only complete targets count. A few kernels that some program left behind say nothing about what is best here.
    usable = [target for target in complete_targets() if not targets.lacking(target)]
    best = max(usable, key=targets.rank, default=targets.native())
    return Selection(best, "native" if best == targets.native() else "prebuilt in the kernel cache")
