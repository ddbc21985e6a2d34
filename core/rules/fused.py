"""The fused steps of a transformer layer."""

from xnpy.core.dtypes import FLOATS, INTEGERS
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.layout import Layout, dense
from xnpy.core.op import Op
from xnpy.core.plans import RopeCache
from xnpy.core.rules.checks import separate, separate_or_same, strided_separate, target
from xnpy.core.rules.norms import NORM_OPTIONS, check_eps
from xnpy.core.rules.parameters import PARAMETER_DTYPES
from xnpy.core.rules.rope import PARTIAL_ROTATION, ROPE_OPTIONS, table_and_pos_layouts
from xnpy.core.scalars import as_size
from xnpy.core.storage import AnyBackend, Storage


def _add_rms_norm(
    op: str,
    backend: AnyBackend,
    dst: Storage,
    total: Storage,
    lhs: Storage,
    rhs: Storage,
    weight: Storage,
    rows: int,
    cols: int,
    eps: float,
) -> bool:
    check_eps(op, eps)
    count = rows * cols
    same = (target(op, "dst", backend, dst, FLOATS, count),)
    target(op, "total", backend, total, same, count)
    for name, storage in (("total", total), ("lhs", lhs), ("rhs", rhs)):
        separate(op, name, backend, storage, same, count, dst, count)
        separate_or_same(op, name, backend, storage, same, count, total)
    for written in (dst, total):
        separate(op, "weight", backend, weight, PARAMETER_DTYPES[dst.dtype], cols, written, count)
    return count > 0


def _gated_activation(
    op: str,
    backend: AnyBackend,
    dst: Storage,
    gate: Storage,
    up: Storage,
    rows: int,
    cols: int,
    gate_stride: int,
    up_stride: int,
) -> tuple[int, int] | None:
    gate_stride, up_stride = as_size(op, "gate_stride", gate_stride), as_size(op, "up_stride", up_stride)
    count = rows * cols
    same = (target(op, "dst", backend, dst, FLOATS, count),)
    separate(op, "gate", backend, gate, same, count and (rows - 1) * gate_stride + cols, dst, count)
    separate(op, "up", backend, up, same, count and (rows - 1) * up_stride + cols, dst, count)
    if not count:
        return None
    # The strides of a single row never take a step, and could overflow a kernel's arithmetic.
    return (cols, cols) if rows == 1 else (gate_stride, up_stride)


def _gated_layouts(rows: int, cols: int, gate_stride: int, up_stride: int) -> list[Layout]:
    return [Layout((rows, cols), (stride, 1)) for stride in (cols, gate_stride, up_stride)]


def _rope_and_cache(
    op: str,
    backend: AnyBackend,
    dst: Storage,
    k_cache: Storage,
    v_cache: Storage,
    q: Storage,
    k: Storage,
    v: Storage,
    cos: Storage,
    sin: Storage,
    plan: RopeCache,
    pos: int | Storage,
) -> bool:
    batch, _, steps, _ = plan.q.shape
    same = (target(op, "dst", backend, dst, FLOATS, plan.q.size),)
    targets = [("dst", dst, dense(plan.q.shape)), ("k_cache", k_cache, plan.k_cache)]
    targets += [("v_cache", v_cache, plan.v_cache)]
    for i, (name, written, layout) in enumerate(targets):
        target(op, name, backend, written, same, layout.size)
        for other in (*targets[i + 1 :], ("q", q, plan.q), ("k", k, plan.k), ("v", v, plan.v)):
            strided_separate(op, other[0], backend, other[1], same, other[2], written, layout)
        separate(op, "cos", backend, cos, PARAMETER_DTYPES[dst.dtype], plan.rope.table_size, written, layout.size)
        separate(op, "sin", backend, sin, (cos.dtype,), plan.rope.table_size, written, layout.size)
        if isinstance(pos, Storage):
            separate(op, "pos", backend, pos, INTEGERS, batch, written, layout.size)
    first = 0 if isinstance(pos, Storage) else pos
    if first > plan.last_pos:
        needed = f"at least {first + steps} rows long for {steps} steps from pos {first}"
        raise ArgumentError(needs(op, "the tables and the caches", needed, plan.last_pos + steps))
    return plan.q.size > 0


def _rope_and_cache_layouts(plan: RopeCache) -> list[Layout]:
    return [dense(plan.q.shape), plan.k_cache, plan.v_cache, plan.q, plan.k, plan.v, *table_and_pos_layouts(plan.rope)]


OPS = (
    Op(
        "add_rms_norm",
        _add_rms_norm,
        lambda rows, cols: [dense((rows, cols))] * 4 + [dense((cols,))],
        writes=2,
        options=NORM_OPTIONS,
    ),
    Op("gated_activation", _gated_activation, _gated_layouts, converts=("gate_stride", "up_stride")),
    Op(
        "rope_and_cache",
        _rope_and_cache,
        _rope_and_cache_layouts,
        writes=3,
        options=ROPE_OPTIONS | {PARTIAL_ROTATION: lambda plan: plan.rope._is_partial},
        checks_on_device=("pos",),
    ),
)
