"""Letting a product or attention use a tensor where it lies, if a copy only rearranged it."""

import functools
import math
from typing import Final

from xnpy.core.footprints import Footprint, footprint_of
from xnpy.core.graph.fusion.attention import takes_attention
from xnpy.core.graph.fusion.formula import CACHED_FORMULAS, Formula
from xnpy.core.graph.fusion.kernels import Kernel, Product, access_of, kernel_of, parts_of
from xnpy.core.graph.fusion.lowering import layout_of
from xnpy.core.graph.fusion.timeline import Timeline
from xnpy.core.graph.fusion.walks import in_shape_of
from xnpy.core.graph.graph import Node, Value
from xnpy.core.plans import AnyAttention, Gemm
from xnpy.core.rules.attention import ATTENTION_OPS

_PACK: Final = 8
"""Kernels are fastest on rows that start at a multiple of this many elements."""


def _long_strides(footprint: Footprint) -> list[int]:
    return [stride for extent, stride in zip(footprint.shape, footprint.strides, strict=True) if extent > 1]


def _is_as_fast(new: Footprint, old: Footprint, *, wants_rows: bool) -> bool:
    """Whether `new` reads as fast as `old`: the same axis has stride 1, none repeats or flips, and rows align alike."""
    pairs = list(zip(_long_strides(new), _long_strides(old), strict=True))
    is_alike = all((stride == 1) == (was == 1) for stride, was in pairs) or (wants_rows and new.strides[-1] == 1)
    now, before = (math.gcd(_PACK, x.offset, *(step for step in _long_strides(x) if step > 1)) for x in (new, old))
    return is_alike and now >= before and all(stride > 0 for stride, _ in pairs)


def _is_copy(kernel: Kernel) -> bool:
    if not (formula := kernel.program) or len(formula.steps) > 1 or len(formula.stores) > 1 or not formula.loads:
        return False
    return formula.loads[0].dtype is formula.stores[0].dtype


def _original(timeline: Timeline, position: int, value: Value) -> Value | None:
    """The value that `value` is a copy of, if the copy serves only the kernel at this position and can be skipped."""
    if not (link := timeline.sole_link(value.buffer)) or link[0] > position or not _is_copy(copy := timeline[link[0]]):
        return None
    (source, copied), (_, footprint) = copy.reads[0], access_of(value)
    walk, wants_rows = in_shape_of(footprint, copy.writes[0][1]), not timeline[position].product
    if not walk or not _is_as_fast(found := walk.of(copied), footprint, wants_rows=wants_rows):
        return None
    is_safe = timeline.stay_unwritten(copy.reads, link[0], position)
    if not is_safe or not timeline.lie_apart(timeline[position].writes, copy.reads):
        return None
    # An axis of length 1 takes no step, but a library may check its stride all the same.
    strides = [new if n > 1 else old for n, new, old in zip(found.shape, found.strides, footprint.strides, strict=True)]
    return Value(source, layout_of(found.shape, tuple(strides), found.offset))


def _with_sources(node: Node, sources: tuple[Value | None, ...], plan: object) -> Kernel:
    arguments = node.arguments[0], *sources
    return kernel_of(Node(node.method, arguments, {"plan": plan}, node.line, node.parts, node.within))


def _attention_on(node: Node, q: Value, k: Value, v: Value) -> Kernel:
    plan = node.keywords["plan"]._with_layouts(q.layout, k.layout, v.layout)
    return _with_sources(node, (q, k, v, *node.arguments[4:]), plan)


def _product_on(kernel: Kernel, product: Product, lhs: Value, rhs: Value) -> Kernel:
    node, old = kernel.node, product.plan
    plan = (
        Gemm(lhs.layout, rhs.layout, old.dst)
        if isinstance(old, Gemm)
        else old._with_layouts(lhs.layout, rhs.layout, old.dst)
    )
    if node and node.method.op.name == "gemm":
        return _with_sources(node, (lhs, rhs), plan)
    return Kernel(kernel.parts, kernel.formula, kernel.buffers, Product(plan, lhs, rhs))


def read_through_copies(timeline: Timeline) -> None:
    for position, kernel in timeline.backward():
        node, product = kernel.node, kernel.product
        # A convolution keeps its copies, as its library would make its own, unless `channels_last` has rewritten it.
        if product and (isinstance(product.plan, Gemm) or not node):
            given = [product.lhs, product.rhs]
            rebuilt = functools.partial(_product_on, kernel, product)
        elif node and node.method.op.name in ATTENTION_OPS:
            given, rebuilt = node.reads[:3], functools.partial(_attention_on, node)
        else:
            continue
        sources = [_original(timeline, position, value) or value for value in given]
        if sources != given and timeline.is_taken(direct := rebuilt(*sources)):
            timeline.replace(position, direct)
            for buffer in {old.buffer for old, new in zip(given, sources, strict=True) if old is not new}:
                timeline.take(timeline.writers(buffer)[0])


@functools.lru_cache(maxsize=CACHED_FORMULAS)
def _merging(plan: AnyAttention, written: Footprint, copy: Formula) -> tuple[AnyAttention, int] | None:
    """The plan with merged heads and its offset in the copy's destination, if `copy` only merges the heads."""
    merged = plan._with_layouts(plan.q, plan.k, plan.v, merge_heads=True)
    if copy.size != plan.dst.size or not (walk := in_shape_of(written, copy.loads[0].footprint)):
        return None
    found = walk.of(copy.stores[0].footprint)
    return (merged, found.offset) if _long_strides(found) == _long_strides(footprint_of(merged.dst)) else None


def merge_heads(timeline: Timeline) -> None:
    """Attention writes the heads of each query side by side, if a copy would put them so."""
    for position, kernel in timeline.backward():
        if not (node := kernel.node) or node.method.op.name not in ATTENTION_OPS:
            continue
        # Attention has no formula, so it counts as the first reader of its own result. The copy is the second.
        (buffer, written), readers = kernel.writes[0], timeline.readers(kernel.writes[0][0])
        is_private = len(timeline.writers(buffer)) == 1 and not timeline.is_visible(buffer)
        if not is_private or len(readers) != 2 or readers[0] != position or not _is_copy(copy := timeline[readers[1]]):
            continue
        if not (found := _merging(node.keywords["plan"], written, copy.formula)):
            continue
        dst, (plan, offset) = copy.writes[0][0], found
        arguments = (Value(dst, plan.dst, offset), *node.arguments[1:])
        merged = Node(node.method, arguments, {"plan": plan}, node.line, parts_of([node, *copy.parts]))
        is_safe = timeline.can_move(copy, position, readers[1]) and timeline.lie_apart(copy.writes, kernel.reads)
        if is_safe and not timeline.is_outside(dst) and takes_attention(timeline.backend, merged):
            timeline.take(readers[1])
            timeline.replace(position, kernel_of(merged))
