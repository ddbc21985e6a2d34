"""The two rotary embeddings, which share a rule."""

from collections.abc import Callable
from typing import Final

from xnpy.core.dtypes import FLOATS, INTEGERS
from xnpy.core.errors import ArgumentError, needs
from xnpy.core.layout import Layout, dense
from xnpy.core.op import Op
from xnpy.core.plans import Rope
from xnpy.core.rules.checks import are_plain, separate, separate_or_same, target
from xnpy.core.rules.parameters import FLOAT32_PARAMETERS, PARAMETER_DTYPES
from xnpy.core.storage import AnyBackend, Storage


def _rope(
    op: str, backend: AnyBackend, dst: Storage, src: Storage, cos: Storage, sin: Storage, plan: Rope, pos: int | Storage
) -> bool:
    count, (batch, _, steps, _) = plan.size, plan.shape
    if not are_plain(backend, dst, src, count):
        separate_or_same(op, "src", backend, src, (target(op, "dst", backend, dst, FLOATS, count),), count, dst)
    tables = separate(op, "cos", backend, cos, PARAMETER_DTYPES[dst.dtype], plan.table_size, dst, count)
    separate(op, "sin", backend, sin, (tables,), plan.table_size, dst, count)
    if isinstance(pos, Storage):
        separate(op, "pos", backend, pos, INTEGERS, batch, dst, count)
        pos = 0
    if pos + steps > plan.table_rows:
        needed = f"at least {pos + steps} rows long for {steps} steps from pos {pos}"
        raise ArgumentError(needs(op, "cos and sin", needed, plan.table_rows))
    return count > 0


def table_and_pos_layouts(plan: Rope) -> list[Layout]:
    return [dense((plan.table_size,)), dense((plan.table_size,)), dense(plan.shape[:1])]


def _layouts(plan: Rope) -> list[Layout]:
    return [dense(plan.shape), dense(plan.shape), *table_and_pos_layouts(plan)]


PARTIAL_ROTATION: Final = "partial_rotation"
ROPE_OPTIONS: Final[dict[str, Callable[..., bool]]] = {
    FLOAT32_PARAMETERS: lambda dst, cos: cos.dtype is not dst.dtype,
    PARTIAL_ROTATION: lambda plan: plan._is_partial,
}

OPS = tuple(Op(name, _rope, _layouts, options=ROPE_OPTIONS, checks_on_device=("pos",)) for name in ("rope", "rope_i"))
