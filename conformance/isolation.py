"""Run cases in child processes, so that a backend that crashes or hangs is reported with the case that did it."""

import collections
import contextlib
import itertools
import math
import os
import pickle
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Generator, Iterator, Sequence
from typing import Any, Final, TypeAlias

from xnpy.conformance import child
from xnpy.conformance.case import Case
from xnpy.conformance.expectations import ExpectedFailures
from xnpy.conformance.origins import Origin
from xnpy.conformance.result import Outcome, Result, result_of
from xnpy.core.errors import BackendUnavailableError

_STRIKES: Final = 3
"""After this many unexpected crashes or hangs in one op its other cases are not run, since each costs a restart."""

_LEAST_START_SECONDS: Final = 120.0
_SECONDS_TO_PRINT: Final = 2.0

_CHILD_DEFAULTS: Final = {
    # The reference's products are small, and on a busy machine far slower with threads.
    "OPENBLAS_NUM_THREADS": "1",
    # These keep glibc from returning memory to the system after each case, only to fault it in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(256 << 20),
}

_START: Final = "import sys, pickle; sys.path[:] = pickle.load(sys.stdin.buffer)"
_SERVE: Final = f"import {child.__name__} as child; child.serve()"

_Inbox: TypeAlias = "queue.SimpleQueue[tuple[_Job, Any]]"


class _LostError(Exception):
    """The child died or stopped answering."""


class _Job:
    """A child process, and the cases that it was given. Its messages arrive in `inbox`, and None after the last."""

    def __init__(self, inbox: _Inbox) -> None:
        if getattr(sys, "frozen", False):
            raise BackendUnavailableError("conformance: a frozen application has no Python to start; use run_case")
        command = [sys.executable, *["-O"] * sys.flags.optimize, "-X", "faulthandler", "-c", f"{_START}; {_SERVE}"]
        environment = {**_CHILD_DEFAULTS, **os.environ}
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment)
        self.cases = collections.deque[Case]()
        self.has_started = False
        self.allow(math.inf)
        threading.Thread(target=self._listen, args=(inbox,), daemon=True).start()

    def _listen(self, inbox: _Inbox) -> None:
        if self._process.stdout:
            with contextlib.suppress(EOFError, pickle.UnpicklingError), self._process.stdout as pipe:
                while True:
                    inbox.put((self, pickle.load(pipe)))
        inbox.put((self, None))

    def allow(self, seconds: float) -> None:
        """Set the deadline for the child's next message."""
        self.seconds_allowed, self.deadline = seconds, time.monotonic() + seconds

    def send(self, message: object) -> None:
        # A child that has died is reported by the end of its messages.
        with contextlib.suppress(OSError):
            if self._process.stdin:
                child.send(self._process.stdin, message)

    def cause_of_death(self) -> str:
        status = self._process.wait()
        return signal.strsignal(-status) or f"signal {-status}" if status < 0 else f"exit status {status}"

    def print_stack(self) -> None:
        """Have the child write its stacks to stderr, as it does when it crashes, and end."""
        self._process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_SECONDS_TO_PRINT)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()
        with contextlib.suppress(OSError):
            if self._process.stdin:
                self._process.stdin.close()


def _batches(cases: Sequence[Case]) -> list[list[Case]]:
    """A batch for each op and dtype, whose cases share kernels, and one for all large cases, as two may not fit."""
    groups = itertools.groupby((case for case in cases if not case.large), lambda case: (case.op, case.dtype))
    large = [case for case in cases if case.large]
    return [list(group) for _, group in groups] + [large] * bool(large)


class IsolatedRun:
    """Deals `cases` out to up to `jobs` processes. `origins` is filled in once the backend has started."""

    def __init__(
        self,
        backend: str,
        cases: Sequence[Case],
        expectations: ExpectedFailures,
        *,
        seed: int,
        timeout: float,
        jobs: int,
    ) -> None:
        self._backend, self._expectations, self._seed, self._timeout = backend, expectations, seed, timeout
        self._waiting = collections.deque(_batches(cases))
        self._ops = {case.op for case in cases}
        self._most_jobs = min(jobs, len(self._waiting))
        self._jobs: list[_Job] = []
        self._inbox: _Inbox = queue.SimpleQueue()
        self._strikes = collections.Counter[str]()
        self.origins: dict[str, Origin] = {}

    def results(self) -> Generator[Result, None, None]:
        """Yield each result as it arrives. Closing the generator ends the jobs."""
        try:
            while self._waiting or any(job.cases for job in self._jobs):
                while self._waiting and len(self._jobs) < self._most_jobs:
                    self._start_job()
                job, message = self._next_message()
                yield from self._finish_case(job, message) if job.has_started else self._welcome(job, message)
                for idle in self._jobs:
                    yield from self._give_work(idle)
        finally:
            for job in self._jobs:
                job.close()

    def _start_job(self) -> None:
        self._jobs.append(job := _Job(self._inbox))
        job.send(sys.path)
        job.send((self._backend, self._ops, self._seed))
        job.allow(max(self._timeout, _LEAST_START_SECONDS))

    def _end_job(self, job: _Job) -> None:
        job.close()
        self._jobs.remove(job)
        if job.cases:
            self._waiting.appendleft(list(job.cases))

    def _next_message(self) -> tuple[_Job, Any]:
        while True:
            slowest = min(self._jobs, key=lambda job: job.deadline)
            try:
                job, message = self._inbox.get(timeout=max(slowest.deadline - time.monotonic(), 0))
            except queue.Empty:
                slowest.print_stack()
                return slowest, _LostError(f"the backend hung: no answer within {slowest.seconds_allowed:g} s")
            if job in self._jobs:
                return job, _LostError(f"the backend crashed: {job.cause_of_death()}") if message is None else message

    def _welcome(self, job: _Job, greeting: Any) -> Iterator[Result]:
        if isinstance(greeting, _LostError):
            greeting = BackendUnavailableError(f"backend {self._backend!r} did not start: {greeting}")
        if not isinstance(greeting, BackendUnavailableError):
            self.origins.update(greeting)
            job.has_started = True
            return
        # A device may serve only one process at a time, so the others go on without this job.
        self._end_job(job)
        self._most_jobs -= 1
        if not self._most_jobs and not self.origins:
            raise greeting
        # No job is left. Raising would lose the results so far, which name the case that took the device down.
        while self._waiting and not self._most_jobs:
            yield from (result_of(case, Outcome.FAILED, f"not run: {greeting}") for case in self._waiting.popleft())

    def _finish_case(self, job: _Job, message: Any) -> Iterator[Result]:
        is_healthy = False
        if job.cases:
            case = job.cases.popleft()
            job.allow(self._timeout)
            if isinstance(message, _LostError):
                message = result_of(case, Outcome.FAILED, f"{case.describe()}\n{message}"), False
            result, is_healthy = self._expectations.apply(message[0]), message[1]
            self._strikes[case.op] += not is_healthy and result.outcome is Outcome.FAILED
            yield result
        if not is_healthy:
            self._end_job(job)

    def _give_work(self, job: _Job) -> Iterator[Result]:
        while job.has_started and not job.cases:
            if not self._waiting:
                job.allow(math.inf)
                return
            for case in self._waiting.popleft():
                if self._strikes[case.op] < _STRIKES:
                    job.cases.append(case)
                else:
                    reason = f"not run: {case.op} brought the backend down {_STRIKES} times"
                    yield result_of(case, Outcome.FAILED, reason)
            job.send([case.id for case in job.cases])
            job.allow(self._timeout)
