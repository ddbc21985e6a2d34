"""Running a function while noting which of the user's code runs, and on which backends."""

import functools
import gc
import weakref
from collections.abc import Callable
from types import FrameType
from typing import Any, Final

from xnpy.core import hooks, setup_time
from xnpy.core.hooks import Call, Hook, this_thread
from xnpy.core.storage import AnyBackend
from xnpy.tensor.compile.coverage import Code
from xnpy.tensor.compile.starts import Starts

_WRAPPERS_MODULE: Final = __name__.rpartition(".")[0]
"""Its frames, and the cache's, lie between a function and a compiled one that it calls."""

can_observe: Final = Starts.is_available


def _note(code: Code, frame: FrameType) -> None:
    """Note the frame's code, if the compiled function itself has called it.

    Other code of the user's runs meanwhile too: a plugin's under xnpy, a module's under an import, and at any moment
    the garbage collector's callbacks, and the finalizers with which a plugin frees its memory.
    """
    if (key := (id(frame.f_globals), frame.f_code)) in code:
        return
    caller: FrameType | None = frame
    of_collector = [getattr(each, "__code__", None) for each in (*gc.callbacks, weakref.finalize.__call__)]
    while caller and (module := str(caller.f_globals.get("__name__"))) != __name__:
        if module.startswith(("xnpy.", "importlib.")) and not module.startswith(_WRAPPERS_MODULE):
            return
        if caller.f_code in of_collector or caller.f_code.co_name == "__del__":
            return
        caller = caller.f_back
    if caller:
        code[key] = frame.f_globals


class Observer:
    """A hook for one call. It passes the ops on to the hook that was there before."""

    def __init__(self) -> None:
        self.code: Code = {}
        self.backends: dict[AnyBackend, None] = {}
        self.ops, self.seconds = 0, 0.0
        """The seconds leave out the time for compiling kernels."""
        self._outer, self.starts = this_thread.hook, Starts(functools.partial(_note, self.code))

    def run(self, hook: Hook, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """`hook` is this object, or one that hands its calls on to it."""
        start = setup_time.clock()
        result = self.starts.during(lambda: hooks.with_hook(hook, lambda: function(*args, **kwargs)))
        self.seconds = setup_time.clock() - start
        return result

    def __call__(self, call: Call) -> Any:
        return self.starts.paused(self.pass_on, call)

    def pass_on(self, call: Call) -> Any:
        self.backends[call.backend] = None
        self.ops += call.writes > 0
        return hooks.with_hook(self._outer, functools.partial(self._outer or Call.run, call))
