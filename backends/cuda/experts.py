"""Products with chosen experts: a mat-vec for each of a few pairs, or else tiles of pairs that the device sorts."""

import functools
import struct
from typing import Final, NamedTuple

from typing_extensions import override

from xnpy.backends.bits import NAMES
from xnpy.backends.cuda import packed_products
from xnpy.backends.cuda.arguments import Slots, Struct
from xnpy.backends.cuda.compiler import HOPPER
from xnpy.backends.cuda.declarations import constant
from xnpy.backends.cuda.device import HALF_PRODUCTS_FROM, Device
from xnpy.backends.cuda.faults import OP_CODES
from xnpy.backends.cuda.gemm import matvec_grid
from xnpy.backends.cuda.integers import integers_at, readable
from xnpy.backends.cuda.launch import BOTH, FLOATS, HALVES, PACK_BYTES, Template, each, grid_of
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.backends.cuda.packed_products import BLOCK_ALIGNMENTS, EXPERTS, most_tiles
from xnpy.backends.cuda.quantized import multiply_packed
from xnpy.core.defaults.view import View
from xnpy.core.dtypes import int32
from xnpy.core.layout import CACHE_SIZE, Layout
from xnpy.core.plans import ExpertGemm

_SORT: Final = Template("experts.cu", "sort_pairs", [("int32",), ("int64",)])
_MATVEC: Final = Template("experts.cu", "expert_matvec", each(BOTH, FLOATS))
_SQUARES: Final = Template("experts.cu", "expert_squares", each(FLOATS))
_BY_WARPS: Final = Template("experts_half.cu", "experts_by_warps", each(HALVES))
_BY_GROUPS: Final = Template("experts_half.cu", "experts_by_groups", each(HALVES))
_TILED, _FOR_HOPPER = Struct("experts_half.cu", "TiledExperts"), Struct("experts_half.cu", "HopperExperts")
_of_any, _of_half = (functools.partial(constant, file) for file in ("experts.cu", "experts_half.cu"))
_TILE_ALIGNMENT: Final = constant("tiles.cuh", "TILE_ALIGNMENT")

_TILE_WORDS: Final = 4
"""The int32s in an `ExpertTile`."""
_MOST_SORTING_BLOCKS: Final = 32
"""More would not help, as each block reads every id."""
_LONGEST: Final = 1 << 30
"""The tensor cores' kernels count items and the elements of a row in 32 bits."""


class _Call(NamedTuple):
    backend: CudaOps
    dst: CudaStorage
    src: CudaStorage
    weight: View
    ids: CudaStorage
    plan: ExpertGemm

    def experts(self, stride: int, sorted_in: CudaStorage | None = None) -> Slots:
        """The kernels' `Experts`. `sorted_in` holds the order of the pairs, and after that their tiles."""
        start = sorted_in.byte_offset if sorted_in else 0
        return EXPERTS.of(
            ids=integers_at(None if sorted_in else self.ids),
            order=start,
            tiles=start and start + int32.itemsize * self._order_words,
            fault=self.backend._stream.fault_address(),
            op=OP_CODES["expert_gemm"],
            count=self.plan.experts,
            stride=stride,
            pairs_per_row=self.plan.pairs_per_row,
        )

    @property
    def _order_words(self) -> int:
        return self.plan.ids.size + -self.plan.ids.size % _TILE_WORDS

    @property
    def is_settled(self) -> bool:
        return all(map(self.backend._stream.is_settled, (self.weight.storage, self.ids)))

    def sort(self, tile_size: int) -> CudaStorage:
        pairs, threads = self.plan.ids.size, _of_any("SORTING_THREADS")
        words = self._order_words + _TILE_WORDS * (1 + most_tiles(self.plan, tile_size))
        sorted_in = self.backend.alloc_uninit(int32, count=words)
        _SORT.launch(
            self.backend._stream,
            (NAMES[self.ids.dtype],),
            grid_of(min(-(-pairs // threads), _MOST_SORTING_BLOCKS), threads),
            ids=self.ids.byte_offset,
            pairs=pairs,
            tile_size=tile_size,
            experts=self.experts(0, sorted_in),
        )
        return sorted_in


def _packed(call: _Call) -> bool:
    backend, dst, src, weight, _, plan = call
    assert plan.format
    if weight.address % BLOCK_ALIGNMENTS[plan.format]:
        weight = weight.copy()
    product = packed_products.for_experts(backend._stream.device, plan, dst.dtype, weight.address % PACK_BYTES)
    if product:
        sorted_in = product.arrangement and call.sort(product.arrangement.tile_tokens)
        experts = call.experts(plan.weight.size // plan.experts, sorted_in)
        is_settled = not sorted_in and call.is_settled
        rows = View.dense(backend, src, *plan.src.shape)
        multiply_packed(backend, product, dst, rows, weight.address, is_settled and weight is call.weight, experts)
    return product is not None


def _pair_by_pair(call: _Call, *, is_aligned: bool) -> bool:
    backend, dst, src, weight, _, plan = call
    if not (grid := matvec_grid(plan.n, plan.k, dst.dtype.itemsize, plan.ids.size)):
        return False
    _MATVEC.launch(
        backend._stream,
        (is_aligned, NAMES[dst.dtype]),
        grid,
        dst=dst.byte_offset,
        src=src.byte_offset,
        weight=weight.address,
        n=plan.n,
        k=plan.k,
        row_stride=plan.weight.strides[1],
        blocks=grid[0] // plan.ids.size,
        is_settled=call.is_settled,
        experts=call.experts(plan.weight.strides[0]),
    )
    return True


@functools.lru_cache(maxsize=CACHE_SIZE)
def _tensor_map(device: Device, address: int, layout: Layout) -> Slots:
    (experts, n, k), (apart, pitch, _) = layout.shape, layout.strides
    extents, strides = (k, n, experts, 1), (2, *(2 * step or PACK_BYTES for step in (pitch, apart, 0)))
    box = _of_half("DEPTH"), _of_half("HOPPER_COLUMNS"), 1, 1
    return struct.unpack("16Q", device.tensor_map(address, extents, strides, box))


def _on_tensor_cores(call: _Call) -> None:
    backend, dst, src, weight, _, plan = call
    stream, (apart, pitch, _) = backend._stream, plan.weight.strides
    is_hopper = stream.device.architecture == HOPPER and apart >= 0 and (pitch > 0 or plan.n == 1)
    pairs, columns, stages = (
        _of_half(f"{'HOPPER' if is_hopper else 'WARPS'}_{x}") for x in ("PAIRS", "COLUMNS", "STAGES")
    )
    sorted_in, items = call.sort(pairs), most_tiles(plan, pairs) * -(-plan.n // columns)
    experts = call.experts(int(apart > 0) if is_hopper else apart, sorted_in)
    product = _TILED.of(dst=dst.byte_offset, src=src.byte_offset, n=plan.n, k=plan.k, experts=experts)
    shared = stages * (pairs + columns) * _of_half("DEPTH") * dst.dtype.itemsize + _TILE_ALIGNMENT
    threads, instance = _of_half("GROUP_THREADS"), (NAMES[dst.dtype],)
    if is_hopper:
        grid = grid_of(min(items, stream.device.processors), _of_half("HOPPER_GROUPS") * threads, shared=shared)
        both = _FOR_HOPPER.of(weight=_tensor_map(stream.device, weight.address, plan.weight), product=product)
        _BY_GROUPS.launch(stream, instance, grid, both=both)
    else:
        grid = grid_of(items, threads, shared=shared)
        _BY_WARPS.launch(stream, instance, grid, weight=weight.address, row_stride=pitch, call=product)


def _in_squares(call: _Call) -> None:
    backend, dst, src, weight, _, plan = call
    pairs, threads, (apart, row, column) = _of_any("SQUARE_PAIRS"), _of_any("SQUARE_THREADS"), plan.weight.strides
    sorted_in, tiles = call.sort(pairs), most_tiles(plan, pairs)
    _SQUARES.launch(
        backend._stream,
        (NAMES[dst.dtype],),
        grid_of(tiles * -(-plan.n // threads), threads),
        dst=dst.byte_offset,
        src=src.byte_offset,
        weight=weight.address,
        n=plan.n,
        k=plan.k,
        row_stride=row,
        column_stride=column,
        tiles=tiles,
        experts=call.experts(apart, sorted_in),
    )


def _plain(call: _Call) -> None:
    backend, dst, src, weight, _, plan = call
    size, (apart, row, column), pairs = dst.dtype.itemsize, plan.weight.strides, plan.ids.size
    starts = src.byte_offset | weight.address | size * (apart | row | plan.k)
    is_aligned = column == 1 and starts % PACK_BYTES == 0
    longest = max(plan.k, plan.n, pairs * plan.n // _of_half("WARPS_COLUMNS"), abs(row), abs(apart) >> 8)
    has_tensor_cores = dst.dtype.is_half and backend._stream.device.capability >= HALF_PRODUCTS_FROM
    has_tensor_cores &= is_aligned and longest < _LONGEST and (dst.byte_offset | size * plan.n) % PACK_BYTES == 0
    # A mat-vec reads its expert again for each pair. Tiles read it once, but wait for the sort, and are mostly empty.
    is_few = pairs <= max(plan.experts // 2, 4) if has_tensor_cores else pairs <= 2.5 * plan.experts
    if column == 1 and is_few and _pair_by_pair(call, is_aligned=is_aligned):
        return
    (_on_tensor_cores if has_tensor_cores else _in_squares)(call)


class ExpertOps(CudaOps):
    @override
    def expert_gemm(
        self, dst: CudaStorage, src: CudaStorage, weight: CudaStorage, ids: CudaStorage, /, *, plan: ExpertGemm
    ) -> None:
        call = _Call(self, dst, src, View(self, weight, plan.weight), readable(self, ids, plan.ids.size) or ids, plan)
        if not plan.format:
            _plain(call)
        elif not _packed(call):
            super().expert_gemm(dst, src, weight, ids, plan=plan)
