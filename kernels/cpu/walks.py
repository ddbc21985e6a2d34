"""Walking strided operands a tile at a time, and calling other kernels on each tile.

The kernels that are called take (rows, columns, scratch, strides, addresses), with an address and two strides for each
operand. A table of int64s says what to call:

    the number of calls, the rank, and where in the table the bases begin
    for each call
        its entry point, its rows and its columns as `Extent`s, and the number of its operands
        each operand's strides between rows and between columns, in elements
        whether it may write past the cache
        each operand's base, its offset from that, and the bytes that it moves by along each axis
    the bases: the addresses of the buffers, and the bits of the scalars
"""

from xnpy.kernels.cpu.geometry import TiledAxis
from xnpy.kernels.cpu.language import Pointer, Rest, call_entry, end_streaming, helper, kernel, stack_words
from xnpy.kernels.cpu.target import IN_SCRATCH, Extent

_MOST_AXES = 66
"""Enough for any size, since all axes but two are at least 2 long."""
_MOST_OPERANDS = 256


@helper
def run_calls(table: Pointer, position: Pointer, height: int, width: int, scratch: Pointer) -> None:
    """Do the table's calls on the tile at `position`, which has an index for each axis."""
    rank, bases, call, block = table[1], table + table[2], table + 3, stack_words(1 + _MOST_OPERANDS)
    for _ in range(table[0]):
        block[0], place = (call + 4).address(), call + (5 + 2 * call[3])
        for operand in range(call[3]):
            address = place[1] + (scratch.address() if place[0] == IN_SCRATCH else bases[place[0]])
            for axis in range(rank):
                address += position[axis] * place[2 + axis]
            block[1 + operand] = address
            place += 2 + rank
        call_entry(call[0], block.address(), _extent(call[1], height, width), _extent(call[2], height, width), scratch)
        call = place


@helper
def run_after(table: Pointer, entry: int, top: int, left: int, height: int, width: int, scratch: Pointer) -> None:
    """Do the table's calls on a tile of a product's sums, whose corner is (entry, top, left) in the result."""
    position = stack_words(3)
    position[0], position[1], position[2] = left, top, entry
    run_calls(table, position, height, width, scratch)


@helper
def _extent(which: int, height: int, width: int) -> int:
    return width if which == Extent.WIDTH else height if which == Extent.HEIGHT else 1


@kernel
def walk(start: int, stop: int, scratch: Pointer, down: TiledAxis, across: TiledAxis, grid: Rest) -> None:
    """A work item is a tile. `grid` holds the rank, the number of tiles along each axis, and then the table."""
    rank, counts, position = grid[0], grid + 1, stack_words(_MOST_AXES)
    rest = start
    for axis in range(rank):
        rest, position[axis] = divmod(rest, counts[axis]) if rest else (0, 0)
    for _ in range(start, stop):
        height = min(down.tile, down.extent - position[down.axis] * down.tile)
        width = min(across.tile, across.extent - position[across.axis] * across.tile)
        run_calls(counts + rank, position, height, width, scratch)
        for axis in range(rank):
            position[axis] += 1
            if position[axis] < counts[axis]:
                break
            position[axis] = 0
    end_streaming()
