"""Rotary embeddings."""

from xnpy.kernels.cpu.lanes import fma
from xnpy.kernels.cpu.language import Data, Int64s, Parameters, Pointer, kernel
from xnpy.kernels.cpu.target import LANES


def rotate_row(kind: str, y: Pointer, x: Pointer, cos: Pointer, sin: Pointer, j: int, half: int) -> None:
    """Pairs j to j + 15 of one row."""
    interleaved, count = kind == "rope_i", half - j
    places = (
        [(2 * j, 2 * count), (2 * j + LANES, 2 * count - LANES)] if interleaved else [(j, count), (j + half, count)]
    )
    u, v = ((x + offset).load_part(size) for offset, size in places)
    if interleaved:
        u, v = u.shuffle(range(0, 2 * LANES, 2), v), u.shuffle(range(1, 2 * LANES, 2), v)
    c, s = (cos + j).load_part(count), (sin + j).load_part(count)
    u, v = fma(u, c, -(v * s)), fma(u, s, v * c)
    if interleaved:
        woven = [lane // 2 + LANES * (lane % 2) for lane in range(2 * LANES)]
        u, v = u.shuffle(woven[:LANES], v), u.shuffle(woven[LANES:], v)
    for (offset, size), rotated in zip(places, (u, v), strict=True):
        (y + offset).store_part(size, rotated)


@kernel
def rope(
    start: int,
    stop: int,
    scratch: Pointer,
    kind: str,
    dst: Data,
    src: Data,
    cos: Parameters,
    sin: Parameters,
    positions: Int64s,
    fault: Int64s,
    pos: int,
    last_pos: int,
    heads: int,
    steps: int,
    dim: int,
    half: int,
    table_stride: int,
) -> None:
    """A work item is one row. A position past `last_pos` is left in `fault` as (1, position)."""
    head, step = start // steps, start % steps
    entry = head // heads
    for row in range(start, stop):
        first = positions[entry] if positions.is_given() else pos
        if 0 <= first <= last_pos:
            angles = entry * table_stride + (first + step) * half
            for j in range(0, half, LANES):
                rotate_row(kind, dst + dim * row, src + dim * row, cos + angles, sin + angles, j, half)
            for j in range(2 * half, dim, LANES):
                (dst + (dim * row + j)).store_part(dim - j, (src + (dim * row + j)).load_part(dim - j))
        else:
            fault[0], fault[1] = 1, first
        step += 1
        if step == steps:
            head, step = head + 1, 0
            entry = head // heads
