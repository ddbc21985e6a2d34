"""Products with a scaled weight, from the steps of the plain ones: a few rows stream past it, and many go by tiles."""

from typing import Annotated, TypeAlias

from xnpy.kernels.cpu.copies import copy_block
from xnpy.kernels.cpu.geometry import ScaledProduct
from xnpy.kernels.cpu.lanes import Sums, fma, splat
from xnpy.kernels.cpu.language import Chosen, Data, Pointer, helper, kernel
from xnpy.kernels.cpu.panels import LHS_PITCH, multiply_panel, pack_panel, pad_rows, panel_columns, tile_spaces
from xnpy.kernels.cpu.streams import add_double_dots, add_last_dots, at_each, four_apart, start_streams, store_sums
from xnpy.kernels.cpu.target import LANES, SUMS_PITCH, TILE_DEPTH

Codes: TypeAlias = Annotated[Pointer, Chosen("codes")]
Scales: TypeAlias = Annotated[Pointer, Chosen("scales")]
"""In the type that the product computes in."""


def _add_scaled(totals: Sums, parts: Sums, scales: tuple[Pointer, ...], block: int) -> Sums:
    return tuple(fma(part, scale[block], total) for total, part, scale in zip(totals, parts, scales, strict=True))


@kernel
def dots(
    start: int,
    stop: int,
    scratch: Pointer,
    dst: Data,
    src: Data,
    weight: Codes,
    scale: Scales,
    plan: ScaledProduct,
    length: int,
) -> None:
    """A work item is `length` rows of the weight, which go four at a time. A block's sum is scaled as a whole."""
    m, n, k, width = plan.m, plan.n, plan.k, plan.block_cols
    first, last = start * length, min(stop * length, n) - 1
    zero, quarter, blocks = splat(dst, 0), (last - first) // 4 + 1, (k + width - 1) // width
    start_streams(at_each(weight, four_apart(first, quarter, last), k))
    for j in range(first, first + quarter):
        js = four_apart(j, quarter, last)
        rows, each = at_each(weight, js, k), plan.block_rows
        scales = at_each(scale, (js[0] // each, js[1] // each, js[2] // each, js[3] // each), blocks)
        for i in range(m):
            x = src + i * k
            totals: Sums = (zero, zero, zero, zero)
            for block in range(blocks):
                end = min(k, (block + 1) * width)
                whole = end - end % (2 * LANES)
                parts: Sums = (zero, zero, zero, zero)
                for p in range(block * width, whole, 2 * LANES):
                    parts = add_double_dots(parts, x, rows, p)
                for p in range(whole, end, LANES):
                    parts = add_last_dots(parts, x, rows, p, end - p)
                totals = _add_scaled(totals, parts, scales, block)
            store_sums(at_each(dst + i * n, js, 1), totals)


@helper
def _scale_panel(panel: Pointer, scale: Pointer, rows: Pointer, columns: int, top: int, depth: int, width: int) -> None:
    """The panel holds `depth` terms from `top` on, in blocks of `width`. Column j's scales start at rows[j]."""
    pitch = panel_columns(panel)
    factors, p = panel + TILE_DEPTH * pitch, 0
    while p < depth:
        block = (top + p) // width
        end = min(depth, (block + 1) * width - top)
        for j in range(pitch):
            factors[j] = scale[rows[min(j, columns - 1)] + block]
        for j in range(0, pitch, LANES):
            factor = (factors + j).load()
            for at in range(p, end):
                (panel + (at * pitch + j)).store((panel + (at * pitch + j)).load() * factor)
        p = end


@kernel
def tiled(
    start: int,
    stop: int,
    scratch: Pointer,
    dst: Data,
    src: Data,
    weight: Codes,
    scale: Scales,
    plan: ScaledProduct,
    height: int,
    width: int,
) -> None:
    """A work item is a tile of dst. The weight is widened and scaled a panel at a time."""
    m, n, k = plan.m, plan.n, plan.k
    sums, packed, panel = tile_spaces(scratch, dst)
    step = panel_columns(sums)
    scale_rows = (panel + (TILE_DEPTH + 1) * step).viewed("int64")
    down, blocks = (m + height - 1) // height, (k + plan.block_cols - 1) // plan.block_cols
    for item in range(start, stop):
        i, left = item % down * height, item // down * width
        rows, columns = min(height, m - i), min(width, n - left)
        pad_rows(packed, rows)
        for j in range(columns):
            scale_rows[j] = (left + j) // plan.block_rows * blocks
        for p in range(0, k, TILE_DEPTH):
            depth = min(TILE_DEPTH, k - p)
            copy_block(packed, LHS_PITCH, 1, src + (i * k + p), k, 1, rows, depth)
            for j in range(0, columns, step):
                pack_panel(panel, weight + ((left + j) * k + p), 1, k, columns - j, depth)
                _scale_panel(panel, scale, scale_rows + j, columns - j, p, depth, plan.block_cols)
                multiply_panel(sums + j, packed, panel, step, rows, depth, p == 0)
        copy_block(dst + (i * n + left), n, 1, sums, SUMS_PITCH, 1, rows, columns)
