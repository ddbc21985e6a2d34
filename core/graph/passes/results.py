"""Making each result a fresh tensor, with a copy only where the function's own would not be one."""

import collections
from typing import Final

import numpy as np

from xnpy.core.graph.graph import Buffer, Graph, Value
from xnpy.core.host import strided
from xnpy.core.layout import Layout, dense, overlaps_itself

_LEAST_SHARE: Final = 1 / 16
"""Results that are less of their buffer than this are copied out, so that they do not keep all of it alive."""


def _from_the_start(value: Value) -> Value:
    """The same elements, with the offset in the layout."""
    shape, strides, offset = value.layout.shape, value.layout.strides, value.offset + value.layout.offset
    layout = Layout(shape, strides, offset)
    return Value(value.buffer, dense(shape) if layout == dense(shape) else layout)


def _can_be_handed_over(buffer: Buffer, layouts: list[Layout]) -> bool:
    """Whether the results in a buffer can keep it: no two elements share a place, and they fill enough of it."""
    size = sum(layout.size for layout in layouts)
    if not buffer.count * _LEAST_SHARE <= size <= buffer.count or any(map(overlaps_itself, layouts)):
        return False
    if len(layouts) == 1:
        return True
    covered = np.zeros(buffer.count, np.bool_)
    for layout in layouts:
        strided(covered, layout)[...] = True
    return bool(np.count_nonzero(covered) == size)


def separate_results(graph: Graph) -> Graph:
    """Afterwards each output lies in a buffer that a run allocates, and shares no element with another output."""
    outputs, inputs = list(map(_from_the_start, graph.outputs)), {value.buffer for value in graph.inputs}
    layouts_by_buffer: dict[Buffer, list[Layout]] = collections.defaultdict(list)
    for value in outputs:
        if not value.buffer.storage and value.buffer not in inputs:
            layouts_by_buffer[value.buffer].append(value.layout)
    handed_over = {buffer for buffer, layouts in layouts_by_buffer.items() if _can_be_handed_over(buffer, layouts)}
    copies = []
    for i, value in enumerate(outputs):
        if value.buffer not in handed_over:
            fresh = Buffer(value.buffer.dtype, value.layout.size, value.buffer.line)
            outputs[i] = Value(fresh, dense(value.layout.shape))
            copies += [graph.copy_node(outputs[i], value)] if fresh.count else []
    return Graph(graph.backend, [*graph.nodes, *copies], graph.inputs, outputs)
