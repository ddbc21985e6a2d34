"""Run cases in a child process, so that a backend that crashes or hangs is reported with the case that did it."""

import collections
import contextlib
import dataclasses
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import IO, Any, Final

from xnpy.conformance.case import Case
from xnpy.conformance.cases import all_cases
from xnpy.conformance.expectations import ExpectedFailures
from xnpy.conformance.judge import run_case
from xnpy.conformance.origins import Origin, origin
from xnpy.conformance.result import Outcome, Result, result_of
from xnpy.core import registry
from xnpy.core.backend import Backend
from xnpy.core.dtypes import float32
from xnpy.core.errors import BackendUnavailableError

_STRIKES: Final = 3
"""After this many unexpected crashes or hangs in one op its other cases are not run, since each costs a restart."""

_LEAST_START_SECONDS: Final = 120.0

_CHILD: Final = f"import sys, pickle; sys.path[:] = pickle.load(sys.stdin.buffer); import {__name__} as m; m.serve()"


class _LostError(Exception):
    """The child died or stopped answering."""


class _Child:
    def __init__(self, backend: str, ids: list[str], seed: int) -> None:
        if getattr(sys, "frozen", False):
            raise BackendUnavailableError("conformance: a frozen application has no Python to start; use run_case")
        command = [sys.executable, *["-O"] * sys.flags.optimize, "-X", "faulthandler", "-c", _CHILD]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self.messages: queue.SimpleQueue[Any] = queue.SimpleQueue()
        threading.Thread(target=self._listen, daemon=True).start()
        if self.process.stdin:
            with contextlib.suppress(BrokenPipeError), self.process.stdin as pipe:
                pipe.write(pickle.dumps(sys.path) + pickle.dumps((backend, ids, seed)))

    def _listen(self) -> None:
        if self.process.stdout:
            with contextlib.suppress(EOFError, pickle.UnpicklingError), self.process.stdout as pipe:
                while True:
                    self.messages.put(pickle.load(pipe))
        self.messages.put(None)

    def receive(self, timeout: float) -> Any:
        try:
            message = self.messages.get(timeout=timeout)
        except queue.Empty:
            raise _LostError(f"the backend hung: no answer within {timeout:g} s") from None
        if message is None:
            status = self.process.wait()
            raise _LostError(
                f"the backend crashed: {signal.strsignal(-status) if status < 0 else f'exit status {status}'}"
            )
        return message

    def close(self) -> None:
        self.process.kill()
        self.process.wait()


class IsolatedRun:
    """The results of `cases`, in order, as they come. `origins` is filled in once the backend has started."""

    def __init__(
        self, backend: str, cases: Sequence[Case], expectations: ExpectedFailures, *, seed: int, timeout: float
    ) -> None:
        self.backend, self.cases, self.expectations = backend, cases, expectations
        self.seed, self.timeout = seed, timeout
        self.origins: dict[str, Origin] = {}

    def __iter__(self) -> Iterator[Result]:
        pending, strikes = collections.deque(self.cases), collections.Counter[str]()
        while pending:
            ids = [case.id for case in pending if strikes[case.op] < _STRIKES]
            with contextlib.closing(_Child(self.backend, ids, self.seed)) as child:
                try:
                    self._start(child)
                except BackendUnavailableError as error:
                    if len(pending) == len(self.cases):
                        raise
                    # The results so far name the case that took the device down, so they must not be lost.
                    yield from (result_of(case, Outcome.FAILED, f"not run: {error}") for case in pending)
                    return
                healthy = True
                while pending and healthy:
                    case = pending.popleft()
                    if strikes[case.op] >= _STRIKES:
                        yield result_of(
                            case, Outcome.FAILED, f"not run: {case.op} brought the backend down {_STRIKES} times"
                        )
                        continue
                    try:
                        result, healthy = child.receive(self.timeout)
                    except _LostError as error:
                        result, healthy = result_of(case, Outcome.FAILED, f"{case.describe()}\n{error}"), False
                    result = self.expectations.apply(result)
                    strikes[case.op] += not healthy and result.outcome is Outcome.FAILED
                    yield result

    def _start(self, child: _Child) -> None:
        try:
            greeting = child.receive(max(self.timeout, _LEAST_START_SECONDS))
        except _LostError as error:
            raise BackendUnavailableError(f"backend {self.backend!r} did not start: {error}") from None
        if isinstance(greeting, BackendUnavailableError):
            raise greeting
        self.origins.update(greeting)


def _works(backend: Backend[Any]) -> bool:
    try:
        return len(backend.to_numpy(backend.alloc_uninit(float32, count=1))) == 1
    except Exception:
        return False


def _send(pipe: IO[bytes], message: object) -> None:
    pipe.write(pickle.dumps(message))
    pipe.flush()


def serve() -> None:
    """The child's side."""
    name, ids, seed = pickle.load(sys.stdin.buffer)
    # What the backend prints goes to stderr, and stays out of the results.
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    try:
        backend = registry.backend(name)
    except BackendUnavailableError as error:
        _send(pipe, error)
        return
    cases = {case.id: case for case in all_cases()}
    _send(pipe, {op: origin(backend, op) for op in {cases[id].op for id in ids}})
    worked = _works(backend)
    for id in ids:
        result = run_case(backend, cases[id], seed=seed)
        # Some faults, such as a wild access on a GPU, ruin every later call in the process.
        healthy = result.outcome is not Outcome.FAILED or not worked or _works(backend)
        if not healthy:
            result = dataclasses.replace(result, detail=f"{result.detail}\nthe backend stopped working after this case")
        _send(pipe, (result, healthy))
