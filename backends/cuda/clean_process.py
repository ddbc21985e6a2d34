"""A child process for compiles that this one cannot be trusted with.

NVRTC keeps some optimizer options from one compile to all later ones, and cuDNN sets such options for its own kernels.
Ours then come out differently, some at half the speed, and would stay so in the disk cache.
"""

import atexit
import contextlib
import logging
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final, TypeVar

from xnpy.backends.cuda import driver
from xnpy.core.errors import DriverError

_T = TypeVar("_T")
_log: Final = logging.getLogger("xnpy.compile")

# The child takes the parent's import path and NVRTC, and ends with its standard input.
_SERVE: Final = """
import ctypes, pickle, sys
sys.path[:], nvrtc = pickle.load(sys.stdin.buffer)
ctypes.CDLL(nvrtc)
replies, sys.stdout = sys.stdout.buffer, sys.stderr
from xnpy.core.errors import DriverError
while True:
    function, arguments = pickle.load(sys.stdin.buffer)
    try:
        reply = function(*arguments), None
    except DriverError as error:
        reply = None, str(error)
    pickle.dump(reply, replies)
    replies.flush()
"""


def _has_cudnn() -> bool:
    try:
        return b"/libcudnn" in Path("/proc/self/maps").read_bytes()
    except OSError:
        return False


def _has_interpreter() -> bool:
    """A frozen application, or a program that embeds Python, gives itself as the executable."""
    return Path(sys.executable or "").name.startswith("python") and not getattr(sys, "frozen", False)


class _Child:
    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self.lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(OSError), process:
                process.kill()

    def ask(self, request: object) -> Any:
        message, pipe = pickle.dumps(request), subprocess.PIPE
        try:
            if self._process is None:
                message = pickle.dumps((sys.path, driver.library("nvrtc")._name)) + message
                # In a session of its own, Ctrl-C does not reach it.
                self._process = subprocess.Popen(
                    [sys.executable, "-P", "-c", _SERVE],
                    stdin=pipe,
                    stdout=pipe,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                )
            assert self._process.stdin and self._process.stdout
            self._process.stdin.write(message)
            self._process.stdin.flush()
            return pickle.load(self._process.stdout)
        except BaseException:
            # A late reply must not answer the next request.
            self.stop()
            raise


_child: Final = _Child()
atexit.register(_child.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_child.forget)


def call(function: Callable[..., _T], *arguments: object) -> _T:
    """Run a module's function in the child if cuDNN is loaded here. Where no child can run, it runs here after all."""
    if not _has_cudnn() or not _has_interpreter():
        return function(*arguments)
    result: _T
    try:
        with _child.lock:
            result, refusal = _child.ask((function, arguments))
    except (OSError, EOFError, pickle.UnpicklingError) as error:
        _log.info("compiling beside cuDNN, as the child process failed: %r", error)
        return function(*arguments)
    if refusal is not None:
        raise DriverError(refusal)
    return result
