"""Convolutions as cuBLAS products around im2col or col2im, a bounded piece at a time."""

from collections.abc import Iterator
from typing import Final, NamedTuple

from xnpy.backends.bits import NAMES, WORDS
from xnpy.backends.conv_axes import Axis, axes_of, geometry
from xnpy.backends.cuda.gemm import multiply
from xnpy.backends.cuda.launch import FLOATS, WIDTHS, Template, blocks_for, each
from xnpy.backends.cuda.memory import CudaOps, CudaStorage
from xnpy.core.defaults.view import View
from xnpy.core.plans import Conv, ConvTranspose

_UNFOLD: Final = Template("convolution.cu", "unfold", "4q23q", each(WIDTHS[1:]))
_FOLD: Final = Template("convolution.cu", "fold", "5q23q", each(FLOATS))

SCRATCH_BYTES = 256 << 20
_UNFOLDED, _FOLDED = 8, 16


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


def _pieces(piece: _Piece, bytes_per_position: int, transposed: bool) -> Iterator[_Piece]:
    """Halve the batch, then the rows, then the columns, until the scratch fits. So a piece's outputs stay adjacent."""
    entries, _, height, width = (piece.src if transposed else piece.dst).shape
    axis = next((axis for axis in (0, 2, 3) if piece.dst.shape[axis] > 1), None)
    if axis is None or entries * (height * width + 7 & -8) * bytes_per_position <= SCRATCH_BYTES:
        yield piece
        return
    size = piece.dst.shape[axis]
    middle = size // 2 & -8 or size // 2
    for start, count in ((0, middle), (middle, size - middle)):
        yield from _pieces(piece.half(axis, start, count, transposed), bytes_per_position, transposed)


def _multiply_groups(backend: CudaOps, dst: View, filters: View, x: View) -> None:
    """dst[entry, group] = filters[group] @ x[entry, group]. cuBLAS has one batch axis, so the shorter one is a loop."""
    axis = 0 if dst.shape[0] < dst.shape[1] else 1
    operands = dst, filters.broadcast_to((dst.shape[0], *filters.shape)), x
    for index in range(dst.shape[axis]):
        multiply(
            backend, *(view.narrow(axis, index, 1).reshape(view.shape[1 - axis], *view.shape[2:]) for view in operands)
        )


def convolve(backend: CudaOps, dst: View, src: View, weight: View, plan: Conv) -> None:
    """Without the bias."""
    groups, outputs, dtype = plan.groups, dst.shape[1] // plan.groups, dst.dtype
    depth = weight.layout.size // dst.shape[1]
    filters = weight.reshape(groups, outputs, depth)
    pointwise = weight.shape[2:] == plan.stride == (1, 1) and not any(plan.padding)
    for piece in _pieces(_Piece(dst, src, *axes_of(plan)), 0 if pointwise else groups * depth * dtype.itemsize, False):
        entries, positions = piece.dst.shape[0], piece.down.outputs * piece.across.outputs
        if pointwise:
            columns = piece.src.reshape(entries, groups, depth, positions)
        else:
            pitch = positions + 7 & -8
            columns = dst.new((entries, groups, depth, pitch))
            total = entries * -(-src.shape[1] // _UNFOLDED) * pitch // (2 if dtype.is_half else 1)
            arguments = columns.address, piece.src.address, pitch, total, *geometry(plan, piece.down, piece.across)
            _UNFOLD.launch(backend._stream, (WORDS[dtype],), blocks_for(total), *arguments)
        _multiply_groups(
            backend, piece.dst.reshape(entries, groups, outputs, positions), filters, columns.narrow(3, 0, positions)
        )


def convolve_transposed(
    backend: CudaOps, dst: View, src: View, weight: View, bias: CudaStorage | None, plan: ConvTranspose
) -> None:
    groups, inputs, compute = plan.groups, src.shape[1] // plan.groups, dst.dtype.compute
    rows = weight.layout.size // src.shape[1]
    filters = weight.reshape(groups, inputs, rows).permute(0, 2, 1)
    for piece in _pieces(_Piece(dst, src, *axes_of(plan)), groups * rows * compute.itemsize, True):
        (entries, channels, height, width), positions = piece.dst.shape, piece.down.inputs * piece.across.inputs
        pitch, total = positions + 7 & -8, entries * -(-channels // _FOLDED) * height * width
        columns = dst.new((entries, groups, rows, pitch), compute)
        _multiply_groups(
            backend, columns.narrow(3, 0, positions), filters, piece.src.reshape(entries, groups, inputs, positions)
        )
        buffers = piece.dst.address, columns.address, bias.byte_offset if bias else 0
        _FOLD.launch(
            backend._stream,
            (NAMES[dst.dtype],),
            blocks_for(total),
            *buffers,
            pitch,
            total,
            *geometry(plan, piece.down, piece.across),
        )
