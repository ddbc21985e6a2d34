"""Whose code serves an op on a backend."""

import inspect
from typing import Any, Final, Literal

from xnpy.core.backend import Backend
from xnpy.core.op import Op
from xnpy.core.rules import OPS

Origin = Literal["own", "composed", "host", "absent"]

_WITHOUT_A_DEFAULT: Final = ("memory_stats", "release_memory", "lend", "borrow", "adopt")


def _is_own(backend: Backend[Any], op: Op) -> bool:
    overridden = inspect.getattr_static(type(backend), op.name, None) is not vars(Backend).get(op.name)
    needed = [*op.declared_in.values(), *(["step_kinds"] if op.writes is None and op.is_declared else [])]
    return overridden and all(getattr(backend, declared) for declared in needed)


def serving_op(backend: Backend[Any], name: str) -> str:
    """The op that does the work of `name`: itself, unless it is a default that only hands its calls on."""
    op = OPS.get(name) or Op(name)
    return serving_op(backend, op.hands_to) if op.hands_to and not _is_own(backend, op) else name


def origin(backend: Backend[Any], name: str) -> Origin:
    """Whether a member is the backend's own code, a default on the device or on the host, or absent."""
    op = OPS.get(serving_op(backend, name)) or Op(name)
    if _is_own(backend, op):
        return "own"
    if name in _WITHOUT_A_DEFAULT:
        return "absent"
    return "host" if op.runs_on_host or (op.builds_on and origin(backend, op.builds_on) == "host") else "composed"
