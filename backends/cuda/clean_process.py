"""Child processes that run NVRTC, for two reasons.

NVRTC keeps some optimizer options from one compile to all later ones, and cuDNN sets such options for its own kernels.
Ours then come out differently, some at half the speed, and would stay so in the disk cache. Also, part of NVRTC runs on
only one thread of a process at a time, so many kernels compile sooner in several processes.
"""

import atexit
import contextlib
import logging
import os
import pickle
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Final, TypeVar

from xnpy.backends.cuda import driver

_T = TypeVar("_T")
_log: Final = logging.getLogger("xnpy.compile")

# The child takes the parent's import path and NVRTC, and ends with its standard input. It leaves out two packages'
# __init__ files, which would take longer to import than a kernel takes to compile.
_SERVE: Final = """
import ctypes, importlib.util, pickle, sys
sys.path[:], libraries = pickle.load(sys.stdin.buffer)
loaded = [ctypes.CDLL(each) for each in libraries]
for package in ("xnpy", "xnpy.backends.cuda"):
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))
replies, sys.stdout = sys.stdout.buffer, sys.stderr
while True:
    function, arguments = pickle.load(sys.stdin.buffer)
    try:
        reply = function(*arguments), None
    except Exception as error:
        reply = None, repr(error)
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


def _nvrtc_files() -> list[str]:
    """NVRTC's library, after that of its builtins. In some wheels it finds those only if they are loaded already."""
    nvrtc = Path(driver.library("nvrtc")._name)
    return [str(each) for each in (*nvrtc.parent.glob("libnvrtc-builtins.so.*"), nvrtc)]


class _Child:
    def __init__(self) -> None:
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
                message = pickle.dumps((sys.path, _nvrtc_files())) + message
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


class _Children:
    """A child for each call in progress. One of them stays after the last call, for the next."""

    def __init__(self) -> None:
        self.forget()

    def forget(self) -> None:
        self._idle: list[_Child] = []
        self._busy: set[_Child] = set()

    def stop(self, kept: int = 0) -> None:
        with contextlib.suppress(IndexError):
            while len(self._idle) > kept:
                self._idle.pop().stop()

    def ask(self, request: object) -> Any:
        try:
            child = self._idle.pop()
        except IndexError:
            child = _Child()
        try:
            self._busy.add(child)
            return child.ask(request)
        finally:
            self._busy.discard(child)
            self._idle.append(child)
            if not self._busy:
                self.stop(kept=1)


_children: Final = _Children()
atexit.register(_children.stop)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_children.forget)


def call(function: Callable[..., _T], *arguments: object, always: bool = False) -> _T:
    """Run a module's function in a child if cuDNN is loaded here, or `always`. If that fails, it runs here."""
    if (always or _has_cudnn()) and _has_interpreter():
        result: _T
        try:
            result, failure = _children.ask((function, arguments))
        except (OSError, EOFError, pickle.UnpicklingError) as error:
            failure = repr(error)
        if failure is None:
            return result
        _log.info("compiling in this process, as a child failed: %s", failure)
    return function(*arguments)
