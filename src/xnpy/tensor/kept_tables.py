"""Small tables that depend only on sizes. They stay on their device, as an upload costs more than most ops."""

from collections.abc import Callable, Hashable
from typing import Any, Final

from xnpy.core.backend import Backend
from xnpy.core.dtypes import Array
from xnpy.core.graph.current import current_tracer
from xnpy.core.storage import S
from xnpy.tensor.creation import table
from xnpy.tensor.tensor import Tensor

_MOST_BYTES: Final = 1 << 23
_MOST_ENTRIES: Final = 256

_kept: Final[dict[Hashable, list[Tensor[Any]]]] = {}


def kept_tables(device: Backend[S], make: Callable[..., tuple[Array, ...]], *arguments: Hashable) -> list[Tensor[S]]:
    """The arrays of `make(*arguments)` as tensors, which nothing may write to."""
    # A recording gets tables of its own, since another call may clear the shared ones.
    key, is_recorded = (device, make, arguments), current_tracer()
    if not is_recorded and (tables := _kept.get(key)):
        return tables
    tables = [table(each, device) for each in make(*arguments)]
    if not is_recorded:
        _kept[key] = tables
        held = sum(each.size * each.dtype.itemsize for entry in list(_kept.values()) for each in entry)
        if held > _MOST_BYTES or len(_kept) > _MOST_ENTRIES:
            _kept.clear()
    return tables
