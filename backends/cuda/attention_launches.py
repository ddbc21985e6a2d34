"""Launching the kernels of one attention, with those that come before and after them."""

import functools
from typing import Final, NamedTuple

from xnpy.backends.bits import NAMES
from xnpy.backends.cuda import hopper_attention
from xnpy.backends.cuda.arguments import Slots, Struct
from xnpy.backends.cuda.attention_ways import IN_TURNS, TILES, Division, Kernel
from xnpy.backends.cuda.declarations import members
from xnpy.backends.cuda.launch import BLOCK, FLOATS, Template, each, grid_of, grids_of
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.optional import address_of
from xnpy.core.defaults.view import View
from xnpy.core.dtypes import int64
from xnpy.core.layout import CACHE_SIZE
from xnpy.core.plans import AnyAttention

_LIST_TILES, _JOIN_EVEN, _JOIN_DEALT = (
    Template("attention.cu", name, each(FLOATS)) for name in ("list_tiles", "join_even_parts", "join_dealt_parts")
)
_DIVISION, _SPLIT = (Struct("attention_shares.cuh", name) for name in ("Division", "SplitAttention"))
_PARTS_WORDS: Final = len(members("attention_shares.cuh", "Parts"))
_JOINING_BLOCKS: Final = 6
"""The blocks for each processor that join dealt parts. The host cannot tell which sequences have any."""


class Call(NamedTuple):
    backend: CudaOps
    dst: CudaStorage
    operands: list[View]
    """q, k and v."""
    plan: AnyAttention
    sizes: Slots
    """The kernels' `Attention`."""
    sinks: Slots
    bounds: list[CudaStorage]
    """Those of the lengths, starts and pages that the call has."""


@functools.lru_cache(maxsize=CACHE_SIZE)
def _divided(division: Division, first_block: int, listed: int, cut: int, is_settled: bool) -> Slots:
    return _DIVISION.of(
        list=listed,
        cut=cut,
        first_block=first_block,
        parts=division.most_parts,
        slots=division.unit and division.slots,
        most_queries=division.most_queries,
        unit_shift=division.unit.bit_length() - 1,
        is_settled=is_settled,
    )


def _join(call: Call, division: Division, partial: CudaStorage, split: Slots) -> None:
    stream, dst, plan, instance = call.backend._stream, call.dst.byte_offset, call.plan, (NAMES[call.dst.dtype],)
    (_, heads, _, value_dim), width = plan.dst.shape, min(1 << (division.most_parts - 1).bit_length(), 32)
    if not division.unit:
        _JOIN_EVEN.launch(
            stream,
            instance,
            grid_of(-(-plan.dst.size * width // BLOCK), width, BLOCK // width),
            dst=dst,
            partial=partial.byte_offset,
            count=plan.dst.size,
            parts=division.most_parts,
            value_dim=value_dim,
            heads=heads,
            head_step=max(plan.dst.strides[1] // value_dim, 1),
            sinks=call.sinks,
        )
        return
    elements = heads * division.most_queries * value_dim
    threads = max(_JOINING_BLOCKS * stream.device.processors // plan.sequences, 1) * BLOCK
    width = min(1 << (threads // elements // 2).bit_length(), width)
    blocks = -(-min(elements * width, threads) // BLOCK)
    grid = grid_of(plan.sequences * blocks, width, BLOCK // width)
    _JOIN_DEALT.launch(stream, instance, grid, dst=dst, partial=partial.byte_offset, blocks=blocks, call=split)


def split_keys(call: Call, kernel: Kernel, division: Division, listed: int = 0) -> None:
    """Launch a kernel that can split the keys, and then the one that joins the parts."""
    backend, dst, (q, k, v), plan, sizes, _, bounds = call
    stream, partial, cut = backend._stream, dst, None
    if division.most_parts > 1:
        # A dealt slot has a set of states for each sequence in it.
        rows = (division.slots + (plan.sequences if division.unit else 0)) * plan.q.shape[1] * division.most_queries
        partial = backend.alloc_uninit(dst.dtype.compute, count=rows * (plan.v.shape[3] + 2))
        cut = backend.alloc_uninit(int64, count=plan.sequences * _PARTS_WORDS) if division.unit else None
    is_settled = division.unit > 0 and all(map(stream.is_settled, bounds))
    blocks = division.slots * division.slot_blocks
    for first, grid in grids_of(blocks, kernel.width, kernel.height, shared=kernel.shared):
        split = _SPLIT.of(a=sizes, division=_divided(division, first, listed, address_of(cut), is_settled))
        kernel.template.launch(
            stream,
            kernel.instance,
            grid,
            dst=dst.byte_offset,
            partial=partial.byte_offset,
            q=q.address,
            k=k.address,
            v=v.address,
            call=split,
        )
    if division.most_parts > 1:
        _join(call, division, partial, split)


def whole_sequences(call: Call, kernel: Kernel, few: int) -> None:
    """Launch a kernel that takes tiles of queries. It leaves out packed sequences with up to `few` queries."""
    backend, dst, operands, plan, sizes, sinks, bounds = call
    stream, (batch, heads, queries, _), listed = backend._stream, plan.q.shape, None
    # The kernels that can split the keys put the heads that share them in one tile.
    ratio = heads // plan.k.shape[1] if kernel.part_keys else 1
    tiles = batch * -(-ratio * queries // kernel.rows)
    if plan.packed_sequences is not None:
        tiles += min(plan.sequences, queries // (few + 1))
        listed = backend.alloc_uninit(int64, count=1 + tiles)
        _LIST_TILES.launch(
            stream,
            (NAMES[dst.dtype],),
            grid_of(1 + min(-(-heads * queries * 32 // BLOCK), 2 * stream.device.processors)),
            dst=dst.byte_offset,
            list=listed.byte_offset,
            room=tiles,
            rows=kernel.rows,
            ratio=ratio,
            few=few,
            a=sizes,
        )
    if queries <= few:
        return
    if kernel.template is IN_TURNS:
        hopper_attention.launch(
            backend, dst, operands, sizes, plan, listed, has_lengths=bool(bounds), has_sinks=any(sinks)
        )
        return
    address, (q, k, v) = listed.byte_offset if listed else 0, operands
    if kernel.template is TILES:
        grid = grid_of(tiles * heads, kernel.width, shared=kernel.shared)
        TILES.launch(
            stream,
            kernel.instance,
            grid,
            dst=dst.byte_offset,
            q=q.address,
            k=k.address,
            v=v.address,
            list=address,
            a=sizes,
        )
    else:
        split_keys(call, kernel, Division(0, tiles, heads // ratio, 1), address)
