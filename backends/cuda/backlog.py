"""Launches that wait for a kernel to compile, while the host goes on to find the other kernels that it lacks.

Whatever else uses a stream of the device, or frees memory on it, flushes the backlog first. So the streams get their
work in the order of the calls, as they would without it.
"""

import collections
import threading
from collections.abc import Callable

from xnpy.core import interrupts, postponing


class Backlog(collections.deque[tuple[Callable[[], None], list[Exception]]]):
    """One for each device. Each entry is a step, and the list that collects the errors of the thread that added it.

    A step stays in the backlog until it is on its stream, so a thread that finds the backlog empty may go ahead.
    """

    def __init__(self) -> None:
        self._lock, self._is_flushing, self._local = threading.RLock(), False, threading.local()
        self._awaited: set[Callable[[], bool]] = set()

    def add(self, step: Callable[[], None], is_compiling: Callable[[], bool] = bool) -> None:
        """Only within `postponing.allowed`. The step may block until `is_compiling` turns false."""
        assert postponing.this_thread.endings is not None
        postponing.this_thread.endings.add(self.flush)
        self._awaited.add(is_compiling)
        self.append((step, self._errors()))
        self._awaited = {each for each in list(self._awaited) if each()}
        if not self._awaited:
            self.flush()

    def _errors(self) -> list[Exception]:
        errors: list[Exception] = vars(self._local).setdefault("errors", [])
        return errors

    def flush(self) -> None:
        """Run all steps. If one of this thread's has failed, here or in another thread's flush, raise its error."""
        if self:
            # The calls have returned, so Ctrl-C must not lose a step or repeat one.
            interrupts.shielded(self._run_steps)
        if errors := self._errors():
            first = errors[0]
            errors.clear()
            raise first

    def _run_steps(self) -> None:
        with self._lock:
            # A finalizer may call an op in the middle of a step.
            if self._is_flushing:
                return
            try:
                self._is_flushing = True
                while self:
                    step, errors = self[0]
                    try:
                        # After an error, skip that thread's later steps. Without a backlog it would not have reached
                        # them.
                        if not errors:
                            step()
                    except Exception as error:
                        errors.append(error)
                    self.popleft()
                self._awaited = set()
            finally:
                self._is_flushing = False
