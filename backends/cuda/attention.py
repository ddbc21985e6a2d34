"""The causal mask and fused attention."""

import functools
from typing import Final, NamedTuple

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cuda import hopper_attention
from xnpy.backends.cuda.arguments import Struct
from xnpy.backends.cuda.declarations import constant
from xnpy.backends.cuda.device import Device
from xnpy.backends.cuda.faults import OP_CODES
from xnpy.backends.cuda.launch import (
    BLOCK,
    BOTH,
    FLOATS,
    HALVES,
    PACK_BYTES,
    Instance,
    Template,
    each,
    grid_for,
    grid_of,
    grids_of,
    strides_of,
)
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.integers import as_int64
from xnpy.core import defaults
from xnpy.core.accepting import accepts
from xnpy.core.defaults.view import View
from xnpy.core.dtypes import DType
from xnpy.core.layout import CACHE_SIZE, Layout
from xnpy.core.plans import Attention
from xnpy.core.rules.attention import MERGED_HEADS
from xnpy.core.rules.parameters import FLOAT32_PARAMETERS

_CAUSALITY_MASK: Final = Template("attention.cu", "causality_mask", each(FLOATS))
_ATTEND_ROWS: Final = Template("attention.cu", "attend_rows", each(FLOATS))
_ATTEND_FEW: Final = Template("attention.cu", "attend_few", each(HALVES, ["64", "128"]))
_JOIN_PARTS: Final = Template("attention.cu", "join_parts", each(FLOATS))
_ATTEND_TILES: Final = Template("attention_tiles.cu", "attend_tiles", each(HALVES, ["64", "128", "256"], BOTH))
_ATTEND_SQUARES: Final = Template(
    "attention_squares.cu", "attend_squares", [*each([*HALVES, "float32"], ["64", "128"]), ("float32", "256")]
)
_IN_TURNS: Final = hopper_attention.TEMPLATE
_ATTENTION: Final = Struct("attention.cuh", "Attention")

_THREADS: Final = constant("attention.cuh", "THREADS")
_ROWS, _KEYS_IN_FLIGHT = constant("attention.cu", "ROWS"), constant("attention.cu", "KEYS_IN_FLIGHT")
_FEW_QUERIES: Final = constant("attention.cu", "FEW_QUERIES")
_of_tiles, _of_squares = (functools.partial(constant, f"attention_{name}.cu") for name in ("tiles", "squares"))


class _Kernel(NamedTuple):
    template: Template
    instance: Instance
    rows: int
    """The queries of one block."""
    width: int
    height: int = 1
    shared: int = 0
    part_keys: int = 0
    """If the kernel splits the keys among blocks, how many are worth a part of their own."""
    blocks_per_processor: int = 1
    split_from: int = 2
    """Fewer parts are not worth the kernel that joins them."""
    copied: tuple[int, ...] = ()
    """Which of q, k and v it cannot take as they lie."""

    def parts(self, keys: int, blocks: int, processors: int) -> int:
        room = processors * self.blocks_per_processor // blocks
        return 1 if keys < self.split_from * self.part_keys else max(min(room, -(-keys // self.part_keys)), 1)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _is_aligned(layout: Layout) -> bool:
    """Whether every row of a half type is whole aligned packs, if the first element is aligned."""
    *outer, step = layout.strides
    return step == 1 and not any(2 * n % PACK_BYTES for n in (*outer, layout.shape[3]))


def _has_aligned_rows(x: View) -> bool:
    return x.address % PACK_BYTES == 0 and _is_aligned(x.layout)


def _dense_copy(x: View, axes: int) -> View:
    """It costs little beside the products. What repeats along one of the first `axes` is copied once."""
    distinct = x
    for axis, stride in enumerate(x.layout.strides[:axes]):
        distinct = distinct if stride else distinct.narrow(axis, 0, 1)
    return distinct.copy().broadcast_to(x.shape)


@functools.lru_cache(maxsize=CACHE_SIZE)
def _kernel_for(device: Device, plan: Attention, element: DType, *aligned: bool) -> _Kernel | None:
    """`aligned` says which of dst, q, k and v have aligned rows. None if the rows are too wide for any kernel."""
    (_, _, queries, dim), dtype, size = plan.q.shape, NAMES[element], element.itemsize
    widest = max(dim, plan.v.shape[3])
    columns = max(1 << (widest - 1).bit_length(), 64)
    instance = dtype, str(columns)
    tiled = *instance, plan.mask is not None
    if tiled in _ATTEND_TILES.instances and device.capability >= (8, 0) and aligned[0]:
        if queries > _FEW_QUERIES and dim * size % PACK_BYTES == 0:
            copied = tuple(i for i in range(3) if not aligned[1 + i])
            if hopper_attention.suits(device, plan):
                unmapped = (i for i, x in enumerate((plan.q, plan.k, plan.v)) if not hopper_attention.can_map(x))
                # It works out its own instance and grid.
                return _Kernel(_IN_TURNS, (), 0, 0, copied=tuple({*copied, *unmapped}))
            groups, rows = 2 if columns > _of_tiles("WIDEST_FOR_ONE_GROUP") else 1, _of_tiles("TILE_QUERIES")
            keys, stages = _of_tiles("TILE_KEYS"), _of_tiles("MOST_STAGES") // groups
            # The queries, each stage of keys and of values, and room to align them.
            shared = (rows + 2 * stages * keys) * columns * size + constant("tiles.cuh", "TILE_ALIGNMENT")
            return _Kernel(_ATTEND_TILES, tiled, rows, groups * _THREADS, shared=shared, copied=copied)
        if instance in _ATTEND_FEW.instances and all(aligned):
            at_once = constant("attention.cu", "WARP_ELEMENTS") // columns * BLOCK // 32
            return _Kernel(
                _ATTEND_FEW, instance, _FEW_QUERIES, BLOCK, part_keys=at_once, split_from=4 if columns == 64 else 3
            )
    # Two int64 for each query, then the queries and the keys, both padded, and the values.
    side = _of_squares("SIDE")
    shared = side * (16 + 4 * (3 * columns + 2 * _of_squares("ROW_PADDING")))
    if queries > _FEW_QUERIES and instance in _ATTEND_SQUARES.instances and shared <= device.shared_memory:
        return _Kernel(_ATTEND_SQUARES, instance, side, _THREADS, 1, shared, 2 * side, 2)
    width = 1 << (-(-widest * size // PACK_BYTES) - 1).bit_length()
    if width > 32:
        return None
    height = _THREADS // width
    return _Kernel(_ATTEND_ROWS, (dtype,), _ROWS, width, height, 0, 4 * height * _KEYS_IN_FLIGHT, 3)


class AttentionOps(CudaOps):
    @override
    def apply_causality_mask(
        self, dst: CudaStorage, /, *, batch: int, queries: int, keys: int, offset: int = 0
    ) -> None:
        total = batch * queries * keys
        _CAUSALITY_MASK.launch(
            self._stream,
            (NAMES[dst.dtype],),
            grid_for(total),
            dst=dst.byte_offset,
            total=total,
            queries=queries,
            keys=keys,
            offset=offset,
        )

    @override
    @accepts(options=[FLOAT32_PARAMETERS, MERGED_HEADS])
    def attention(
        self,
        dst: CudaStorage,
        q: CudaStorage,
        k: CudaStorage,
        v: CudaStorage,
        mask: CudaStorage | None = None,
        kv_len: CudaStorage | None = None,
        /,
        *,
        plan: Attention,
    ) -> None:
        (batch, heads, queries, dim), (_, kv_heads, keys, value_dim) = plan.q.shape, plan.v.shape
        stream, operands = self._stream, [View(self, q, plan.q), View(self, k, plan.k), View(self, v, plan.v)]
        is_aligned, *are_aligned = map(_has_aligned_rows, (View(self, dst, plan.dst), *operands))
        kernel = _kernel_for(stream.device, plan, dst.dtype, is_aligned, *are_aligned)
        if kernel is None:
            defaults.attention.attention(self, dst, q, k, v, mask, kv_len, plan)
            return
        bias, lengths = mask and plan.mask and View(self, mask, plan.mask), kv_len and as_int64(self, kv_len, batch)
        for i in kernel.copied:
            operands[i] = _dense_copy(operands[i], 2 if kernel.template is _IN_TURNS else 3)
        if bias and kernel.template is _IN_TURNS and not hopper_attention.takes_mask(bias.layout):
            bias = _dense_copy(bias, 3)
        query, key, value = operands
        sizes = _ATTENTION.of(
            scale=plan.scale,
            mask=bias.address if bias else 0,
            lengths=lengths.byte_offset if lengths else 0,
            fault=stream.fault_address() if lengths else 0,
            op=OP_CODES["attention"],
            mask_itemsize=mask.dtype.itemsize if mask else 0,
            heads=heads,
            ratio=heads // kv_heads,
            queries=queries,
            keys=keys,
            dim=dim,
            value_dim=value_dim,
            causal=plan.causal,
            merges_heads=not plan.dst.is_contiguous,
            q=strides_of(query.layout),
            k=strides_of(key.layout),
            v=strides_of(value.layout),
            of_mask=strides_of((bias or query).layout),
        )
        if kernel.template is _IN_TURNS:
            hopper_attention.launch(self, dst, operands, sizes, plan, has_lengths=lengths is not None)
            return
        if kernel.template is _ATTEND_TILES:
            grid = grid_of(batch * heads * -(-queries // kernel.rows), kernel.width, shared=kernel.shared)
            _ATTEND_TILES.launch(
                stream,
                kernel.instance,
                grid,
                dst=dst.byte_offset,
                q=query.address,
                k=key.address,
                v=value.address,
                a=sizes,
            )
            return
        blocks, count = batch * kv_heads * -(-(heads // kv_heads * queries) // kernel.rows), plan.dst.size
        parts, partial = kernel.parts(keys, blocks, stream.device.processors), dst
        if parts > 1:
            partial = self.alloc_uninit(dst.dtype.compute, count=count // value_dim * parts * (value_dim + 2))
        for first, grid in grids_of(blocks * parts, kernel.width, kernel.height, shared=kernel.shared):
            kernel.template.launch(
                stream,
                kernel.instance,
                grid,
                first_block=first,
                dst=dst.byte_offset,
                partial=partial.byte_offset,
                q=query.address,
                k=key.address,
                v=value.address,
                parts=parts,
                a=sizes,
            )
        if parts > 1:
            width = min(1 << (parts - 1).bit_length(), 32)
            _JOIN_PARTS.launch(
                stream,
                kernel.instance[:1],
                grid_of(-(-count * width // BLOCK), width, BLOCK // width),
                dst=dst.byte_offset,
                partial=partial.byte_offset,
                count=count,
                parts=parts,
                value_dim=value_dim,
            )
