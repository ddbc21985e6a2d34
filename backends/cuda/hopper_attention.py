"""Attention for many queries on Hopper: the kernel's instance, its schedule and its tensor maps."""

import functools
import struct
from collections.abc import Sequence
from typing import Final, NamedTuple

from xnpy.backends.bits import NAMES
from xnpy.backends.cuda.arguments import Slots, Struct
from xnpy.backends.cuda.declarations import constant
from xnpy.backends.cuda.device import Device
from xnpy.backends.cuda.launch import PACK_BYTES, Instance, Template, each, grid_of
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.cuda.stream import Grid
from xnpy.core.defaults.view import View
from xnpy.core.dtypes import DType, int32
from xnpy.core.layout import CACHE_SIZE, Layout
from xnpy.core.plans import Attention

_FILE, _WIDTHS = "attention_hopper.cu", (64, 96, 128, 192, 256)
TEMPLATE: Final = Template(
    _FILE, "attend_in_turns", each(["none", "by_key", "by_score"], ["float16", "bfloat16"], _WIDTHS), scope="Masking"
)
_CALL, _SCHEDULE = Struct(_FILE, "HopperAttention"), Struct(_FILE, "Schedule")
_constant: Final = functools.partial(constant, _FILE)

_LONGEST: Final = 1 << 28
"""The kernel counts queries, its work, and the bytes in a row of the mask in 32 bits."""
_LONGEST_STRIDE: Final = 1 << 39
_SLAB_COLUMNS: Final = 64
_CACHED_BYTES: Final = 16 << 20
"""Of keys and values that stay in L2 while the tiles of their queries run."""
_DEALT_ROUNDS: Final = 3
"""Up to this many items for each block, counting them is not worth the kernel that clears the counter."""


def suits(device: Device, plan: Attention) -> bool:
    batch, heads, queries, _ = plan.q.shape
    items = batch * heads * -(-queries // _constant("TILE_QUERIES"))
    return device.architecture == "sm_90" and max(items, queries, plan.k.shape[2]) < _LONGEST


def can_map(layout: Layout) -> bool:
    """Whether a tensor map can describe aligned rows. Batch entries and heads may repeat."""
    return (layout.strides[2] > 0 or layout.shape[2] == 1) and all(0 <= n < _LONGEST_STRIDE for n in layout.strides)


def takes_mask(layout: Layout) -> bool:
    *_, row, column = layout.strides
    return row == 0 or column == 1


@functools.lru_cache(maxsize=CACHE_SIZE)
def _tensor_map(device: Device, address: int, layout: Layout, rows: int) -> Slots:
    extents = tuple(extent if stride else 1 for extent, stride in zip(layout.shape, layout.strides, strict=True))
    strides = tuple(2 * stride or PACK_BYTES for stride in layout.strides)
    return struct.unpack("16Q", device.tensor_map(address, extents[::-1], strides[::-1], (_SLAB_COLUMNS, rows, 1, 1)))


class _Prepared(NamedTuple):
    instance: Instance
    grid: Grid
    rows: tuple[int, int, int]
    """In a tile of q, of k and of v."""
    schedule: dict[str, int]
    is_long: bool


@functools.lru_cache(maxsize=CACHE_SIZE)
def _prepared(device: Device, plan: Attention, dtype: DType) -> _Prepared:
    (batch, heads, queries, dim), (_, kv_heads, keys, value_dim) = plan.q.shape, plan.v.shape
    width = next(each for each in _WIDTHS if each >= max(dim, value_dim))
    masking = "none" if plan.mask is None else "by_score" if plan.mask.strides[2] else "by_key"
    tile_queries = _constant("TILE_QUERIES")
    tile_keys = _constant("TILE_KEYS") // (2 if width > _constant("WIDEST_FOR_ALL_KEYS") else 1)
    tiles, all_heads = -(-queries // tile_queries), batch * heads
    together = min(max(_CACHED_BYTES // (2 * keys * (dim + value_dim)), 1) * (heads // kv_heads), all_heads)
    items = all_heads * tiles
    schedule = {"items": items, "tiles": tiles, "all_heads": all_heads}
    schedule |= {"section_heads": together, "sections": all_heads // together}
    threads = _constant("GROUPS") * constant("attention.cuh", "THREADS")
    grid = grid_of(min(items, device.processors), threads, shared=_constant("SHARED_BYTES"))
    is_long = items > _DEALT_ROUNDS * device.processors and keys > 2 * tile_keys
    return _Prepared((masking, NAMES[dtype], width), grid, (tile_queries, tile_keys, tile_keys), schedule, is_long)


def launch(
    backend: CudaOps, dst: CudaStorage, operands: Sequence[View], sizes: Slots, plan: Attention, *, has_lengths: bool
) -> None:
    """`sizes` is the kernels' `Attention`, for operands that `can_map` and a mask that it takes."""
    stream = backend._stream
    instance, grid, rows, schedule, is_long = _prepared(stream.device, plan, dst.dtype)
    q, k, v = [_tensor_map(stream.device, x.address, x.layout, count) for x, count in zip(operands, rows, strict=True)]
    taken = backend.cst(int32, value=0, count=1) if is_long and (plan.causal or has_lengths) else None
    order = _SCHEDULE.of(taken=taken.byte_offset if taken else 0, **schedule)
    call = _CALL.of(q=q, k=k, v=v, dst=dst.byte_offset, a=sizes, schedule=order)
    TEMPLATE.launch(stream, instance, grid, call=call)
