"""Joining a product of one row with the program that makes that row, whose launch would cost more than its work."""

import functools
from collections.abc import Iterator

from xnpy.core.footprints import Footprint
from xnpy.core.graph.fusion.formula import CACHED_FORMULAS
from xnpy.core.graph.fusion.kernels import Kernel, Product, access_of
from xnpy.core.graph.fusion.lowering import layout_of
from xnpy.core.graph.fusion.timeline import Timeline, covers
from xnpy.core.graph.graph import Value
from xnpy.core.plans import Gemm


@functools.lru_cache(maxsize=CACHED_FORMULAS)
def _reading(plan: Gemm, lhs: Footprint) -> Gemm:
    return Gemm(layout_of(*lhs), plan.rhs, plan.dst)


def _with_prologue(timeline: Timeline, kernel: Kernel, product: Product, before: Kernel) -> Kernel | None:
    buffer, row = lhs = access_of(product.lhs)
    if not before.program or [each for each, _ in before.writes].count(buffer) != 1 or not covers(before.writes, lhs):
        return None
    # The row is now found in the program's destination, whose storage is the whole buffer.
    plan = _reading(product.plan, row)
    product = Product(plan, Value(buffer, plan.lhs), product.rhs, before)
    joined = Kernel(before.parts + kernel.parts, kernel.formula, kernel.buffers, product)
    are_apart = timeline.lie_apart(before.writes, joined.reads + kernel.writes)
    are_apart = are_apart and timeline.lie_apart(kernel.writes, before.reads) and not timeline.writes_an_alias(joined)
    return joined if are_apart and timeline.is_taken(joined) else None


def _with_one_row(timeline: Timeline) -> Iterator[tuple[int, Kernel, Product]]:
    for position, kernel in enumerate(timeline.kernels):
        product = kernel.product if kernel else None
        if kernel and product and isinstance(product.plan, Gemm) and product.plan.batch * product.plan.m == 1:
            yield position, kernel, product


def join_prologues(timeline: Timeline) -> None:
    """Of several products that read one row, the first gets its program."""
    for position, kernel, product in _with_one_row(timeline):
        source = timeline.latest([access_of(product.lhs)], position, writing=True)
        if source is None or not timeline.can_move(timeline[source], source, position):
            continue
        if joined := _with_prologue(timeline, kernel, product, timeline[source]):
            timeline.take(source)
            timeline.replace(position, joined)
    # A backend that takes prologues starts a fused product sooner than a plain one, so the plain ones become fused too.
    if any(product.before for *_, product in _with_one_row(timeline)):
        for position, kernel, product in _with_one_row(timeline):
            if timeline.is_taken(fused := Kernel(kernel.parts, kernel.formula, kernel.buffers, product)):
                timeline.replace(position, fused)
