"""Running a function while noting which of the user's code runs, and on which backends."""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, Final

from xnpy.core import hooks
from xnpy.core.graph.tracing import users_line
from xnpy.core.hooks import Call, Hook, this_thread
from xnpy.core.storage import AnyBackend
from xnpy.tensor.compile.coverage import Code
from xnpy.tensor.reflection import is_library

_MOST_EVENTS_IN_AN_OP: Final = 500
"""An op that calls more Python functions is compiling its kernel, which the observer would slow down."""

_WRAPPER: Final = __name__.rpartition(".")[0]


def _free_slot() -> tuple[Callable[[], object], Callable[[Any], None]] | None:
    """A debugger or a profiler may have one of Python's two slots for a callback."""
    slots = (sys.gettrace, sys.settrace), (sys.getprofile, sys.setprofile)
    return next(((get, put) for get, put in slots if get() is None), None)


def can_observe() -> bool:
    return _free_slot() is not None


def _is_called_by_xnpy(frame: FrameType | None) -> bool:
    """Whether this is a plugin's or an imported module's code, and no part of the function."""
    while frame and (module := str(frame.f_globals.get("__name__"))) != __name__:
        if module.startswith(("xnpy.", "importlib.")) and not module.startswith(_WRAPPER):
            return True
        frame = frame.f_back
    return False


class Observer:
    """A hook for one call. It passes the ops on to the hook that was there before."""

    def __init__(self) -> None:
        self.code: Code = {}
        self.backends: dict[AnyBackend, None] = {}
        self.ops = 0
        self.other_hook_at: str | None = None
        """Where the function set a hook of its own, such as `check_finite`."""
        self._outer, self._events_left = this_thread.hook, -1
        self._is_library: dict[object, bool] = {}

    def run(self, hook: Hook, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`hook` is this object, or one that hands its calls on to it."""
        slot = _free_slot()
        assert slot, "the caller has asked can_observe"
        get, self._put = slot
        callback, self._hook = self._sees, hook
        try:
            self._put(callback)
            return hooks.with_hook(hook, lambda: function(*args, **kwargs))
        finally:
            # The function may have started a debugger meanwhile.
            if get() == callback:
                self._put(None)
            del self._hook

    def _sees(self, frame: FrameType, event: str, _: object) -> None:
        if self._events_left > 0:
            self._events_left -= 1
            if not self._events_left:
                self._put(None)
        elif event == "call":
            module = frame.f_globals.get("__name__")
            if (library := self._is_library.get(module)) is None:
                library = self._is_library[module] = is_library(module)
            if not library:
                key = id(frame.f_globals), frame.f_code
                if key not in self.code and not _is_called_by_xnpy(frame):
                    self.code[key] = frame.f_globals
            elif this_thread.hook is not self._hook and not self.other_hook_at:
                caller = frame.f_back
                if caller and (id(caller.f_globals), caller.f_code) in self.code:
                    self.other_hook_at = users_line()

    def unobserved(self, work: Hook, call: Call) -> Any:
        if self._events_left >= 0:
            return work(call)
        try:
            self._events_left = _MOST_EVENTS_IN_AN_OP
            return work(call)
        finally:
            was_removed, self._events_left = not self._events_left, -1
            if was_removed:
                self._put(self._sees)

    def __call__(self, call: Call) -> Any:
        return self.unobserved(self.pass_on, call)

    def pass_on(self, call: Call) -> Any:
        self.ops += call.writes > 0
        self.backends[call.backend] = None
        return hooks.with_hook(self._outer, lambda: (self._outer or Call.run)(call))
