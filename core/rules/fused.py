"""Rules for the fused ops."""

from xnpy.core.dtypes import FLOATS, INTEGERS
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.kinds import GATE_KINDS, GateKind
from xnpy.core.layout import dense
from xnpy.core.plans import RopeCache
from xnpy.core.rules.checks import (
    AnyBackend,
    Method,
    Rule,
    one_of,
    plan_of,
    separate,
    separate_or_same,
    strided_separate,
    target,
)
from xnpy.core.rules.norms import checked_eps
from xnpy.core.scalars import as_size
from xnpy.core.storage import Storage


def add_rms_norm(run: Method) -> Method:
    def checked(
        backend: AnyBackend,
        dst: Storage,
        total: Storage,
        lhs: Storage,
        rhs: Storage,
        weight: Storage,
        /,
        *,
        rows: int,
        cols: int,
        eps: float,
    ) -> None:
        op = "add_rms_norm"
        rows, cols, eps = as_size(op, "rows", rows), as_size(op, "cols", cols), checked_eps(op, eps)
        count = rows * cols
        same = (target(op, "dst", backend, dst, FLOATS, count),)
        target(op, "total", backend, total, same, count)
        for name, storage in (("total", total), ("lhs", lhs), ("rhs", rhs)):
            separate(op, name, backend, storage, same, count, dst, count)
            separate_or_same(op, name, backend, storage, same, count, total)
        for written in (dst, total):
            separate(op, "weight", backend, weight, same, cols, written, count)
        if count:
            run(backend, dst, total, lhs, rhs, weight, rows=rows, cols=cols, eps=eps)

    return checked


def gated_activation(run: Method) -> Method:
    def checked(
        backend: AnyBackend,
        dst: Storage,
        gate: Storage,
        up: Storage,
        /,
        *,
        kind: GateKind,
        rows: int,
        cols: int,
        gate_stride: int,
        up_stride: int,
    ) -> None:
        op = "gated_activation"
        one_of(op, "kind", kind, GATE_KINDS)
        rows, cols = as_size(op, "rows", rows), as_size(op, "cols", cols)
        gate_stride, up_stride = as_size(op, "gate_stride", gate_stride), as_size(op, "up_stride", up_stride)
        count = rows * cols
        same = (target(op, "dst", backend, dst, FLOATS, count),)
        separate(op, "gate", backend, gate, same, count and (rows - 1) * gate_stride + cols, dst, count)
        separate(op, "up", backend, up, same, count and (rows - 1) * up_stride + cols, dst, count)
        if rows == 1:
            # They never take a step, and could overflow a kernel's arithmetic.
            gate_stride = up_stride = cols
        if count:
            run(backend, dst, gate, up, kind=kind, rows=rows, cols=cols, gate_stride=gate_stride, up_stride=up_stride)

    return checked


def rope_and_cache(run: Method) -> Method:
    def checked(
        backend: AnyBackend,
        dst: Storage,
        k_cache: Storage,
        v_cache: Storage,
        q: Storage,
        k: Storage,
        v: Storage,
        cos: Storage,
        sin: Storage,
        /,
        *,
        plan: RopeCache,
        pos: int | Storage = 0,
    ) -> None:
        op = "rope_and_cache"
        plan_of(op, plan, RopeCache)
        batch, _, steps, _ = plan.q.shape
        same = (target(op, "dst", backend, dst, FLOATS, plan.q.size),)
        targets = [("dst", dst, dense(plan.q.shape)), ("k_cache", k_cache, plan.k_cache)]
        targets += [("v_cache", v_cache, plan.v_cache)]
        for i, (name, written, layout) in enumerate(targets):
            target(op, name, backend, written, same, layout.size)
            for other in (*targets[i + 1 :], ("q", q, plan.q), ("k", k, plan.k), ("v", v, plan.v)):
                strided_separate(op, other[0], backend, other[1], same, other[2], written, layout)
            separate(op, "cos", backend, cos, same, plan.rope.table_size, written, layout.size)
            separate(op, "sin", backend, sin, same, plan.rope.table_size, written, layout.size)
            if isinstance(pos, Storage):
                separate(op, "pos", backend, pos, INTEGERS, batch, written, layout.size)
        first = 0
        if not isinstance(pos, Storage):
            first = pos = as_size(op, "pos", pos)
        if first > plan.last_pos:
            needed = f"at least {first + steps} rows long for {steps} steps from pos {first}"
            raise ArgumentError(needs(op, "the tables and the caches", needed, plan.last_pos + steps))
        if plan.q.size:
            run(backend, dst, k_cache, v_cache, q, k, v, cos, sin, plan=plan, pos=pos)

    return checked


RULES: dict[str, Rule] = {rule.__name__: rule for rule in (add_rms_norm, gated_activation, rope_and_cache)}
