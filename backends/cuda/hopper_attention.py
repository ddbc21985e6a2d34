"""Attention for many queries on Hopper: the kernel's instance, its schedule and its tensor maps."""

import functools
import math
import struct
from collections.abc import Sequence
from typing import Final, NamedTuple

from xnpy.backends.bits import NAMES
from xnpy.backends.cuda.arguments import Slots, Struct
from xnpy.backends.cuda.compiler import HOPPER
from xnpy.backends.cuda.declarations import constant
from xnpy.backends.cuda.device import Device
from xnpy.backends.cuda.launch import HALVES, PACK_BYTES, Instance, Template, each, grid_of
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.cuda.stream import Grid
from xnpy.core.defaults.view import View
from xnpy.core.dtypes import DType, int32
from xnpy.core.layout import CACHE_SIZE, Layout
from xnpy.core.plans import AnyAttention

_FILE: Final = "attention_hopper.cu"
_WIDTHS: Final = {False: (64, 96, 128, 192, 256), True: (64, 128, 256)}
"""The widths of heads that have an instance, by whether it has the code for a cap and for sinks."""
_SIZES: Final = [(width, has_extras) for has_extras, widths in _WIDTHS.items() for width in widths]
TEMPLATE: Final = Template(
    _FILE, "attend_in_turns", each(["none", "by_key", "by_score"], HALVES, _SIZES), scope="Masking"
)
_CALL, _SCHEDULE = Struct(_FILE, "HopperAttention"), Struct(_FILE, "Schedule")
_constant: Final = functools.partial(constant, _FILE)
TILE_QUERIES: Final = _constant("TILE_QUERIES")

_LONGEST: Final = 1 << 28
"""The kernel counts queries, its work, and the bytes in a row of the mask in 32 bits."""
_LONGEST_STRIDE: Final = 1 << 39
_OFFSETS: Final = 1 << constant("attention_loads.cuh", "OFFSET_BITS")
_SLAB_COLUMNS: Final = 64
_CACHED_BYTES: Final = 16 << 20
"""The bytes of keys and values that can stay in L2 while the tiles of their queries run."""
_DEALT_ROUNDS: Final = 3
"""Up to this many items for each block, they are dealt out in advance. A counter would take a launch to clear."""


def suits(device: Device, plan: AnyAttention) -> bool:
    batch, heads, queries, _ = plan.q.shape
    items = heads * (batch * (queries // TILE_QUERIES) + plan.sequences)
    return device.architecture == HOPPER and max(items, queries, plan.most_keys, plan.k.shape[0]) < _LONGEST


def can_map(layout: Layout) -> bool:
    """Whether a tensor map can describe aligned rows."""
    return 0 < layout.strides[2] < _LONGEST_STRIDE


def takes_mask(layout: Layout) -> bool:
    *_, row, column = layout.strides
    return row == 0 or column == 1


@functools.lru_cache(maxsize=CACHE_SIZE)
def _tensor_map(device: Device, address: int, layout: Layout, rows: int) -> Slots:
    """A map that is only `rows` high and can move to any address, as attention_loads.cuh explains."""
    extents = layout.shape[3], rows, _OFFSETS, _OFFSETS
    strides = 2, 2 * layout.strides[2], PACK_BYTES, PACK_BYTES * _OFFSETS
    return struct.unpack("16Q", device.tensor_map(address, extents, strides, (_SLAB_COLUMNS, rows, 1, 1)))


class _Prepared(NamedTuple):
    instance: Instance
    grid: Grid
    rows: tuple[int, int, int]
    """The rows in a box of q, of k and of v."""
    schedule: dict[str, int]
    is_long: bool


@functools.lru_cache(maxsize=CACHE_SIZE)
def _prepared(device: Device, plan: AnyAttention, dtype: DType, has_extras: bool) -> _Prepared:
    (batch, heads, queries, dim), (outer, kv_heads, keys, value_dim) = plan.q.shape, plan.v.shape
    width = next(each for each in _WIDTHS[has_extras] if each >= max(dim, value_dim))
    masking = "none" if plan.mask is None else "by_score" if plan.mask.strides[2] else "by_key"
    tile_keys = _constant("TILE_KEYS") // (2 if width > _constant("WIDEST_FOR_ALL_KEYS") else 1)
    piece_keys = tile_keys if plan.most_pages is None else math.gcd(keys, tile_keys)
    tiles, all_heads = -(-queries // TILE_QUERIES), batch * heads
    usual_keys = min(-(-outer * keys // plan.sequences), plan.most_keys)
    together = min(max(_CACHED_BYTES // (2 * usual_keys * (dim + value_dim)), 1) * (heads // kv_heads), all_heads)
    items = all_heads * (tiles + (plan.packed_sequences or 1) - 1)
    schedule = {"tiles": tiles, "all_heads": all_heads, "section_heads": together, "sections": all_heads // together}
    threads = _constant("GROUPS") * constant("attention.cuh", "THREADS")
    grid = grid_of(min(items, device.processors), threads, shared=_constant("SHARED_BYTES"))
    is_long = items > _DEALT_ROUNDS * device.processors and plan.most_keys > 2 * tile_keys
    return _Prepared(
        (masking, NAMES[dtype], width, has_extras), grid, (TILE_QUERIES, piece_keys, piece_keys), schedule, is_long
    )


def launch(
    backend: CudaOps,
    dst: CudaStorage,
    operands: Sequence[View],
    sizes: Slots,
    plan: AnyAttention,
    listed: CudaStorage | None,
    *,
    has_lengths: bool,
    has_sinks: bool,
) -> None:
    """`sizes` is the kernels' `Attention`, for operands that `can_map` and a mask that it takes."""
    stream = backend._stream
    instance, grid, rows, schedule, is_long = _prepared(
        stream.device, plan, dst.dtype, has_sinks or plan.softcap is not None
    )
    q, k, v = [_tensor_map(stream.device, x.address, x.layout, count) for x, count in zip(operands, rows, strict=True)]
    if listed:
        # The list begins with its length and a counter.
        order = _SCHEDULE.of(taken=is_long and listed.byte_offset + int32.itemsize, list=listed.byte_offset, **schedule)
    else:
        is_uneven = plan.causal or has_lengths or plan.window
        taken = backend.cst(int32, value=0, count=1) if is_long and is_uneven else None
        order = _SCHEDULE.of(taken=taken.byte_offset if taken else 0, list=0, **schedule)
    call = _CALL.of(q=q, k=k, v=v, dst=dst.byte_offset, piece_keys=rows[1], a=sizes, schedule=order)
    TEMPLATE.launch(stream, instance, grid, call=call)
