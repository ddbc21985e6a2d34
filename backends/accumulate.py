"""Adding into a half type by id."""

import contextlib
from collections.abc import Iterator

from xnpy.core.backend import Backend
from xnpy.core.dtypes import float32
from xnpy.core.storage import S


@contextlib.contextmanager
def widened(backend: Backend[S], dst: S, count: int) -> Iterator[S]:
    """dst in its compute type, rounded back afterwards, so that many terms for one element are rounded once."""
    if not dst.dtype.is_half:
        yield dst
        return
    totals = backend.alloc_uninit(float32, count=count)
    backend.to_dtype(totals, dst, count=count)
    yield totals
    backend.to_dtype(dst, totals, count=count)
