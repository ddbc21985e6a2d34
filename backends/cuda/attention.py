"""The causal mask and fused attention."""

from typing import Final, NamedTuple

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cuda.faults import OP_CODES
from xnpy.backends.cuda.launch import BLOCK, FLOATS, PACK_BYTES, Instance, Template, blocks_for, each
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.integers import as_int64
from xnpy.core import defaults
from xnpy.core.dtypes import bool_
from xnpy.core.layout import Layout
from xnpy.core.plans import Attention

_ON_TENSOR_CORES: Final = each(["float16", "bfloat16"], ["64", "128"])
_CAUSALITY_MASK: Final = Template("attention.cu", "causality_mask", "5q", each(FLOATS))
_ATTEND_ROWS: Final = Template("attention.cu", "attend_rows", "6qd28q", each(FLOATS))
_ATTEND_FEW: Final = Template("attention.cu", "attend_few", "6qd28q", _ON_TENSOR_CORES)
_JOIN_PARTS: Final = Template("attention.cu", "join_parts", "5q", each(FLOATS))
_ATTEND_TILES: Final = Template("attention.cu", "attend_tiles", "4qd28q", _ON_TENSOR_CORES)

_THREADS, _ROWS, _KEYS_IN_FLIGHT, _TILE_QUERIES = 128, 4, 4, 128
_FEW_QUERIES: Final = 8


class _Split(NamedTuple):
    """A kernel that splits the keys among blocks to fill the GPU."""

    template: Template
    instance: Instance
    rows: int
    least_keys: int
    """A part with fewer keys is not worth the kernel that joins the parts."""
    width: int
    height: int
    blocks_per_processor: int


def _has_aligned_rows(address: int, layout: Layout) -> bool:
    """In a half type."""
    *outer, step = layout.strides
    return step == 1 and not any(
        number % PACK_BYTES for number in (address, *(2 * n for n in (*outer, layout.shape[3])))
    )


class AttentionOps(CudaOps):
    @override
    def apply_causality_mask(
        self, dst: CudaStorage, /, *, batch: int, queries: int, keys: int, offset: int = 0
    ) -> None:
        total = batch * queries * keys
        _CAUSALITY_MASK.launch(
            self._stream, (NAMES[dst.dtype],), blocks_for(total), dst.byte_offset, total, queries, keys, offset
        )

    @override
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
        stream, size, widest = self._stream, dst.dtype.itemsize, max(dim, value_dim)
        if widest * size > 32 * PACK_BYTES:
            defaults.attention.attention(self, dst, q, k, v, mask, kv_len, plan)
            return
        layouts, lengths = (plan.q, plan.k, plan.v), kv_len and as_int64(self, kv_len, batch)
        addresses = [each.byte_offset + layout.offset * size for each, layout in zip((q, k, v), layouts, strict=True)]
        mask_layout = plan.mask or plan.q
        parameters = (
            plan.scale, mask.byte_offset + mask_layout.offset * mask.dtype.itemsize if mask else 0,
            *((lengths.byte_offset, stream.fault_address()) if lengths else (0, 0)), OP_CODES["attention"],
            mask is not None and mask.dtype is bool_, heads, heads // kv_heads, queries, keys, dim, value_dim,
            plan.causal,
            *plan.q.strides, *plan.k.strides, *plan.v.strides, *mask_layout.strides,
        )  # fmt: skip
        suits_tensor_cores = size == 2 and widest <= 128 and stream.device.capability >= (8, 0)
        dtype, columns = NAMES[dst.dtype], 64 if widest <= 64 else 128
        if not (
            suits_tensor_cores and all(map(_has_aligned_rows, (dst.byte_offset, *addresses), (plan.dst, *layouts)))
        ):
            width = 1 << (-(-widest * size // PACK_BYTES) - 1).bit_length()
            height = _THREADS // width
            split = _Split(_ATTEND_ROWS, (dtype,), _ROWS, 4 * height * _KEYS_IN_FLIGHT, width, height, 3)
        elif queries <= _FEW_QUERIES:
            split = _Split(_ATTEND_FEW, (dtype, str(columns)), _FEW_QUERIES, 512, BLOCK, 1, 1)
        else:
            # The queries, two stages of keys and of values, and room to align them.
            tile_keys = 64 if stream.device.capability == (9, 0) else 32
            shared = (_TILE_QUERIES + 4 * tile_keys) * columns * size + 1024
            blocks = batch * heads * -(-queries // _TILE_QUERIES)
            arguments = dst.byte_offset, *addresses, *parameters
            _ATTEND_TILES.launch(stream, (dtype, str(columns)), blocks, *arguments, width=_THREADS, shared=shared)
            return
        self._attend_in_parts(split, dst, plan, addresses, parameters)

    def _attend_in_parts(
        self, split: _Split, dst: CudaStorage, plan: Attention, addresses: list[int], parameters: tuple[float, ...]
    ) -> None:
        (batch, heads, queries, _), (_, kv_heads, keys, value_dim) = plan.q.shape, plan.v.shape
        template, instance, rows, least_keys, width, height, resident = split
        stream, count = self._stream, plan.dst.size
        blocks = batch * kv_heads * -(-(heads // kv_heads * queries) // rows)
        room = stream.device.processors * resident
        parts, partial = max(min(room // blocks, keys // least_keys), 1), dst
        if parts > 1:
            partial = self.alloc_uninit(dst.dtype.compute, count=count // value_dim * parts * (value_dim + 2))
        buffers = dst.byte_offset, partial.byte_offset
        template.launch(
            stream, instance, blocks * parts, *buffers, *addresses, parts, *parameters, width=width, height=height
        )
        if parts > 1:
            _JOIN_PARTS.launch(stream, instance[:1], blocks_for(32 * count), *buffers, count, parts, value_dim)
