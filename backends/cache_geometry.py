"""The operands of `rope_and_cache`, in the order in which the CPU's kernel reads them."""

from collections.abc import Sequence

from xnpy.core.plans import RopeCache
from xnpy.core.storage import Storage


def addresses(plan: RopeCache, buffers: Sequence[Storage]) -> list[int]:
    """Of the first element of each of the op's eight buffers."""
    offsets = 0, 0, 0, plan.q.offset, plan.k.offset, plan.v.offset, 0, 0
    return [each.byte_offset + offset * each.dtype.itemsize for each, offset in zip(buffers, offsets, strict=True)]


def geometry(plan: RopeCache) -> tuple[int, ...]:
    """heads, kv_heads, steps, dim, value_dim, capacity, table_stride, last_pos, then the strides of q, k and v."""
    (_, heads, steps, dim), (_, kv_heads, capacity, value_dim) = plan.q.shape, plan.v_cache.shape
    sizes = heads, kv_heads, steps, dim, value_dim, capacity, plan.rope.table_stride, plan.last_pos
    return (*sizes, *plan.q.strides, *plan.k.strides, *plan.v.strides)
