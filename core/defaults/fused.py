"""The fused ops, as the steps that they stand for."""

from xnpy.core.defaults.view import View
from xnpy.core.kinds import GateKind
from xnpy.core.layout import Layout
from xnpy.core.plans import RopeCache
from xnpy.core.storage import AnyBackend, Storage


def gated_activation(
    backend: AnyBackend,
    dst: Storage,
    gate: Storage,
    up: Storage,
    kind: GateKind,
    rows: int,
    cols: int,
    gate_stride: int,
    up_stride: int,
) -> None:
    gates = View(backend, gate, Layout((rows, cols), (gate_stride, 1))).widened()
    factors = View(backend, up, Layout((rows, cols), (up_stride, 1))).widened()
    View.dense(backend, dst, rows, cols).assign(gates.unary(kind) * factors)


def rope_and_cache(
    backend: AnyBackend,
    dst: Storage,
    caches: tuple[Storage, Storage],
    sources: tuple[Storage, Storage, Storage],
    tables: tuple[Storage, Storage],
    plan: RopeCache,
    pos: int | Storage,
) -> None:
    (batch, kv_heads, steps, _), capacity = plan.k.shape, plan.k_cache.shape[2]
    q, k, v = (View(backend, *each).contiguous() for each in zip(sources, (plan.q, plan.k, plan.v), strict=True))
    starts = pos if isinstance(pos, int) else View.dense(backend, pos, batch, 1, 1, 1).from_zero(plan.last_pos)
    rotate, rotated = backend.rope_i if plan.interleaved else backend.rope, k.new(k.shape)
    for result, x in ((dst, q), (rotated.storage, k)):
        rotate(result, x.storage, *tables, plan=plan.rope._for_shape(x.shape), pos=pos)
    for cache, layout, x in zip(caches, (plan.k_cache, plan.v_cache), (rotated, v), strict=True):
        if isinstance(starts, int):
            View(backend, cache, layout).narrow(2, starts, steps).assign(x)
        else:
            ids = (starts + x.arange(0, steps).reshape(steps, 1)).broadcast_to(x.shape).contiguous().storage
            sizes = {"outer": batch * kv_heads, "dim": capacity, "inner": x.shape[3], "id_count": steps}
            backend.scatter_set(cache, x.storage, ids, **sizes)
