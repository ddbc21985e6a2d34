"""Hearing of each Python function that starts on this thread, in the cheapest way that the interpreter has."""

import os
import sys
import threading
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, Final, TypeAlias, TypeVar

from xnpy.tensor.reflection import is_library

Result = TypeVar("Result")
Listener: TypeAlias = Callable[[FrameType], None]
"""Gets the frames whose code is no library's."""


class _Tracing:
    """For Python 3.11. A debugger or a profiler may have one of its two slots for a callback."""

    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._is_library: dict[object, bool] = {}

    @staticmethod
    def is_available() -> bool:
        return sys.gettrace() is None or sys.getprofile() is None

    def during(self, work: Callable[[], Result]) -> Result:
        slots: Any = (sys.gettrace, sys.settrace) if sys.gettrace() is None else (sys.getprofile, sys.setprofile)
        self._get, self._put = slots
        try:
            self._put(self._hears)
            return work()
        finally:
            # The function may have started a debugger, whose callback must stay. If Ctrl-C interrupts the check for
            # that, the callback is removed all the same.
            is_ours = True
            try:
                is_ours = self._get() == self._hears
            finally:
                if is_ours:
                    self._put(None)

    def _hears(self, frame: FrameType, event: str, _: object) -> None:
        if (library := self._is_library.get(module := frame.f_globals.get("__name__"))) is None:
            library = self._is_library[module] = is_library(module)
        if not library:
            self._listener(frame)

    def paused(self, work: Callable[[Any], Result], argument: object) -> Result:
        """Tracing makes all Python several times slower, and an op may have a kernel to compile."""
        if (callback := self._get()) != self._hears:
            return work(argument)
        try:
            self._put(None)
            return work(argument)
        finally:
            self._put(callback)


if sys.version_info < (3, 12):
    Starts = _Tracing
else:
    _TOOLS: Final = (3, 4)
    """Python has set the other numbers aside for debuggers, coverage, profilers and optimisers."""

    class Starts:
        """Python stops reporting a library's function after its first start, so this costs next to nothing."""

        _listeners: Final[dict[int, Listener]] = {}
        """By thread. The events are for the whole process, and are on while this holds any."""
        _lock, _tool = threading.RLock(), None

        def __init__(self, listener: Listener) -> None:
            self._listener = listener

        @classmethod
        def is_available(cls) -> bool:
            with cls._lock:
                for tool in _TOOLS:
                    if cls._tool is None and not sys.monitoring.get_tool(tool):
                        sys.monitoring.use_tool_id(tool, "xnpy.compile")
                        sys.monitoring.register_callback(tool, sys.monitoring.events.PY_START, cls._hears)
                        cls._tool = tool
            return cls._tool is not None and threading.get_ident() not in cls._listeners

        def during(self, work: Callable[[], Result]) -> Result:
            thread = threading.get_ident()
            try:
                self._listeners[thread] = self._listener
                self._switch()
                return work()
            finally:
                del self._listeners[thread]
                self._switch()

        @classmethod
        def _switch(cls) -> None:
            with cls._lock:
                if cls._tool is not None:
                    sys.monitoring.set_events(cls._tool, sys.monitoring.events.PY_START if cls._listeners else 0)

        @classmethod
        def _hears(cls, code: CodeType, offset: int) -> object:
            frame = sys._getframe(1)
            if is_library(frame.f_globals.get("__name__")):
                return sys.monitoring.DISABLE
            if listener := cls._listeners.get(threading.get_ident()):
                listener(frame)
            return None

        def paused(self, work: Callable[[Any], Result], argument: object) -> Result:
            return work(argument)

        @classmethod
        def _forget_other_threads(cls) -> None:
            cls._lock = threading.RLock()
            for thread in cls._listeners.keys() - {threading.get_ident()}:
                del cls._listeners[thread]
            cls._switch()

    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=Starts._forget_other_threads)
