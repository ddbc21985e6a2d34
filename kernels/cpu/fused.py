"""The fused ops."""

from xnpy.kernels.cpu.elementwise import UNARY
from xnpy.kernels.cpu.inline import inline
from xnpy.kernels.cpu.lanes import load, load_strided, store
from xnpy.kernels.cpu.norms import rms_norm_row
from xnpy.kernels.cpu.rope import rotate_row
from xnpy.kernels.cpu.simd import Pointer, Vec
from xnpy.kernels.cpu.target import LANES


def add_rms_norm(
    start: int,
    stop: int,
    scratch: Pointer,
    dst: Pointer,
    total: Pointer,
    lhs: Pointer,
    rhs: Pointer,
    weight: Pointer,
    cols: int,
    eps: float,
) -> None:
    """A work item is one row."""
    for row in range(start, stop):
        first = row * cols
        for i in range(0, cols, LANES):
            store(total + (first + i), cols - i, load(lhs + (first + i), cols - i) + load(rhs + (first + i), cols - i))
        rms_norm_row(dst + first, total + first, weight, cols, eps)


@inline
def _activate(kind: str, x: Vec) -> Vec:
    return UNARY[kind](x)


def gated_activation(
    start: int,
    stop: int,
    scratch: Pointer,
    kind: str,
    dst: Pointer,
    gate: Pointer,
    up: Pointer,
    cols: int,
    gate_stride: int,
    up_stride: int,
) -> None:
    """A work item is one element."""
    row, column = start // cols, start % cols
    while start < stop:
        end, gates, factors = min(cols, column + stop - start), gate + row * gate_stride, up + row * up_stride
        for i in range(column, end, LANES):
            activated = _activate(kind, load(gates + i, end - i))
            store(dst + (row * cols + i), end - i, activated * load(factors + i, end - i))
        start, row, column = start + end - column, row + 1, 0


@inline
def _sizes(geometry: Pointer) -> tuple[int, ...]:
    """heads, kv_heads, steps, dim, value_dim, capacity, table_stride, last_pos"""
    return tuple(geometry[field] for field in range(8))


def rope_and_cache(
    start: int,
    stop: int,
    scratch: Pointer,
    kind: str,
    dst: Pointer,
    k_cache: Pointer,
    v_cache: Pointer,
    q: Pointer,
    k: Pointer,
    v: Pointer,
    cos: Pointer,
    sin: Pointer,
    positions: Pointer,
    fault: Pointer,
    on_device: int,
    pos: int,
    geometry: Pointer,
) -> None:
    """A work item is one row of q, k or v, which is copied to its place and rotated there.

    After the sizes, `geometry` holds the four strides of each of the three.
    """
    heads, kv_heads, steps, dim, value_dim, capacity, table_stride, last_pos = _sizes(geometry)
    for item in range(start, stop):
        rest, head = divmod(item, heads + 2 * kv_heads)
        entry, step = divmod(rest, steps)
        first = positions[entry] if on_device else pos
        if not 0 <= first <= last_pos:
            fault[0], fault[1] = 1, first
            continue
        is_value = head >= heads + kv_heads
        width = value_dim if is_value else dim
        if head < heads:
            x, strides, y = q, geometry + 8, dst + ((entry * heads + head) * steps + step) * dim
        else:
            head = (head - heads) % kv_heads
            x, strides = (v, geometry + 16) if is_value else (k, geometry + 12)
            y = (v_cache if is_value else k_cache) + ((entry * kv_heads + head) * capacity + first + step) * width
        x += entry * strides[0] + head * strides[1] + step * strides[2]
        for j in range(0, width, LANES):
            store(y + j, width - j, load_strided(x + j * strides[3], width - j, strides[3]))
        angles = entry * table_stride + (first + step) * (dim // 2)
        for j in range(0, 0 if is_value else dim // 2, LANES):
            rotate_row(kind, y, y, cos + angles, sin + angles, j, dim // 2)
