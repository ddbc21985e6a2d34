"""Rotary embeddings, from strided views and elementwise ops."""

from xnpy.core.defaults.view import View
from xnpy.core.defaults.widening import in_float32
from xnpy.core.layout import Layout
from xnpy.core.plans import Rope
from xnpy.core.storage import AnyBackend, Storage


def _angles(backend: AnyBackend, table: Storage, plan: Rope, pos: int | Storage) -> View:
    """The rows of a table that the steps use, as (batch, 1, steps, table_width)."""
    (batch, _, steps, _), half = plan.shape, plan.table_width
    if isinstance(pos, int):
        rows = Layout((batch, 1, steps, half), (plan.table_stride, 0, half, 1), pos * half)
        return View(backend, table, rows).widened()
    flat = View.dense(backend, table, plan.table_size)
    first_rows = View.dense(backend, pos, batch, 1, 1, 1).from_zero(plan.table_rows - steps)
    starts = first_rows * half + flat.arange(0, batch).reshape(batch, 1, 1, 1) * plan.table_stride
    return flat.take(0, starts + flat.arange(0, steps * half).reshape(steps, half)).widened()


def rope(
    backend: AnyBackend,
    dst: Storage,
    src: Storage,
    cos: Storage,
    sin: Storage,
    plan: Rope,
    pos: int | Storage,
    *,
    interleaved: bool,
) -> None:
    rotate, half = backend.rope_i if interleaved else backend.rope, plan.table_width
    if plan._is_partial:
        turned = View.dense(backend, src, *plan.shape).narrow(3, 0, 2 * half).copy()
        rotate(turned.storage, turned.storage, cos, sin, plan=plan._for_shape(turned.shape), pos=pos)
        backend.copy(dst, src, count=plan.size)
        View.dense(backend, dst, *plan.shape).narrow(3, 0, 2 * half).assign(turned)
        return
    if cos.dtype is not dst.dtype:
        in_float32(backend, dst, src, plan.size, lambda x: rotate(x, x, cos, sin, plan=plan, pos=pos))
        return

    def member(x: View, which: int) -> View:
        return x.narrow(3, which, half, 2) if interleaved else x.narrow(3, which * half, half)

    x, result = View.dense(backend, src, *plan.shape).widened(), View.dense(backend, dst, *plan.shape)
    u, v = member(x, 0), member(x, 1)
    c, s = _angles(backend, cos, plan, pos), _angles(backend, sin, plan, pos)
    # Both members are computed before either is written, as dst may be src.
    for which, rotated in enumerate([u * c - v * s, u * s + v * c]):
        member(result, which).assign(rotated)
