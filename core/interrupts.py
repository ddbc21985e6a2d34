"""Work that Ctrl-C must not stop half way."""

import contextlib
import ctypes
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, TypeVar

Result = TypeVar("Result")


def _set_python_handler(number: int, handler: Any) -> None:
    """Set only Python's handler. `signal.signal` alone would also replace the host program's native one and flags."""
    if sys.platform == "win32":
        signal.signal(number, handler)
        return
    native, sigaction = ctypes.create_string_buffer(512), ctypes.CDLL(None).sigaction
    sigaction(number, None, native)
    # A subinterpreter has no handlers, and may not set one.
    with contextlib.suppress(ValueError):
        signal.signal(number, handler)
    sigaction(number, native, None)


def shielded(work: Callable[[], Result]) -> Result:
    """Run `work`, and only then the Python handlers of the signals that came meanwhile.

    An import or a compile that is stopped half way can leave a library broken for good.
    """
    if threading.get_ident() != threading.main_thread().ident:
        return work()
    handlers: dict[int, Any] = {
        each: found for each in signal.valid_signals() if callable(found := signal.getsignal(each))
    }
    waiting: dict[int, FrameType | None] = {}
    is_over = False

    def postpone(number: int, frame: FrameType | None) -> None:
        if is_over:
            handlers[number](number, frame)
        else:
            waiting[number] = frame

    try:
        for number in handlers:
            _set_python_handler(number, postpone)
        return work()
    finally:
        is_over = True
        for number, handler in handlers.items():
            if signal.getsignal(number) is postpone:
                _set_python_handler(number, handler)
        for number, frame in waiting.items():
            handlers[number](number, frame)
