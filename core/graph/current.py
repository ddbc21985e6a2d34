"""What the tensor functions ask of a recording in progress. Importing this does not load the graph."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from xnpy.core import bystanders, hooks
from xnpy.core.storage import Storage

if TYPE_CHECKING:
    from xnpy.core.graph.tracing import Tracer


def current_tracer() -> Tracer | None:
    """The tracer that this thread's ops go to."""
    hook = hooks.this_thread.hook
    return cast("Tracer", hook) if hasattr(hook, "is_tracer") else None


def current_capture() -> Tracer | None:
    """This thread's tracer, if it only records and runs nothing, as that of `xnpy.capture` does."""
    tracer = current_tracer()
    return None if not tracer or tracer.runs_calls else tracer


def check_read_back(storage: Storage) -> None:
    """Tell any recording that another library is about to read a storage. That is no op, so no hook would see it."""
    if tracer := current_tracer():
        tracer.read_back()
    if bystanders.watchers:
        bystanders.report_use(storage, is_written=False)
