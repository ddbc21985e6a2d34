"""Letting a product or attention read an operand where it lies, if a copy only gathered it."""

import functools
import math
from typing import Final

from xnpy.core.footprints import Footprint
from xnpy.core.graph.fusion.kernels import Kernel, Product, access_of, kernel_of
from xnpy.core.graph.fusion.lowering import layout_of
from xnpy.core.graph.fusion.timeline import Timeline
from xnpy.core.graph.fusion.walks import in_shape_of
from xnpy.core.graph.graph import Node, Value
from xnpy.core.plans import Attention, Gemm

_PACK: Final = 8
"""Kernels are fastest on rows that start at a multiple of this many elements."""


def _long_strides(footprint: Footprint) -> list[int]:
    return [stride for extent, stride in zip(footprint.shape, footprint.strides, strict=True) if extent > 1]


def _is_as_fast(new: Footprint, old: Footprint) -> bool:
    """Whether the same axis has adjacent elements, none is repeated or flipped, and the rows are as well aligned."""
    pairs = list(zip(_long_strides(new), _long_strides(old), strict=True))
    if any(stride <= 0 or (stride == 1) != (was == 1) for stride, was in pairs):
        return False
    now, before = (math.gcd(_PACK, x.offset, *(step for step in _long_strides(x) if step > 1)) for x in (new, old))
    return now >= before


def _original(timeline: Timeline, position: int, value: Value) -> Value | None:
    """The same numbers where they were copied from, if the copy serves only the kernel at this position."""
    buffer, writers = value.buffer, timeline.writers(value.buffer)
    if len(writers) != 1 or len(timeline.readers(buffer)) != 1 or timeline.is_visible(buffer):
        return None
    copy = timeline[writers[0]]
    if (
        not (formula := copy.program)
        or len(formula.steps + formula.stores) > 2
        or not formula.loads
        or writers[0] > position
    ):
        return None
    (source, copied), (_, footprint) = copy.reads[0], access_of(value)
    walk = in_shape_of(footprint, copy.writes[0][1])
    if not walk or source.dtype is not buffer.dtype or not _is_as_fast(found := walk.of(copied), footprint):
        return None
    is_safe = timeline.stay_unwritten(copy.reads, writers[0], position)
    if not is_safe or not timeline.lie_apart(timeline[position].writes, copy.reads):
        return None
    # An axis of length 1 takes no step, but a library may check its stride all the same.
    strides = [new if n > 1 else old for n, new, old in zip(found.shape, found.strides, footprint.strides, strict=True)]
    return Value(source, layout_of(found.shape, tuple(strides), found.offset))


def _attention_on(node: Node, q: Value, k: Value, v: Value) -> Kernel:
    old = node.keywords["plan"]
    plan = Attention(q.layout, k.layout, v.layout, old.mask, causal=old.causal, scale=old.scale)
    return kernel_of(Node(node.method, (node.arguments[0], q, k, v, *node.arguments[4:]), {"plan": plan}, node.line))


def _product_on(kernel: Kernel, product: Product, lhs: Value, rhs: Value) -> Kernel:
    node, old = kernel.node, product.plan
    plan = (
        Gemm(lhs.layout, rhs.layout, old.dst)
        if isinstance(old, Gemm)
        else old._with_layouts(lhs.layout, rhs.layout, old.dst)
    )
    if node and node.method.op.name == "gemm":
        return kernel_of(Node(node.method, (node.arguments[0], lhs, rhs), {"plan": plan}, node.line))
    return Kernel(kernel.parts, kernel.formula, kernel.buffers, Product(plan, lhs, rhs))


def read_through_copies(timeline: Timeline) -> None:
    for position, kernel in timeline.backward():
        node, product = kernel.node, kernel.product
        # A convolution's library would make its own copy, of all but the input that `channels_last` gave it.
        if product and (isinstance(product.plan, Gemm) or not node):
            given = [product.lhs, product.rhs]
            rebuilt = functools.partial(_product_on, kernel, product)
        elif node and node.method.op.name == "attention":
            given, rebuilt = node.reads[:3], functools.partial(_attention_on, node)
        else:
            continue
        sources = [_original(timeline, position, value) or value for value in given]
        if sources != given and timeline.is_taken(direct := rebuilt(*sources)):
            timeline.replace(position, direct)
            for buffer in {old.buffer for old, new in zip(given, sources, strict=True) if old is not new}:
                timeline.take(timeline.writers(buffer)[0])
