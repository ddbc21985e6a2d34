"""The rule that both rotary embeddings share."""

import functools

from xnpy.core.dtypes import FLOATS, INTEGERS
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.plans import Rope
from xnpy.core.rules.checks import AnyBackend, Method, Rule, plan_of, separate, separate_or_same, target
from xnpy.core.scalars import as_size
from xnpy.core.storage import Storage


def rotary(op: str, run: Method) -> Method:
    def checked(
        backend: AnyBackend,
        dst: Storage,
        src: Storage,
        cos: Storage,
        sin: Storage,
        /,
        *,
        plan: Rope,
        pos: int | Storage = 0,
    ) -> None:
        plan_of(op, plan, Rope)
        count, (batch, _, steps, _) = plan.size, plan.shape
        same = (target(op, "dst", backend, dst, FLOATS, count),)
        separate_or_same(op, "src", backend, src, same, count, dst)
        separate(op, "cos", backend, cos, same, plan.table_size, dst, count)
        separate(op, "sin", backend, sin, same, plan.table_size, dst, count)
        if isinstance(pos, Storage):
            separate(op, "pos", backend, pos, INTEGERS, batch, dst, count)
            first = 0
        else:
            first = pos = as_size(op, "pos", pos)
        if first + steps > plan.table_rows:
            needed = f"at least {first + steps} rows long for {steps} steps from pos {first}"
            raise ArgumentError(needs(op, "cos and sin", needed, plan.table_rows))
        if count:
            run(backend, dst, src, cos, sin, plan=plan, pos=pos)

    return checked


RULES: dict[str, Rule] = {op: functools.partial(rotary, op) for op in ("rope", "rope_i")}
