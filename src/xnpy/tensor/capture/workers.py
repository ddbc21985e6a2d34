"""Telling a traced function's own worker threads, whose ops no replay would repeat, from unrelated threads."""

import sys
from typing import Final

from xnpy.core import bystanders
from xnpy.core.errors import CaptureError
from xnpy.core.graph import schedule
from xnpy.core.graph.tracing import Tracer, users_line
from xnpy.core.spans import Region, Span, region_of, span_of
from xnpy.core.storage import Storage

_POOLS: Final = frozenset({"concurrent.futures._base", "concurrent.futures.thread", "multiprocessing.pool"})


def refusal(line: str) -> CaptureError:
    return CaptureError(
        f"capture: another thread did a part of the function's work at {line}, and only the ops of the thread that "
        "captures are recorded; run them on that thread"
    )


class Workers(bystanders.Watcher):
    """A thread is a worker if data passes between it and the function.

    It is one too if the function waits for it while it uses the function's state: the `named` memory, which the
    function can reach, and the storages that it has written.
    """

    def __init__(self, tracer: Tracer, named: Region) -> None:
        super().__init__()
        self._tracer, self._named = tracer, named
        self._written: dict[Span, tuple[Storage, str]] = {}
        """What other threads have written of older tensors, and where. Holding it keeps its memory from reuse."""
        self._caught_at: str | None = None

    def sees_use(self, storage: Storage, *, is_written: bool) -> bool:
        if self._tracer.has_made(storage):
            self._caught_at = users_line()
            raise refusal(self._caught_at)
        if self.has_accounted_for(storage):
            return False
        # The ops that a replay's defaults are composed of come here too. The replay has reported its own writes.
        if is_written and not schedule.is_running():
            self._written[span_of(storage)] = storage, users_line()
        buffer, is_named = self._tracer.outside.get(storage), self._named.meets(span_of(storage))
        is_stale = buffer is not None and self._tracer.write_counts[buffer] > 0
        if (is_stale or (is_written and is_named)) and self._is_awaited():
            self._caught_at = users_line()
        return is_named

    def sees_state_updated(self, storage: Storage) -> None:
        # One thread may serve a model while another captures it, so here a write alone does not show a worker.
        if (storage in self._tracer.outside or self._named.meets(span_of(storage))) and self._is_awaited():
            self._caught_at = users_line()

    def _is_awaited(self) -> bool:
        """Whether the traced thread is now starting or joining a thread, or waiting for a pool."""
        frame = sys._current_frames().get(self.thread)
        while frame and (module := frame.f_globals.get("__name__")) in (*_POOLS, "threading"):
            if module in _POOLS or frame.f_code.co_qualname.startswith("Thread."):
                return True
            frame = frame.f_back
        return False

    def raise_if_found(self) -> None:
        """Raise if a worker was seen. The error on the worker's own thread may never have reached the function."""
        if self._caught_at:
            raise refusal(self._caught_at)
        used = region_of(self._tracer.outside)
        for span, (_, line) in list(self._written.items()):
            if used.meets(span):
                raise CaptureError(
                    f"capture: another thread wrote at {line} to a tensor that the function uses. If that is a part of "
                    "the function's work, run it on the thread that captures; if not, hold it back meanwhile"
                )

    def made_an_operand_at(self) -> str | None:
        """The line at which the function used a tensor that another thread had just made.

        A first call may do that, as the tensor may be a table that the threads share.
        """
        return next(
            (buffer.line for storage, buffer in self._tracer.outside.items() if self.has_accounted_for(storage)), None
        )
