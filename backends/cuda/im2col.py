"""Convolutions as cuBLAS products around im2col or col2im, a bounded piece at a time."""

import functools
import math
from collections.abc import Iterator
from typing import Final, NamedTuple

from xnpy.backends.bits import NAMES, WORDS
from xnpy.backends.conv_axes import Axis, axes_of
from xnpy.backends.cuda.arguments import Slots, Struct
from xnpy.backends.cuda.declarations import constant
from xnpy.backends.cuda.gemm import multiply
from xnpy.backends.cuda.launch import FLOATS, WIDTHS, Template, each, grid_for
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.core.defaults.view import View
from xnpy.core.dtypes import DType
from xnpy.core.layout import CACHE_SIZE
from xnpy.core.plans import Conv, ConvTranspose, Gemm

_UNFOLD: Final = Template("convolution.cu", "unfold", each(WIDTHS[1:]))
_FOLD: Final = Template("convolution.cu", "fold", each(FLOATS))
_GEOMETRY, _AXIS = Struct("convolution.cu", "Geometry"), Struct("convolution.cu", "Axis")

SCRATCH_BYTES = 256 << 20
LEAST_SAVING = 64 << 20
"""The bytes of scratch that a transposed convolution must save to be worth unfolding its input first."""
_MOST_OVERLAP: Final = 4
"""Unfolding adds a margin of the overlap to each piece, and that must stay small beside the piece."""
_UNFOLDED, _FOLDED = constant("convolution.cu", "UNFOLDED"), constant("convolution.cu", "FOLDED")


@functools.lru_cache(maxsize=CACHE_SIZE)
def geometry(plan: Conv | ConvTranspose, down: Axis, across: Axis) -> Slots:
    """The `Geometry` that every kernel in convolution.cu takes."""
    return _GEOMETRY.of(
        down=_AXIS.of(**down._asdict()),
        across=_AXIS.of(**across._asdict()),
        groups=plan.groups,
        inputs=plan.src.shape[1] // plan.groups,
        outputs=plan.dst.shape[1] // plan.groups,
        src_batch=plan.src.strides[0],
        src_channel=plan.src.strides[1],
        dst_batch=plan.dst.strides[0],
        dst_channel=plan.dst.strides[1],
    )


class _Piece(NamedTuple):
    """A box of the output, and the part of the input that reaches it."""

    dst: View
    src: View
    down: Axis
    across: Axis

    def half(self, axis: int, start: int, count: int, transposed: bool) -> "_Piece":
        dst = self.dst.narrow(axis, start, count)
        if axis == 0:
            return self._replace(dst=dst, src=self.src.narrow(0, start, count))
        old, src = self.down if axis == 2 else self.across, self.src
        new = old._replace(outputs=count, origin=old.origin + start * old.stride)
        if transposed:
            reach, last = (old.taps - 1) * old.dilation, old.inputs - 1
            low = min(max((start - old.origin - reach) // old.stride, 0), last)
            high = min(max((start + count - 1 - old.origin) // old.stride, low), last)
            new = new._replace(inputs=high + 1 - low, origin=old.origin + low * old.stride - start)
            src = src.narrow(axis, low, new.inputs)
        return _Piece(dst, src, *((new, self.across) if axis == 2 else (self.down, new)))


def _pieces(
    piece: _Piece, bytes_per_position: int, transposed: bool, margins: tuple[int, int] = (0, 0)
) -> Iterator[_Piece]:
    """Halve the batch, then the rows, then the columns, until the scratch fits. So a piece's outputs stay adjacent."""
    entries, _, height, width = (piece.src if transposed else piece.dst).shape
    axis = next((axis for axis in (0, 2, 3) if piece.dst.shape[axis] > 1), None)
    positions = (height + margins[0]) * (width + margins[1]) + 7 & -8
    if axis is None or entries * positions * bytes_per_position <= SCRATCH_BYTES:
        yield piece
        return
    size = piece.dst.shape[axis]
    middle = size // 2 & -8 or size // 2
    for start, count in ((0, middle), (middle, size - middle)):
        yield from _pieces(piece.half(axis, start, count, transposed), bytes_per_position, transposed, margins)


def _multiply_groups(backend: CudaOps, dst: View, filters: View, x: View) -> None:
    """dst[entry, group] = filters[group] @ x[entry, group]. cuBLAS has one batch axis, so the shorter one is a loop."""
    axis = 0 if dst.shape[0] < dst.shape[1] else 1
    operands = dst, filters.broadcast_to((dst.shape[0], *filters.shape)), x
    for index in range(dst.shape[axis]):
        multiply(
            backend, *(view.narrow(axis, index, 1).reshape(view.shape[1 - axis], *view.shape[2:]) for view in operands)
        )


def _unfolded(backend: CudaOps, src: View, plan: Conv | ConvTranspose, down: Axis, across: Axis) -> View:
    """im2col, as (entry, group, channel and tap, position). Positions may be added to make the rows aligned."""
    (entries, channels, *_), positions = src.shape, down.outputs * across.outputs
    shape = entries, plan.groups, channels // plan.groups * down.taps * across.taps
    if all(
        axis.taps == axis.stride == 1 and not axis.origin and axis.inputs == axis.outputs for axis in (down, across)
    ):
        return src.reshape(*shape, positions)
    pitch = positions + 7 & -8
    columns = src.new((*shape, pitch))
    total = entries * -(-channels // _UNFOLDED) * pitch // (2 if src.dtype.is_half else 1)
    _UNFOLD.launch(
        backend._stream,
        (WORDS[src.dtype],),
        grid_for(total),
        columns=columns.address,
        src=src.address,
        pitch=pitch,
        total=total,
        g=geometry(plan, down, across),
    )
    return columns


def convolve(backend: CudaOps, dst: View, src: View, weight: View, plan: Conv) -> None:
    """Without the bias."""
    groups, outputs, dtype = plan.groups, dst.shape[1] // plan.groups, dst.dtype
    depth = weight.layout.size // dst.shape[1]
    filters = weight.reshape(groups, outputs, depth)
    pointwise = weight.shape[2:] == plan.stride == (1, 1) and not any(plan.padding)
    for piece in _pieces(_Piece(dst, src, *axes_of(plan)), 0 if pointwise else groups * depth * dtype.itemsize, False):
        columns = _unfolded(backend, piece.src, plan, piece.down, piece.across)
        result = piece.dst.reshape(piece.dst.shape[0], groups, outputs, piece.down.outputs * piece.across.outputs)
        _multiply_groups(backend, result, filters, columns.narrow(3, 0, result.shape[3]))


def _overlap(axis: Axis) -> int:
    strides, rest = divmod(axis.taps, axis.stride)
    return strides if axis.dilation == 1 and not rest and strides <= _MOST_OVERLAP else 1


def _overlaps(plan: ConvTranspose, dtype: DType) -> tuple[int, int]:
    """Along each axis, how many neighbouring inputs one product sums.

    Where the taps are n whole strides, each output has a term from n inputs. Unfolding those makes the unrounded
    products n times fewer, which pays if it moves far fewer bytes.
    """
    down, across = (_overlap(axis) for axis in axes_of(plan))
    batch, channels, height, width = plan.src.shape
    products = plan.groups * math.prod(plan.weight.shape[1:]) * dtype.compute.itemsize
    in_two_steps = products // (down * across) + channels * down * across * dtype.itemsize
    saved = products * height * width - in_two_steps * (height + down - 1) * (width + across - 1)
    return (down, across) if batch * saved >= LEAST_SAVING else (1, 1)


def _in_two_steps(axis: Axis, overlap: int) -> tuple[Axis, Axis]:
    """A transposed axis as a forward one that looks back at `overlap` inputs, then a transposed one."""
    between = axis.inputs + overlap - 1
    forward = axis._replace(outputs=between, taps=overlap, stride=1, dilation=-1, origin=0)
    return forward, axis._replace(inputs=between, taps=axis.taps // overlap)


def convolve_transposed(
    backend: CudaOps, dst: View, src: View, weight: View, bias: CudaStorage | None, plan: ConvTranspose
) -> None:
    groups, (inputs, outputs, height, width), compute = plan.groups, weight.shape, dst.dtype.compute
    down, across = overlaps = _overlaps(plan, dst.dtype)
    depth, rows = inputs // groups * down * across, outputs * height * width // (down * across)
    taps = weight.reshape(inputs, outputs, down, height // down, across, width // across).permute(0, 2, 4, 1, 3, 5)
    filters = taps.reshape(groups, depth, rows).permute(0, 2, 1)
    scratch = groups * (rows * compute.itemsize + (depth * dst.dtype.itemsize if down * across > 1 else 0))
    for piece in _pieces(_Piece(dst, src, *axes_of(plan)), scratch, True, (down - 1, across - 1)):
        unfolding, folding = zip(*map(_in_two_steps, (piece.down, piece.across), overlaps), strict=True)
        x = _unfolded(backend, piece.src, plan, *unfolding)
        terms = dst.new((x.shape[0], groups, rows, x.shape[3] + 7 & -8), compute)
        _multiply_groups(backend, terms.narrow(3, 0, x.shape[3]), filters, x)
        _fold(backend, piece.dst, terms, bias, geometry(plan, *folding))


def multiply_and_fold(
    backend: CudaOps, dst: View, src: View, weight: View, bias: CudaStorage | None, plan: ConvTranspose, product: Gemm
) -> None:
    """`convolve_transposed` for a small one, whose terms are one product with rows of whole packs."""
    terms = dst.new((product.batch, product.m, product.n + 7 & -8), dst.dtype.compute)
    multiply(backend, terms.through(product.dst), weight.through(product.lhs), src.through(product.rhs))
    _fold(backend, dst, terms, bias, geometry(plan, *axes_of(plan)))


def _fold(backend: CudaOps, dst: View, terms: View, bias: CudaStorage | None, sizes: Slots) -> None:
    entries, channels, height, width = dst.shape
    total = entries * -(-channels // _FOLDED) * height * width
    _FOLD.launch(
        backend._stream,
        (NAMES[dst.dtype],),
        grid_for(total),
        dst=dst.address,
        columns=terms.address,
        bias=bias.byte_offset if bias else 0,
        pitch=terms.shape[-1],
        total=total,
        g=sizes,
    )
