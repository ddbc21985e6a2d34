"""The fused ops."""

from xnpy.kernels.cpu.geometry import Heads, RopeCache
from xnpy.kernels.cpu.language import Data, Int64s, Parameters, Pointer, kernel
from xnpy.kernels.cpu.norms import rms_norm_row
from xnpy.kernels.cpu.rope import rotate_row
from xnpy.kernels.cpu.target import LANES


@kernel
def add_rms_norm(
    start: int,
    stop: int,
    scratch: Pointer,
    dst: Data,
    total: Data,
    lhs: Data,
    rhs: Data,
    weight: Parameters,
    cols: int,
    eps: float,
) -> None:
    """A work item is one row."""
    for row in range(start, stop):
        first = row * cols
        for i in range(0, cols, LANES):
            (total + (first + i)).store_part(
                cols - i, (lhs + (first + i)).load_part(cols - i) + (rhs + (first + i)).load_part(cols - i)
            )
        rms_norm_row(dst + first, total + first, weight, cols, eps)


def _row_of(x: Pointer, layout: Heads, entry: int, head: int, step: int) -> tuple[Pointer, int]:
    """Where a row begins, and the stride along it."""
    strides = layout.strides
    return x + (layout.offset + entry * strides[0] + head * strides[1] + step * strides[2]), strides[3]


@kernel
def rope_and_cache(
    start: int,
    stop: int,
    scratch: Pointer,
    kind: str,
    dst: Data,
    k_cache: Data,
    v_cache: Data,
    q: Data,
    k: Data,
    v: Data,
    cos: Parameters,
    sin: Parameters,
    positions: Int64s,
    fault: Int64s,
    pos: int,
    plan: RopeCache,
) -> None:
    """A work item is one row of q, k or v, which is copied to its place and rotated there."""
    (_, heads, steps, dim), (_, kv_heads, capacity, value_dim) = plan.q.shape, plan.v_cache.shape
    for item in range(start, stop):
        rest, head = divmod(item, heads + 2 * kv_heads)
        entry, step = divmod(rest, steps)
        first = positions[entry] if positions.is_given() else pos
        if not 0 <= first <= plan.last_pos:
            fault[0], fault[1] = 1, first
            continue
        is_value = head >= heads + kv_heads
        width = value_dim if is_value else dim
        if head < heads:
            x, stride = _row_of(q, plan.q, entry, head, step)
            y = dst + ((entry * heads + head) * steps + step) * dim
        else:
            head -= heads + kv_heads if is_value else heads
            x, stride = _row_of(v, plan.v, entry, head, step) if is_value else _row_of(k, plan.k, entry, head, step)
            y = (v_cache if is_value else k_cache) + ((entry * kv_heads + head) * capacity + first + step) * width
        for j in range(0, width, LANES):
            (y + j).store_part(width - j, (x + j * stride).load_part(width - j, stride))
        half = plan.rope.table_width
        angles = entry * plan.rope.table_stride + (first + step) * half
        for j in range(0, 0 if is_value else half, LANES):
            rotate_row(kind, y, y, cos + angles, sin + angles, j, half)
