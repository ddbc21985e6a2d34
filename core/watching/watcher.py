"""The one hook that serves all of a thread's open blocks, so that a check never counts as an op's time."""

from __future__ import annotations

import dataclasses
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Final, Literal, Self, TypeAlias

from xnpy.core import hooks
from xnpy.core.definition import signatures
from xnpy.core.errors import ArgumentError
from xnpy.core.graph.current import current_tracer
from xnpy.core.hooks import Call
from xnpy.core.watching.timing import Lap, timed

Origin: TypeAlias = Literal["own", "composed", "host"]

_NO_WORK: Final = frozenset({"alloc_uninit", "slice", "storage_len", "storage_is_empty", "cst", "from_numpy"})
"""The ops that no block is told of. `cst` and `from_numpy` leave their work to `fill` and `upload`."""


class Block(ABC):
    """A `with` block that is told of each op which its thread calls, but not of the ops that those are made of."""

    _name: str
    _is_timing: bool
    _watcher: Watcher | None = None

    @abstractmethod
    def _expect(self, call: Call) -> Callable[[Lap | None, Origin], None]:
        """Called before the op runs. The result is called after it, with its time if any open block wants times."""

    def __enter__(self) -> Self:
        if tracer := current_tracer():
            tracer.watched_inside(self._name)
        if self._watcher:
            raise ArgumentError(f"{self._name}: this block is open already; call {self._name}() again for another")
        hook = hooks.this_thread.hook
        self._watcher = watcher = hook if isinstance(hook, Watcher) else Watcher(hook)
        watcher.blocks += (self,)
        hooks.this_thread.hook = watcher
        return self

    def __exit__(self, *_: object) -> None:
        # Generators and tasks may end their blocks in any order.
        if watcher := self._watcher:
            watcher.blocks = tuple(block for block in watcher.blocks if block is not self)
            self._watcher = None
            watcher.leave_if_idle()


@dataclasses.dataclass
class _Running:
    """An op that has begun, and the ops that it has called so far."""

    op: str
    is_default: bool = False
    parts: list[str] = dataclasses.field(default_factory=list)

    def note_call_of(self, op: str) -> None:
        """Find out from the stack whether the default is running: an override may decline, or call `super()`."""
        default, frame = getattr(signatures.get(self.op), "declared", None), sys._getframe(2)
        while frame.f_back and frame.f_code is not Watcher.__call__.__code__ and not self.is_default:
            self.is_default = op == self.op or (default is not None and frame.f_code is default.__code__)
            frame = frame.f_back

    @property
    def leaves(self) -> list[str]:
        """The ops in which the backend's own code did the work."""
        return self.parts if self.is_default else [self.op]

    @property
    def origin(self) -> Origin:
        """A default that only passes its call on to one op costs nothing, so it counts as the backend's own."""
        if self.is_default and ("to_numpy" in self.parts or self.parts == ["upload"]):
            return "host"
        return "composed" if len(self.leaves) > 1 else "own"


class Watcher:
    """The hook. It runs each call, and tells the open blocks of those that the user's code made."""

    def __init__(self, outer: hooks.Hook | None) -> None:
        self.blocks: tuple[Block, ...] = ()
        self._outer = outer
        self._running: _Running | None = None

    @property
    def wants_fused_calls(self) -> bool:
        """Whether compiled functions replay. A check runs them uncompiled, so that it sees each op by itself."""
        return self._outer is None and all(block._is_timing for block in self.blocks)

    def leave_if_idle(self) -> None:
        if not self.blocks and hooks.this_thread.hook is self:
            hooks.this_thread.hook = self._outer

    def __call__(self, call: Call) -> Any:
        run, op, parent = self._outer or Call.run, call.method.op.name, self._running
        if parent and not parent.parts:
            parent.note_call_of(op)
        if op in _NO_WORK or not self.blocks:
            # The last block may have ended on another thread, which could not reach this one's hook.
            self.leave_if_idle()
            return run(call)
        blocks = () if parent else self.blocks
        reports = [block._expect(call) for block in blocks]
        try:
            self._running = running = _Running(op)
            result, lap = timed(call, run) if any(block._is_timing for block in blocks) else (run(call), None)
        finally:
            self._running = parent
        if parent:
            parent.parts += running.leaves
        for report in reports:
            report(lap, running.origin)
        return result
