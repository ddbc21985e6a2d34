"""Rules for attention and the causal mask."""

from xnpy.core.dtypes import FLOATS, INTEGERS, bool_
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.plans import Attention
from xnpy.core.rules.checks import AnyBackend, Method, Rule, not_empty, plan_of, separate, strided_separate, target
from xnpy.core.scalars import as_int, as_size
from xnpy.core.storage import Storage


def apply_causality_mask(run: Method) -> Method:
    def checked(backend: AnyBackend, dst: Storage, /, *, batch: int, queries: int, keys: int, offset: int = 0) -> None:
        op = "apply_causality_mask"
        batch, queries, keys = as_size(op, "batch", batch), as_size(op, "queries", queries), as_size(op, "keys", keys)
        # Clamped to where it stops mattering, so that `query + offset` cannot overflow.
        offset = min(max(as_int(op, "offset", offset), -queries), keys)
        target(op, "dst", backend, dst, FLOATS, batch * queries * keys)
        if batch * queries * keys:
            run(backend, dst, batch=batch, queries=queries, keys=keys, offset=offset)

    return checked


def attention(run: Method) -> Method:
    def checked(
        backend: AnyBackend,
        dst: Storage,
        q: Storage,
        k: Storage,
        v: Storage,
        mask: Storage | None = None,
        kv_len: Storage | None = None,
        /,
        *,
        plan: Attention,
    ) -> None:
        op = "attention"
        plan_of(op, plan, Attention)
        written = plan.dst
        same = (target(op, "dst", backend, dst, FLOATS, written.size),)
        strided_separate(op, "q", backend, q, same, plan.q, dst, written)
        strided_separate(op, "k", backend, k, same, plan.k, dst, written)
        strided_separate(op, "v", backend, v, same, plan.v, dst, written)
        if mask is not None and plan.mask is not None:
            strided_separate(op, "mask", backend, mask, (bool_, *same), plan.mask, dst, written)
        elif mask is not None or plan.mask is not None:
            raise ArgumentError(needs(op, "mask", "given as both a buffer and a layout in the plan", "only one"))
        if kv_len is not None:
            separate(op, "kv_len", backend, kv_len, INTEGERS, written.shape[0], dst, written.size)
        if not written.size:
            return
        not_empty(op, "the head dim of q and k", plan.q.shape[3:])
        if plan.k.size:
            run(backend, dst, q, k, v, mask, kv_len, plan=plan)
        else:
            backend.fill(dst, value=0, count=written.size)

    return checked


RULES: dict[str, Rule] = {"apply_causality_mask": apply_causality_mask, "attention": attention}
