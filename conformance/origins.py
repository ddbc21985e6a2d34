"""Whose code serves an op on a backend."""

import inspect
from typing import Any, Final, Literal

from xnpy.core.backend import Backend
from xnpy.core.op import Op
from xnpy.core.rules import OPS

Origin = Literal["own", "composed", "host", "absent"]

_WITHOUT_A_DEFAULT: Final = ("memory_stats", "release_memory", "lend", "borrow", "adopt")


def origin(backend: Backend[Any], name: str) -> Origin:
    """Whether a member is the backend's own code, a default on the device or on the host, or absent."""
    op = OPS.get(name) or Op(name)
    overridden = inspect.getattr_static(type(backend), name, None) is not vars(Backend).get(name)
    needed = [*op.declared_in.values(), *(["step_kinds"] if op.writes is None and op.is_declared else [])]
    if overridden and all(getattr(backend, declared) for declared in needed):
        return "own"
    if name in _WITHOUT_A_DEFAULT:
        return "absent"
    if op.hands_to:
        return origin(backend, op.hands_to)
    return "host" if op.runs_on_host or (op.builds_on and origin(backend, op.builds_on) == "host") else "composed"
